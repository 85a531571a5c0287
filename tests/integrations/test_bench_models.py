import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import models
from hotshoe.bench import models as bench
from hotshoe.cli import app

COMMAND = ["bench", "--models", "--dtype", "fp32", "--rounds", "1"]


@pytest.fixture
def _one_small_model(monkeypatch):
    fixture = models.decoder(implementation="sdpa")
    monkeypatch.setattr(bench, "WORKLOADS", {"small": lambda _: (fixture.model, fixture.forward)})


@pytest.mark.usefixtures("_one_small_model")
def test_the_table_names_the_provider_and_a_wrong_output_fails():
    result = CliRunner().invoke(app, COMMAND)
    assert result.exit_code == 0
    assert "cpu (" in result.stdout
    with models.planted("scale x1.05"):
        result = CliRunner().invoke(app, COMMAND)
    assert result.exit_code == 1
    assert "wrong output" in result.stdout


@pytest.mark.slow
def test_every_workload_runs_and_agrees_with_stock():
    command = [sys.executable, "-m", "hotshoe", "bench", "--models", "--dtype", "fp32"]
    output = subprocess.run([*command, "--rounds", "1", "--json"], check=True, capture_output=True)
    assert [each["model"] for each in json.loads(output.stdout)["models"]] == list(bench.WORKLOADS)
