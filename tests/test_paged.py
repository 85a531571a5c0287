"""`paged_attention`, and the checks of ALiBi's slopes."""

from itertools import accumulate

import pytest
import torch

import hotshoe
import oracle
from cases import DTYPES, assert_close, assert_paged_as_dense, random_case
from comparing import codes
from counting import Counts


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(60))
def test_pages_give_the_bits_of_the_same_keys_laid_out_densely(seed, dtype):
    assert_paged_as_dense(random_case(seed, dtype), seed)


def arguments(**changes):
    """The first two sequences share a page."""
    k, v = torch.randn(2, 6, 4, 2, 16)
    table, lengths = torch.tensor([[3, 0, 5], [3, 1, -1], [-1, 9, 9]]), torch.tensor([10, 5, 0])
    given = dict(q=torch.randn(3, 2, 4, 16), k_cache=k, v_cache=v)
    return given | dict(block_table=table, seqlens_k=lengths) | changes


def expected(q, k_cache, v_cache, block_table, seqlens_k, **options):
    k, v = (oracle.unpaged(it, block_table, seqlens_k.tolist()) for it in (k_cache, v_cache))
    offsets = range(0, 7, 2), [0, *accumulate(seqlens_k.tolist())]
    out, lse = oracle.packed(q.flatten(0, 1), k, v, *offsets, **options)
    return out.view(q.shape), lse.view(4, 3, 2).transpose(0, 1)


WAYS = {
    "eager": lambda f, given: f,
    "compiled": lambda f, given: torch.compile(
        f, fullgraph=True, backend="aot_eager", dynamic=True
    ),
    "exported": lambda f, given: torch.export.export(Module(f), tuple(given)).module(),
    "traced": lambda f, given: torch.jit.trace(f, tuple(given), check_trace=False),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("way", WAYS)
def test_it_matches_the_oracle_and_checks_each_call(way, backend):
    def attend(q, k, v, table, lengths, slopes):
        options = dict(causal=True, alibi_slopes=slopes, return_lse=True, backend=backend)
        return hotshoe.paged_attention(q, k, v, table, lengths, **options)

    slopes = torch.rand(3, 4)
    run = WAYS[way](attend, [*arguments().values(), slopes])
    for lengths in ([10, 5, 0], [12, 1, 0]):
        given = arguments(seqlens_k=torch.tensor(lengths))
        with hotshoe.record() as log:
            found = run(*given.values(), slopes)
        assert_close(found, expected(**given, causal=True, alibi_slopes=slopes))
        kinds = [(it.provider, it.options["page_size"]) for it in log.receipts]
        assert kinds == [(backend, 4)] * (way != "traced")  # a trace leaves no receipts
    with pytest.raises((hotshoe.InputError, RuntimeError), match=r"block_table\[1, 2\] is -1"):
        run(*arguments(seqlens_k=torch.tensor([1, 9, 0])).values(), slopes)
    with pytest.raises((hotshoe.InputError, RuntimeError), match="must be finite, got inf"):
        run(*arguments().values(), slopes / 0)
    torch.compiler.reset()


def test_the_cache_is_neither_copied_nor_written():
    given, counts = arguments(), Counts()
    before = given["k_cache"].clone()
    counts.watch(given["k_cache"], given["v_cache"])
    with counts.counting():
        hotshoe.paged_attention(**given, backend="cpu")
    assert (counts.copies, counts.kernels) == (0, ["attention"])
    assert torch.equal(before, given["k_cache"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(seqlens_k=[13, 5, 0]), r"seqlens_k\[0\] is 13, .* between 0 and 12"),
        (dict(seqlens_k=[1, -1, 0]), r"seqlens_k\[1\] is -1"),
        (dict(seqlens_k=[1, 2**32 + 1, 0]), r"seqlens_k\[1\] is 4294967297"),
        (dict(seqlens_k=[1, 1, 1]), r"block_table\[2, 0\] is -1, and k_cache has 6 pages"),
        (dict(block_table=[[6] * 3] * 3), r"block_table\[0, 0\] is 6"),
        (dict(block_table=[[2**32] * 3] * 3), r"block_table\[0, 0\] is 4294967296"),
        (dict(block_table=[[1], [1, 2], [1]]), "block_table must hold integers"),
        (dict(block_table=None), r"seqlens_k\[0\] is 10, .* between 0 and 4"),
        (dict(max_seqlen_k=9), r"seqlens_k\[0\] is 10, .* between 0 and 9"),
        (dict(max_seqlen_k=-2), "max_seqlen_k must be at least 0, got -2"),
        (dict(block_table=[[]] * 3), r"seqlens_k\[0\] is 10, .* between 0 and 0"),
        (dict(seqlens_k=[1, 1]), r"seqlens_k must have shape \(3,\)"),
        (dict(seqlens_k=torch.ones(3)), "seqlens_k must be int32 or int64"),
        (dict(seqlens_k=None), "seqlens_k must be a torch.Tensor"),
        (dict(block_table=torch.zeros(3).int()), "block_table must have shape"),
        (dict(block_table=None, q=torch.ones(7, 1, 4, 16), seqlens_k=[1] * 7), "needs a page"),
        (dict(v_cache=torch.ones(5, 4, 2, 16)), "with equal pages"),
        (dict(q=torch.ones(6, 4, 16)), "or with cu_seqlens_q"),
        (dict(q=torch.ones(6, 4, 16), cu_seqlens_q=[0, 1, 2, 5]), "must end at q's 6 tokens"),
        (dict(alibi_slopes=torch.ones(3)), r"shape \(4,\) or \(sequences, 4\), got .*\(3,\)"),
        (dict(alibi_slopes=torch.ones(2, 4)), "has 2 rows for 3 sequences"),
        (dict(alibi_slopes=torch.ones(4).int()), "must be a float tensor"),
        (dict(alibi_slopes=torch.full((4,), torch.nan)), "must be finite, got nan"),
        (dict(alibi_slopes=[0.5] * 4), "must be a torch.Tensor"),
    ],
)
def test_bad_input_is_named(changes, message):
    hotshoe.paged_attention(**arguments(alibi_slopes=torch.ones(4)))
    with pytest.raises(hotshoe.InputError, match=message):
        hotshoe.paged_attention(**arguments(**changes))


