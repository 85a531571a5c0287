"""`cpu-int8` on random calls. Each also runs a first-use check of its own."""

import os
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import hotshoe
import oracle
from cases import (
    DTYPES,
    INSTRUCTION_SETS,
    assert_close,
    in_pages,
    lengths_for_blocks,
    needs_int8,
    random_case,
    with_blocks,
    with_dropout,
)
from hotshoe.providers import cpu_int8

STATED = cpu_int8.CAPABILITIES.error
WORST_ROW = 6  # times the stated error. With a head size of 1, a row is a single draw


def in_int8(isa, run):
    """The result, and whether the receipt calls it approximate."""
    forced = mock.patch.dict(os.environ, HOTSHOE_CPU_ISA=isa)
    with forced, hotshoe.use("cpu-int8"), hotshoe.record() as log:
        result = run()
    ((provider, build, approximate, note),) = {
        (it.provider, it.build, it.approximate, it.note) for it in log.receipts
    }
    assert (provider, build, approximate) == ("cpu-int8", isa, note is None)
    return result, approximate


def usual_sizes(case):
    """The norm that each row of `out` has on average, over standard normal values of v."""
    keys = case.v.shape[-3]
    identity = torch.eye(keys)[:, None].expand(*case.v.shape[:-1], keys)
    kept = None if case.kept is None else torch.ones_like(case.kept)  # they round before dropout
    weights = replace(case, v=identity, kept=kept).expected()[0]
    return weights.norm(dim=-1) * case.v.shape[-1] ** 0.5


def assert_within_its_error(case, found, is_approximate, label):
    (out, lse), (exact, exact_lse) = found, case.expected()
    assert (out.dtype, lse.dtype) == (case.q.dtype, torch.float32), label
    if not is_approximate:
        tolerances = (2e-5, 2e-5) if out.dtype == torch.float32 else (2e-2, 3e-3)
        assert_close(out, exact, tolerances[0], label)
        assert_close(lse, exact_lse, tolerances[1], label)
        return
    errors, sizes = (out - exact).norm(dim=-1), usual_sizes(case)
    floor = 1e-6 * case.v.shape[-1]  # a sink may leave a row less than float16 can hold
    assert (errors <= WORST_ROW * STATED * sizes + floor).all(), label
    assert errors.norm() <= STATED * sizes.norm() + floor, label
    assert torch.equal(lse == oracle.NEVER, exact_lse == oracle.NEVER), label
    torch.testing.assert_close(lse.double(), exact_lse, atol=WORST_ROW * STATED, rtol=0, msg=label)


@needs_int8
@pytest.mark.parametrize("calls", [24, pytest.param(2_000, marks=pytest.mark.slow)])
def test_every_call_is_within_the_stated_error(calls):
    seen = Counter()
    for seed in range(9000, 9000 + calls):
        rng = random.Random(-seed)
        case = random_case(seed, rng.choice(DTYPES), lengths_for_blocks)
        isa = INSTRUCTION_SETS[seed % len(INSTRUCTION_SETS)]
        run = case.run
        if seed % 3 == 0:
            with_blocks(case, seed)
        elif seed % 7 == 0:
            case.options.pop("mask", None)  # a weight that it makes small would pass for dropped
            in_int8(isa, with_dropout(case, seed).read_mask)
        elif seed % 5 == 0:
            case.options = {name: it for name, it in case.options.items() if "mask" not in name}
            tensors, options = in_pages(case, seed)
            run = partial(hotshoe.paged_attention, *tensors, return_lse=True, **options)
        found, is_approximate = in_int8(isa, run)
        assert_within_its_error(case, found, is_approximate, f"seed {seed}, {isa}, {case}")
        seen[is_approximate] += 1
    assert set(seen) == {False, True}
