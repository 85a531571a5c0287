"""Find the faults that package versions alone reveal."""

from collections.abc import Iterator
from dataclasses import replace

from hotshoe.diagnosis import hub_status
from hotshoe.diagnosis.advice import reinstalling
from hotshoe.diagnosis.facts import Wheel
from hotshoe.diagnosis.machine import ABSENT, Machine
from hotshoe.diagnosis.report import Finding, Severity, VersionConflict
from hotshoe.hub import compatibility
from hotshoe.hub.builds import dotted
from hotshoe.hub.rules import is_known, unknown_client
from hotshoe.hub.sources import SOURCES, bundled_listings

_LOWEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
# Each package runs on the same GPUs as this Hub provider.
_GENERATIONS = {"flash-attn": "fa2-hub", "flash-attn-3": "fa3-hub", "flash-attn-4": "fa4-hub"}
_FIRST_WITHOUT_EXACT_FA3 = (2, 13)  # from this torch, the Hub's flash-attn3 is stable-ABI only


def version_findings(machine: Machine, stack: compatibility.Stack) -> Iterator[Finding]:
    for conflict in compatibility.conflicts(stack):
        severity: Severity = "error" if conflict.fatal else "warning"
        fix = compatibility.install_command(stack)
        yield VersionConflict("client-pin-conflict", severity, conflict.message, fix)
    if "kernels" in stack.versions:
        for package in stack.unknown_packages():
            message = f"{package} {stack.versions[package]} is newer than hotshoe knows of"
            fix = "run `hotshoe doctor` on that machine, where it reads the package's own range"
            yield Finding("cannot-tell", "info", message, fix)
        if not is_known(stack.versions["kernels"]):
            yield Finding.of(unknown_client(stack.versions["kernels"]), "warning")
    cuda, driver = machine.major_minor("cuda"), machine.version("driver")
    if cuda and driver and driver.major < _LOWEST_DRIVERS.get(cuda[0], 0):
        yield Finding(
            "driver-too-old",
            "warning",
            f"torch is built for CUDA {dotted(cuda)}, which needs driver "
            f"{_LOWEST_DRIVERS[cuda[0]]} or a compatibility package, and the driver is "
            f"{machine.facts['driver']}",
            "update the driver",
        )


def old_client_findings(machine: Machine) -> Iterator[Finding]:
    """Warn of a client without stable-ABI builds, where too little is known to name a build."""
    client, torch = machine.version("kernels"), machine.major_minor("torch")
    if (
        client
        and client < compatibility.STABLE_ABI_CLIENT
        and torch
        and torch >= _FIRST_WITHOUT_EXACT_FA3
    ):
        published = bundled_listings(SOURCES["fa3-hub"].repository)
        message = (
            f"kernels {client} cannot select stable-ABI builds, and flash-attn3 has no others "
            f"for torch {dotted(torch)}{published.date_note()}"
        )
        fix = compatibility.install_command(machine.stack, compatibility.STABLE_ABI_CLIENT)
        yield Finding("hub-client-too-old", "warning", message, fix, "fa3-hub")


def install_findings(machine: Machine, wheel: Wheel | None) -> Iterator[Finding]:
    """Yield the faults of installed FlashAttention packages that importing them would show."""
    for package, provider in _GENERATIONS.items():
        if machine.version(package) and (reason := hub_status.wrong_gpu(provider, machine)):
            message = f"{package} is installed; {reason.message}"
            yield Finding.of(replace(reason, message=message), "warning")
    installed = [package for package in _GENERATIONS if machine.version(package)]
    if installed and machine.facts.get("cuda") == ABSENT and "gpu" in machine.facts:
        message = f"{installed[0]} is installed beside a torch that was built without CUDA"
        fix = "install the same version of torch, built for CUDA"
        yield Finding("torch-without-cuda", "warning", message, fix)
    flash_attn, glibc = machine.major_minor("flash-attn"), machine.major_minor("glibc")
    if flash_attn == (2, 8) and glibc and glibc < (2, 32):
        message = (
            f"the wheels of flash-attn 2.8 need glibc 2.32, but the system has {dotted(glibc)}"
        )
        fix = "unless it was built from source here, use a newer system image"
        yield Finding("glibc-too-old", "warning", message, fix)
    if flash_attn == (2, 8) and machine.version("flash-attn-4"):
        message = "flash-attn 2.8 and flash-attn-4 both write flash_attn/cute; the later one wins"
        fix = "pip install --pre --force-reinstall --no-deps flash-attn-4"
        yield Finding("namespace-collision", "warning", message, fix)
    if wheel is not None:
        yield from wheel_findings(machine, wheel)


def wheel_findings(machine: Machine, wheel: Wheel) -> Iterator[Finding]:
    """Compare the machine with what the name of its flash-attn wheel says."""

    def finding(code: str, built: str, present: str) -> Finding:
        message = f"the flash-attn wheel is built for {built}, and the machine has {present}"
        fix = reinstalling("flash-attn", machine)
        return Finding(code, "error", message, fix)

    torch, cuda = machine.major_minor("torch"), machine.major_minor("cuda")
    linux = machine.facts.get("os", "linux") == "linux"
    if torch and torch != wheel.torch:
        yield finding("torch-abi-mismatch", f"torch {dotted(wheel.torch)}", dotted(torch))
    elif cuda and cuda[0] != wheel.cuda_major:
        present = f"a torch for CUDA {dotted(cuda)}"
        yield finding("cuda-runtime-missing", f"CUDA {wheel.cuda_major}", present)
    elif torch and cuda and linux and wheel.cxx11_abi not in (None, machine.cxx11_abi):
        tag = f"cxx11abi{str(wheel.cxx11_abi).upper()}"
        yield finding("cxx11-abi-mismatch", tag, "a torch whose wheels use the other ABI")
