"""Say which flash-attn wheel to install, and whether an installed one suits the machine."""

from collections.abc import Iterator

from hotshoe.diagnosis import forecast
from hotshoe.diagnosis.facts import Wheel
from hotshoe.diagnosis.machine import Machine
from hotshoe.diagnosis.report import Finding
from hotshoe.hub.builds import dotted

NEEDS_A_WHEEL = ("torch-abi-mismatch", "cxx11-abi-mismatch", "cuda-runtime-missing")
REBUILD = (
    "build it, which can take hours: "
    "pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall flash-attn"
)


def flash_attn_fix(machine: Machine) -> str | None:
    """Return the ways to get flash-attn, prebuilt first, or None if torch or CUDA is unknown."""
    torch, cuda, python = map(machine.major_minor, ("torch", "cuda", "python"))
    if torch is None or cuda is None:
        return None
    if machine.facts.get("os") == "windows":  # Windows wheels follow no single naming scheme
        which = f"for Windows, torch {dotted(torch)} and CUDA {cuda[0]}"
    else:
        tags = f"cu{cuda[0]}torch{dotted(torch)}cxx11abi{str(machine.cxx11_abi).upper()}"
        which = f"whose name holds {tags}" + (f"-cp{python[0]}{python[1]}" if python else "")
    ways = [f"install, with --no-deps, a flash-attn wheel {which}"]
    if forecast.has_a_build("fa2-hub", machine):
        ways.append("use backend 'fa2-hub', which needs no wheel")
    return "; or ".join([*ways, REBUILD])


def wheel_findings(machine: Machine, wheel: Wheel) -> Iterator[Finding]:
    """Compare the machine with what the name of its flash-attn wheel says."""

    def finding(code: str, built: str, present: str) -> Finding:
        message = f"the flash-attn wheel is built for {built}, and the machine has {present}"
        fix = flash_attn_fix(machine) or "install, with --no-deps, a wheel made for this torch"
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
