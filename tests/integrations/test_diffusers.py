import copy
import pickle

import pytest
import torch
from diffusers import AutoencoderKL, CosmosTransformer3DModel
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.transformers import transformer_flux
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

import doubles
import hotshoe
import hotshoe.integrations.diffusers
import models
import oracle
from comparing import codes

REGISTRY = attention_dispatch._AttentionBackendRegistry


@pytest.fixture(autouse=True)
def _keep_the_process_on_native(monkeypatch):
    """Before 0.43, `set_attention_backend` switches the whole process."""
    monkeypatch.setattr(REGISTRY, "_active_backend", REGISTRY._active_backend)


def ran(fixture, model=None):
    with hotshoe.record() as log:
        return fixture.run(model), log.receipts


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_hole_in_qwen_images_mask_arrives_as_a_key_mask_and_receipts_name_components():
    fixture = models.qwen_image()
    with hotshoe.attach(fixture.model, "cpu") as attachment:
        _, receipts = ran(fixture)
    assert [(r.module, r.calls, r.head_dim, r.options) for r in receipts] == [
        ("transformer.transformer_blocks.0.attn", 4, 16, {"key_mask": True}),
        ("transformer.transformer_blocks.1.attn", 4, 16, {"key_mask": True}),
        ("vae.decoder.mid_block.attentions.0", 1, 16, {}),
    ]
    assert set(attachment.function_mode) == {
        f"vae.{half}.mid_block.attentions.0" for half in ("encoder", "decoder")
    }


def test_a_vae_too_wide_for_flash_attention_is_refused_with_fixes_that_work(monkeypatch):
    doubles.install(monkeypatch, "flash_attn", doubles.build())
    doubles.pretend(monkeypatch, hotshoe.core.host.Host("cuda", "A100", (8, 0), "2.13.0", "12.8"))
    pipeline = models.qwen_image(vae_width=192).model
    with pytest.raises(hotshoe.UnsupportedError, match="head size 384") as caught:
        hotshoe.attach(pipeline, "fa2-standalone")
    assert "backend={'': 'fa2-standalone', 'vae': 'auto'}, or skip=['vae']" in str(caught.value)
    assert pipeline.transformer.transformer_blocks[0].attn.processor._attention_backend is None
    hotshoe.attach(pipeline, {"": "fa2-standalone", "vae": "auto"}).detach()
    hotshoe.attach(pipeline, "fa2-standalone", skip=["vae"]).detach()


def test_each_component_can_have_its_own_backend():
    fixture = models.qwen_image()
    backends = {"transformer": "cpu", "vae": "reference"}
    with hotshoe.attach(fixture.model, backends):
        assert {r.module.split(".")[0]: r.provider for r in ran(fixture)[1]} == backends


def test_the_classic_vae_is_served():
    vae = AutoencoderKL(block_out_channels=(32,)).eval()
    image = torch.randn(1, 3, 8, 8)
    fixture = models.Fixture(vae, lambda vae: vae(image).sample, 2)
    stock = fixture.run()
    with hotshoe.attach(vae, "cpu"):
        out, receipts = ran(fixture)
    close(out, stock)
    assert [(receipt.heads, receipt.head_dim) for receipt in receipts] == [(1, 32)] * 2


def test_nothing_leaks_to_a_model_that_shares_the_processor():
    attached, other = models.flux(), models.flux()
    shared = FluxAttnProcessor()
    for fixture in (attached, other):
        fixture.model.set_attn_processor(shared)
    with hotshoe.attach(attached.model, "cpu"):
        assert len({receipt.module for receipt in ran(attached)[1]}) == 2
        assert not ran(other)[1]
        assert REGISTRY._active_backend == "native"
    assert all(processor is shared for processor in attached.model.attn_processors.values())
    assert not vars(shared)


def test_an_attached_model_ignores_diffusers_process_wide_backend():
    fixture = models.flux()
    with models.attached(fixture.model), attention_backend("_native_math"):
        fixture.run()


def test_a_processor_that_names_no_backend_is_served_or_raises():
    model = CosmosTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=12, num_layers=1,
        text_embed_dim=16, adaln_lora_dim=4, max_size=(4, 32, 32), concat_padding_mask=False,
    )  # fmt: skip
    inputs = (torch.randn(1, 4, 1, 8, 8), torch.tensor([10]), torch.randn(1, 5, 16))
    fixture = models.Fixture(model, lambda model: model(*inputs).sample, 2)
    stock = fixture.run()
    with hotshoe.attach(model, "cpu"):
        out, receipts = ran(fixture)
        with attention_backend("hotshoe"), pytest.raises(hotshoe.UnsupportedError):
            fixture.run()
    close(out, stock)
    assert [(receipt.provider, receipt.calls) for receipt in receipts] == [("cpu", 1)] * 2


def _helper(x, backend=None):
    return dispatch_attention_fn(x, x, x, backend=backend)


class _Obeying:
    _attention_backend = None

    def __call__(self, x):
        return _helper(x, backend=self._attention_backend)


class _Forgetful(_Obeying):
    def __call__(self, x):
        return dispatch_attention_fn(x, x, x, backend=self._attention_backend) + _helper(x)


