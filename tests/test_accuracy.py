"""`reference`, and `cpu` on every instruction set of this processor, against the float64 oracle."""

import pytest
import torch

import hotshoe
import oracle
from cases import DTYPES, ENGINES, Case, assert_accurate, assert_close, engine, random_case

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_engine = pytest.mark.parametrize("name", ENGINES)
both_paths = pytest.mark.parametrize("queries", [1, 40])


def qkv(queries, keys, size=32, dtype=torch.float32, batch=2):
    shapes = ((queries, 4), (keys, 2), (keys, 2))
    return [torch.randn(batch, *shape, size).to(dtype) for shape in shapes]


@every_dtype
@pytest.mark.parametrize("hundred", range(3))
def test_random_calls_over_all_options(dtype, hundred):
    first = 1000 * DTYPES.index(dtype) + 100 * hundred
    for seed in range(first, first + 100):
        assert_accurate(random_case(seed, dtype))


@every_dtype
@pytest.mark.parametrize("queries", [1, 3, 70])
@pytest.mark.parametrize("pattern", ["rising", "falling", "late spike", "far below zero"])
def test_scores_that_stress_the_running_maximum(dtype, queries, pattern):
    keys = 2000
    q, k, v = qkv(queries, keys, batch=1)
    trend = {
        "rising": torch.linspace(0, 40, keys),
        "falling": torch.linspace(40, 0, keys),
        "late spike": torch.zeros(keys).index_fill(0, torch.tensor([keys - 9]), 120.0),
        "far below zero": torch.full((keys,), -40.0),
    }[pattern]
    q[..., -1], k[..., -1] = 8, trend[:, None]
    assert_accurate(Case(*(t.to(dtype) for t in (q, k, v)), options=dict(softmax_scale=0.125)))


@every_dtype
@both_paths
@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(1024, 1024), (1, 1024), (1023, 1), (576, 512)]
)
def test_extreme_head_sizes(dtype, queries, head_dim, value_dim):
    q, k, _ = qkv(queries, 100, head_dim, dtype, batch=1)
    assert_accurate(Case(q, k, torch.randn(1, 100, 2, value_dim).to(dtype), (), dict(causal=True)))


@every_engine
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@both_paths
def test_every_16_bit_value_survives_a_single_key(name, dtype, queries):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # as float32 these are denormal, and the kernel flushes them
        values = values.masked_fill(values.abs() < torch.finfo(dtype).tiny, 0)
    v = values.view(64, 1, 1, 1024)
    with engine(name):
        out = hotshoe.attention(v.new_ones(64, queries, 1, 8), v.new_ones(64, 1, 1, 8), v)
    torch.testing.assert_close(out, v.expand_as(out), rtol=0, atol=0, equal_nan=True)


@every_engine
@both_paths
@pytest.mark.parametrize("softcap", [1e5, 1e36, 3e38])
def test_a_large_softcap_loses_no_precision(name, queries, softcap):
    assert_accurate(Case(*qkv(queries, 50), options=dict(softcap=softcap)), [name])


@every_engine
@both_paths
@pytest.mark.parametrize("keys", [50, 1700])
def test_the_lowest_float_as_a_mask_value_is_finite(name, queries, keys):
    """As transformers builds masks. A row that has nothing else averages its values."""
    mask = torch.zeros(2, 1, queries, keys)
    mask[0], mask[1, ..., :20] = torch.finfo().min, torch.finfo().min
    assert_accurate(Case(*qkv(queries, keys), options=dict(mask=mask)), [name])


@every_engine
@both_paths
def test_huge_scores_pick_the_best_key(name, queries):
    q, k, v = qkv(queries, 120)
    assert_accurate(Case(q * 1e8, k * 1e8, v), [name])


@every_engine
@every_dtype
@both_paths
def test_keys_hidden_by_key_mask_may_hold_nan(name, dtype, queries):
    q, k, v = qkv(queries, 1700, dtype=dtype)
    key_mask = torch.rand(2, 1700) < 0.7
    hidden = ~key_mask[:, :, None, None]
    with engine(name):
        clean = hotshoe.attention(q, k, v, key_mask=key_mask, causal=True, return_lse=True)
        k, v = k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, torch.inf)
        dirty = hotshoe.attention(q, k, v, key_mask=key_mask, causal=True, return_lse=True)
    assert all(map(torch.equal, clean, dirty))


