"""Attention that does not go through hotshoe: whose kernel it is, and which call it computes."""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import HotshoeError
from hotshoe.gate.kernels import SDPA
from hotshoe.gate.paths import real
from hotshoe.hub.loading import IN_CACHE, Loaded
from hotshoe.hub.sources import ALIASES, PREFIX
from hotshoe.integrations.sdpa import sdpa_at
from hotshoe.integrations.sites import Site
from hotshoe.providers import fa3
from hotshoe.selection import names

FLASH_FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func")
FUNCTIONS = frozenset({
    *FLASH_FUNCTIONS, "flash_attn_with_kvcache", "flash_attn_qkvpacked_func",
    "flash_attn_kvpacked_func", "flash_attn_varlen_qkvpacked_func",
    "flash_attn_varlen_kvpacked_func", "flex_attention", "memory_efficient_attention", "sageattn",
    "sageattn_varlen", "sageattn3_blackwell", "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90", "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
})  # fmt: skip

# By the start of a module's name. The first that fits decides.
_PACKAGES = {
    "flash_attn.cute": "fa4-standalone",
    "flash_attn": "fa2-standalone",
    "flash_attn_3": "fa3-standalone",
    **{module: "fa3-standalone" for module, _, _ in fa3.LAYOUTS},
    "vllm.vllm_flash_attn": "fa{}-vllm",
    "aiter": "aiter",
    "torch.nn.attention.flex_attention": "torch-flex",
}
_BEHIND_SDPA = ("flash", "efficient", "cudnn")
_OFFSETS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_OPTIONS = ("causal", "softmax_scale", "window_size", "softcap")
_HARMLESS = ("deterministic", "num_splits", "pack_gqa", "sm_margin", "fa_version", "out")


def kernel_of_function(module: str, file: str, arguments: Mapping[str, Any]) -> tuple[str, str]:
    """The provider and build of a Python function, as a receipt would give them."""
    if hub := _hub_kernel(file):
        return hub
    for package, provider in _PACKAGES.items():
        if f"{module}.".startswith(f"{package}."):
            return _installed(provider.format(arguments.get("fa_version", 2)), module)
    parts = module.split(".")
    for length in range(1, len(parts) + 1):  # the package that offers it, as `import:` names it
        package = ".".join(parts[:length])
        offered = getattr(sys.modules.get(package), "__dict__", {})
        if any(getattr(offered.get(it), "__module__", None) == module for it in FLASH_FUNCTIONS):
            return _installed(f"import:{package}", module)
    return module, file


def kernel_of_op(op: str) -> tuple[str, str]:
    """The same for an op that the profiler saw."""
    namespace, _, name = op.partition("::")
    if namespace == "aten":
        kernel = name.removeprefix("_scaled_dot_product_").replace("attention", "").strip("_")
        kernel = kernel.removesuffix("__for_cpu")
        provider = f"torch-{kernel}" if kernel in _BEHIND_SDPA else SDPA
        if name == "scaled_dot_product_attention":
            kernel = "a kernel of the device's own"
        return provider, f"torch {torch.__version__}, {kernel}"
    for module in list(sys.modules.values()):  # a Hub build keeps its namespace in `ops`
        state = getattr(module, "__dict__", {})
        ops = state.get("ops")
        is_owner = isinstance(ops, _torch.OpNamespace) and ops.name == namespace
        if is_owner and (hub := _hub_kernel(state.get("__file__") or "")):
            return hub
    return kernel_of_function(namespace, op, {})


def sdpa_call(arguments: Any, options: Mapping[str, Any]) -> Call | None:
    """None for what is not one hotshoe call, such as dropout."""
    site = _Collector()
    with contextlib.suppress(HotshoeError):
        sdpa_at(site, *arguments, **options)
    return site.calls[0] if len(site.calls) == 1 else None


def flash_call(arguments: Mapping[str, Any]) -> Call | None:
    """None if it has an argument in use that hotshoe's call does not."""
    rest = dict(arguments)
    q, k, v = (rest.pop(name, None) for name in "qkv")
    offsets: Any = tuple(rest.pop(name, None) for name in _OFFSETS)
    options = {name: rest.pop(name) for name in _OPTIONS if name in rest}
    for name, value in rest.items():
        is_unused = value is None or (isinstance(value, (int, float, dict, tuple)) and not value)
        if not (is_unused or name in _HARMLESS or name.startswith("return_")):
            return None
    with contextlib.suppress(HotshoeError):
        return checked_call(q, k, v, None if offsets[0] is None else offsets, **options)
    return None


class _Collector(Site):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def run(self, call: Call) -> Tensor:
        self.calls.append(call)
        return call.empty_out()


def _hub_kernel(file: str) -> tuple[str, str] | None:
    """The file's own path says which build was imported."""
    if found := IN_CACHE.match(Path(file).as_posix()):
        repository, folder = f"{found['org']}/{found['name']}", Path(found["folder"])
        loaded = Loaded(sys, repository, _version(folder), found["commit"], folder)
        return ALIASES.get(repository, f"{PREFIX}{repository}@{found['commit']}"), str(loaded)
    for entry in os.environ.get("LOCAL_KERNELS", "").split(":"):
        repository, _, root = entry.partition("=")
        if root and real(Path(file)).is_relative_to(real(Path(root))):
            folders = Path(file).parents
            folder = next((it for it in folders if (it / "metadata.json").exists()), folders[0])
            loaded = Loaded(sys, repository, None, None, folder)
            return ALIASES.get(repository, f"{PREFIX}{repository}"), str(loaded)
    return None


def _version(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return f"v{json.loads((folder / 'metadata.json').read_bytes())['version']}"
    return None


def _installed(provider: str, module: str) -> tuple[str, str]:
    with contextlib.suppress(HotshoeError, KeyError):
        build = names.provider_named(provider).load().build
        # FlashAttention 3 can be installed twice, under two names.
        if provider != "fa3-standalone" or module.partition(".")[0] in build:
            return provider, build
    return provider, module
