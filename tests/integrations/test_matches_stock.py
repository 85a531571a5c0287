"""Attached models against stock ones, with a planted bug as the control for each."""

import functools

import pytest
import torch
from diffusers import UNet2DModel
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import doubles
import hotshoe
import models
from models import Fixture

SENTENCES = ["A hot shoe is the one mount that every camera flash fits.", "It rains."]
TOLERANCE = 1e-4  # of the largest output


def error(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


def ddpm():
    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    noise = torch.randn(1, 3, 32, 32)
    return Fixture(model, lambda model: model(noise, 20).sample, 6)


def text_model(name, kind, layers, side="right", **inputs):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    rows = ... if inputs else batch["attention_mask"].bool()
    model = kind.from_pretrained(name, dtype=torch.float32)
    return Fixture(model, lambda model: model(**batch, **inputs)[0][rows], layers)


def smollm2():
    return text_model("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, 30, "left")


def minilm():
    return text_model("sentence-transformers/all-MiniLM-L6-v2", AutoModel, 6)


def t5():
    models.skip_where_t5_attends_by_hand()
    targets = torch.tensor([[0, 644, 4598, 229], [0, 1122, 3, 60]])
    return text_model("google-t5/t5-small", AutoModel, 18, decoder_input_ids=targets)


def dinov2():
    pixels = torch.randn(1, 3, 112, 112)
    return Fixture(AutoModel.from_pretrained("facebook/dinov2-small"), lambda m: m(pixels)[0], 12)


def whisper():
    inputs = dict(
        input_features=torch.randn(1, 80, 3000) / 2,
        decoder_input_ids=torch.tensor([[50258, 50259, 50359]]),
    )
    return Fixture(AutoModel.from_pretrained("openai/whisper-tiny"), lambda m: m(**inputs)[0], 12)


SCALE = "scale x1.05"
FIXTURES = {
    "ddpm": (ddpm, [SCALE]),
    "smollm2": (smollm2, [SCALE, "key mask dropped", "causality dropped"]),
    "dinov2": (dinov2, [SCALE, "last key dropped"]),
    "minilm": (minilm, [SCALE, "key mask dropped"]),
    "whisper": (whisper, [SCALE]),
    "t5": (t5, [SCALE, "key mask dropped", "mask dropped", "causality dropped"]),
    "qwen-image": (models.qwen_image, [SCALE, "key mask dropped", "hole as prefix"]),
    "flux": (models.flux, [SCALE, "last key dropped"]),
    "wan": (models.wan, [SCALE, "last key dropped"]),
    "unet": (models.conditional_unet, [SCALE, "key mask dropped"]),
    "gpt-oss": (
        functools.partial(models.decoder, "gpt_oss"),
        [SCALE, "sinks dropped", "window dropped"],
    ),
    "gemma2": (
        functools.partial(models.decoder, "gemma2"),
        [SCALE, "softcap dropped", "window dropped"],
    ),
}


@pytest.mark.parametrize("name", FIXTURES)
def test_output_matches_stock_and_would_not_under_a_bug(name):
    build, bugs = FIXTURES[name]
    fixture = build()
    stock = fixture.run()
    with hotshoe.attach(fixture.model, "cpu") as attachment:
        with hotshoe.record() as log:
            assert error(fixture.run(), stock) < TOLERANCE
        for bug in bugs:
            with models.planted(bug):
                assert error(fixture.run(), stock) > 10 * TOLERANCE, bug

    ran = {receipt.module for receipt in log.receipts}
    assert len(ran) == fixture.layers
    assert ran == {path for path in attachment.backends if not path.startswith("vae.encoder")}
    assert {receipt.provider for receipt in log.receipts} == {"cpu"}
    with hotshoe.record() as after:
        assert torch.equal(fixture.run(), stock)
    assert not after.receipts


def test_default_weights_hide_a_bug_that_the_tuned_ones_show():
    errors = []
    for tuned in (False, True):
        fixture = models.qwen_image(tuned)
        stock = fixture.run()
        with hotshoe.attach(fixture.model, "cpu"), models.planted("key mask dropped"):
            errors.append(error(fixture.run(), stock))
    assert errors[0] < 0.05
    assert errors[1] > 0.25


@pytest.mark.parametrize(
    "build",
    [models.decoder, functools.partial(models.decoder, "gemma2"), models.qwen_image],
    ids=["left-padded llama", "left-padded gemma2", "qwen-image"],
)
def test_a_provider_with_only_a_varlen_function_serves_padded_batches(build, monkeypatch):
    double = doubles.build(dense=False)
    backend = doubles.install(monkeypatch, "varlen_only", double)
    fixture = build()
    stock = fixture.run()
    with hotshoe.attach(fixture.model, backend), hotshoe.record() as log:
        assert error(fixture.run(), stock) < TOLERANCE
    assert {receipt.provider for receipt in log.receipts} == {backend}
    assert len({receipt.module for receipt in log.receipts}) == fixture.layers
    assert any(receipt.options.get("key_mask") for receipt in log.receipts)
    assert {call["function"] for call in double.calls} == {doubles.VARLEN}
