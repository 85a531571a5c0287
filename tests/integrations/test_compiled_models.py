"""Attached models under torch.compile(fullgraph=True)."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from diffusers.models.attention import BasicTransformerBlock
from packaging.version import Version
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig, StaticCache, masking_utils

import hotshoe
import models


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, backend="aot_eager", **options):
    return torch.compile(model, backend=backend, fullgraph=True, **options)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        models.qwen_image_transformer,
        models.flux,
        models.wan,
        models.conditional_unet,
        models.decoder,
        functools.partial(models.decoder, "gemma2"),
    ],
    ids=["qwen-image", "flux", "wan", "legacy unet", "llama", "gemma2"],
)
def test_one_graph_gives_the_stock_output_and_the_receipts_of_an_eager_run(build):
    fixture = build()
    stock = fixture.run()
    with hotshoe.attach(fixture.model, "cpu"):
        with hotshoe.record() as eager:
            fixture.run()
        with hotshoe.record() as log:
            close(fixture.run(compiled(fixture.model)), stock)
    assert [(it.provider, it.calls) for it in log.receipts] == [("cpu", 1)] * fixture.layers
    if build is models.conditional_unet:  # only eager code reads its mask, to make it a key_mask
        assert [it.module for it in log.receipts] == [it.module for it in eager.receipts]
    else:
        assert log.receipts == eager.receipts


def test_one_compiled_block_serves_every_layer_and_each_has_its_own_receipt():
    fixture = models.qwen_image_transformer(layers=10)  # more than torch's limit of recompilations
    stock = fixture.run()
    counter = CompileCounterWithBackend("inductor")
    fixture.model.compile_repeated_blocks(fullgraph=True, backend=counter)
    with hotshoe.attach(fixture.model, "cpu"), hotshoe.record() as log:
        torch.testing.assert_close(fixture.run(), stock, atol=2e-3, rtol=2e-3)
    assert counter.frame_count == 1
    assert [(receipt.module, receipt.calls) for receipt in log.receipts] == [
        (f"transformer_blocks.{layer}.attn", 1) for layer in range(10)
    ]


@pytest.mark.parametrize("build", [models.flux, models.conditional_unet, models.decoder])
def test_a_model_that_was_compiled_first_follows_attach_and_detach(build):
    fixture = build()
    model = compiled(fixture.model, "eager")

    with hotshoe.attach(fixture.model, "cpu") as attachment:
        paths = list(attachment.backends)
    assert len(paths) == fixture.layers

    def receipts():
        with hotshoe.record() as log:
            fixture.run(model)
        return [(receipt.module, receipt.provider, receipt.calls) for receipt in log.receipts]

    assert receipts() == []
    for backend in ("cpu", "reference"):
        with hotshoe.attach(model, backend):
            assert receipts() == [(path, backend, 1) for path in paths]
    assert receipts() == []


def test_a_model_with_a_cache_recompiles_in_a_thread_that_never_ran_it_eagerly():
    fixture = models.decoder(num_hidden_layers=1)
    model = compiled(fixture.model, "eager")

    def run():
        for backend in ("cpu", "reference"):
            with models.attached(model, backend):
                fixture.run(model)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


@pytest.mark.parametrize("build", [models.flux, models.conditional_unet])
def test_a_compiled_training_step_with_checkpointing(build):
    """torch cannot enter a function mode inside a compiled checkpoint, so that graph breaks."""
    fixture = build()
    fixture.model.enable_gradient_checkpointing()
    weight = next(p for name, p in fixture.model.named_parameters() if "to_k.weight" in name)
    stock = torch.autograd.grad(fixture.forward(fixture.model).square().mean(), weight)
    with hotshoe.attach(fixture.model, "cpu") as attachment, hotshoe.record() as log:
        whole = not attachment.function_mode
        model = torch.compile(fixture.model, backend="aot_eager", fullgraph=whole)
        close(torch.autograd.grad(fixture.forward(model).square().mean(), weight), stock)
    assert {(it.module, it.provider) for it in log.receipts} == set(attachment.backends.items())


@torch.no_grad()
def test_one_compiled_block_of_legacy_processors_serves_every_layer():
    blocks = torch.nn.Sequential(*(BasicTransformerBlock(16, 2, 8) for _ in range(3)))
    x, counter = torch.randn(2, 5, 16), CompileCounterWithBackend("aot_eager")
    stock = blocks(x)
    for block in blocks:
        block.compile(fullgraph=True, backend=counter)
    with hotshoe.attach(blocks, "cpu"), hotshoe.record() as log:
        close(blocks(x), stock)
    assert counter.frame_count == 1
    assert [receipt.module for receipt in log.receipts] == ["0.attn1", "1.attn1", "2.attn1"]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_packed_documents_stay_packed(family):
    model = models.decoder(family).model
    tokens = torch.randint(2, 64, (2, 9))
    with torch.no_grad():
        for first_row in ([0, 1, 2, 3, 4, 5, 0, 1, 2], range(9)):
            positions = torch.tensor([[*first_row], [0, 0, 1, 2, 3, 4, 5, 6, 0]])
            stock = model(tokens, position_ids=positions, use_cache=False).logits
            with models.attached(model) as log:
                close(compiled(model)(tokens, position_ids=positions, use_cache=False)[0], stock)
            assert [receipt.options.get("packed") for receipt in log.receipts] == [True, True]


@torch.no_grad()
def test_documents_that_a_compiled_forward_cannot_separate_are_refused():
    model = models.decoder().model
    tokens, positions = torch.randint(2, 64, (1, 4)), torch.tensor([[0, 1, 0, 1]])
    with hotshoe.attach(model, "cpu"), pytest.raises(hotshoe.UnsupportedError, match="use_cache"):
        compiled(model)(tokens, position_ids=positions, use_cache=True)


def test_a_compiled_forward_never_takes_blocks_for_a_causal_mask():
    import hotshoe.integrations.transformers

    config = AutoConfig.for_model("llama", attn_implementation="hotshoe")

    def mask(embeds, positions, blocks):
        seen = masking_utils.create_causal_mask(
            config, embeds, None, None, positions, block_sequence_ids=blocks
        )
        return seen.mask if seen.offsets is None else seen.offsets[0]

    inputs = torch.zeros(1, 4, 8), torch.arange(4)[None], torch.tensor([[-1, 0, 0, -1]])
    if Version(transformers.__version__) < Version("5.18"):  # its mask function shows the blocks
        rows = [[1, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
        assert compiled(mask)(*inputs).int().tolist() == [[rows]]
        return
    with pytest.raises(hotshoe.UnsupportedError, match="pass attention_mask"):
        compiled(mask)(*inputs)


@pytest.mark.parametrize("inside_generate", [False, True])
@torch.no_grad()
def test_decoding_with_a_static_cache_compiles_once(inside_generate):
    model, batch = models.decoder().model, models.padded("left")

    def decode():
        if inside_generate:
            result = model.generate(
                **batch, max_new_tokens=5, cache_implementation="static",
                output_logits=True, return_dict_in_generate=True,
            )  # fmt: skip
            return torch.stack(result.logits)
        cache = StaticCache(model.config, max_cache_len=16)
        model(batch["input_ids"], past_key_values=cache)
        steps = batch["input_ids"][:, :4].split(1, 1)
        return torch.stack([model(step.clone(), past_key_values=cache).logits for step in steps])

    stock = decode()
    counter = CompileCounterWithBackend("aot_eager")
    eager, step = model.model.forward, compiled(model.model.forward, counter)
    model.model.forward = lambda input_ids, **rest: (step if input_ids.shape[1] == 1 else eager)(
        input_ids.clone(memory_format=torch.contiguous_format), **rest
    )
    with models.attached(model, calls=5) as log:
        close(decode(), stock)
    assert counter.frame_count == 1
    assert {"mask" in receipt.options for receipt in log.receipts} == {False}


@torch.no_grad()
def test_dynamic_lengths_compile_once():
    model = models.decoder().model
    dynamic = compiled(model, dynamic=True)
    batches = [models.padded("right", length) for length in (11, 13)]
    stock = [model(**batch).logits for batch in batches]
    with models.attached(model, calls=2):
        close(dynamic(**batches[0]).logits, stock[0])
        with torch.compiler.set_stance("fail_on_recompile"):
            close(dynamic(**batches[1]).logits, stock[1])


@torch.no_grad()
def test_a_module_that_calls_hotshoes_sdpa_follows_its_attachment():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return hotshoe.scaled_dot_product_attention(x, x, x)

    model, x = Layer(), torch.randn(2, 2, 5, 8)
    stock = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    with hotshoe.use("cpu"), hotshoe.record() as log:
        close(compiled(model)(x), stock)
        with torch.device("cpu"):  # another function mode
            close(compiled(model)(x), stock)
    assert [(it.provider, it.module, it.calls) for it in log.receipts] == [("cpu", None, 2)]
    with hotshoe.attach(model, "reference"), hotshoe.record() as log:
        close(compiled(model)(x), stock)
    assert [(receipt.provider, receipt.module) for receipt in log.receipts] == [("reference", "")]


def test_multi_head_attention_is_served_across_a_graph_break():
    model, x = (
        torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True),
        torch.randn(2, 5, 16),
    )
    stock = model(x)
    with hotshoe.attach(model, "cpu") as attachment, hotshoe.record() as log:
        close(torch.compile(model, backend="aot_eager")(x), stock)
    assert attachment.function_mode == ("self_attn",)
    assert [(it.module, it.provider, it.calls) for it in log.receipts] == [("self_attn", "cpu", 1)]
