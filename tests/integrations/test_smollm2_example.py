import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hotshoe

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/smollm2.py")))
TOKENS = 10


@pytest.fixture(scope="module")
def loaded():
    return example.load()


def test_a_left_padded_batch_generates_the_stock_tokens_with_a_receipt_for_every_layer(loaded):
    tokenizer, model, batch = loaded
    assert batch["attention_mask"][:, 0].tolist() == [0, 0, 1]
    stock = example.generate(model, batch, TOKENS)
    with hotshoe.attach(model, "cpu"), hotshoe.record() as log:
        attached = example.generate(model, batch, TOKENS)

    assert torch.equal(attached, stock)
    assert "Paris" in tokenizer.decode(attached[0])
    assert {receipt.provider for receipt in log.receipts} == {"cpu"}
    for layer in range(30):
        path = f"model.layers.{layer}.self_attn"
        assert sum(r.calls for r in log.receipts if r.module == path) == TOKENS
