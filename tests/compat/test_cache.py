"""`flash_attn_with_kvcache` against a cache that is kept one token at a time."""

from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flash_oracle
import hotshoe
import oracle
from comparing import tensors
from counting import Counts
from flash_oracle import as_fa2, assert_close, assert_same_gradients, int32, tables, turned
from hotshoe.compat import flash_attn as fa2
from hotshoe.compat import flash_attn_interface as fa3
from hotshoe.selection import dispatch

TABLE = {fa2: "block_table", fa3: "page_table"}
ROOM, ROWS, PAGE = 12, 4, 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("module", [fa2, fa3])
@pytest.mark.parametrize("window", [(-1, -1), (9, 0)])
def test_decoding_through_pages_equals_one_prefill(module, dtype, window):
    q, k, v = tensors((3, 40), (3, 40), size=32, dtype=dtype)
    cos, sin = tables(40, 8, dtype)
    caches = torch.full((2, 16, 8, 2, 32), torch.nan, dtype=dtype)
    table = {TABLE[module]: torch.randperm(16)[:15].view(3, 5).int()}
    options = dict(causal=True, window_size=window)
    steps = [
        module.flash_attn_with_kvcache(
            q[:, a:b], *caches, k[:, a:b], v[:, a:b], rotary_cos=cos, rotary_sin=sin,
            cache_seqlens=a, **table, **options,
        )
        for a, b in [(0, 11), *((n, n + 1) for n in range(11, 40))]
    ]  # fmt: skip
    q, k = (turned(it, cos, sin, range(40), True) for it in (q, k))
    assert_close(torch.cat(steps, 1), oracle.dense(q, k, v, **options)[0])
    assert_close(
        torch.cat(steps, 1), module.flash_attn_func(q.to(dtype), k.to(dtype), v, **options)
    )


@st.composite
def steps(draw):
    """One call, as plain numbers."""
    module, size = draw(st.sampled_from([fa2, fa3])), draw(st.integers(1, 3))

    def counts(lowest):
        if module is fa3 and draw(st.booleans()):
            return True, [draw(st.integers(0, 3)) for _ in range(size)]
        return False, [draw(st.integers(lowest, 3))] * size

    lengths = [draw(st.integers(0, ROOM - 3)) for _ in range(size)]
    lengths = lengths[:1] * size if draw(st.booleans()) else lengths
    options = draw(st.sampled_from([{}, dict(causal=True), dict(window_size=(2, 1), softcap=2.0)]))
    if draw(st.integers(0, 3)) == 0:
        slopes = torch.linspace(0.1, 0.9, size * 4).view(size, 4)
        options = options | (
            dict(alibi_slopes=slopes) if module is fa2 else dict(attention_chunk=3)
        )
    return dict(
        module=module,
        queries=counts(1),
        added=counts(0),
        lengths=lengths,
        rows=draw(st.none() | st.permutations(range(ROWS)).map(lambda it: it[:size])),
        leftpad=draw(st.none() | st.tuples(*(st.integers(0, it) for it in lengths))),
        layout=draw(st.sampled_from(["plain", "stacked", "heads first", "paged"])),
        interleaved=draw(st.none() | st.booleans()),
        options=options,
    )


@settings(max_examples=300)
@given(steps())
def test_any_step(step):
    check_step(**step)


