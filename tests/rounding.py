"""Random calls that are long enough for `cpu-int8` to round, against the oracle."""

import contextlib
import os
from unittest import mock

import hotshoe
from cases import random_case, with_blocks, with_dropout

WITH_BYTES = ("avx512bf16", "avx512", "avx2")


@contextlib.contextmanager
def in_eight_bits(isa):
    forced = mock.patch.dict(os.environ, HOTSHOE_CPU_ISA=isa)
    with forced, hotshoe.use("cpu-int8"), hotshoe.record() as log:
        yield log
    assert {(it.provider, it.build) for it in log.receipts} == {("cpu-int8", isa)}


def error(found, expected):
    return float((found.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))


def long_case(seed, dtype):
    case = random_case(seed, dtype, lambda rng: (rng.randint(128, 200), rng.randint(64, 420)))
    if seed % 4 == 1:
        case.k = case.k + 1.5  # so that its centre is taken out
    return with_blocks(case, seed) if seed % 5 < 2 else case


def assert_close_in_eight_bits(seed, dtype, sets):
    for isa in (it for it in sets if it in WITH_BYTES):
        case = long_case(seed, dtype)
        if seed % 7 == 3:
            with hotshoe.use("cpu"):  # it has the same mask, and rounds no small weight to zero
                with_dropout(case, seed).read_mask()
        with in_eight_bits(isa):
            out, lse = case.run()
        expected_out, expected_lse = case.expected()
        assert error(out, expected_out) < 0.04, (isa, seed, str(case))
        assert (lse.isneginf() == expected_lse.isneginf()).all(), (isa, seed, str(case))
        assert ((lse - expected_lse).nan_to_num().abs() < 0.15).all(), (isa, seed, str(case))
