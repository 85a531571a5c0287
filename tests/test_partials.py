import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hotshoe
import oracle
from cases import assert_close


def weighed(out, lse):
    return (out * out).sum() + lse.masked_fill(lse == oracle.NEVER, 0).sin().sum()


@settings(max_examples=60)
@given(
    cuts=st.lists(st.integers(0, 12), max_size=3),
    visible=st.sampled_from([0.0, 0.15, 1.0]),
    sinks=st.sampled_from([None, (4,), (3, 4)]),
    as_pack=st.booleans(),
)
def test_parts_and_sinks_give_the_whole_with_its_gradients(cuts, visible, sinks, as_pack):
    q, k, v = (
        torch.randn(1, *shape, 8, requires_grad=True) for shape in ((4, 4), (12, 2), (12, 2))
    )
    inputs = [q, k, v] + ([torch.randn(sinks, requires_grad=True)] if sinks else [])
    mask = torch.rand(4, 12) < visible
    pieces = (t.tensor_split(sorted(cuts), 1) for t in (k, v, mask))
    parts = [
        hotshoe.attention(q, k, v, mask=mask, return_lse=True, backend="cpu")
        for k, v, mask in zip(*pieces, strict=True)
    ]
    expected = oracle.dense(q, k, v, mask=mask, sinks=inputs[3] if sinks else None)
    if as_pack:
        *parts, expected = ((out[0], lse[0]) for out, lse in (*parts, expected))
    found = hotshoe.merge(*zip(*parts, strict=True))
    if sinks:
        found = hotshoe.apply_sinks(*found, inputs[3])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(weighed(*result), inputs) for result in (found, expected)))


@pytest.mark.parametrize("marker", [-torch.inf, torch.inf])
def test_an_empty_part_adds_nothing_whatever_it_holds(marker):
    out, lse = torch.randn(3, 2, 8).bfloat16(), torch.randn(2, 3) * 200
    merged = hotshoe.merge(
        [torch.full_like(out, torch.nan), out], [torch.full_like(lse, marker), lse]
    )
    assert all(map(torch.equal, merged, (out, lse)))


def test_sinks_of_minus_infinity_leave_an_empty_row_empty():
    out, lse = torch.zeros(3, 2, 8), torch.full((2, 3), -torch.inf)
    assert all(map(torch.equal, hotshoe.apply_sinks(out, lse, lse.T), (out, lse)))


OUT, LSE = torch.zeros(2, 5, 3, 8), torch.zeros(2, 3, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "got 0 and 0"),
        ([OUT, OUT], [LSE], "got 2 and 1"),
        ([OUT], [LSE.mT], r"lses\[0\] must be float with shape \(2, 3, 5\)"),
        ([OUT, OUT.half()], [LSE, LSE], r"outs\[1\] is a torch.float16"),
        ([OUT, OUT[..., :4]], [LSE, LSE], r"outs\[1\]"),
        ([OUT, None], [LSE, LSE], r"outs\[1\] must be a torch.Tensor"),
        (None, [LSE], "outs must be a list"),
        (OUT, LSE, "outs must be a list"),
    ],
)
def test_merge_refuses_what_does_not_fit(outs, lses, message):
    with pytest.raises(hotshoe.InputError, match=message):
        hotshoe.merge(outs, lses)


def test_apply_sinks_refuses_the_wrong_number_of_heads():
    with pytest.raises(hotshoe.InputError, match=r"shape \(3,\) or \(n, 3\)"):
        hotshoe.apply_sinks(OUT, LSE, torch.zeros(5))
