"""Checks one rank's arguments to a distributed call, and lists what all ranks must agree on."""

from typing import Any, NamedTuple

from torch import Tensor

from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.offsets import Boundaries, Offsets
from hotshoe.core.options import OPTIONS
from hotshoe.core.validation import checked_integer, shown
from hotshoe.distributed.shards import ShardLayout, check_layout


class ShardedCall(NamedTuple):
    """This rank's part of a call. `call` is dense, so packed sequences are a batch of one."""

    call: Call  # Only a host sets its `mask`, which is then (B, H, 1, Lk).
    layout: ShardLayout = "contiguous"
    replicated: tuple[int, int] = (0, 0)
    cu_seqlens: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # for the full q and k

    def must_match(self) -> dict[str, object]:
        """Return the values that must be equal on all ranks, under their names in messages."""
        call = self.call
        request = call.request()
        return {
            "the type of device": request.device_type,
            "dtype": request.dtype,
            "the batch size": len(call.q),
            "the number of heads": request.heads,
            "the number of KV heads": request.kv_heads,
            "q's head size": request.head_dim,
            "v's head size": request.value_dim,
            "layout": self.layout,
            "replicated": self.replicated,
            "cu_seqlens_q": self.cu_seqlens and self.cu_seqlens[0],
            "cu_seqlens_k": self.cu_seqlens and self.cu_seqlens[1],
            **{name: getattr(request, name) for name in OPTIONS},
            "key_mask": "given" if request.key_mask else None,
            "softmax_scale": call.scale(),
            "requires_grad of q, k or v": call._replace(sinks=None).needs_gradients(),
            "requires_grad of sinks": request.sink_gradients,
        }


def checked_sharded_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: ShardLayout,
    replicated: tuple[int, int] | None,
    cu_seqlens_q: Boundaries | None,
    cu_seqlens_k: Boundaries | None,
    **options: Any,
) -> ShardedCall:
    check_layout(layout)
    for name, tensor in dict(q=q, k=k, v=v, **options).items():
        refuse_dtensor(name, tensor)
    if options.get("block_mask") is not None:  # here, since it could not fit a shard's lengths
        fix = "leave it out, or run the call on one rank"
        reason = Reason("unsupported-block-mask", "block_mask cannot be split across ranks", fix)
        raise UnsupportedError("hotshoe cannot distribute this call", [reason])
    cu_seqlens = None
    if cu_seqlens_q is not None:
        if options["key_mask"] is not None:
            raise InputError("key_mask belongs to dense calls, yet cu_seqlens_q is given")
        q_offsets = _offsets_on_host(cu_seqlens_q)
        cu_seqlens = (
            q_offsets,
            q_offsets if cu_seqlens_k is None else _offsets_on_host(cu_seqlens_k),
        )
        if len(q_offsets) != len(cu_seqlens[1]):
            raise InputError(
                f"cu_seqlens_q describes {len(q_offsets) - 1} sequences, "
                f"and cu_seqlens_k describes {len(cu_seqlens[1]) - 1}"
            )
        q, k, v = _batch_of_one("q", q), _batch_of_one("k", k), _batch_of_one("v", v)
    elif cu_seqlens_k is not None:
        raise InputError("cu_seqlens_k belongs to packed calls: give cu_seqlens_q")
    call = checked_call(q, k, v, **options)
    return ShardedCall(call, layout, _checked_replicated(replicated, call), cu_seqlens)


def refuse_dtensor(name: str, tensor: object) -> None:
    if hasattr(tensor, "to_local"):
        raise InputError(f"{name} is a DTensor: pass this rank's shard, {name}.to_local()")


def _offsets_on_host(cu_seqlens: Boundaries) -> tuple[int, ...]:
    return tuple(Offsets(cu_seqlens).cu_seqlens.tolist())


def _batch_of_one(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim != 3:
        raise InputError(
            f"with cu_seqlens_q, {name} must be (tokens, heads, head size), got {shown(tensor)}"
        )
    return tensor[None]


def _checked_replicated(replicated: object, call: Call) -> tuple[int, int]:
    if replicated is None:
        return 0, 0
    if not isinstance(replicated, (tuple, list)) or len(replicated) != 2:
        raise InputError(f"replicated must be a pair (before, after), got {shown(replicated)}")
    before, after = (checked_integer("each side of replicated", side) for side in replicated)
    queries, keys = call.q.shape[1], call.k.shape[1]
    if min(before, after) < 0 or before + after > min(queries, keys):
        raise InputError(
            f"replicated={(before, after)} must count tokens at the two ends of both q and k, "
            f"which have {queries} and {keys}"
        )
    return before, after
