"""`cpu-int8`: the forward pass of `cpu` with 8-bit products. See csrc/kernel/bytes.h."""

import functools

from hotshoe.core.request import Request
from hotshoe.providers import cpu
from hotshoe.providers.base import Provider

CAPABILITIES = cpu.CAPABILITIES.approximate(0.025)


class Int8Kernel(cpu.CpuKernel):
    capabilities = CAPABILITIES
    name = "cpu-int8"
    may_round = True

    def why_exact(self, request: Request, queries: int, keys: int) -> str | None:
        if not self.native.rounds(2**31, 2**31, 1.0):
            return f"computed exactly: the {self.build} build has no 8-bit products here"
        rows = queries * (request.heads // request.kv_heads)
        if not self.native.rounds(2**31, 2**31, request.softmax_scale or 1.0):
            return "computed exactly: softmax_scale is too large for 8 bits"
        if not self.native.rounds(rows, keys, 1.0):
            return "computed exactly: with so few queries or keys, 8 bits would be no faster"
        return None


def load() -> Int8Kernel:
    return _kernel_for(cpu.instruction_set())


_kernel_for = functools.cache(Int8Kernel)

PROVIDER = Provider("cpu-int8", CAPABILITIES, load)
