"""`cpu-int8`: the forward pass of `cpu` with 8-bit products. See csrc/kernel/bytes.h."""

import functools

from hotshoe.core.request import Request
from hotshoe.providers import cpu
from hotshoe.providers.base import Provider

CAPABILITIES = cpu.CAPABILITIES.approximate(0.025)
_MANY = 2**31


class Int8Kernel(cpu.CpuKernel):
    capabilities = CAPABILITIES
    name = "cpu-int8"
    may_round = True

    def why_exact(self, request: Request, queries: int, keys: int) -> str | None:
        rounds, rows = self.native.rounds, queries * (request.heads // request.kv_heads)
        if not rounds(_MANY, _MANY, _MANY, 1.0):
            return f"computed exactly: the {self.build} build has no 8-bit products here"
        if not rounds(rows, keys, _MANY, 1.0):
            return "computed exactly: with so few queries or keys, 8 bits would be no faster"
        if not rounds(rows, keys, request.value_dim, request.softmax_scale or 1.0):
            return "computed exactly: so small a head or so large a scale would round badly"
        return None


def load() -> Int8Kernel:
    return _kernel_for(cpu.instruction_set())


_kernel_for = functools.cache(Int8Kernel)

PROVIDER = Provider("cpu-int8", CAPABILITIES, load)
