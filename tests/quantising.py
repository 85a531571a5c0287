"""8-bit attention, emulated around the oracle, and doubles of the packages that compute it."""

import math
import types

import torch

import oracle

E4M3 = torch.float8_e4m3fn


def in_int8(values, block):
    """(B, L, H, D), with one scale for each head of `block` tokens."""
    parts = []
    for part in values.double().split(block, 1):
        step = part.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / 127
        parts.append((part / step).round() * step)
    return torch.cat(parts, 1)


def in_fp8(values):
    step = values.double().abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / 448
    return (values / step).float().to(E4M3).double() * step


def weights_in_7_bits(weights):
    """With one scale for each row's tile of 64 keys."""
    tiles = weights.split(64, -1)
    steps = [it.amax(-1, keepdim=True).clamp(min=1e-300) / 127 for it in tiles]
    return torch.cat(
        [(it / step).round() * step for it, step in zip(tiles, steps, strict=True)], -1
    )


def weights_in_fp8(weights):
    return (weights * 256).float().to(E4M3).double() / 256


def attention(q, k, v, round_weights=lambda weights: weights, **options):
    """As the oracle's, but the weights are rounded, each row relative to its largest."""
    keys = k.shape[1]
    identity = torch.eye(keys)[None, :, None].expand(*k.shape[:3], keys)
    weights, lse = oracle.dense(q, k, identity, **options)
    largest = weights.amax(-1, keepdim=True).clamp(min=1e-300)
    v = v.double().repeat_interleave(q.shape[2] // v.shape[2], 2)
    return torch.einsum("bihj,bjhd->bihd", round_weights(weights / largest) * largest, v), lse


def int8_attention(q, k, v, **options):
    return attention(in_int8(q, 128), in_int8(k, 64), in_int8(v, 64), weights_in_7_bits, **options)


def fp8_attention(q, k, v, **options):
    return attention(in_fp8(q), in_fp8(k), in_fp8(v), weights_in_fp8, **options)


def error_of(out, exact):
    return float((out.double() - exact).norm() / exact.norm())


def fa3_in_fp8(q, k, v, descales, cu_seqlens_q, cu_seqlens_k, **options):
    """FlashAttention 3's fp8 kernel, with the demands of its C++. Returns `(out, lse)`."""
    assert (q.dtype, k.dtype, v.dtype, q.shape[-1] % 16) == (E4M3, E4M3, E4M3, 0)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    if cu_seqlens_q is None:
        sequences = [it.double().unbind() for it in (q, k, v)]
    else:
        sides = (q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k)
        sequences = [it.double().split(offsets.diff().tolist()) for it, offsets in sides]
    shape = len(sequences[0]), k.shape[-2]
    descales = [torch.ones(shape) if it is None else it for it in descales]
    assert [(it.dtype, it.shape) for it in descales] == [(torch.float32, shape)] * 3
    outs, lses = [], []
    for n, own in enumerate(zip(*sequences, strict=True)):
        wide = [
            (it * descale[n].repeat_interleave(it.shape[1] // shape[1])[:, None])[None]
            for it, descale in zip(own, descales, strict=True)
        ]
        compute = attention if len(own[1]) else oracle.dense
        out, lse = compute(*wide, *[weights_in_fp8][: len(own[1])], **options)
        outs.append(out[0].bfloat16())
        lses.append(lse[0].float())
    if cu_seqlens_q is None:
        return torch.stack(outs), torch.stack(lses)
    return torch.cat(outs), torch.cat(lses, 1)


def sage(version):
    """SageAttention 1.0.6 or 2.2.0, with its traps. `module.calls` names each launched kernel."""
    module = types.ModuleType("sageattention")
    module.calls = []

    def launch(name, q, k, v, tensor_layout, is_causal, sm_scale, smooth_k):
        module.calls.append(name)
        assert q.shape[-1] == v.shape[-1] in (64, 96, 128)
        if tensor_layout == "HND":
            q, k, v = (it.transpose(1, 2) for it in (q, k, v))
        if smooth_k:
            k = k.sub_(k.mean(1, keepdim=True)) if version == 1 else k - k.mean(1, keepdim=True)
        v = v.half()
        if version == 1 and not is_causal:  # the keys that pad the last block have a score of 0
            k, v = (torch.nn.functional.pad(it, (0, 0, 0, 0, 0, -k.shape[1] % 64)) for it in (k, v))
        mask = torch.ones(q.shape[1], k.shape[1]).bool().tril() if is_causal else None
        q8, k8 = in_int8(q.nan_to_num(0, 0, 0), 128), in_int8(k.nan_to_num(0, 0, 0), 64)
        if "fp8" in name:
            given = in_fp8(v), weights_in_fp8
        else:  # 64 values are summed in float16
            given = (v.masked_fill(v.abs() > 65504 / 64, math.inf),)
        out, lse = attention(q8, k8, *given, mask=mask, softmax_scale=sm_scale)
        return (out.transpose(1, 2) if tensor_layout == "HND" else out).to(q.dtype), lse.float()

    def first(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **_):
        return launch("sageattn", q, k, v, tensor_layout, is_causal, sm_scale, smooth_k)[0]

    def second(name):
        def kernel(
            q, k, v, tensor_layout="HND", is_causal=False, qk_quant_gran="per_thread",
            sm_scale=None, smooth_k=True, return_lse=False, **_,
        ):  # fmt: skip
            result = launch(name, q, k, v, tensor_layout, is_causal, sm_scale, smooth_k)
            return result if return_lse else result[0]

        return kernel

    module.sageattn = first
    for name in ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90") * (version == 2):
        setattr(module, f"sageattn_qk_int8_pv_{name}", second(f"sageattn_qk_int8_pv_{name}"))
    return module
