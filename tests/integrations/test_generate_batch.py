"""transformers' continuous batching. Stock `generate`, a prompt at a time, is the truth."""

import threading

import pytest
import torch
import transformers
from packaging.version import Version

import hotshoe
import hotshoe.integrations.transformers
import models
from comparing import codes
from hotshoe.providers import cpu

PROMPTS = [[3 + (n * 7 + length) % 60 for n in range(length)] for length in (5, 40, 1, 17)]
GREEDY = dict(max_new_tokens=6, do_sample=False, eos_token_id=-1)
IS_OLD = Version(transformers.__version__) < Version("5.27")


@pytest.fixture(autouse=True)
def _refused_on_an_older_release():
    if IS_OLD:
        model = models.decoder().model
        with hotshoe.attach(model, "cpu"), pytest.raises(hotshoe.UnsupportedError, match=r"5\.27"):
            model.generate_batch(PROMPTS)
        pytest.skip("continuous batching is refused on this transformers")


def batched(model, persistent=False, **settings):
    sizes = dict(page_size=16, num_blocks=64, max_batch_tokens=32) | settings
    outputs = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(**GREEDY),
        transformers.ContinuousBatchingConfig(**sizes),
        persistent_manager=persistent,
    )
    return [it.generated_tokens for it in outputs.values()]


def one_by_one(model):
    return [model.generate(torch.tensor([it]), **GREEDY)[0, len(it) :].tolist() for it in PROMPTS]


def routes(log):
    return {(it.provider, it.options.get("page_size")) for it in log.receipts}


@pytest.mark.parametrize(
    ("family", "backend", "pages"),
    [
        ("llama", "cpu", 16),
        ("llama", "reference", 16),
        ("llama", "torch-sdpa", None),
        ("mistral", "cpu", None),  # transformers keeps no table for a sliding window
        ("gemma2", "cpu", None),
        ("gpt_oss", "cpu", None),
        ("diffllama", "cpu", None),  # it changes V after the cache
    ],
)
def test_it_gives_stocks_tokens(family, backend, pages):
    model = models.decoder(family).model
    expected = one_by_one(model)
    with models.attached(model, backend, calls=None) as log:
        assert batched(model) == expected
    assert routes(log) == {(backend, None), (backend, pages)}
    assert sum(it.calls for it in log.receipts) >= 2 * GREEDY["max_new_tokens"]


def test_use_and_record_reach_its_thread():
    expected = one_by_one(models.decoder().model)
    model = models.decoder(implementation="hotshoe").model
    with hotshoe.use("reference"), hotshoe.record() as log:
        assert batched(model) == expected
    assert routes(log) == {("reference", None), ("reference", 16)}
    assert sum(it.calls for it in log.receipts) >= 2 * GREEDY["max_new_tokens"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_padded_steps_give_the_same_tokens(is_compiled):
    model = models.decoder(num_hidden_layers=1).model
    expected = one_by_one(model)
    compiler = transformers.CompileConfig(backend="aot_eager", mode=None) if is_compiled else None
    settings = dict(decode_compile_config=compiler, varlen_compile_config=compiler)
    with models.attached(model, calls=None):
        found = batched(model, q_padding_interval_size=8, kv_padding_interval_size=32, **settings)
    assert found == expected
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("family", "options", "code"),
    [
        ("gemma2", dict(backend="torch-sdpa"), "unsupported-softcap"),
        ("llama", dict(backend="cpu", skip=["model.layers.0"]), "unsupported-module"),
    ],
)
def test_a_refusal_is_raised_before_it_starts(monkeypatch, family, options, code):
    model = models.decoder(family).model
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("it started"))
    with hotshoe.attach(model, **options), pytest.raises(hotshoe.UnsupportedError) as caught:
        batched(model)
    assert codes(caught) == {code}


def test_so_is_a_later_one_at_the_end(monkeypatch):
    def failing(call):
        if threading.current_thread() is not threading.main_thread():
            raise hotshoe.InputError("planted")
        return arguments(call)

    arguments, model = cpu._arguments, models.decoder().model
    monkeypatch.setattr(cpu, "_arguments", failing)
    with hotshoe.attach(model, "cpu"), pytest.raises(hotshoe.InputError, match="planted"):
        batched(model)


def test_a_manager_serves_only_the_attention_that_it_was_made_for():
    model = models.decoder(implementation="sdpa").model
    expected = batched(model, persistent=True)
    with hotshoe.attach(model, "cpu"):
        with pytest.raises(hotshoe.UnsupportedError, match="older than attach"):
            batched(model)
        model.destroy_cached_continuous_batching_manager()
        assert [batched(model, persistent=True) for _ in "ab"] == [expected] * 2
    with pytest.raises(hotshoe.UnsupportedError, match="made for hotshoe"):
        batched(model)
    model.destroy_cached_continuous_batching_manager()
    assert batched(model) == expected


def test_detaching_a_running_model_fails_its_requests():
    model = models.decoder(implementation="sdpa").model
    settings = transformers.ContinuousBatchingConfig(num_blocks=16)
    with hotshoe.attach(model, "cpu"):
        manager = model.init_continuous_batching(transformers.GenerationConfig(**GREEDY), settings)
        manager.start()
    manager.add_requests(PROMPTS)
    with pytest.raises(hotshoe.UnsupportedError, match="made for hotshoe"):
        manager.stop()
    assert not manager.get_result().generated_tokens


def test_an_attached_decoder_alone_and_whole_graphs_are_refused():
    model = models.decoder(implementation="sdpa").model
    with hotshoe.attach(model.model), pytest.raises(hotshoe.UnsupportedError, match="whole model"):
        batched(model)
    with hotshoe.attach(model), pytest.raises(hotshoe.UnsupportedError, match="fullgraph"):
        batched(model, decode_compile_config=transformers.CompileConfig(fullgraph=True))


def test_a_stock_model_beside_an_attached_one_is_left_alone():
    stock = models.decoder(implementation="sdpa").model
    with hotshoe.attach(models.decoder().model, "cpu"), hotshoe.record() as log:
        assert batched(stock) == one_by_one(stock)
    assert not log.receipts
