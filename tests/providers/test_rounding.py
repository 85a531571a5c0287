"""The first-use check and `verify` pass an approximate kernel's rounding, and fail its bugs."""

import pytest
import torch

import hotshoe
import quantising
from comparing import codes
from hotshoe.conformance import matrix
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.options import features
from hotshoe.providers.base import Kernel, Provider
from hotshoe.providers.registry import PROVIDERS

SCHEMES = {"int8": (quantising.int8_attention, 0.02), "fp8": (quantising.fp8_attention, 0.07)}
FEATURES = "packed gqa causal window softcap sinks key_mask bool_mask float_mask lse value_dim"
OPTIONS = ("causal", "window_size", "softcap", "sinks", "key_mask", "mask")


class Emulated(Kernel):
    """`fault` changes each sequence's arguments. It leaves LSE as right as they allow."""

    build = "emulated"

    def __init__(self, scheme, fault=lambda given: None):
        self._attention, error = SCHEMES[scheme]
        limits = Capabilities(("cpu",), ("bfloat16", "float16"), features(FEATURES))
        self._fault, self.capabilities = fault, limits.approximate(error)
        self.longest = []

    def forward(self, call):
        self.longest.append(call.longest())
        outs, lses = zip(*map(self._sequence, call.sequences()), strict=True)
        if call.packing is None:
            out, lse = torch.cat(outs), torch.cat(lses)
        else:
            out, lse = torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]
        return out.to(call.q.dtype), lse.float() if call.return_lse else None

    def _sequence(self, call):
        if not all(call.longest()):
            return call.empty_out().zero_().double(), call.empty_lse().fill_(-torch.inf).double()
        given = {name: getattr(call, name) for name in ("q", "k", "v", *OPTIONS)}
        given["softmax_scale"] = call.scale()
        if call.key_mask is not None:
            given |= {it: given[it].where(call.key_mask[..., None, None], 0) for it in "kv"}
        self._fault(given)
        return self._attention(**given)


def install(monkeypatch, kernel):
    monkeypatch.setitem(PROVIDERS, "sage", Provider("sage", kernel.capabilities, lambda: kernel))
    return PROVIDERS["sage"]


def attend(heads=4, kv_heads=2, size=64, **options):
    q, k = (torch.randn(2, 40, it, size).bfloat16() for it in (heads, kv_heads))
    with hotshoe.record() as log:
        hotshoe.attention(q, k, k, backend="sage", **options)
    assert [(it.provider, it.approximate) for it in log.receipts] == [("sage", True)]


def without_key(pick):
    def fault(given):
        keys = given["k"].shape[1]
        shown = torch.arange(keys)[None] != pick(keys)
        given["key_mask"] = shown if given["key_mask"] is None else shown & given["key_mask"]

    return fault


def scaled(factor):
    return lambda given: given.update(softmax_scale=given["softmax_scale"] * factor)


def ignoring(name):
    return lambda given: given.update({name: None})


def with_padding(given):
    """The keys that fill the last tile of 64 get a score of 0."""
    padding = (0, 0, 0, 0, 0, -given["k"].shape[1] % 64)
    given |= {it: torch.nn.functional.pad(given[it], padding) for it in "kv"}


def overwriting_k(given):
    given["k"].sub_(given["k"].mean(1, keepdim=True))


