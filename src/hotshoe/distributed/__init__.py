"""Attention over a sequence that is sharded across ranks. See docs/distributed.md."""

from hotshoe.distributed.api import gather, ring_attention, shard, ulysses_attention
from hotshoe.distributed.mesh import GroupError

__all__ = ["GroupError", "gather", "ring_attention", "shard", "ulysses_attention"]
