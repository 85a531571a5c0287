"""The first-use check: a kernel that we did not write computes small cases before a user's call.

A signature does not prove that an argument is honoured, so each kind of call is checked once.
"""

import contextlib
import contextvars
import copy
import threading
from collections.abc import Iterator

import torch

from hotshoe import _torch
from hotshoe.conformance.cases import TINY, Lengths, first_use_cases, fitted, sample_call
from hotshoe.conformance.comparison import Failure, Measure, classify, compare
from hotshoe.core import modes, padding, stand_in
from hotshoe.core.capabilities import spelling
from hotshoe.core.causes import error_line, known_cause
from hotshoe.core.errors import (
    ConformanceError,
    Reason,
    RefusalError,
    UnavailableError,
    UnsupportedError,
)
from hotshoe.core.options import ANOTHER_PROVIDER, OPTIONS
from hotshoe.core.request import Request
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.loading import failure_reason

# To find the cause of a failure, these fields are taken out of the request, in this order.
_REMOVABLE = (
    *("external_backward", "mask_gradients", "sink_gradients", "gradients"),
    *reversed(OPTIONS),
    "packed",
    "paged",
)


class _UnderWay(threading.local):
    kernel: Kernel | None = None


_under_way = _UnderWay()
_verdicts: dict[tuple[Kernel, Request, Lengths], RefusalError | None] = {}


def check(provider: Provider, kernel: Kernel, request: Request) -> RefusalError | None:
    """Raises `ConformanceError` for a wrong answer or a crash, and returns any other refusal."""
    # A kernel that takes an op, as under forward-mode differentiation, comes here from its check.
    if provider.embedded or request.device_type == "meta" or kernel is _under_way.kernel:
        return None
    for case in first_use_cases(kernel, request):
        key = kernel, *case
        if key not in _verdicts or is_crash(_verdicts[key]):  # a crash's cause may have passed
            _refuse_during_capture(provider, request)
            outer, _under_way.kernel = _under_way.kernel, kernel
            try:
                _verdicts[key] = _verdict(provider, *key)
            finally:
                _under_way.kernel = outer
        verdict = _verdicts[key]
        if isinstance(verdict, ConformanceError):
            raise copy.copy(verdict) from verdict.__cause__
        if verdict is not None:
            return verdict
    return None


def recall(provider: Provider, kernel: Kernel, request: Request) -> RefusalError | None:
    """Returns what an earlier `check` found, without running anything."""
    if provider.embedded:
        return None
    verdicts = (_verdicts.get((kernel, *case)) for case in first_use_cases(kernel, request))
    return next(filter(None, verdicts), None)


def is_crash(verdict: RefusalError | None) -> bool:
    """Whether the kernel raised an unknown error, and so gave no answer, right or wrong."""
    cause = verdict.__cause__ if isinstance(verdict, ConformanceError) else None
    return isinstance(cause, Exception) and classify(cause) != "wrong"


def forget() -> None:
    _verdicts.clear()


def measure(kernel: Kernel, request: Request, lengths: Lengths = TINY) -> list[Measure]:
    """Runs one case. The caller's state neither reaches the kernel nor is changed by it."""
    with _isolated(torch.device(request.device)):
        call, found = sample_call(request, fitted(kernel, request, lengths)), None
        if lengths.is_padded and call.key_mask is not None:
            found = padding.of_summary(padding.summary(call.key_mask).tolist(), call.k.shape[1])
        spans = None if found is None else found.spans
        return contextvars.Context().run(compare, kernel, request, call, spans)


def _refuse_during_capture(provider: Provider, request: Request) -> None:
    on_gpu = request.device_type == "cuda" and torch.cuda.is_initialized()
    if on_gpu and torch.cuda.is_current_stream_capturing():
        reason = Reason(
            "unsupported-unchecked-capture",
            "the provider's first-use check cannot run while a CUDA graph is being captured",
            "warm up: make the same call once before the capture begins",
            provider.name,
        )
        raise UnsupportedError(f"this call has not been checked yet ({request})", [reason])


