"""Turn transformers' attention mask into options: padding, causality, a window and documents.

A model asks for its mask once per forward pass and hands the result to every layer. It describes
the mask by a function of indices. A pattern that we do not recognise becomes a (B, 1, Lq, Lk) mask.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, masking_utils
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    eager_mask,
    sdpa_mask,
)

from hotshoe import _torch
from hotshoe.core.offsets import RawPacking, offsets_on
from hotshoe.core.padding import UNUSABLE, Padding, Spans
from hotshoe.integrations import transformers_documents as documents
from hotshoe.integrations import transformers_inputs
from hotshoe.integrations.refusals import real_but_the_first, refusal, refuse_looking_ahead
from hotshoe.integrations.transformers_inputs import Inputs, Reading

# The attention implementations that are registered. A name with "flash", "sdpa" or "/" in it
# would be treated specially. `attach` gives the second to a model that was on `sdpa`.
NAME = "hotshoe"
BOOL_MASK_NAME = "hotshoe:bool-mask"
NAMES = (NAME, BOOL_MASK_NAME)

_NEVER_NONE = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class _Pattern(NamedTuple):
    """Query i sees keys i - left to i + right of its own document. None is no limit."""

    left: int | None = None
    right: int | None = None
    starts: Tensor | None = None  # bool (B, L): where a document begins


class LazyMask:
    """Stands in for the mask tensor on its way through a model, and builds it only on demand.

    A model that computes with its mask gets the tensor that it got before it was attached: the
    bool one of `sdpa`, or else the additive one of `eager`.
    """

    ndim = 4

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments  # the keyword arguments of transformers' mask functions
        self.queries: int = arguments["q_length"]
        self.keys: int = arguments["kv_length"]
        self.written: int | None = None  # the number of keys, if a static cache has more slots
        self.causal = False
        self.window: tuple[int | None, int | None] | None = None
        self.key_mask: Tensor | None = None
        self.padding = UNUSABLE  # what `key_mask` shows
        self.mask: Tensor | None = None
        self.offsets: RawPacking | None = None
        self.as_documents: LazyMask | None = None
        self.may_hold_documents = False  # whether `position_ids` can mark any
        self.one_document: Tensor | None = None  # `position_ids` that are known to mark none
        self.cache: Cache | None = None
        self.follows_documents = False  # whether its keys hold documents that were separated
        self.has_separated = False  # whether `position_ids` made it separate more than stock does
        self.has_checked_positions = False
        self._was_left_out: bool | None = None

    def for_layer(
        self, queries: int, keys: int, position_ids: Tensor | None, has_bias: bool
    ) -> "LazyMask":
        """Return the mask for one layer. Restarting `position_ids` separate documents or raise."""
        if queries != self.queries or keys != self.keys or (has_bias and self.offsets is not None):
            return _as_matrix(self.arguments)
        if has_bias or self.offsets is not None:
            return self
        is_settled = not self.may_hold_documents or position_ids is self.one_document
        if is_settled or position_ids is None or position_ids.shape[1:] != (queries,):
            position_ids = None
        is_whole = queries > 1 and queries == (keys if self.written is None else self.written)
        if not is_whole or self.mask is not None or torch.compiler.is_compiling():
            if position_ids is not None and not self.has_checked_positions:
                documents.refuse_restarts(position_ids, documents.later_tokens(self.arguments))
                if not is_whole:  # a compiled activation checkpoint allows no such side effect
                    self.has_checked_positions = True
            return self
        if self.as_documents is None:
            restarts = self._restarts(position_ids)
            offsets = self._document_offsets(restarts)
            self.has_separated = restarts is not None
            self.as_documents = copy.copy(self)
            if offsets is not None:
                self.as_documents.offsets, self.as_documents.key_mask = offsets, None
        return self.as_documents

    def _restarts(self, position_ids: Tensor | None) -> Tensor | None:
        """Mark where a row's later documents begin. The positions of padding are ignored.

        transformers itself looks for documents only when there is neither a cache nor a mask.
        """
        if position_ids is None:
            return None
        zeros = position_ids == 0
        real = torch.ones_like(zeros) if self.key_mask is None else self.key_mask
        restarts = zeros.to(real.device) & real_but_the_first(real)
        return restarts.expand(self.shape[0], -1) if restarts.any() else None

    def _document_offsets(self, restarts: Tensor | None) -> RawPacking | None:
        real = self.key_mask
        if real is None:
            return None if restarts is None else _offsets(restarts)
        if restarts is None:
            # FlashAttention cannot drop right padding under a window, but can set it apart.
            spans, keys = self.padding.spans, real.shape[1]
            is_dropped = self.window is None or all(end == keys for _, end in spans)
            return None if is_dropped else _offsets_of_spans(spans, keys, real.device)
        edges = real.diff(prepend=torch.zeros_like(real[:, :1]))
        after_holes = edges & real_but_the_first(real)
        if (after_holes & ~restarts).any():
            raise refusal(
                "unsupported-packed-mask",
                "position_ids describe packed documents, and attention_mask has a hole inside one",
                "pad only between documents, or at the ends of a row",
            )
        return _offsets(edges | restarts)

    def built_for(self, implementation: str) -> Any:
        return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation](**self.arguments)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.arguments["batch_size"], 1, self.queries, self.keys))

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        """Each layer moves what it needs, so a change of device alone changes nothing."""
        if any(isinstance(given, (torch.dtype, Tensor)) for given in (*args, *kwargs.values())):
            return self.as_tensor().to(*args, **kwargs)
        return self

    def as_tensor(self) -> Tensor:
        build = sdpa_mask if self._was_on_sdpa() else eager_mask
        mask = build(**{**self.arguments, **_NEVER_NONE})
        assert mask is not None
        return mask

    def was_left_out(self) -> bool:
        """Say whether stock `sdpa` would have passed no mask here, and gone by `is_causal`."""
        is_plain = self.key_mask is None and self.mask is None and self.offsets is None
        if not (self.causal and is_plain and self._was_on_sdpa()):
            return False
        if torch.compiler.is_compiling():
            return self.built_for("sdpa") is None
        if self._was_left_out is None:  # asking can synchronise
            self._was_left_out = self.built_for("sdpa") is None
        return self._was_left_out

    def _was_on_sdpa(self) -> bool:
        config = self.arguments.get("config")
        return config is not None and config._attn_implementation == BOOL_MASK_NAME

    def __getitem__(self, index: Any) -> "LazyMask | Tensor | None":
        """Gemma 4 keeps only the last queries, which see what they saw before."""
        if isinstance(index, tuple) and len(index) == 4 and all(type(i) is slice for i in index):
            start, full = index[2].start, slice(None)
            is_tail = isinstance(start, int) and index == (full, full, slice(start, None), full)
            if is_tail and (start == 0 or start <= -self.queries):
                return self
            if is_tail and start < 0 and self.offsets is None:
                first = self.arguments["q_offset"] + self.queries + start
                tail = _lazy_mask(
                    {**self.arguments, "q_length": -start, "q_offset": first}, Inputs()
                )
                if tail is not None:
                    tail.follows_documents = self.follows_documents or self.has_separated
                return tail
        return self.as_tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name.endswith("_"):
            self._refuse_edits()
        return getattr(self.as_tensor(), name)

    def _refuse_edits(self, *args: object) -> None:
        raise refusal(
            "unsupported-mask-edit",
            "the model changes its attention mask in place, and no layer would see the change",
            "change mask.clone() instead, and pass that to the layers",
        )

    __setitem__ = _refuse_edits

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = _torch.tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.as_tensor(), name)(*others)


_OPERATORS = "add radd sub rsub mul rmul neg eq ne lt le gt ge invert and rand or ror xor rxor"
for _name in _OPERATORS.split():
    setattr(LazyMask, f"__{_name}__", _on_tensor(f"__{_name}__"))


def describe_mask(**arguments: Any) -> LazyMask | None:
    """transformers calls this mask function once per forward pass and kind of layer."""
    inputs, given = transformers_inputs.take(), arguments.get("attention_mask")
    if isinstance(given, LazyMask):  # `generate` has asked already
        return given
    arguments = {"q_offset": 0, "kv_offset": 0, "mask_function": causal_mask_function, **arguments}
    lazy = _lazy_mask(arguments, inputs)
    if lazy is not None:
        lazy.cache = inputs.cache
        lazy.follows_documents = documents.holds_documents(inputs.cache, arguments["q_offset"])
    return lazy


def _lazy_mask(arguments: dict[str, Any], inputs: Inputs) -> LazyMask | None:
    if isinstance(arguments["q_offset"], Tensor):  # a static cache's counter, which steps overwrite
        arguments["q_offset"] = arguments["q_offset"].clone()
    if torch.jit.is_tracing():  # it would keep what this call's padding and lengths decide
        return _as_matrix(arguments)
    tracing = torch.compiler.is_compiling()
    pattern = _pattern_in_trace(arguments) if tracing else _pattern_of(arguments["mask_function"])
    if pattern is None:
        return _as_matrix(arguments)
    reading = Reading() if tracing else transformers_inputs.read(inputs, arguments, pattern[:2])
    # A step on a static cache may be captured next, so its kernel must not depend on the padding.
    if arguments["q_length"] == 1 and getattr(inputs.cache, "is_compileable", False):
        reading = reading._replace(padding=UNUSABLE)
    lazy = _as_pattern(arguments, pattern, reading)
    if lazy is not None and pattern.right == 0 and pattern.starts is None:
        lazy.may_hold_documents = True
        lazy.one_document = inputs.position_ids if reading.is_one_document else None
    return lazy


def _as_pattern(arguments: dict[str, Any], pattern: _Pattern, reading: Reading) -> LazyMask | None:
    real, batch = arguments.get("attention_mask"), arguments["batch_size"]
    tracing = torch.compiler.is_compiling()
    queries, keys = arguments["q_length"], arguments["kv_length"]
    first_query, first_key = arguments["q_offset"], arguments["kv_offset"]
    lazy = LazyMask(arguments)
    banded = pattern.left is not None or pattern.right is not None
    if banded:
        # A compiled decoding step needs the same shapes each time, so it takes the whole cache.
        if isinstance(first_query, Tensor) and (tracing or queries == 1):
            return _as_matrix(arguments)
        if isinstance(first_query, Tensor):
            first_query = int(first_query if reading.first_query is None else reading.first_query)
        written = first_query + queries - first_key
        if written > keys or (written < keys and pattern.right != 0):
            return _as_matrix(arguments)
        if written < keys:
            lazy.written = keys = written
        lazy.causal = pattern.right == 0
        if pattern.left is not None:
            lazy.window = (pattern.left, None if lazy.causal else pattern.right)
        elif queries == 1:
            lazy.causal = False  # the last query sees every key
    if real is not None:
        if reading.padding is not UNUSABLE:
            spans = reading.padding.within(first_key, keys).spans
            lazy.padding = Padding([*spans] * (batch // len(spans)))
        if lazy.padding is UNUSABLE or not lazy.padding.hides_nothing(keys):
            real = real[:, first_key : first_key + keys]
            if real.shape[1] != keys:
                real = torch.nn.functional.pad(real, (0, keys - real.shape[1]))
            lazy.key_mask = real.bool().expand(batch, -1)
    if pattern.starts is not None:
        if lazy.key_mask is not None or queries != keys:
            return _as_matrix(arguments)
        lazy.offsets = _offsets(pattern.starts)
    unmasked = not banded and lazy.key_mask is None and lazy.offsets is None
    return None if unmasked and arguments.get("allow_is_bidirectional_skip") else lazy


def _as_matrix(arguments: dict[str, Any]) -> LazyMask:
    lazy = LazyMask(arguments)
    matrix = sdpa_mask(**{**arguments, **_NEVER_NONE})
    assert matrix is not None
    if not torch.jit.is_tracing() and lazy.queries == 1:
        lazy.key_mask = matrix[:, 0, 0]
    else:
        lazy.mask = matrix
    return lazy


def _pattern_of(function: Any) -> _Pattern | None:
    """Recognise a mask function by taking apart the closures that transformers composes."""
    if function is causal_mask_function:
        return _Pattern(right=0)
    if function is bidirectional_mask_function:
        return _Pattern()
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    maker = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells}
    if maker == "sliding_window_overlay" and closure["sliding_window"] > 0:
        return _Pattern(left=closure["sliding_window"] - 1)
    if maker == "sliding_window_bidirectional_overlay":
        return _Pattern(closure["sliding_window"], closure["sliding_window"])
    if maker == "packed_sequence_mask_function":
        numbers = closure["packed_sequence_mask"]
        return _Pattern(starts=numbers != numbers.roll(1, -1))
    if maker == "remap_positions_for_packed_sequence":
        return _pattern_of(closure["mask_function"])  # within a document, distances are the same
    if maker == "and_masks":
        return _intersection([_pattern_of(part) for part in closure["mask_functions"]])
    return None


def _intersection(parts: list[_Pattern | None]) -> _Pattern | None:
    known = [part for part in parts if part is not None]
    starts = [part.starts for part in known if part.starts is not None]
    if len(known) < len(parts) or len(starts) > 1:
        return None
    left = min((part.left for part in known if part.left is not None), default=None)
    right = min((part.right for part in known if part.right is not None), default=None)
    return _Pattern(left, right, *starts)


def _pattern_in_trace(arguments: dict[str, Any]) -> _Pattern | None:
    """Infer the pattern from the other arguments, since torch.compile cannot open a closure."""
    function, size = arguments["mask_function"], arguments.get("local_size")
    if function is causal_mask_function or function is bidirectional_mask_function:
        return _pattern_of(function)
    chunked = getattr(arguments.get("config"), "attention_chunk_size", None) is not None
    if chunked or arguments.get("use_vmap", True) or not function.__qualname__.startswith("and_m"):
        return None
    both_ways = "allow_is_bidirectional_skip" in arguments
    band = _Pattern(size, size) if both_ways else _Pattern(None if size is None else size - 1, 0)
    if arguments.get("allow_is_causal_skip") or arguments.get("allow_is_bidirectional_skip"):
        return band  # transformers allows a skip only if it has laid nothing over the band
    length = arguments["q_length"]
    if (
        arguments.get("attention_mask") is not None
        or length != arguments["kv_length"]
        or length < 2
    ):
        return None
    if isinstance(arguments["q_offset"], Tensor) or arguments["q_offset"] != 0:
        return None
    rows = torch.arange(arguments["batch_size"], device=arguments["device"])[:, None]
    later = torch.arange(1, length, device=arguments["device"]).expand(len(rows), -1)
    if not both_ways:
        refuse_looking_ahead(function(rows, 0, later - 1, later))
    starts = torch.nn.functional.pad(~function(rows, 0, later, later - 1), (1, 0))
    return _Pattern(band.left, band.right, starts)


def _offsets(starts: Tensor) -> RawPacking:
    """Return the offsets of the batch's rows laid end to end, and cut where a document starts."""
    batch, length = starts.shape
    starts = torch.nn.functional.pad(starts[:, 1:], (1, 0), value=True).flatten()
    if torch.compiler.is_compiling():  # shapes are fixed, so empty sequences fill the spare places
        places = torch.arange(1, batch * length + 2, device=starts.device)
        return torch.searchsorted(starts.cumsum(0), places), None, length, None
    numbers = [*starts.nonzero()[:, 0].tolist(), batch * length]
    return offsets_on(starts.device, numbers), None, None, None


def _offsets_of_spans(spans: Spans, length: int, device: torch.device) -> RawPacking:
    """The same, with each row cut at both ends of its span."""
    cuts = {row * length + edge for row, span in enumerate(spans) for edge in (0, *span, length)}
    return offsets_on(device, sorted(cuts)), None, None, None