@pytest.mark.parametrize(
    ("processor", "calls", "by_mode"), [(_Obeying, 1, ()), (_Forgetful, 2, ("",))]
)
def test_every_call_of_a_processors_helpers_is_served(processor, calls, by_mode):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return self.processor(x)

    layer, x = Layer(), torch.randn(2, 5, 2, 8)
    layer.processor = processor()
    stock = layer(x)
    with hotshoe.attach(layer, "cpu") as attachment, hotshoe.record() as log:
        close(layer(x), stock)
    assert [receipt.calls for receipt in log.receipts] == [calls]
    assert attachment.function_mode == by_mode


@pytest.mark.parametrize("build", [models.qwen_image_transformer, models.flux, models.wan])
def test_set_attention_backend_follows_the_backend_in_force(build):
    fixture = build()
    stock = fixture.run()
    fixture.model.set_attention_backend("hotshoe")
    for backend in ("cpu", "reference"):
        with hotshoe.use(backend):
            out, receipts = ran(fixture, copy.deepcopy(fixture.model))
        close(out, stock)
        assert {receipt.provider for receipt in receipts} == {backend}
        assert sum(receipt.calls for receipt in receipts) == fixture.layers


@pytest.mark.parametrize(
    "options",
    [
        dict(is_causal=True),
        dict(scale=2.0),
        dict(attn_mask=torch.arange(7) < torch.tensor([[7], [3]])),
        dict(attn_mask=torch.arange(35).view(1, 1, 5, 7) % 3 > 0),
        dict(attn_mask=torch.arange(14.0).view(2, 7)),
    ],
)
def test_the_registered_backend_receives_every_argument(options):
    q, k, v = torch.randn(2, 5, 4, 8), torch.randn(2, 7, 2, 8), torch.randn(2, 7, 2, 8)
    with hotshoe.use("cpu"), hotshoe.record() as log:
        ours, native = (
            dispatch_attention_fn(q, k, v, **options, enable_gqa=True, backend=name)
            for name in ("hotshoe", "native")
        )
    close(ours, native)
    assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == [("cpu", 1)]


def test_lse_comes_in_diffusers_layout():
    q, k, v = torch.randn(3, 2, 5, 4, 8)
    with hotshoe.use("cpu"), hotshoe.record() as log:
        _, lse = dispatch_attention_fn(
            q, k, v, attention_kwargs={"return_lse": True}, backend="hotshoe"
        )
    assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == [("cpu", 1)]
    close(lse, oracle.dense(q, k, v)[1].mT.float())


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (dict(attention_kwargs={"window_size": (2, 2)}), "unsupported-argument"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, code):
    model = models.flux().model
    with hotshoe.attach(model, "cpu"), pytest.raises(hotshoe.UnsupportedError) as caught:
        transformer_flux.dispatch_attention_fn(
            *torch.zeros(3, 2, 5, 4, 8),
            backend=model.transformer_blocks[0].attn.processor._attention_backend,
            **options,
        )
    assert codes(caught) == {code}


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (models.flux, lambda model: model.set_attention_backend("native")),
        (models.flux, lambda model: model.set_attn_processor(FluxAttnProcessor())),
        (models.conditional_unet, lambda model: model.set_attention_slice(1)),
    ],
)
def test_a_later_change_of_processor_raises_and_survives_detach(build, change):
    fixture = build()
    stock = fixture.run()
    with hotshoe.attach(fixture.model, "cpu"):
        change(fixture.model)
        with pytest.raises(hotshoe.UnsupportedError, match="changed after"):
            fixture.run()
    out, receipts = ran(fixture)
    close(out, stock)
    assert not receipts


def test_attaching_again_serves_the_new_processors():
    fixture = models.flux()
    hotshoe.attach(fixture.model, "cpu")
    fixture.model.set_attn_processor(FluxAttnProcessor())
    hotshoe.attach(fixture.model, "reference")
    assert [receipt.provider for receipt in ran(fixture)[1]] == ["reference"] * 2


def test_a_processor_that_computes_attention_by_hand_is_out_of_reach():
    model = models.conditional_unet().model
    model.set_attn_processor(AttnProcessor())
    with pytest.raises(hotshoe.UnsupportedError, match="processor AttnProcessor calls neither"):
        hotshoe.attach(model, "cpu")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_attached(clone, monkeypatch):
    fixture = models.flux()
    with hotshoe.attach(fixture.model, "reference"):
        monkeypatch.setattr(transformer_flux, "dispatch_attention_fn", dispatch_attention_fn)
        twin = clone(fixture.model)  # as in a process that has attached nothing
    assert [(r.provider, r.module) for r in ran(fixture, twin)[1]] == [
        ("reference", "transformer_blocks.0.attn"),
        ("reference", "single_transformer_blocks.0.attn"),
    ]


def test_gradients_under_checkpointing_match():
    fixture = models.qwen_image_transformer()
    fixture.model.enable_gradient_checkpointing()
    weight = fixture.model.transformer_blocks[0].attn.to_k.weight
    stock = torch.autograd.grad(fixture.forward(fixture.model).square().mean(), weight)
    with models.attached(fixture.model, calls=2):  # the backward pass runs each block again
        close(torch.autograd.grad(fixture.forward(fixture.model).square().mean(), weight), stock)


def test_a_changed_interface_names_the_versions_that_work(monkeypatch):
    fixture = models.flux()
    monkeypatch.setattr(attention_dispatch, "dispatch_attention_fn", lambda q, k, v, spec: None)
    with pytest.raises(hotshoe.UnavailableError, match=r"0\.40\.0 and 0\.43\.0") as caught:
        hotshoe.attach(fixture.model, "cpu")
    assert codes(caught) == {"host-interface-changed"}
    assert not ran(fixture)[1]
