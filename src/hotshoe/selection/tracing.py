"""`dispatch.run` as torch.compile traces it.

The provider is chosen while tracing, from constants that the compiled code guards. Receipts and
refusals are ops with effects, so they happen each time the compiled code runs.
"""

import contextlib
import copy
import functools
import json
import sys
import uuid
from typing import Any

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import modes
from hotshoe.core.call import Call, Result
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import (
    HotshoeError,
    Reason,
    RefusalError,
    UnavailableError,
    UnsupportedError,
)
from hotshoe.core.request import GEOMETRY, Hints, Request
from hotshoe.observe import recording
from hotshoe.selection import in_models, scope
from hotshoe.selection.choice import choose
from hotshoe.selection.module_paths import ModulePath, text_of
from hotshoe.selection.names import Backend, provider_named, spelled

# A constant function can return only plain values, so it stores objects as attributes here.
_stored = sys.modules[__name__]

# Programs saved by release 0.1.0 keep a request as a list, in this order.
_UNNAMED_FIELDS = (
    *GEOMETRY, "packed", "causal", "softmax_scale", "window_size", "softcap", "sinks", "key_mask",
    "mask", "return_lse", "deterministic", "gradients", "sink_gradients", "mask_gradients",
    "external_backward",
)  # fmt: skip


def run(call: Call, backend: Backend | None, module: ModulePath | None) -> Result:
    backend = scope.guarded_backend if backend is None else spelled(backend)
    is_served, key = _choose(
        backend,
        scope.guarded_isa,
        module is not None,
        *call.hints(is_compiled=True),
        *call.request_fields(),
    )
    if not is_served:
        _refuse(call.q.detach(), key)
        return call.empty_out(), call.empty_lse()
    choice = getattr(_stored, key)
    out, lse = choice.forward(call)
    kind = _receipt_as_json(key, choice.kernel.build_for(call))
    # Whether a call is quantised is decided as it runs, so that its lengths need no guard.
    lengths = () if choice.kernel.capabilities.error is None else call.longest()
    _note(out.detach(), kind, None if module is None else module.encoded, *lengths)
    return out, lse


@_torch.constant
def _choose(backend: str, isa: str | None, is_in_a_model: bool, *fields: Any) -> tuple[bool, str]:
    """Whether the call is served, and the name under which its choice or its refusal is stored.

    `fields` are those of the hints, and then those of the request.
    """
    hints, request = fields[: len(Hints._fields)], fields[len(Hints._fields) :]
    try:
        choice = choose(backend, request, isa, hints)
    except HotshoeError as error:
        if modes.is_exporting():  # the program could never run
            raise
        key = f"_refusal_{uuid.uuid4().hex}"
        is_reworded = is_in_a_model and isinstance(error, RefusalError)
        setattr(_stored, key, in_models.reworded(error, None) if is_reworded else error)  # type: ignore[arg-type]
        return False, key
    key = f"_choice_{id(choice)}"
    setattr(_stored, key, choice)
    return True, key


@_torch.constant
def _receipt_as_json(key: str, build: str) -> str:
    """What the receipt needs, as the JSON that a saved program keeps."""
    choice = getattr(_stored, key)
    geometry = {name: getattr(choice.request, name) for name in GEOMETRY}
    request = geometry | choice.request.options
    return json.dumps({"provider": choice.provider, "build": build, "request": request})


@functools.lru_cache(maxsize=4096)
def _receipt_from_json(text: str, isa: str | None) -> tuple[str, str, Request]:
    """The provider, its build in this process, and the request. `isa` only keys the cache."""
    kind = json.loads(text)
    if isinstance(kind, list):
        request = dict(zip(_UNNAMED_FIELDS, kind[2:], strict=False))
        kind = {"provider": kind[0], "build": kind[1], "request": request}
    provider, build, request = kind["provider"], kind["build"], kind["request"]
    fields = {name: tuple(it) if isinstance(it, list) else it for name, it in request.items()}
    # A program of release 0.1.0 holds the provider's traced code, and runs without the provider.
    with contextlib.suppress(UnavailableError):
        build = provider_named(provider).load().build_now(build)
    return provider, build, Request(**fields)


@torch.library.custom_op("hotshoe::note", mutates_args=())
def _note(out: Tensor, kind: str, module: Tensor | None, queries: int = -1, keys: int = -1) -> None:
    """Leave the receipt. Only an approximate provider's call gives its longest sequence."""
    if recording.is_wanted():
        provider, build, request = _receipt_from_json(kind, forced_isa())
        request = request._replace(device=str(out.device))  # a saved program can be moved
        path = None if module is None else text_of(module)
        note, is_approximate = None, queries >= 0
        if is_approximate:
            note = provider_named(provider).load().why_exact(request, queries, keys)
            is_approximate = note is None
        fields = provider, build, request, path, modes.is_capturing(out), note, is_approximate
        recording.compiled_call(recording.kind_of_own(*fields))


@torch.library.custom_op("hotshoe::refuse", mutates_args=())
def _refuse(q: Tensor, ticket: str) -> None:
    """Raise when the compiled code runs. An error that is raised while tracing loses its type."""
    error = getattr(_stored, ticket, None)
    if error is None:
        message = "the program's attention call had been refused when it was exported"
        reason = Reason("unsupported-saved-refusal", message, "export it again to see why")
        raise UnsupportedError("this saved program cannot run", [reason])
    raise copy.copy(error) from error.__cause__


_torch.keep_in_graph(_note)
_torch.keep_in_graph(_refuse)
