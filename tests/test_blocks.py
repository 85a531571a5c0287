"""`Blocks`, and a block mask on every path that a call can take."""

import copy
import gc
import io
import pickle
import re
import weakref

import pytest
import torch

import hotshoe
import oracle
from cases import (
    DTYPES,
    assert_accurate,
    assert_accurate_gradients,
    assert_accurate_with_dropout,
    assert_close,
    lengths_for_blocks,
    random_case,
    with_blocks,
    with_dropout,
)
from comparing import assert_matches, tensors
from hotshoe import Blocks, InputError
from hotshoe.core.call import checked_call
from hotshoe.providers import reference
from hotshoe.selection import dispatch

SIZE = (2, 4)  # `tensors` has 5 queries and 9 keys: 3 by 3 blocks, the last ones short


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    torch.compiler.reset()
    return request.param


def some_map(*shape):
    return torch.rand(shape or (2, 4, 3, 3)) < 0.6


def dense_seeds(count):
    seeds = range(2 * count)
    return [it for it in seeds if not random_case(it, torch.float32, lambda _: (1, 1)).offsets]


@pytest.mark.parametrize("seed", dense_seeds(20))
def test_random_calls_with_every_option(seed):
    case = with_blocks(random_case(seed, DTYPES[seed % 3], lengths_for_blocks), seed)
    assert_accurate(case)
    assert_accurate_gradients(case)


@pytest.mark.parametrize("seed", dense_seeds(4))
def test_with_dropout(seed):
    case = with_blocks(random_case(seed, torch.float32, lengths_for_blocks), seed)
    assert_accurate_with_dropout(with_dropout(case, seed))


def test_the_definition_token_by_token(backend):
    q, k, _ = tensors()
    visible, identity = some_map(), torch.eye(9)[None, :, None].expand(2, 9, 2, 9)
    with hotshoe.record() as log:
        out = hotshoe.attention(q, k, identity, block_mask=Blocks(visible, SIZE), backend=backend)
    for b, i, h, j in torch.ones(out.shape).nonzero().tolist():
        assert (out[b, i, h, j] > 0) == visible[b, h, i // 2, j // 4]
    assert [(it.provider, it.options["block_mask"]) for it in log.receipts] == [(backend, SIZE)]


@pytest.mark.parametrize("shape", [(), (3,), (3, 1), (4, 1, 3), (2, 1, 3, 3), (1, 4, 3, 3)])
def test_the_map_broadcasts(backend, shape):
    blocks = Blocks(torch.rand(shape) < 0.7, SIZE)
    assert_matches(backend, *tensors(), gradients=True, block_mask=blocks)


def test_a_block_may_be_larger_than_any_sequence(backend):
    q, k, v = tensors()
    found = hotshoe.attention(
        q, k, v, block_mask=Blocks(torch.tensor(True), 10**30), backend=backend
    )
    assert_close(found, oracle.dense(q, k, v)[0])


def test_auto_takes_the_cpu_kernel():
    inputs, blocks = tensors(), Blocks(some_map(), SIZE)
    plan = hotshoe.explain(*inputs, block_mask=blocks)
    assert (plan.provider, "block_mask=(2, 4)" in str(plan)) == ("cpu", True)
    assert assert_matches("auto", *inputs, block_mask=blocks).provider == "cpu"


@pytest.mark.parametrize(
    ("visible", "size", "said"),
    [
        (torch.ones(3, 3), 4, "bool tensor that broadcasts to (batch, heads, query blocks, key"),
        (torch.ones(3, 3, dtype=torch.int32), 4, "got a torch.int32 tensor of shape (3, 3)"),
        (some_map(1, 1, 1, 3, 3), 4, "of shape (1, 1, 1, 3, 3)"),
        ([[True]], 4, "visible must be a torch.Tensor"),
        (some_map().to_sparse(), 4, "strided"),
        *((some_map(), it, "each at least 1") for it in (0, -1, (4, 0), (), (4,), [1, 2, 3])),
        *((some_map(), it, "must be an integer") for it in (2.0, True, None, "64", (4, None))),
    ],
)
def test_a_wrong_map_or_size(visible, size, said):
    with pytest.raises(InputError, match=re.escape(said)):
        Blocks(visible, size)


@pytest.mark.parametrize("shape", [(2, 2), (3, 4), (2, 3, 3), (3, 4, 3, 3), (0, 3)])
@pytest.mark.parametrize("function", [hotshoe.attention, hotshoe.explain])
def test_a_map_that_does_not_fit_is_told_the_expected_shape(function, shape):
    inputs = tensors()
    function(*inputs, block_mask=Blocks(some_map(), SIZE))  # a known signature must not hide it
    with pytest.raises(InputError, match=rf"= \(2, 4, 3, 3\), .* got {re.escape(str(shape))}"):
        function(*inputs, block_mask=Blocks(some_map(*shape), SIZE))


def test_only_blocks_are_a_block_mask_and_only_in_a_dense_call():
    q, k, v = tensors()
    for wrong in (some_map(), (some_map(), SIZE), True, (2, 4)):
        with pytest.raises(InputError, match=r"must be a hotshoe\.Blocks"):
            hotshoe.attention(q, k, v, block_mask=wrong)
    with pytest.raises(InputError, match="dense calls"):
        hotshoe.explain(q[0], k[0], v[0], [0, 5], [0, 9], block_mask=Blocks(some_map(), SIZE))


def test_it_owns_a_copy(backend):
    inputs, visible = tensors(), some_map()
    blocks = Blocks(visible, SIZE)
    expected = oracle.dense(*inputs, block_mask=blocks)[0]
    visible.logical_not_()
    blocks.visible.zero_()
    assert_close(hotshoe.attention(*inputs, block_mask=blocks, backend=backend), expected)


def test_repeated_calls_follow_each_map_and_keep_none(backend):
    inputs = tensors()
    for size in (SIZE, SIZE, (2, 3), SIZE):  # both sizes have maps of one shape
        blocks = Blocks(some_map(), size)
        assert_matches(backend, *inputs, block_mask=blocks)
        assert_matches(backend, *inputs)
        owned = weakref.ref(checked_call(*inputs, block_mask=blocks).block_mask.visible)
        del blocks
        gc.collect()
        assert owned() is None


def test_blocks_from_inference_mode_can_train(backend):
    with torch.inference_mode():
        blocks = Blocks(some_map(), SIZE)
    assert_matches(backend, *tensors(), gradients=True, block_mask=blocks)


def through_torch_save(blocks):
    torch.save(blocks, file := io.BytesIO())
    with torch.serialization.safe_globals([Blocks]):
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), through_torch_save]
)
def test_a_copy_has_the_map_and_nothing_derived(twin_of):
    inputs, blocks = tensors(), Blocks(some_map(), SIZE)
    checked_call(*inputs, block_mask=blocks).block_mask.derived("key", lambda: "old")
    twin = twin_of(blocks)
    assert (twin.size, twin.visible.tolist()) == (SIZE, blocks.visible.tolist())
    fitted = checked_call(*inputs, block_mask=twin).block_mask
    assert [fitted.derived("key", lambda it=it: it) for it in ("new", "newer")] == ["new", "new"]


