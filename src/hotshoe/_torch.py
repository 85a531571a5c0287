"""Every private name of torch's that hotshoe uses. torch may rename any of them in any release.

`_torch.is_fake` looks its name up when it is first needed. If torch no longer has it, only the
feature that needs it fails, with an `UnavailableError`. A name that is only a shortcut has a
fallback, which sends the call down the slower and more general path.
"""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from hotshoe.core.errors import Reason, UnavailableError

_Function = TypeVar("_Function", bound=Callable[..., object])

EXPORT_LOADER = "torch._export.serde.serialize"  # imported just before a saved program is loaded
COMPILER_OUTPUT = "torch._dynamo.output_graph"
END_OF_RECOMPUTATION = "_StopRecomputationError"
UNFUSED_FLEX = ("torch._higher_order_ops.flex_attention", "math_attention")


class _Name(NamedTuple):
    path: str  # "module:attribute"
    needed_for: str = ""
    fallback: Any = None


def _always(answer: object) -> Callable[..., object]:
    return lambda *arguments: answer


def _public(path: str) -> Callable[..., object]:
    """A public function that does the same more slowly."""
    return lambda *arguments: pkgutil.resolve_name(path)(*arguments)


def _has_no_memory(tensor: Any) -> bool:
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


def _empty_on_cpu(shape: Any, strides: Any, dtype: Any) -> Any:
    return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device="cpu")


_OPS = "its ops, which gradients, torch.compile, torch.export and profiling use"
_TRANSFORMS = "torch.func and forward-mode derivatives"
_CHECKPOINTS = "hotshoe.use, which has to follow activation checkpointing"
_FIRST_USE = "the first-use check of a provider"
_ATTACH = "hotshoe.attach"
_WATCHING = "watching which kernels run"

