"""The attention function that transformers calls, and the switch of a model over to it."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe import _torch
from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.options import NO_DROPOUT
from hotshoe.core.padding import UNUSABLE
from hotshoe.core.validation import shown
from hotshoe.integrations import drift, model_masks
from hotshoe.integrations.patches import Hold, Undo, changed_interface, private_interface, wrap
from hotshoe.integrations.refusals import refusal, refuse
from hotshoe.integrations.sdpa import run_top_left, split_mask
from hotshoe.integrations.sites import SITE, UNATTACHED, Changes, PrivateCopy, Site
from hotshoe.selection import dispatch

with private_interface("transformers"):
    from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel, masking_utils
    from transformers.utils.output_capturing import _active_collector

    from hotshoe.integrations import transformers_batching as batching
    from hotshoe.integrations import transformers_documents as documents
    from hotshoe.integrations import transformers_inputs as inputs
    from hotshoe.integrations import transformers_sparse as sparse
    from hotshoe.integrations import transformers_steps as steps
    from hotshoe.integrations.transformers_masks import (
        BOOL_MASK_NAME,
        NAME,
        NAMES,
        LazyMask,
        describe_mask,
    )

_IMPLEMENTATION = "_attn_implementation_internal"
_HOLD = "_hotshoe_transformers_hold"
_WEIGHTS = "output_attentions"

# Models pass all their keyword arguments to the attention function. These do not concern it.
_IGNORED_ARGUMENTS = frozenset(
    {
        "cache_position", "decoder_input_ids", "encoder_attention_mask", "encoder_hidden_states",
        "grid_thw", "input_ids", "interpolate_pos_encoding", "labels", "logits_to_keep",
        "mm_token_type_ids", "num_items_in_batch", "output_hidden_states", "output_router_logits",
        "position_embeddings", "return_dict", "seq_idx", "shift_labels", "token_type_ids",
        "use_cache",
    }
)  # fmt: skip


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take (B, H, L, D) and return (B, L, H, D). A mask, if given, decides what is visible."""
    site: Site = module.__dict__.get(SITE) or UNATTACHED
    is_batched = steps.is_step(others)
    if others.keys() - _IGNORED_ARGUMENTS:
        _check_arguments(site, others, is_batched)
    if not torch.compiler.is_compiling():
        inputs.end_reading()
        if _is_collecting_weights() and _WEIGHTS not in site.harmless:
            _refuse_weights()
    site.note_call()
    if not (site.documents.separate or is_batched):
        position_ids = cu_seq_lens_q = None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] == 1 and k.shape[0] != 1:  # learned queries, which a whole batch shares
        q = q.expand(k.shape[0], -1, -1, -1)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    key_mask = mask = window = offsets = None
    padding = UNUSABLE
    causal = top_left = False
    # A model that passes `is_causal` may have derived it from having a mask (Moonshine).
    is_bidirectional = is_causal is None and not getattr(module, "is_causal", True)
    if is_bidirectional and isinstance(attention_mask, LazyMask) and attention_mask.was_left_out():
        attention_mask = sliding_window = None  # as in PaliGemma without token_type_ids
    if isinstance(attention_mask, LazyMask):
        lazy = attention_mask
        if cu_seq_lens_q is None:
            if lazy.follows_documents:
                documents.refuse_step()
            lazy = lazy.for_layer(queries, keys, position_ids, position_bias is not None)
            if lazy.has_separated:
                documents.note_separation(site.documents, lazy.cache)
        key_mask, mask, causal, window = lazy.key_mask, lazy.mask, lazy.causal, lazy.window
        offsets, padding = lazy.offsets, UNUSABLE if key_mask is None else lazy.padding
        if lazy.written is not None:
            k, v = k[:, : lazy.written], v[:, : lazy.written]
            if position_bias is not None:
                position_bias = position_bias[..., : lazy.written]
        if key_mask is not None:
            key_mask = key_mask.to(q.device)
    elif attention_mask is not None:
        if attention_mask.ndim < 3:
            raise InputError(
                f"attention_mask must be (batch, heads, queries, keys) by the time it reaches a "
                f"layer, got {shown(attention_mask)}: attach the model that builds the mask"
            )
        key_mask, mask = split_mask(attention_mask, batch, keys)
    else:
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        causal = causal and not _is_eager_only(type(module).__module__)
        top_left = causal and queries > 1 and queries != keys and cu_seq_lens_q is None
        if sliding_window is not None:
            window = (sliding_window - 1, sliding_window - 1)
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    if block_indices is not None and not isinstance(attention_mask, Tensor):
        raise sparse.blocks_refusal()
    if indices is not None:
        mask = sparse.selected(indices, k.shape[1], mask)
    if cu_seq_lens_q is not None:
        if is_batched and (key_mask is not None or mask is not None):
            raise steps.mask_refusal()
        if key_mask is not None or mask is not None:
            raise refusal(
                "unsupported-packed-mask",
                "cu_seq_lens_q comes with an attention mask or a position bias",
                "leave attention_mask out of a packed batch, or pad the batch instead",
            )
        if offsets is None and len(cu_seq_lens_q) > batch + 1 and not is_batched:
            cache = attention_mask.cache if isinstance(attention_mask, LazyMask) else None
            documents.note_separation(site.documents, cache)
        offsets = (cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)
    if offsets is not None:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    options: dict[str, Any] = dict(
        key_mask=key_mask, mask=None if mask is None else mask.to(q.device),
        causal=causal and not top_left, softmax_scale=scaling, window_size=window,
        softcap=softcap, sinks=s_aux, deterministic=bool(deterministic),
        dropout_p=dropout or NO_DROPOUT,
    )  # fmt: skip
    if is_batched and offsets is not None:
        site.refuse_unknown({"sinks": sinks})
        out = steps.attend(site, (q, k, v), offsets, others, options)
    elif sinks is not None:
        out = _with_row_sinks(site, checked_call(q, k, v, offsets, **options), sinks, top_left)
    elif top_left:
        out = run_top_left(site, checked_call(q, k, v, offsets, **options))
    elif mask is attention_mask and mask is not None:  # the model has built it itself
        out = model_masks.run(site, checked_call(q, k, v, **options))
    else:
        out = site.attend(q, k, v, offsets, padding, **options)
    if offsets is not None:
        out = out.reshape(batch, queries, *out.shape[1:])
    return out.contiguous(), None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_eager_only(file: str) -> bool:
    """Eager attention never reads `is_causal`, so an eager-only model may set it wrongly.

    BridgeTower does.
    """
    classes = [kind for kind in vars(sys.modules[file]).values() if isinstance(kind, type)]
    models = [k for k in classes if issubclass(k, PreTrainedModel) and k.__module__ == file]
    return bool(models) and not any(k._supports_sdpa or k._supports_flash_attn for k in models)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _with_row_sinks(site: Site, call: Call, sinks: Tensor, top_left: bool) -> Tensor:
    """Each query has a sink of its own, (B, H, Lq, 1), which takes its share of the weight."""
    if top_left:  # a prompt on an empty static cache
        call = call.sliced(slice(None), slice(call.q.shape[1]))._replace(causal=True)
    out, lse = dispatch.run(call._replace(return_lse=True), site.backend, site.path, UNUSABLE)
    assert lse is not None
    rows = sinks.logsumexp(-1).to(lse.dtype)
    share = torch.sigmoid(lse - (rows if call.packing is None else rows.transpose(0, 1).flatten(1)))
    return (out * share.mT.unsqueeze(-1)).to(out.dtype)


