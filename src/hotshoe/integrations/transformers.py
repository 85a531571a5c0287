"""transformers: importing this registers `attn_implementation="hotshoe"`."""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.options import shown
from hotshoe.core.validation import checked_call
from hotshoe.integrations.refusals import (
    changed_interface,
    private_interface,
    refuse_dropout,
    unsupported,
)
from hotshoe.integrations.sdpa import run_top_left, split_mask
from hotshoe.integrations.sites import SITE, UNATTACHED, Changes, Site

with private_interface("transformers"):
    from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel, masking_utils

    from hotshoe.integrations.transformers_masks import Visibility, describe_mask

__all__: list[str] = []

_NAME = "hotshoe"  # a name with "flash", "sdpa" or "/" in it would be treated specially
_IMPLEMENTATION = "_attn_implementation_internal"

# Models hand all their keyword arguments down to the attention function. These are for others.
_HARMLESS = frozenset(
    {
        "cache_position", "decoder_input_ids", "encoder_attention_mask", "encoder_hidden_states",
        "input_ids", "interpolate_pos_encoding", "labels", "logits_to_keep", "mm_token_type_ids",
        "num_items_in_batch", "output_hidden_states", "output_router_logits", "position_embeddings",
        "return_dict", "seq_idx", "shift_labels", "token_type_ids", "use_cache",
    }
)  # fmt: skip


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None = None,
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
    **others: Any,
) -> tuple[Tensor, None]:
    """(B, H, L, D) in and (B, L, H, D) out. A mask, where there is one, decides what is visible."""
    refuse_dropout(dropout)
    for name, given in others.items():
        if name not in _HARMLESS and given is not None:
            _refuse_argument(name, given)
    site: Site = module.__dict__.get(SITE, UNATTACHED)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] == 1 and k.shape[0] != 1:  # learned queries, which a whole batch shares
        q = q.expand(k.shape[0], -1, -1, -1)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    key_mask = mask = window = offsets = None
    causal = top_left = False
    if isinstance(attention_mask, Visibility):
        seen = attention_mask
        if cu_seq_lens_q is None:
            seen = seen.for_layer(queries, keys, position_ids, position_bias is not None)
        key_mask, mask, causal, window = seen.key_mask, seen.mask, seen.causal, seen.window
        offsets = seen.offsets
        if seen.written is not None:
            k, v = k[:, : seen.written], v[:, : seen.written]
            if position_bias is not None:
                position_bias = position_bias[..., : seen.written]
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
        mask = _biased(mask, position_bias)
    if cu_seq_lens_q is not None:
        if key_mask is not None or mask is not None:
            raise unsupported(
                "packed-mask",
                "cu_seq_lens_q comes with an attention mask or a position bias",
                "leave attention_mask out of a packed batch, or pad the batch instead",
            )
        offsets = (cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)
    if offsets is not None:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    call = checked_call(
        q, k, v, offsets, key_mask, None if mask is None else mask.to(q.device), s_aux,
        causal and not top_left, scaling, window, softcap, False, bool(deterministic),
    )  # fmt: skip
    out = run_top_left(site, call) if top_left else site.run(call)
    if offsets is not None:
        out = out.reshape(batch, queries, *out.shape[1:])
    return out.contiguous(), None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_eager_only(file: str) -> bool:
    """Eager attention never reads `is_causal`, so such a model may have it wrong (BridgeTower)."""
    classes = [kind for kind in vars(sys.modules[file]).values() if isinstance(kind, type)]
    models = [k for k in classes if issubclass(k, PreTrainedModel) and k.__module__ == file]
    return bool(models) and not any(k._supports_sdpa or k._supports_flash_attn for k in models)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _refuse_argument(name: str, given: object) -> None:
    if name != "output_attentions":
        raise unsupported(
            "argument",
            f"the model passes {name}={shown(given)}, which might change the result",
            "leave it out of the model's call, or attach with skip=[...] for these modules",
        )
    if given:
        raise unsupported(
            "attention-weights",
            "output_attentions=True asks for weights, which no provider keeps",
            'detach, and run that call with attn_implementation="eager"',
        )