_NAMES = {
    # Shortcuts.
    "any_autocast_enabled": _Name("torch._C:_is_any_autocast_enabled", fallback=_always(True)),
    "dispatch_mode_count": _Name("torch._C:_len_torch_dispatch_stack", fallback=_always(1)),
    "is_zero_tensor": _Name("torch:Tensor._is_zerotensor", fallback=_has_no_memory),
    "any_requires_grad": _Name("torch._C:_any_requires_grad", fallback=_always(True)),
    "has_amx": _Name("torch.cpu:_is_amx_tile_supported", fallback=_always(False)),
    "disable_dynamo": _Name("torch:_disable_dynamo", fallback=_public("torch:compiler.disable")),
    "cudnn_allowed": _Name(
        "torch._C:_get_cudnn_sdp_enabled", fallback=_public("torch.backends.cuda:cudnn_sdp_enabled")
    ),
    "deterministic_algorithms": _Name(
        "torch._C:_get_deterministic_algorithms",
        fallback=_public("torch:are_deterministic_algorithms_enabled"),
    ),
    "is_jit_tracing": _Name("torch._C:_is_tracing", fallback=_public("torch.jit:is_tracing")),
    "transforms_active": _Name("torch._C:_are_functorch_transforms_active", fallback=_always(True)),
    "cuda_stream": _Name(
        "torch._C:_cuda_getCurrentRawStream", fallback=_public("torch.cuda:current_stream")
    ),
    "empty_strided_cpu": _Name(
        "torch._C._dynamo.guards:_empty_strided_cpu", fallback=_empty_on_cpu
    ),
    # Autograd.
    "SingleLevelFunction": _Name("torch.autograd.function:_SingleLevelFunction", _OPS),
    "enable_single_level": _Name(
        "torch._functorch.utils:enable_single_level_autograd_function", _OPS
    ),
    "set_forward_grad_enabled": _Name("torch.autograd.forward_ad:_set_fwd_grad_enabled", _OPS),
    "below_autograd": _Name("torch._C:_AutoDispatchBelowAutograd", _OPS),
    "keys_after_autograd": _Name("torch._C:_after_autograd_keyset", _OPS),
    "exclude_dispatch_key": _Name(
        "torch._C:_SetExcludeDispatchKeyGuard", f"{_FIRST_USE}, and gradients"
    ),
    "DispatchKey": _Name("torch._C:DispatchKey", f"{_FIRST_USE}, and gradients"),
    "unpack_dual": _Name("torch:_unpack_dual", _OPS),
    "current_backward_pass": _Name("torch._C:_current_graph_task_id", _CHECKPOINTS),
    "current_node": _Name("torch._C:_current_autograd_node", _CHECKPOINTS),
    "next_node_number": _Name("torch.autograd:_get_sequence_nr", _CHECKPOINTS),
    # torch.func.
    "is_wrapped": _Name("torch._C._functorch:is_functorch_wrapped_tensor", _TRANSFORMS),
    "is_batched": _Name("torch._C._functorch:is_batchedtensor", _TRANSFORMS),
    "is_grad_tracking": _Name("torch._C._functorch:is_gradtrackingtensor", _TRANSFORMS),
    "unwrapped": _Name("torch._C._functorch:get_unwrapped", _TRANSFORMS),
    "level_of": _Name("torch._C._functorch:maybe_get_level", _TRANSFORMS),
    "innermost_transform": _Name(
        "torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter", _TRANSFORMS
    ),
    "without_transforms": _Name(
        "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack", _TRANSFORMS
    ),
    # torch.compile.
    "is_fake": _Name("torch._subclasses.fake_tensor:is_fake", "torch.compile"),
    "CompilerError": _Name("torch._dynamo.exc:ShortenTraceback", "naming a compiler's error"),
    "patch_dynamo_config": _Name("torch._dynamo:config.patch", "torch-flex"),
    "set_frame_strategy": _Name("torch._C._dynamo.eval_frame:set_code_exec_strategy", _ATTACH),
    "FrameStrategy": _Name("torch._C._dynamo.eval_frame:_FrameExecStrategy", _ATTACH),
    "SKIP_FRAME": _Name("torch._C._dynamo.eval_frame:_FrameAction.SKIP", _ATTACH),
    "KEEP_FRAME": _Name("torch._C._dynamo.eval_frame:_FrameAction.DEFAULT", _WATCHING),
    "call_backend": _Name(f"{COMPILER_OUTPUT}:OutputGraph.call_user_compiler", _WATCHING),
    "compiler_counters": _Name("torch._dynamo.utils:counters", _WATCHING),
    "traced_node": _Name("torch._dynamo.utils:get_current_node", _WATCHING),
    "tracer": _Name("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", _WATCHING),
    "traced_stack": _Name("torch._guards:TracingContext.extract_stack", _WATCHING),
    "compile_context": _Name("torch._guards:CompileContext.try_get", _WATCHING),
    "assert_async": _Name("torch:_assert_async", "checking values on an accelerator"),
    # Modes.
    "function_modes": _Name(
        "torch.overrides:_get_current_function_mode_stack", f"{_FIRST_USE}, SDPA and {_ATTACH}"
    ),
    "pop_function_mode": _Name("torch.overrides:_pop_mode_temporarily", _FIRST_USE),
    "without_function_modes": _Name("torch._C:DisableTorchFunction", "SDPA and hotshoe.attach"),
    "dispatch_modes": _Name(
        "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
        "calls under a dispatch mode",
    ),
    "without_dispatch_modes": _Name(
        "torch.utils._python_dispatch:_disable_current_modes",
        f"{_FIRST_USE}, and calls under a dispatch mode",
    ),
    "without_autocast": _Name("torch._C:_DisableAutocast", _FIRST_USE),
    "jit_trace": _Name("torch._C:_get_tracing_state", _FIRST_USE),
    "set_jit_trace": _Name("torch._C:_set_tracing_state", _FIRST_USE),
    "allows_saved_tensor_hooks": _Name(
        "torch._C._autograd:_saved_tensors_hooks_is_enabled", _FIRST_USE
    ),
    # torch's attention kernels.
    "sdpa": _Name("torch._C._nn:scaled_dot_product_attention", _ATTACH),
    "sdpa_choice": _Name("torch:_fused_sdp_choice", "torch-sdpa"),
    "math_attention": _Name("torch:ops.aten._scaled_dot_product_attention_math", "torch-sdpa"),
    "cpu_flash_attention": _Name(
        "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu", "torch-flash"
    ),
    "flash_attention": _Name("torch:ops.aten._flash_attention_forward", "torch-flash"),
    "flash_attention_backward": _Name("torch:ops.aten._flash_attention_backward", "torch-flash"),
    "cudnn_attention": _Name("torch:ops.aten._scaled_dot_product_cudnn_attention", "torch-cudnn"),
    "efficient_attention": _Name(
        "torch:ops.aten._scaled_dot_product_efficient_attention", "torch-efficient"
    ),
    "packed_efficient_attention": _Name(
        "torch:ops.aten._efficient_attention_forward", "torch-efficient"
    ),
    # The rest.
    "tree_map_only": _Name("torch.utils._pytree:tree_map_only", _ATTACH),
    "module_call": _Name("torch.nn:Module._wrapped_call_impl.__code__", _WATCHING),
    "has_op": _Name("torch._C:_dispatch_has_kernel", _WATCHING),
    "find_op": _Name("torch._C:_dispatch_find_schema_or_throw", _WATCHING),
    "keys_after": _Name("torch._C:_dispatch_keyset_full_after", _WATCHING),
    "destroy_library": _Name("torch.library:Library._destroy", _WATCHING),
    "OpNamespace": _Name("torch._ops:_OpNamespace", _WATCHING),
    "custom_device_name": _Name("torch._C:_get_privateuse1_backend_name", "Hub kernels"),
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path, needed_for, fallback = _NAMES[name]
    try:
        globals()[name] = pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        if fallback is None:
            raise _missing(path.replace(":", "."), needed_for) from error
        globals()[name] = fallback
    return globals()[name]


def _missing(name: str, needed_for: str) -> UnavailableError:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    reason = Reason(
        "torch-interface-changed",
        f"torch {version} has no {name}, which hotshoe needs for {needed_for}",
        "upgrade hotshoe, or go back to the torch release that you had before",
    )
    return UnavailableError("this torch has dropped a private name that hotshoe uses", [reason])


def _attribute(owner: object, name: str, needed_for: str) -> Any:
    if not hasattr(owner, name):
        raise _missing(f"{type(owner).__name__}.{name}", needed_for)
    return getattr(owner, name)


def node_number(node: object) -> int:
    """Autograd numbers each thread's nodes in the order in which they are made."""
    return int(_attribute(node, "_sequence_nr", _CHECKPOINTS)())


def schema_of(op: object) -> str:
    return str(_attribute(getattr(op, "default", op), "_schema", "a block table on torch-flash"))


def children(module: object) -> dict[str, Any]:
    """An `nn.Module`'s own table of its children, with repeated and empty entries."""
    found: dict[str, Any] = _attribute(module, "_modules", _ATTACH)
    return found


def forward_pre_hooks(module: object) -> dict[int, Any]:
    hooks: dict[int, Any] = _attribute(module, "_forward_pre_hooks", _ATTACH)
    return hooks


def is_compiled_wrapper(module: object) -> bool:
    """Whether `torch.compile` made this module around another."""
    return "_orig_mod" in children(module)


def without_compiled_wrapper(module: Any) -> Any:
    return children(module)["_orig_mod"] if is_compiled_wrapper(module) else module


def without_compiled_parts(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def name_of_op(op: object) -> str | None:
    """The qualified name of a `torch.library.custom_op`, or None for anything else."""
    return op._qualname if type(op).__name__ == "CustomOpDef" else None  # type: ignore[attr-defined]


def has_compiled() -> bool:
    if COMPILER_OUTPUT not in sys.modules:
        return False
    return bool(sys.modules[__name__].compiler_counters.get("stats", {}).get("unique_graphs"))


def skip_frame(function: Any, and_callees: bool = False) -> None:
    """Where a graph breaks, torch.compile runs the function as it is. It can still inline it."""
    names = sys.modules[__name__]
    callees = names.SKIP_FRAME if and_callees else names.KEEP_FRAME
    names.set_frame_strategy(function.__code__, names.FrameStrategy(names.SKIP_FRAME, callees))


def function_of_op(op: Any) -> Any:
    """The Python function behind a `torch.library.custom_op`. Any other function is its own."""
    return getattr(op, "_init_fn", op)


def forward_ad_active() -> bool:
    return getattr(sys.modules["torch.autograd.forward_ad"], "_current_level", 0) >= 0


def is_profiling() -> bool:
    """Whether torch's profiler is running in any thread."""
    return getattr(sys.modules["torch.autograd.profiler"], "_is_profiler_enabled", True)


def without_dynamo(function: _Function) -> _Function:
    """The function, which `torch.compile` then runs as it is."""
    disabled: _Function = sys.modules[__name__].disable_dynamo(function)
    return disabled


def constant(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which takes seconds to import torch's compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def base_of(tensor: Any) -> Any:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def edits_of(tensor: Any) -> int:
    """How often the tensor has been changed in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def mark_static(tensor: Any) -> None:
    """`torch._dynamo.mark_static`, which does nothing while another function is being compiled."""
    tensor._dynamo_static_indices, tensor._has_dynamo_dim_marking = set(range(tensor.ndim)), True


def keep_in_graph(op: Any) -> None:
    """Stop compilers from removing an op that returns nothing. Under `vmap` it runs once."""
    import torch

    op.register_fake(lambda *arguments: None)
    op.register_vmap(lambda info, dims, *arguments: (op(*arguments), None))
    if hasattr(op, "register_effect"):
        op.register_effect(torch.library.EffectType.ORDERED)
    else:  # torch 2.9
        from torch._higher_order_ops import effects

        effects._register_effectful_op(op._opoverload, effects._EffectType.ORDERED)
    # Inductor in torch 2.9 takes the end of a chain of effects for dead code, and drops the chain.
    if hasattr(torch.ops.prims, "_sink_tokens"):
        torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)
