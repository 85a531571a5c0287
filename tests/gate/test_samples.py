"""The check of single calls: silent for right kernels, and loud for each bug."""

from functools import partial

import pytest
import torch

import hotshoe
import models
from gate_sides import detail, faulty_kernel, kernels, statuses, within
from hotshoe import gate

OPTIONS = {
    "scale x1.05": {},
    "last key dropped": {},
    "key mask dropped": dict(key_mask=torch.arange(50).expand(6, -1) % 5 > 1),
    "mask dropped": dict(mask=torch.arange(40 * 50.0).reshape(40, 50).sin()),
    "causality dropped": dict(causal=True),
    "window dropped": dict(window_size=(5, 2)),
    "softcap dropped": dict(softcap=2.0),
    "sinks dropped": dict(sinks=torch.linspace(2, 5, 6)),
}


def side(dtype, packed=False, gain=2, **options):
    """More sequences, heads and rows than are sampled, and an image that hides everything."""

    def compute(seed):
        generator = torch.Generator().manual_seed(seed)
        q = gain * torch.randn(6, 40, 6, 16, generator=generator).to(dtype)
        k, v = torch.randn(2, 6, 50, 2, 16, generator=generator).to(dtype)
        if "key_mask" in options:
            k[:, 0] = v[:, 0] = torch.nan  # it is hidden
        if packed:
            offsets = ([0, 0, 100, 170, 240], [0, 9, 60, 60, 300])
            tensors = (it.flatten(0, 1) for it in (q, k, v))
            hotshoe.varlen_attention(*tensors, *offsets, backend="cpu", **options)
        else:
            hotshoe.attention(q, k, v, backend="cpu", **options)
        return torch.zeros(3, 8, 8)

    return compute


def calls_check(reference, candidate):
    report = gate.run(reference, candidate, expect="cpu", seeds=[0])
    assert kernels(report) == [[("cpu", 2)]] * 2  # one run and its repeat
    return statuses(report)["calls"], detail(report, "calls")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bug", OPTIONS)
def test_each_bug_is_named_on_the_side_that_has_it(bug, dtype):
    right = side(dtype, **OPTIONS[bug])
    wrong = within(partial(faulty_kernel, models.BUGS[bug]), right)
    status, text = calls_check(right, wrong)
    assert status == "failed"
    assert "of the candidate are wrong: call 1" in text
    assert "of the reference" not in text


def test_a_bug_that_both_sides_share_is_caught():
    right = side(torch.float32, packed=True, causal=True)
    assert calls_check(right, right)[0] == "passed"
    wrong = within(partial(faulty_kernel, models.BUGS["causality dropped"]), right)
    status, text = calls_check(wrong, wrong)
    assert (status, text.count("are wrong")) == ("failed", 2)


def test_paged_calls_with_alibi_are_sampled():
    def right(seed):
        generator = torch.Generator().manual_seed(seed)
        q, k, v = torch.randn(3, 4, 8, 2, 16, generator=generator)
        pages, slopes = ([[3, 1], [0, 2]], [16, 11]), torch.tensor([0.5, 0.1])
        hotshoe.paged_attention(q[:2], k, v, *pages, alibi_slopes=slopes, backend="cpu")
        return torch.zeros(3, 8, 8)

    assert calls_check(right, right)[0] == "passed"
    wrong = within(partial(faulty_kernel, models.BUGS["scale x1.05"]), right)
    assert calls_check(right, wrong)[0] == "failed"


def test_the_report_says_that_dropout_prevents_sampling():
    status, text = calls_check(side(torch.float32), side(torch.float32, dropout_p=0.1))
    assert status == "not-run"
    assert "the candidate's calls have dropout" in text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gain", [0, 1e2, 1e4])
def test_scores_of_any_size_raise_no_false_alarm(dtype, gain):
    right = side(dtype, gain=gain)
    assert calls_check(right, right)[0] == "passed"
