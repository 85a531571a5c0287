import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import hotshoe
from hotshoe.observe import files as receipts
from hotshoe.providers import cpu


def call(length=4, heads=2, dtype=torch.float32, backend="cpu", **options):
    q = torch.ones(1, length, heads, 8, dtype=dtype)
    hotshoe.attention(q, q, q, backend=backend, **options)


def test_a_receipt_says_what_ran():
    with hotshoe.record() as log:
        call(dtype=torch.bfloat16, causal=True, window_size=(3, None))
    isa, options = cpu.instruction_sets()[0], dict(causal=True, window_size=(3, -1))
    assert log.receipts == [
        hotshoe.Receipt("cpu", isa, 1, None, "cpu", "bfloat16", 2, 2, 8, 8, options, False)
    ]
    assert (
        str(log)
        == f"cpu ({isa}): 1 call; bfloat16 on cpu, 2/2 heads of 8, causal, window_size=(3, -1)"
    )


def test_lengths_never_make_a_new_kind_and_all_else_does():
    others = [dict(heads=1), dict(dtype=torch.half), dict(causal=True), dict(backend="reference")]
    others += [dict(softcap=1.0), dict(softcap=2.0), dict(sinks=torch.zeros(2))]
    with hotshoe.record() as log:
        for length in range(50):
            call(length)
        for options in others:
            call(**options)
    assert [(it.provider, it.calls, it.heads, it.dtype, it.options) for it in log.receipts] == [
        ("cpu", 50, 2, "float32", {}),
        ("cpu", 1, 1, "float32", {}),
        ("cpu", 1, 2, "float16", {}),
        ("cpu", 1, 2, "float32", {"causal": True}),
        ("reference", 1, 2, "float32", {}),
        ("cpu", 1, 2, "float32", {"softcap": 1.0}),
        ("cpu", 1, 2, "float32", {"softcap": 2.0}),
        ("cpu", 1, 2, "float32", {"sinks": "float32"}),
    ]


def test_changing_a_receipts_options_changes_no_other_receipt():
    for _ in range(2):
        with hotshoe.record() as log:
            call(causal=True)
        log.receipts[0].options.clear()
        assert [it.options for it in log.receipts] == [{"causal": True}]


def test_recording_nests_and_ends_with_its_block():
    with hotshoe.record() as outer:
        call()
        with hotshoe.record() as inner:
            call()
        call()
    call()
    assert [it.calls for log in (outer, inner) for it in log.receipts] == [3, 1]


def test_refused_calls_and_other_threads_leave_no_receipt():
    with hotshoe.record() as log:
        with pytest.raises(hotshoe.UnsupportedError):
            call(dtype=torch.float64)
        other = threading.Thread(target=call)
        other.start()
        other.join()
        call(backend="reference")
    assert [(it.provider, it.calls) for it in log.receipts] == [("reference", 1)]


def run_with_folder(folder, body):
    script = folder.parent / "script.py"
    script.write_text(f"""
import multiprocessing, os, signal, torch, hotshoe
def call(times, **options):
    for length in range(times):
        hotshoe.attention(*[torch.ones(1, length, 2, 8)] * 3, backend="cpu", **options)
if __name__ == "__main__":
    {body}
""")
    done = subprocess.run(
        [sys.executable, script], env=os.environ | {"HOTSHOE_RECEIPTS": str(folder)}
    )
    return done.returncode, [json.loads(path.read_text()) for path in folder.iterdir()]


def test_every_process_writes_its_own_counts(tmp_path):
    status, files = run_with_folder(
        tmp_path / "new folder é",
        """call(3)
    for times, method in ((5, "fork"), (7, "spawn")):
        worker = multiprocessing.get_context(method).Process(target=call, args=(times,))
        worker.start(); worker.join()
    call(1)""",
    )
    assert status == 0
    assert {file["version"] for file in files} == {1}
    assert sorted(receipt["calls"] for file in files for receipt in file["receipts"]) == [4, 5, 7]


def test_a_killed_process_leaves_every_kind(tmp_path):
    body = "call(2); call(1, causal=True); os.kill(os.getpid(), signal.SIGKILL)"
    status, (file,) = run_with_folder(tmp_path / "receipts", body)
    assert status == -signal.SIGKILL
    assert [receipt["options"] for receipt in file["receipts"]] == [{}, {"causal": True}]


def test_a_new_kind_is_appended_and_the_file_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTSHOE_RECEIPTS", str(tmp_path))
    monkeypatch.setattr(receipts, "_SECONDS_TO_SETTLE", 3600)
    call(softcap=1.0)
    (path,) = tmp_path.iterdir()
    with path.open() as first:  # a rewrite would put another file in its place
        for kinds in range(2, 40):
            call(softcap=float(kinds))
            first.seek(0)
            caps = [receipt["options"]["softcap"] for receipt in json.load(first)["receipts"]]
            assert caps == list(range(1, kinds + 1))
    path.unlink()
    call(causal=True)
    assert len(json.loads(path.read_text())["receipts"]) == 40


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOTSHOE_RECEIPTS", "~no such user")
    call()
    assert [path.parent.name for path in tmp_path.glob("*/receipts-*.json")] == ["~no such user"]


def test_a_folder_that_cannot_be_written_is_an_error_every_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOTSHOE_RECEIPTS", str(tmp_path / "file"))
    for _ in range(2):
        with pytest.raises(hotshoe.InputError, match="HOTSHOE_RECEIPTS"):
            call()


def test_a_file_reads_back_as_the_receipts_that_were_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTSHOE_RECEIPTS", str(tmp_path))
    with hotshoe.record() as log:
        call(window_size=(3, 1), sinks=torch.zeros(2))
        call(backend="reference", softmax_scale=0.5)
    (path,) = tmp_path.iterdir()
    assert [it.provider for it in log.receipts] == ["cpu", "reference"]
    assert receipts.read_file(path).receipts == log.receipts


def test_a_file_from_release_0_1_0_opens_whole():
    path = Path(__file__).parent / "data/receipts-0.1.0.json"
    found, is_settled = receipts.read_file(path)
    assert is_settled
    assert [(it.provider, it.calls, it.module) for it in found] == [
        ("reference", 3, None),
        ("reference", 1, None),
        ("reference", 1, None),
        ("torch-sdpa", 2, "0"),
    ]
    assert str(found[1]).endswith("bfloat16 on cpu, 4/2 heads of 8/4, causal, window_size=(3, -1)")
    stored = json.loads(path.read_text())["receipts"]
    assert json.dumps([{name: vars(it)[name] for name in stored[0]} for it in found]) == json.dumps(
        stored
    )
