"""States a stock call as a `Call`, so that the audit and the gate can compute it again."""

import math

import torch
from torch import Tensor

from hotshoe.core.call import Call
from hotshoe.core.layout import Layout, Packing
from hotshoe.core.modes import has_values
from hotshoe.observe.stock.arguments import Arguments, window_of

_TRANSLATED = {
    *("q", "k", "v", "causal", "softmax_scale", "dropout_p", "mask", "softcap", "sinks"),
    *("window_size", "window_size_left", "window_size_right", "alibi_slopes", "block_table"),
    *("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "seqused_k", "tensor_layout"),
    *("k_new", "v_new", "qkv", "kv", "cu_seqlens"),
}
# These change how a kernel works or what else it returns, and not its output.
_HARMLESS = {
    *("self", "cls", "out", "lse", "deterministic", "num_splits", "pack_gqa", "sm_margin"),
    *("fa_version", "scheduler_metadata", "rotary_interleaved", "zero_tensors", "enable_gqa"),
    *("compute_log_sumexp", "needs_gradient", "output_dtype", "smooth_k", "smooth_v"),
    *("qk_quant_gran", "pv_accum_dtype", "quantization_backend", "min_seqlen_k"),
}
_DESCALES = ("q_descale", "k_descale", "v_descale")  # vLLM passes them for every dtype
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def as_call(
    given: Arguments, defaults: Arguments, out: Tensor, heads_first: bool, top_left: bool
) -> tuple[Call, Tensor] | None:
    """The call and its output in hotshoe's layout, or None if a `Call` lacks something used.

    With `top_left`, causality aligns the first query with the first key, as in SDPA.
    """
    given = _with_unpacked_inputs(given)
    q, k, v, mask = (given.get(name) for name in ("q", "k", "v", "mask"))
    is_causal = bool(given.get("causal"))
    if type(mask).__name__ == "LowerTriangularMask":  # xformers
        mask, is_causal = None, True
    if not all(_is_plain(it) and it.dtype in _FLOATS for it in (q, k, v)):  # type: ignore[union-attr]
        return None
    if _has_other_arguments(given, defaults) or not (mask is None or _is_plain(mask)):
        return None
    assert q is not None and k is not None and v is not None  # noqa: PT018
    if heads_first:
        q, k, v, mask, out = _from_sdpas_layout(q, k, v, mask, out)
    packing = _packing(given, q, k)
    if q.ndim != (3 if given.get("cu_seqlens_q") is not None else 4):
        return None
    slopes = given.get("alibi_slopes")
    call = Call(
        q if packing is None else q.flatten(0, -3), k, v, packing,
        causal=is_causal, softmax_scale=given.get("softmax_scale"), window_size=window_of(given),
        softcap=given.get("softcap") or 0.0, sinks=given.get("sinks"), mask=mask,
        dropout_p=given.get("dropout_p") or 0.0,
        alibi_slopes=None if slopes is None else slopes.reshape(-1, slopes.shape[-1]),
    )  # fmt: skip
    out = out.reshape(*call.q.shape[:-1], v.shape[-1])
    if is_causal and top_left and packing is None:
        # Queries past the last key see every key, and are left out. No query sees the later keys.
        shared = slice(min(q.shape[1], k.shape[1]))
        return call.sliced(shared, shared), out[:, shared]
    return call, out


def _is_plain(tensor: object) -> bool:
    """A subclass that only tags its values is one, since its `__torch_function__` is off here."""
    return isinstance(tensor, Tensor) and not tensor.is_nested and has_values(tensor.detach())


def _has_other_arguments(given: Arguments, defaults: Arguments) -> bool:
    for name, value in given.items():
        if name in _TRANSLATED or name in _HARMLESS or name.startswith("return_"):
            continue
        if name in _DESCALES and (value is None or bool((torch.as_tensor(value) == 1).all())):
            continue
        is_simple = value is None or isinstance(value, (int, float, str, tuple))
        if not is_simple or (value and value != defaults.get(name)):
            return True
    return False


def _with_unpacked_inputs(given: Arguments) -> Arguments:
    if (qkv := given.get("qkv")) is not None:
        offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), given.get("cu_seqlens"))
        return given | offsets | dict(zip("qkv", qkv.unbind(-3), strict=True))
    if (kv := given.get("kv")) is not None:
        return given | dict(zip("kv", kv.unbind(-3), strict=True))
    return given


def _from_sdpas_layout(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """SDPA takes (..., heads, length, size), and broadcasts over everything before the length."""

    def four_dimensions(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        return tensor.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *tensor.shape[-3:])

    batch = out.shape[:-3] or (1,)
    q, k, v, out = map(four_dimensions, (q, k, v, out))
    q, k, v, out = (it.transpose(1, 2) for it in (q.expand(-1, out.shape[1], -1, -1), k, v, out))
    if mask is not None:
        mask = four_dimensions(mask).expand(-1, -1, -1, k.shape[1])
    return q, k, v, mask, out


def _packing(given: Arguments, q: Tensor, k: Tensor) -> Packing | None:
    """Only the starts, lengths and pages of these layouts are read."""
    of_q, of_k = given.get("cu_seqlens_q"), given.get("cu_seqlens_k")
    used, table = given.get("seqused_k"), given.get("block_table")
    if of_q is None and used is None and table is None:
        return None
    if of_q is None:
        of_q = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    sequences = len(of_q) - 1
    if of_k is None:
        room = k.shape[1] * (1 if table is None else table.shape[1])
        of_k = torch.arange(sequences + 1, device=q.device) * room
    if used is not None:
        added = 0 if given.get("k_new") is None else given["k_new"].shape[1]
        used = torch.as_tensor(used, device=q.device).expand(sequences) + added
    return Packing(Layout(of_q, 0), Layout(of_k, 0, used, table))
