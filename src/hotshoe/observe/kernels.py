"""Which kernel a receipt stands for, by whatever name and route it was reached."""

import re

from hotshoe.observe.receipts import Receipt

SDPA, MATH, EAGER = "torch-sdpa", "torch-math", "eager"
FUSED_SDPA = ("torch-flash", "torch-cudnn", "torch-efficient", SDPA)

# Receipts from other processes and releases describe their kernel only in `Receipt.build`, whose
# forms are fixed. These are its spellings of the kernels behind SDPA, and of a Hub build.
_BEHIND_SDPA = {
    "flash": "torch-flash",
    "efficient": "torch-efficient",
    "memory-efficient": "torch-efficient",
    "cudnn": "torch-cudnn",
    "math": MATH,
}
_HUB_BUILD = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?: from LOCAL_KERNELS|(?: (?P<version>v\d+))?, (?P<folder>\S+), commit (?P<commit>\w+))"
)


def matches(receipt: Receipt, name: str) -> bool:
    """Whether the receipt's kernel is one that `name`, a provider or a family, stands for."""
    if receipt.provider == name:
        return True
    if receipt.approximate:  # neither a family nor another name for its build stands for it
        return False
    from hotshoe.hub.sources import PREFIX, source_named
    from hotshoe.providers.registry import FAMILIES  # it imports torch

    if receipt.provider in FAMILIES.get(name, ()):
        return True
    if kernel := _kernel_behind_sdpa(receipt):
        return name in (SDPA, kernel)
    hub, named = _HUB_BUILD.match(receipt.build), source_named(name)
    if hub is None or named is None or hub["repository"] != named[1].repository:
        return False
    revision = named[1].revisions[0]
    is_pinned = name.startswith(PREFIX)
    return not is_pinned or revision == hub["version"] or (hub["commit"] or "").startswith(revision)


def build_identity(receipt: Receipt) -> str:
    """A text that is equal for one build, by whatever name and route it was reached."""
    if (hub := _HUB_BUILD.match(receipt.build)) and hub["commit"]:
        return f"{hub['repository']}, {hub['folder']}, commit {hub['commit']}"
    if kernel := _kernel_behind_sdpa(receipt):
        return f"{receipt.build.rpartition(', ')[0]}, {kernel}"
    return receipt.build


def is_same_call(ours: Receipt, stock: Receipt) -> bool:
    """Whether hotshoe's call could be the one that launched this stock kernel."""
    is_same_kernel = ours.provider == stock.provider or build_identity(ours) == build_identity(
        stock
    )
    return is_same_kernel and (ours.device, ours.dtype) == (stock.device, stock.dtype)


def _kernel_behind_sdpa(receipt: Receipt) -> str | None:
    if receipt.provider in _BEHIND_SDPA.values():
        return receipt.provider
    spelling = receipt.build.rpartition(", ")[2].lower()
    return _BEHIND_SDPA.get(spelling) if receipt.provider == SDPA else None