def check_step(module, queries, added, lengths, rows, leftpad, layout, interleaved, options):
    size, arguments = len(lengths), dict(options, cache_seqlens=int32(*lengths))
    plain = torch.full((2, ROWS, ROOM, 2, 16), torch.nan)
    for n, row in enumerate(rows or range(size)):
        plain[:, row, leftpad[n] if leftpad else 0 : lengths[n]].normal_()
    caches = {
        "plain": plain.clone(),
        "stacked": plain.movedim(0, 2).contiguous().movedim(2, 0),
        "heads first": plain.transpose(2, 3).contiguous().transpose(2, 3),
        "paged": torch.empty(2, ROWS * ROOM // PAGE, PAGE, 2, 16),
    }[layout]
    table = torch.randperm(ROWS * ROOM // PAGE).view(ROWS, -1)
    if layout == "paged":
        caches[:, table] = plain.unflatten(2, (-1, PAGE))
        arguments[TABLE[module]] = table.int()
    if rows:
        arguments["cache_batch_idx"] = int32(*rows)
    if leftpad:
        arguments["cache_leftpad"] = int32(*leftpad)

    def laid_out(parts, is_packed, offsets):
        if is_packed:
            arguments[offsets] = int32(0, *accumulate(map(len, parts)))
        return torch.cat(parts) if is_packed else torch.stack(parts)

    q = [torch.randn(count, 4, 16) for count in queries[1]]
    k, v = ([torch.randn(count, 2, 16) for count in added[1]] for _ in "kv")
    arguments["k"], arguments["v"] = (laid_out(it, added[0], "cu_seqlens_k_new") for it in (k, v))
    all_q = laid_out(q, queries[0], "cu_seqlens_q")
    cos, sin = tables(ROOM, 6)
    if interleaved is not None:
        arguments |= dict(rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved)
    out, lse, *rest = module.flash_attn_with_kvcache(
        all_q, *caches, return_softmax_lse=True, **arguments
    )

    assert len(rest) == (0 if module is fa2 else 2)
    outs, lses = (out.split(queries[1]), lse.split(queries[1], 1)) if queries[0] else (out, lse)
    advances = bool(options.keys() - {"alibi_slopes"})
    for n, (row, length) in enumerate(zip(rows or range(size), lengths, strict=True)):
        if interleaved is not None:
            q[n] = turned(q[n], cos, sin, length + torch.arange(len(q[n])) * advances, interleaved)
            k[n] = turned(k[n], cos, sin, length + torch.arange(len(k[n])), interleaved)
        end = length + len(k[n])
        plain[0, row, length:end], plain[1, row, length:end] = k[n], v[n]
        own = {key: it[n] if key == "alibi_slopes" else it for key, it in options.items()}
        keys = plain[:, row, leftpad[n] if leftpad else 0 : end]
        expected = flash_oracle.sequence(q[n], *keys, **own)
        assert_close(outs[n], expected[0])
        assert_close(lses[n], as_fa2(expected[1]) if module is fa2 else expected[1])
    stored = caches[:, table].flatten(2, 3) if layout == "paged" else caches
    torch.testing.assert_close(stored, plain, equal_nan=True)


@pytest.mark.parametrize("backend", ["reference", "torch-flash"])
@pytest.mark.parametrize("layout", ["plain", "paged"])
def test_on_other_providers(backend, layout):
    counts = False, [2, 2]
    with hotshoe.use(backend), hotshoe.record() as log:
        check_step(fa2, counts, counts, [7, 3], [2, 0], (1, 0), layout, False, dict(causal=True))
    assert [(it.provider, it.calls) for it in log.receipts] == [(backend, 1)]


def test_without_lengths_the_whole_cache_counts_and_rows_may_be_shared():
    q, k, v = tensors((3, 2), (2, 9))
    out = fa2.flash_attn_with_kvcache(q, k, v, cache_batch_idx=int32(1, 1, 0))
    assert_close(out, oracle.dense(q, k[[1, 1, 0]], v[[1, 1, 0]])[0])


@pytest.mark.parametrize(
    "arguments",
    [
        dict(cache_seqlens=5),
        dict(cache_seqlens=int32(7, 2), cache_batch_idx=int32(2, 0), cache_leftpad=int32(3, 0)),
        dict(cache_seqlens=int32(7, 2), alibi_slopes=torch.ones(4)),
    ],
)
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_contiguous_cache_is_read_in_place(arguments, heads_first):
    q, k, v = tensors((2, 1), (2, 1))
    caches = torch.randn(2, 3, 2, 9, 16).transpose(2, 3)
    caches = caches if heads_first else caches.contiguous()
    with mock.patch.object(dispatch, "forward", wraps=dispatch.forward) as run:
        fa2.flash_attn_with_kvcache(q, *caches, k, v, **arguments)
    calls = [it.args[1] for it in run.call_args_list]
    memory = {it.untyped_storage().data_ptr() for call in calls for it in (call.k, call.v)}
    assert memory == {caches.untyped_storage().data_ptr()}


PAGES = dict(block_table=int32([0, 1], [2, 0]))
SHORT = dict(zip(("rotary_cos", "rotary_sin"), torch.ones(2, 5, 8), strict=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(cache_seqlens=int32(0, 7)), "sequence 1 has 7 cached tokens and 2 new ones"),
        (dict(cache_seqlens=int32(0, 15), **PAGES), "the page table has room for 16"),
        (dict(block_table=int32([0], [3])), "gives sequence 1 page 3, and the cache has 3 pages"),
        (dict(block_table=int32([0], [-1])), "gives sequence 1 page -1"),
        (dict(block_table=int32([0, 1], [2, 9]), cache_seqlens=7), "gives sequence 1 page 9"),
        (dict(block_table=int32([0])), "sequence 1 is in row 1, and the page table has 1 rows"),
        (dict(cache_batch_idx=int32(0, 3)), "sequence 1 is in row 3"),
        (dict(cache_batch_idx=int32(0, -1)), "sequence 1 is in row -1"),
        (dict(cache_seqlens=int32(0, -1)), "to its cache_seqlens, -1"),
        (dict(cache_leftpad=int32(0, 5)), "from its cache_leftpad, 5"),
        (dict(cache_seqlens=int32(1, 2, 3)), "one row for each of the 2 sequences"),
        (dict(cache_seqlens=None), "needs cache_seqlens"),
        (SHORT, "cos and sin have 5 positions, and 1 to 5 are needed"),
        (dict(v=None), "k and v go together"),
        (dict(v=torch.ones(2, 2, 2, 8)), r"v must have shape \(2, 2, 2, 16\)"),
        (dict(v=torch.ones(2, 2, 2, 16).half()), "v is torch.float16, and v_cache is"),
        (dict(q=torch.ones(2, 2, 3, 16)), "3 heads must be a multiple"),
        (dict(window_size=3), "window_size must be a pair"),
        (dict(alibi_slopes=torch.ones(3)), "alibi_slopes must be"),
    ],
)
def test_a_bad_call_raises_before_anything_is_written(changes, message):
    caches = torch.zeros(2, 3, 8, 2, 16)
    arguments = dict(zip("qkv", tensors((2, 2), (2, 2)), strict=True), cache_seqlens=int32(1, 4))
    with pytest.raises(hotshoe.InputError, match=message):
        fa2.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **arguments | changes)
    assert not caches.any()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_cache_that_was_made_in_inference_mode_takes_tokens_outside_it(is_compiled):
    q, k, v = tensors((2, 3), (2, 3))
    with torch.inference_mode():
        k_cache, v_cache = torch.zeros(2, 2, 8, 2, 16).unbind()
    step = fa2.flash_attn_with_kvcache
    step = torch.compile(step, backend="aot_eager") if is_compiled else step
    out = step(q, k_cache, v_cache, k, v, cache_seqlens=0)
    assert torch.equal(k_cache[:, :3], k)
    assert not out.is_inference()
    assert_close(out, oracle.dense(q, k, v)[0])


