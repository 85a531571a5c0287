"""`make gpu`: on a real accelerator where there is one, and its parts on the CPU."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import types
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import doubles
import hotshoe
import models as planting
import quantising
import support_table
from gpu import calls, kit, models, plan, run, timings, watching
from gpu.summary import summary
from hotshoe.bench.shapes import parse_shape
from hotshoe.core import devices
from hotshoe.verify import workers
from hotshoe.verify.results import Finding, Result, ResultFile, describe_setup, read_runs
from lanes import ROOT
from machines import H100

COMMAND = [sys.executable, "-m", "gpu"]

# Its float16 case waits for as long as the file `hold` exists, and notes the waiting process there.
HESITANT = """
import os, pathlib, time, torch
hold = pathlib.Path(__file__).with_name("hold")
def flash_attn_func(q, k, v):
    if q.dtype == torch.float16 and hold.exists():
        hold.write_text(str(os.getpid()))
        time.sleep(600)
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)
"""


def results_in(folder):
    return [it for path in folder.glob("*.jsonl") for run in read_runs(path) for it in run.results]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_everything_holds_on_the_accelerator(tmp_path):
    if devices.checked_device(None) == "cpu":
        pytest.skip("needs an accelerator")
    done = subprocess.run([*COMMAND, "--budget=3600", f"--results={tmp_path}"], cwd=ROOT)
    assert done.returncode == 0
    assert {it.stage for it in results_in(tmp_path)} >= {"packed", "verify", "compile", "bench"}


@pytest.mark.skipif(sys.platform != "linux", reason="it watches a process through /proc")
def test_a_killed_run_leaves_its_results_and_the_next_goes_on(tmp_path, monkeypatch):
    (tmp_path / "hesitant.py").write_text(HESITANT)
    (hold := tmp_path / "hold").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [*COMMAND, "--device=cpu", "--kit=none", "--jobs=1", f"--results={tmp_path}"]
    command += ["--backend=import:hesitant", "--case=verify: float*, forward"]
    command += ["--case=verify: plain, forward"]

    def own_results():  # the run also takes over those of the tree, if they have its setup
        return [it for it in results_in(tmp_path) if it.provider == "import:hesitant"]

    with subprocess.Popen(command, cwd=ROOT) as first:
        try:
            wait_for(lambda: hold.read_text() and own_results())
        finally:
            first.send_signal(signal.SIGKILL)
    before, state = own_results(), Path(f"/proc/{hold.read_text()}/stat")

    def child_is_gone():
        with contextlib.suppress(OSError):
            return state.read_text().split()[2] == "Z"
        return True

    wait_for(child_is_gone)
    hold.unlink()
    second = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert second.returncode == 0
    after = own_results()
    assert len(list(tmp_path.glob("*.jsonl"))) == 1
    assert 0 < len(before) < len(after)
    assert len({it.case for it in after}) == len(after)
    assert {"plain, forward", "float16, forward", "float32, forward"} <= {it.case for it in after}
    assert "skipped: the kit: there is none" in second.stdout


def test_a_hang_costs_one_case_and_the_deadline_costs_none(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    job = workers.Job("packed", calls.packed, "import:stuck", "cpu", ["a"])
    assert list(workers.run([job], time.monotonic() + 0.1)) == []
    found = workers.run([job, job._replace(cases=["b"])], time.monotonic() + 60, case_seconds=0.1)
    assert [(it.case, it.finding.status) for it in found] == [("a", "crashed"), ("b", "crashed")]


class Clock:
    """Stands in for time and for the processes. Every case takes a second, and passes."""

    def __init__(self, monkeypatch):
        self.now, self.turns = 0, []
        monkeypatch.setattr(plan, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(workers, "run", self.run)

    def run(self, jobs, deadline, processes, case_seconds):
        for job in list(jobs):
            for case in job.cases:
                if self.now < deadline:
                    self.now += 1
                    self.turns.append((job.stage, processes))
                    yield Result(job.stage, job.provider, case, Finding("passed"))


def test_timings_get_their_turn_alone_and_a_second_run_finishes_the_rest(monkeypatch):
    clock, stages, backends = Clock(monkeypatch), plan.stages("cpu"), ["auto", "torch-flash"]
    first = plan.Plan(stages, backends, "cpu", [])
    total = first.cases_left()
    first.run(75, 16, 120, lambda result: None)
    packed, timed = 2 * len(calls.PACKED), 2 * len(timings.cases("cpu"))
    assert clock.turns == [
        *[("packed", 16)] * packed,
        *[("verify", 16)] * (45 - packed),
        *[("bench", 1)] * timed,
        *[("verify", 16)] * (30 - timed),
    ]
    second = plan.Plan(stages, backends, "cpu", first.results)
    second.run(10_000, 16, 120, lambda result: None)
    assert len({(it.stage, it.provider, it.case) for it in second.results}) == total
    assert len(second.results) == total
    skipped = {it.stage for it in second.results if it.finding.status == "skipped"}
    assert skipped == {"capture"}


def test_the_filter_sees_stages_and_cases():
    stages = plan.filtered(plan.stages("cpu"), ["MODEL: flux", "compile:"])
    kept = {stage.name: stage.cases for stage in stages if stage.cases}
    assert kept == {"compile": list(calls.COMPILED), "model": ["Flux"]}
    with pytest.raises(hotshoe.InputError, match="matches none"):
        plan.filtered(stages, ["fp8"])


def test_the_shapes_for_accelerators_can_be_read():
    names = [it for it in timings.cases("cuda:0") if not it.startswith("Llama")]
    shapes = [parse_shape(name.removesuffix(", backward")) for name in names]
    assert any(shape.batch == shape.queries == 1 for shape in shapes)


def test_other_code_kit_or_hardware_gets_another_file(tmp_path):
    (source := tmp_path / "step.py").write_text("one")
    setup = describe_setup("cpu", tmp_path)
    source.write_text("two")
    others = [describe_setup("cpu", tmp_path), setup | {"kit": {"fa3": "0"}}, setup | {"name": "x"}]
    assert len({run._path_for(it, tmp_path) for it in [setup, *others]}) == 4


def test_an_edit_during_a_run_stops_it(tmp_path):
    (source := tmp_path / "step.py").touch()
    require_unchanged = run._watch([source])
    require_unchanged()
    os.utime(source, (0, 0))
    with pytest.raises(hotshoe.InputError, match="has changed during the run"):
        require_unchanged()


def test_a_torn_line_costs_only_itself_and_no_folder_is_written(tmp_path):
    path, finding = tmp_path / "results.jsonl", Finding("crashed", "/home/me/lib/_C.so: 8/2 heads")
    ResultFile(path, {}).add(Result("verify", "a", "plain", finding))
    path.write_text(path.read_text() + '{"stage": "ver')
    ResultFile(path, {}).add(Result("verify", "b", "plain", finding))
    found = [(it.provider, it.finding.detail) for it in results_in(tmp_path)]
    assert found == [("a", ".../_C.so: 8/2 heads"), ("b", ".../_C.so: 8/2 heads")]


class ReplayedGraph(TorchDispatchMode):
    """A graph for the CPU: it notes the ops, and runs them again into the same tensors."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.ops:
            again = tree_leaves(op(*args, **kwargs))
            for old, new in zip(tree_leaves(result), again, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("replays", [True, False])
def test_capture_passes_only_if_the_replay_computes_the_answer(monkeypatch, replays):
    monkeypatch.setattr(torch.cpu, "CPUGraph", ReplayedGraph, raising=False)
    monkeypatch.setattr(torch.cpu, "graph", lambda graph: graph, raising=False)
    if not replays:
        monkeypatch.setattr(ReplayedGraph, "replay", lambda self: None)
    assert not any(stage.missing for stage in plan.stages("cpu"))
    found = calls.captured("torch-flash", "cpu", "causal")
    expected = ("passed", "torch-flash") if replays else ("wrong", None)
    assert (found.status, found.data.get("provider")) == expected


def test_an_admitted_call_that_will_not_compile_has_crashed(monkeypatch):
    def refusing(function, fullgraph):
        raise NotImplementedError(f"fullgraph={fullgraph} is not supported")

    monkeypatch.setattr(torch, "compile", refusing)
    found = calls.compiled("torch-flash", "cpu", "causal")
    assert (found.status, "fullgraph=True" in found.detail) == ("crashed", True)


@pytest.mark.parametrize(("habits", "status"), [({}, "passed"), (dict(lse_base=2), "wrong")])
def test_the_packed_call_is_judged(monkeypatch, habits, status):
    backend = doubles.install(monkeypatch, "vendor", doubles.build(doubles.FA4, **habits))
    found = calls.packed(backend, "cpu", "GQA with LSE")
    assert (found.status, found.data.get("provider")) == (status, None if habits else backend)


@pytest.mark.parametrize("name", models.MODELS)
def test_each_model_agrees_with_stock_and_shows_a_wrong_scale(name):
    found = models.attached("cpu", "cpu", name)
    assert (found.status, found.data["provider"]) == ("passed", "cpu")
    assert found.data["difference"] < found.data["tolerance"] / 2
    with planting.planted("scale x1.05"):
        assert models.attached("cpu", "cpu", name).status == "wrong"


@pytest.mark.parametrize("case", [watching.OURS, watching.STOCK])
@pytest.mark.parametrize("backend", ["auto", "torch-flash", "fa3-standalone"])
def test_a_watch_is_held_to_what_ran(monkeypatch, backend, case):
    doubles.install_as(monkeypatch, "fa3-standalone")
    if backend == "fa3-standalone":
        doubles.pretend(monkeypatch, H100)
    assert watching.watched(backend, "cpu", case).status == "passed"
    monkeypatch.setattr("hotshoe.observe.log.Log._add", lambda *arguments: None)
    assert watching.watched(backend, "cpu", case).status == "wrong"


@pytest.mark.parametrize(("backend", "version"), [("sage", 1), ("sage", 2), ("fa3-fp8", 2)])
def test_the_stages_judge_an_approximate_provider_by_its_own_error(monkeypatch, backend, version):
    doubles.install_as(monkeypatch, "fa3-standalone")
    doubles.install(monkeypatch, "sageattention", quantising.sage(version))
    doubles.pretend(monkeypatch, H100)
    monkeypatch.setattr("hotshoe.conformance.matrix.detect_host", lambda device: H100)
    found = [
        calls.compiled(backend, "cpu", "causal"),
        watching.watched(backend, "cpu", watching.OURS),
        timings.timed(backend, "cpu", "1,4,256,128"),
        models.attached(backend, "cpu", "MultiheadAttention"),  # it has 77 keys
    ]
    assert [it.status for it in found] == ["passed"] * 3 + ["passed" if version == 2 else "refused"]
    assert ("the worst row" in found[0].data["errors"], "error" in found[2].data) == (True, True)


def test_a_missing_library_is_skipped_with_its_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    found = models.attached("cpu", "cpu", "Flux")
    assert (found.status, "diffusers will not import" in found.detail) == ("skipped", True)


def test_the_summary_says_where_a_call_misses_its_goal():
    def timing(shape, seconds, bare=None):
        data = dict(provider="torch-flash", seconds=seconds, stock_seconds=1e-3, operations=1e9)
        return Result("bench", "auto", shape, Finding("passed", "", data | {"bare_seconds": bare}))

    lines = summary([timing("level", 1.01e-3), timing("halved", 2e-3), timing("few", 1e-3, 8e-4)])
    assert [it for it in lines if "slower" in it] == [
        "auto is slower than stock on halved, by 100%",
        "auto is slower than its bare kernel on few, by 25%",
    ]


def test_an_out_of_tree_backend_is_imported(tmp_path, monkeypatch):
    (tmp_path / "torch_toy.py").write_text("raise ImportError('the toy has no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hotshoe.InputError, match="the toy has no driver"):
        devices.checked_device("toy:1")


def test_the_support_table_counts_the_newest_results_of_each_device(tmp_path):
    def write(name, started, *statuses):
        setup = dict(device="cuda", name="NVIDIA H200", capability=[9, 0], rocm=None)
        lines = [{"version": 1, "started": started, "setup": setup}]
        for case, status in enumerate(statuses):
            lines.append(Result("verify", "fa3-standalone", str(case), Finding(status)).as_json())
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))

    write("a.jsonl", "2026-02-01", "passed", "passed", "refused", "skipped", "crashed")
    write("b.jsonl", "2026-01-01", "passed")
    rows = [row.strip("| ").split(" | ") for row in support_table.support(tmp_path).splitlines()]
    assert [(row[0], row[1], row[-1]) for row in rows[2:] if row[-1] != "no"] == [
        ("`fa3-standalone`", "H100", "NVIDIA H200: 2 passed, 1 failed")
    ]


def test_a_set_holds_what_its_recipe_names_and_keeps_to_its_size(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "toy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy/kernel.py", "")
        wheel.writestr("toy/server.py", "")
        wheel.writestr("toy-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy\nVersion: 1")
        wheel.writestr("toy-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    parts = [kit.Part("toy==1", ("toy/k*",), (("toy/__init__.py", ""),))]
    archive = kit.build("toy", parts, "3.12", tmp_path / "kit")
    site = kit.unpacked([archive], tmp_path / "cache")
    assert sorted(it.name for it in site.glob("toy/*")) == ["__init__.py", "kernel.py"]
    monkeypatch.setattr(kit, "MOST_BYTES", 10)
    assert kit.build("toy", parts, "3.12", tmp_path / "kit") == archive
    with pytest.raises(kit.KitError, match="10 are allowed"):
        kit.build("toy", [], "3.12", tmp_path / "kit")
    archive.write_bytes(archive.read_bytes()[:100])
    with pytest.raises(kit.KitError, match="is damaged"):
        kit.unpacked([archive], tmp_path / "cache")
