"""A call without its tensors or lengths: all that the choice of a provider depends on."""

from enum import Enum
from typing import NamedTuple

NO_WINDOW = (-1, -1)


class Feature(str, Enum):
    """Something that a call can ask for and a provider can lack."""

    PACKED = "packed"
    GQA = "gqa"
    VALUE_DIM = "value_dim"
    CAUSAL = "causal"
    WINDOW = "window"
    SOFTCAP = "softcap"
    SINKS = "sinks"
    KEY_MASK = "key_mask"
    BOOL_MASK = "bool_mask"
    FLOAT_MASK = "float_mask"
    NONPOSITIVE_SCALE = "nonpositive_scale"
    LSE = "lse"
    DETERMINISTIC = "deterministic"
    GRADIENTS = "gradients"
    SINK_GRADIENTS = "sink_gradients"
    MASK_GRADIENTS = "mask_gradients"
    EXTERNAL_BACKWARD = "external_backward"


class Hints(NamedTuple):
    """What decides which provider is fastest, and never whether one can run."""

    few_queries: bool = False  # as in decoding, where a kernel must split the keys to fill a GPU
    allows_cudnn: bool = True  # as `torch.backends.cuda.enable_cudnn_sdp` says
    is_compiled: bool = False


NO_HINTS = Hints()


class Request(NamedTuple):
    """Plain constants only: it keys caches, crosses `torch.compile`, and needs no torch."""

    device: str  # "cpu", "cuda:0"
    dtype: str  # "bfloat16"
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    packed: bool = False
    causal: bool = False
    softmax_scale: float | None = None  # None is the default, head_dim ** -0.5
    window_size: tuple[int, int] = NO_WINDOW
    softcap: float = 0.0
    sinks: str | None = None  # their dtype
    key_mask: bool = False
    mask: str | None = None  # its dtype
    return_lse: bool = False
    deterministic: bool = False
    gradients: bool = False  # for any input
    sink_gradients: bool = False
    mask_gradients: bool = False
    external_backward: bool = False  # the caller will run `Kernel.backward` itself
    deterministic_algorithms: bool = False  # torch's global switch, which sets `deterministic` too

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def options(self) -> dict[str, object]:
        """The options that differ from their defaults."""
        values = self._asdict()
        return {
            name: values[name]
            for name, default in self._field_defaults.items()
            if values[name] != default
        }

    @property
    def features(self) -> frozenset[Feature]:
        asked = {
            Feature.PACKED: self.packed,
            Feature.GQA: self.heads != self.kv_heads,
            Feature.VALUE_DIM: self.value_dim != self.head_dim,
            Feature.CAUSAL: self.causal,
            Feature.WINDOW: self.window_size != NO_WINDOW,
            Feature.SOFTCAP: self.softcap > 0,
            Feature.SINKS: self.sinks is not None,
            Feature.KEY_MASK: self.key_mask,
            Feature.BOOL_MASK: self.mask == "bool",
            Feature.FLOAT_MASK: self.mask not in (None, "bool"),
            Feature.NONPOSITIVE_SCALE: self.softmax_scale is not None and self.softmax_scale <= 0,
            Feature.LSE: self.return_lse,
            Feature.DETERMINISTIC: self.deterministic,
            Feature.GRADIENTS: self.gradients,
            Feature.SINK_GRADIENTS: self.sink_gradients,
            Feature.MASK_GRADIENTS: self.mask_gradients,
            Feature.EXTERNAL_BACKWARD: self.external_backward,
        }
        return frozenset(feature for feature, wanted in asked.items() if wanted)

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
