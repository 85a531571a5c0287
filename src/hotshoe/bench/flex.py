"""Stock FlexAttention, compiled: the rival of a call with a block mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.bench.peers import Peer, SdpaCall
from hotshoe.core.blocks import Blocks

FLEX = "stock flex"  # no backend has this name
_RECOMPILATIONS = 256  # one for each shape and dtype of a run


def flex_peer(blocks: Blocks) -> Peer:
    """It gets its quickest form: static shapes, and only full blocks, which it never masks."""
    return Peer(FLEX, "torch", functools.partial(_prepare, blocks))


def _prepare(blocks: Blocks, call: SdpaCall) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    q, k, v = call[:3]
    visible = blocks.visible.int()
    counts, order = visible.sum(-1).int(), visible.argsort(descending=True, stable=True).int()
    lists, lengths = (counts * 0, order * 0, counts, order), (q.shape[2], k.shape[2])
    mask = BlockMask.from_kv_blocks(*lists, blocks.size, seq_lengths=lengths)
    # Unless the threads are a setting, the cache on disk can return a kernel for fewer.
    options: dict[str, Any] = {"cpp.threads": torch.get_num_threads()} if q.is_cpu else {}
    # Without fullgraph, torch could fall back on uncompiled flex, which ignores these lists.
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False, options=options)
    run: Any = functools.partial(
        compiled, q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1]
    )
    with _torch.patch_dynamo_config(recompile_limit=_RECOMPILATIONS):
        run()
    return run  # type: ignore[no-any-return]
