"""The diffusers integration. Importing it registers `set_attention_backend("hotshoe")`."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hotshoe import _torch
from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import InputError
from hotshoe.core.validation import checked_flag
from hotshoe.distributed.attend import attend
from hotshoe.distributed.sharded_call import ShardedCall
from hotshoe.integrations import drift, model_masks, survey
from hotshoe.integrations.patches import (
    Hold,
    Undo,
    add_member,
    changed_interface,
    private_interface,
)
from hotshoe.integrations.refusals import refusal
from hotshoe.integrations.sdpa import run_top_left, split_mask
from hotshoe.integrations.sites import SITE, UNATTACHED, Changes, Site, refuse_skipped_scores
from hotshoe.integrations.survey import DISPATCH
from hotshoe.selection import dispatch

with private_interface("diffusers"):
    from diffusers.models import attention_dispatch

__all__: list[str] = []

_NAME = "hotshoe"
_DISPATCHER_PARAMETERS = (
    "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa",
    "attention_kwargs", "backend", "parallel_config",
)  # fmt: skip
_PROCESSOR = "_hotshoe_processor"  # the class and the backend of the processor that was attached
_NO_PARALLELISM = "run without context parallelism, or attach with skip=[...] for these modules"


def _attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: object = None,
) -> Any:
    """Run attention on (B, L, H, D) tensors, with SDPA's meaning.

    diffusers silently drops any argument that this signature does not name.
    """
    site.note_call()
    refuse_skipped_scores()
    if _splits_tokens(_parallel_config):
        options = (attn_mask, dropout_p, is_causal, scale, return_lse)
        return _across_ranks(site, _parallel_config, query, key, value, *options)
    batch, keys = key.shape[:2]
    if attn_mask is not None and attn_mask.shape == (batch, keys):  # as the native backend reads it
        attn_mask = attn_mask[:, None, None]
    key_mask, mask = split_mask(attn_mask, batch, keys)
    is_causal = checked_flag("is_causal", is_causal)
    given: dict[str, Any] = dict(
        key_mask=key_mask, mask=mask, softmax_scale=scale, dropout_p=dropout_p
    )
    if mask is None and not (is_causal or return_lse):
        return site.attend(query, key, value, **given)
    call = checked_call(query, key, value, **given)
    if not return_lse:
        return run_top_left(site, call) if is_causal else model_masks.run(site, call)
    if is_causal and query.shape[1] != keys:
        raise InputError("return_lse with is_causal needs as many queries as keys")
    call = call._replace(causal=is_causal, return_lse=True)
    out, lse = dispatch.run(call, site.backend, site.path)
    assert lse is not None
    return out, lse.transpose(1, 2)  # diffusers' backends return (B, L, H)


def _splits_tokens(parallel_config: Any) -> bool:
    """Under tensor parallelism alone, each rank has every token of its own heads."""
    with private_interface("diffusers"):
        return parallel_config is not None and parallel_config.context_parallel_config is not None


def _across_ranks(
    site: Site,
    parallel_config: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    return_lse: bool,
) -> Any:
    """Serve context parallelism. Return `out` or `(out, lse)` for this rank's queries.

    diffusers' own ring is not used, because it applies a rank's mask to every other rank's keys.
    """

    def check() -> ShardedCall:
        if checked_flag("is_causal", is_causal):
            problem = "the call is causal, and diffusers does not say where a rank's tokens lie"
            raise refusal("unsupported-context-parallel", problem, _NO_PARALLELISM)
        call = checked_call(
            q, k, v, softmax_scale=scale, return_lse=return_lse, dropout_p=dropout_p
        )
        return ShardedCall(call if attn_mask is None else _with_local_mask(call, attn_mask))

    with private_interface("diffusers"):
        mesh = parallel_config.context_parallel_config._mesh
    if mesh is None:
        problem = "the model's context-parallel config has no device mesh yet"
        raise refusal(
            "unsupported-context-parallel", problem, "call model.enable_parallelism(config=...)"
        )
    result = attend(check, mesh, site.backend, as_ring=True, module=site.path)
    return (result[0], result[1].mT) if return_lse else result


def _with_local_mask(call: Call, attn_mask: Tensor) -> Call:
    """Add a mask to the call. It travels with the keys, so it may depend on the keys alone."""
    (batch, keys), heads = call.k.shape[:2], call.q.shape[2]
    if attn_mask.shape == (batch, keys):
        attn_mask = attn_mask[:, None, None]
    rows, columns = (1, 1, *attn_mask.shape)[-2:]
    key_mask, mask = split_mask(attn_mask, batch, keys)
    if key_mask is None and (rows != 1 or columns != keys or attn_mask.requires_grad):
        problem = (
            f"across ranks a mask must be a constant of shape (..., 1, {keys}), over this rank's "
            f"own keys, but its shape is {tuple(attn_mask.shape)}"
        )
        raise refusal("unsupported-context-parallel", problem, _NO_PARALLELISM)
    checked = checked_call(call.q, call.k, call.v, key_mask=key_mask, mask=mask)
    mask = None if checked.mask is None else checked.mask.expand(batch, heads, 1, keys)
    return call._replace(key_mask=checked.key_mask, mask=mask)


class _AttachedBackend:
    """An attached processor's `_attention_backend`. It equals "hotshoe", and carries the site.

    The dispatcher tells a backend nothing about its caller. So in the files that define attached
    processors, the dispatcher's name is bound to `_dispatch`, which passes on all other calls.
    """

    value = _NAME

    def __init__(self, site: Site, files: list[str]) -> None:
        self.site = site
        self.files = files
        self.hold = Hold(*((_replace_dispatcher, file) for file in files))

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _AttachedBackend, (self.site, self.files)

    def __eq__(self, other: object) -> bool:
        return other == _NAME

    def __hash__(self) -> int:
        return hash(_NAME)

    def __repr__(self) -> str:
        return f"<hotshoe on {self.site.backend}>"


def _replace_dispatcher(file: str) -> Undo:
    """Bind the dispatcher's name to `_dispatch` in one Python module. This is a `Patch`."""
    names = vars(sys.modules[file])

    def restore() -> None:
        if names.get(DISPATCH) is _dispatch:
            names[DISPATCH] = _stock_dispatch

    if names.get(DISPATCH) is _stock_dispatch:
        names[DISPATCH] = _dispatch
    elif names.get(DISPATCH, _dispatch) is not _dispatch:
        raise changed_interface("diffusers", f"{file} has replaced {DISPATCH}")
    return restore


