import pytest
import torch

import oracle
from cases import (
    DTYPES,
    ENGINES,
    Case,
    assert_close,
    assert_within_twice_plain,
    engine,
    random_case,
)

every_engine = pytest.mark.parametrize("name", ENGINES)


def leaves(case):
    found = {"q": case.q, "k": case.k, "v": case.v, "sinks": case.options.get("sinks")}
    return {name: t.requires_grad_() for name, t in found.items() if t is not None}


def gradients(result, inputs, seed=0):
    """From both `out` and `lse`, with the same incoming gradients whatever the dtype."""
    generator = torch.Generator().manual_seed(seed)
    incoming = [torch.randn(t.shape, generator=generator).bfloat16().to(t.dtype) for t in result]
    incoming[1].masked_fill_(result[1] == oracle.NEVER, 0)
    return torch.autograd.grad(result, inputs, incoming, materialize_grads=True)


def widened(case):
    """A float64 twin, whose gradients are not rounded on their way back to the inputs."""
    options = dict(case.options)
    if "sinks" in options:
        options["sinks"] = options["sinks"].detach().double()
    return Case(*(t.detach().double() for t in (case.q, case.k, case.v)), case.offsets, options)


def assert_accurate_gradients(case, engines=ENGINES):
    dtype, inputs, twin = case.q.dtype, leaves(case), widened(case)
    exact = gradients(*(lambda wide: (twin.expected(), wide))(list(leaves(twin).values())))
    plain = gradients(case.expected(dtype), list(inputs.values()))
    for name in engines:
        with engine(name):
            found = gradients(case.run(), list(inputs.values()))
        for of, ours, wanted, theirs in zip(inputs, found, exact, plain, strict=True):
            label = f"{name}, d{of}, {case}"
            if dtype == torch.float32:
                scale = max(1.0, wanted.abs().max().item()) if wanted.numel() else 1.0
                assert_close(ours / scale, wanted / scale, 2e-5, label)
            else:
                assert_within_twice_plain(ours.to(dtype), wanted, theirs, label)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_calls_over_all_options(dtype):
    first = 5000 + 1000 * DTYPES.index(dtype)
    for seed in range(first, first + 120):
        assert_accurate_gradients(random_case(seed, dtype))
