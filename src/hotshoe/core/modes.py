"""Questions about the state that torch is in: transforms, tracing and global switches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_clear_interpreter_stack,
)
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@constant
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@constant
def demands_determinism() -> bool:
    """Whether `torch.use_deterministic_algorithms` is on, and not only to warn."""
    return torch._C._get_deterministic_algorithms() and not warns_of_nondeterminism()


def warns_of_nondeterminism() -> bool:
    return (
        torch._C._get_deterministic_algorithms()
        and torch._C._get_deterministic_algorithms_warn_only()
    )


@constant
def allows_cudnn() -> bool:
    """Whether stock SDPA may use cuDNN."""
    return torch._C._get_cudnn_sdp_enabled()


def requires_grad(tensor: Tensor | None) -> bool:
    """At any level. Under `vmap` a tensor says False, whatever the one that it wraps says."""
    if tensor is None or tensor.requires_grad:
        return tensor is not None
    if torch.compiler.is_dynamo_compiling() or not _functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return requires_grad(_functorch.get_unwrapped(tensor))


def varies(tensor: Tensor) -> bool:
    """Whether, at any level, it has a tangent or is mapped by `vmap`. A number would lose that."""
    if not is_transformed():
        return False
    if torch.compiler.is_dynamo_compiling():
        return True  # which cannot be seen here
    if _functorch.is_batchedtensor(tensor) or has_tangent(tensor):
        return True
    if not torch._C._are_functorch_transforms_active():
        return False
    innermost = retrieve_current_functorch_interpreter()
    if _functorch.maybe_get_level(tensor) == innermost.level():
        tensor = _functorch.get_unwrapped(tensor)
    with innermost.lower():
        return varies(tensor)


def listed(tensor: Tensor) -> list[int]:
    """`tolist`, which torch 2.9 lacks for a tensor that is wrapped for differentiation."""
    with temporarily_clear_interpreter_stack():
        while _functorch.is_gradtrackingtensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        return tensor.tolist()


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Autograd as a program has it at its start, even inside an op or inference mode."""
    views = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with views, torch.inference_mode(False), torch.enable_grad():
        yield


def has_tangent(tensor: object) -> bool:
    """Whether it carries a forward-mode tangent, at the level that is being differentiated."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return False
    return torch._unpack_dual(tensor, 0).tangent is not None  # torch has only this one level


def has_values(tensor: Tensor) -> bool:
    """False while torch.compile traces, and for fake and meta tensors."""
    plain = type(tensor) is Tensor and not tensor.is_meta
    return plain and not torch.compiler.is_dynamo_compiling()


def is_capturing(tensor: Tensor) -> bool:
    """Whether the work goes into a CUDA graph, whose replays no Python code sees."""
    return (
        tensor.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )
