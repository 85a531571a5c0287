"""Layouts, filler sequences and visibility, against loops over single tokens."""

import random
from itertools import pairwise

import pytest
import torch

import oracle
from hotshoe.core import layout, visibility
from hotshoe.core.call import checked_call


def random_layout(chance, sequences, has_gaps):
    """The layout, and each sequence's span."""
    if not has_gaps:
        found = layout.of_lengths([chance.randrange(5) for _ in range(sequences)], "cpu")
        return found, list(pairwise(found.offsets.tolist()))
    edges = sorted(chance.randrange(21) for _ in range(2 * sequences))
    starts, ends = torch.tensor(edges).view(-1, 2).unbind(1)
    return layout.of_spans(starts, ends, 20), list(zip(edges[::2], edges[1::2], strict=True))


def pairs(q_spans, k_spans):
    spans = zip(q_spans, k_spans, strict=True)
    return {(i, j) for q, k in spans for i in range(*q) for j in range(*k)}


@pytest.mark.parametrize("seed", range(40))
def test_fillers_cover_every_token_and_join_no_query_to_a_key(seed):
    chance = random.Random(seed)
    sequences = chance.randrange(1, 5)
    (q, q_spans), (k, k_spans) = (random_layout(chance, sequences, seed & n) for n in (1, 2))
    filled = layout.with_fillers(q, k)[:2]
    for before, after in zip((q, k), filled, strict=True):
        assert (after.offsets[0], after.offsets[-1]) == (0, before.offsets[-1])
        assert 0 <= after.lengths().min() <= after.lengths().max() <= after.longest
    assert pairs(*(list(pairwise(it.offsets.tolist())) for it in filled)) == pairs(q_spans, k_spans)


@pytest.mark.parametrize("seed", range(60))
def test_a_key_is_visible_where_the_oracle_gives_it_weight(seed):
    chance = random.Random(seed)
    window = chance.choice([-1, 0, 2]), chance.choice([-1, 0, 2])
    options = dict(causal=chance.random() < 0.5, window_size=window)
    if seed % 2:
        offsets = [random_layout(chance, 3, False)[0].offsets for _ in "qk"]
        queries, keys = (int(it[-1]) for it in offsets)
        q, k = torch.zeros(queries, 1, 1), torch.zeros(keys, 1, 1)
        weights = oracle.packed(q, k, torch.eye(keys)[:, None], *offsets, **options)[0][None]
        call = checked_call(q, k, k, (*offsets, None, None), **options)
        assert torch.equal(visibility.empty_rows(call), weights[0, :, 0].sum(-1) == 0)
    else:
        queries, keys = chance.randrange(1, 7), chance.randrange(1, 7)
        q, k = torch.zeros(1, queries, 1, 1), torch.zeros(1, keys, 1, 1)
        options |= dict(key_mask=torch.rand(1, keys) < 0.8, mask=torch.rand(queries, keys) < 0.8)
        weights = oracle.dense(q, k, torch.eye(keys)[None, :, None], **options)[0]
        call = checked_call(q, k, k, **options)
    assert torch.equal(visibility.visible(call), weights.transpose(1, 2) > 0)
