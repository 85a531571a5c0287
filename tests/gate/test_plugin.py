"""The pytest marker, in a real run of pytest."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

TESTS = """
import pytest, torch, hotshoe
from torch.nn.functional import scaled_dot_product_attention as sdpa

q = torch.ones(1, 2, 1, 8)
mark = pytest.mark.hotshoe

def call(backend):
    hotshoe.attention(q, q, q, backend=backend)

@pytest.fixture
def called(): call("cpu")

def test_unmarked(): pytest.skip()

@mark("cpu")
def test_ran(): call("cpu"); sdpa(q, q, q)

@mark("cpu", "TORCH_SDPA", only=True)
def test_both_ran(): call("cpu"); sdpa(q, q, q)

@mark("cpu")
def test_own_receipts():
    with hotshoe.record() as log, torch.profiler.profile():
        call("cpu")
    assert [(it.calls, it.module) for it in log.receipts] == [(1, None)]

@mark("cpu")
def test_around_the_gate():
    side = lambda seed: call("cpu") or torch.zeros(3, 8, 8)
    assert hotshoe.gate.run(side, side, expect="cpu", seeds=[0]).verdict == "blind"

@mark("cpu")
def test_own_failure(): call("cpu"); assert 1 == 2

@mark("fa3")
def test_fell_back():
    try: call("fa3")
    except hotshoe.HotshoeError: call("cpu")

@mark("cpu")
def test_only_a_fixture_called(called): pass

@mark("cpu", only=True)
def test_another_ran(): call("cpu"); sdpa(q, q, q)

@mark("fa3")
def test_skip(): pytest.importorskip("no_such_kernel")

@mark("fa3")
@pytest.mark.skipif(True, reason="no GPU")
def test_skipif(): pass

@mark("cpu")
def test_skip_after_a_call(): call("cpu"); pytest.skip("second thoughts")

@mark("fa3")
@pytest.mark.xfail
def test_xfail(): call("fa3")

@mark("auto")
def test_auto(): call("auto")

@mark
def test_no_name(): call("cpu")

@mark("fa3")
class TestInherited:
    def test_inherited(self): call("cpu")

    @mark("cpu")
    def test_own_and_inherited(self): call("cpu")

@mark("cpu", only=True)
@mark("reference")
def test_stacked(): call("cpu"); call("reference")

@mark("cpu", only=True)
@mark("reference")
def test_stacked_only(): call("cpu"); call("reference"); sdpa(q, q, q)
"""

OUTCOMES = {
    "unmarked": ("skipped", ""),
    "ran": ("passed", ""),
    "both_ran": ("passed", ""),
    "own_receipts": ("passed", ""),
    "around_the_gate": ("passed", ""),
    "own_failure": ("failure", "assert 1 == 2"),
    "fell_back": ("failure", "fa3 did not run; cpu ("),
    "only_a_fixture_called": ("failure", "no call was seen"),
    "another_ran": ("failure", "only cpu may run"),
    "skip": ("failure", "no_such_kernel"),
    "skipif": ("error", "no GPU"),
    "skip_after_a_call": ("failure", "second thoughts"),
    "xfail": ("failure", "fa3 did not run"),
    "auto": ("failure", "allows a fallback"),
    "no_name": ("failure", "with at least one provider"),
    "inherited": ("failure", "fa3 did not run"),
    "own_and_inherited": ("failure", "fa3 did not run"),
    "stacked": ("passed", ""),
    "stacked_only": ("failure", "only reference and cpu may run"),
}


def run_pytest(folder, text, *options):
    (folder / "test_it.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "--strict-markers", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    done = run_pytest(folder, TESTS, "--junitxml=out.xml")
    assert done.returncode == 1, done.stdout
    return {it.get("name"): it for it in ElementTree.parse(folder / "out.xml").iter("testcase")}


@pytest.mark.parametrize("name", OUTCOMES)
def test_outcome(cases, name):
    outcome, words = OUTCOMES[name]
    result = next(iter(cases[f"test_{name}"]), ElementTree.Element("passed"))
    assert result.tag == outcome, result.text
    assert words in (result.text or "")


def test_other_projects_do_not_pay_for_importing_torch(tmp_path):
    text = "from sys import modules as it\ndef test(): assert 'hotshoe' in it and 'torch' not in it"
    done = run_pytest(tmp_path, text)
    assert done.returncode == 0, done.stdout
