import asyncio
from itertools import accumulate

import pytest
import torch

import hotshoe
import oracle
from cases import assert_close


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", dynamic=True):
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)


def qkv(*leading, requires_grad=False):
    return [torch.randn(*leading, heads, 16, requires_grad=requires_grad) for heads in (4, 2, 2)]


def calls(log):
    return {receipt.provider: receipt.calls for receipt in log.receipts}


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_dense_compiles_once_for_all_lengths(compiler):
    options = dict(causal=True, window_size=(9, None), softcap=2.0, softmax_scale=0.3)

    def layer(q, k, v, key_mask, mask, sinks):
        return hotshoe.attention(
            q, k, v, key_mask=key_mask, mask=mask, sinks=sinks, return_lse=True, **options
        )

    function = compiled(layer, compiler)
    for number, length in enumerate((21, 33, 150)):
        tensors = qkv(3, length)
        extras = dict(
            key_mask=torch.randint(2, (3, length)),
            mask=torch.randn(length, length),
            sinks=torch.randn(2, 4),
        )
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = function(*tensors, **extras)
        assert_close(found, oracle.dense(*tensors, **extras, **options))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_packed_compiles_once_for_all_packs_with_gradients(compiler):
    function = compiled(
        lambda *inputs: hotshoe.varlen_attention(*inputs, causal=True, return_lse=True), compiler
    )
    for number, lengths in enumerate(([3, 0, 9, 7], [40, 2], [5, 5, 5, 5, 70])):
        offsets = torch.tensor([0, *accumulate(lengths)])
        tensors = qkv(sum(lengths), requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = function(*tensors, offsets)
        expected = oracle.packed(*tensors, offsets, causal=True)
        assert_close(found, expected)
        gradients = [
            torch.autograd.grad(out.square().sum() + lse.sum(), tensors)
            for out, lse in (found, expected)
        ]
        assert_close(*gradients)


@pytest.mark.parametrize("form", [list, hotshoe.Offsets, torch.tensor])
def test_every_form_of_offsets_compiles(form):
    function = compiled(
        lambda q, k, v, offsets, longest: hotshoe.varlen_attention(
            q, k, v, offsets, max_seqlen_q=longest
        )
    )
    for offsets, longest in (([0, 3, 12], 9), ([0, 20, 25], 20)):
        tensors = qkv(offsets[-1])
        assert_close(
            function(*tensors, form(offsets), longest), oracle.packed(*tensors, offsets)[0]
        )


def test_options_passed_as_arguments_are_never_stale():
    function = compiled(lambda *tensors, **options: hotshoe.attention(*tensors, **options))
    tensors = qkv(2, 11)
    for scale, left in ((0.2, 3), (0.7, 3), (0.7, 5)):
        options = dict(softmax_scale=scale, softcap=scale * 3, window_size=(left, 0), causal=True)
        assert_close(function(*tensors, **options), oracle.dense(*tensors, **options)[0])


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_use_around_a_compiled_function_changes_the_provider(compiler, monkeypatch):
    function = compiled(lambda q, k, v: hotshoe.attention(q, k, v) * 2, compiler)
    tensors = qkv(2, 9)
    with hotshoe.record() as log:
        for backend in ("cpu", "reference", "reference", "cpu", "cpu"):
            with hotshoe.use(backend):
                function(*tensors)
    assert calls(log) == {"cpu": 3, "reference": 2}

    function(*tensors)
    monkeypatch.setenv("HOTSHOE_BACKEND", "reference")
    with hotshoe.record() as log:
        function(*tensors)
    assert calls(log) == {"reference": 1}


def test_a_compiled_function_follows_the_forced_instruction_set(monkeypatch):
    function = compiled(lambda q, k, v: hotshoe.attention(q, k, v, backend="cpu"))
    tensors = qkv(2, 9)
    function(*tensors)
    monkeypatch.setenv("HOTSHOE_CPU_ISA", "generic")
    with hotshoe.record() as log:
        function(*tensors)
    assert [receipt.build for receipt in log.receipts] == ["generic"]


def test_tasks_share_a_compiled_function_but_not_a_provider():
    function = compiled(lambda q, k, v: hotshoe.attention(q, k, v))
    tensors = qkv(2, 9)

    async def task(backend):
        with hotshoe.use(backend), hotshoe.record() as log:
            for _ in range(3):
                await asyncio.sleep(0)
                function(*tensors)
        return calls(log)

    async def both():
        return await asyncio.gather(task("cpu"), task("reference"))

    assert asyncio.run(both()) == [{"cpu": 3}, {"reference": 3}]


def test_receipts_count_repeated_and_unused_calls_like_eager_ones():
    def layer(q, k, v):
        hotshoe.attention(q, k, v, window_size=(2, 2), backend="reference")
        return hotshoe.attention(q, k, v, backend="cpu") + hotshoe.attention(q, k, v, backend="cpu")

    tensors = qkv(2, 9, requires_grad=True)
    with hotshoe.record() as eager:
        layer(*tensors).sum().backward()
    with hotshoe.record() as traced:
        compiled(layer, "inductor")(*tensors).sum().backward()
    assert calls(eager) == {"reference": 1, "cpu": 2}
    assert traced.receipts == eager.receipts


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_refusal_keeps_its_type(compiler):
    function = compiled(lambda q: hotshoe.attention(q, q, q, backend="cpu"), compiler)
    for _ in range(2):
        with pytest.raises(hotshoe.UnsupportedError, match="float64") as caught:
            function(torch.randn(2, 5, 2, 8, dtype=torch.float64))
        assert [reason.code for reason in caught.value.reasons] == ["unsupported-dtype"]


def test_compiled_code_checks_offsets_on_every_call():
    function = compiled(lambda *inputs: hotshoe.varlen_attention(*inputs, max_seqlen_q=6))
    tensors, offsets = qkv(10), torch.tensor([0, 5, 10])
    function(*tensors, offsets)
    offsets[1] = 11
    with pytest.raises(hotshoe.InputError, match="never decrease"):
        function(*tensors, offsets)
    offsets[1] = 2
    with pytest.raises(hotshoe.InputError, match="max_seqlen_q is 6"):
        function(*tensors, offsets)


def test_merge_and_apply_sinks_compile():
    def split(q, k, v, sinks):
        parts = [
            hotshoe.attention(q, k[:, keys], v[:, keys], return_lse=True)
            for keys in (slice(4), slice(4, None))
        ]
        merged = hotshoe.merge([out for out, _ in parts], [lse for _, lse in parts])
        return hotshoe.apply_sinks(*merged, sinks)

    tensors, sinks = qkv(2, 11), torch.randn(4)
    assert_close(compiled(split)(*tensors, sinks), oracle.dense(*tensors, sinks=sinks))


def test_options_that_a_caller_leaves_out_are_constants_under_dynamic_shapes():
    sdpa = hotshoe.scaled_dot_product_attention
    run = torch.compile(
        lambda q: sdpa(q, q, q, backend="cpu"), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    q = torch.randn(3, 2, 5, 8)
    with hotshoe.record() as log:
        torch.testing.assert_close(
            run(q), torch.nn.functional.scaled_dot_product_attention(q, q, q)
        )
    assert [(it.provider, it.calls, it.options) for it in log.receipts] == [("cpu", 1, {})]
