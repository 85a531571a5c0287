"""Small models with random weights, on which a wrong attention result is visible.

Each builder returns a `Fixture`. Default initialisation makes attention nearly uniform and its
contribution small, which hides bugs, so the builders sharpen it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import hotshoe
from hotshoe.selection import dispatch


@dataclass
class Fixture:
    model: object  # what `hotshoe.attach` takes
    forward: Callable  # of the model, to one tensor
    layers: int  # attention modules that the forward reaches

    def run(self, model=None):
        with torch.no_grad():
            return self.forward(self.model if model is None else model)


@contextlib.contextmanager
def attached(model, backend="cpu", calls=1, **options):
    """Attach and record. Each attached module must then have made `calls` calls on its backend.

    With `calls=None`, each must have made at least one.
    """
    with hotshoe.attach(model, backend, **options) as attachment, hotshoe.record() as log:
        yield log
    made = Counter()
    for receipt in log.receipts:
        made[receipt.module, receipt.provider] += receipt.calls
    assert set(made) == set(attachment.backends.items()), made
    assert calls is None or set(made.values()) == {calls}, made


def _last_key_dropped(call):
    if call.packing is not None or call.k.shape[1] < 2:
        return call
    visible = torch.ones(call.k.shape[:2], dtype=torch.bool)
    visible[:, -1] = False
    return call._replace(key_mask=visible if call.key_mask is None else visible & call.key_mask)


def _hole_as_prefix(call):
    if call.key_mask is None:
        return call
    return call._replace(key_mask=call.key_mask.sort(descending=True).values)


BUGS = {
    "scale x1.05": lambda call: call._replace(softmax_scale=1.05 * call.scale()),
    "last key dropped": _last_key_dropped,
    "key mask dropped": lambda call: call._replace(key_mask=None),
    "hole as prefix": _hole_as_prefix,
    "mask dropped": lambda call: call._replace(mask=None),
    "causality dropped": lambda call: call._replace(causal=False),
    "window dropped": lambda call: call._replace(window_size=(-1, -1)),
    "softcap dropped": lambda call: call._replace(softcap=0.0),
    "sinks dropped": lambda call: call._replace(sinks=None),
    "output zero": lambda call: call._replace(v=torch.zeros_like(call.v)),
}


@contextlib.contextmanager
def planted(bug):
    """Within the block, every hotshoe call has this one of `BUGS`."""
    run = dispatch.run
    with (
        mock.patch.object(dispatch, "signature", return_value=None),  # so each call comes to `run`
        mock.patch.object(dispatch, "run", lambda call, *rest: run(BUGS[bug](call), *rest)),
    ):
        yield


def scale_weights(model, factors):
    """Multiply each parameter by the factor of the ending that its name has."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            for ending, factor in factors.items():
                if f".{name}".endswith(f".{ending}"):
                    parameter.mul_(factor)
    return model.eval()


def qwen_image_transformer(tuned=True, seed=0, layers=2):
    from diffusers import QwenImageTransformer2DModel

    torch.manual_seed(seed)
    model = QwenImageTransformer2DModel(
        patch_size=2, in_channels=16, out_channels=4, num_layers=layers, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=16, axes_dims_rope=(8, 4, 4),
    )  # fmt: skip
    factors = {"norm_q.weight": 2, "norm_added_q.weight": 2, "to_out.0.weight": 100}
    scale_weights(model, {**factors, "proj_out.weight": 5} if tuned else {})
    prompts = qwen_image_prompts()
    inputs = dict(
        hidden_states=torch.randn(2, 64, 16),
        encoder_hidden_states=prompts["prompt_embeds"],
        encoder_hidden_states_mask=prompts["prompt_embeds_mask"],
        timestep=torch.tensor([0.5, 0.5]),
        img_shapes=[[(1, 8, 8)]] * 2,
        return_dict=False,
    )
    return Fixture(model, lambda model: model(**inputs)[0], layers)


def qwen_image_prompts():
    """Lengths 12 and 2. The image's tokens follow the text's, so the padding is a hole."""
    mask = (torch.arange(12) < torch.tensor([[12], [2]])).long()
    embeds = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(1))
    return dict(prompt_embeds=embeds * mask[..., None], prompt_embeds_mask=mask)