def _verdict(
    provider: Provider, kernel: Kernel, request: Request, lengths: Lengths
) -> RefusalError | None:
    failure = _failure(kernel, request, lengths)
    if failure is None or isinstance(failure, (UnsupportedError, UnavailableError)):
        return failure
    verdict: RefusalError
    if isinstance(failure, Exception) and classify(failure) == "unavailable":
        verdict = UnavailableError(f"{provider.name} cannot run here", [_why_unavailable(failure)])
    else:
        request, failure = _minimised(kernel, request, lengths, failure)
        verdict = _error_for(provider, kernel, request, lengths, failure)
    verdict.__cause__ = failure if isinstance(failure, Exception) else None
    return verdict


def _why_unavailable(error: Exception) -> Reason:
    if isinstance(error, ImportError) or known_cause(error_line(error)):
        return failure_reason(error)
    fix = "mend the compiler that the message names, or name another provider"
    return Reason("compile-failed", error_line(error), fix)


def _failure(kernel: Kernel, request: Request, lengths: Lengths) -> Failure | None:
    try:
        with stand_in.forbidden():
            return next((it for it in measure(kernel, request, lengths) if not it.holds), None)
    except Exception as error:
        if classify(error) == "out-of-memory":
            raise  # this says nothing about the kernel, so it must not be remembered
        return error


def _minimised(
    kernel: Kernel, request: Request, lengths: Lengths, failure: Failure
) -> tuple[Request, Failure]:
    """Removes from the request every feature without which the kernel fails in the same way."""
    plain = dict(heads=request.kv_heads, value_dim=request.head_dim)
    for name in (*_REMOVABLE, *plain):
        simpler = (
            request._replace(**{name: plain[name]}) if name in plain else request.without(name)
        )
        again = None if simpler == request else _failure(kernel, simpler, lengths)
        if again is None or type(again) is not type(failure):
            continue
        if classify(again) == classify(failure):
            request, failure = simpler, again
    return request, failure


def _error_for(
    provider: Provider, kernel: Kernel, request: Request, lengths: Lengths, failure: Failure
) -> RefusalError:
    """Builds the error for a minimised request, with one reason for each feature that is left."""
    features = {it: spelling(it, request) for it in sorted(request.features)}
    if request.softmax_scale is not None and "nonpositive_scale" not in request.features:
        features["softmax_scale"] = "softmax_scale"
    subject = " together with ".join(features.values()) or f"plain {request.dtype} attention"
    if lengths.has_views:  # the tiny cases passed, so this is part of the cause
        subject += f" on strided views with {max(fitted(kernel, request, lengths).keys)} keys"
    kind: type[RefusalError]
    if classify(failure) == "refused":
        kind, fix = UnsupportedError, ANOTHER_PROVIDER
        codes = [f"unsupported-{name}" for name in features or ["call"]]
    else:
        kind, codes = ConformanceError, [f"wrong-{name}" for name in features or ["output"]]
        fix = f"name another provider; `hotshoe verify --backend {provider.name}` shows what holds"
    if isinstance(failure, RefusalError) and failure.reasons:
        finding = failure.reasons[0].message
    elif isinstance(failure, Exception):
        finding = f"the kernel raised {error_line(failure)}"
    else:
        finding = str(failure)
    message = f"in a check of {subject}, {finding}"
    return kind(
        f"{provider.name} ({kernel.build}) failed its first-use check on {request.device}",
        [Reason(code.replace("_", "-"), message, fix, provider.name) for code in codes],
    )


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Suspends the caller's modes, transforms and tracing, and restores its random state.

    A new thread would have none of these, but there a kernel that compiles would wait for the lock
    that the caller's torch.compile holds.
    """
    accelerators = [device] if hasattr(getattr(torch, device.type, None), "get_rng_state") else []
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        if _torch.transforms_active():
            enter(_torch.without_transforms())
        enter(_torch.without_dispatch_modes())
        # Disabling function modes altogether would break FlexAttention, which enters its own.
        for _ in _torch.function_modes():
            enter(_torch.pop_function_mode())
        enter(modes.with_autograd())
        enter(_torch.without_autocast())
        # Activation checkpointing counts the saved tensors, and does not repeat this check.
        if _torch.allows_saved_tensor_hooks():
            enter(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda it: it))
        # Inside an op, torch.jit.trace is paused already, and must not be touched.
        if (tracing := _torch.jit_trace()) is not None:
            stack.callback(_torch.set_jit_trace, tracing)
            _torch.set_jit_trace(None)
        device_type = device.type if accelerators else "cuda"
        enter(torch.random.fork_rng(accelerators, device_type=device_type))
        yield
