import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hotshoe
from cases import needs_int8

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


@needs_int8
def test_the_layers_that_quantise_badly_are_found_and_kept_exact(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/quantised_layers.py"))["main"]
    backends, receipts = main(limit=0.008, length=256)
    exact = {it.module for it in receipts if (it.provider, it.approximate) == ("cpu", False)}
    quantised = {
        it.module for it in receipts if (it.provider, it.approximate) == ("cpu-int8", True)
    }
    assert (exact, len(exact | quantised)) == (backends.keys() - {""}, 30)
    assert exact
    assert quantised
    assert f"{len(quantised)} of 30 layers quantised" in capsys.readouterr().out
