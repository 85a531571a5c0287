"""A call without its tensors or lengths: all that the choice of a provider depends on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotshoe.core.options import INPUT_FEATURES, OPTIONS, named_tuple

KEY_TILE = 64


class Hints(NamedTuple):
    """What decides which provider `auto` takes. Only the last can rule out one that is named."""

    few_queries: bool = False  # as in decoding, where a kernel must split the keys to fill a GPU
    allows_cudnn: bool = True  # as `torch.backends.cuda.enable_cudnn_sdp` says
    is_compiled: bool = False
    is_padded: bool = False  # `key_mask` only pads, in a way that packing serves exactly
    has_past_keys: bool = False  # a causal call with unequal lengths, as in chunked prefill
    has_ragged_keys: bool = False  # a dense call, not causal, whose keys fill no whole `KEY_TILE`s


NO_HINTS = Hints()

# The fields that every request has, such as "cuda:0", "bfloat16", 32, 8, 128, 128.
GEOMETRY = ("device", "dtype", "heads", "kv_heads", "head_dim", "value_dim")
_DEFAULTS = {
    "packed": False,
    **{it.name: False if it.tensor == "presence" else it.default for it in OPTIONS.values()},
    "gradients": False,  # for any input
    "sink_gradients": False,
    "mask_gradients": False,
    "external_backward": False,  # the caller will run `Kernel.backward` itself
    "deterministic_algorithms": False,  # torch's global switch, which sets `deterministic` too
    "paged": False,
    "page_size": 0,  # of a cache that has a block table
}
# Fields that mean nothing without another.
_DEPENDENTS = {
    "gradients": ("sink_gradients", "mask_gradients"),
    "sinks": ("sink_gradients",),
    "mask": ("mask_gradients",),
    "paged": ("page_size",),
}


class Request(named_tuple(GEOMETRY, _DEFAULTS)):  # type: ignore[misc]
    """Plain constants only, so that it can key caches and cross `torch.compile`.

    A tensor option is held as the name of its dtype, or as True, and a block mask as its size.
    """

    __slots__ = ()
    _replace: Callable[..., "Request"]

    @property
    def device_type(self) -> str:
        return str(self.device).partition(":")[0]

    @property
    def options(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {
            name: getattr(self, name)
            for name, default in _DEFAULTS.items()
            if getattr(self, name) != default
        }

    @property
    def features(self) -> frozenset[str]:
        """The names of the features that the call asks for."""
        given = (OPTIONS[name].features for name in self.options if name in OPTIONS)
        return frozenset(
            feature.name
            for features in (INPUT_FEATURES, *given)
            for feature in features
            if feature.is_asked is None or feature.is_asked(self)
        )

    def without(self, *names: str) -> "Request":
        """A copy with these fields, and those that depend on them, back at their defaults."""
        reset = [field for name in names for field in (name, *_DEPENDENTS.get(name, ()))]
        return Request(**self._asdict() | {field: _DEFAULTS[field] for field in reset})

    def __str__(self) -> str:
        size = f"{self.head_dim}"
        if self.value_dim != self.head_dim:
            size += f"/{self.value_dim}"
        options = "".join(
            f", {name}" if value is True else f", {name}={value}"
            for name, value in self.options.items()
        )
        return (
            f"{self.dtype} on {self.device}, {self.heads}/{self.kv_heads} heads of {size}{options}"
        )
