"""While attached, a model runs hotshoe or raises. Attaching again repairs it."""

import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch
from diffusers import CogVideoXTransformer3DModel, PyramidAttentionBroadcastConfig
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from diffusers.models.attention_processor import AttnProcessor
from torch import nn
from torch.nn import functional

import hotshoe
import models
from comparing import codes
from hotshoe.integrations import drift


def plain():
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    return models.Fixture(model, lambda model: model(x), 2)


# The builder, and the paths of a block and of the attention module in it.
ROUTES = {
    "transformers": (models.decoder, "model.layers.1", "self_attn"),
    "diffusers": (models.flux, "transformer_blocks.0", "attn"),
    "legacy processor": (
        models.conditional_unet,
        "mid_block.attentions.0.transformer_blocks.0",
        "attn1",
    ),
    "plain torch": (plain, "layers.1", "self_attn"),
}
CLONES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.fixture(params=ROUTES)
def case(request):
    build, block, attention = ROUTES[request.param]
    fixture = build()
    return types.SimpleNamespace(
        fixture=fixture,
        model=fixture.model,
        stock=fixture.run(),
        spare=copy.deepcopy(fixture.model),
        block=block,
        attention=f"{block}.{attention}",
    )


def assert_served(fixture, stock, backend="cpu", model=None, layers=None):
    with hotshoe.record() as log:
        torch.testing.assert_close(fixture.run(model), stock, atol=1e-4, rtol=1e-4)
    expected = [(backend, 1)] * (fixture.layers if layers is None else layers)
    assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == expected


def assert_refused(fixture, match, model=None):
    with pytest.raises(hotshoe.UnsupportedError, match=match) as caught:
        fixture.run(model)
    assert codes(caught) == {"unsupported-module"}


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


