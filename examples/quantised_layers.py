"""Find the layers of SmolLM2 that quantise badly, and keep those exact.

    pip install 'hotshoe[transformers]'
    python examples/quantised_layers.py [largest error to allow]

The first run downloads the model (270 MB).
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotshoe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["execmodel"]  # a page of Python's manual; use a sample of your own inputs


def load(length=1024):
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokens[:, :length]


@torch.no_grad()
def audited(model, tokens, backend):
    """Returns the log-probabilities of each next token, and one receipt for each layer."""
    with hotshoe.attach(model, backend), hotshoe.record(audit=True) as log:
        return model(tokens).logits[0].log_softmax(-1), log.receipts


def main(limit=0.016, length=1024):
    model, tokens = load(length)
    exact, _ = audited(model, tokens, "cpu")

    def report(label, found, receipts):
        errors = [it.error for it in receipts if it.approximate]
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        print(
            f"{label}: {len(errors)} of {len(receipts)} layers quantised, "
            f"worst error {max(errors, default=0):.2%}, KL divergence {divergence:.1e}"
        )

    found, receipts = audited(model, tokens, "cpu-int8")
    report("Everywhere", found, receipts)
    worst = sorted((it for it in receipts if it.error > limit), key=lambda it: -it.error)
    for receipt in worst:
        print(f"  {receipt.module}: {receipt.error:.2%}")

    backends = {"": "cpu-int8"} | {it.module: "cpu" for it in worst}
    found, receipts = audited(model, tokens, backends)
    report(f"Up to {limit:.1%}", found, receipts)
    return backends, receipts


if __name__ == "__main__":
    main(*map(float, sys.argv[1:2]))
