"""A checked call, in the one form that every provider receives."""

from collections.abc import Callable, Iterator, Sequence
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import blocks, modes, validation
from hotshoe.core.errors import InputError
from hotshoe.core.layout import Packing
from hotshoe.core.offsets import RawPacking, checked_packing
from hotshoe.core.options import OPTIONS, named_tuple
from hotshoe.core.pages import RawPages, checked_paging
from hotshoe.core.request import KEY_TILE, Request
from hotshoe.core.validation import FLOATS, accumulation_dtype, check_tensor

Result = tuple[Tensor, Tensor | None]  # `out`, and `lse` if it was asked for

_FEW_QUERIES = 16
DTYPE_NAMES = {
    value: str(value).removeprefix("torch.")
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
_CHECKS = {name: (vars(validation) | vars(blocks))[it.check] for name, it in OPTIONS.items()}
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
NOT_GIVEN = {name: False if default is False else None for name, default in _DEFAULTS.items()}
# For each tensor option: its index among the options, and what a `Request` keeps of it.
_TENSORS = [(n, it.tensor) for n, it in enumerate(OPTIONS.values()) if it.tensor]


class Call(named_tuple("qkv", {"packing": None, **_DEFAULTS, "seed": None})):  # type: ignore[misc]
    """q, k, v and `packing`, then one field for each row of the options table, and dropout's seed.

    Tensors are (B, L, H, D), or (T, H, D) when `packing` is set. Strides are arbitrary. In a paged
    call, q is such a pack, and k and v are (pages, page size, H, D). `key_mask` is bool (B, Lk),
    `mask` has four dimensions and `alibi_slopes` two, each full or 1, and `sinks` is (H,).
    `block_mask` is a `BlockMap`.
    It has no properties, because torch 2.9 cannot compile those of a named tuple.
    """

    __slots__ = ()
    q: Tensor
    k: Tensor
    v: Tensor
    packing: Packing | None
    _replace: Callable[..., "Call"]

    def options(self) -> dict[str, Any]:
        return dict(zip(OPTIONS, self[4:-1], strict=True))

    def is_paged(self) -> bool:
        return self.k.ndim > self.q.ndim

    def page_size(self) -> int:
        """0 unless the call has a block table."""
        has_table = self.packing is not None and self.packing.k.pages is not None
        return index(self.k.shape[1]) if has_table else 0

    def with_seed(self) -> "Call":
        """Draw the number that decides dropout's mask, from torch's generator for the device."""
        if not self.dropout_p or self.seed is not None:
            return self
        return self._replace(seed=torch.randint(2**62, (), device=self.q.device))

    def scale(self) -> float:
        if self.softmax_scale is None:
            return float(index(self.q.shape[-1]) ** -0.5)
        return float(self.softmax_scale)

    def band(self) -> tuple[int, int]:
        """How far a query sees to its left and right, given `causal` too. -1 is unlimited."""
        left, right = self.window_size
        return left, 0 if self.causal else right

    def longest(self) -> tuple[int, int]:
        """Upper bounds on the queries and on the keys of one sequence."""
        if self.packing is None:
            return self.q.shape[1], self.k.shape[1]
        return self.packing.q.longest, self.packing.k.longest

    def queries(self) -> int:
        """The number of queries in all sequences together."""
        return self.q.shape[0] if self.q.ndim == 3 else self.q.shape[0] * self.q.shape[1]

    def needs_gradients(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        if modes.is_transformed():
            return any(map(modes.requires_grad, (self.q, self.k, self.v, self.sinks, self.mask)))
        return self.requires_grad()

    def requires_grad(self) -> bool:
        """Whether an input has `requires_grad`. That says too little under `torch.func`."""
        return bool(
            self.q.requires_grad
            or self.k.requires_grad
            or self.v.requires_grad
            or (self.sinks is not None and self.sinks.requires_grad)
            or (self.mask is not None and self.mask.requires_grad)
        )

    def has_few_queries(self, is_compiled: bool) -> bool:
        """Whether this is like decoding. A symbolic length counts as many, and needs no guard."""
        longest = self.q.shape[1] if self.packing is None else self.packing.q.longest
        return _is_known(longest <= _FEW_QUERIES, is_compiled)

    def hints(self, is_compiled: bool = False, is_padded: bool = False) -> tuple[bool, ...]:
        """The fields of `Hints`."""
        has_past_keys = self.causal and not is_compiled and self.q.shape[-3] != self.k.shape[-3]
        few_queries, allows_cudnn = self.has_few_queries(is_compiled), modes.allows_cudnn()
        is_ragged = self.packing is None and not self.causal and self.k.shape[1] % KEY_TILE != 0
        is_ragged = bool(_is_known(is_ragged, is_compiled))
        return few_queries, allows_cudnn, is_compiled, is_padded, bool(has_past_keys), is_ragged

    def empty_out(self) -> Tensor:
        shape, value_dim = self.q.shape, self.v.shape[-1]
        if shape[-1] == value_dim:  # the quicker way, which counts in small calls
            return torch.empty_like(self.q, memory_format=torch.contiguous_format)
        return self.q.new_empty((*shape[:-1], value_dim))

    def empty_lse(self) -> Tensor:
        *batch, length, heads, _ = self.q.shape
        return self.q.new_empty((*batch, heads, length), dtype=accumulation_dtype(self.q.dtype))

    def request(self) -> Request:
        return Request(*self.request_fields())

    def request_fields(self) -> tuple[Any, ...]:
        """The request as a plain tuple, which is quicker to make and keys a cache as well."""
        q, q_shape, v_shape = self.q, self.q.shape, self.v.shape
        options = list(self[4:-1])
        for place, kept in _TENSORS:
            if kept == "presence":
                options[place] = options[place] is not None
            elif (given := options[place]) is not None:
                options[place] = DTYPE_NAMES[given.dtype] if kept == "dtype" else given.size
        gradients = self.needs_gradients()
        # `index` turns the symbolic sizes of torch.compile into constants.
        return (
            "cpu" if q.is_cpu else str(q.device),
            DTYPE_NAMES[q.dtype],
            index(q_shape[-2]),
            index(v_shape[-2]),
            index(q_shape[-1]),
            index(v_shape[-1]),
            self.packing is not None and not self.is_paged(),
            *options,
            gradients,
            gradients and modes.requires_grad(self.sinks),
            gradients and modes.requires_grad(self.mask),
            False,  # external_backward
            self.deterministic and modes.demands_determinism(),
            self.is_paged(),
            self.page_size(),
        )

    def sliced(self, queries: slice, keys: slice) -> "Call":
        """A dense call on some of its queries and keys. The band aligns to the new last ones."""
        mask = self.mask
        if mask is not None:
            mask = mask.expand(-1, -1, self.q.shape[1], self.k.shape[1])[:, :, queries, keys]
        key_mask = None if self.key_mask is None else self.key_mask[:, keys]
        q, k, v = self.q[:, queries], self.k[:, keys], self.v[:, keys]
        if (block_mask := self.block_mask) is not None:
            tokens = range(self.q.shape[1])[queries], range(self.k.shape[1])[keys]
            block_mask = block_mask.sliced(*tokens)
        return self._replace(q=q, k=k, v=v, key_mask=key_mask, mask=mask, block_mask=block_mask)

    def options_of(self, n: int) -> dict[str, Any]:
        """Sequence `n`'s part of the options that can differ between sequences."""
        own = {
            name: it if it is None or len(it) == 1 else it[n : n + 1]
            for name in ("key_mask", "mask", "alibi_slopes")
            for it in [getattr(self, name)]
        }
        return own if self.block_mask is None else own | {"block_mask": self.block_mask.of_item(n)}

    def sequences(self) -> Iterator["Call"]:
        """Yield each sequence as a dense call with a batch of one. This reads a pack's offsets."""
        if self.packing is None and len(self.q) == 1:
            yield self
            return
        # One split has one backward step. A slice for each sequence would fill a whole tensor each.
        if self.packing is None:
            tensors: list[Any] = [it.unsqueeze(1).unbind() for it in self[:3]]
        else:
            queries, keys = (modes.listed(it.lengths()) for it in self.packing[:2])
            tensors = [self.q[None].split(queries, 1) if queries else ()]
            for it in (self.k, self.v):
                is_split = keys and not self.is_paged()
                tensors.append(it[None].split(keys, 1) if is_split else self._gathered(it, keys))
        for n, (q, k, v) in enumerate(zip(*tensors, strict=True)):
            yield self._replace(q=q, k=k, v=v, packing=None, **self.options_of(n))

    def _gathered(self, cache: Tensor, lengths: Sequence[int]) -> Iterator[Tensor]:
        """Each sequence's tokens, one at a time, since a table makes them a copy."""
        table = None if self.packing is None else self.packing.k.pages
        for n, length in enumerate(lengths):
            used = -(-length // max(cache.shape[1], 1))
            pages = cache[n : n + 1] if table is None else cache[table[n, :used].long()]
            yield pages.flatten(0, 1)[None, :length]


def _is_known(condition: bool, is_compiled: bool) -> bool:
    """A condition on lengths. One on a symbolic length counts as false, and needs no guard."""
    if is_compiled:
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)
    return condition


Forward = Callable[[Call], Result]


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    mask: Tensor | None = None


def checked_call(
    q: Tensor, k: Tensor, v: Tensor, offsets: RawPacking | RawPages | None = None, /, **options: Any
) -> Call:
    """A caller's arguments as a `Call`, or an `InputError` that names the wrong one."""
    check_tensor("q", q)
    device = q.device
    check_tensor("k", k, device)
    check_tensor("v", v, device)
    if modes.may_autocast(q):
        q, k, v = modes.autocast(q), modes.autocast(k), modes.autocast(v)
    _check_dtypes(q, k, v)
    if problem := _shape_problem(q.shape, k.shape, v.shape, offsets):
        shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        raise InputError(f"{problem}, got {shapes}")
    packing = None
    if isinstance(offsets, RawPages):
        packing, q = checked_paging(offsets, q, k), q.flatten(0, -3)
    elif offsets is not None:
        packing = checked_packing(*offsets, q.shape[0], k.shape[0], device)
    checked = {}
    if torch.compiler.is_compiling():
        checked = dict(zip(OPTIONS, _defaults(), strict=True))
        checked["window_size"] = (*checked["window_size"],)  # torch 2.11 compares only a copy
    for name, value in options.items():
        if value is not NOT_GIVEN[name]:
            checked[name] = _CHECKS[name](name, value, q, k)
    if (slopes := checked.get("alibi_slopes")) is not None and slopes.shape[0] != 1:
        sequences = q.shape[0] if packing is None else packing.q.offsets.shape[0] - 1
        if slopes.shape[0] != sequences:
            raise InputError(f"alibi_slopes has {slopes.shape[0]} rows for {sequences} sequences")
    if modes.demands_determinism():
        checked["deterministic"] = True
    return Call(q, k, v, packing, **checked)


@_torch.constant
def _defaults() -> tuple[Any, ...]:
    """The options' defaults as constants. With dynamic=True, numbers in a table become symbols."""
    return tuple(_DEFAULTS.values())


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype = q.dtype
    if k.dtype != dtype or v.dtype != dtype:
        raise InputError(f"q, k and v must share a dtype, got {dtype}, {k.dtype} and {v.dtype}")
    if dtype not in FLOATS:
        raise InputError(f"q, k and v must be bfloat16, float16, float32 or float64, got {dtype}")


def _shape_problem(q: Sequence[int], k: Sequence[int], v: Sequence[int], offsets: object) -> str:
    if isinstance(offsets, RawPages):
        if len(q) != (4 if offsets.cu_seqlens_q is None else 3):
            return (
                "paged_attention takes q as (batch, length, heads, head size), "
                "or with cu_seqlens_q as (tokens, heads, head size)"
            )
        if not len(k) == len(v) == 4 or k[0] != v[0]:
            return (
                "k_cache and v_cache must be (pages, page size, heads, head size), with equal pages"
            )
        q = (k[0], 1, *q[-2:])
    elif offsets is not None:
        if not len(q) == len(k) == len(v) == 3:
            return "varlen_attention takes q, k and v as (tokens, heads, head size)"
        q, k, v = (1, *q), (1, *k), (1, *v)
    elif not len(q) == len(k) == len(v) == 4:
        return "attention takes q, k and v as (batch, length, heads, head size)"
    batch, _, heads, head_dim = q
    k_batch, keys, kv_heads, k_dim = k
    v_batch, values, v_heads, value_dim = v
    if k_batch != batch or v_batch != batch:
        return "q, k and v must have the same batch size"
    if keys != values or kv_heads != v_heads:
        return "k and v must have the same length and number of heads"
    if head_dim != k_dim:
        return "q and k must have the same head size"
    if head_dim == 0 or value_dim == 0 or heads == 0 or kv_heads == 0:
        return "q, k and v need at least one head, and a head size of at least 1"
    if heads % kv_heads != 0:
        return (
            f"q's {heads} heads must be a multiple of k's {kv_heads} "
            f"(heads come after the length, unlike in SDPA)"
        )
    return ""