PADDED = dict(key_mask=torch.arange(40) >= torch.tensor([[0], [7]]))
BAND = dict(causal=True, window_size=(9, 0))
FAULTS = {
    "the last key is dropped": (without_key(lambda keys: keys - 1), {}, "output"),
    "the first key is dropped": (without_key(lambda keys: 0), {}, "output"),
    "a key in the fifth tile is dropped": (without_key(lambda keys: 256), {}, "output"),
    "the last key is dropped, causally": (
        without_key(lambda keys: keys - 1), dict(causal=True), "output",
    ),
    "the scale is 5% up": (scaled(1.05), {}, "output"),
    "the scale is 5% down": (scaled(0.95), dict(causal=True), "output"),
    "the scale is 5% up, under a cap": (scaled(1.05), dict(softcap=30.0), "output"),
    "the scale is ignored": (ignoring("softmax_scale"), dict(softmax_scale=0.13), "softmax-scale"),
    "a bool mask is ignored": (ignoring("mask"), dict(mask=torch.ones(40, 40).bool()), "bool-mask"),
    "a float mask is ignored": (
        ignoring("mask"), dict(mask=torch.zeros(40, 40).bfloat16()), "float-mask",
    ),
    "a float mask is in base 2": (
        lambda it: it["mask"] is None or it.update(mask=it["mask"] * 0.693),
        dict(mask=torch.zeros(40, 40).bfloat16()), "float-mask",
    ),
    "key_mask is ignored": (ignoring("key_mask"), PADDED, "key-mask"),
    "causal is ignored": (ignoring("causal"), dict(causal=True), "causal"),
    "causal shows one more key": (
        lambda it: it["causal"] and it.update(causal=False, window_size=(-1, 1)),
        dict(causal=True), "causal",
    ),
    "a long window is one key short": (
        lambda it: it["window_size"][0] > 9 and it.update(window_size=(149, 0)), BAND, "window",
    ),
    "softcap is ignored": (ignoring("softcap"), dict(softcap=30.0), "softcap"),
    "sinks are ignored": (ignoring("sinks"), dict(sinks=torch.zeros(4)), "sinks"),
    "padding has weight": (with_padding, {}, "output"),
    "k is overwritten": (overwriting_k, {}, "output"),
}  # fmt: skip


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_bug_fails_the_check_that_rounding_passes(monkeypatch, scheme, fault):
    change, options, code = FAULTS[fault]
    install(monkeypatch, Emulated(scheme))
    attend(**options)
    hotshoe.selection.choice.forget()
    install(monkeypatch, Emulated(scheme, change))
    with pytest.raises(hotshoe.ConformanceError, match="failed its first-use check") as caught:
        attend(**options)
    assert codes(caught) == {f"wrong-{code}"}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("geometry", [(1, 1, 16), (2, 2, 32), (8, 1, 128), (3, 3, 256)], ids=str)
def test_any_geometry_tells_a_wrong_scale_from_rounding(monkeypatch, scheme, geometry):
    install(monkeypatch, Emulated(scheme))
    attend(*geometry, return_lse=True)
    hotshoe.selection.choice.forget()
    install(monkeypatch, Emulated(scheme, scaled(1.05)))
    with pytest.raises(hotshoe.ConformanceError):
        attend(*geometry)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_verify_passes_rounding_and_finds_a_wrong_scale_in_each_case(monkeypatch, scheme):
    cases = [it for it in matrix.CASES if it.direction == "forward" and it.nan != "visible"]
    cases = [it for it in cases if it.feature != "packed decoding, a gap"]  # it has too few rows
    for fault, status in ((scaled(1), "passed"), (scaled(1.05), "wrong")):
        provider = install(monkeypatch, Emulated(scheme, fault))
        outcomes = [matrix.judge(provider, case, "cpu") for case in cases]
        assert [it for it in outcomes if it.status not in (status, "refused")] == []
        assert sum(it.status == status for it in outcomes) >= 30


def test_every_case_but_decoding_is_long_enough_to_quantise(monkeypatch):
    provider = install(monkeypatch, kernel := Emulated("int8"))
    attend(causal=True)
    for case in matrix.CASES:
        matrix.judge(provider, case, "cpu")
    assert min(min(it) for it in kernel.longest if it[0] > 2 and it != (40, 40)) >= 64


def test_a_call_that_the_kernel_says_is_exact_gets_the_exact_tolerance(monkeypatch):
    install(monkeypatch, kernel := Emulated("fp8"))
    kernel.why_exact = lambda request, queries, keys: "decoding" if queries <= 2 else None
    with pytest.raises(hotshoe.ConformanceError, match=r"where 0\.02 is allowed"):
        attend()