def test_pages_that_no_query_reaches_may_be_anything():
    q, k, v = tensors((1, 1), (2, 4))
    table = int32([-1, 1, 0, 99])
    out = fa2.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=11, block_table=table, window_size=(5, 0)
    )
    k, v = (it.flip(0).flatten(0, 1)[None, 1:7] for it in (k, v))
    assert_close(out, oracle.dense(q, k, v)[0])


def test_fa3_with_qv_and_positions_of_its_own():
    q, k, v = tensors((2, 1), (2, 1))
    qv, caches, (cos, sin) = torch.randn_like(q), torch.randn(2, 2, 6, 2, 16), tables(30, 8)
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, qv, cos, sin, int32(4, 2), rotary_seqlens=int32(20, 9)
    )
    assert_close(caches[0, [0, 1], [4, 2]], turned(k[:, 0], cos, sin, [20, 9], True))
    q = turned(q, cos, sin, [[20], [9]], True)
    assert_close(out, flash_oracle.batch(q, *caches, [(0, 5), (0, 3)], qv=qv)[0])


def test_varlen_over_pages_has_gradients():
    q, k, v = inputs = [it.requires_grad_() for it in tensors((6,), (3, 4))]
    table = int32([2, 0], [1, -1])
    out = fa2.flash_attn_varlen_func(
        q, k, v, int32(0, 2, 5), int32(0, 7, 10), 3, 7, causal=True, block_table=table
    )
    k, v = (it[[2, 0, 1]].flatten(0, 1) for it in (k, v))
    expected, _ = flash_oracle.spans(q, k, v, [(0, 2), (2, 5)], [(0, 7), (8, 11)], causal=True)
    assert_close(out, expected)
    assert_same_gradients(out, expected, inputs)


@pytest.mark.parametrize("module", [fa2, fa3])
@pytest.mark.parametrize(("backend", "is_paged"), [("cpu", True), ("torch-sdpa", False)])
def test_pages_are_read_in_place_where_the_provider_takes_them(module, backend, is_paged):
    q, caches, table = torch.randn(2, 1, 4, 16), torch.randn(2, 6, 4, 2, 16), [[5, 0], [3, 1]]
    counts, given = Counts(), {TABLE[module]: torch.tensor(table).int()}
    counts.watch(*caches)
    with hotshoe.use(backend), hotshoe.record() as log, counts.counting():
        out = module.flash_attn_with_kvcache(q, *caches, cache_seqlens=int32(7, 3), **given)
    k, v = (oracle.unpaged(it, table, [7, 3]) for it in caches)
    assert_close(out[:, 0], oracle.packed(q[:, 0], k, v, [0, 1, 2], [0, 7, 10])[0])
    assert {(it.provider, "paged" in it.options) for it in log.receipts} == {(backend, is_paged)}
    assert (counts.copies == 0) == is_paged
