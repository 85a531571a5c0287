"""diffusers' context parallelism on attached models, against the stock model in one process."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, LTXVideoTransformer3DModel, ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn

import hotshoe
import hotshoe.integrations.diffusers
import models
import oracle
from cases import assert_close
from groups import raised

# Each mesh holds all four processes: diffusers makes a group of its own, and all must take part.
RING, ULYSSES = dict(data=2, ring=2, ulysses=1), dict(data=2, ring=1, ulysses=2)
BOTH = dict(ring=2, ulysses=2)


def ltx():
    """Its prompt's mask is additive, and has a row for each head."""
    torch.manual_seed(0)
    model = LTXVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=12,
        cross_attention_dim=24, num_layers=1, caption_channels=16,
    )  # fmt: skip
    models.scale_weights(model, {"norm_q.weight": 2, "to_out.0.weight": 10})
    mask = (torch.arange(8) < torch.tensor([[8], [3]])).float()
    inputs = (torch.randn(2, 32, 4), torch.randn(2, 8, 16), torch.tensor([500, 500]), mask)
    sizes = dict(num_frames=2, height=4, width=4, return_dict=False)
    return models.Fixture(model, lambda model: model(*inputs, **sizes)[0], 2)


FIXTURES = dict(qwen=models.qwen_image_transformer, wan=models.wan, flux=models.flux, ltx=ltx)


def config_on(mesh, **options):
    return ContextParallelConfig(mesh["ring"].size(), mesh["ulysses"].size(), mesh=mesh, **options)


def enable(model, config):
    with mock.patch("torch.accelerator.device_count", return_value=1):  # it divides by that
        model.enable_parallelism(config=config)


def output_and_gradients(fixture):
    out = fixture.forward(fixture.model)
    out.square().mean().backward()
    return out.detach(), {name: it.grad for name, it in fixture.model.named_parameters()}


def split(mesh, name, attach_first, options):
    fixture = FIXTURES[name]()
    with contextlib.ExitStack() as stack:
        if attach_first:
            stack.enter_context(hotshoe.attach(fixture.model, "cpu"))
        enable(fixture.model, config_on(mesh, **options))
        if not attach_first:
            stack.enter_context(hotshoe.attach(fixture.model, "cpu"))
        with hotshoe.record() as log:
            return *output_and_gradients(fixture), log.receipts


@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [
        *((name, mesh, {}) for name in ("qwen", "wan", "ltx") for mesh in (RING, ULYSSES, BOTH)),
        ("flux", dict(ring=1, ulysses=4), dict(ulysses_anything=True)),  # 7 tokens, and 2 heads
        ("flux", dict(ring=4, ulysses=1), dict(ring_anything=True)),
    ],
    ids=str,
)
def test_a_split_model_gives_the_stock_output_and_gradients(processes, name, mesh, options):
    found = processes.run(mesh, split, name, mesh is not RING, options)
    fixture = FIXTURES[name]()
    expected, gradients = output_and_gradients(fixture)
    for out, *_ in found:
        assert_close(out, expected, 1e-4)
    for parameter, gradient in gradients.items():
        if gradient is not None:
            scale = max(gradient.abs().max(), 1e-3)
            total = sum(it[1][parameter] for it in found) / mesh.get("data", 1)
            assert_close(total / scale, gradient / scale, 1e-3)
    receipts = found[0][2]
    assert {it.provider for it in receipts} == {"cpu"}
    assert len({it.module for it in receipts}) == fixture.layers


def dispatch(mesh, inputs):
    config = ParallelConfig(config_on(mesh))
    config.setup(dist.get_rank(), dist.get_world_size(), torch.device("cpu"), mesh=mesh)
    own = [hotshoe.distributed.shard(tensor, group=mesh) for tensor in inputs]

    def call(**options):
        return dispatch_attention_fn(*own, backend="hotshoe", parallel_config=config, **options)

    refused = [
        raised(call, is_causal=True),
        raised(call, attn_mask=torch.ones(2, 1, 1, 12).bool()),  # over all the keys
        raised(call, attn_mask=torch.eye(3).bool() if dist.get_rank() == 2 else None),
    ]
    return call(scale=0.5, attention_kwargs={"return_lse": True}), refused


def test_lse_and_the_calls_that_cannot_be_split(processes):
    inputs = torch.randn(3, 2, 12, 4, 8).unbind()
    results, refusals = zip(*processes.run(BOTH, dispatch, inputs), strict=True)
    out, lse = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    expected = oracle.dense(*inputs, softmax_scale=0.5)
    assert_close((out, lse.mT), expected)
    codes = [[error.reasons[0].code for error in refused] for refused in refusals]
    assert codes == [["unsupported-context-parallel"] * 3] * 4
