"""Puts the observer into this process, into what is imported now and later, and takes it out."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

from hotshoe import _torch
from hotshoe.core.imports import AfterImport
from hotshoe.observe import places, recording
from hotshoe.observe.kernels import MATH, SDPA
from hotshoe.observe.receipts import DISPATCHER
from hotshoe.observe.stock import calls, compiled, eager, functions, ops, packages, slow_paths
from hotshoe.observe.stock.calls import Kernel

_MATH_OP = "aten::_scaled_dot_product_attention_math"
_FLASH_PACKAGES = ("flash_attn", "flash_attn_interface", "flash_attn_3", "fa3_fwd_interface")
_FAST_KERNEL = re.compile(r"(?!_native).*(flash|sage|xformers|aiter)", re.IGNORECASE)

_named: set[str] = set()  # the modules that a watch expects as `import:` providers
_examined: dict[str, int] = {}  # the id of each module that has been looked at


def install(named: Iterable[str]) -> None:
    """Calling it again looks at the modules that have come in since, by whatever way."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _named.update(named)
    if "torch" in sys.modules and hasattr(sys.modules["torch"], "compile"):
        with recording.faults_noted():
            _watch_torch()
            if _torch.has_compiled():
                recording.remark(
                    "unseen",
                    "flex, SDPA's math and eager attention in code that was compiled before",
                )
        _examine_new_modules()


def uninstall() -> None:
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    for undo in (functions.undo, ops.undo, calls.forget, places.forget, packages.forget):
        undo()
    _named.clear()
    _examined.clear()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Let torch's kernels run as if there were no watch, so that its cost can be timed in turns."""
    ops.undo()
    try:
        yield
    finally:
        _watch_torchs_ops()


def _is_wanted(name: str) -> bool:
    is_named = any(f"{name}.".startswith(f"{it}.") for it in _named)
    return name in ("torch", "kernels") or name in _HOOKS or is_named or packages.is_known(name)


def _after_import(name: str, error: Exception | None) -> None:
    if not recording.watchers:
        return
    with recording.faults_noted():
        if error is not None:
            is_flash = name in (*_FLASH_PACKAGES, "flash_attn.cute", "sageattention")
            if is_flash and not places.is_for_hotshoe():
                recording.remark("asked", str(packages.provider_of(name)), _error_text(error))
        elif name == "torch":
            install(())
        elif "torch" in _examined:
            _examine(name)
            if "." not in name:  # its submodules are complete, whatever their names
                _examine_new_modules()


_FINDER = AfterImport(_is_wanted, _after_import)


def _examine_new_modules() -> None:
    for name, module in list(sys.modules.items()):
        if _examined.get(name) != id(module):
            _examine(name)


def _examine(name: str) -> None:
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return
    namespace = object.__getattribute__(module, "__dict__")  # or a lazy module would load itself
    if not getattr(namespace.get("__spec__"), "_initializing", False):
        _examined[name] = id(module)
    try:
        if name in _HOOKS:
            _HOOKS[name](namespace)
        elif name.partition(".")[0] == "kernels":
            _watch_hub_client(namespace)
        packages.examine(module, namespace, _named)  # type: ignore[arg-type]
    except Exception as fault:
        recording.note_fault(fault)


def _watch_torch() -> None:
    calls.hide_from_dynamo()
    _examined["torch"] = id(sys.modules["torch"])
    _watch_torchs_ops()
    recording.remark("python", sys.prefix)
    for name in _FLASH_PACKAGES:
        for provider in _installed_as(name):
            recording.remark("installed", provider)