class Adapter(nn.Module):
    """Wraps a layer as LoRA does."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x)


@pytest.mark.parametrize("part", ["block", "attention"])
def test_a_swapped_module_raises_until_it_is_attached(case, part):
    path = getattr(case, part)
    first = hotshoe.attach(case.model, "cpu")
    case.model.set_submodule(path, case.spare.get_submodule(path))
    assert_refused(case.fixture, f"{case.attention} computes attention")
    with hotshoe.attach(case.model, "reference"):
        assert_served(case.fixture, case.stock, "reference")
    first.detach()
    assert_served(case.fixture, case.stock, layers=0)


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_notices_changes_to_itself_alone(case, clone):
    hotshoe.attach(case.model, "cpu")
    twin = clone(case.model)
    assert_served(case.fixture, case.stock, model=twin)
    twin.set_submodule(case.block, case.spare.get_submodule(case.block))
    assert_refused(case.fixture, "added or replaced", twin)
    assert_served(case.fixture, case.stock)
    hotshoe.attach(twin, "reference")
    assert_served(case.fixture, case.stock, "reference", twin)


def test_an_inserted_block_raises_and_a_deleted_one_does_not():
    fixture = models.flux(layers=2)
    blocks = fixture.model.transformer_blocks
    spare = blocks.pop(1)
    stock = fixture.run()
    hotshoe.attach(fixture.model, "cpu")
    blocks.insert(0, spare)
    assert_refused(fixture, r"transformer_blocks\.0\.attn")
    del blocks[0]
    assert_served(fixture, stock, layers=3)


def test_a_layer_built_from_the_attached_config_raises_also_in_the_inner_model():
    fixture = models.decoder()
    inner = fixture.model.model
    hotshoe.attach(fixture.model, "cpu")
    inner.layers[0] = type(inner.layers[0])(inner.config, 0)
    assert_refused(fixture, r"layers\.0\.self_attn")
    assert_refused(fixture, r"layers\.0\.self_attn", inner)


@pytest.mark.parametrize("build", [models.decoder, models.flux])
def test_new_modules_without_attention_need_no_new_attachment(build):
    fixture = build()
    stock = fixture.run()
    hotshoe.attach(fixture.model, "cpu")
    for path, module in list(fixture.model.named_modules()):
        if path.endswith(("q_proj", "to_q")):
            fixture.model.set_submodule(path, Adapter(module))
    assert_served(fixture, stock)
    assert_served(fixture, stock, model=compiled(fixture.model))


def test_a_compiled_model_raises_for_a_swapped_block():
    fixture, spare = models.decoder(), models.decoder().model
    stock, model = fixture.run(), compiled(fixture.model)
    hotshoe.attach(model, "cpu")
    assert_served(fixture, stock, model=model)
    fixture.model.model.layers[1] = spare.model.layers[1]
    assert_refused(fixture, "added or replaced", model)
    hotshoe.attach(model, "cpu")
    assert_served(fixture, stock, model=model)


def test_a_pipelines_components_may_be_wrapped_or_skipped_but_not_swapped():
    fixture, spare = models.qwen_image(), models.qwen_image().model
    pipeline, stock = fixture.model, fixture.run()

    def paths(pipeline):
        with hotshoe.record() as log:
            torch.testing.assert_close(fixture.run(pipeline), stock, atol=1e-4, rtol=1e-4)
        return [receipt.module for receipt in log.receipts]

    expected = [f"transformer.transformer_blocks.{layer}.attn" for layer in (0, 1)]
    hotshoe.attach(pipeline, "cpu", skip=["vae"])
    pipeline.vae = spare.vae
    assert paths(pipeline) == expected
    pipeline.transformer = spare.transformer
    for swapped in (pipeline, *(clone(pipeline) for clone in CLONES)):
        assert_refused(fixture, r"transformer\.transformer_blocks\.0\.attn", swapped)
    assert paths(spare) == []
    hotshoe.attach(pipeline, "cpu", skip=["vae"])
    pipeline.transformer = torch.compile(pipeline.transformer)
    with torch.compiler.set_stance("force_eager"):
        assert paths(pipeline) == expected


def test_a_swapped_decoder_raises_where_its_parents_forward_never_runs():
    vae, spare = models.qwen_image().model.vae, models.qwen_image().model.vae
    hotshoe.attach(vae, "cpu")
    vae.decoder.mid_block = spare.decoder.mid_block
    with pytest.raises(hotshoe.UnsupportedError, match=r"mid_block\.attentions\.0"):
        vae.decode(torch.randn(1, 4, 1, 4, 4))


@pytest.mark.parametrize("hook_first", [False, True])
def test_hooks_of_diffusers_come_and_go(case, hook_first):
    registry = HookRegistry.check_if_exists_or_initialize(case.model.get_submodule(case.attention))
    if hook_first:
        registry.register_hook(ModelHook(), "first")
    with hotshoe.attach(case.model, "cpu"):
        registry.register_hook(ModelHook(), "second")
        assert_served(case.fixture, case.stock)
        for name in ("first", "second"):
            registry.remove_hook(name)
            assert_served(case.fixture, case.stock)
    assert_served(case.fixture, case.stock, layers=0)


def test_a_restored_forward_is_still_served(case):
    modules = list(case.model.modules())
    before = [module.forward for module in modules]
    hotshoe.attach(case.model, "cpu")
    for module, forward in zip(modules, before, strict=True):
        module.forward = forward
    assert_served(case.fixture, case.stock)
    for module in modules:
        del module.forward
    assert_served(case.fixture, case.stock)


def test_a_call_that_passes_over_both_wrappers_raises():
    """As compiled code does in torch 2.9, once `forward` has been restored."""
    module, x = nn.MultiheadAttention(8, 2), torch.randn(5, 1, 8)
    hotshoe.attach(module, "cpu")
    del module.forward
    with pytest.raises(hotshoe.UnsupportedError, match="was replaced"):
        nn.Module._call_impl(module, x, x, x)


@pytest.mark.parametrize("name", ["transformers", "diffusers", "legacy processor"])
def test_a_wrapper_around_forward_is_served_and_compiles_whole(name):
    build, block, attention = ROUTES[name]
    fixture = build()
    stock, module = fixture.run(), fixture.model.get_submodule(f"{block}.{attention}")
    hotshoe.attach(fixture.model, "cpu")
    inner = functools.partial(type(module).forward, module)
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    assert_served(fixture, stock)
    assert_served(fixture, stock, model=compiled(fixture.model))


@pytest.mark.parametrize("cache_first", [False, True])
def test_a_cache_may_skip_attention_and_be_switched_off(cache_first):
    model = CogVideoXTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, num_layers=2,
        time_embed_dim=16, text_embed_dim=16, sample_width=8, sample_height=8, sample_frames=9,
        max_text_seq_length=8,
    )  # fmt: skip
    inputs = torch.randn(1, 3, 4, 8, 8), torch.randn(1, 8, 16), torch.tensor([500])
    cache = PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)

    def calls():
        with torch.no_grad(), hotshoe.record() as log:
            model(*inputs)
        return [receipt.provider for receipt in log.receipts for _ in range(receipt.calls)]

    steps = [lambda: hotshoe.attach(model, "cpu"), lambda: model.enable_cache(cache)]
    for step in reversed(steps) if cache_first else steps:
        step()
    assert [calls(), calls(), calls()] == [["cpu"] * 2, [], ["cpu"] * 2]
    model.disable_cache()
    assert [calls(), calls()] == [["cpu"] * 2] * 2


def through_sdpa(self, hidden_states, attention_mask=None, **others):
    heads = hidden_states.unflatten(-1, (2, -1)).transpose(1, 2)
    out = functional.scaled_dot_product_attention(heads, heads, heads, attention_mask)
    return out.transpose(1, 2).flatten(2), None


def by_hand(self, hidden_states, **others):
    return (hidden_states @ hidden_states.mT).softmax(-1) @ hidden_states, None


def test_a_forward_that_calls_sdpa_raises_until_it_is_attached():
    fixture, twin = (models.decoder(implementation="sdpa") for _ in range(2))
    hotshoe.attach(fixture.model, "cpu")
    for model in (fixture.model, twin.model):
        module = model.model.layers[0].self_attn
        module.forward = types.MethodType(through_sdpa, module)
    assert_refused(fixture, "its forward was replaced")
    assert_refused(fixture, "its forward was replaced", compiled(fixture.model))
    hotshoe.attach(fixture.model, "cpu")
    assert_served(fixture, twin.run())


def test_a_forward_that_attends_by_hand_raises_until_it_is_skipped():
    fixture, twin = models.decoder(), models.decoder()
    hotshoe.attach(fixture.model, "cpu")
    for model in (fixture.model, twin.model):
        module = model.model.layers[0].self_attn
        module.forward = functools.partial(by_hand, module)
    assert_refused(fixture, "its forward was replaced")
    with pytest.raises(hotshoe.UnsupportedError, match="computes its softmax itself"):
        hotshoe.attach(fixture.model, "cpu")
    hotshoe.attach(fixture.model, "cpu", skip=["model.layers.0"])
    assert_served(fixture, twin.run(), layers=1)


def test_a_patched_class_raises(monkeypatch):
    fixture = models.decoder()
    hotshoe.attach(fixture.model, "cpu")
    monkeypatch.setattr(type(fixture.model.model.layers[0].self_attn), "forward", by_hand)
    assert_refused(fixture, "its forward was replaced")


def test_a_block_whose_new_forward_computes_attention_raises():
    fixture = models.decoder()
    hotshoe.attach(fixture.model, "cpu")
    block = fixture.model.model.layers[0]
    block.forward = lambda *args, **kwargs: through_sdpa(block, *args, **kwargs)[0]
    assert_refused(fixture, r"layers\.0 computes attention")


def test_a_replacement_for_torchs_sdpa_raises(monkeypatch):
    class Layer(nn.Module):
        def forward(self, x):
            return functional.scaled_dot_product_attention(x, x, x)

    fixture = models.Fixture(Layer(), lambda model: model(torch.randn(1, 2, 5, 8)), 1)
    hotshoe.attach(fixture.model, "cpu")
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *qkv: kernel(*qkv)[0])
    assert_refused(fixture, "restore torch.nn.functional")


def test_a_layer_with_a_config_of_its_own_raises():
    fixture = models.decoder()
    stock, config = fixture.run(), fixture.model.config
    hotshoe.attach(fixture.model, "cpu")
    fixture.model.model.layers[1].self_attn.config = config
    assert_refused(fixture, "LlamaAttention was changed to 'eager'")
    hotshoe.attach(fixture.model, "cpu")
    assert_served(fixture, stock)


@pytest.mark.parametrize("build", [models.flux, models.wan])
def test_fused_projections_are_served(build):
    fixture = build()
    stock = fixture.run()
    hotshoe.attach(fixture.model, "cpu")
    fixture.model.fuse_qkv_projections()
    assert_served(fixture, stock)


def test_attaching_again_can_skip_a_module_that_is_now_out_of_reach():
    fixture, path = models.conditional_unet(), "mid_block.attentions.0.transformer_blocks.0.attn1"
    stock = fixture.run()
    hotshoe.attach(fixture.model, "cpu")
    fixture.model.get_submodule(path).set_processor(AttnProcessor())
    assert_refused(fixture, "processor")
    hotshoe.attach(fixture.model, "cpu", skip=[path])
    assert_served(fixture, stock, layers=1)


@pytest.mark.parametrize("name", ["diffusers", "legacy processor"])
def test_a_hook_that_skips_attention_scores_is_not_ignored(name):
    build, block, attention = ROUTES[name]
    fixture, twin = build(), build()
    attachment = hotshoe.attach(fixture.model, "cpu")
    for model in (fixture.model, twin.model):
        module = model.get_submodule(f"{block}.{attention}")
        hook = AttentionProcessorSkipHook(None, skip_attention_scores=True)
        HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, "skip")
    assert_refused(fixture, "skip_attention_scores")
    attachment.detach()
    assert torch.equal(fixture.run(), twin.run())


@pytest.mark.parametrize("hook_first", [False, True])
def test_hooks_of_accelerate_come_and_go(case, hook_first):
    hooks = pytest.importorskip("accelerate.hooks", reason="the older hosts' lane has it")
    modules = list(case.model.modules())
    for module in modules if hook_first else ():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    with hotshoe.attach(case.model, "cpu"):
        for module in modules:
            hooks.add_hook_to_module(module, hooks.ModelHook())
        assert_served(case.fixture, case.stock)
        hooks.remove_hook_from_module(case.model, recurse=True)
        assert_served(case.fixture, case.stock)
    assert_served(case.fixture, case.stock, layers=0)


def test_a_compiled_forward_of_an_attention_module_is_still_served(case):
    hotshoe.attach(case.model, "cpu")
    module = case.model.get_submodule(case.attention)
    torch.compiler.reset()
    module.forward = torch.compile(module.forward, backend="eager")
    for _ in range(2):
        assert_served(case.fixture, case.stock)


def test_a_layer_that_was_ablated_before_attach_stays_so():
    fixture = models.decoder()
    ablated = fixture.model.model.layers[0].self_attn
    ablated.forward = lambda hidden_states, **_: (torch.zeros_like(hidden_states), None)
    stock = fixture.run()
    hotshoe.attach(fixture.model, "cpu")
    assert_served(fixture, stock, layers=1)


def test_a_block_that_another_attachment_skipped_is_noticed(case):
    hotshoe.attach(case.model, "cpu")
    hotshoe.attach(nn.Sequential(case.spare, SelfAttention()), "cpu", skip=[f"0.{case.block}"])
    assert_served(case.fixture, case.stock)
    parent, _, name = case.block.rpartition(".")
    case.model.get_submodule(parent)._modules[name] = case.spare.get_submodule(case.block)
    assert_refused(case.fixture, "added or replaced")


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.head = nn.Linear(8, 24), nn.Sequential(nn.Sequential(nn.Linear(8, 8)))

    def forward(self, x):
        return self.head(functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))


@pytest.fixture
def attached():
    model, x = nn.Sequential(SelfAttention()), torch.randn(1, 2, 5, 8)
    fixture = models.Fixture(model, lambda model: model(x), 1)
    stock = fixture.run()
    hotshoe.attach(model, "cpu")
    assert_served(fixture, stock)
    return fixture


def test_attention_that_is_added_deep_in_a_part_without_any(attached):
    added = SelfAttention()
    attached.run()
    attached.model[0].head[0].append(added)
    assert_refused(attached, "added or replaced")


def test_a_forward_that_calls_a_fused_kernel_itself(attached):
    module, kernel = attached.model[0], torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    module.forward = lambda x: kernel(*module.qkv(x).chunk(3, -1))[0]
    assert_refused(attached, "without calling")


def test_a_child_that_holds_its_parent_and_a_layer_without_a_hash():
    class Unhashable(nn.Identity):
        __hash__ = None

    model, x = SelfAttention(), torch.randn(1, 2, 5, 8)
    model.qkv.owner = model
    stock = model(x)
    hotshoe.attach(model, "cpu")
    model.head.append(Unhashable())
    assert_served(models.Fixture(model, lambda model: model(x), 1), stock)


def test_a_pass_that_slices_its_layers_does_not_walk_the_whole_model():
    fixture = models.decoder()
    with hotshoe.attach(fixture.model):
        fixture.run()
        with mock.patch.object(drift, "_find_unattached", wraps=drift._find_unattached) as find:
            fixture.run()
    assert {is_thorough for (_, is_thorough), _ in find.call_args_list} == {False}
