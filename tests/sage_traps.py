"""Tests that `sage` guards against SageAttention's traps, for any fixture `sage`.

test_sage.py runs them on doubles, and on_interpreted_sage.py on the real Triton kernels.
"""

import pytest
import torch

import hotshoe
import oracle
from comparing import assert_near, codes, tensors
from hotshoe.conformance import matrix
from quantising import error_of

ERROR = 0.02  # for the kernels that keep V in float16


def inputs(queries=(1, 70), keys=(1, 128), size=64):
    return tensors(queries, keys, size=size, dtype=torch.float16)


def near(*given, **options):
    return assert_near("sage", *given, within=ERROR, **options)


def attend(*given, **options):
    function = hotshoe.varlen_attention if len(given) > 3 else hotshoe.attention
    with hotshoe.record() as log:
        out = function(*given, backend="sage", **options)
    assert [(it.provider, it.approximate) for it in log.receipts] == [("sage", True)]
    return out


def bare(sage, q, k, v, **options):
    """The package's own function, to show that a trap is real."""
    function = getattr(sage, "sageattn_qk_int8_pv_fp16_triton", sage.sageattn)
    return function(q, k, v, tensor_layout="NHD", **options)


def quick_cases():
    """`verify`'s cases, but for those that become a large causal square."""
    return [it for it in matrix.CASES if not it.fields.get("causal") or it.lengths.keys[0] < 1000]


def is_first(sage):
    return not hasattr(sage, "sageattn_qk_int8_pv_fp16_triton")


def test_the_scale_arrives_and_a_mask_is_refused(sage):
    q, k, v = inputs()
    assert torch.equal(bare(sage, q, k.clone(), v, scale=0.05), bare(sage, q, k.clone(), v))
    near(q, k, v, softmax_scale=0.05)
    for mask, code in ((torch.ones(70, 128).bool(), "bool"), (torch.ones(70, 128).half(), "float")):
        with pytest.raises(hotshoe.UnsupportedError) as caught:
            attend(q, k, v, mask=mask)
        assert codes(caught) == {f"unsupported-{code}-mask"}


def test_k_is_centred_and_never_overwritten_even_as_v(sage):
    q, k, _ = inputs()
    k += 20
    near(q, k, k)
    near(q, k, torch.randn_like(k), lse=not is_first(sage))
    if is_first(sage):
        bare(sage, q, k, k)
        assert k.mean().abs() < 1


def test_77_keys_are_right_or_refused(sage):
    q, k, v = inputs(keys=(1, 77))
    if not is_first(sage):
        near(q, k, v, lse=True)
        return
    assert error_of(bare(sage, q, k.clone(), v), oracle.dense(q, k, v)[0]) > 0.2
    for given in ((q, k, v), (q[0], k[0], v[0], [0, 70], [0, 77])):
        with pytest.raises(hotshoe.UnsupportedError) as caught:
            attend(*given)
        assert codes(caught) == {"unsupported-key-count"}


@pytest.mark.parametrize(("queries", "keys"), [(77, 77), (30, 77), (140, 77), (1, 77), (1, 128)])
def test_causal_aligns_the_last_query_with_the_last_key(sage, queries, keys):
    near(*inputs((1, queries), (1, keys)), causal=True, lse=not is_first(sage))


def test_large_values_do_not_overflow(sage):
    q, k, v = inputs()
    q, v = q / 100, v * 50 + 1200
    assert not bare(sage, q, k.clone(), v).isfinite().any()
    near(q, k, v)


def test_zeros_give_zeros(sage):
    assert not attend(*(it * 0 for it in inputs())).any()


def test_one_sequence_never_changes_anothers_rounding(sage):
    q, k, v = inputs((150,), (256,))
    offsets = [0, 70, 70, 75, 150], [0, 128, 192, 192, 256]
    near(q, k, v, *offsets, lse=not is_first(sage))
    expected = attend(q, k, v, *offsets)[:70]
    q[70:], k[128:], v[128:] = torch.nan, torch.nan, 6e4
    assert torch.equal(attend(q, k, v, *offsets)[:70], expected)


def test_a_hidden_key_never_changes_anothers_rounding(sage):
    q, k, v = inputs((2, 70), (2, 128))
    key_mask = torch.arange(128) >= torch.tensor([[128], [50]])
    if is_first(sage):
        with pytest.raises(hotshoe.UnsupportedError, match="unsupported-key-mask"):
            attend(q, k, v, key_mask=key_mask)
        return
    near(q, k, v, key_mask=key_mask, lse=True)
    expected = attend(q, k, v, key_mask=key_mask)
    k[~key_mask], v[~key_mask] = torch.nan, 6e4
    assert torch.equal(attend(q, k, v, key_mask=key_mask), expected)


def test_a_nan_reaches_the_output(sage):
    q, k, v = inputs()
    q[0, 3, 1, 0] = torch.nan
    assert attend(q, k, v).isnan().any(-1).nonzero().tolist() == [[0, 3, 1]]
    k[0, 5, 1, 0] = torch.nan
    assert attend(q, k, v)[:, :, 2:].isnan().all()


@pytest.mark.parametrize("size", [40, 96])
def test_other_head_sizes_keep_their_own_scale(sage, size):
    near(*inputs(size=size))


def test_gradients_are_refused(sage):
    q, k, v = inputs()
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        attend(q.requires_grad_(), k, v)
    assert codes(caught) == {"unsupported-gradients"}


def test_keys_and_values_at_the_end_of_float16_stay_finite(sage):
    q, k, v = torch.randn(3, 1, 64, 2, 64, generator=torch.Generator().manual_seed(0)).half()
    q[..., 0], k[..., 0], k[:, 0, :, 0] = 0, 5e4, -5e4
    assert (attend(q, k, v * 0 + 65504).float() / 65504 - 1).abs().max() < 0.05