def qwen_image(tuned=True, seed=0, vae_width=8):
    """The whole pipeline, to two 32 x 32 images in [0, 1]."""
    from diffusers import AutoencoderKLQwenImage, FlowMatchEulerDiscreteScheduler, QwenImagePipeline

    transformer = qwen_image_transformer(tuned, seed).model
    vae = AutoencoderKLQwenImage(
        base_dim=vae_width, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False],
        latents_mean=[0.0] * 4, latents_std=[1.0] * 4,
    )  # fmt: skip
    scale_weights(vae, {"decoder.conv_out.weight": 3} if tuned else {})
    pipeline = QwenImagePipeline(FlowMatchEulerDiscreteScheduler(), vae, None, None, transformer)
    pipeline.set_progress_bar_config(disable=True)

    def forward(pipeline):
        # With several images a prompt, the pipeline orders the masks unlike the embeddings.
        return pipeline(
            **qwen_image_prompts(), height=32, width=32, num_inference_steps=4, true_cfg_scale=1,
            num_images_per_prompt=1, generator=torch.Generator().manual_seed(0), output_type="pt",
        ).images  # fmt: skip

    return Fixture(pipeline, forward, layers=3)  # the VAE's encoder does not run


def flux(layers=1):
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        patch_size=1, in_channels=4, num_layers=layers, num_single_layers=layers,
        attention_head_dim=16, num_attention_heads=2, joint_attention_dim=32,
        pooled_projection_dim=32, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    scale_weights(model, {"norm_q.weight": 2, "norm_added_q.weight": 2, "to_v.weight": 20})
    inputs = dict(
        hidden_states=torch.randn(2, 16, 4),
        encoder_hidden_states=torch.randn(2, 7, 32),
        pooled_projections=torch.randn(2, 32),
        timestep=torch.tensor([0.5, 0.5]),
        img_ids=torch.randn(16, 3),
        txt_ids=torch.zeros(7, 3),
        return_dict=False,
    )
    return Fixture(model, lambda model: model(**inputs)[0], 2 * layers)


def wan():
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    model = WanTransformer3DModel(
        patch_size=(1, 2, 2), num_attention_heads=2, attention_head_dim=12, in_channels=4,
        out_channels=4, text_dim=16, freq_dim=16, ffn_dim=32, num_layers=2, rope_max_seq_len=32,
    )  # fmt: skip
    scale_weights(model, {"norm_q.weight": 2, "to_out.0.weight": 10})
    inputs = (torch.randn(2, 4, 2, 8, 8), torch.tensor([500, 500]), torch.randn(2, 7, 16))
    return Fixture(model, lambda model: model(*inputs, return_dict=False)[0], 4)


def conditional_unet():
    """Legacy processors: self-attention, and cross-attention with a padded prompt."""
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    model = UNet2DConditionModel(
        sample_size=8, block_out_channels=(16,), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
        cross_attention_dim=16, attention_head_dim=2,
    )  # fmt: skip
    scale_weights(model, {"to_q.weight": 5, "to_out.0.weight": 10})
    inputs = (torch.randn(2, 4, 8, 8), torch.tensor(10), torch.randn(2, 7, 16))
    mask = (torch.arange(7) < torch.tensor([[7], [3]])).float()
    return Fixture(
        model, lambda m: m(*inputs, encoder_attention_mask=mask, return_dict=False)[0], 2
    )


def decoder(family="llama", implementation="eager", **overrides):
    """A two-layer language model of transformers, with GQA."""
    from transformers import AutoConfig, AutoModelForCausalLM

    special = {
        "gemma2": dict(sliding_window=4, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
        "gpt_oss": dict(sliding_window=4, num_local_experts=2, num_experts_per_tok=2),
        "mistral": dict(sliding_window=4),
    }
    sizes = dict(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, head_dim=16,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2,
        pad_token_id=0, bos_token_id=1, eos_token_id=None,
    )  # fmt: skip
    config = AutoConfig.for_model(family, **{**sizes, **special.get(family, {}), **overrides})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()
    batch = padded("left")
    visible = batch["attention_mask"].bool()
    return Fixture(model, lambda model: model(**batch).logits[visible], config.num_hidden_layers)


def skip_where_t5_attends_by_hand():
    from transformers.models.t5 import modeling_t5

    if not hasattr(modeling_t5, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("T5 is off the attention interface in this transformers, so attach refuses it")


def padded(side, length=11):
    """Three rows of tokens. The padding is on the "left", on the "right", in a "hole" or "none"."""
    tokens = torch.randint(2, 64, (3, length), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3], [5]])).long()
    sides = {"right": mask, "left": mask.flip(1), "hole": mask.roll(-2, 1), "none": mask * 0 + 1}
    return dict(input_ids=tokens, attention_mask=sides[side])
