"""The child process of the live doctor. It answers each question on stdin with one line of JSON."""

import json
import os
import platform
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from hotshoe.conformance import first_use, trial
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import InputError, Reason, RefusalError, UnsupportedError
from hotshoe.core.host import Host, detect_host
from hotshoe.core.request import Request
from hotshoe.diagnosis.child import ANSWER
from hotshoe.diagnosis.report import Status, state_for
from hotshoe.hub.builds import dotted
from hotshoe.hub.target import detect_target
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.registry import PROVIDERS
from hotshoe.selection import choice, names


def best_device() -> str:
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def machine() -> dict[str, Any]:
    host, target = detect_host(best_device()), detect_target()
    backend = target.backend
    facts = {
        "torch": host.torch,
        **({backend.family: dotted(backend.version)} if backend.version else {"cuda": "none"}),
        "cxx11-abi": str(target.cxx11_abi).lower(),
        "device": host.device_type,
        "gpu": host.device_name,
        "capability": dotted(host.capability or ()),
        "arch": target.arch,
        "os": target.os,
        "glibc": platform.libc_ver()[1],
    }
    return {
        "facts": {name: value for name, value in facts.items() if value},
        "providers": [name for name, provider in PROVIDERS.items() if not provider.remote],
    }


def members(backend: str) -> dict[str, Any]:
    providers = names.candidates(backend, detect_host(best_device()))
    return {"members": [provider.name for provider in providers]}


def provider(name: str) -> dict[str, Any]:
    return asdict(_status(names.provider_named(name)))


def auto() -> dict[str, Any]:
    plain = Request(best_device(), "bfloat16", 4, 2, 64, 64, causal=True)
    kinds = {
        "bfloat16": plain,
        "bfloat16 with gradients": plain._replace(gradients=True),
        "float32": plain._replace(dtype="float32"),
    }
    return {kind: _automatic(request) for kind, request in kinds.items()}


def _automatic(request: Request) -> str | None:
    try:
        return choice.plan_for(names.AUTO, request, first_use.check)[0].provider
    except RefusalError:  # a wrong answer stops `auto`, and that provider's status says so
        return None


def _status(provider: Provider) -> Status:
    host = detect_host(best_device())
    try:
        kernel = provider.load()
    except RefusalError as error:
        reason, obstacles = error.reasons[0], provider.capabilities.unavailable_reasons(host)
        if obstacles and reason.code == "not-installed" and not provider.remote:
            reason = Reason(reason.code, reason.message, f"none here: {obstacles[0].message}")
        return Status.of(provider.name, state_for(reason), reason)
    if obstacles := kernel.capabilities.unavailable_reasons(host):
        return Status.of(provider.name, "wrong-device", obstacles[0])
    refusal = None
    for request in _requests(kernel.capabilities, host):
        reasons = tuple(
            kernel.capabilities.unsupported_reasons(request, detect_host(request.device))
        )
        if not reasons:
            try:
                _try(provider, kernel, request)
            except UnsupportedError as error:
                reasons = error.reasons
            except RefusalError as error:
                return Status.of(provider.name, state_for(error.reasons[0]), error.reasons[0])
            else:
                return Status(provider.name, "ready", kernel.build)
        refusal = reasons[0]
    assert refusal is not None
    return Status.of(provider.name, "wrong-device", refusal)


def _requests(capabilities: Capabilities, host: Host) -> Iterator[Request]:
    """From the most telling, grouped heads with a backward pass, to the plainest."""
    on_best = capabilities.devices is None or host.device_type in capabilities.devices
    device = best_device() if on_best else "cpu"
    for kv_heads, gradients in ((2, True), (2, False), (4, True), (4, False)):
        for dtype in capabilities.dtypes:
            yield Request(device, dtype, 4, kv_heads, 64, 64, gradients=gradients)


def _try(provider: Provider, kernel: Kernel, request: Request) -> None:
    if refusal := first_use.check(provider, kernel, request):
        raise refusal
    if provider.embedded:  # which the first-use check trusts
        for measure in trial.measures(kernel, request):
            if not measure.holds:
                reason = Reason("wrong-output", str(measure), "report this to hotshoe")
                raise RefusalError(f"{provider.name} computed a wrong answer", [reason])


def main() -> None:
    questions = os.fdopen(os.dup(0), encoding="utf-8")
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # providers print
    for line in questions:
        question, *arguments = json.loads(line)
        try:
            answer = _QUESTIONS[question](*arguments)
        except InputError as error:
            answer = {"usage": str(error)}
        print("\n" + ANSWER + json.dumps(answer), file=answers, flush=True)


_QUESTIONS: dict[str, Any] = {it.__name__: it for it in (machine, members, provider, auto)}
