"""The cases of `hotshoe verify`, and how each is judged. Result files store the cases' names."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from hotshoe.conformance.cases import Lengths, fitted, plain_request, sample_call, several_blocks
from hotshoe.conformance.comparison import Measure, classify, compare, distance, results
from hotshoe.core.causes import error_line
from hotshoe.core.errors import ConformanceError, UnsupportedError
from hotshoe.core.host import detect_host
from hotshoe.core.options import OPTIONS
from hotshoe.core.request import Request
from hotshoe.providers.base import Kernel, Provider

# Several tiles with a ragged end. The pack has sequences of one token, and of none on each side.
_USUAL = Lengths((150, 67, 1, 0, 5), (200, 40, 77, 9, 0))
_MORE_QUERIES = Lengths((200,), (70,))
_DECODING = Lengths((1, 1, 1), (1100, 20, 1))  # enough keys for a kernel to split them
_DECODING_WITH_A_GAP = Lengths((1, 0, 1), (300, 20, 1))
_VIEWS = _USUAL._replace(strides=("fused", "cache", "fused"))
_OTHER_VIEWS = _USUAL._replace(strides=("cache", "fused", "cache"))
_CACHED_DECODING = _DECODING._replace(strides=("fused", "cache", "cache"))
_HALF_TILE = Lengths((192,), (320,))  # cuDNN's backward pass has had faults at 64 past a tile
# Two atomic additions commute, so the order of a sum shows only over many tiles of keys.
_MANY_TILES = Lengths((260,), (2200,))
_BLOCKS = (256, 128)  # every kernel that takes a block mask takes this size
_IN_BLOCKS, _IN_SHARED_BLOCKS = several_blocks(_BLOCKS), several_blocks(_BLOCKS, shares_blocks=True)
_REPEATS = 5
_GQA = dict(heads=8, kv_heads=2)
_PAGED = dict(paged=True, causal=True, **_GQA)
_DROPOUT = OPTIONS["dropout_p"].sample

# A case that names no dtype takes the first of these that is not refused. A V100 has no bfloat16.
_DTYPES = ("bfloat16", "float16", "float32")

# Each row has the fields that differ from `plain_request`'s, the lengths, and where it puts a NaN.
# A field whose value is "bfloat16" takes the dtype in which the case runs.
_BOTH_DIRECTIONS: dict[str, tuple[Any, ...]] = {
    "plain": ({}, _USUAL),
    "float16": (dict(dtype="float16"), _USUAL),
    "float32": (dict(dtype="float32"), _USUAL),
    "head size 128": (dict(head_dim=128, value_dim=128), _USUAL),
    "head size 256": (dict(head_dim=256, value_dim=256), _USUAL),
    "head sizes 192 and 128": (dict(head_dim=192, value_dim=128), _USUAL),
    "GQA": (_GQA, _USUAL),
    "softmax_scale": (dict(softmax_scale=0.2), _USUAL),
    "negative softmax_scale": (dict(softmax_scale=-0.2, causal=True), _USUAL),
    "causal": (dict(causal=True), _USUAL),
    "causal window": (dict(causal=True, window_size=(20, -1)), _USUAL),
    "two-sided window": (dict(window_size=(20, 5)), _USUAL),
    "left window, more queries": (dict(window_size=(20, -1)), _MORE_QUERIES),
    "softcap": (dict(softcap=OPTIONS["softcap"].sample, softmax_scale=0.25), _USUAL),
    "sinks": (dict(sinks="bfloat16"), _USUAL),
    "key_mask": (dict(key_mask=True), _USUAL),
    "causal key_mask": (dict(key_mask=True, causal=True), _USUAL),
    "bool mask": (dict(mask="bool"), _USUAL),
    "float mask": (dict(mask="bfloat16"), _USUAL),
    "LSE": (dict(return_lse=True), _USUAL),
    "LSE of empty rows": (dict(return_lse=True, causal=True), _MORE_QUERIES),
    "LSE with sinks": (dict(return_lse=True, causal=True, sinks="bfloat16"), _MORE_QUERIES),
    "deterministic": (dict(deterministic=True, causal=True), _MANY_TILES),
    "strided views": (dict(causal=True, **_GQA), _VIEWS),
    "strided views, heads first": ({}, _OTHER_VIEWS),
    "packed strided views": (dict(packed=True, causal=True, **_GQA), _VIEWS),
    "decoding from a cache's view": (dict(causal=True, **_GQA), _CACHED_DECODING),
    "key_mask, half a tile": (dict(key_mask=True), _HALF_TILE),
    "packed": (dict(packed=True), _USUAL),
    "packed GQA, LSE": (dict(packed=True, return_lse=True, **_GQA), _USUAL),
    "packed causal GQA, LSE": (dict(packed=True, causal=True, return_lse=True, **_GQA), _USUAL),
    "decoding, LSE": (dict(causal=True, return_lse=True, **_GQA), _DECODING),
    "packed decoding": (dict(packed=True, causal=True, **_GQA), _DECODING),
    "packed decoding, LSE": (dict(packed=True, return_lse=True, **_GQA), _DECODING),
    "packed decoding, a gap": (dict(packed=True, causal=True, **_GQA), _DECODING_WITH_A_GAP),
    "dropout": (dict(dropout_p=_DROPOUT, return_lse=True), _USUAL),
    "dropout, causal key_mask": (dict(dropout_p=_DROPOUT, key_mask=True, causal=True), _USUAL),
    "packed dropout": (dict(dropout_p=_DROPOUT, packed=True, causal=True, **_GQA), _USUAL),
    "ALiBi, LSE": (dict(alibi_slopes=True, return_lse=True), _USUAL),
    "packed causal ALiBi": (dict(alibi_slopes=True, packed=True, causal=True, **_GQA), _USUAL),
    "blocks of 64": (dict(block_mask=(64, 64)), _USUAL),
    "blocks of 128, shared": (dict(block_mask=(128, 128), **_GQA), _IN_SHARED_BLOCKS),
    "blocks, GQA, LSE": (dict(block_mask=_BLOCKS, return_lse=True, **_GQA), _IN_BLOCKS),
    "blocks, causal window": (dict(block_mask=_BLOCKS, window_size=(300, 0)), _IN_BLOCKS),
    "blocks, decoding": (dict(block_mask=_BLOCKS, causal=True, **_GQA), _DECODING),
    "odd blocks, key_mask": (dict(block_mask=(24, 50), key_mask=True), _USUAL),
    "hidden NaN, key_mask": (dict(key_mask=True), _USUAL, "hidden"),
    "hidden NaN, packed": (dict(packed=True), _USUAL, "hidden"),
}
_FORWARD_ONLY: dict[str, tuple[Any, ...]] = {
    "visible NaN": ({}, Lengths((5,), (3,)), "visible"),
    "pages of 1": (dict(**_PAGED, page_size=1), _USUAL),
    "pages of 16, LSE": (dict(**_PAGED, page_size=16, return_lse=True), _USUAL),
    "pages of 256, decoding": (dict(**_PAGED, page_size=256), _DECODING),
    "pages of 256, ALiBi": (dict(**_PAGED, page_size=256, alibi_slopes=True), _CACHED_DECODING),
    "one page each, LSE": (dict(**_PAGED, return_lse=True), _USUAL),
}
_BACKWARD_ONLY: dict[str, tuple[dict[str, Any], Lengths]] = {
    "gradient of sinks": (dict(sinks="bfloat16", sink_gradients=True, gradients=True), _USUAL),
    "gradient of mask": (dict(mask="bfloat16", mask_gradients=True, gradients=True), _USUAL),
    "from a given LSE": (dict(external_backward=True, packed=True, causal=True, **_GQA), _USUAL),
}


class Case(NamedTuple):
    feature: str
    direction: Literal["forward", "backward"]
    fields: dict[str, Any]
    lengths: Lengths
    nan: Literal["hidden", "visible"] | None = None  # in keys that no query sees, or in a query

    def requests(self, device: str) -> list[Request]:
        """The case's request in each dtype that it may run in, the preferred one first."""
        following = [name for name, value in self.fields.items() if value == "bfloat16"]
        return [
            plain_request(device, **self.fields | dict.fromkeys(["dtype", *following], dtype))
            for dtype in ([self.fields["dtype"]] if "dtype" in self.fields else _DTYPES)
        ]


