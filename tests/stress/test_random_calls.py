"""Valid and malformed calls at random, on every instruction set."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

import hotshoe
from cases import (
    DTYPES,
    INSTRUCTION_SETS,
    LENGTHS,
    assert_accurate,
    assert_accurate_gradients,
    assert_accurate_with_dropout,
    assert_paged_as_dense,
    engine,
    in_pages,
    lengths_for_blocks,
    random_case,
    with_blocks,
    with_dropout,
)

ODD_VALUES = [
    *(None, True, "", "cpu", b"1", (), [], {}, object(), 1j, ..., range(3), slice(2)),
    *(0, 1, -1, -2, 7, 2**31 - 1, 2**31, 2**63, -(2**63), 10**400),
    *(0.5, -0.0, 1e-45, 1e39, float("nan"), float("inf"), np.float16(2), np.int8(-1)),
    *((0, 0), (None,), (-1, -5), (2**62, 2**31), [0, 1], [0, None], [[0, 1]], ("a", "b")),
    *(np.zeros(3), np.arange(2), torch.tensor(2), torch.tensor(0.5), torch.ones(0)),
]
ODD_DTYPES = (
    *(*DTYPES, torch.float64, torch.bool, torch.int8, torch.int32, torch.int64),
    *(torch.uint16, torch.complex64, torch.float8_e4m3fn),
)
OPTIONS = (
    *("causal", "softmax_scale", "window_size", "softcap", "sinks", "deterministic"),
    "alibi_slopes",
)
PAGED = ("q", "k_cache", "v_cache", "block_table", "seqlens_k")


def short_lengths(rng):
    lengths = LENGTHS if rng.random() < 0.1 else LENGTHS[:13]
    return rng.choice(lengths), rng.choice(lengths)


def bent(rng, tensor):
    """Nearly this tensor."""
    axis = rng.randrange(tensor.ndim)
    size = tensor.shape[axis]
    changes = [
        lambda: tensor.narrow(axis, 0, rng.randint(0, size)),
        lambda: torch.cat([tensor, tensor], axis),
        lambda: tensor.flip(axis),
        lambda: tensor.transpose(axis, -1),
        lambda: tensor.unsqueeze(axis),
        lambda: tensor.sum(axis),
        lambda: tensor.narrow(axis, 0, min(size, 1)).expand(tensor.shape),
        lambda: tensor.to(rng.choice(ODD_DTYPES)),
        lambda: tensor.long() + rng.choice((-1, 1, 2**31, 2**32)),
        lambda: tensor.to("meta"),
        lambda: tensor.to_sparse(),
        lambda: tensor._neg_view() if tensor.is_floating_point() else tensor.tolist(),
    ]
    return rng.choice(changes)()


def spoiled(rng, case):
    """The case's call with an argument or two changed, which may leave it valid."""
    arguments = dict(q=case.q, k=case.k, v=case.v, **case.options)
    if case.offsets:
        arguments["cu_seqlens_q"], arguments["cu_seqlens_k"] = map(torch.tensor, case.offsets)
    function = hotshoe.varlen_attention if case.offsets else hotshoe.attention
    more = ("max_seqlen_q", "max_seqlen_k") if case.offsets else ("key_mask", "mask", "block_mask")
    if rng.random() < 0.25:
        tensors, options = in_pages(case, rng.random())
        arguments = dict(zip(PAGED, tensors, strict=True), **options)
        arguments["v_cache"].nan_to_num_()  # unused slots may come into use, and must be finite
        function, more = hotshoe.paged_attention, ("max_seqlen_q", "max_seqlen_k")
    else:
        more += ("dropout_p",)
    for name in rng.sample(list(dict.fromkeys([*arguments, *OPTIONS, *more])), rng.randint(1, 2)):
        is_bent = isinstance(arguments.get(name), torch.Tensor) and rng.random() < 0.8
        arguments[name] = bent(rng, arguments[name]) if is_bent else rng.choice(ODD_VALUES)
    return function, arguments


def outcome(name, call, arguments):
    try:
        with engine(name):
            return call(**arguments)
    except hotshoe.HotshoeError as error:
        return type(error)


@pytest.mark.parametrize("calls", [600, pytest.param(100_000, marks=pytest.mark.slow)])
def test_every_call_is_right_or_refused_with_our_own_error(calls):
    """`calls` is for two instruction sets. A processor that has more makes more."""
    seen = Counter()
    for seed in range(calls // 4):
        rng = random.Random(seed)
        case = random_case(seed, rng.choice(DTYPES), short_lengths)
        if seed % 4 == 0:
            with_blocks(case, seed)
        assert_accurate(case, INSTRUCTION_SETS)

        call, arguments = spoiled(rng, case)
        expected = outcome("reference", call, arguments)
        is_refused = isinstance(expected, type)
        seen["refused" if is_refused else "accepted"] += 1
        for isa in INSTRUCTION_SETS:
            found = outcome(isa, call, arguments)
            if is_refused:
                assert found is expected, f"seed {seed}"
            elif arguments.get("dropout_p"):  # each provider has its own masks
                assert found.shape == expected.shape, f"seed {seed}"
            else:
                close = dict(rtol=2e-2, atol=2e-2, equal_nan=True)  # a negated mask holds +inf
                torch.testing.assert_close(
                    found, expected, **close, msg=lambda text, s=seed: f"{s}: {text}"
                )
    assert min(seen["refused"], seen["accepted"]) > calls / 100


@pytest.mark.parametrize("calls", [20, pytest.param(1_500, marks=pytest.mark.slow)])
def test_so_is_every_call_with_dropout_or_pages(calls):
    for seed in range(1000, 1000 + calls):
        dtype = random.Random(seed).choice(DTYPES)
        assert_paged_as_dense(random_case(seed, dtype, short_lengths), seed, INSTRUCTION_SETS)
        case = with_dropout(random_case(seed, torch.float32, short_lengths), seed)
        assert_accurate_with_dropout(case, INSTRUCTION_SETS)


@pytest.mark.parametrize("calls", [30, pytest.param(2_000, marks=pytest.mark.slow)])
def test_so_is_every_call_with_blocks(calls):
    for seed in range(5000, 5000 + calls):
        dtype = random.Random(seed).choice(DTYPES)
        case = with_blocks(random_case(seed, dtype, lengths_for_blocks), seed)
        if case.offsets:
            continue
        if seed % 5 == 0 and dtype == torch.float32:
            assert_accurate_with_dropout(with_dropout(case, seed), INSTRUCTION_SETS)
        else:
            assert_accurate(case, INSTRUCTION_SETS)
            assert_accurate_gradients(case, INSTRUCTION_SETS)


@pytest.mark.parametrize("calls", [30, pytest.param(1_000, marks=pytest.mark.slow)])
def test_cpu_int8_refuses_the_same_malformed_calls(calls):
    for seed in range(7000, 7000 + calls):
        rng = random.Random(seed)
        call, arguments = spoiled(rng, random_case(seed, rng.choice(DTYPES), lengths_for_blocks))
        expected = outcome(INSTRUCTION_SETS[0], call, arguments)
        if isinstance(expected, type):
            with pytest.raises(expected):
                call(**arguments, backend="cpu-int8")
            continue
        with hotshoe.record() as log:
            found = call(**arguments, backend="cpu-int8")
        assert [it.provider for it in log.receipts] == ["cpu-int8"]
        if not arguments.get("dropout_p"):
            assert torch.equal(found.isfinite(), expected.isfinite()), f"seed {seed}"
