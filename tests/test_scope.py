"""Which backend is in force, and what `explain` and `auto` say about it."""

import asyncio
import contextlib
import itertools
import logging
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hotshoe
from hotshoe.providers import cpu
from hotshoe.selection import choice

Q = torch.ones(1, 4, 2, 8)


@pytest.fixture
def forgotten():
    choice.forget()
    yield
    choice.forget()


def ran(q=Q, **options):
    with hotshoe.record() as log:
        hotshoe.attention(q, q, q, **options)
    (receipt,) = log.receipts
    assert hotshoe.explain(q, q, q, **options).provider == receipt.provider
    return receipt.provider


def test_argument_beats_use_beats_environment_beats_auto(monkeypatch):
    assert ran() != "reference"
    monkeypatch.setenv("HOTSHOE_BACKEND", " Reference\n")
    assert ran() == "reference"
    with hotshoe.use("cpu"):
        assert ran() == "cpu"
        assert ran(backend="reference") == "reference"
        with pytest.raises(ZeroDivisionError), hotshoe.use("reference"):
            _ = 1 / 0
        assert ran() == "cpu"
    monkeypatch.setenv("HOTSHOE_BACKEND", "")
    assert ran() != "reference"


@pytest.mark.parametrize("backend", [["cpu", "reference"], ("CPU", "reference"), "cpu, reference"])
def test_a_written_order_is_the_only_fallback(backend):
    assert ran(backend=backend) == "cpu"
    assert ran(Q.double(), backend=backend) == "reference"
    with pytest.raises(hotshoe.UnsupportedError):
        ran(Q.double(), backend="cpu")


def test_an_unknown_name_is_refused_when_it_is_selected():
    with pytest.raises(hotshoe.InputError, match="did you mean 'cpu'"):
        hotshoe.use("cpuu")


def test_use_belongs_to_its_thread():
    both_inside = threading.Barrier(2)

    def work(backend):
        with hotshoe.use(backend):
            both_inside.wait(60)
            found = ran()
            both_inside.wait(60)
        return found

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, ["cpu", "reference"])) == ["cpu", "reference"]


def test_use_belongs_to_its_task():
    async def work(backend):
        with hotshoe.use(backend):
            await asyncio.sleep(0)
            return ran()

    async def both():
        return await asyncio.gather(work("cpu"), work("reference"))

    assert asyncio.run(both()) == ["cpu", "reference"]


def block(x):
    return hotshoe.attention(x.sin(), x, x).cos()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_uses_the_forwards_provider_wherever_backward_runs(reentrant, monkeypatch):
    monkeypatch.setenv("HOTSHOE_BACKEND", "cpu")
    x = torch.randn(1, 4, 2, 8, requires_grad=True)
    with hotshoe.use("reference"):
        first = checkpoint(block, x, use_reentrant=reentrant)
    second = checkpoint(block, first[:, :, :1], use_reentrant=reentrant)
    with hotshoe.use("torch-flash"), hotshoe.record() as log:
        second.sum().backward()
    assert {receipt.heads: receipt.provider for receipt in log.receipts} == {
        2: "reference",
        1: "cpu",
    }


@pytest.mark.parametrize("reentrant", [False, True])
def test_use_inside_a_checkpointed_function_holds_when_it_is_repeated(reentrant):
    def scoped(x):
        with hotshoe.use("reference"):
            return block(x)

    x = torch.randn(1, 4, 2, 8, requires_grad=True)
    with hotshoe.use("cpu"), hotshoe.record() as log:
        checkpoint(scoped, x, use_reentrant=reentrant).sum().backward()
    assert sum(receipt.calls for receipt in log.receipts) == 2
    assert {receipt.provider for receipt in log.receipts} == {"reference"}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("inner_backend", [None, "torch-sdpa"])
def test_nested_checkpoints_keep_the_provider_too(reentrant, inner_backend):
    def nested(x, depth=0):
        if depth == len(reentrant):
            return block(x)
        is_scoped = depth == 1 and inner_backend
        with hotshoe.use(inner_backend) if is_scoped else contextlib.nullcontext():
            return checkpoint(nested, x.cos(), depth + 1, use_reentrant=reentrant[depth]).sin()

    x = torch.randn(1, 4, 2, 8, requires_grad=True)
    with hotshoe.use("reference"):
        out = nested(x)
    with hotshoe.use("torch-flash"), hotshoe.record() as log:
        out.sum().backward()
    assert {receipt.provider for receipt in log.receipts} == {inner_backend or "reference"}


def test_explain_runs_nothing_and_gives_each_rejection():
    q = Q[0].double()
    with hotshoe.record() as log:
        plan = hotshoe.explain(q, q, q, [0, 4], causal=True, backend="cpu,reference")
        refused = hotshoe.explain(q, q, q, cu_seqlens_q=[0, 4], backend="cpu")
    assert (plan.provider, refused.provider, log.receipts) == ("reference", None, [])
    assert [reason.code for reason in plan.rejected["cpu"]] == ["unsupported-dtype"]
    assert "float64" in str(refused)
    with pytest.raises(hotshoe.InputError, match="dense"):
        hotshoe.explain(q, q, q, [0, 4], mask=torch.ones(4, 4))


def test_auto_warns_once_when_only_reference_is_left(forgotten):
    options = dict(q=Q.double(), softcap=3.0, sinks=torch.zeros(Q.shape[2]))
    with pytest.warns(hotshoe.FallbackWarning, match="only the slow reference") as seen:
        assert [ran(**options), ran(causal=True, **options)] == ["reference"] * 2
    assert len(seen) == 1


def test_a_kernel_that_was_not_built_says_how_to_build_it(forgotten, monkeypatch):
    monkeypatch.setattr(cpu, "_EXTENSION", "hotshoe._never_built")
    with pytest.raises(hotshoe.UnavailableError, match=r"not built.*\n.*GCC") as caught:
        ran(backend="cpu")
    assert isinstance(caught.value.__cause__, ModuleNotFoundError)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [ran(), ran(causal=True)] == ["torch-flash"] * 2
    assert ["not-built" in str(warning.message) for warning in seen] == [True]


def test_each_first_choice_is_logged(forgotten, caplog):
    with caplog.at_level(logging.INFO, "hotshoe"):
        for length in (3, 5):
            ran(torch.ones(1, length, 2, 8), backend="cpu")
    (line,) = caplog.messages
    assert cpu.instruction_sets()[0] in line


def test_import_and_help_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; import hotshoe.cli; hotshoe.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "bench" in done.stdout