def test_slopes_are_checked_in_a_repeated_call():
    q, slopes = torch.ones(1, 3, 2, 8), torch.ones(1, 2)
    for _ in range(2):
        hotshoe.attention(q, q, q, alibi_slopes=slopes)
    with pytest.raises(hotshoe.InputError, match="must be finite"):
        hotshoe.attention(q, q, q, alibi_slopes=slopes.div_(0))


@pytest.mark.parametrize(
    ("name", "code"),
    [("q", "unsupported-gradients"), ("alibi_slopes", "unsupported-alibi-gradients")],
)
def test_a_gradient_is_refused(name, code):
    given = arguments(alibi_slopes=torch.ones(4))
    given[name].requires_grad_()
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.paged_attention(**given, backend="cpu")
    assert codes(caught) == {code}
    with torch.no_grad():
        assert_close(hotshoe.paged_attention(**given), expected(**given)[0])


def test_explain_takes_a_paged_call():
    q, k, v, table, lengths = arguments().values()
    plan = hotshoe.explain(q, k, v, block_table=table, seqlens_k=lengths, backend="torch-sdpa,cpu")
    assert plan.provider == "cpu"
    assert [it.code for it in plan.rejected["torch-sdpa"]] == ["unsupported-paged"]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_vmap_goes_over_slopes_and_jvp_is_refused_beneath_it(backend):
    q, slopes = torch.randn(2, 5, 4, 8), torch.rand(3, 4)
    mapped = torch.vmap(lambda it: hotshoe.attention(q, q, q, alibi_slopes=it, backend=backend))
    expected = torch.stack([oracle.dense(q, q, q, alibi_slopes=it)[0] for it in slopes])
    assert_close(mapped(slopes), expected)
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-alibi-gradients"):
        torch.func.jvp(mapped, (slopes,), (slopes,))
