"""One small real run for each kind of JSON report."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from typer.testing import CliRunner

import hotshoe
from hotshoe.cli import app

PASTE = Path(__file__).parent / "data/pastes/incident.txt"
QUICKLY = ("--dtype", "fp32", "--rounds", "1")


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def attend(backend):
    q = torch.ones(1, 8, 2, 16)
    return hotshoe.attention(q, q, q, causal=True, backend=backend)


def growth():
    with mock.patch("hotshoe.bench.growth._LENGTHS", (20, 200)):
        return command("bench", "--growth", *QUICKLY)


def models():
    layer = torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
    small = {"small": lambda _: (layer, lambda model: model(torch.ones(1, 4, 16)))}
    with mock.patch("hotshoe.bench.models.WORKLOADS", small):
        return command("bench", "--models", *QUICKLY)


def gate():
    def side(backend):
        return lambda seed: attend(backend).reshape(1, 16, 16).expand(3, -1, -1) / 2

    report = hotshoe.gate.run(side("reference"), side("cpu"), expect=("reference", "cpu"))
    return report.to_dict()


def compare():
    for name in ("one.png", "two.png"):
        Image.new("RGB", (16, 16)).save(name)
    return command("compare", "one.png", "two.png")


def run():
    program = "import torch, flash_attn; flash_attn.flash_attn_func(*torch.ones(3, 1, 4, 1, 8))"
    Path("script.py").write_text(program)
    arguments = [sys.executable, "-m", "hotshoe", "run", "--json", "script.py"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    return json.loads(done.stderr.splitlines()[-1])


def watch():
    program = "import torch; torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 4, 8))"
    arguments = ["watch", "--output", "report.json", "--", sys.executable, "-c", program]
    subprocess.run([sys.executable, "-m", "hotshoe", *arguments], capture_output=True, check=True)
    return json.loads(Path("report.json").read_text())


def receipts():
    with mock.patch.dict("os.environ", HOTSHOE_RECEIPTS=str(Path("receipts").absolute())):
        attend("cpu")
    return json.loads(next(Path("receipts").glob("*.json")).read_text())


# Each writes its files to the working folder.
REPORTS = {
    "bench": lambda: command("bench", "--shape", "1,2,16,16", *QUICKLY),
    "bench --distributed": lambda: command(
        "bench", "--distributed", "--ranks", "2", "--shape", "1,2,32,16", *QUICKLY
    ),
    "bench --growth": growth,
    "bench --models": models,
    "bench --overhead": lambda: command("bench", "--overhead", "--case", "lse", *QUICKLY),
    "compare": compare,
    "doctor": lambda: command("doctor"),
    "doctor --from": lambda: command("doctor", "--from", PASTE),
    "gate": gate,
    "receipts": receipts,
    "run": run,
    "verify": lambda: command("verify", "--backend", "reference,fa2-standalone", "--device", "cpu"),
    "watch": watch,
}
