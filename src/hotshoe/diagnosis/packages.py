"""What package versions alone say about a machine, be it this one or another."""

from collections.abc import Iterator

from hotshoe.diagnosis.machine import Machine
from hotshoe.diagnosis.report import Finding
from hotshoe.hub import pairs
from hotshoe.hub.builds import dotted
from hotshoe.hub.misses import unknown_client
from hotshoe.hub.repairs import repair
from hotshoe.hub.rules import is_known

_LOWEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


def version_findings(machine: Machine, stack: pairs.Stack) -> Iterator[Finding]:
    for conflict in pairs.conflicts(stack):
        fix = repair(stack)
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
            f"{_LOWEST_DRIVERS[cuda[0]]} or a compatibility package, and the driver is "
            f"{machine.facts['driver']}",
            "update the driver",
        )
