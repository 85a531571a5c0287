"""A signature is not proof: a kernel that we did not write first computes a few small cases."""

import copy
import re
from dataclasses import replace

import torch

from hotshoe import _torch
from hotshoe.conformance import trial
from hotshoe.conformance.trial import Lengths, Measure
from hotshoe.core import stand_in
from hotshoe.core.capabilities import spelling
from hotshoe.core.causes import described, known_cause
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

# What is taken out of a failing request, in this order, to find the cause.
_REMOVABLE = (
    *("external_backward", "mask_gradients", "sink_gradients", "gradients"),
    *reversed(OPTIONS),
    "packed",
)

# Only torch's own GPU allocator has an exception for this. Drivers and libraries have words.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory", re.I)

_verdicts: dict[tuple[Kernel, Request, Lengths], RefusalError | None] = {}


def check(provider: Provider, kernel: Kernel, request: Request) -> RefusalError | None:
    """Raises `ConformanceError` for a wrong answer. Returns a refusal that the trial revealed."""
    if provider.embedded or request.device_type == "meta":
        return None
    for variant in trial.variants(kernel, request):
        key = kernel, *variant
        if key not in _verdicts or is_crash(_verdicts[key]):  # the cause may have passed
            _refuse_during_capture(provider, request)
            _verdicts[key] = _verdict(provider, *key)
        verdict = _verdicts[key]
        if isinstance(verdict, ConformanceError):
            raise copy.copy(verdict) from verdict.__cause__
        if verdict is not None:
            return verdict
    return None


def recall(provider: Provider, kernel: Kernel, request: Request) -> RefusalError | None:
    """What an earlier `check` found. Nothing runs."""
    verdicts = (_verdicts.get((kernel, *variant)) for variant in trial.variants(kernel, request))
    return next(filter(None, verdicts), None)


def is_crash(verdict: RefusalError | None) -> bool:
    """Whether the kernel raised an unknown error, and so gave no answer, right or wrong."""
    if not isinstance(verdict, ConformanceError):
        return False
    return verdict.__cause__ is not None and not isinstance(verdict.__cause__, ConformanceError)


def forget() -> None:
    _verdicts.clear()


def _refuse_during_capture(provider: Provider, request: Request) -> None:
    on_gpu = request.device_type == "cuda" and torch.cuda.is_initialized()
    if on_gpu and torch.cuda.is_current_stream_capturing():
        reason = Reason(
            "unsupported-unchecked-capture",
            "its first-use check cannot run while a CUDA graph is being captured",
            "warm up: make the same call once before the capture begins",
            provider.name,
        )
        raise UnsupportedError(f"this call has not been checked yet ({request})", [reason])


def _verdict(
    provider: Provider, kernel: Kernel, request: Request, lengths: Lengths
) -> RefusalError | None:
    failure = _failure(kernel, request, lengths)
    if failure is None:
        return None
    if isinstance(failure, (UnsupportedError, UnavailableError)):
        return failure
    verdict: RefusalError
    if isinstance(failure, Exception) and (obstacle := _obstacle_behind(failure)):
        verdict = UnavailableError(f"{provider.name} cannot run here", [obstacle])
    else:
        request, failure = _narrowed(kernel, request, lengths, failure)
        verdict = _blame(provider, kernel, request, lengths, failure)
    verdict.__cause__ = failure if isinstance(failure, Exception) else None
    return verdict


def _obstacle_behind(error: Exception) -> Reason | None:
    """Some providers import or compile their kernel at the first call."""
    if isinstance(error, ImportError) or known_cause(described(error)):
        return failure_reason(error)
    if isinstance(error, _torch.CompilerError):
        fix = "mend the compiler that the message names, or name another provider"
        return Reason("compile-failed", described(error), fix)
    return None


def _failure(kernel: Kernel, request: Request, lengths: Lengths) -> Exception | Measure | None:
    try:
        with stand_in.barred():
            measures = trial.measures(kernel, request, lengths)
            return next((it for it in measures if not it.holds), None)
    except Exception as error:
        is_typed = isinstance(error, (MemoryError, torch.OutOfMemoryError))
        if is_typed or _OUT_OF_MEMORY.search(str(error)):
            raise  # says nothing about the kernel, so it must not be remembered
        return error


def _narrowed(
    kernel: Kernel, request: Request, lengths: Lengths, failure: Exception | Measure
) -> tuple[Request, Exception | Measure]:
    """The request without every option that the failure does not need."""
    plain = dict(heads=request.kv_heads, value_dim=request.head_dim)
    for name in (*_REMOVABLE, *plain):
        simpler = (
            request._replace(**{name: plain[name]}) if name in plain else request.without(name)
        )
        again = None if simpler == request else _failure(kernel, simpler, lengths)
        if again is not None and _nature(again) == _nature(failure):
            request, failure = simpler, again
    return request, failure


def _nature(failure: Exception | Measure) -> tuple[type, bool]:
    return type(failure), trial.is_honest_refusal(failure)


def _blame(
    provider: Provider,
    kernel: Kernel,
    request: Request,
    lengths: Lengths,
    failure: Exception | Measure,
) -> RefusalError:
    culprits = {it: spelling(it, request) for it in sorted(request.features)}
    if request.softmax_scale is not None and "nonpositive_scale" not in request.features:
        culprits["softmax_scale"] = "softmax_scale"
    subject = " together with ".join(culprits.values()) or f"plain {request.dtype} attention"
    if lengths.has_views:  # the tiny cases passed, so this is part of the cause
        subject += f" on strided views with {max(lengths.keys)} keys"
    kind: type[RefusalError]
    if trial.is_honest_refusal(failure):
        kind, prefix, fix = UnsupportedError, "unsupported", ANOTHER_PROVIDER
    else:
        kind, prefix = ConformanceError, "wrong"
        fix = f"name another provider; `hotshoe verify --backend {provider.name}` shows what holds"
    if isinstance(failure, RefusalError) and failure.reasons:
        finding = failure.reasons[0].message
    elif isinstance(failure, Exception):
        finding = f"it raised {described(failure)}"
    else:
        finding = str(failure)
    reason = Reason("", f"in a trial of {subject}, {finding}", fix, provider.name)
    return kind(
        f"{provider.name} ({kernel.build}) failed its first-use check on {request.device}",
        [
            replace(reason, code=f"{prefix}-{name.replace('_', '-')}")
            for name in culprits or ["output" if prefix == "wrong" else "call"]
        ],
    )
