"""Models that pass attention arguments of their own, or switch it inside their call."""

import pytest
import torch
import transformers
from diffusers import DDIMScheduler, StableDiffusionPAGPipeline

import hotshoe
import models
from architectures import of_transformers, trial


def skip_without(name):
    if name not in of_transformers.names():
        pytest.skip(f"this transformers has no {name}")


@pytest.mark.parametrize(
    "name", ["deepseek_v32", "glm_moe_dsa", "qwen4", "mistral_large4", "inkling2_text"]
)
def test_selected_keys_and_sinks_for_each_query_are_served(name, monkeypatch):
    """The reference is `eager`: in transformers 5.13, `sdpa` shows the keys that it should hide."""
    skip_without(name)
    built = of_transformers.build(name)
    built.model.set_attn_implementation("eager")
    monkeypatch.setattr(of_transformers, "build", lambda name: built)
    outcome = trial.examine("transformers", name)
    assert (outcome.state, outcome.passes) == ("served", ["padded", "cached", "training"]), outcome


def test_indices_count_where_the_model_has_built_no_mask_from_them():
    fixture = models.decoder()
    tokens, first = models.padded("none")["input_ids"], torch.tensor([0, 2, -1]).expand(3, 11, 3)
    visible = torch.ones(11, 11).tril().bool() & torch.isin(torch.arange(11), first)
    expected = fixture.model(tokens, torch.where(visible, 0.0, -torch.inf).expand(3, 1, 11, 11))
    with models.attached(fixture.model):
        torch.testing.assert_close(
            fixture.model(tokens, indices=first).logits, expected.logits, atol=1e-4, rtol=1e-4
        )


def test_a_stray_key_of_a_batch_can_be_declared_harmless():
    model, batch = models.decoder().model, {**models.padded("none"), "sample_ids": [4, 5, 6]}
    expected = model(**batch).logits
    with hotshoe.attach(model), pytest.raises(hotshoe.UnsupportedError) as caught:
        model(**batch)
    assert "harmless=['sample_ids']" in caught.value.reasons[0].fix
    with models.attached(model, harmless=["sample_ids"]):
        torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(hotshoe.InputError, match="harmless must list"):
        hotshoe.attach(model, harmless=[3])


def test_a_pag_pipeline_sets_its_processors_and_is_served():
    unet = models.conditional_unet().model
    pipeline = StableDiffusionPAGPipeline(
        None, None, None, unet, DDIMScheduler(steps_offset=1, clip_sample=False), None, None,
        requires_safety_checker=False,
    )  # fmt: skip
    prompt = torch.randn(1, 7, 16)

    def run():
        return pipeline(
            prompt_embeds=prompt, negative_prompt_embeds=-prompt, num_inference_steps=2,
            pag_scale=3.0, generator=torch.manual_seed(0), output_type="latent",
        ).images  # fmt: skip

    expected = run()
    with models.attached(pipeline, calls=4):
        for _ in range(2):
            torch.testing.assert_close(run(), expected, atol=1e-3, rtol=1e-4)


def test_whispers_word_timestamps_name_a_way_that_works():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    sound = torch.randn(1, 80, 3000, generator=torch.manual_seed(0)) / 2

    def timestamps():
        options = dict(language="en", min_new_tokens=4, max_new_tokens=4)
        return model.generate(sound, return_token_timestamps=True, **options)["token_timestamps"]

    with hotshoe.attach(model), pytest.raises(hotshoe.UnsupportedError) as caught:
        timestamps()
    advice = "hotshoe.attach(model.get_encoder(), harmless=['output_attentions'])"
    assert advice in caught.value.reasons[0].fix
    expected = timestamps()
    with models.attached(model.get_encoder(), calls=None, harmless=["output_attentions"]):
        torch.testing.assert_close(timestamps(), expected)


def test_products_that_are_wrapped_in_modules_are_seen():
    config = transformers.SqueezeBertConfig(num_hidden_layers=1, vocab_size=8)
    with pytest.raises(hotshoe.UnsupportedError, match="computes its softmax itself"):
        hotshoe.attach(transformers.SqueezeBertModel(config))


def test_deformable_attention_is_listed():
    with torch.device("meta"):
        model = transformers.RTDetrModel(transformers.RTDetrConfig(decoder_layers=1))
    with hotshoe.attach(model, "cpu") as attachment:
        path = "decoder.layers.0.encoder_attn"
        assert attachment.other_attention == {path: "deformable attention"}
        assert "1 of deformable attention left" in repr(attachment)
    with pytest.raises(hotshoe.UnsupportedError, match="deformable attention is another function"):
        hotshoe.attach(model.get_submodule(path))