def test_an_expanded_map_is_stored_once():
    blocks = Blocks(some_map(50, 50).expand(8, 32, -1, -1), 1)
    assert blocks.visible.shape == (8, 32, 50, 50)
    assert len(pickle.dumps(blocks)) < 2 * 50 * 50


def test_it_follows_q_to_its_device_once():
    blocks, on_meta = Blocks(some_map(), SIZE), [it.to("meta") for it in tensors()]
    first, second = (checked_call(*on_meta, block_mask=blocks).block_mask.visible for _ in "12")
    assert (first.is_meta, first is second) == (True, True)
    assert hotshoe.attention(*on_meta, block_mask=blocks, backend="reference").is_meta
    with pytest.raises(InputError, match="block_mask is on meta"):
        hotshoe.attention(*tensors(), block_mask=Blocks(some_map().to("meta"), SIZE))


@pytest.mark.parametrize("queries", [slice(None), slice(4, 9), slice(3, None), slice(1, None, 3)])
@pytest.mark.parametrize("keys", [slice(7), slice(6, None), slice(4, 4), slice(None, None, 2)])
def test_a_slice_of_a_call_keeps_its_part_of_the_map(queries, keys):
    q, k, v = tensors((2, 11), (2, 14))
    visible = some_map(2, 4, 3, 4)
    part = checked_call(q, k, v, block_mask=Blocks(visible, 4)).sliced(queries, keys)
    mask = visible.repeat_interleave(4, 2).repeat_interleave(4, 3)[..., :11, :14]
    expected = oracle.dense(q[:, queries], k[:, keys], v[:, keys], mask=mask[..., queries, keys])
    assert_close(dispatch.run(part, "reference")[0], expected[0])


