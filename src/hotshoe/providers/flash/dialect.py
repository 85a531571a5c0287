"""What a FlashAttention-shaped module's signatures cannot tell, as data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hotshoe.core.blocks import Size
from hotshoe.core.capabilities import Capabilities, Rule
from hotshoe.core.host import Host
from hotshoe.core.options import features
from hotshoe.core.request import Request

HALVES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Dialect:
    """The defaults are safe for a module of which nothing is known."""

    capabilities: Capabilities
    fixed: tuple[tuple[str, object], ...] = ()  # keyword arguments of every call
    dense: bool = True  # whether `flash_attn_func` works, where there is one
    varlen: bool = True  # the same for `flash_attn_varlen_func`
    dense_backward: bool = True  # if not, calls with gradients go through the packed function
    lse_gradient: bool = False  # whether its backward pass takes in the gradient of LSE
    zeroes_empty_rows: bool = False  # whether a row that sees no key is known to give zeros
    traceable: bool = False  # whether its kernels are ops that torch.compile can follow
    has_fp8: bool = False  # whether it was built with kernels for e4m3
    has_random_ops: bool = False  # whether torch knows that they draw, as a checkpoint needs
    splits_keys: Callable[[Host], bool] = lambda host: True  # where it can, as decoding needs
    splits_when_asked: bool = False  # whether it splits keys only if it is given `num_splits=0`
    splits_with_fillers: bool = True  # if not, it splits only where each sequence has one query
    takes_seqused: bool = False  # whether `seqused_k` can stand in for fillers, without gradients
    stops_at_the_end: bool = False  # whether it is known to read no key past a sequence's last
    tile: Callable[[Request, Host], Size] | None = None  # into which it needs a block mask split

    def without(self, *lacking: str) -> "Dialect":
        """The dialect of a build or a release that lacks some of its provider's features."""
        return self.with_limits(features=self.capabilities.features - features(" ".join(lacking)))

    def with_rules(self, *rules: Rule) -> "Dialect":
        return replace(self, capabilities=self.capabilities.with_rules(*rules))

    def with_limits(self, **fields: Any) -> "Dialect":
        """A copy with these fields of the capabilities replaced."""
        return replace(self, capabilities=replace(self.capabilities, **fields))