CASES = (
    *(Case(name, "forward", *row) for name, row in (_BOTH_DIRECTIONS | _FORWARD_ONLY).items()),
    *(
        Case(name, "backward", {**fields, "gradients": True}, *rest)
        for name, (fields, *rest) in _BOTH_DIRECTIONS.items()
    ),
    *(Case(name, "backward", *row) for name, row in _BACKWARD_ONLY.items()),
)


@dataclass(frozen=True)
class Outcome:
    """The result of one case, as `hotshoe verify --json` prints it."""

    feature: str
    direction: str
    status: Literal["passed", "refused", "wrong", "crashed"]
    required: bool  # if not, the provider never promised a right answer to this case
    dtype: str | None = None  # None where no call returned or raised
    detail: str = ""
    errors: dict[str, float | None] = field(default_factory=dict)  # None is NaN or infinite
    tolerances: dict[str, float] = field(default_factory=dict)

    @property
    def holds(self) -> bool:
        return self.status != "crashed" and not (self.status == "wrong" and self.required)


def judge(provider: Provider, case: Case, device: str) -> Outcome:
    """Runs the case in the first dtype that the provider does not refuse."""
    outcomes = (_outcome(provider, case, request) for request in case.requests(device))
    outcome = next(outcomes)
    if outcome.status == "refused":
        return next((it for it in outcomes if it.status != "refused"), outcome)
    return outcome


