"""A backend's results and gradients against the oracle's."""

import torch

import hotshoe
import oracle
from hotshoe.core.call import checked_call
from hotshoe.providers.registry import FAMILIES
from hotshoe.selection.dispatch import run_backward

TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def tensors(queries=(2, 5), keys=(2, 9), heads=4, kv_heads=2, size=16, dtype=torch.float32):
    shapes = [(*queries, heads, size), *[(*keys, kv_heads, size)] * 2]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def assert_matches(backend, q, k, v, *offsets, lse=True, gradients=False, run=None, **options):
    """`offsets` make it a packed call. Returns the one receipt."""
    inputs = [tensor.detach().requires_grad_(gradients) for tensor in (q, k, v)]
    run = run or (hotshoe.varlen_attention if offsets else hotshoe.attention)
    with hotshoe.record() as log:
        result = run(*inputs, *offsets, backend=backend, return_lse=lse, **options)
    options.pop("deterministic", None)
    expected = (oracle.packed if offsets else oracle.dense)(*inputs, *offsets, **options)
    out = result[0] if lse else result
    tolerance = TOLERANCES[q.dtype]
    assert out.dtype == q.dtype
    torch.testing.assert_close(out.double(), expected[0], atol=tolerance, rtol=tolerance)
    if lse:
        assert result[1].dtype == torch.promote_types(q.dtype, torch.float32)
        within = min(tolerance, 3e-3)
        torch.testing.assert_close(result[1].double(), expected[1], atol=within, rtol=within)
    if gradients:
        d_out = torch.randn_like(out)
        found = torch.autograd.grad(out, inputs, d_out)
        truth = torch.autograd.grad(expected[0], inputs, d_out.double())
        torch.testing.assert_close(found, truth, atol=2 * tolerance, rtol=2 * tolerance)
    (receipt,) = log.receipts
    assert receipt.calls == 1
    return receipt


def assert_near(backend, q, k, v, *offsets, within, lse=False, run=None, **options):
    """For an approximate provider: `within` bounds the relative L2 error. Returns the receipt."""
    before = [tensor.clone() for tensor in (q, k, v)]
    run = run or (hotshoe.varlen_attention if offsets else hotshoe.attention)
    with hotshoe.record() as log:
        result = run(q, k, v, *offsets, backend=backend, return_lse=lse, **options)
    torch.testing.assert_close([q, k, v], before, atol=0, rtol=0, equal_nan=True)
    exact, exact_lse = (oracle.packed if offsets else oracle.dense)(q, k, v, *offsets, **options)
    out = result[0] if lse else result
    assert (out.dtype, out.shape) == (q.dtype, exact.shape)
    assert (out.double() - exact).norm() <= within * exact.norm()
    assert not out[exact.eq(0).all(-1)].any()
    if lse:
        torch.testing.assert_close(result[1].double(), exact_lse, atol=3 * within, rtol=0)
    (receipt,) = log.receipts
    assert (receipt.provider, receipt.calls, receipt.approximate) == (backend, 1, True)
    return receipt


def assert_backward_from_lse(backend, q, k, v, key_mask=None, **options):
    """As ring attention does it: each half of the keys gives its share of the gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, lse = oracle.dense(*inputs, key_mask=key_mask, **options)
    d_out = torch.randn_like(q)
    expected = torch.autograd.grad(out, inputs, d_out.double())
    shares = []
    middle = k.shape[1] // 2
    for keys in [slice(None)] if options.get("causal") else [slice(middle), slice(middle, None)]:
        visible = None if key_mask is None else key_mask[:, keys]
        call = checked_call(q, k[:, keys], v[:, keys], key_mask=visible, **options)
        with hotshoe.record() as log:
            shares.append(run_backward(call, backend, out.to(q.dtype), lse.float(), d_out))
        (receipt,) = log.receipts
        assert receipt.provider in FAMILIES.get(backend, [backend])
        assert (receipt.calls, receipt.options["external_backward"]) == (1, True)
    dq, dk, dv, *_ = zip(*shares, strict=True)
    found = sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)
    tolerance = 2 * TOLERANCES[q.dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def codes(caught):
    """Of the error that `pytest.raises` caught."""
    return {reason.code for reason in caught.value.reasons}
