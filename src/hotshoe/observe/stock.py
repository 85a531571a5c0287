"""Recognising stock attention, which does not go through hotshoe.

A Python function is known by its module and file, and its arguments give the call that it computes.
An op is seen by torch's profiler, which alone names the kernel behind SDPA in every grad mode.
"""

import contextlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler

from hotshoe import _torch
from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import HotshoeError, InputError
from hotshoe.core.paths import real
from hotshoe.hub.loading import IN_CACHE, Loaded
from hotshoe.hub.sources import ALIASES, PREFIX
from hotshoe.integrations.sdpa import sdpa_at
from hotshoe.integrations.sites import Site
from hotshoe.observe.receipts import Receipt, without_geometry
from hotshoe.providers import fa3
from hotshoe.selection import names

# The Python functions that count as attention calls. Only these first two can be sampled.
FLASH_FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func")
FUNCTIONS = frozenset({
    *FLASH_FUNCTIONS, "flash_attn_with_kvcache", "flash_attn_qkvpacked_func",
    "flash_attn_kvpacked_func", "flash_attn_varlen_qkvpacked_func",
    "flash_attn_varlen_kvpacked_func", "flex_attention", "memory_efficient_attention", "sageattn",
    "sageattn_varlen", "sageattn3_blackwell", "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90", "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
})  # fmt: skip

# The provider for each package. The first package that holds a function's module decides.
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
# These arguments of FlashAttention's do not change what it computes.
_HARMLESS = ("deterministic", "num_splits", "pack_gqa", "sm_margin", "fa_version", "out")

# The names of spans in a profile.
_ALREADY_COUNTED = "hotshoe::accounted"
_MODULE_PREFIX = "hotshoe.module:"
_SDPA_OP = "aten::scaled_dot_product_attention"
# hotshoe's own ops leave receipts, and the compiler runs nothing but fake tensors and our checks.
_IGNORED = re.compile(r"hotshoe::.*|.*\(dynamo_timed\)")
_KERNEL_OP = re.compile(
    r"(?!.*(backward|bwd))"
    r"(aten::(_scaled_dot_product_\w+|_native_multi_head_attention)"
    r"|\w*(flash_attn|sage_?att|xformers)\w*::\w*(fwd|forward|attn|attention)\w*)"
)
_LOG_LEVEL = "KINETO_LOG_LEVEL"


def kernel_of_function(module: str, file: str, arguments: Mapping[str, Any]) -> tuple[str, str]:
    """Return the provider and build of a Python function, as a receipt would give them."""
    if hub := _hub_kernel(file):
        return hub
    for package, provider in _PACKAGES.items():
        if f"{module}.".startswith(f"{package}."):
            return _installed(provider.format(arguments.get("fa_version", 2)), module)
    parts = module.split(".")
    for length in range(1, len(parts) + 1):  # find the package that `import:` would name
        package = ".".join(parts[:length])
        offered = getattr(sys.modules.get(package), "__dict__", {})
        if any(getattr(offered.get(it), "__module__", None) == module for it in FLASH_FUNCTIONS):
            return _installed(f"import:{package}", module)
    return module, file


def _kernel_of_op(op: str) -> tuple[str, str]:
    """Return the provider and build of an op that the profiler saw."""
    namespace, _, name = op.partition("::")
    if namespace == "aten":
        kernel = name.removeprefix("_scaled_dot_product_").replace("attention", "").strip("_")
        kernel = kernel.removesuffix("__for_cpu")
        provider = f"torch-{kernel}" if kernel in _BEHIND_SDPA else "torch-sdpa"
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
    """Translate SDPA's arguments, or return None if no single `Call` means the same."""
    site = _Collector()
    with contextlib.suppress(HotshoeError):
        sdpa_at(site, *arguments, **options)
    return site.calls[0] if len(site.calls) == 1 else None


def flash_call(arguments: Mapping[str, Any]) -> Call | None:
    """Translate FlashAttention's arguments, or return None if a `Call` lacks one that is used."""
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
    """Keeps the calls that hotshoe's own SDPA would make, and runs none of them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def run(self, call: Call) -> Tensor:
        self.calls.append(call)
        return call.empty_out()

    def attend(self, *arguments: Any, **options: Any) -> Tensor:
        return self.run(checked_call(*arguments, **options))


def _hub_kernel(file: str) -> tuple[str, str] | None:
    """If `file` is part of a Hub kernel, its path gives the provider and build."""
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
    """Pair a provider with its build, or with `module` if hotshoe would not load that one."""
    with contextlib.suppress(HotshoeError, KeyError):
        build = names.provider_named(provider).load().build
        # FlashAttention 3 can be installed twice, under two names.
        if provider != "fa3-standalone" or module.partition(".")[0] in build:
            return provider, build
    return provider, module


def already_counted() -> profiler.record_function:
    """Mark a span of the profile whose ops belong to a call that has its receipt."""
    return profiler.record_function(_ALREADY_COUNTED)


def in_module(module: str | None) -> profiler.record_function:
    """Mark a span of the profile whose ops come from `module`."""
    return profiler.record_function(_MODULE_PREFIX + (module or ""))


@contextlib.contextmanager
def profiling(add: Callable[[Receipt], None]) -> Iterator[None]:
    """When the block ends, `add` receipts for the attention ops that this thread ran in it."""
    if _torch.profiler_enabled():
        raise InputError("watching kernels needs torch's profiler, which is already running")
    profile = profiler.profile()
    try:
        with contextlib.ExitStack() as running:
            with _quiet_kineto():
                running.enter_context(profile)
            yield
    finally:
        if profile.kineto_results is not None:
            # Building torch's table from these raw events would take longer than the run.
            calls = Counter(_op_calls(_spans(profile.kineto_results.events())))
            kernels = {op: _kernel_of_op(op) for op in {op for op, _ in calls}}
            for (op, module), count in calls.items():
                add(without_geometry(*kernels[op], count, module))


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """The profiler's library logs every start and stop, unless told otherwise at first use."""
    is_ours = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_LOG_LEVEL]


class _Span(NamedTuple):
    start: int
    end: int
    name: str


def _spans(events: Any) -> list[_Span]:
    """Return the relevant spans, each before the ones inside it."""
    is_relevant: dict[str, bool] = {_SDPA_OP: True}
    spans = []
    for event in events:
        name = event.name()
        if name not in is_relevant:
            is_relevant[name] = name.startswith(_MODULE_PREFIX) or any(
                pattern.fullmatch(name) for pattern in (_IGNORED, _KERNEL_OP)
            )
        if is_relevant[name]:
            spans.append(_Span(event.start_ns(), event.end_ns(), name))
    return sorted(spans, key=lambda span: (span.start, -span.end))


def _op_calls(spans: list[_Span]) -> Iterator[tuple[str, str | None]]:
    """Yield the op and module of each attention call. Ops inside a call are part of it."""
    busy_until, place = 0, _Span(0, 0, _MODULE_PREFIX)
    for span, following in zip(spans, [*spans[1:], None], strict=False):
        if span.start < busy_until:
            continue
        if span.name.startswith(_MODULE_PREFIX):
            place = span
        elif span.name != _SDPA_OP or following is None or following.start >= span.end:
            busy_until = span.end  # SDPA itself counts only if no kernel shows inside it
            if not _IGNORED.fullmatch(span.name):
                module = place.name.removeprefix(_MODULE_PREFIX) if span.start < place.end else None
                yield span.name, module or None
