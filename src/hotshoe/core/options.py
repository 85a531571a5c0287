"""The table of options, and the features that a call can ask for.

`Call`, `Request`, the checks, the ops' schemas, receipts and refusals all derive from `OPTIONS`.
docs/architecture.md walks through adding a row. This module does not import torch.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

NO_WINDOW = (-1, -1)
NO_DROPOUT = 0.0
ANOTHER_PROVIDER = "name a provider that has it, or let backend='auto' choose"


class Feature(NamedTuple):
    """Something that a call can ask for. A provider refuses it unless it lists it by name."""

    name: str  # a refusal's code is "unsupported-" and this, with dashes
    spelling: str  # how a caller asks for it, in messages; `r` is the `Request`
    is_asked: Callable[[Any], object] | None = None  # None: whenever its option is given
    fix: str = ANOTHER_PROVIDER


class Option(NamedTuple):
    """A keyword argument of the attention calls."""

    name: str
    default: Any  # as providers see it
    check: str  # the function in core/validation.py or blocks.py that checks a caller's value
    place: int  # the index of its first argument in the op `hotshoe::attention`
    schema: str  # its arguments there. A new option goes last, and needs a default
    features: tuple[Feature, ...]
    tensor: Literal["dtype", "presence", "size"] | None = None  # what a `Request` keeps of it
    # For a number: a value that changes the answer on 12 keys. The first-use check tries it in
    # place of the caller's, which might be too mild to show that a kernel ignores the option.
    sample: Any = None


# fmt: off
_ROWS = (
    Option("causal", False, "checked_flag", 10, "bool causal",
           (Feature("causal", "causal=True"),)),
    Option("softmax_scale", None, "checked_number", 11, "float? scale",
           (Feature("nonpositive_scale", "softmax_scale={r.softmax_scale}",
                    lambda r: r.softmax_scale <= 0),)),
    Option("window_size", NO_WINDOW, "checked_window", 12, "int left, int right",
           (Feature("window", "window_size={r.window_size}"),)),
    Option("softcap", 0.0, "checked_softcap", 14, "float softcap",
           (Feature("softcap", "softcap={r.softcap}"),),
           sample=1.5),  # at 1, a kernel that leaves out either of its two factors would pass
    Option("sinks", None, "checked_sinks", 3, "Tensor? sinks",
           (Feature("sinks", "sinks",
                    fix="call it without sinks and with return_lse=True, then hotshoe.apply_sinks"),
            Feature("sink_gradients", "a gradient for sinks (sinks.requires_grad=True)",
                    lambda r: r.sink_gradients, f"pass sinks.detach(), or {ANOTHER_PROVIDER}")),
           tensor="dtype"),
    Option("key_mask", None, "checked_key_mask", 5, "Tensor? key_mask",
           (Feature("key_mask", "key_mask"),),
           tensor="presence"),
    Option("mask", None, "checked_mask", 4, "Tensor? mask",
           (Feature("bool_mask", "a bool mask", lambda r: r.mask == "bool"),
            Feature("float_mask", "a {r.mask} mask", lambda r: r.mask != "bool"),
            Feature("mask_gradients", "a gradient for mask (mask.requires_grad=True)",
                    lambda r: r.mask_gradients, f"pass mask.detach(), or {ANOTHER_PROVIDER}")),
           tensor="dtype"),
    Option("return_lse", False, "checked_flag", 17, "bool return_lse=True",
           (Feature("lse", "return_lse=True"),)),
    Option("deterministic", False, "checked_flag", 15, "bool deterministic",
           (Feature("deterministic", "deterministic=True"),)),
    Option("dropout_p", NO_DROPOUT, "checked_probability", 18, "float dropout_p=0.0",
           (Feature("dropout", "dropout_p={r.dropout_p}",
                    fix=f"call model.eval() if it is not training, or {ANOTHER_PROVIDER}"),),
           sample=0.3125),  # cuDNN rounds it to sixteenths
    Option("alibi_slopes", None, "checked_slopes", 19, "Tensor? alibi_slopes=None",
           (Feature("alibi", "alibi_slopes"),),
           tensor="presence"),
    Option("block_mask", None, "checked_blocks", 23,
           "Tensor? block_mask=None, int query_block=0, int key_block=0",
           (Feature("block_mask", "block_mask"),),
           tensor="size"),
)

# What a call asks for through q, k and v themselves.
INPUT_FEATURES = (
    Feature("packed", "packed sequences (varlen_attention)", lambda r: r.packed),
    Feature("paged", "a paged cache (paged_attention)", lambda r: r.paged),
    Feature("gqa", "{r.heads} query heads over {r.kv_heads} KV heads",
            lambda r: r.heads != r.kv_heads),
    Feature("value_dim", "v's head size {r.value_dim} beside q's {r.head_dim}",
            lambda r: r.value_dim != r.head_dim),
    Feature("gradients", "gradients (an input has requires_grad=True)", lambda r: r.gradients,
            f"call it under torch.no_grad(), or {ANOTHER_PROVIDER}"),
    Feature("external_backward", "a backward pass that starts from a given out and lse",
            lambda r: r.external_backward),
)
# fmt: on

OPTIONS = {option.name: option for option in _ROWS}
FEATURES = {
    feature.name: feature
    for features in (INPUT_FEATURES, *(option.features for option in _ROWS))
    for feature in features
}


def features(names: str) -> frozenset[str]:
    """The set of features with these names, which spaces separate. A misspelt name is an error."""
    if unknown := set(names.split()) - FEATURES.keys():
        raise ValueError(f"there is no feature {min(unknown)!r}; there are {', '.join(FEATURES)}")
    return frozenset(names.split())


def named_tuple(required: Sequence[str], defaults: Mapping[str, object]) -> Any:
    """A base class whose fields come from the table, and so are unknown to a type checker."""
    return namedtuple("Fields", [*required, *defaults], defaults=defaults.values())