@every_engine
@every_dtype
def test_other_sequences_of_a_pack_may_hold_nan(name, dtype):
    offsets = [0, 5, 6, 9, 46, 50]
    tensors = [t[0] for t in qkv(50, 50, 17, dtype)]
    kept = torch.zeros(50, dtype=torch.bool).index_fill(0, torch.tensor([5, *range(9, 46)]), True)
    with engine(name):
        clean = hotshoe.varlen_attention(*tensors, offsets)
        spoiled = [t.masked_fill(~kept[:, None, None], torch.nan) for t in tensors]
        dirty = hotshoe.varlen_attention(*spoiled, offsets)
    assert torch.equal(clean[kept], dirty[kept])


@every_engine
@every_dtype
@both_paths
@pytest.mark.parametrize("where", ["q", "k", "v", "mask", "sinks"])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_in_a_visible_input_reaches_the_output(name, dtype, queries, where, softcap):
    inputs = dict(zip("qkv", qkv(queries, 1700, 8, dtype, batch=1), strict=True))
    extras = dict(mask=torch.zeros(1, 4, queries, 1700), sinks=torch.zeros(4))
    spoiled = (inputs | extras)[where]
    spoiled.view(-1)[spoiled.numel() // 2 + 1] = torch.nan
    inputs[where] = spoiled
    expected = oracle.dense(**inputs, softcap=softcap)[0].isnan()
    with engine(name):
        found = hotshoe.attention(**inputs, softcap=softcap).isnan()
    assert expected.any()
    assert torch.equal(found, expected)


@every_engine
@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("sinks", [None, torch.tensor([1.5, -torch.inf, 0.0, -200.0])])
def test_a_row_with_no_visible_key_gives_zeros_whatever_lies_around(name, queries, sinks):
    q, k, v = (t.fill_(torch.nan) for t in qkv(queries, 1))
    with engine(name):
        out, lse = hotshoe.attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    assert torch.equal(out[:, :-1], torch.zeros_like(out[:, :-1]))
    alone = torch.full((4,), -torch.inf) if sinks is None else sinks
    assert torch.equal(lse[..., :-1], alone[:, None].expand(2, 4, queries - 1))


@every_engine
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 0, 0)])
def test_empty_batches_and_sequences(name, batch, queries, keys):
    assert_accurate(Case(*qkv(queries, keys, batch=batch), options=dict(causal=True)), [name])


@every_engine
def test_a_pack_of_no_sequences(name):
    with engine(name):
        out, lse = hotshoe.varlen_attention(*(t[0] for t in qkv(0, 0)), [0], return_lse=True)
    assert (out.shape, lse.shape) == ((0, 4, 32), (4, 0))


@every_engine
def test_expanded_and_lazily_negated_inputs(name):
    q = torch.randn(2, 20, 4, 1, dtype=torch.complex64).conj().imag
    k = torch.randn(1, 30, 1, 1).expand(2, 30, 2, 1)
    v = torch.randn(2, 30, 2, 1).expand(2, 30, 2, 9)
    mask = torch.randn(30, dtype=torch.complex64).conj().imag
    assert q.is_neg()
    assert_accurate(Case(q, k, v, options=dict(mask=mask)), [name])


def test_reference_computes_float64_in_float64():
    for seed in range(30):
        case = random_case(seed, torch.float64)
        with engine("reference"):
            found = case.run()
        assert [t.dtype for t in found] == [torch.float64] * 2
        assert_close(found, case.expected(), 1e-12, case)


def test_reference_works_in_chunks_of_queries():
    q, k, v = qkv(700, 2100, 8, batch=1)
    options = dict(window_size=(900, 3), mask=torch.randn(700, 2100))
    assert_accurate(Case(q, k, v, options=options), ["reference"])
