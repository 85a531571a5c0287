"""Generate with SmolLM2 on hotshoe, and compare the tokens with stock transformers'.

    pip install 'hotshoe[transformers]'
    python examples/smollm2.py [backend]

The first run downloads the model (270 MB).
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotshoe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue on a clear day.",
    "Write a Python function that returns the square of a number, and give it a short docstring.",
]


def load():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    return tokenizer, model, batch


def generate(model, batch, tokens=24):
    sequences = model.generate(**batch, max_new_tokens=tokens, do_sample=False)
    return sequences[:, batch["input_ids"].shape[1] :]


def main(backend="cpu"):
    tokenizer, model, batch = load()
    stock = generate(model, batch)
    with hotshoe.attach(model, backend), hotshoe.record() as log:
        attached = generate(model, batch)

    answers = tokenizer.batch_decode(attached, skip_special_tokens=True)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        print(f"> {question}\n{answer}\n")
    layers = {receipt.module for receipt in log.receipts}
    providers = sorted({receipt.provider for receipt in log.receipts})
    same = torch.equal(attached, stock)
    print(f"First receipt: {log.receipts[0]}")
    print(f"{len(layers)} of {model.config.num_hidden_layers} layers ran on {', '.join(providers)}")
    print(f"Same tokens as stock: {same}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
