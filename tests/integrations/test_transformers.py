"""The ways in which transformers describes what a query may see. Eager attention is the truth."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, StaticCache, masking_utils

import doubles
import hotshoe
import hotshoe.integrations.transformers
import models
from comparing import codes

DOCUMENTS = (5, 1, 7)
FAMILIES = ["llama", "gemma2", "gpt_oss"]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def options(log):
    return {name for receipt in log.receipts for name in receipt.options}


def compared(model, run, backend="cpu"):
    """Return the log of a run that matched the stock one, with every module on `backend`."""
    stock = run(model)
    with models.attached(model, backend, calls=None) as log:
        close(run(model), stock)
    return log


def logits(batch):
    return lambda model: model(**batch).logits[batch["attention_mask"].bool()]


def packed_batch():
    tokens = torch.randint(2, 64, (1, sum(DOCUMENTS)))
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    return tokens, positions


def one_by_one(model, tokens):
    return torch.cat([model(document).logits for document in tokens.split(DOCUMENTS, 1)], 1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("side", ["left", "right", "hole", "none"])
def test_padding_causality_and_windows_arrive_as_such(family, side):
    log = compared(models.decoder(family).model, logits(models.padded(side)))
    assert "mask" not in options(log)
    assert "causal" in options(log)
    assert ("key_mask" in options(log)) == (side != "none")
    windows = {receipt.options.get("window_size") for receipt in log.receipts}
    assert windows == ({None} if family == "llama" else {None, (3, -1)})


def test_rows_that_see_only_padding_stay_finite():
    model = models.decoder().model
    with models.attached(model):
        assert model(**models.padded("left")).logits.isfinite().all()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["left", "none"])
def test_generation(family, cache, side):
    def run(model):
        result = model.generate(
            **models.padded(side), max_new_tokens=5, do_sample=False, cache_implementation=cache,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        return torch.stack(result.logits)

    assert "mask" not in options(compared(models.decoder(family).model, run))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("side", ["left", "none"])
def test_generation_on_a_flash_attention_shaped_provider(family, side, monkeypatch):
    backend = doubles.install(monkeypatch, "varlen_only", doubles.build(dense=False))
    model = models.decoder(family).model
    for cache in ("dynamic", "static"):
        arguments = dict(models.padded(side), max_new_tokens=4, cache_implementation=cache)
        compared(model, lambda model, given=arguments: model.generate(**given), backend)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_static_cache_filled_in_pieces_without_a_mask_ignores_its_unwritten_slots(family):
    tokens = models.padded("none")["input_ids"]

    def run(model):
        cache = StaticCache(model.config, max_cache_len=14)
        pieces = tokens.split((3, 5, 1, 2), 1)
        return torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1)

    assert "mask" not in options(compared(models.decoder(family).model, run))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["no cache", "cache", "all-ones mask", "cu_seq_lens"])
def test_packed_documents_do_not_see_each_other(family, way):
    model = models.decoder(family).model
    tokens, positions = packed_batch()
    offsets = torch.tensor([0, 5, 6, 13], dtype=torch.int32)
    arguments = {
        "no cache": dict(use_cache=False),
        "cache": dict(use_cache=True),
        "all-ones mask": dict(attention_mask=torch.ones_like(tokens)),
        "cu_seq_lens": dict(
            cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=7, max_length_k=7
        ),
    }[way]
    separate = one_by_one(model, tokens)
    with models.attached(model) as log:
        close(model(tokens, position_ids=positions, **arguments).logits, separate)
    assert [receipt.options.get("packed") for receipt in log.receipts] == [True, True]


def test_offsets_alone_separate_documents():
    model = models.decoder().model
    tokens, _ = packed_batch()
    separate = one_by_one(model, tokens)  # rotary positions count only by their differences
    with models.attached(model):
        close(model(tokens, cu_seq_lens_q=torch.tensor([0, 5, 6, 13])).logits, separate)


def test_each_row_of_a_batch_is_packed_in_its_own_way():
    tokens = torch.randint(2, 64, (3, 6))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 4, 5], [3, 4, 0, 0, 1, 2]])
    arguments = dict(input_ids=tokens, position_ids=positions, use_cache=False)
    log = compared(models.decoder("gemma2").model, lambda model: model(**arguments).logits)
    assert "packed" in options(log)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_packed_documents_stay_apart_in_a_padded_batch(family):
    model = models.decoder(family).model
    rows = [[(0, 5), (5, 9)], [(2, 4), (6, 12)], [(3, 12)]]  # each document's start and end
    ids = torch.randint(3, 50, (3, 12))
    mask, positions = torch.zeros_like(ids), torch.zeros_like(ids)
    documents = [(row, slice(*span)) for row, spans in enumerate(rows) for span in spans]
    for place in documents:
        mask[place], positions[place] = 1, torch.arange(len(ids[place]))
    with torch.no_grad():
        alone = [model(ids[place][None]).logits[0] for place in documents]
        with models.attached(model):
            logits = model(ids, attention_mask=mask, position_ids=positions).logits
            mask[2, 6] = 0
            with pytest.raises(hotshoe.UnsupportedError, match="a hole inside"):
                model(ids, attention_mask=mask, position_ids=positions)
    torch.testing.assert_close([logits[place] for place in documents], alone, atol=1e-4, rtol=1e-4)


def test_offsets_beside_padding_are_refused():
    model = models.decoder().model
    with hotshoe.attach(model, "cpu"), pytest.raises(hotshoe.UnsupportedError) as caught:
        model(**models.padded("left"), cu_seq_lens_q=torch.tensor([0, 11, 22, 33]))
    assert codes(caught) == {"unsupported-packed-mask"}


def test_a_callers_own_four_dimensional_mask_is_kept():
    visible = (torch.rand(3, 1, 11, 11) < 0.5) | torch.eye(11, dtype=torch.bool)
    batch = dict(models.padded("none"), attention_mask=torch.where(visible, 0.0, -1e30))
    assert "mask" in options(compared(models.decoder().model, lambda m: m(**batch).logits))


def test_a_pattern_that_is_no_band_becomes_a_mask():
    model = models.decoder(
        "llama4_text", attention_chunk_size=4, intermediate_size_mlp=32, num_local_experts=2
    ).model
    assert "mask" in options(compared(model, logits(models.padded("left"))))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_flash_attention_shaped_provider_serves_either_padding(family, side, monkeypatch):
    backend = doubles.install(monkeypatch, "varlen_only", doubles.build(dense=False))
    compared(models.decoder(family).model, logits(models.padded(side)), backend)


@pytest.mark.parametrize("side", ["right", "none"])
@pytest.mark.parametrize("flash", [False, True])
def test_an_encoder_with_a_window_on_both_sides(side, flash, monkeypatch):
    backend = doubles.install(monkeypatch, "flash", doubles.build()) if flash else "cpu"
    config = AutoConfig.for_model(
        "modernbert", vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2, local_attention=4, pad_token_id=0, initializer_range=0.3,
    )  # fmt: skip
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    batch = models.padded(side)
    log = compared(model, lambda m: m(**batch)[0][batch["attention_mask"].bool()], backend)
    assert [receipt.options.get("window_size") for receipt in log.receipts] == [None, (2, 2)]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_encoder_decoder_generation(family, cache):
    if family == "t5":
        models.skip_where_t5_attends_by_hand()
    sizes = {
        "t5": dict(d_kv=8, d_ff=32, num_layers=2, num_heads=4),
        "bart": dict(
            encoder_layers=1, decoder_layers=2, encoder_attention_heads=2,
            decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.3,
        ),
    }[family]  # fmt: skip
    config = AutoConfig.for_model(
        family, vocab_size=64, d_model=32, decoder_start_token_id=0, **sizes
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")

    def run(model):
        result = model.eval().generate(
            **models.padded("right"), max_new_tokens=4, cache_implementation=cache,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        return torch.stack(result.logits)

    compared(model, run)


def test_a_model_that_computes_with_its_mask_gets_the_tensor_of_eager_attention():
    model, batch = models.decoder().model, models.padded("left")

    def mask():
        embeds = torch.zeros(3, 11, 32)
        return masking_utils.create_causal_mask(model.config, embeds, batch["attention_mask"], None)

    eager = mask()
    with hotshoe.attach(model, "cpu"):
        ours = mask()
    assert not isinstance(ours, torch.Tensor)
    bias = torch.randn(11)
    assert ours.shape == eager.shape
    for use in (
        lambda mask: mask[:, :, :, :5],
        lambda mask: bias + mask,
        lambda mask: mask + bias,
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: mask.to(torch.float64),
        lambda mask: mask.squeeze(1) == 0,
    ):
        assert torch.equal(use(ours), use(eager))


def test_a_change_to_the_mask_in_place_is_refused():
    model = models.decoder().model
    with hotshoe.attach(model, "cpu"):
        mask = masking_utils.create_causal_mask(model.config, torch.zeros(3, 11, 32), None, None)
    with pytest.raises(hotshoe.UnsupportedError, match="in place"):
        mask.fill_(0)
    with pytest.raises(hotshoe.UnsupportedError, match="in place"):
        mask[..., :2] = 0


@pytest.mark.parametrize("kept", [0, 1, 3, 20])
def test_layers_that_keep_only_the_last_queries_get_no_quadratic_mask(kept):
    model = models.decoder(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, sliding_window=4,
        layer_types=["sliding_attention", "full_attention"] * 2, global_head_dim=16,
        vocab_size_per_layer_input=64, hidden_size_per_layer_input=8,
    ).model  # fmt: skip
    log = compared(model, lambda m: m(**models.padded("left"), logits_to_keep=kept).logits[:, -5:])
    assert "mask" not in options(log)


def test_an_eager_only_architecture_is_not_made_causal_by_a_flag_that_it_never_reads():
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerBertCrossLayer

    config = transformers.BridgeTowerTextConfig(
        hidden_size=32, num_attention_heads=2, intermediate_size=32, attn_implementation="eager"
    )
    layer, (text, image) = BridgeTowerBertCrossLayer(config).eval(), torch.randn(2, 3, 5, 32)
    assert layer.attention.self.is_causal
    compared(layer, lambda layer: layer(text, image)[0])


def test_learned_queries_are_shared_by_the_batch():
    q, k, v = torch.randn(1, 2, 3, 8), *torch.randn(2, 4, 2, 5, 8)
    with hotshoe.use("cpu"), hotshoe.record() as log:
        out, _ = transformers.AttentionInterface()["hotshoe"](torch.nn.Module(), q, k, v, None)
    assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == [("cpu", 1)]
    close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2))


def test_a_later_change_of_implementation_raises_and_survives_detach():
    fixture = models.decoder()
    with hotshoe.attach(fixture.model, "cpu"):
        fixture.model.set_attn_implementation("sdpa")
        with pytest.raises(hotshoe.UnsupportedError, match="changed to 'sdpa' after"):
            fixture.run()
        with hotshoe.attach(fixture.model, "reference"), hotshoe.record() as log:
            fixture.run()
    assert [receipt.provider for receipt in log.receipts] == ["reference"] * 2
    assert fixture.model.config._attn_implementation == "sdpa"


def test_the_mask_is_worked_out_once_per_forward_and_is_never_quadratic(monkeypatch):
    masks = hotshoe.integrations.transformers_masks
    monkeypatch.setattr(masks, "sdpa_mask", None)
    monkeypatch.setattr(masks, "eager_mask", None)
    seen, run = [], hotshoe.selection.dispatch.forward
    monkeypatch.setattr(
        hotshoe.selection.dispatch, "forward", lambda *given: seen.append(given[1]) or run(*given)
    )
    fixture = models.decoder()
    with hotshoe.attach(fixture.model, "cpu"):
        fixture.run()
    assert seen[0].key_mask is seen[1].key_mask
    assert seen[0].key_mask.shape == (3, 11)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_match_with_sinks_and_windows(checkpointing):
    model, batch = models.decoder("gpt_oss").model.train(), models.padded("right")
    if checkpointing:
        model.gradient_checkpointing_enable()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    def run(model):
        model.zero_grad()
        with torch.enable_grad():
            model(**batch, labels=labels).loss.backward()
        return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}

    assert "sink_gradients" in options(compared(model, run))


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        (dict(block_indices=torch.zeros(1)), "unsupported-argument", "block_indices"),
        (dict(output_attentions=True), "unsupported-attention-weights", "output_attentions"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(arguments, code, named):
    model = models.decoder().model
    with hotshoe.attach(model, "cpu"):
        model(**models.padded("none"), block_indices=None, output_hidden_states=True)
        with pytest.raises(hotshoe.UnsupportedError, match=named) as caught:
            model(**models.padded("none"), **arguments)
    assert codes(caught) == {code}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_registered_name_follows_the_backend_in_force(family):
    stock = models.decoder(family).run()
    fixture = models.decoder(family, implementation="hotshoe")
    for backend in ("reference", "cpu"):
        with hotshoe.use(backend), hotshoe.record() as log:
            close(fixture.run(), stock)
        assert {receipt.provider for receipt in log.receipts} == {backend}
        assert sum(receipt.calls for receipt in log.receipts) == 2


@pytest.mark.parametrize("family", ["bloom", "mpnet"])
def test_an_architecture_off_the_interface_is_refused_by_either_route(family):
    config = AutoConfig.for_model(
        family, vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    model = AutoModel.from_config(config)
    with pytest.raises(hotshoe.UnsupportedError, match="computes its softmax itself") as caught:
        hotshoe.attach(model, "cpu")
    assert codes(caught) == {"unsupported-module"}
    assert model.config._attn_implementation == "eager"
    with pytest.raises(hotshoe.UnsupportedError, match="attention interface"):
        AutoModel.from_config(config, attn_implementation="hotshoe")


def test_a_model_that_shares_the_config_is_left_alone():
    fixture = models.decoder(implementation="sdpa")
    config = fixture.model.config
    twin = type(fixture.model)(config)
    with hotshoe.attach(fixture.model, "cpu"), hotshoe.record() as log:
        fixture.run(twin)
        fixture.model.resize_token_embeddings(80, mean_resizing=False)
    assert not log.receipts
    assert fixture.model.config is config
    assert (config._attn_implementation, config.vocab_size) == ("sdpa", 80)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_skipped_layer_keeps_its_own_implementation_and_mask(implementation):
    fixture = models.decoder("mistral", implementation)
    stock = fixture.run()
    with hotshoe.attach(fixture.model, "cpu", skip=["model.layers.0"]), hotshoe.record() as log:
        close(fixture.run(), stock)
    assert [receipt.module for receipt in log.receipts] == ["model.layers.1.self_attn"]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_one_attached_layer_reads_the_stock_masks_and_their_top_left_causality(implementation):
    model = models.decoder(implementation=implementation).model
    tokens = models.padded("none")["input_ids"]

    def run(_):
        prefill = model(tokens, past_key_values=StaticCache(model.config, max_cache_len=14)).logits
        return prefill, logits(models.padded("left"))(model)

    compared(model.model.layers[1], run)


def test_each_tower_of_a_composite_model_can_have_its_own_backend():
    tower = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.CLIPConfig(
        text_config=dict(tower, vocab_size=64), vision_config=dict(tower, image_size=64)
    )
    model = transformers.CLIPModel(config).eval()
    batch = dict(models.padded("right"), pixel_values=torch.randn(2, 3, 64, 64))
    before = copy.deepcopy(config)
    backends = {"text_model": "cpu", "vision_model": "reference"}
    log = compared(model, lambda model: model(**batch).logits_per_text, backends)
    assert {r.module.partition(".")[0]: r.provider for r in log.receipts} == backends
    assert vars(model.config.text_config) == vars(before.text_config)


def test_a_model_saved_while_attached_loads_as_a_stock_one(tmp_path):
    fixture = models.decoder()
    with hotshoe.attach(fixture.model, "cpu"):
        fixture.model.save_pretrained(tmp_path)
    assert "hotshoe" not in (tmp_path / "config.json").read_text()
    close(fixture.run(AutoModelForCausalLM.from_pretrained(tmp_path)), fixture.run())


def test_a_changed_interface_names_the_versions_that_work(monkeypatch):
    model = models.decoder().model
    monkeypatch.setattr(masking_utils, "sdpa_mask", lambda batch_size, cache_position: None)
    with pytest.raises(hotshoe.UnavailableError, match=r"5\.17\.0 and 5\.27\.1") as caught:
        hotshoe.attach(model, "cpu")
    assert codes(caught) == {"host-interface-changed"}
    assert model.config._attn_implementation == "eager"
