"""A tiny model of any class in diffusers, from its defaults and the names of its inputs."""

import functools
import inspect
import itertools
import re

import diffusers
import torch

from architectures import tiny
from architectures.tiny import Tiny

PROMPT = 6
_TEXT = [
    "caption_channels",
    "text_embed_dim",
    "joint_attention_dim",
    "text_dim",
    "cross_attention_input_dim",
    "cap_feat_dim",
    "context_in_dim",
    "text_hidden_size",
    "in_text_dim",
    "encoder_hid_dim",
    "cross_attention_dim",
]
_SHALLOW = {r".*(layers|blocks|depth|layers_per_block)": 1, "sample_(size|height|width)": 8}
_FEW_HEADS = {
    r".*heads": 2,
    r"ff_dim|ffn_dim|.*intermediate_size|base_dim|decoder_base_dim": 32,
    r"text_embed_dim|text_dim|joint_attention_dim|cap_feat_dim": 32,
    r"norm_num_groups": 4,  # with one number in a group, rounding would decide the result
}
_IF_NONE = dict(in_channels=4, sample_size=8, patch_size=2)
_UNET = dict(block_out_channels=(32, 32, 32, 32), cross_attention_dim=32)
# What no rule finds.
_SETTINGS = {
    "UNet2DModel": dict(block_out_channels=(32, 32, 32, 32)),
    "UNet2DConditionModel": _UNET,
    "UNet3DConditionModel": _UNET | dict(attention_head_dim=16),
    "UNetMotionModel": _UNET,
    "ControlNetModel": _UNET,
    "AutoencoderKL": dict(block_out_channels=(32,)),
    "Transformer2DModel": dict(in_channels=32, cross_attention_dim=32),
    "PixArtTransformer2DModel": dict(
        attention_head_dim=16, caption_channels=32, cross_attention_dim=32, sample_size=8
    ),
    "SanaTransformer2DModel": dict(cross_attention_head_dim=32, cross_attention_dim=64),
    "SanaVideoTransformer3DModel": dict(cross_attention_head_dim=112, cross_attention_dim=224),
    "LTXVideoTransformer3DModel": dict(cross_attention_dim=128),
    "LTX2VideoTransformer3DModel": dict(cross_attention_dim=256, audio_cross_attention_dim=128),
    "WanVACETransformer3DModel": dict(vace_layers=[0]),
    "CogVideoXTransformer3DModel": dict(sample_frames=1, max_text_seq_length=PROMPT),
    "SD3Transformer2DModel": dict(caption_projection_dim=128),
    "SD3ControlNetModel": dict(caption_projection_dim=128),
    "AuraFlowTransformer2DModel": dict(caption_projection_dim=512),
    "AllegroTransformer3DModel": dict(cross_attention_dim=192),
    "StableAudioDiTModel": dict(num_key_value_attention_heads=1, cross_attention_dim=64),
}


def names():
    kinds = ((name, getattr(diffusers.models, name, None)) for name in dir(diffusers.models))
    is_model = lambda it: isinstance(it, type) and issubclass(it, diffusers.ModelMixin)  # noqa: E731
    return sorted(name for name, it in kinds if is_model(it) and "forward" in vars(it))


def build(name):
    kind = getattr(diffusers.models, name)
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    defaults = {it.name: it.default for it in parameters if it.default is not it.empty}

    @functools.cache
    def model(index):
        settings = _shrunk(defaults, is_narrow=index == 0) | _SETTINGS.get(name, {})
        return tiny.built(lambda: kind(**settings))

    def candidate(index, layout):
        inputs = _inputs(model(index), layout)

        def forward(model):
            torch.manual_seed(0)
            return tiny.floats(model(**inputs))[-1:]

        return Tiny(model(index), forward)

    pairs = itertools.product(range(2), ("BCHW", "BLC", "BCFHW", "BFCHW", "BCL"))
    return tiny.first_that_runs(functools.partial(candidate, *pair) for pair in pairs)


def _shrunk(defaults, is_narrow):
    small = tiny.replaced(defaults, _SHALLOW | (_FEW_HEADS if is_narrow else {}))
    heads = defaults.get("num_attention_heads") or defaults.get("num_heads")
    for name, value in defaults.items():
        if value is None and name in _IF_NONE and not is_narrow:
            small[name] = _IF_NONE[name]
        elif name in ("hidden_size", "dim") and is_narrow and type(heads) is type(value) is int:
            small[name] = value // heads * 2
        elif name.endswith("block_out_channels") and is_narrow and value:
            small[name] = [32] * len(value)
    return small


def _inputs(model, layout):
    config = model.config

    def setting(*names, default=None):
        return next((config[it] for it in names if type(config.get(it)) is int), default)

    side = 32 if re.search("Autoencoder|VQ", type(model).__name__) else 8
    channels = setting("in_channels", "in_visual_dim", default=3)
    sizes = dict(B=2, C=channels, F=1, H=side, W=side, L=16)
    latent = torch.randn([sizes[axis] for axis in layout])
    real = torch.arange(PROMPT) < torch.tensor([[PROMPT], [2]])
    pooled = setting("pooled_projection_dim", default=8)
    axes = len(config.get("axes_dims_rope") or "xyz")
    known = {
        "hidden_states|sample|x": latent,
        "controlnet_cond": torch.randn(2, 3, 64, 64) if "block_out_channels" in config else latent,
        "(r_)?timesteps?|timestep_r": torch.tensor([3, 500]),
        "encoder_hidden_states": torch.randn(2, PROMPT, setting(*_TEXT, default=32)),
        "encoder_attention_mask|encoder_hidden_states_mask": real,
        "pooled_projections": torch.randn(2, pooled),
        "global_hidden_states": torch.randn(2, 1, setting("global_states_input_dim", default=1)),
        "img_ids": torch.randint(4, (16, axes)).float(),
        "txt_ids": torch.zeros(PROMPT, axes),
        "img_shapes": [[(1, 4, 4)]] * 2,
        "original_size|target_size|crop_coords": torch.full((2, 2), 8.0),
        "guidance": torch.full((2,), 3.5) if config.get("guidance_embeds") else None,
        "class_labels": torch.tensor([1, 2]) if config.get("num_embeds_ada_norm") else None,
        "audio_hidden_states": torch.randn(2, 4, setting("audio_in_channels", default=1)),
        "audio_encoder_hidden_states": torch.randn(2, PROMPT, setting(*_TEXT, default=32)),
        "audio_num_frames": 4,
        "num_frames": 1,
        "height|width": 4,
    }
    # Here it is the prompt's mask, or that of the prompt and the image.
    if "Chroma" in type(model).__name__:
        known["attention_mask"] = torch.nn.functional.pad(real.float(), (0, 16), value=1.0)
    elif re.search("CogView4|GlmImage", type(model).__name__):
        known["attention_mask"] = real
    parameters = inspect.signature(model.forward).parameters
    pairs = itertools.product(parameters, known.items())
    return {name: value for name, (pattern, value) in pairs if re.fullmatch(pattern, name)}
