"""Hub FlashAttention 3 against itself, as the real client loads it from a Hub on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from local_hub import OLDER_EXACT, STABLE_ABI, LocalHub

FA3 = "kernels-community/flash-attn3"


def play(hub, home, *scenes):
    command = [sys.executable, Path(__file__).with_name("hub_scenes.py"), *scenes]
    done = subprocess.run(command, env=hub.environment(home), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def checks(report, field="status"):
    return {check["name"]: check[field] for check in report["checks"]}


def main_kernels(report):
    return [it for side in report["kernels"].values() for it in side if it["component"] == ""]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with LocalHub() as hub:
        commits = [hub.publish(FA3, version, [STABLE_ABI]) for version in ("v1", "v2")]
        scenes = ("intended", "guarded", "other_commit", "in_a_subprocess", "command")
        return commits, play(hub, tmp_path_factory.mktemp("home"), *scenes)


def test_when_the_build_is_missing_and_both_sides_fall_back_it_is_wrong_kernel(tmp_path):
    with LocalHub() as hub:
        hub.publish(FA3, "v1", [OLDER_EXACT])
        report = play(hub, tmp_path, "guarded")["guarded"]
    assert [(it["ssim"], it["psnr"]) for it in report["scores"]] == [(1.0, None)]  # identical
    assert (report["verdict"], report["passed"]) == ("wrong-kernel", False)
    assert [it["provider"] for it in main_kernels(report)] == ["torch-flash"] * 2
    assert checks(report, "detail")["kernels"].count("where fa3-hub was expected") == 2


@pytest.mark.parametrize(
    ("scene", "evidence", "not_run"),
    [
        ("intended", "receipts", ["latents"]),
        ("guarded", "receipts", ["latents"]),
        ("command", "receipts", []),
        ("in_a_subprocess", "receipts of another process", ["latents", "calls"]),
    ],
)
def test_stock_against_attached_passes_with_both_commits(served, scene, evidence, not_run):
    (commit, _), reports = served
    report = reports[scene]
    assert report["verdict"] == "pass", report
    assert [name for name, it in checks(report).items() if it == "not-run"] == not_run
    found = [
        (it["provider"], it["build"], it["calls"], it["evidence"]) for it in main_kernels(report)
    ]
    build = f"{FA3} v1, {STABLE_ABI}, commit {commit}"
    calls = 2 * 2 * 4  # runs, layers, steps
    assert found == [("fa3-hub", build, calls, it) for it in ("its Python function", evidence)]


def test_another_commit_is_another_build(served):
    commits, reports = served
    report = reports["other_commit"]
    assert report["verdict"] == "wrong-kernel"
    assert [it["provider"] for it in main_kernels(report)] == ["fa3-hub"] * 2  # by either name
    assert all(commit in checks(report, "detail")["kernels"] for commit in commits)
