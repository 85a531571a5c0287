"""`attach` changes nothing that a model of transformers returns, or it says so."""

import copy
import warnings

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, DynamicCache, StaticCache, masking_utils

import hotshoe
import hotshoe.integrations.transformers
import models
from comparing import codes

TOKENS = torch.randint(2, 64, (1, 9), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
PACKS = {
    "cache": dict(position_ids=POSITIONS),
    "mask": dict(position_ids=POSITIONS, attention_mask=torch.ones(1, 9), use_cache=False),
    "offsets": dict(cu_seq_lens_q=torch.tensor([0, 4, 9])),
}
SIZES = dict(vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)

pytestmark = pytest.mark.filterwarnings("ignore:hotshoe. position_ids")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def assert_refused(code, call, *args, **kwargs):
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        call(*args, **kwargs)
    assert codes(caught) == {f"unsupported-{code}"}


def new_cache(model, kind):
    if kind == "static":
        return StaticCache(model.config, max_cache_len=12)
    return DynamicCache(config=model.config)


def in_steps(model, cache, *lengths, positions=POSITIONS):
    steps = zip(TOKENS.split(lengths, 1), positions.split(lengths, 1), strict=True)
    outputs = [model(ids, position_ids=places, past_key_values=cache) for ids, places in steps]
    return torch.cat([output.logits for output in outputs], 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(8, 1), (6, 3), (4, 1, 4), (2, 7)])
def test_documents_across_cached_steps_are_refused_or_keep_stocks_meaning(family, kind, lengths):
    model = models.decoder(family).model
    stock = in_steps(model, new_cache(model, kind), 9)
    with hotshoe.attach(model, "cpu"):
        assert_refused("packed-cache", in_steps, model, new_cache(model, kind), *lengths)
    with models.attached(model, calls=len(lengths), separate_documents=False):
        close(in_steps(model, new_cache(model, kind), *lengths), stock)


@pytest.mark.parametrize("way", ["cache", "offsets"])
@pytest.mark.parametrize("by_name", [False, True])
def test_the_cache_itself_remembers_its_documents(way, by_name):
    model = models.decoder(implementation="hotshoe" if by_name else "eager").model
    if not by_name:
        hotshoe.attach(model, "cpu")
    cache = copy.deepcopy(model(TOKENS, **PACKS[way]).past_key_values)
    assert_refused("packed-cache", model, TOKENS[:, :1], past_key_values=cache)


def test_a_compiled_step_is_refused_too_and_a_cache_that_was_reset_is_not():
    torch.compiler.reset()
    model, positions = models.decoder().model, torch.arange(9)[None]
    stock, cache = model(TOKENS).logits, new_cache(model, "static")
    hotshoe.attach(model, "cpu")
    in_steps(model, cache, 9)
    step = torch.compile(model, backend="eager", fullgraph=True)
    assert_refused("packed-cache", step, TOKENS[:, :1], past_key_values=cache)
    cache.reset()
    with hotshoe.record() as log:
        close(in_steps(model, cache, 8, 1, positions=positions), stock)
    assert {receipt.provider for receipt in log.receipts} == {"cpu"}
    assert sum(receipt.calls for receipt in log.receipts) == 4


@pytest.mark.parametrize("way", PACKS)
def test_separating_more_than_stock_warns_once_and_can_be_switched_off(way):
    model = models.decoder().model
    stock = model(TOKENS, **PACKS[way]).logits
    with models.attached(model, calls=2), pytest.warns(match="separate_documents=False") as caught:
        outputs = [model(TOKENS, **PACKS[way]).logits for _ in range(2)]
    assert len(caught) == 1
    assert (outputs[0] - stock).abs().max() > 0.1
    with models.attached(model, separate_documents=False), warnings.catch_warnings():
        warnings.simplefilter("error")
        close(model(TOKENS, **PACKS[way]).logits, stock)


@pytest.mark.parametrize("separate", [False, True])
def test_documents_that_stock_separates_stay_apart_without_a_warning(separate):
    model, inputs = models.decoder().model, dict(position_ids=POSITIONS, use_cache=False)
    stock = model(TOKENS, **inputs).logits
    with models.attached(model, calls=2, separate_documents=separate), warnings.catch_warnings():
        warnings.simplefilter("error")
        close(model(TOKENS, **inputs).logits, stock)
        close(model(TOKENS, **inputs, **PACKS["offsets"]).logits, stock)


def test_the_keyword_must_be_a_flag():
    with pytest.raises(hotshoe.InputError, match="separate_documents"):
        hotshoe.attach(models.decoder().model, "cpu", separate_documents="stock")


