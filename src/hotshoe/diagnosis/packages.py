"""What package versions alone say about a machine, be it this one or another."""

from collections.abc import Iterator

from hotshoe.diagnosis.machine import Machine
from hotshoe.diagnosis.report import Finding
from hotshoe.hub import pairs
from hotshoe.hub.builds import dotted
from hotshoe.hub.misses import unknown_client
from hotshoe.hub.rules import is_known

_LOWEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_NEEDS_A_WHEEL = ("torch-abi-mismatch", "cxx11-abi-mismatch", "cuda-runtime-missing")


def version_findings(machine: Machine, stack: pairs.Stack) -> Iterator[Finding]:
    for conflict in pairs.conflicts(stack):
        fix = pairs.repair(stack)
        yield Finding(
            "client-pin-conflict", "error" if conflict.fatal else "warning", conflict.message, fix
        )
    if "kernels" in stack.versions:
        for package in stack.beyond_the_table():
            message = f"{package} {stack.versions[package]} is newer than hotshoe's version pairs"
            fix = "run `hotshoe doctor` on that machine, where it reads the package's own range"
            yield Finding("cannot-tell", "info", message, fix)
        if not is_known(stack.versions["kernels"]):
            yield Finding.of(unknown_client(stack.versions["kernels"]), "warning")
    cuda, driver = machine.pair("cuda"), machine.version("driver")
    if cuda and driver and driver.major < _LOWEST_DRIVERS.get(cuda[0], 0):
        yield Finding(
            "driver-too-old",
            "warning",
            f"torch is built for CUDA {dotted(cuda)}, which needs driver "
            f"{_LOWEST_DRIVERS[cuda[0]]} or a compatibility package, and the driver is {driver}",
            "update the driver",
        )


def with_wheel(code: str, fix: str, machine: Machine) -> str:
    """For flash-attn: the fix, with the tags of the wheel that fits this machine."""
    torch, cuda = machine.pair("torch"), machine.pair("cuda")
    fix = fix.replace("<package>", "flash-attn").replace("; `hotshoe doctor` names one", "")
    if code not in (*_NEEDS_A_WHEEL, "not-installed") or torch is None or cuda is None:
        return fix
    tags = f"cu{cuda[0]}torch{dotted(torch)}cxx11abi{str(machine.cxx11_abi).upper()}"
    if python := machine.pair("python"):
        tags += f"-cp{python[0]}{python[1]}"
    return f"{fix}  # the wheel's name must hold {tags}; backend 'fa2-hub' needs no wheel"
