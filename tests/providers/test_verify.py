"""`hotshoe verify`, on torch's real CPU kernels and on modules that lie, die and hang."""

import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import doubles
import hotshoe
from hotshoe.cli import app
from hotshoe.conformance import matrix
from hotshoe.core.options import FEATURES
from hotshoe.selection.names import provider_named
from hotshoe.verify import runner
from hotshoe.verify.results import read_runs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(app, ["verify", "--device", "cpu", *arguments])


def statuses(backend, *features):
    cases = [case for case in matrix.CASES if case.feature in features]
    return [matrix.judge(provider_named(backend), case, "cpu").status for case in cases]


def test_every_feature_has_a_case():
    """A feature that cannot be compared with `reference` has to be exempted here, by name."""
    covered = {name for case in matrix.CASES for name in case.requests("cpu")[0].features}
    assert covered == set(FEATURES)


def test_the_whole_matrix_as_json():
    result = run("--backend", "torch-flash", "--json")
    assert result.exit_code == 0
    document = json.loads(result.stdout)
    (report,) = document["providers"]
    assert (document["holds"], report["provider"]) == (True, "torch-flash")
    outcomes = {(it["feature"], it["direction"]): it for it in report["outcomes"]}
    assert len(outcomes) == len(matrix.CASES)
    assert {it["status"] for it in outcomes.values()} == {"passed", "refused"}
    assert "sinks" in outcomes["sinks", "forward"]["detail"]
    for feature in ("packed GQA, LSE", "packed causal GQA, LSE"):
        outcome = outcomes[feature, "forward"]
        assert outcome["tolerances"] == {"out": 2e-2, "lse": 3e-3}
        assert 0 < outcome["errors"]["out"] < 2e-2
        assert 0 < outcome["errors"]["lse"] < 3e-3


@pytest.mark.parametrize(
    ("habits", "feature", "forward", "backward"),
    [
        ({}, "LSE with sinks", "passed", "passed"),
        (dict(ignores=("sinks",)), "sinks", "wrong", "wrong"),
        (dict(ignores=("softcap",)), "softcap", "wrong", "wrong"),
        (dict(backward_ignores=("softcap",)), "softcap", "passed", "wrong"),
        (dict(backward_ignores=("window_size",)), "causal window", "passed", "wrong"),
        (dict(top_left=True), "causal", "wrong", "wrong"),
        (dict(lse_base=2), "LSE", "wrong", "wrong"),
        (dict(lse_layout="transposed"), "LSE", "wrong", "wrong"),
        (dict(backward=False), "plain", "passed", "refused"),
        ({}, "hidden NaN, key_mask", "passed", "passed"),
        (dict(reads_every_key=True), "hidden NaN, packed", "wrong", "wrong"),
    ],
)
def test_judgements(monkeypatch, habits, feature, forward, backward):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(doubles.FA4, **habits))
    assert statuses(backend, feature) == [forward, backward]


def fork(monkeypatch, objection, **habits):
    """A module that raises `objection(q)`, where that is an error."""
    module = doubles.build(doubles.FA4, **habits)
    attend = module._attend

    def checked(function, given):
        if error := objection(given["q"]):
            raise error
        return attend(function, given)

    module._attend = checked
    return doubles.install(monkeypatch, "vendor", module)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_provider_without_bfloat16_is_measured_in_the_dtype_that_it_has(monkeypatch, dtype):
    def objection(q):
        return q.dtype != getattr(torch, dtype) and AssertionError(f"only {dtype} is supported")

    provider = provider_named(fork(monkeypatch, objection, ignores=("softcap",)))
    cases = [case for case in matrix.CASES if case.feature in ("softcap", "sinks")]
    outcomes = [matrix.judge(provider, case, "cpu") for case in cases]
    assert {(it.feature, it.status, it.dtype) for it in outcomes} == {
        ("softcap", "wrong", dtype),
        ("sinks", "passed", dtype),
    }


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("FlashAttention only support fp16 and bf16 data type", "refused"),
        ("FlashAttention forward only supports head dimension at most 128", "refused"),
        ("v must have shape (batch_size, seqlen_k, num_heads_k, head_size)", "refused"),
        ("FlashAttention only supports Ampere GPUs or newer.", "crashed"),
        ("CUDA error: operation not supported", "crashed"),
    ],
)
def test_a_fork_that_states_its_limit_has_not_crashed(monkeypatch, message, status):
    assert statuses(fork(monkeypatch, lambda q: RuntimeError(message)), "plain") == [status] * 2


