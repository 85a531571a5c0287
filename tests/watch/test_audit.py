"""The audit: loud for a wrong kernel, silent for a right one, and of no effect on either."""

import json
import math
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import doubles
import hotshoe
import models
import oracle
from gate_sides import Mixer, Toy, attached, faulty_kernel
from hotshoe.observe import files
from watching import KERNEL, imported, seen

BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
OPTIONS = {
    "scale x1.05": {},
    "last key dropped": {},
    "key mask dropped": dict(key_mask=torch.arange(50).expand(6, -1) % 5 > 1),
    "mask dropped": dict(mask=torch.arange(40 * 50.0).reshape(40, 50).sin()),
    "causality dropped": dict(causal=True),
    "window dropped": dict(window_size=(5, 2)),
    "softcap dropped": dict(softcap=2.0),
    "sinks dropped": dict(sinks=torch.linspace(2, 5, 6)),
}
# FlashAttention's function, which forgets every key after the first 1,500.
FORGETFUL = KERNEL.replace(
    "    blind =", "    hidden |= torch.arange(columns) >= 1500\n    blind ="
)


def error_of(run, within=hotshoe.record):
    with within(audit=True) as log:
        run()
    seen(log)
    (receipt,) = log.receipts
    return receipt.error


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("bug", OPTIONS)
def test_each_bug_shows_and_rounding_does_not(bug, dtype):
    q, (k, v) = 2 * torch.randn(6, 40, 6, 16).to(dtype), torch.randn(2, 6, 50, 2, 16).to(dtype)
    run = partial(hotshoe.attention, q, k, v, backend="cpu", **OPTIONS[bug])
    assert 0 < error_of(run) < BOUNDS[dtype]
    with faulty_kernel(models.BUGS[bug]):
        assert error_of(run) > 0.04


def test_the_error_is_the_relative_l2_error():
    q, k, v = torch.randn(3, 1, 16, 2, 32).bfloat16()
    run, exact = partial(hotshoe.attention, q, k, v, backend="cpu"), oracle.dense(q, k, v)[0]
    assert error_of(run) == pytest.approx(float((run() - exact).norm() / exact.norm()), rel=0.1)
    with faulty_kernel(lambda call: call._replace(v=call.v * 1.25)):
        assert error_of(run) == pytest.approx(0.25, rel=0.02)


def past_1500(call):
    if call.packing is not None:
        layout = call.packing.k
        short = layout._replace(used=layout.lengths().clamp(max=1500))
        return call._replace(packing=call.packing._replace(k=short))
    return call._replace(key_mask=(torch.arange(call.k.shape[1]) < 1500).expand(len(call.k), -1))


@pytest.mark.parametrize("whose", ["hotshoe's", "stock"])
@pytest.mark.parametrize(
    "lengths",
    [
        [(2048, 2048)],
        [(8, 8)] * 100 + [(8, 1600)] + [(8, 8)] * 9,
        [(1, keys) for keys in range(1200, 1540)],
        [(1, 1499), (1, 20), (1, 1510)],
    ],
    ids=["prefill", "one long call among many", "decoding", "a little longer"],
)
def test_a_kernel_that_is_wrong_only_past_1500_keys(monkeypatch, tmp_path, whose, lengths):
    attend = partial(hotshoe.attention, backend="cpu")
    if whose == "stock":
        attend = imported(monkeypatch, tmp_path, "flash_attn", FORGETFUL).flash_attn_func
    q, k, v = torch.randn(3, 1, 2048, 1, 16)

    def run(most):
        for queries, keys in lengths:
            keys = min(keys, most)
            attend(q[:, : min(queries, keys)], k[:, :keys], v[:, :keys], causal=True)

    with faulty_kernel(past_1500):
        assert error_of(partial(run, 1500), hotshoe.watch) < 1e-5
        assert error_of(partial(run, 2048), hotshoe.watch) > 0.05


def test_the_longest_sequence_of_a_paged_call_is_sampled():
    q, (k, v), lengths = torch.randn(40, 1, 1, 16), torch.randn(2, 40, 1700, 1, 16), [9] * 40
    lengths[17] = 1700
    run = partial(hotshoe.paged_attention, q, k, v, None, lengths, backend="cpu")
    assert error_of(run) < 1e-5
    with faulty_kernel(past_1500):
        assert error_of(run) > 0.05


