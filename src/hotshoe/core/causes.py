"""From the text of a provider's failure to its cause. Nothing here needs torch."""

import re

from hotshoe.core.errors import Reason

_MATCHING_BUILD = "install a build made for this torch; `hotshoe doctor` names one"

# The first match wins, so the narrower signature comes first.
_SIGNATURES = (
    (r"_ZN3c105ErrorC2ENS_14SourceLocationE", "cxx11-abi-mismatch", _MATCHING_BUILD),
    (r"undefined symbol|DLL load failed", "torch-abi-mismatch", _MATCHING_BUILD),
    (
        r"lib(c10|torch)_cuda\.so: cannot open",
        "torch-without-cuda",
        "install a CUDA build of torch, or uninstall this provider",
    ),
    (
        r"libcudart\.so[.\d]*: cannot open",
        "cuda-runtime-missing",
        "install a build for torch's CUDA major version, or put that runtime on the loader's path",
    ),
    (r"GLIBC_[\d.]+' not found", "glibc-too-old", "use a newer system image, or build from source"),
    (
        r"no kernel image is available|only supports Ampere GPUs or newer",
        "gpu-arch-unsupported",
        "name another provider, or rebuild this one for this GPU",
    ),
    (r"PTX was compiled with an unsupported toolchain", "driver-too-old", "update the driver"),
    (
        r"no attribute 'ThrMma'|fmax\(\) takes 2 positional|cutlass\.utils\.ampere_",
        "cutlass-dsl-mismatch",
        "install the nvidia-cutlass-dsl and quack-kernels that this flash-attn-4 asks for",
    ),
)


def known_cause(text: str) -> Reason | None:
    """The cause behind an error message, if it bears a known signature."""
    for pattern, code, fix in _SIGNATURES:
        if re.search(pattern, text):
            return Reason(code, text, fix)
    return None


def described(error: BaseException) -> str:
    """One line, however much the error has to say."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]