def _check_arguments(site: Site, others: dict[str, Any], is_batched: bool) -> None:
    known = {_WEIGHTS, *_IGNORED_ARGUMENTS, *(steps.ARGUMENTS if is_batched else ())}
    site.refuse_unknown({name: given for name, given in others.items() if name not in known})
    if others.get(_WEIGHTS) and _WEIGHTS not in site.harmless:
        _refuse_weights()


def _is_collecting_weights() -> bool:
    """Most models gather weights with hooks, and tell the attention function nothing."""
    collected = _active_collector.get()  # type: ignore[no-untyped-call]
    return bool(collected) and any(name.endswith("attentions") for name in collected)


@drift.never_compiled_alone
def _check_outputs(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    """Refuse attention weights in compiled models, and in those that gather them without hooks."""
    asked = kwargs.get("output_attentions")
    asked = model.config.output_attentions if asked is None else asked
    if asked and model.config._attn_implementation in NAMES:
        _refuse_weights()


def _refuse_weights() -> None:
    refuse(
        "unsupported-attention-weights",
        "output_attentions=True, in the call or a config, asks for weights that no provider keeps",
        'set output_attentions=False, or detach and run the call with attn_implementation="eager"',
    )


def connect(
    covered: list[nn.Module],
    attention: list[nn.Module],
    sites: Mapping[nn.Module, Site],
    changes: Changes,
) -> None:
    """Switch the `covered` modules to hotshoe. Attention modules without a site stay stock."""
    hold = changes.hold((register,))
    copies: dict[int, PrivateCopy[PreTrainedConfig]] = {}

    def switched(config: PreTrainedConfig) -> PreTrainedConfig:
        """Models that were built from one config share it, so the switch is made on a copy."""
        if id(config) not in copies:
            nested = {name: switched(inner) for name, inner in _configs_of(config).items()}
            has_bool_masks = config._attn_implementation in ("sdpa", BOOL_MASK_NAME)
            own = {_IMPLEMENTATION: BOOL_MASK_NAME if has_bool_masks else NAME, **nested}
            copies[id(config)] = changes.private_copy(config, **own)
            if copies[id(config)].copy._attn_implementation not in NAMES:
                raise changed_interface("transformers", f"configs no longer read {_IMPLEMENTATION}")
        return copies[id(config)].copy

    served = {module for module in attention if module in sites}
    # A model whose attention takes another route must go on building its own masks.
    holders = [module for module in covered if any(inner in served for inner in module.modules())]
    for module in holders:
        for name, config in _configs_of(module).items():
            changes.put(vars(module), name, switched(config))
    follow = functools.partial(_follow_configs, list(copies.values()))
    for model in holders:
        if isinstance(model, PreTrainedModel):
            hooks = [model.register_forward_pre_hook(it) for it in (follow, _check_implementation)]
            if _owns_any(model, served) and not _needs_no_weights(sites):
                hooks.append(model.register_forward_pre_hook(_check_outputs, with_kwargs=True))
            for hook in hooks:
                changes.on_undo(hook.remove)
    for module in attention:
        if module not in served:
            hook = module.register_forward_pre_hook(_with_stock_masks, with_kwargs=True)
            changes.on_undo(hook.remove)
        elif "config" not in _configs_of(module):
            raise changed_interface("transformers", f"{type(module).__name__} holds no config")
        else:
            changes.put(vars(module), SITE, sites[module])
            changes.put(vars(module), _HOLD, hold)
            drift.watch_attention(module, _check_implementation, changes)


def _needs_no_weights(sites: Mapping[nn.Module, Site]) -> bool:
    return any(_WEIGHTS in site.harmless for site in sites.values())


def _owns_any(module: nn.Module, served: set[nn.Module]) -> bool:
    """Say whether the module holds one of `served` itself, outside any nested model."""
    parts = (child for child in module.children() if not isinstance(child, PreTrainedModel))
    return module in served or any(_owns_any(part, served) for part in parts)


@drift.never_compiled_alone
def _follow_configs(
    copies: list[PrivateCopy[PreTrainedConfig]], model: object, args: object
) -> None:
    """The caller may still hold the config that the model was built from, and change it."""
    if not torch.compiler.is_compiling():
        for private in copies:
            private.follow()


def _configs_of(owner: object) -> dict[str, PreTrainedConfig]:
    return {name: held for name, held in vars(owner).items() if isinstance(held, PreTrainedConfig)}


@drift.never_compiled_alone
def _check_implementation(module: Any, args: object) -> None:
    """Raise if `set_attn_implementation`, or Whisper's token timestamps, switched the model."""
    config = module.config
    if not torch.compiler.is_compiling() and _state_of(config).get(_IMPLEMENTATION) in NAMES:
        return  # a config's own attribute lookup takes as long as a small attention call
    if (name := config._attn_implementation) in NAMES:
        return
    change = f"the attention implementation of {type(module).__name__} was changed to '{name}'"
    if config.model_type == "whisper" and name == "eager":
        refuse("unsupported-module", f"{change} after hotshoe.attach", _FOR_TIMESTAMPS)
    else:
        drift.refuse_change(change)


_FOR_TIMESTAMPS = (
    "word timestamps do that, since they need the decoder's attention weights: detach, and attach "
    "the encoder alone with hotshoe.attach(model.get_encoder(), harmless=['output_attentions']); "
    "after any other change, call hotshoe.attach again"
)


def _state_of(config: object) -> dict[str, Any]:
    return object.__getattribute__(config, "__dict__")  # type: ignore[no-any-return]


def _with_stock_masks(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A skipped layer gets the mask that its own implementation expects."""
    if steps.is_step(kwargs) and SITE not in vars(module):
        raise refusal(
            "unsupported-module",
            "continuous batching builds no mask for hotshoe, and a skipped layer would need one",
            "attach without skip=[...], or detach",
        )

    def stock(given: Any) -> Any:
        if not isinstance(given, LazyMask) or module.config._attn_implementation in NAMES:
            return given
        return given.built_for(module.config._attn_implementation)

    return tuple(map(stock, args)), {name: stock(given) for name, given in kwargs.items()}


def register() -> Undo:
    """Add hotshoe's names to transformers, and wrap some of its functions. This is a `Patch`."""
    _check_interface()
    with private_interface("transformers"):
        masks = masking_utils.AttentionMaskInterface._global_mapping
        tables = [(masks, describe_mask), (AttentionInterface._global_mapping, _attention)]
        unwraps = [wrap(*wrapping) for wrapping in (*_WRAPPED, *batching.wrappings())]
    for (table, function), name in itertools.product(tables, NAMES):
        table.setdefault(name, function)

    def unregister() -> None:
        for (table, function), name in itertools.product(tables, NAMES):
            if table.get(name) is function:
                del table[name]
        for unwrap in unwraps:
            unwrap()

    return unregister


def _check_interface() -> None:
    with private_interface("transformers"):
        taken = inspect.signature(masking_utils.sdpa_mask).parameters
        for owner, name, _ in _WRAPPED:  # so that either both are wrapped or neither is
            getattr(owner, name)
    missing = {"q_length", "kv_length", "q_offset", "kv_offset", "use_vmap"} - set(taken)
    if missing:
        change = f"transformers' mask functions no longer take {', '.join(sorted(missing))}"
        raise changed_interface("transformers", change)


def _checking_selection(stock: Callable[..., str]) -> Callable[..., str]:
    """Older architectures accept any registered name, and then never call its function."""
    follows_interface = PreTrainedModel._can_set_attn_implementation.__func__  # type: ignore[attr-defined]

    @functools.wraps(stock)
    def checked(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = stock(model, *args, **kwargs)
        if name not in NAMES:
            return name
        if not follows_interface(type(model)):
            reason = Reason(
                "unsupported-module",
                "the model's attention does not go through transformers' attention interface",
                'load the model with attn_implementation="eager"',
            )
            raise UnsupportedError(f"hotshoe cannot serve {type(model).__name__}", [reason])
        if _HOLD not in vars(model):  # the model selects the name, so it must outlive any `detach`
            vars(model)[_HOLD] = Hold((register,))
        if name == NAME and _check_outputs not in _torch.forward_pre_hooks(model).values():
            model.register_forward_pre_hook(_check_outputs, with_kwargs=True)
        return name

    return checked


def _noting_inputs(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def noting(config: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(config, *args, **kwargs)
        is_finished = result[0]  # then no mask function is called
        if config._attn_implementation in NAMES and not is_finished:
            inputs.note(config, *args, **kwargs)
        return result

    return noting


_WRAPPED = (
    (PreTrainedModel, "get_correct_attn_implementation", _checking_selection),
    (masking_utils, "_preprocess_mask_arguments", _noting_inputs),
)
