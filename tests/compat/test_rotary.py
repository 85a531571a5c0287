import pytest
import torch

import hotshoe
from flash_oracle import assert_close, assert_same_gradients, int32, tables, turned
from hotshoe.compat.flash_attn.layers import rotary

either_pairing = pytest.mark.parametrize("interleaved", [False, True])


@either_pairing
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offsets", [3, int32(7, 0)])
def test_a_batch(interleaved, inplace, dtype, offsets):
    x, (cos, sin) = torch.randn(2, 5, 3, 16).to(dtype).requires_grad_(), tables(12, 6, dtype)
    positions = torch.as_tensor(offsets).view(-1, 1) + torch.arange(5)
    expected, before = turned(x, cos, sin, positions, interleaved), x.detach().clone()
    out = rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets)
    assert out.dtype == dtype
    assert_close(out, expected)
    assert torch.equal(x, out if inplace else before)
    assert_same_gradients(out, expected, [x])


@either_pairing
def test_a_pack_and_its_conjugate(interleaved):
    x, (cos, sin) = torch.randn(6, 3, 16), tables(9, 8)
    where = dict(seqlen_offsets=int32(4, 8, 1), cu_seqlens=int32(0, 2, 2, 6), max_seqlen=4)
    out = rotary.apply_rotary_emb(x, cos, sin, interleaved, **where)
    assert_close(out, turned(x, cos, sin, [4, 5, 1, 2, 3, 4], interleaved))
    back = rotary.apply_rotary(out, cos, sin, interleaved=interleaved, conjugate=True, **where)
    assert_close(back, x)


@either_pairing
def test_the_torch_form(interleaved):
    x, (cos, sin) = torch.randn(2, 5, 3, 16), tables(5, 4)
    expected = turned(x, cos, sin, range(5), interleaved)
    assert_close(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), expected)


@either_pairing
@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_on_every_stacking(interleaved, scale_base):
    module = rotary.RotaryEmbedding(8, 100, interleaved, scale_base)
    position, pair = torch.arange(9.0)[:, None], torch.arange(0, 8, 2)
    angles = position * 100 ** (-pair / 8)
    gain = ((pair + 3.2) / 11.2) ** ((position - 4) / scale_base) if scale_base else 1
    source = torch.randn(2, 5, 3, 2, 16, requires_grad=True)

    def truth():
        q, k, v = source.unbind(2)
        q = turned(q, angles.cos() * gain, angles.sin() * gain, range(4, 9), interleaved)
        k = turned(k, angles.cos() / gain, angles.sin() / gain, range(4, 9), interleaved)
        return torch.stack([q, k, v.double()], 2)

    def apart(qkv):
        q, kv = module(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=int32(4, 4), max_seqlen=9)
        return torch.cat([q[:, :, None], kv], 2)

    for run in (
        lambda qkv: module(qkv, seqlen_offset=4),
        lambda qkv: module(qkv.flatten(2, 3), seqlen_offset=4, num_heads_q=2).view_as(qkv),
        apart,
    ):
        qkv = source.clone()
        out = run(qkv)
        assert_close(out, truth())
        assert torch.equal(qkv, out)
        assert_same_gradients(out, truth(), [source])


def test_the_module_keeps_distant_angles_after_a_cast_and_trains_after_inference():
    module, x = rotary.RotaryEmbedding(16).bfloat16(), torch.randn(1, 1, 3, 1, 16).bfloat16()
    with torch.inference_mode():
        module(x.clone(), seqlen_offset=5000)
    angles = torch.tensor([[5000.0]]).double() * 10000 ** (-torch.arange(8).double() / 8)
    expected = turned(x[:, :, 0], angles.cos(), angles.sin(), [0], False)
    out = module(x.requires_grad_().clone(), seqlen_offset=5000)
    assert_close(out[:, :, 0], expected)
    assert torch.autograd.grad(out.sum(), x)[0].any()
    assert not module.state_dict()


def test_tables_that_do_not_fit_are_named():
    x = torch.ones(1, 5, 2, 8)
    with pytest.raises(hotshoe.InputError, match="have 6 positions, and 2 to 6 are needed"):
        rotary.apply_rotary_emb(x, *tables(6, 4), seqlen_offsets=2)
    with pytest.raises(hotshoe.InputError, match="at most half the head size 8"):
        rotary.apply_rotary_emb(x, *tables(6, 8))
    with pytest.raises(hotshoe.InputError, match="x must be"):
        rotary.apply_rotary_emb(x[0], *tables(6, 4))


@pytest.mark.parametrize("offsets", [(0, 6, 2, 8), (0, 4, 9), (2, 8), ()])
def test_bad_offsets_of_a_pack_are_refused(offsets):
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32)
    with pytest.raises(hotshoe.InputError, match="cu_seqlens"):
        rotary.apply_rotary_emb(torch.ones(8, 2, 8), *tables(16, 4), cu_seqlens=cu_seqlens)
