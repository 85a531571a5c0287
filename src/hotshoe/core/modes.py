"""Questions about the state that torch is in: transforms, tracing, autocast and global switches."""

import contextlib
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from hotshoe import _torch


@_torch.constant
def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return _torch.transforms_active() or _torch.forward_ad_active()


@_torch.constant
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@_torch.constant
def demands_determinism() -> bool:
    """Whether `torch.use_deterministic_algorithms` is on, and not only to warn."""
    return _torch.deterministic_algorithms() and not warns_of_nondeterminism()


def warns_of_nondeterminism() -> bool:
    return (
        _torch.deterministic_algorithms() and torch.is_deterministic_algorithms_warn_only_enabled()
    )


@_torch.constant
def allows_cudnn() -> bool:
    """Whether stock SDPA may use cuDNN."""
    return bool(_torch.cudnn_allowed())


def may_autocast(tensor: Tensor) -> bool:
    """False if autocast is certainly off. torch's own quick test overlooks Apple's GPUs."""
    return bool(_torch.any_autocast_enabled() or tensor.is_mps)


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to SDPA."""
    if not may_autocast(tensor) or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Switch autocast off around a kernel, whose inputs have been cast already."""
    if may_autocast(tensor) and not tensor.is_meta:
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def requires_grad(tensor: Tensor | None) -> bool:
    """Like `tensor.requires_grad`, which `vmap` hides, but at every level of `torch.func`."""
    if tensor is None or tensor.requires_grad:
        return tensor is not None
    if torch.compiler.is_dynamo_compiling() or not is_transformed():
        return False
    return bool(_torch.is_wrapped(tensor)) and requires_grad(_torch.unwrapped(tensor))


def varies(tensor: Tensor) -> bool:
    """Whether the tensor has a tangent or is mapped by `vmap`, which `float()` would lose."""
    if not is_transformed():
        return False
    if torch.compiler.is_dynamo_compiling():
        return True  # the levels cannot be seen while tracing
    if _torch.is_batched(tensor) or has_tangent(tensor):
        return True
    if not _torch.transforms_active():
        return False
    innermost = _torch.innermost_transform()
    if _torch.level_of(tensor) == innermost.level():
        tensor = _torch.unwrapped(tensor)
    with innermost.lower():
        return varies(tensor)


def listed(tensor: Tensor) -> list[int]:
    """`tolist`, which torch 2.9 lacks for a tensor that is wrapped for differentiation."""
    if not is_transformed():
        return tensor.tolist()
    with _torch.without_transforms():
        while _torch.is_grad_tracking(tensor):
            tensor = _torch.unwrapped(tensor)
        return tensor.tolist()


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Switch autograd fully on, even inside an op or inference mode."""
    views = _torch.exclude_dispatch_key(_torch.DispatchKey.ADInplaceOrView, False)
    with views, torch.inference_mode(False), torch.enable_grad():
        yield


def has_tangent(tensor: object) -> bool:
    """Whether the tensor carries a forward-mode tangent at the level being differentiated."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return False
    if not torch.compiler.is_dynamo_compiling() and is_transformed() and _torch.is_batched(tensor):
        return has_tangent(_torch.unwrapped(tensor))
    return _torch.unpack_dual(tensor, 0).tangent is not None  # torch has only this one level


def has_values(tensor: Tensor) -> bool:
    """Whether the values can be read: not while torch.compile traces, nor if fake or meta."""
    plain = type(tensor) is Tensor and not tensor.is_meta
    return plain and not torch.compiler.is_dynamo_compiling()


def is_capturing(tensor: Tensor) -> bool:
    """Whether the work goes into a CUDA graph, whose replays no Python code sees."""
    return (
        tensor.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether a check of its values can run now. Otherwise it takes an op, which runs later."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return type(tensor) is Tensor and not (is_traced or is_transformed() or tensor.is_meta)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Start the device's generator from `seed`, if there is one. Afterwards it is as it was."""
    is_cpu = device.type == "cpu"
    module, where = (torch, ()) if is_cpu else (torch.get_device_module(device), (device,))
    before = module.get_rng_state(*where)
    if seed is not None:
        module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), *where)
    try:
        yield
    finally:
        module.set_rng_state(before, *where)


def can_read(tensor: Tensor) -> bool:
    """Whether Python may read the values, and branch on them for this call alone."""
    is_replayed = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing(tensor)
    return has_values(tensor) and not (is_replayed or is_transformed() or _is_traced_by_a_mode())


def _is_traced_by_a_mode() -> bool:
    """As under `make_fx`, whose tensors are real."""
    modes = _torch.dispatch_modes() if _torch.dispatch_mode_count() else ()
    return any(mode.is_infra_mode() for mode in modes)


def stream_of(tensor: Tensor) -> Hashable:
    """The stream that work on this tensor goes to, or None while a graph is being captured.

    A tensor that hotshoe keeps for later calls is used only on the stream that made it. One that
    is made during a capture has no values until the graph is replayed, so it is never kept.
    """
    if tensor.is_cuda:
        return None if is_capturing(tensor) else _torch.cuda_stream(tensor.get_device())
    module = None if tensor.is_cpu else getattr(torch, tensor.device.type, None)
    if module is None or not hasattr(module, "current_stream"):
        return 0
    is_captured = getattr(module, "is_current_stream_capturing", bool)()
    return None if is_captured else module.current_stream(tensor.device)


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Make tensors for later calls. A mode could make them fake, or count on their ops again."""
    is_needed = _torch.dispatch_mode_count()
    return _torch.without_dispatch_modes() if is_needed else contextlib.nullcontext()