def _outcome(provider: Provider, case: Case, request: Request) -> Outcome:
    # Only hotshoe's own kernels promise that a hidden NaN stays hidden.
    required, kernel = provider.embedded or case.nan != "hidden", provider.load()
    outcome = Outcome(case.feature, case.direction, "refused", required, request.dtype)
    reasons = kernel.capabilities.unsupported_reasons(request, detect_host(request.device))
    if messages := [reason.message for reason in dict.fromkeys(reasons)]:
        return replace(outcome, detail="; ".join(messages))
    try:
        measures = _measures(kernel, case, request)
    except Exception as error:
        kind, detail = classify(error), error_line(error)
        if isinstance(error, (UnsupportedError, ConformanceError)):
            detail = "; ".join(reason.message for reason in error.reasons)
        status = kind if kind == "refused" or kind == "wrong" else "crashed"
        return replace(outcome, status=status, detail=detail)
    faults = [str(measure) for measure in measures if not measure.holds]
    return replace(
        outcome,
        status="wrong" if faults else "passed",
        detail="; ".join(faults),
        errors={it.quantity: it.error if it.error < torch.inf else None for it in measures},
        tolerances={it.quantity: it.tolerance for it in measures},
    )


def _measures(kernel: Kernel, case: Case, request: Request) -> list[Measure]:
    lengths = fitted(kernel, request, case.lengths)
    call = sample_call(request, lengths)
    if case.nan == "visible":
        call.q[0, 0] = torch.nan
    if case.nan == "hidden":
        without_queries = slice(sum(lengths.keys[:3]), None)  # the keys of the fourth sequence
        hidden = without_queries if call.key_mask is None else ~call.key_mask
        with torch.no_grad():
            call.k[hidden] = call.v[hidden] = torch.nan
    measures = compare(kernel, request, call)
    if request.deterministic:
        first, *rest = (
            results(kernel, request, call, kernel.lse_gradient) for _ in range(_REPEATS)
        )
        change = max(distance(first[name], repeat[name]) for repeat in rest for name in first)
        measures.append(Measure("a repeat", change, 0.0))
    return measures
