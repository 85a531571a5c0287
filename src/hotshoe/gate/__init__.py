"""An accuracy gate that proves which kernel it measured. docs/gate.md describes it."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hotshoe.core import errors as _errors

if _TYPE_CHECKING:
    from hotshoe.gate.metrics import latent_error, psnr, ssim
    from hotshoe.gate.report import Check, Kernel, LatentScore, NotSavedError, Report, Score
    from hotshoe.gate.runner import run, save_baseline
    from hotshoe.gate.saved import compare
    from hotshoe.gate.sides import Output

__all__ = [
    "Check",
    "Kernel",
    "LatentScore",
    "NotSavedError",
    "Output",
    "Report",
    "Score",
    "compare",
    "latent_error",
    "psnr",
    "run",
    "save_baseline",
    "ssim",
]

# These load on first use: pytest imports this package in every project that has hotshoe.
_HOMES = {
    **dict.fromkeys(("latent_error", "psnr", "ssim"), "metrics"),
    **dict.fromkeys(
        ("Check", "Kernel", "LatentScore", "NotSavedError", "Report", "Score"), "report"
    ),
    **dict.fromkeys(("run", "save_baseline"), "runner"),
    "Output": "sides",
    "compare": "saved",
}
_EXTRA = ("PIL", "jinja2", "numpy", "pydantic", "torchmetrics")

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'hotshoe.gate' has no attribute {name!r}")
        try:
            return getattr(_import_module(f"hotshoe.gate.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            if package not in _EXTRA:
                raise
            fix = "pip install 'hotshoe[gate]'"
            reason = _errors.Reason("not-installed", f"there is no module {package}", fix)
            raise _errors.UnavailableError("the gate cannot run here", [reason]) from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