@pytest.mark.parametrize("family", ["gpt2", "bert", "opt", "llama"])
@pytest.mark.parametrize(
    "way", ["keyword", "forward", "config", "later config", "name", "compiled"]
)
def test_attention_weights_are_refused_however_they_are_asked_for(family, way):
    config = AutoConfig.for_model(family, **SIZES, output_attentions=way == "config")
    name = "hotshoe" if way == "name" else "eager"
    model = AutoModel.from_config(config, attn_implementation=name).eval()
    config = model.config
    if way != "name":
        hotshoe.attach(model, "cpu")
    if way == "later config":
        config.output_attentions = True
    torch.compiler.reset()
    calls = {"forward": model.forward, "compiled": torch.compile(model, backend="eager")}
    asked = {} if "config" in way else dict(output_attentions=True)
    assert_refused("attention-weights", calls.get(way, model), TOKENS, **asked)
    assert model(TOKENS, output_attentions=False).attentions is None


@pytest.mark.parametrize("way", ["keyword", "generation config"])
def test_generation_refuses_attention_weights(way):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)).eval()
    hotshoe.attach(model, "cpu")
    asked = dict(output_attentions=True, return_dict_in_generate=True)
    if way == "generation config":
        asked = dict(generation_config=transformers.GenerationConfig(**asked, max_new_tokens=2))
    assert_refused("attention-weights", model.generate, TOKENS, **asked)


def test_only_a_skipped_tower_gives_its_weights():
    config = transformers.CLIPConfig(text_config=SIZES, vision_config=dict(SIZES, image_size=64))
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    model.config.vision_config.output_attentions = True
    inputs = TOKENS, torch.randn(1, 3, 64, 64)
    stock = model(*inputs).vision_model_output.attentions
    assert len(stock) == 2
    with hotshoe.attach(model, "cpu"):
        assert_refused("attention-weights", model, *inputs)
    with models.attached(model, skip=["vision_model"]):
        close(model(*inputs).vision_model_output.attentions, stock)


def test_a_change_to_the_config_that_the_model_was_built_from_still_reaches_it():
    model = models.decoder().model
    config = model.config
    with models.attached(model):
        config.output_hidden_states = True
        assert len(model(TOKENS).hidden_states) == 3


def test_a_model_that_was_on_sdpa_computes_with_a_bool_mask():
    model, padding = models.decoder(implementation="sdpa").model, models.padded("left")

    def hidden():
        embeds = torch.zeros(3, 11, 32)
        mask = masking_utils.create_causal_mask(
            model.config, embeds, padding["attention_mask"], None
        )
        return mask.logical_not(), ~mask

    stock = hidden()
    with hotshoe.attach(model, "cpu"):
        close(hidden(), stock)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("side", ["right", "none"])
def test_a_layer_that_denies_being_causal_does_as_it_did_before(implementation, side):
    """Without padding, `sdpa` drops the causal mask and goes by the layer, as in PaliGemma."""
    model = models.decoder("gemma", implementation, use_bidirectional_attention=True).model
    batch = models.padded(side)
    stock = model(**batch).logits
    with hotshoe.attach(model, "cpu"), hotshoe.record() as log:
        close(model(**batch).logits, stock)
    assert [receipt.calls for receipt in log.receipts] == [1, 1]


def test_a_layer_that_derives_is_causal_from_its_mask_stays_causal():
    config = transformers.MoonshineConfig(**dict(SIZES, hidden_size=64), initializer_range=0.2)
    model = AutoModel.from_config(config, attn_implementation="sdpa").eval()
    inputs = dict(input_values=torch.randn(1, 2000), decoder_input_ids=TOKENS)
    stock = model(**inputs).last_hidden_state
    with models.attached(model) as log:
        close(model(**inputs).last_hidden_state, stock)
    assert "causal" in {name for receipt in log.receipts for name in receipt.options}


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, real):
        return self.model(input_ids=tokens, attention_mask=real, use_cache=False).logits


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_keeps_neither_the_padding_nor_the_length_of_its_example():
    model = Logits(models.decoder("gemma2").model)
    real = torch.arange(9)[None] >= 3
    expected = model(TOKENS, real)
    with hotshoe.attach(model, "cpu"), hotshoe.record() as log:
        traced = torch.jit.trace(model, (TOKENS[:, :3], real[:, -3:]), check_trace=False)
    assert {receipt.provider for receipt in log.receipts} == {"cpu"}
    close(traced(TOKENS, real)[real], expected[real])
