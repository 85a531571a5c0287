"""Models that hotshoe 0.1.0 attached to `reference`, saved with an input and the stock output."""

import gzip
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import hotshoe

FOLDER = Path(__file__).parents[1] / "data" / "attached-0.1.0"
PATHS = {
    "transformers": "layers.0.self_attn",
    "diffusers": "0",
    "legacy-processor": "0",
    "torch": "self_attn",
}


@pytest.mark.parametrize("name", PATHS)
def test_it_opens_runs_and_can_be_attached_again(name):
    if name != "torch" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("the pickle holds classes of newer hosts")
    with gzip.open(FOLDER / f"{name}.pt.gz") as file:
        model, given, stock = torch.load(file, weights_only=False)

    def receipts():
        with torch.no_grad(), hotshoe.record() as log:
            torch.testing.assert_close(model(given)[0], stock)
        return [(receipt.module, receipt.provider, receipt.calls) for receipt in log.receipts]

    assert receipts() == [(PATHS[name], "reference", 1)]
    with hotshoe.attach(model, "cpu"):
        assert receipts() == [(PATHS[name], "cpu", 1)]
    assert receipts() == [(PATHS[name], "reference", 1)]
