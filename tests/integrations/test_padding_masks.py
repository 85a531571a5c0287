"""A model's own padding mask, on providers that take none."""

import itertools
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as stock_sdpa

import counting
import doubles
import hotshoe
import models
from architectures import of_diffusers
from hotshoe import _torch

REAL = torch.arange(9) < torch.tensor([[9], [4]])
NOTHING = REAL & torch.tensor([[True], [False]])
HOLE = REAL.roll(7, 1)
LOWEST = torch.finfo(torch.float32).min
PIPELINE_MODELS = [
    "UNet2DConditionModel", "PixArtTransformer2DModel", "SanaTransformer2DModel",
    "LTXVideoTransformer3DModel", "ChromaTransformer2DModel", "CogView4Transformer2DModel",
    "HunyuanVideoTransformer3DModel", "StableAudioDiTModel",
]  # fmt: skip


def keys(real):
    return real[:, None, None, :]


def outer(real):
    return keys(real) & keys(real).mT


def additive(visible, hidden):
    return torch.where(visible, 0.0, hidden)


MASKS = {
    "repeated over heads": keys(REAL).repeat(1, 3, 1, 1),
    "repeated over queries": additive(keys(HOLE), -10000.0).repeat(1, 1, 9, 1),
    "nothing padded": torch.zeros(2, 3, 1, 9),
    "one for the batch": additive(keys(REAL)[1:], -torch.inf),
    "outer product": outer(HOLE),
    "added outer product": outer(REAL).float(),
    "first key always seen": outer(REAL) | (torch.arange(9) == 0),
    "mild bias": additive(keys(REAL), -2.3),
    **{
        f"{name}, {hidden}": additive(visible, hidden)
        for name, visible in (("wholly hidden", keys(NOTHING)), ("outer product", outer(REAL)))
        for hidden in (-torch.inf, -10000.0)
    },
}


@pytest.fixture
def flash(monkeypatch):
    return doubles.install(monkeypatch, "flash", doubles.build(doubles.FA3))


def tensors(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, 3, 9, 16, generator=generator).to(dtype).requires_grad_() for _ in "qkv"]


def with_gradients(attend, inputs):
    out = attend(*inputs)
    return out, *torch.autograd.grad(out.square().sum(), inputs)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_every_row_and_gradient_equals_torchs(name, is_compiled, flash):
    mask = MASKS[name]

    def attend(*inputs):
        return hotshoe.scaled_dot_product_attention(*inputs, mask, backend=flash)

    torch.compiler.reset()
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    if is_compiled and name == "mild bias":
        with pytest.raises(hotshoe.UnsupportedError, match="does more than hide padding"):
            run(*tensors())
        return
    wide = mask if mask.dtype == torch.bool else mask.double()
    expected = with_gradients(lambda *it: stock_sdpa(*it, wide), tensors(torch.float64))
    with hotshoe.record() as log:
        found = with_gradients(run, tensors())
    torch.testing.assert_close(found, tuple(it.float() for it in expected), atol=2e-5, rtol=1e-4)
    assert [(it.provider, it.calls, "mask" in it.options) for it in log.receipts] == [
        (flash, 1, False)
    ]


