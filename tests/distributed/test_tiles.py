"""The cutting of a call into kernel calls, against visibility as the oracle defines it."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotshoe.distributed.shards import shards_of
from hotshoe.distributed.tiles import CAUSAL, Pattern, tiles
from hotshoe.distributed.ulysses import split_heads
from slices import positions, uneven

SIDES = st.sampled_from((-1, -1, 0, 0, 1, 3, 10))


def visible(lengths, band):
    blocks = []
    for queries, keys in lengths:
        ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
        blocks.append(((band[0] < 0) | (ahead >= -band[0])) & ((band[1] < 0) | (ahead <= band[1])))
    return torch.block_diag(*blocks).long()


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=4),
    st.tuples(SIDES, SIDES),
    st.integers(1, 5),
    st.sampled_from(("contiguous", "balanced")),
    st.randoms(use_true_random=True),
)
def test_tiles_cover_each_visible_pair_once(lengths, band, ranks, layout, rng):
    offsets = [(0, *accumulate(side)) for side in zip(*lengths, strict=True)]
    sides = [uneven(rng, side[-1], ranks) for side in offsets]
    queries, keys = (zip(shards_of(it, layout), positions(it, layout), strict=True) for it in sides)
    expected, keys = visible(lengths, band), list(keys)
    covered = torch.zeros_like(expected)
    for q_shard, of_q in queries:
        for k_shard, of_k in keys:
            for tile in tiles(Pattern(*offsets, band), q_shard, k_shard):
                pairs = visible(tile.lengths, tile.band)
                assert pairs.any(0).all()
                assert pairs.any(1).all()
                assert band != CAUSAL or tile.band in (CAUSAL, (-1, -1))
                covered[of_q[list(tile.queries), None], of_k[list(tile.keys)]] += pairs
    assert torch.equal(covered, expected)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 64])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (24, 24), (40, 8), (28, 4), (7, 1)])
def test_every_head_has_one_rank_which_has_its_kv_head(heads, kv_heads, ranks):
    shares, kv_shares = split_heads(heads, kv_heads, ranks)
    assert len(shares) == ranks
    read = [
        kv_share[n // (len(share) // len(kv_share))]
        for share, kv_share in zip(shares, kv_shares, strict=True)
        for n in range(len(share))
    ]
    assert [head for share in shares for head in share] == list(range(heads))
    assert read == [head // (heads // kv_heads) for head in range(heads)]
    assert kv_heads < ranks or sum(map(len, kv_shares)) == kv_heads
