"""Dropout and a bias's gradient, on each route of `attach`."""

import contextlib
import itertools
import random

import pytest
import torch
import transformers
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import nn

import hotshoe
import hotshoe.integrations.diffusers
import models
import oracle

T5 = dict(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)


def by_sdpa(q, k, v, dropout_p):
    heads_first = (it.transpose(1, 2) for it in (q, k, v))
    return hotshoe.scaled_dot_product_attention(*heads_first, None, dropout_p, True).transpose(1, 2)


def by_diffusers(q, k, v, dropout_p):
    return dispatch_attention_fn(q, k, v, None, dropout_p, True, backend="hotshoe")


@pytest.mark.parametrize("attend", [by_sdpa, by_diffusers])
@pytest.mark.parametrize("queries", [20, 32, 45])
def test_a_hosts_call_drops_weights_at_its_rate(attend, queries):
    q, k, v = torch.randn(4, queries, 2, 32), torch.randn(4, 32, 2, 32), torch.eye(32)
    v = v[:, None].expand(4, 32, 2, 32)
    with hotshoe.use("cpu"), hotshoe.record() as log:
        out = attend(q, k, v, 0.25)
    visible, kept = torch.ones(queries, 32).tril().bool(), out.transpose(1, 2) != 0
    expected = oracle.dense(q, k, v, mask=visible, dropout_p=0.25, kept=kept)[0]
    torch.testing.assert_close(out, expected.float())
    assert kept[..., visible].float().mean() == pytest.approx(0.75, abs=0.04)
    assert {(it.provider, it.options["dropout_p"]) for it in log.receipts} == {("cpu", 0.25)}


def encoder_layer():
    tokens = torch.randn(5, 2, 16)
    return models.Fixture(nn.TransformerEncoderLayer(16, 2, 16), lambda model: model(tokens), 1)


@pytest.mark.parametrize("build", [encoder_layer, lambda: models.decoder(attention_dropout=0.1)])
def test_a_model_drops_weights_in_training_only(build):
    fixture = build()
    for is_training in (False, True):
        with models.attached(fixture.model.train(is_training)) as log:
            fixture.forward(fixture.model).sum().backward()
        assert {it.options.get("dropout_p") for it in log.receipts} == {
            0.1 if is_training else None
        }


def test_weights_under_another_mask_than_the_outputs_come_with_a_warning():
    model, x = nn.MultiheadAttention(16, 2, dropout=0.1), torch.randn(5, 2, 16)
    with models.attached(model), pytest.warns(UserWarning, match="another mask"):
        model(x, x, x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_model_gets_the_gradients_of_a_plain_one(use_reentrant):
    found = []
    for is_checkpointed in (False, True):
        fixture = models.decoder(attention_dropout=0.3, use_cache=False)
        if is_checkpointed:
            fixture.model.gradient_checkpointing_enable(dict(use_reentrant=use_reentrant))
        with models.attached(fixture.model.train(), calls=1 + is_checkpointed):
            fixture.forward(fixture.model).square().mean().backward()
        found.append([it.grad for it in fixture.model.parameters()])
    torch.testing.assert_close(*found)


def test_t5s_position_bias_gets_stocks_gradient():
    models.skip_where_t5_attends_by_hand()
    model = transformers.T5Model(transformers.T5Config(**T5, dropout_rate=0.0)).train()
    batch = models.padded("right")
    biases = [it for name, it in model.named_parameters() if "relative_attention_bias" in name]

    def gradients():
        out = model(**batch, decoder_input_ids=batch["input_ids"]).last_hidden_state
        return torch.autograd.grad(out[..., 0].square().mean(), biases)

    stock = gradients()
    with models.attached(model) as log:
        torch.testing.assert_close(gradients(), stock)
    assert any(it.options.get("mask_gradients") for it in log.receipts)


THINGS = ("film", "meal", "hotel", "concert", "novel", "journey", "lecture", "very long holiday")
VERDICTS = (("dull", "awful", "a waste of time"), ("superb", "lovely", "a joy from start to end"))


def loss_curve(name, kind, seed, is_attached):
    """24 steps of telling praise from blame. Only dropout depends on the seed."""
    torch.manual_seed(0)
    model, rng = kind.from_pretrained(name).train(), random.Random(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    is_t5 = model.config.is_encoder_decoder
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3 if is_t5 else 3e-5, fused=True)
    torch.manual_seed(seed)
    losses = []
    with models.attached(model, calls=24) if is_attached else contextlib.nullcontext() as log:
        for _ in range(24):
            labels = [0, 1] * 4
            texts = [f"The {rng.choice(THINGS)} was {rng.choice(VERDICTS[n])}." for n in labels]
            targets = tokenizer([("bad", "good")[n] for n in labels]).input_ids if is_t5 else labels
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            loss = model(**batch, labels=torch.tensor(targets)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert log is None or {it.options["dropout_p"] for it in log.receipts} == {0.1}
    return torch.tensor(losses)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", transformers.AutoModelForSequenceClassification),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_a_pretrained_model_fine_tunes_as_stock_does_under_another_seed(name, kind):
    stock = [loss_curve(name, kind, seed, is_attached=False) for seed in (1, 2, 3)]
    ours = loss_curve(name, kind, 1, is_attached=True)
    spread = max((a - b).abs().mean() for a, b in itertools.combinations(stock, 2))
    assert (ours - torch.stack(stock).mean(0)).abs().mean() < 1.5 * spread
    assert ours[-4:].mean() < ours[:4].mean() / 3