@pytest.mark.parametrize("within", [hotshoe.record, hotshoe.watch])
@pytest.mark.parametrize(
    "make",
    [partial(attached, "cpu"), lambda: Toy(Mixer(partial(hotshoe.attention, backend="cpu")))],
)
def test_a_limit_raises_and_names_the_module(within, make):
    toy = make()
    with within(audit=0.05) as log:
        toy.denoiser(toy(0))  # so that the next call is the fourth, which is sampled
        with (
            faulty_kernel(models.BUGS["output zero"]),
            pytest.raises(hotshoe.ConformanceError, match=r"in denoiser\.0 is off by 1 "),
        ):
            toy(0)
    assert [it.error for it in log.receipts] == [1.0]


def test_a_limit_raises_through_a_stock_op():
    with hotshoe.watch(audit=1e-4), pytest.raises(hotshoe.ConformanceError, match=r"denoiser\.0"):
        Toy(dtype=torch.bfloat16)(0)


def test_an_overflow_in_any_row_is_infinite_unless_the_inputs_were(monkeypatch, tmp_path):
    code = KERNEL.replace("    return out.to(", "    out[37, 61, 5] /= 0\n    return out.to(")
    attend = imported(monkeypatch, tmp_path, "flash_attn", code).flash_attn_func
    q = torch.randn(50, 100, 8, 8)
    assert error_of(partial(attend, q, q, q), hotshoe.watch) == math.inf
    q[37, 61] = torch.nan
    assert error_of(partial(attend, q, q, q), hotshoe.watch) < 1e-5


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("hidden", [-torch.inf, "min", -1e4, False])
def test_rows_of_padding_and_outputs_that_cancel_raise_no_alarm(dtype, hidden):
    q, k, v = torch.randn(3, 2, 2, 20, 16).to(dtype)
    visible = torch.ones(20, 20).tril().bool() & (torch.arange(20) >= 7)
    hidden = torch.finfo(dtype).min if hidden == "min" else hidden
    mask = (
        visible if hidden is False else torch.zeros(20, 20).masked_fill(~visible, hidden).to(dtype)
    )
    assert error_of(partial(sdpa, q, k, v, mask), hotshoe.watch) < BOUNDS[dtype]
    cancelling = torch.cat([v[:, :, :10], -v[:, :, :10]], 2)
    assert error_of(partial(sdpa, q * 0, k, cancelling), hotshoe.watch) < 1e-2


@pytest.mark.parametrize("queries", [3, 9, 14])
def test_sdpas_causality_aligns_the_first_query(queries):
    q, k = torch.randn(1, 2, queries, 8), torch.randn(1, 2, 9, 8)
    assert error_of(partial(sdpa, q, k, k, is_causal=True), hotshoe.watch) < 1e-5


def test_a_tagged_tensor_is_audited():
    q = torch.randn(1, 2, 9, 8).as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert error_of(partial(sdpa, q, q, q), hotshoe.watch) < 1e-5


def test_what_cannot_be_computed_again_has_no_error(monkeypatch):
    q, module = torch.randn(1, 9, 2, 8).half(), doubles.install_as(monkeypatch, "fa3-standalone")
    assert error_of(partial(hotshoe.attention, q, q, q, dropout_p=0.5)) is None
    assert error_of(partial(module.flash_attn_func, q, q, q), hotshoe.watch) > 0
    chunked = partial(module.flash_attn_func, q, q, q, attention_chunk=4)
    assert error_of(chunked, hotshoe.watch) is None
    with hotshoe.record(audit=True) as outer, hotshoe.record() as plain:
        hotshoe.attention(q, q, q)
    assert (outer.receipts[0].error > 0, plain.receipts[0].error) == (True, None)


def test_the_environment_variable(monkeypatch, tmp_path, caplog):
    q = torch.randn(1, 9, 2, 8)
    run = partial(hotshoe.attention, q, q, q, backend="cpu")
    monkeypatch.setenv("HOTSHOE_AUDIT", "1")
    with faulty_kernel(lambda call: call._replace(v=call.v / 0)):
        with hotshoe.record() as log:
            run()
        assert (log.receipts[0].error, "wrong answer" in caplog.text) == (math.inf, True)
        monkeypatch.setenv("HOTSHOE_RECEIPTS", str(tmp_path))
        run()
        (file,) = tmp_path.iterdir()
        json.loads(file.read_text(), parse_constant=pytest.fail)
        assert files.read_file(file).receipts == log.receipts
        monkeypatch.setenv("HOTSHOE_AUDIT", "0.05")
        with pytest.raises(hotshoe.ConformanceError, match="not finite"):
            run()
    monkeypatch.setenv("HOTSHOE_AUDIT", "often")
    with pytest.raises(hotshoe.InputError, match="HOTSHOE_AUDIT must be 1, 0 or"):
        run()
