"""The counts in docs/performance.md, for the forward passes of an attached model."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers

import doubles
import hotshoe
from counting import Counts
from hotshoe.core import modes
from hotshoe.providers.flash.kernel import FlashKernel
from machines import H100

LAYERS, LENGTH = 4, 40
TOKENS = torch.arange(3 * (LENGTH + 2)).view(3, -1) % 50
LEFT = torch.arange(LENGTH + 2) >= torch.tensor([[0], [7], [30]])
RIGHT = LEFT[:, :LENGTH].flip(1)
SIZES = dict(
    vocab_size=50, hidden_size=256, intermediate_size=32, num_hidden_layers=LAYERS,
    num_attention_heads=4, num_key_value_heads=2, head_dim=64,
)  # fmt: skip
CONFIGS = {
    "Llama": lambda: transformers.LlamaConfig(**SIZES),
    "Qwen3 with windows": lambda: transformers.Qwen3Config(
        **SIZES, use_sliding_window=True, sliding_window=16, max_window_layers=2
    ),
}


class Pair:
    """A stock model and an attached copy, whose attention function alone has its ops counted."""

    def __init__(self, config, provider, monkeypatch):
        doubles.pretend(monkeypatch, H100)
        self.provider, self.counts = provider, Counts()
        module = doubles.install_as(monkeypatch, provider)
        module._attend = self.counts.around(module._attend)
        self.stock = transformers.AutoModel.from_config(config, dtype=torch.float16).eval()
        self.attached = copy.deepcopy(self.stock)
        self.attachment = hotshoe.attach(
            self.attached, "auto" if provider == "fa3-standalone" else provider
        )
        table = transformers.AttentionInterface._global_mapping
        attention, self.counts.is_paused = table["hotshoe:bool-mask"], True

        def counted(module, q, k, v, *arguments, **options):
            self.counts.watch(k, v)
            self.kept.append((k, v))  # so that no other tensor takes their place
            with mock.patch.object(self.counts, "is_paused", False):
                return attention(module, q, k, v, *arguments, **options)

        self.kept = []
        monkeypatch.setitem(table, "hotshoe:bool-mask", counted)

    def count(self, run, rows):
        """Compare a second pass of `run(model)()` with stock. Return the number of preparations."""
        expected = run(self.stock)().last_hidden_state
        run(self.attached)()
        step = run(self.attached)
        prepare = mock.patch.object(
            FlashKernel, "plan", autospec=True, side_effect=FlashKernel.plan
        )
        with prepare as prepared, hotshoe.record() as log, self.counts.counting():
            found = step().last_hidden_state
        assert {it.provider for it in log.receipts} == {self.provider}
        assert sum(it.calls for it in log.receipts) == LAYERS
        torch.testing.assert_close(found[rows], expected[rows], atol=2e-2, rtol=2e-2)
        return prepared.call_count


@pytest.fixture(params=CONFIGS)
def config(request):
    return CONFIGS[request.param]()


@pytest.fixture(params=["fa2-standalone", "fa3-standalone", "fa2-vllm"])
def pair(request, config, monkeypatch):
    made = Pair(config, request.param, monkeypatch)
    yield made
    monkeypatch.undo()
    made.attachment.detach()


def positions(real):
    return (real.cumsum(1) - 1).clamp(min=0)


def decoding(cache_class, **size):
    def run(model):
        cache = cache_class(config=model.config, **size)

        def feed(new):
            return model(TOKENS[:, new], LEFT[:, : new.stop], positions(LEFT)[:, new], cache)

        feed(slice(LENGTH))
        return lambda: feed(slice(LENGTH, LENGTH + 1))

    return run


@torch.no_grad()
def test_padded_decoding_derives_once_a_pass_and_nothing_a_layer(pair, config):
    preparations = pair.count(decoding(transformers.DynamicCache), ...)
    assert preparations <= len(set(getattr(config, "layer_types", None) or [None]))
    assert pair.counts.extras() == ([], 0, ["tolist"])


@pytest.mark.parametrize("real", [LEFT[:, :LENGTH], RIGHT], ids=["left", "right"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_padded_pass_runs_on_flash_attention(pair, real, trains):
    if trains and pair.provider.endswith("vllm"):
        pytest.skip("vLLM's kernels have no backward pass")

    def run(model):
        return lambda: model(TOKENS[:, :LENGTH], real, positions(real), use_cache=not trains)

    with torch.set_grad_enabled(trains):
        assert pair.count(run, real) <= 2
    assert pair.counts.syncs == ["tolist"]
    assert pair.counts.copies <= 2 * LAYERS  # one of K and one of V
    # Under right padding a layer joins two launches. Under a window, offsets are made once.
    others = Counter(pair.counts.ops) - Counter(clone=3 * LAYERS)  # q, K and V at most
    assert others <= (Counter(where=LAYERS, _to_copy=1) if real is RIGHT else Counter())


@torch.no_grad()
@pytest.mark.parametrize("backend", ["cpu", "torch-sdpa"])
def test_a_step_on_a_static_cache_reads_nothing_during_a_capture(config, backend, monkeypatch):
    """It also takes the route of the step before, which has had its first-use check."""
    stock = transformers.AutoModel.from_config(config).eval()
    run, counts = decoding(transformers.StaticCache, max_cache_len=LENGTH + 8), Counts()
    expected = run(stock)().last_hidden_state
    with hotshoe.attach(stock, backend):
        first, step = run(stock), run(stock)
        with hotshoe.record() as warm_up:
            first()
        for module in (modes, hotshoe.integrations.transformers_documents):
            monkeypatch.setattr(module, "is_capturing", lambda tensor: True)
        with hotshoe.record() as log, counts.counting():
            found = step().last_hidden_state
    assert counts.syncs == []
    assert sum(it.calls for it in log.receipts) == LAYERS
    assert log.receipts == warm_up.receipts
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("second", [{}, dict(is_causal=False)], ids=["same kind", "another kind"])
def test_a_mask_that_is_changed_in_place_is_read_again(pair, second):
    embeds, real = torch.randn(3, LENGTH, 256).half(), LEFT[:, :LENGTH].clone()
    for padding, options in ((0, {}), (20, second)):
        real[0, :padding] = False
        found, expected = (
            model(inputs_embeds=embeds, attention_mask=real, use_cache=False, **options)[0]
            for model in (pair.attached, pair.stock)
        )
        torch.testing.assert_close(found[real], expected[real], atol=2e-2, rtol=2e-2)


@torch.no_grad()
@pytest.mark.parametrize("backend", ["cpu", "torch-flash", "torch-sdpa"])
def test_on_a_cpu_nan_in_the_padding_stays_there(backend):
    model, real = transformers.AutoModel.from_config(CONFIGS["Llama"]()), LEFT[:, :LENGTH]
    embeds = torch.randn(3, LENGTH, 256)
    expected = model(inputs_embeds=embeds, attention_mask=real)[0]
    embeds[~real] = torch.nan
    with hotshoe.attach(model, backend):
        found = model(inputs_embeds=embeds, attention_mask=real)[0]
    torch.testing.assert_close(found[real], expected[real], atol=1e-4, rtol=1e-4)