def test_torch_sdpa_passes_the_whole_matrix():
    found = statuses("torch-sdpa", *(case.feature for case in matrix.CASES))
    assert set(found) == {"passed", "refused"}


@pytest.mark.parametrize("embedded", [False, True])
def test_a_hidden_nan_counts_against_hotshoes_own_kernels(monkeypatch, embedded):
    module = doubles.build(reads_every_key=True)
    leaky = provider_named(doubles.install(monkeypatch, "vendor", module))
    case = next(case for case in matrix.CASES if case.feature == "hidden NaN, packed")
    outcome = matrix.judge(replace(leaky, embedded=embedded), case, "cpu")
    assert (outcome.status, outcome.holds) == ("wrong", not embedded)


def test_a_process_that_dies_costs_one_case(folder):
    (folder / "fragile.py").write_text(
        "import os, sys, torch\n"
        "def flash_attn_func(q, k, v):\n"
        "    if q.dtype == torch.float16 and not q.requires_grad:\n"
        "        print('CUDA error: [bold]invalid argument', file=sys.stderr, flush=True)\n"
        "        os._exit(3)\n"
        "    heads_first = (t.transpose(1, 2) for t in (q, k, v))\n"
        "    out = torch.nn.functional.scaled_dot_product_attention(*heads_first)\n"
        "    return out.transpose(1, 2)\n"
    )
    result = run("--backend", "import:fragile")
    assert result.exit_code == 1
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert any(row.startswith("import:fragile float16 crashed passed gradients") for row in rows)
    assert any(row.startswith("import:fragile float32 passed out") for row in rows)
    assert "import:fragile causal refused refused" in rows
    assert "status 3: CUDA error: [bold]invalid argument" in result.stdout
    assert "GQA, forward and 1 more: RuntimeError" in result.stdout


def test_a_provider_that_hangs_is_stopped(folder):
    (folder / "stuck.py").write_text("import time\ntime.sleep(600)")
    report = runner.verify("import:stuck", "cpu", seconds=1)
    assert [outcome.status for outcome in report.outcomes] == ["crashed"] * len(matrix.CASES)
    assert "--timeout" in report.outcomes[0].detail


def test_a_named_provider_that_is_absent_does_not_hold():
    result = run("--backend", "fa2-standalone")
    assert result.exit_code == 1
    assert "fa2-standalone is unavailable" in result.stdout
    assert "[not-installed]" in result.stdout


def test_chosen_cases_are_written_as_they_arrive(folder):
    """The provider's second case waits for the first one's result to be in the file."""
    output = folder / "results.jsonl"
    (folder / "patient.py").write_text(
        "import pathlib, time, torch\n"
        f"output = pathlib.Path({str(output)!r})\n"
        "def flash_attn_func(q, k, v):\n"
        "    while q.requires_grad and 'passed' not in output.read_text():\n"
        "        time.sleep(0.01)\n"
        "    heads_first = (t.transpose(1, 2) for t in (q, k, v))\n"
        "    out = torch.nn.functional.scaled_dot_product_attention(*heads_first)\n"
        "    return out.transpose(1, 2)\n"
    )
    chosen = ("--case", "head SIZE 256, *ward")
    result = run("--backend", "import:patient", *chosen, "--output", output, "--timeout", "120")
    assert result.exit_code == 0
    (written,) = read_runs(output)
    assert [(it.case, it.finding.status) for it in written.results] == [
        ("head size 256, forward", "passed"),
        ("head size 256, backward", "passed"),
    ]
    assert written.setup["torch"] == torch.__version__
    assert "import:patient, head size 256, forward: passed" in result.stderr


def test_a_file_that_holds_something_else_is_left_alone(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text('mine\n{"version": 1}\n')
    assert "something other than results" in str(run("--output", notes).exception)
    assert notes.read_text() == 'mine\n{"version": 1}\n'


@pytest.mark.parametrize(
    "arguments", [("--device", "gpu"), ("--backend", "fa5"), ("--case", "fp8")]
)
def test_wrong_usage(arguments):
    assert isinstance(run(*arguments).exception, hotshoe.InputError)
