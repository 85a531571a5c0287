"""The fuzzer's checks, on a few seeded mutations of each sample."""

import random

import pytest

from parsers import SAMPLES

PIECES = (b"", b"-", b".", b",", b":", b"@", b"\n", b"0", b"9" * 30, b"\x00", b"\xff", b"\xd9\xa3")


def mutated(rng, samples):
    data = bytearray(rng.choice(samples))
    for _ in range(rng.randint(0, 6)):
        other = rng.choice(samples)
        start, place = rng.randrange(len(other)), rng.randint(0, len(data))
        piece = rng.choice([other[start : start + rng.randint(1, 40)], rng.choice(PIECES)])
        data[place : place + rng.randint(0, 8)] = piece
    return bytes(data)


@pytest.mark.parametrize("check", SAMPLES, ids=lambda check: check.__name__)
def test_a_parser_holds_on_damaged_input(check):
    rng = random.Random(0)
    for _ in range(150):
        check(mutated(rng, SAMPLES[check]))
