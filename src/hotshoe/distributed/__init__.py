"""Attention over a sequence that is spread across ranks. docs/distributed.md is the manual."""

from hotshoe.distributed.api import ring_attention, ulysses_attention
from hotshoe.distributed.sharding import gather, shard
from hotshoe.distributed.team import GroupError

__all__ = ["GroupError", "gather", "ring_attention", "shard", "ulysses_attention"]
