"""The 8-bit products of the CPU kernel."""

import pytest
import torch

import hotshoe
import oracle
from cases import DTYPES, INSTRUCTION_SETS, threads
from hotshoe.selection import choice
from rounding import WITH_BYTES, assert_close_in_eight_bits, error, in_eight_bits, long_case

KEYS = 384
LATE = torch.arange(KEYS) >= 200


@pytest.fixture(params=[it for it in INSTRUCTION_SETS if it in WITH_BYTES])
def log(request):
    with in_eight_bits(request.param) as log:
        yield log


def tensors(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, KEYS, 2, 64, generator=generator).to(dtype) for _ in "qkv"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_calls_are_close_to_the_oracle(dtype):
    for seed in range(25):
        assert_close_in_eight_bits(seed, dtype, INSTRUCTION_SETS)


def test_it_rounds_within_its_stated_error_and_says_so(log):
    inputs = tensors()
    found = error(hotshoe.attention(*inputs), oracle.dense(*inputs)[0])
    assert 0.003 < found < hotshoe.explain(*inputs).stated_error
    assert [it.approximate for it in log.receipts] == [True]


def test_the_first_call_may_come_under_forward_mode(log):
    choice.forget()
    with torch.autograd.forward_ad.dual_level():
        assert error(hotshoe.attention(*tensors()), oracle.dense(*tensors())[0]) < 0.025


def test_decoding_is_exact_and_says_so(log):
    q, k, v = tensors()
    assert error(hotshoe.attention(q[:, :1], k, v), oracle.dense(q[:, :1], k, v)[0]) < 1e-6
    assert [(it.approximate, "exactly" in it.note) for it in log.receipts] == [(False, True)]


@pytest.mark.parametrize(
    ("options", "changed", "rows"),
    [
        (dict(key_mask=~LATE[None]), LATE, slice(None)),
        (dict(mask=~LATE), LATE, slice(None)),
        (dict(mask=torch.where(LATE, -1e9, 0.0)), LATE, slice(None)),
        (dict(causal=True), LATE, slice(200)),
        (dict(window_size=(100, -1)), ~LATE, slice(300, None)),
        (dict(block_mask=hotshoe.Blocks(torch.eye(2).bool(), 200)), LATE, slice(200)),
    ],
)
def test_a_hidden_key_changes_no_bit(options, changed, rows, log):
    q, k, v = tensors()
    before = hotshoe.attention(q, k, v, **options)
    k[:, changed], v[:, changed] = 50 + 100 * k[:, changed], 1e4 * v[:, changed]
    assert torch.equal(hotshoe.attention(q, k, v, **options)[:, rows], before[:, rows])


def test_neither_a_neighbour_nor_the_threads_change_a_bit(log):
    q, k, v = (it[0] for it in tensors())
    alone = hotshoe.varlen_attention(q[:200], k[:200], v[:200], [0, 200])
    k[200:] = torch.nan
    assert torch.equal(hotshoe.varlen_attention(q, k, v, [0, 200, KEYS])[:200], alone)
    for seed in range(20):
        case, results = long_case(seed, torch.bfloat16), []
        for count in (1, 5):
            with threads(count):
                results.append(case.run())
        assert all(map(torch.equal, *results)), str(case)


def one_large(tensor, size, index):
    tensor[index] *= size
    return tensor


def beside_a_sink(q, k, score):
    """The first key has this score, and the others about 0."""
    q, k[..., 0], k[:, 0, :, 0] = q / 10, 0, score
    q[..., 0] = 8
    return q, k


@pytest.mark.parametrize(
    ("change", "bound"),
    [
        (lambda q, k, v: (q, k + 1000, v), 0.025),
        (lambda q, k, v: (one_large(q, 10, (..., 3)), one_large(k, 0.1, (..., 3)), v), 0.04),
        (lambda q, k, v: (q, k, one_large(v, 1e4, (..., 3))), 0.025),
        (lambda q, k, v: (q, k, one_large(v, 1e4, (0, 7))), 0.025),
        (lambda q, k, v: (q * 0, k * 0, v), 0.025),
        (lambda q, k, v: (q, k, v * 0), 0.0),
        (lambda q, k, v: (q * 1e-20, k * 1e20, v * 1e30), 0.025),
        (lambda q, k, v: (q * 1e10, k * 1e-10, v * 1e-20), 0.025),
        (lambda q, k, v: (q * 1e-30, k, v * 1e-30), 0.025),
        (lambda q, k, v: (q * 1e9, k * 1e9, v), 0.025),
        (lambda q, k, v: (one_large(q, 1e-3, (..., 3)), one_large(k, 1e3, (..., 3)), v), 0.025),
        (lambda q, k, v: (*beside_a_sink(q, k, 6.3), v), 0.025),
        (lambda q, k, v: (*beside_a_sink(q, k, -60), one_large(v, 1e3, (0, 0))), 0.025),
        (lambda q, k, v: (*beside_a_sink(q, k, 4), v * 0 + 1), 1e-5),
        (lambda q, k, v: (q.half(), k.half(), (v * 0 + 65504).half()), 0.001),
    ],
)
def test_hard_inputs_give_a_close_answer(change, bound, log):
    inputs = change(*tensors())
    assert error(hotshoe.attention(*inputs), oracle.dense(*inputs)[0]) <= bound


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_reaches_the_rows_that_see_it(place, dtype, log):
    inputs = tensors(dtype)
    inputs[place][0, 150, 1, 5] = torch.nan
    assert torch.equal(hotshoe.attention(*inputs).isnan(), oracle.dense(*inputs)[0].isnan())