@pytest.mark.parametrize("hidden", [LOWEST, -1e10])
@pytest.mark.parametrize("visible", [keys(NOTHING), outer(REAL)])
def test_a_value_that_rounds_the_scores_away_gives_the_mean_as_in_torch(visible, hidden, flash):
    inputs = (*tensors(), additive(visible, hidden))
    found = hotshoe.scaled_dot_product_attention(*inputs, backend=flash)
    torch.testing.assert_close(found, stock_sdpa(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_bias_loses_nothing_in_sixteen_bits(dtype, flash):
    inputs, mask = tensors(dtype), outer(REAL).to(dtype) * 5
    found = hotshoe.scaled_dot_product_attention(*inputs, mask, scale=0.0883, backend=flash)
    expected = stock_sdpa(*(it.double() for it in (*inputs, mask)), scale=0.0883)
    torch.testing.assert_close(found, expected.to(dtype), atol=1e-4, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "mask",
    [
        torch.ones(9, 9).tril().bool(),
        torch.arange(9.0)[None],
        additive(keys(REAL), torch.nan),
        torch.zeros(1, 9, requires_grad=True),
    ],
)
def test_any_other_mask_is_refused(mask, flash):
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.scaled_dot_product_attention(*tensors(), mask, backend=flash)
    kind = "bool" if mask.dtype == torch.bool else "float"
    assert f"unsupported-{kind}-mask" in {it.code for it in caught.value.reasons}


def test_the_provider_that_is_named_first_gets_the_call(flash):
    with hotshoe.record() as log:
        for mask in (MASKS["outer product"], torch.ones(9, 9).tril().bool()):
            hotshoe.scaled_dot_product_attention(*tensors(), mask, backend=[flash, "cpu"])
    assert [it.provider for it in log.receipts] == [flash, "cpu"]


class Attend(nn.Module):
    def forward(self, x, mask):
        return x + stock_sdpa(x, x, x, mask.repeat(1, 3, 1, 1))


class Block(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.attention, self.shift = Attend(), shift

    def forward(self, x, padding_mask):
        return self.attention(x, additive(keys(padding_mask.roll(self.shift, 1)), -10000.0))


class Stack(nn.ModuleList):
    def forward(self, x, mask):
        for block in self:
            x = block(x, mask)
        return x


@pytest.mark.parametrize("shifts", [(0, 0, 0), (0, 1, 1)])
def test_layers_follow_their_own_masks_and_one_that_is_refilled(shifts, flash):
    model, stock = (Stack(map(Block, shifts)) for _ in range(2))
    with hotshoe.attach(model, flash), torch.inference_mode():
        x, mask = torch.randn(2, 3, 9, 16), REAL.clone()
        for real in (REAL | True, REAL, HOLE, REAL | True):
            torch.testing.assert_close(model(x, mask.copy_(real)), stock(x, real))


def test_a_mask_that_is_refilled_after_part_of_a_pass_is_read_again(flash, monkeypatch):
    asserted = []
    monkeypatch.setattr(_torch, "assert_async", lambda holds, _: asserted.append(bool(holds)))
    model, x, mask = Stack(map(Block, [0] * 3)), torch.randn(2, 3, 9, 16), REAL.clone()
    with hotshoe.attach(model, flash), torch.no_grad():
        for real in (REAL, REAL, HOLE, REAL):
            model(x, mask.copy_(real))
            model[2](x, mask)  # as a checkpoint's recomputation does
    assert set(asserted) == {True}


def test_cogview4_compiles_whole(flash):
    built = of_diffusers.build("CogView4Transformer2DModel")
    torch.compiler.reset()
    with torch.no_grad():
        (expected,) = built.forward(built.model)
        with models.attached(built.model, flash):
            (found,) = built.forward(torch.compile(built.model, backend="eager", fullgraph=True))
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_attach_warns_of_a_position_bias_that_the_provider_will_refuse(flash):
    models.skip_where_t5_attends_by_hand()
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=2, vocab_size=8)
    parts = nn.ModuleDict(dict(text=transformers.T5EncoderModel(config), main=Block(0)))
    with pytest.warns(UserWarning, match="and 1 more pass a position bias.*'text': 'auto'"):
        hotshoe.attach(parts, flash).detach()


def test_a_mask_is_read_once_a_forward_pass(monkeypatch):
    counts, double = counting.Counts(), doubles.build(doubles.FA3)
    double._attend = counts.around(double._attend)

    def noted(name):  # a function mode would be switched off while hotshoe serves the call
        def read(tensor):
            counts.syncs += [] if counts.is_in_provider else [name]
            return getattr(torch._C.TensorBase, name)(tensor)

        return read

    model, x = Stack(map(Block, [0] * 6)), torch.randn(2, 3, 9, 16)
    with hotshoe.attach(model, doubles.install(monkeypatch, "flash", double)), torch.no_grad():
        model(x, REAL)
        with mock.patch.multiple(torch.Tensor, **{it: noted(it) for it in ("tolist", "__bool__")}):
            model(x, REAL)
    assert counts.syncs == ["tolist"]


@pytest.mark.parametrize("name", PIPELINE_MODELS)
def test_pipelines_models_run_padded_prompts_on_flash_attention(name, flash):
    built = of_diffusers.build(name)
    for backend, grad in itertools.product((flash, "cpu"), (False, True)):
        with torch.set_grad_enabled(grad):
            (expected,) = built.forward(built.model)
            with hotshoe.attach(built.model, backend), hotshoe.record() as log:
                (found,) = built.forward(built.model)
        assert (found - expected).norm() < 1e-4 * expected.norm()
        assert {it.provider for it in log.receipts} == {backend}
        assert any(it.options.keys() & {"key_mask", "mask"} for it in log.receipts)
