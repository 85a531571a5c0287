"""For an extension that will not load or build: whose it is, and which build to install."""

import re
from collections.abc import Iterator, Sequence

from hotshoe.core.causes import Signature
from hotshoe.diagnosis import forecast
from hotshoe.diagnosis.facts import Wheel
from hotshoe.diagnosis.machine import ABSENT, Machine
from hotshoe.diagnosis.report import Finding
from hotshoe.hub.builds import dotted

NEEDS_A_WHEEL = ("torch-abi-mismatch", "cxx11-abi-mismatch", "cuda-runtime-missing")
_REBUILD = (
    "build it, which can take hours: "
    "pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall flash-attn"
)
_WITHOUT_A_GPU = (
    "flash-attn needs a CUDA or ROCm torch, and this is neither: load the model with "
    "attn_implementation='sdpa', or call hotshoe.attention"
)
# By the path of the extension, squeezed. vLLM and xformers bundle a FlashAttention of their own.
_OWNERS = {
    "a Hub kernel": r"/snapshots/",
    "vllm": r"^vllm/|vllmflashattn",
    "xformers": r"^xformers/",
    "flash-attn-3": r"flashattn3",
    "flash-attn": r"flashattn2?cuda",
}
_FIXES = {
    "a Hub kernel": "ask for another version of the kernel, or name another provider",
    "vllm": "install the vllm release made for this torch; `pip check` shows what this one needs",
    "xformers": "pip uninstall xformers, or install the xformers release made for this torch",
    "flash-attn-3": "rebuild flash-attn-3 against this torch, from hopper/ in its repository",
}
_REACH = 300  # characters before an error, in which the extension is named


def error_finding(signature: Signature, texts: Sequence[str], machine: Machine) -> Finding:
    """What the signature says, made definite by the squeezed `texts` and the machine."""
    message, fix = signature.meaning, signature.fix
    if signature.code in NEEDS_A_WHEEL and (owner := _owner(signature, texts)):
        message = f"{owner}: {message}"
        fix = _FIXES.get(owner) or flash_attn_fix(machine) or f"{fix}; or {_REBUILD}"
    elif signature.needs_flash_attn and _has_no_gpu(machine):
        fix = _WITHOUT_A_GPU
    return Finding(signature.code, "error", message, fix)


def flash_attn_fix(machine: Machine) -> str | None:
    """None unless torch and its CUDA version are known. The prebuilt ways come first."""
    torch, cuda, python = map(machine.pair, ("torch", "cuda", "python"))
    if torch is None or cuda is None:
        return None
    if machine.facts.get("os") == "windows":  # whose wheels are not named to one scheme
        which = f"for Windows, torch {dotted(torch)} and CUDA {cuda[0]}"
    else:
        tags = f"cu{cuda[0]}torch{dotted(torch)}cxx11abi{str(machine.cxx11_abi).upper()}"
        which = f"whose name holds {tags}" + (f"-cp{python[0]}{python[1]}" if python else "")
    ways = [f"install, with --no-deps, a flash-attn wheel {which}"]
    if forecast.has_a_build("fa2-hub", machine):
        ways.append("use backend 'fa2-hub', which needs no wheel")
    return "; or ".join([*ways, _REBUILD])


def wheel_findings(machine: Machine, wheel: Wheel) -> Iterator[Finding]:
    """From the name of the flash-attn wheel in a listing."""

    def finding(code: str, built: str, present: str) -> Finding:
        message = f"the flash-attn wheel is built for {built}, and the machine has {present}"
        fix = flash_attn_fix(machine) or "install, with --no-deps, a wheel made for this torch"
        return Finding(code, "error", message, fix)

    torch, cuda = machine.pair("torch"), machine.pair("cuda")
    linux = machine.facts.get("os", "linux") == "linux"
    if torch and torch != wheel.torch:
        yield finding("torch-abi-mismatch", f"torch {dotted(wheel.torch)}", dotted(torch))
    elif cuda and cuda[0] != wheel.cuda_major:
        present = f"a torch for CUDA {dotted(cuda)}"
        yield finding("cuda-runtime-missing", f"CUDA {wheel.cuda_major}", present)
    elif torch and cuda and linux and wheel.cxx11_abi not in (None, machine.cxx11_abi):
        tag = f"cxx11abi{str(wheel.cxx11_abi).upper()}"
        yield finding("cxx11-abi-mismatch", tag, "a torch whose wheels use the other ABI")


def _owner(signature: Signature, texts: Sequence[str]) -> str | None:
    for text in texts:
        for found in filter(None, (re.search(pattern, text) for pattern in signature.patterns)):
            before = text[max(0, found.start() - _REACH) : found.start()]
            place = before.rpartition("packages/")[2] + text[found.start() : found.end() + 8]
            if owner := next((it for it, path in _OWNERS.items() if re.search(path, place)), None):
                return owner
    return None


def _has_no_gpu(machine: Machine) -> bool:
    """A CPU build of torch beside a GPU is another mistake."""
    return machine.facts.get("cuda") == ABSENT and not {"gpu", "rocm"} & set(machine.facts)
