"""One attention layer in a step of transformers' continuous batching, or in the trial before it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hotshoe.core import layout, modes
from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import UnsupportedError
from hotshoe.core.layout import Layout
from hotshoe.core.offsets import RawPacking
from hotshoe.core.pages import RawPages
from hotshoe.integrations.refusals import refusal
from hotshoe.integrations.sites import Site
from hotshoe.selection import dispatch

TRIAL = "hotshoe_trial"
# What a step passes to the attention function.
ARGUMENTS = frozenset(
    {
        "block_table", "cache", "k_cache", "logits_indices", "logits_processor_args", "read_index",
        "v_cache", "write_index", TRIAL,
    }
)  # fmt: skip
NEW_MANAGER = "call model.destroy_cached_continuous_batching_manager(), and make a new manager"


class Trial:
    """Plays the cache in a step that only chooses providers, and so leaves no receipt."""

    def __init__(self, page_size: int) -> None:
        self.providers: set[str] = set()
        self._page_size = page_size
        self._stored: tuple[Tensor, ...] = ()

    def update(self, k: Tensor, v: Tensor, layer: int, kwargs: Any) -> tuple[Tensor, Tensor]:
        self._stored = k, v
        for name, new in (("k_cache", k), ("v_cache", v)):
            kwargs[name] = new.new_zeros(1, self._page_size, new.shape[1], new.shape[3])
        return k, v

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def check_stored(self, k: Tensor, v: Tensor) -> None:
        """Attention writes the pages, so it must get what the model meant to store."""
        stored = [(it.data_ptr(), it[0].transpose(0, 1).shape) for it in self._stored]
        if stored != [(it.data_ptr(), it.shape) for it in (k, v)]:
            message = "the model changes K or V between its cache and attention"
            raise refusal("unsupported-paged", message, NEW_MANAGER)

    def run(self, site: Site, call: Call) -> Tensor:
        choice = dispatch.choice_for(site.backend, call.request_fields(), call.hints())
        self.providers.add(choice.provider)
        return call.empty_out().zero_()


def is_step(arguments: Mapping[str, Any]) -> bool:
    return "write_index" in arguments


def mask_refusal() -> UnsupportedError:
    message = "a step of continuous batching comes with a mask, which packed and paged calls lack"
    fix = f"if the manager is older than attach, {NEW_MANAGER}; otherwise use generate()"
    return refusal("unsupported-packed-mask", message, fix)


# torch cannot compile a receipt beside writes to two views of one cache.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    site: Site,
    inputs: tuple[Tensor, Tensor, Tensor],
    offsets: RawPacking,
    arguments: Mapping[str, Any],
    options: dict[str, Any],
) -> Tensor:
    """q, k and v are packs, and may end with padding."""
    (q, k, v), trial = inputs, arguments.get(TRIAL)
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = offsets
    assert isinstance(cu_seqlens_q, Tensor)
    assert isinstance(cu_seqlens_k, Tensor)
    if (table := arguments.get("block_table")) is None:
        sides = Layout(cu_seqlens_q, max_seqlen_q or 1), Layout(cu_seqlens_k, max_seqlen_k or 1)
        offsets = _with_padding(*sides, len(q), len(k))
        if trial is None:
            return site.attend(q, k, v, offsets, **options)
        call = checked_call(q, k, v, offsets, **options)
    else:
        if trial is not None:
            trial.check_stored(k, v)
        caches = arguments["k_cache"], arguments["v_cache"]
        lengths, table = cu_seqlens_k.diff()[: len(q)], table[: len(q)]
        _store(caches, (k, v), table, lengths)
        pages = RawPages(table, lengths, max_seqlen_k=table.shape[1] * caches[0].shape[1])
        call = checked_call(q[:, None], *caches, pages, **options)
    return site.run(call) if trial is None else trial.run(site, call)


def _store(
    caches: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], table: Tensor, lengths: Tensor
) -> None:
    """Each request has one new token, which its length includes."""
    size = caches[0].shape[1]
    rows = torch.arange(len(table), device=table.device) * (lengths > 0)  # padding repeats row 0
    last = lengths[rows].long() - 1
    place = table[rows, last // size].long(), last % size
    for cache, tokens in zip(caches, new, strict=True):
        cache[place] = tokens[rows]


def _with_padding(q: Layout, k: Layout, q_tokens: int, k_tokens: int) -> RawPacking:
    """Steps are padded to a few sizes if they are compiled or captured."""
    is_read = q.offsets.is_cpu and modes.can_read(q.offsets)
    if not is_read or q.offsets[-1] < q_tokens:
        q, k = layout.with_tail_fillers(q, k, q_tokens)
    if not is_read or k.offsets[-1] < k_tokens:
        k, q = layout.with_tail_fillers(k, q, k_tokens)
    return q.offsets, k.offsets, q.longest, k.longest