def test_references_chunks_cut_through_blocks(monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_PER_CHUNK", 3 * 4 * 9)
    assert_matches("reference", *tensors(), gradients=True, block_mask=Blocks(some_map(), SIZE))


def test_the_backward_pass_from_a_given_lse(backend):
    inputs, blocks = [it.requires_grad_() for it in tensors()], Blocks(some_map(), SIZE)
    out, lse = oracle.dense(*inputs, block_mask=blocks)
    d_out = torch.randn(out.shape)
    call = checked_call(*inputs, block_mask=blocks)
    found = dispatch.run_backward(call, backend, out.float(), lse.float(), d_out)
    assert_close(found[:3], torch.autograd.grad(out, inputs, d_out.double()))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_one_graph_serves_other_maps_and_lengths(backend, compiler, is_made_inside):
    def attend(q, k, v, block_mask, **options):
        if is_made_inside:
            block_mask = Blocks(block_mask.visible, SIZE)
        return hotshoe.attention(q, k, v, block_mask=block_mask, **options)

    run = torch.compile(attend, fullgraph=True, dynamic=True, backend=compiler)
    for n, (queries, keys) in enumerate([(9, 26), (9, 26), (13, 33), (20, 44)]):
        blocks = Blocks(some_map(3, 4, -(-queries // 2), -(-keys // 4)), SIZE)
        inputs = tensors((3, queries), (3, keys))
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            receipt = assert_matches(backend, *inputs, run=run, gradients=True, block_mask=blocks)
        assert (receipt.provider, receipt.options["block_mask"]) == (backend, SIZE)


def test_a_compiled_call_follows_a_new_size(backend):
    run = torch.compile(hotshoe.attention, fullgraph=True, backend="aot_eager")
    for size in ((2, 4), (2, 3), (2, 4)):
        blocks = Blocks(some_map(), size)
        receipt = assert_matches(backend, *tensors(), run=run, block_mask=blocks)
        assert receipt.options["block_mask"] == size


class Sparse(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.blocks = backend, Blocks(some_map(), SIZE)

    def forward(self, q, k, v, visible):
        both = self.blocks, Blocks(visible, SIZE)
        return [hotshoe.attention(q, k, v, block_mask=it, backend=self.backend) for it in both]


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_holds_a_map_or_takes_one(backend, strict):
    model, file = Sparse(backend), io.BytesIO()
    torch.export.save(torch.export.export(model, (*tensors(), some_map()), strict=strict), file)
    inputs, visible = tensors(), some_map()
    with hotshoe.record() as log:
        found = torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs, visible)
    both = model.blocks, Blocks(visible, SIZE)
    assert_close(found, [oracle.dense(*inputs, block_mask=it)[0] for it in both])
    seen = [(it.provider, it.calls, it.options["block_mask"]) for it in log.receipts]
    assert seen == [(backend, 2, SIZE)]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_takes_other_maps_and_rejects_one_that_does_not_fit(backend):
    def attend(q, k, v, visible):
        return hotshoe.attention(q, k, v, block_mask=Blocks(visible, SIZE), backend=backend)

    traced = torch.jit.trace(attend, (*tensors(), some_map()))
    inputs, visible = tensors((2, 8), (2, 17)), some_map(2, 4, 4, 5)
    assert_close(
        traced(*inputs, visible), oracle.dense(*inputs, block_mask=Blocks(visible, SIZE))[0]
    )
    with pytest.raises(RuntimeError, match="must match"):
        traced(*inputs, some_map())


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
def test_vmap_and_grad(backend, dims):
    def loss(attend, q, visible):
        return attend(q, k, v, block_mask=Blocks(visible, SIZE))[0].square().sum()

    def ours(*inputs, **options):
        return hotshoe.attention(*inputs, return_lse=True, backend=backend, **options)

    _, k, v = tensors()
    stacks = torch.randn(3, 2, 5, 4, 16), some_map(3, 1, 4, 3, 3)
    given = [it if dim == 0 else it[0] for it, dim in zip(stacks, dims, strict=True)]
    with hotshoe.record() as log:
        found = torch.vmap(torch.func.grad(lambda *it: loss(ours, *it)), dims)(*given)
    assert {it.provider for it in log.receipts} == {backend}
    for n, gradient in enumerate(found):
        q, visible = (it[n if dim == 0 else 0] for it, dim in zip(stacks, dims, strict=True))
        q = q.clone().requires_grad_()
        assert_close(gradient, torch.autograd.grad(loss(oracle.dense, q, visible), q)[0])


def test_the_audit_passes_a_right_call_and_fails_a_dense_one(backend, monkeypatch):
    inputs, blocks = tensors((2, 100), (2, 90)), Blocks(some_map(2, 4, 7, 6), 16)
    with hotshoe.record(audit=1e-5) as log:
        hotshoe.attention(*inputs, block_mask=blocks, causal=True, backend=backend)
    assert [(it.provider, it.error < 1e-5) for it in log.receipts] == [(backend, True)]
    compute = reference.ReferenceKernel.compute
    monkeypatch.setattr(
        reference.ReferenceKernel,
        "compute",
        lambda self, call: compute(self, call._replace(block_mask=None)),
    )
    with pytest.raises(hotshoe.ConformanceError), hotshoe.record(audit=0.05):
        hotshoe.attention(*inputs, block_mask=blocks, backend="reference")
