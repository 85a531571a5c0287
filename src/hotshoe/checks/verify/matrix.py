"""The conformance cases, and how one of them is judged."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from hotshoe.conformance import trial
from hotshoe.conformance.trial import Lengths, Measure
from hotshoe.core.causes import described
from hotshoe.core.errors import ConformanceError, UnsupportedError
from hotshoe.core.host import detect_host
from hotshoe.core.request import Request
from hotshoe.providers.base import Kernel, Provider

Status = Literal["passed", "refused", "wrong", "crashed"]

# Several tiles with a ragged end. The pack has sequences of one token, and of none on each side.
_USUAL = Lengths((150, 67, 1, 0, 5), (200, 40, 77, 9, 0))
_MORE_QUERIES = Lengths((200,), (70,))
_DECODING = Lengths((1, 1, 1), (1100, 20, 1))  # enough keys for a kernel to split them
_DECODING_WITH_A_GAP = Lengths((1, 0, 1), (300, 20, 1))
_VIEWS = _USUAL._replace(layouts=("fused", "cache", "fused"))
_OTHER_VIEWS = _USUAL._replace(layouts=("cache", "fused", "cache"))
_CACHED_DECODING = _DECODING._replace(layouts=("fused", "cache", "cache"))
_HALF_TILE = Lengths((192,), (320,))  # cuDNN's backward pass has had faults at 64 past a tile
# Two atomic additions commute, so the order of a sum shows only over many tiles of keys.
_MANY_TILES = Lengths((260,), (2200,))
_REPEATS = 5
_GQA = dict(heads=8, kv_heads=2)
_HIDDEN_NAN, _VISIBLE_NAN = "hidden NaN", "visible NaN"

# A case that names no dtype takes the first of these that is not refused. A V100 has no bfloat16.
_DTYPES = ("bfloat16", "float16", "float32")

# Each has 4 heads of 64, but for the fields that it names. Its bfloat16 fields follow its dtype.
_FEATURES: dict[str, tuple[dict[str, Any], Lengths]] = {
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
    "softcap": (dict(softcap=trial.SOFTCAP, softmax_scale=0.25), _USUAL),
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
    f"{_HIDDEN_NAN}, key_mask": (dict(key_mask=True), _USUAL),
    f"{_HIDDEN_NAN}, packed": (dict(packed=True), _USUAL),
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

    @property
    def hides_nan(self) -> bool:
        return self.feature.startswith(_HIDDEN_NAN)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.fields["dtype"],) if "dtype" in self.fields else _DTYPES

    def request(self, device: str, dtype: str) -> Request:
        following = [name for name, value in self.fields.items() if value == _DTYPES[0]]
        fields: dict[str, Any] = self.fields | dict.fromkeys(following, dtype)
        return Request(device, dtype, 4, 4, 64, 64)._replace(**fields)


CASES = (
    *(Case(name, "forward", *rest) for name, rest in _FEATURES.items()),
    Case(_VISIBLE_NAN, "forward", {}, Lengths((5,), (3,))),
    *(
        Case(name, "backward", {**fields, "gradients": True}, lengths)
        for name, (fields, lengths) in _FEATURES.items()
    ),
    *(Case(name, "backward", *rest) for name, rest in _BACKWARD_ONLY.items()),
)


@dataclass(frozen=True)
class Outcome:
    feature: str
    direction: str
    status: Status
    required: bool
    dtype: str | None = None  # None where no call returned or raised
    detail: str = ""
    errors: dict[str, float | None] = field(default_factory=dict)  # None is NaN or infinite
    tolerances: dict[str, float] = field(default_factory=dict)

    @property
    def holds(self) -> bool:
        return self.status in ("passed", "refused") or (
            self.status == "wrong" and not self.required
        )


def outcome_of(case: Case, status: Status, detail: str, *measures: Measure) -> Outcome:
    errors = {it.quantity: it.error if it.error < torch.inf else None for it in measures}
    tolerances = {it.quantity: it.tolerance for it in measures}
    return Outcome(case.feature, case.direction, status, True, None, detail, errors, tolerances)


def judge(provider: Provider, case: Case, device: str) -> Outcome:
    outcomes = (
        replace(_outcome(provider.load(), case, case.request(device, dtype)), dtype=dtype)
        for dtype in case.dtypes
    )
    outcome = next(outcomes)
    if outcome.status == "refused":
        outcome = next((it for it in outcomes if it.status != "refused"), outcome)
    # Only hotshoe's own kernels promise that a hidden NaN stays hidden.
    return replace(outcome, required=provider.embedded or not case.hides_nan)


def _outcome(kernel: Kernel, case: Case, request: Request) -> Outcome:
    if reasons := dict.fromkeys(
        kernel.capabilities.unsupported_reasons(request, detect_host(request.device))
    ):
        return outcome_of(case, "refused", "; ".join(reason.message for reason in reasons))
    try:
        measures = _measures(kernel, case, request)
    except (UnsupportedError, ConformanceError) as error:
        status: Status = "refused" if isinstance(error, UnsupportedError) else "wrong"
        return outcome_of(case, status, "; ".join(reason.message for reason in error.reasons))
    except Exception as error:
        status = "refused" if trial.is_honest_refusal(error) else "crashed"
        return outcome_of(case, status, described(error))
    faults = [str(measure) for measure in measures if not measure.holds]
    return outcome_of(case, "wrong" if faults else "passed", "; ".join(faults), *measures)


def _measures(kernel: Kernel, case: Case, request: Request) -> list[Measure]:
    call = trial.case(request, case.lengths)
    if case.feature == _VISIBLE_NAN:
        call.q[0, 0] = torch.nan
    if case.hides_nan:
        without_queries = slice(sum(_USUAL.keys[:3]), None)  # the keys of the fourth sequence
        hidden = without_queries if call.key_mask is None else ~call.key_mask
        with torch.no_grad():
            call.k[hidden] = call.v[hidden] = torch.nan
    measures = trial.measured(kernel, request, call)
    if request.deterministic:
        first, *repeats = (trial.results(kernel, request, call, kernel) for _ in range(_REPEATS))
        change = max(
            trial.distance(first[name], repeat[name].cpu().double())
            for repeat in repeats
            for name in first
        )
        measures.append(Measure("a repeat", change, 0.0))
    return measures