def _watch_torchs_ops() -> None:
    version = f"torch {sys.modules['torch'].__version__}"

    def behind_sdpa(provider: str, kernel: str, **more: Any) -> Kernel:
        return Kernel(provider, f"{version}, {kernel}", is_innermost=False, **more)

    sdpa: dict[str, Any] = dict(heads_first=True, top_left=True)
    flash, cudnn = ("torch-flash", "flash"), ("torch-cudnn", "cuDNN")
    efficient = ("torch-efficient", "memory-efficient")
    for op, kernel in {
        "_scaled_dot_product_flash_attention_for_cpu": behind_sdpa(*flash, **sdpa),
        "_scaled_dot_product_flash_attention": behind_sdpa(*flash, heads_first=True),
        "_scaled_dot_product_flash_attention.quantized": behind_sdpa(*flash, heads_first=True),
        "_scaled_dot_product_cudnn_attention": behind_sdpa(*cudnn, **sdpa),
        "_scaled_dot_product_efficient_attention": behind_sdpa(
            *efficient, **sdpa, explain=slow_paths.why_not_flash
        ),
        "_scaled_dot_product_attention_math_for_mps": behind_sdpa(SDPA, "its mps kernel", **sdpa),
        "_scaled_dot_product_fused_attention_overrideable": behind_sdpa(
            SDPA, "overrideable", **sdpa
        ),
        # The layer below those, at which `varlen_attn` and nested tensors enter.
        "_flash_attention_forward": behind_sdpa(*flash),
        "_flash_attention_forward.quantized": behind_sdpa(*flash),
        "_flash_attention_forward_no_dropout_inplace": behind_sdpa(*flash, can_translate=False),
        "_cudnn_attention_forward": behind_sdpa(*cudnn, can_translate=False),
        "_efficient_attention_forward": behind_sdpa(*efficient),
        "_native_multi_head_attention": behind_sdpa(
            MATH, "native_multi_head", can_translate=False, explain=lambda _: slow_paths.FAST_PATH
        ),
    }.items():
        ops.watch(f"aten::{op}", kernel)
    math = Kernel(MATH, compiled.math_build(), **sdpa, explain=slow_paths.why_not_flash)
    signature = ops.signature_of(_MATH_OP)

    def around_math(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with recording.faults_noted():
            if _torch.compile_context() is not None:
                compiled.note_traced_math(signature.bound(args, kwargs))
        return calls.observed(math, signature, DISPATCHER, run, args, kwargs)

    ops.intercept_composite(_MATH_OP, around_math)
    ops.intercept(eager.OP, eager.around_softmax)


def _installed_as(name: str) -> Iterable[str]:
    """flash-attn-4 lives in flash_attn/cute, and by itself makes `flash_attn` a bare folder."""
    spec = PathFinder.find_spec(name)
    if spec is None or "stand-in" in (spec.origin or ""):
        return ()
    if name == "flash_attn" and spec.origin is None:
        return ("fa4-standalone",)
    return (str(packages.provider_of(name)),)


def _watch_flex(namespace: dict[str, Any]) -> None:
    kernel = Kernel("torch-flex", compiled.flex_build(), heads_first=True, can_translate=False)
    kernel.explain = lambda given: slow_paths.UNCOMPILED_FLEX
    functions.watch(namespace[_torch.UNFUSED_FLEX[1]], kernel, has_ops=True)


def _watch_compiler(namespace: dict[str, Any]) -> None:
    functions.intercept(_torch.call_backend, compiled.around_backend)


def _watch_hub_client(namespace: dict[str, Any]) -> None:
    """The client loads a kernel by its path, so no finder hears of it."""

    def around_load(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module = run(*args, **kwargs)
        _examine_new_modules()
        return module

    for name, around in (("_import_from_path", around_load), ("get_kernel", _asking(0, True))):
        function = namespace.get(name)
        if isinstance(function, FunctionType):
            functions.intercept(function, around)


def _watch_transformers(namespace: dict[str, Any]) -> None:
    model = namespace.get("PreTrainedModel")
    if function := getattr(model, "_check_and_adjust_attn_implementation", None):
        functions.intercept(function, _asking(1))


def _watch_diffusers(namespace: dict[str, Any]) -> None:
    if function := namespace.get("_check_attention_backend_requirements"):
        functions.intercept(function, _asking(0))


def _asking(position: int, is_repository: bool = False) -> ops.Around:
    """For a function whose argument at `position` names the kernel that the program wants."""

    def around(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        failure = ""
        try:
            return run(*args, **kwargs)
        except Exception as error:
            failure = _error_text(error)
            raise
        finally:
            with recording.faults_noted():
                name = str(getattr(args[position], "value", args[position]))
                is_attention = not is_repository or packages.IS_ATTENTION.search(name)
                if is_attention and _FAST_KERNEL.match(name) and not places.is_for_hotshoe():
                    recording.remark("asked", re.sub(r".*\||[@:].*", "", name), failure)

    return around


def _error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


_HOOKS: dict[str, Callable[[dict[str, Any]], None]] = {
    _torch.UNFUSED_FLEX[0]: _watch_flex,
    _torch.COMPILER_OUTPUT: _watch_compiler,
    "transformers.modeling_utils": _watch_transformers,
    "diffusers.models.attention_dispatch": _watch_diffusers,
}