def _dispatch(*args: Any, backend: Any = None, **kwargs: Any) -> Any:
    if isinstance(backend, _AttachedBackend):
        return _dispatch_attached(backend.site, *args, **kwargs)
    return _stock_dispatch(*args, backend=backend, **kwargs)


def _dispatch_attached(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: dict[str, Any] | None = None,
    *,
    parallel_config: object = None,
) -> Any:
    extras = dict(attention_kwargs or {})
    return_lse = extras.pop("return_lse", False)
    site.refuse_unknown(extras)
    options = (dropout_p, is_causal, scale, enable_gqa, return_lse, parallel_config)
    return _attention(site, query, key, value, attn_mask, *options)


def connect(module: nn.Module, site: Site | None, changes: Changes) -> None:
    """Point a module's processor at `site`, and notice if the processor is replaced later.

    With no site, the processor is pointed at torch's SDPA, where a function mode takes the call.
    """
    _check_interface()
    processor = module.processor
    if hasattr(processor, "_attention_backend"):
        # `set_attention_backend` is not used: before 0.43 it switches every model in the process.
        files = [b.__module__ for b in type(processor).__mro__ if b.__module__ in sys.modules]
        backend: Any = attention_dispatch.AttentionBackendName.NATIVE
        if site is not None:
            backend = _AttachedBackend(site, list(dict.fromkeys(files)))
            changes.on_undo(backend.hold.release)
        processor = changes.private_copy(processor, _attention_backend=backend).copy
        holder: Any = _torch.children(module) if isinstance(processor, nn.Module) else vars(module)
        changes.put(holder, "processor", processor)
    if site is not None:
        changes.put(vars(module), SITE, site)
    drift.watch_attention(module, _check_processor, changes)
    changes.put(vars(module), _PROCESSOR, (type(processor), _backend_of(processor)))


def _backend_of(processor: object) -> object:
    return getattr(processor, "_attention_backend", None)


def _check_processor(module: Any, args: object) -> None:
    kind, backend = getattr(module, _PROCESSOR)
    if type(module.processor) is kind and _backend_of(module.processor) is backend:
        return
    if not (getattr(module, SITE).takes_sdpa and _calls_only_sdpa(type(module.processor))):
        name = type(module).__name__
        drift.refuse_change(f"the processor or the attention backend of {name} was changed")


@_torch.constant
def _calls_only_sdpa(processor: type) -> bool:
    """The function mode serves such a processor, as PAG pipelines set for the length of a call."""
    names = survey.names_in_class(processor)
    has_another_way = DISPATCH in names or names & survey.SOFTMAX or survey.other_kernels(names)
    return bool(names & survey.SDPA) and not has_another_way


def _check_interface() -> None:
    with private_interface("diffusers"):
        taken = tuple(inspect.signature(attention_dispatch.dispatch_attention_fn).parameters)
    if taken != _DISPATCHER_PARAMETERS:
        raise changed_interface("diffusers", f"{DISPATCH} now takes {', '.join(taken)}")


_check_interface()
with private_interface("diffusers"):
    _stock_dispatch = attention_dispatch.dispatch_attention_fn
    _member = add_member(attention_dispatch.AttentionBackendName, "HOTSHOE", _NAME)
    attention_dispatch._AttentionBackendRegistry.register(_member, supports_context_parallel=True)(
        functools.partial(_attention, UNATTACHED)
    )
