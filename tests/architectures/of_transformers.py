"""A tiny model of any type in transformers, from its default config and its signature."""

import contextlib
import functools
import importlib
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

from architectures import tiny
from architectures.tiny import Tiny

LENGTH, VOCABULARY = 12, 256
_AUTO = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
_LAYERS = r"(.*_)?(num_|n_)?(hidden_)?layers?|depth|num_blocks"
_SHALLOW = {
    r"(.*_)?(num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers)|depth": 2,
    r"(.*_)?vocab_size.*": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|dff|mlp_dim).*": 32,
    r".*(experts_per_tok.*|top_k.*|moe_topk|moe_k|selected_experts)": 2,
    r"n_group|topk_group|first_k_dense_replace|.*shared_experts": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*experts|zero_expert_num": 4,
    r"(.*_)?sliding_window(_size)?|local_attention|attention_chunk_size|index_topk": 6,
    r"(mamba_)?chunk_size": 16,
    r"index_kpool|attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"image_size": 448,
    r"encoder_hash_byte_group_vocab": VOCABULARY,
}
_NARROW = {
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|embedding_size|emb_dim)|dim": 64,
    r".*(key_value_heads|kv_heads)": 4,
    r"mamba_n_heads": 8,
    r".*(heads|n_head)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_dim|d_kv|d_head|kv_channels": 16,
    r"mamba_d_head": 16,
    r"mamba_d_ssm": 128,
    r"(mamba_)?n_groups": 1,
    r".*lora_rank|(.*_)?state_size|mamba_d_state": 16,
}


# Defaults that cannot run, and those that refer to sizes or layers that have gone.
_IF_NONE = dict(
    head_dim=16, num_key_value_heads=2, num_experts_per_tok=2, n_routed_experts=4,
    n_shared_experts=1, vocab_size=VOCABULARY, vocabulary_map={"<image>": 200},
    indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=4,
    indexer_compress_ratio=2,
)  # fmt: skip
_LISTS = dict(depths=2, image_size=256)
_STALE = ("out_features", "out_indices", "stage_names", "per_layer_config")


def names():
    return sorted(CONFIG_MAPPING_NAMES)


def build(name):
    kind = _model_class(CONFIG_MAPPING[name])

    @functools.cache
    def model(index):
        narrow = _SHALLOW | _NARROW
        sizes = [narrow, narrow, narrow | _NARROW_LISTS, _SHALLOW, {}][index]
        default = CONFIG_MAPPING[name]()
        config = type(default).from_dict(_shrunk(default.to_dict(), sizes, fills=index == 1))
        return tiny.built(lambda: kind._from_config(config, dtype=torch.float32))

    def candidate(index, inputs):
        return _with_inputs(model(index), inputs(model(index)))

    parameters = inspect.signature(kind.forward).parameters
    ways = [way for needs, way in _INPUTS if set(needs.split()) <= set(parameters)]
    pairs = itertools.product(range(5), ways)
    return tiny.first_that_runs(functools.partial(candidate, *pair) for pair in pairs)


def _model_class(config):
    for table in (*(f"MODEL_FOR_{it}" for it in _AUTO), "MODEL"):
        with contextlib.suppress(KeyError, ValueError):
            found = getattr(transformers, f"{table}_MAPPING")[config]
            return found[0] if isinstance(found, tuple) else found
    file = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    for kind in vars(file).values():  # a part of a larger model, such as a vision tower
        if getattr(kind, "config_class", None) is config and "forward" in vars(kind):
            return kind
    raise tiny.NotBuiltError("no model class")


# Wider heads, for the rotary sections and the state-space layers that configs fix.
_NARROW_LISTS = dict.fromkeys(_NARROW, 10**6) | {
    next(iter(_NARROW)): 256,
    r".*(key_value_heads|kv_heads)": 2,
    r".*(heads|n_head)": 2,
}


def _shrunk(settings, sizes, fills):
    settings = {name: it for name, it in settings.items() if not (fills and name in _STALE)}
    small = tiny.replaced(settings, sizes)
    if fills:
        small |= {name: it for name, it in _IF_NONE.items() if small.get(name, 0) is None}
        rope = small.get("rope_parameters") or {}
        if "rope_theta" in rope and re.search("vl|glm", small.get("model_type", "")):
            small["rope_parameters"] = rope | dict(mrope_section=[2, 3, 3], partial_rotary_factor=1)
    depths = [n for name, n in settings.items() if type(n) is int and re.fullmatch(_LAYERS, name)]
    depth = settings.get("num_hidden_layers", depths[0] if depths else 0)
    per_layer = {n: v for n, v in settings.items() if type(v) is list and len(v) == depth != 0}
    if sizes and per_layer and "num_hidden_layers" in settings and depth > 2:
        kinds = [v for v in per_layer.values() if isinstance(v[0], str)] or [[0] * depth]
        firsts = {layer: n for n, layer in reversed([*enumerate(zip(*kinds, strict=True))])}
        kept = sorted({0, 1, *firsts.values()})
        small |= {name: [values[n] for n in kept] for name, values in per_layer.items()}
        small["num_hidden_layers"] = len(kept)
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            small[name] = _shrunk(value, sizes, fills)
        elif sizes and name.endswith(("token_id", "token_index")) and type(value) is int:
            small[name] = value if value < 128 else 128 + value % 128
        elif sizes and name in _LISTS and isinstance(value, (list, tuple)):
            small[name] = [min(it, _LISTS[name]) for it in value]
    return small


