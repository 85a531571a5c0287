"""The error of `cpu-int8` on pretrained models."""

import statistics
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import hotshoe
from cases import INSTRUCTION_SETS
from integrations.test_matches_stock import ddpm, whisper
from models import Fixture
from rounding import WITH_BYTES


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :512]
    return Fixture(AutoModel.from_pretrained(name, dtype=torch.float32), lambda m: m(tokens), 30)


def dinov2():
    pixels = torch.nn.functional.interpolate(torch.randn(1, 3, 16, 16), 224, mode="bicubic")
    return Fixture(AutoModel.from_pretrained("facebook/dinov2-small"), lambda m: m(pixels), 12)


@pytest.mark.parametrize("build", [smollm2, dinov2, whisper, ddpm])
def test_the_audits_error_is_small_in_every_layer(build, monkeypatch):
    torch.manual_seed(0)
    fixture = build()
    for isa in (it for it in INSTRUCTION_SETS if it in WITH_BYTES and it != "avx512"):
        monkeypatch.setenv("HOTSHOE_CPU_ISA", isa)
        with hotshoe.attach(fixture.model, "cpu-int8"), hotshoe.record(audit=True) as log:
            fixture.run()
        errors = [it.error for it in log.receipts if it.approximate]
        assert statistics.mean(errors) < 0.02, isa
        assert max(errors) < 0.05, isa