def connect(
    covered: list[nn.Module],
    attention: list[nn.Module],
    sites: Mapping[nn.Module, Site],
    changes: Changes,
) -> None:
    """Switch the `covered` modules over. Those of `attention` without a site stay as they are."""
    _check_interface()
    copies: dict[int, PreTrainedConfig] = {}

    def switched(config: PreTrainedConfig) -> PreTrainedConfig:
        """Models that were built from one config share it, so the switch is made on a copy."""
        if id(config) not in copies:
            nested = {name: switched(inner) for name, inner in _configs_of(config).items()}
            own = {_IMPLEMENTATION: _NAME, **nested}
            copies[id(config)] = changes.private_copy(config, **own)
            if copies[id(config)]._attn_implementation != _NAME:
                raise changed_interface("transformers", f"configs no longer read {_IMPLEMENTATION}")
        return copies[id(config)]

    served = {module for module in attention if module in sites}
    watched: set[int] = set()
    for module in covered:
        # A model whose attention takes another route must go on building its own masks.
        if not any(inner in served for inner in module.modules()):
            continue
        for name, config in _configs_of(module).items():
            changes.put(vars(module), name, switched(config))
        # One check a forward pass is enough, so a layer has its own only if no model shares it.
        is_model = isinstance(module, PreTrainedModel)
        if is_model:
            watched.add(id(module.config))
        if is_model or (module in served and id(vars(module).get("config")) not in watched):
            changes.on_undo(module.register_forward_pre_hook(_check_implementation).remove)
    for module in attention:
        if module not in served:
            hook = module.register_forward_pre_hook(_with_stock_masks, with_kwargs=True)
            changes.on_undo(hook.remove)
        elif "config" not in _configs_of(module):
            raise changed_interface("transformers", f"{type(module).__name__} holds no config")
        else:
            changes.put(vars(module), SITE, sites[module])


def _configs_of(owner: object) -> dict[str, PreTrainedConfig]:
    return {name: held for name, held in vars(owner).items() if isinstance(held, PreTrainedConfig)}


def _check_implementation(module: Any, args: object) -> None:
    """`set_attn_implementation` changes it, and so does Whisper when asked for token timestamps."""
    if module.config._attn_implementation != _NAME:
        raise unsupported(
            "module",
            f"the attention implementation of {type(module).__name__} was changed to "
            f"{module.config._attn_implementation!r} after hotshoe.attach",
            "call hotshoe.attach again, or detach first",
        )


def _with_stock_masks(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A skipped layer gets the mask that its own implementation expects."""

    def stock(given: Any) -> Any:
        if not isinstance(given, Visibility) or module.config._attn_implementation == _NAME:
            return given
        return given.built_for(module.config._attn_implementation)

    return tuple(map(stock, args)), {name: stock(given) for name, given in kwargs.items()}


def _check_interface() -> None:
    with private_interface("transformers"):
        taken = inspect.signature(masking_utils.sdpa_mask).parameters
    missing = {"q_length", "kv_length", "q_offset", "kv_offset", "use_vmap"} - set(taken)
    if missing:
        change = f"its mask functions no longer take {', '.join(sorted(missing))}"
        raise changed_interface("transformers", change)


def _refuse_models_out_of_reach() -> None:
    """Older architectures accept any registered name, and then never call its function."""
    stock = PreTrainedModel.get_correct_attn_implementation
    follows_interface = PreTrainedModel._can_set_attn_implementation.__func__  # type: ignore[attr-defined]

    @functools.wraps(stock)
    def checked(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = stock(model, *args, **kwargs)
        if name == _NAME and not follows_interface(type(model)):
            reason = Reason(
                "unsupported-module",
                "its attention does not go through transformers' attention interface",
                'load it with attn_implementation="eager"',
            )
            raise UnsupportedError(f"hotshoe cannot serve {type(model).__name__}", [reason])
        return name

    PreTrainedModel.get_correct_attn_implementation = checked  # type: ignore[method-assign, assignment]


_check_interface()
with private_interface("transformers"):
    _refuse_models_out_of_reach()
    masking_utils.AttentionMaskInterface.register(_NAME, describe_mask)
    AttentionInterface.register(_NAME, _attention)