def _setting(config, *names, default=None):
    parts = [getattr(config, it, None) for it in ("vision_config", "audio_config", "encoder")]
    values = (getattr(part, name, None) for part in (config, *parts) for name in names)
    return next((it for it in values if it is not None), default)


def _real(length=LENGTH):
    return (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).long()


def _text(config):
    high = min(_setting(config, "vocab_size", default=100), 100)
    return dict(input_ids=torch.randint(4, high, (2, LENGTH)), attention_mask=_real())


def _image(config, frames=()):
    size = _setting(config, "image_size", default=64)
    size = (size, size) if isinstance(size, int) else size[-2:]
    return dict(
        pixel_values=torch.randn(2, *frames, _setting(config, "num_channels", default=3), *size)
    )


def _video(config, name="pixel_values"):
    return {name: _image(config, [_setting(config, "num_frames", default=2)])["pixel_values"]}


def _patches(config):
    width = 3 * _setting(config, "temporal_patch_size", default=1) * config.patch_size**2
    return {0: torch.randn(24, width), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}


def _wave(config):
    return dict(input_values=torch.randn(2, 4000), attention_mask=_real(4000))


def _spectrum(config, by_time=False):
    bins = _setting(
        config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80
    )
    if by_time:
        return dict(input_features=torch.randn(2, 48, bins), attention_mask=_real(48))
    frames = 2 * _setting(config, "max_source_positions", default=24)
    return dict(input_features=torch.randn(2, bins, frames))


def _text_around_image(model, image):
    """As many image tokens as the vision tower gives vectors."""
    inputs, config = _text(model.config), model.config
    pixels = image(config.vision_config)
    if 0 in pixels:
        pixels = dict(pixel_values=torch.cat([pixels[0][:16]] * 2))
        pixels["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
    features = model.get_image_features(**pixels, return_dict=True).pooler_output
    count = sum(it.numel() // it.shape[-1] for it in features) // 2
    tokens, real = inputs["input_ids"], inputs["attention_mask"]
    placeholders = tokens.new_full((2, count), config.image_token_id)
    inputs["input_ids"] = torch.cat([tokens[:, :6], placeholders, tokens[:, 6:]], 1)
    inputs["attention_mask"] = torch.cat([real[:, :6], placeholders * 0 + 1, real[:, 6:]], 1)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).long()
    return inputs | pixels


def _from_config(way):
    return lambda model: way(model.config)


_WAYS = [
    ("input_ids pixel_values return_loss", lambda config: _text(config) | _image(config)),
    ("input_ids", _text),
    ("pixel_values", _image),
    ("input_ids pixel_values", lambda config: _text(config) | _image(config)),
    ("pixel_values", _video),
    ("pixel_values_videos", functools.partial(_video, name="pixel_values_videos")),
    ("grid_thw", _patches),
    ("input_values", _wave),
    ("input_values", lambda config: dict(input_values=torch.randn(2, 1, 4000))),
    ("input_features", _spectrum),
    ("input_features", functools.partial(_spectrum, by_time=True)),
    (
        "inputs_embeds",
        lambda config: dict(
            inputs_embeds=torch.randn(2, LENGTH, config.hidden_size), attention_mask=_real()
        ),
    ),
]
_INPUTS = [
    ("input_ids image_grid_thw", functools.partial(_text_around_image, image=_patches)),
    ("input_ids pixel_values", functools.partial(_text_around_image, image=_image)),
    *((needs, _from_config(way)) for needs, way in _WAYS),
]


def _with_inputs(model, inputs):
    first = [inputs.pop(0)] if 0 in inputs else []
    has_decoder = "decoder_input_ids" in inspect.signature(model.forward).parameters
    generates = model.can_generate() and not first and "CTC" not in type(model).__name__
    if generates and not has_decoder and "attention_mask" in inputs:
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    targets = dict(decoder_input_ids=torch.randint(4, 30, (2, 5))) if has_decoder else {}

    def forward(model):
        torch.manual_seed(0)  # some models mask their input at random
        outputs = tiny.floats(model(*first, **inputs, **targets))[:1]
        return [_unpadded(it, inputs.get("attention_mask")) for it in outputs]

    def generate(model):
        steps = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, num_beams=1)
        result = model.generate(
            **inputs, **steps, pad_token_id=0, output_logits=True, return_dict_in_generate=True
        )
        return list(result.logits)

    return Tiny(model, forward, generate if generates else None)


def _unpadded(output, real):
    if real is None or output.ndim < 2:
        return output
    if output.shape[:2] == real.shape:
        return output[real.bool()]
    if output.ndim == 2:
        return output
    return output[:, : max(1, output.shape[1] // 2)]  # sound that was shortened, or a decoder's
