"""The calls that are timed, and how much work each is."""

import functools
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hotshoe
from hotshoe.core.call import Call, checked_call
from hotshoe.core.errors import InputError
from hotshoe.core.pages import RawPages

_MOST_ELEMENTS = 2**31
_SPARSITY = 8  # one block in this many is visible


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool = False
    window: int | None = None  # how many keys a query sees, up to its own; implies causal
    sinks: bool = False
    hole: tuple[int, int] | None = None  # keys that the last sequence's key mask hides
    packed: tuple[int, ...] = ()  # lengths, in place of batch, queries and keys
    padding: int = 0  # keys that the first sequence's key mask hides, from the left
    bias: bool = False  # a float mask that the batch shares
    lse: bool = False
    raw_offsets: bool = False  # a tensor and `max_seqlen_q`, in place of `Offsets`
    dropout_p: float = 0.0
    alibi: bool = False
    page_size: int = 0  # of a cache whose pages are shuffled
    blocks: int = 0  # their size. Each head's query blocks see a random eighth of the key blocks

    def __str__(self) -> str:
        return self.name

    @property
    def description(self) -> str:
        lengths = f"{self.queries}x{self.keys}"
        if self.packed:
            lengths = f"{min(self.packed)}..{max(self.packed)}"
        extras = {
            "packed": self.packed,
            "causal": self.causal,
            f"window={self.window}": self.window,
            "sinks": self.sinks,
            "hole": self.hole,
            f"padding={self.padding}": self.padding,
            "bias": self.bias,
            "lse": self.lse,
            "raw offsets": self.raw_offsets,
            f"dropout={self.dropout_p}": self.dropout_p,
            "alibi": self.alibi,
            f"pages={self.page_size}": self.page_size,
            f"blocks={self.blocks}": self.blocks,
        }
        words = [f"{self.batch}", f"{self.heads}/{self.kv_heads}", lengths, f"{self.head_dim}"]
        return ",".join([*words, *(word for word, present in extras.items() if present)])

    @property
    def plain(self) -> "Shape":
        """The same call without dropout, ALiBi, pages or blocks, which shows their effect."""
        return replace(self, dropout_p=0.0, alibi=False, page_size=0, blocks=0)

    @property
    def key_blocks(self) -> tuple[int, int]:
        """How many key blocks a query sees, and how many there are."""
        count = -(-self.keys // self.blocks)
        return -(-count // _SPARSITY), count

    @property
    def hidden_keys(self) -> int:
        return self.padding + (self.hole[1] - self.hole[0] if self.hole else 0)

    @property
    def operations(self) -> int:
        """The forward pass's operations. Only visible pairs count, and a multiply-add is two."""
        if self.packed:
            pairs = sum(length * length for length in self.packed)
        elif self.blocks:  # on average, if the last block is short
            seen, count = self.key_blocks
            pairs = self.batch * self.queries * self.keys * seen // count
        elif self.causal or self.window:
            reach = range(max(self.keys - self.queries, 0) + 1, self.keys + 1)
            pairs = self.batch * sum(min(keys, self.window or keys) for keys in reach)
        else:
            pairs = self.queries * (self.batch * self.keys - self.hidden_keys)
        return 4 * pairs * self.heads * self.head_dim

    @property
    def elements(self) -> int:
        """The number of elements in q, k, v and the output."""
        queries, keys = (sum(self.packed) or self.batch * n for n in (self.queries, self.keys))
        return 2 * self.head_dim * (queries * self.heads + keys * self.kv_heads)

    @property
    def elements_touched(self) -> int:
        """`elements`, less the keys and values that no query sees."""
        unseen = self.hidden_keys
        if self.window:
            unseen += self.batch * max(self.keys - self.queries - self.window + 1, 0)
        return self.elements - 2 * self.head_dim * self.kv_heads * unseen

    def inputs(self, dtype: torch.dtype, device: str = "cpu") -> "Inputs":
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, device=device, dtype=dtype)

        def tokens(length: int, heads: int) -> Tensor:
            leading = (sum(self.packed),) if self.packed else (self.batch, length)
            return normal(*leading, heads, self.head_dim)

        options: dict[str, Any] = {}
        if self.causal:
            options["causal"] = True
        if self.window:
            options["window_size"] = (self.window - 1, 0)
        if self.sinks:
            options["sinks"] = normal(self.heads)
        if self.hidden_keys:
            options["key_mask"] = torch.ones(self.batch, self.keys, dtype=torch.bool, device=device)
            options["key_mask"][-1, slice(*self.hole or (0,))] = False
            options["key_mask"][0, : self.padding] = False
        if self.bias:
            options["mask"] = normal(1, self.heads, self.queries, self.keys)
        if self.lse:
            options["return_lse"] = True
        if self.dropout_p:
            options["dropout_p"] = self.dropout_p
        if self.alibi:  # the slopes of its paper
            heads = torch.arange(1, self.heads + 1, device=device)
            options["alibi_slopes"] = 2 ** (-8 * heads / self.heads)
        if self.blocks:
            (seen, count), rows = self.key_blocks, -(-self.queries // self.blocks)
            ranks = normal(self.batch, self.heads, rows, count).argsort(-1)
            options["block_mask"] = hotshoe.Blocks(ranks < seen, self.blocks)
        if self.packed:
            options["cu_seqlens_q"] = offsets = hotshoe.Offsets([0, *accumulate(self.packed)])
            if self.raw_offsets:
                options["cu_seqlens_q"] = offsets.cu_seqlens.to(device)
                options["max_seqlen_q"] = offsets.max_seqlen
        q = tokens(self.queries, self.heads)
        k, v = (tokens(self.keys, self.kv_heads) for _ in "kv")
        return Inputs(self, q, k, v, options)


@dataclass(frozen=True)
class Inputs:
    """Seeded tensors for a shape, and the keyword arguments of its call."""

    shape: Shape
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]

    def bound(self, backend: str) -> Callable[[], Tensor]:
        """The public call, with all its arguments bound."""
        attend: Callable[..., Any] = functools.partial(hotshoe.attention, self.q, self.k, self.v)
        if self.shape.packed:
            attend = functools.partial(hotshoe.varlen_attention, self.q, self.k, self.v)
        elif self.shape.page_size:
            given = self.q, *self._paged
            attend = functools.partial(
                hotshoe.paged_attention, *given, max_seqlen_k=self.shape.keys
            )
        run = functools.partial(attend, backend=backend, **self.options)
        return (lambda: run()[0]) if self.shape.lse else run

    def call(self) -> Call:
        """The call in the form that providers receive."""
        if self.shape.page_size:
            k, v, table, lengths = self._paged
            return checked_call(self.q, k, v, RawPages(table, lengths), **self.options)
        options = dict(self.options)
        starts, longest = options.pop("cu_seqlens_q", None), options.pop("max_seqlen_q", None)
        offsets = None if starts is None else (starts, None, longest, None)
        return checked_call(self.q, self.k, self.v, offsets, **options)

    def without(self, *names: str) -> "Inputs":
        return replace(self, options={n: v for n, v in self.options.items() if n not in names})

    def unpaged(self) -> "Inputs":
        return replace(self, shape=replace(self.shape, page_size=0))

    @functools.cached_property
    def _paged(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """K and V in shuffled pages, their table and their lengths."""
        (batch, keys), size = self.k.shape[:2], self.shape.page_size
        order = torch.randperm(batch * -(-keys // size), generator=torch.Generator().manual_seed(0))
        order = order.to(self.k.device)
        k, v = (
            pad(it, (0, 0, 0, 0, 0, -keys % size)).view(-1, size, *it.shape[2:])[order]
            for it in (self.k, self.v)
        )
        table = order.argsort().view(batch, -1).int()
        return k, v, table, table.new_full((batch,), keys)


# Evenly spread from 16 to 512, in a scrambled order.
_PACKED_LENGTHS = tuple(16 + (n * 37 % 64) * 496 // 63 for n in range(64))

SHAPES = {
    shape.name: shape
    for shape in (
        Shape("dit", 1, 4, 4, 4096, 4096, 128),
        Shape("unet", 1, 10, 10, 1024, 1024, 64),
        Shape("cross", 1, 12, 12, 4096, 512, 128),
        Shape("vit", 8, 12, 12, 197, 197, 64),
        Shape("prefill", 1, 8, 2, 2048, 2048, 128, causal=True),
        Shape("decode", 8, 32, 8, 1, 4096, 128),
        Shape("decode-one", 1, 8, 1, 1, 262144, 128),
        Shape("packed", 64, 12, 12, 0, 0, 64, packed=_PACKED_LENGTHS),
        Shape("window", 1, 16, 2, 4096, 4096, 64, window=128, sinks=True),
        Shape("holes", 2, 8, 8, 1152, 1152, 128, hole=(32, 128)),
        Shape("vae", 1, 1, 1, 4096, 4096, 512),
        Shape("tiny", 1, 1, 1, 16, 16, 64),
        Shape("one-query", 1, 1, 1, 1, 64, 64),
    )
}

# Short calls, in which the work around a kernel shows. They are timed only when named.
SHORT_SHAPES = {
    shape.name: shape
    for shape in (
        Shape("short", 4, 8, 2, 128, 128, 64, causal=True),
        Shape("short-lse", 4, 8, 2, 128, 128, 64, causal=True, lse=True),
        Shape("short-bias", 4, 8, 8, 128, 128, 64, bias=True),
        Shape("short-pack", 4, 8, 8, 0, 0, 64, packed=(16, 128, 40, 90)),
        Shape("short-raw-pack", 4, 8, 8, 0, 0, 64, packed=(16, 128, 40, 90), raw_offsets=True),
        Shape("short-padded", 4, 8, 2, 1, 2048, 64, padding=700),
    )
}

# Calls with a block mask. They too are timed only when named, since their dense twins are long.
BLOCK_SHAPES = {
    name: Shape(name, 1, heads, heads, tokens, tokens, 128, blocks=size)
    for heads, tokens in ((4, 8192), (2, 32768))
    for size in (64, 128)
    for name in [f"blocks-{size}-{tokens // 1024}k"]
}

# The shapes whose geometric mean is reported.
HEADLINE = ("dit", "unet", "cross", "vit", "prefill", "decode")

_SIZE = r"([1-9]\d{0,9})"
_OWN_SHAPE = re.compile(
    rf"{_SIZE},{_SIZE}(?:/{_SIZE})?,{_SIZE}(?:x{_SIZE})?,{_SIZE}(,causal)?(?:,window={_SIZE})?"
)
_EXTRAS = re.compile(
    r"(.*?)(?:,dropout=(0\.\d{1,9})|(,alibi)|,pages=([1-9]\d{0,4})|,blocks=([1-9]\d{0,4})){0,4}"
)


def parse_shape(text: str) -> Shape:
    """Reads a shape, which may end with `[,dropout=P][,alibi][,pages=N]` or `,blocks=N`."""
    text = "".join(text.lower().split())
    base, dropout_p, alibi, page_size, blocks = _EXTRAS.fullmatch(text).groups()  # type: ignore[union-attr]
    shape = _parse_plain_shape(base)
    shape = replace(
        shape, name=text, blocks=int(blocks or shape.blocks),
        dropout_p=float(dropout_p or 0), alibi=bool(alibi), page_size=int(page_size or 0),
    )  # fmt: skip
    if (alibi or page_size) and (shape.packed or shape.hidden_keys or shape.bias):
        raise InputError(f"--shape {text}: alibi and pages take a dense shape without masks")
    if page_size and dropout_p:
        raise InputError(f"--shape {text}: a paged call has no dropout")
    if shape.blocks and replace(shape, blocks=0) != Shape(*astuple(shape)[:7]):
        raise InputError(f"--shape {text}: blocks take a dense shape with no other option")
    if shape.blocks and shape.operations // shape.head_dim > _MOST_ELEMENTS * shape.blocks**2:
        raise InputError(f"--shape {text} has too many blocks for one map")
    return shape


def _parse_plain_shape(text: str) -> Shape:
    """Reads a name, or `batch,heads[/kv_heads],queries[xkeys],head_size[,causal][,window=N]`."""
    named = SHAPES | SHORT_SHAPES | BLOCK_SHAPES
    if text in named:
        return named[text]
    match = _OWN_SHAPE.fullmatch(text)
    if match is None:
        raise InputError(
            f"--shape {text[:80]!r} is neither one of {', '.join(named)}, nor of the form "
            f"batch,heads[/kv_heads],queries[xkeys],head_size[,causal][,window=N]; "
            f"either may end with [,dropout=P][,alibi][,pages=N] or ,blocks=N"
        )
    batch, heads, kv_heads, queries, keys, head_dim, causal, window = match.groups()
    lengths = int(queries), int(keys or queries)
    sizes = int(batch), int(heads), int(kv_heads or heads), *lengths, int(head_dim)
    shape = Shape(text, *sizes, causal=bool(causal), window=int(window) if window else None)
    if shape.heads % shape.kv_heads:
        raise InputError(f"--shape {text}: {heads} heads are no multiple of {kv_heads} KV heads")
    if shape.elements > _MOST_ELEMENTS:
        raise InputError(f"--shape {text} has {shape.elements} elements; the limit is 2**31")
    return shape
