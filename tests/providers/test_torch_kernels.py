"""torch's own kernels: for real on the CPU, and as far as it goes without a GPU."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import doubles
import hotshoe
import oracle
from comparing import assert_matches, codes, tensors
from hotshoe.core import modes
from hotshoe.core.call import checked_call
from hotshoe.providers.builtin import blocks, cudnn, flex
from hotshoe.providers.registry import PROVIDERS

ON_CPU = ["torch-flash", "torch-sdpa"]
OFFSETS = [0, 3, 3, 10, 12], [0, 6, 8, 12, 12]
SIDES = st.sampled_from([-1, -1, 0, 2, 30])
aten = torch.ops.aten
CUDA_OPS = {
    "torch-flash": aten._flash_attention_forward,
    "torch-efficient": aten._scaled_dot_product_efficient_attention,
    "torch-cudnn": aten._scaled_dot_product_cudnn_attention,
}


@pytest.mark.parametrize("backend", ON_CPU)
@settings(max_examples=80)
@given(
    queries=st.integers(0, 9),
    keys=st.integers(0, 9),
    causal=st.booleans(),
    window=st.tuples(SIDES, SIDES),
    with_key_mask=st.booleans(),
    mask=st.sampled_from([None, None, "bool", "float", "rows", "keys"]),
)
def test_any_dense_call(monkeypatch, backend, queries, keys, causal, window, with_key_mask, mask):
    monkeypatch.setattr(blocks, "_QUERIES_PER_BLOCK", 4)
    q, k, v = tensors((2, queries), (2, keys))
    values = torch.randn(2, 4, queries, keys)
    masks = dict(
        bool=values > 0,
        float=values.masked_fill(values < 0, -torch.inf),
        rows=torch.randn(queries, 1) > 0,
        keys=torch.randn(keys),
    )
    options = dict(causal=causal, window_size=window, mask=masks.get(mask))
    if with_key_mask:
        options["key_mask"] = torch.rand(2, keys) > 0.4
        k[~options["key_mask"]] = v[~options["key_mask"]] = torch.nan
    assert_matches(backend, q, k, v, lse=backend == "torch-flash", gradients=True, **options)


@pytest.mark.parametrize("backend", ON_CPU)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("causal", [False, True])
def test_packs(backend, dtype, causal):
    inputs = tensors((12,), (12,), dtype=dtype)
    lse = backend == "torch-flash"
    assert_matches(backend, *inputs, *OFFSETS, lse=lse, gradients=True, causal=causal)


@pytest.mark.parametrize("backend", ON_CPU)
def test_one_graph_under_torch_compile(backend):
    options = dict(lse=backend == "torch-flash", gradients=True, causal=True)
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=True)
    key_mask = torch.rand(2, 9) > 0.4
    run = compiled(lambda *inputs, **given: hotshoe.attention(*inputs, **given))
    receipt = assert_matches(backend, *tensors(), run=run, key_mask=key_mask, **options)
    assert receipt.build.endswith(", flash")
    run = compiled(lambda *inputs, **given: hotshoe.varlen_attention(*inputs, **given))
    assert_matches(backend, *tensors((12,), (12,)), *map(torch.tensor, OFFSETS), run=run, **options)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_pack_without_values(context):
    with context(), hotshoe.record() as log:
        q, offsets = torch.empty(12, 4, 16), torch.empty(4, dtype=torch.int32)
        out = hotshoe.varlen_attention(q, q, q, offsets, causal=True, backend="torch-sdpa")
    assert out.shape == q.shape
    assert [receipt.provider for receipt in log.receipts] == ["torch-sdpa"]


def test_the_receipt_names_the_kernel_that_sdpa_chose():
    q, k, v = tensors()

    def chosen(v):
        with hotshoe.record() as log, torch.profiler.profile() as profile:
            hotshoe.attention(q, k, v, backend="torch-sdpa")
        ops = {event.name for event in profile.events()}
        return log.receipts[0].build.rpartition(", ")[2], ops

    name, ops = chosen(v)
    assert name == "flash"
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in ops
    name, ops = chosen(v[..., :8])
    assert name == "math"
    assert "aten::_scaled_dot_product_attention_math" in ops
    with sdpa_kernel(SDPBackend.MATH):
        assert chosen(v)[0] == "math"


@pytest.mark.parametrize("backend", ON_CPU)
def test_a_mask_is_never_rounded(backend):
    inputs = tensors(dtype=torch.bfloat16)
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.attention(*inputs, mask=torch.randn(5, 9), backend=backend)
    assert codes(caught) == {"unsupported-mask-dtype"}


@pytest.mark.parametrize("backend", ON_CPU)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [1, 7, 15, 16, 40])
def test_a_visible_nan_reaches_the_output(backend, causal, length):
    q, k, v = tensors((2, length), (2, length))
    q[0, 0] = k[1, 0] = torch.nan
    out = hotshoe.attention(q, k, v, causal=causal, backend=backend)
    assert torch.equal(out.isnan(), oracle.dense(q, k, v, causal=causal)[0].isnan())


def test_sdpa_gives_a_mask_its_gradient():
    inputs, mask = tensors(), torch.randn(5, 9, requires_grad=True)
    out = hotshoe.attention(*inputs, mask=mask, causal=True, backend="torch-sdpa")
    expected, _ = oracle.dense(*inputs, mask=mask, causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), mask) for it in (out, expected)))


@pytest.mark.parametrize("backend", ON_CPU)
def test_bare_is_the_kernel_itself(backend):
    inputs = tensors((2, 5), (2, 5))
    out, _ = PROVIDERS[backend].load().bare_call(checked_call(*inputs, causal=True))()
    expected, _ = oracle.dense(*inputs, causal=True)
    torch.testing.assert_close(out.transpose(1, 2), expected.float())


class CudaOpsOnTheCpu(TorchDispatchMode):
    """Each op's real meta kernel checks the call and shapes the results; the oracle fills them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in (*CUDA_OPS.values(), aten._efficient_attention_forward):
            return op(*args, **(kwargs or {}))
        self.launched = op.overloadpacket
        on_meta = [it.to("meta") if isinstance(it, torch.Tensor) else it for it in args]
        _, lse_shape, *rest = op(*on_meta, **kwargs)
        if op.overloadpacket is aten._flash_attention_forward:
            window = kwargs.get("window_size_left"), kwargs.get("window_size_right")
            given = dict(causal=args[8], window_size=window, softmax_scale=kwargs["scale"])
            given["seqused_k"] = kwargs.get("seqused_k")
            out, lse = doubles.compute(doubles.FA2, *args[:7], **given)
            assert lse.shape == lse_shape.shape
            return out, lse, *rest
        if op.overloadpacket is aten._efficient_attention_forward:
            return *self.efficient_pack(*args, lse=lse_shape, **kwargs), *rest
        q, k, v, bias, _, _, is_causal = (*args, 0.0, False)[:7] if len(args) == 5 else args
        if op.overloadpacket is aten._scaled_dot_product_cudnn_attention:
            assert k.shape[2] > 1
        else:
            assert k.shape[1] == q.shape[1]
        if is_causal:
            assert bias is None
            bias = torch.ones(q.shape[2], k.shape[2]).tril().log()
        elif bias is not None:
            assert bias.shape == (*q.shape[:3], k.shape[2])
            assert all(step % 8 == 0 for step in bias.stride()[:-1])
        tokens_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out, lse = oracle.dense(*tokens_first, mask=bias, softmax_scale=kwargs["scale"])
        # For a row that sees no key, torch's own tests hold the efficient kernel to zeros.
        if op.overloadpacket is aten._scaled_dot_product_cudnn_attention:
            out = out.masked_fill(lse.mT[..., None].isinf(), torch.nan)
        lse = lse.masked_fill(lse.isinf(), 0.0)
        lse = torch.nn.functional.pad(lse, (0, lse_shape.shape[2] - q.shape[2]), value=torch.inf)
        return out.to(q.dtype).transpose(1, 2), lse.float().reshape(lse_shape.shape), *rest

    def efficient_pack(
        self, q, k, v, bias, cu_q, cu_k, max_q, max_k, p, kind, *_, lse, scale, window_size=None
    ):
        """NaN stands for what the kernel leaves unwritten: padding, and rows that see no key."""
        assert (len(q), k.shape[2], bias, p) == (1, q.shape[2], None, 0.0)
        assert kind in (0, 2), "1 aligns the first query with the first key"
        queries, keys = cu_q.diff(), cu_k.diff()
        fits = (queries <= keys) | (keys == 0)
        assert kind == 0 or fits.all(), "its diagonal is wrong for more queries"
        window = (window_size - 1, -1) if window_size else None  # it counts the query's own key
        out, packed = oracle.packed(
            q[0], k[0], v[0], cu_q, cu_k, causal=kind > 0, window_size=window, softmax_scale=scale
        )
        out = out.masked_fill(packed.T[..., None].isinf(), torch.nan)
        lse = torch.full(lse.shape, torch.nan)
        for padded, rows in zip(lse, packed.split(cu_q.diff().tolist(), 1), strict=True):
            padded[:, : rows.shape[1]] = rows.masked_fill(rows.isinf(), torch.nan)
        return out[None].to(q.dtype), lse


@pytest.mark.parametrize("backend", CUDA_OPS)
@pytest.mark.parametrize("keys", [1, 5, 40, "packed"])
@pytest.mark.parametrize(
    "options", [{}, dict(causal=True), dict(window_size=(2, 0)), dict(window_size=(2, 1))]
)
def test_cuda_ops_by_their_conventions(backend, keys, options):
    kernel = PROVIDERS[backend].load()
    kernel = kernel._gpu if backend == "torch-flash" else kernel
    if keys == "packed":
        inputs = tensors((12,), (12,), dtype=torch.float16)
        call = checked_call(*inputs, (*OFFSETS, None, None), return_lse=True, **options)
        expected = oracle.packed(*inputs, *OFFSETS, **options)
    else:
        inputs = tensors((2, 5), (2, keys), dtype=torch.float16)
        call = checked_call(*inputs, return_lse=True, **options)
        expected = oracle.dense(*inputs, **options)
    with CudaOpsOnTheCpu() as mode:
        found = kernel.forward(call)
    by_offsets = (backend, keys) == ("torch-efficient", "packed") and options != dict(
        window_size=(2, 1)
    )
    assert mode.launched is (aten._efficient_attention_forward if by_offsets else CUDA_OPS[backend])
    torch.testing.assert_close(found, (expected[0].half(), expected[1].float()))


def test_the_efficient_kernel_takes_a_causal_pack_whole_if_q_and_k_share_their_offsets():
    inputs, offsets = tensors((12,), (12,), dtype=torch.float16), torch.tensor(OFFSETS[0])
    call = checked_call(*inputs, (offsets, offsets, 7, 7), causal=True, return_lse=True)
    with CudaOpsOnTheCpu() as mode:
        found = PROVIDERS["torch-efficient"].load().forward(call)
    assert mode.launched is aten._efficient_attention_forward
    out, lse = oracle.packed(*inputs, offsets, causal=True)
    torch.testing.assert_close(found, (out.half(), lse.float()))


@pytest.mark.parametrize("causal", [False, True])
def test_a_pack_on_the_efficient_kernel_reads_no_offsets_on_the_host(causal):
    """Meta tensors have no values to read."""
    inputs = [t.to("meta").requires_grad_() for t in tensors((12,), (12,), dtype=torch.float16)]
    call = checked_call(*inputs, (hotshoe.Offsets(OFFSETS[0]), None, None, None), causal=causal)
    out, _ = PROVIDERS["torch-efficient"].load().forward(call)
    assert (out.shape, out.requires_grad) == (inputs[0].shape, True)


def test_a_loop_over_a_pack_is_refused_in_a_cuda_graph(monkeypatch):
    inputs = [*tensors((12,), (12,)), *OFFSETS]
    assert_matches("torch-sdpa", *inputs, lse=False)
    monkeypatch.setattr(modes, "is_capturing", lambda tensor: True)
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        hotshoe.varlen_attention(*inputs, backend="torch-sdpa")
    assert codes(caught) == {"unsupported-capture"}


class Written(TorchDispatchMode):
    """Counts the elements that ops write, and keeps the shapes that each was last given."""

    def __init__(self):
        super().__init__()
        self.elements, self.shapes = 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.shapes[op.overloadpacket] = [getattr(it, "shape", None) for it in args]
        if not op.is_view:
            self.elements += sum(it.numel() for it in tree_leaves(result) if torch.is_tensor(it))
        return result


@pytest.mark.parametrize("backend", [*ON_CPU, "reference"])
@pytest.mark.parametrize("shape", ["pack", "window"])
def test_backward_writes_ten_times_as_much_for_ten_times_the_tokens(monkeypatch, backend, shape):
    if (backend, shape) == ("reference", "window"):
        pytest.skip("it computes every score")
    monkeypatch.setattr(blocks, "_QUERIES_PER_BLOCK", 8)

    def written(tokens):
        q = torch.randn(tokens, 2, 8, requires_grad=True)
        step = 4 if shape == "pack" else tokens
        options = dict(window_size=(3, 0), backend=backend)
        out = hotshoe.varlen_attention(q, q, q, range(0, tokens + 1, step), **options)
        with Written() as mode:
            out.sum().backward()
        return mode.elements

    assert written(400) < 12 * written(40)


def test_cudnn_never_trains_under_a_mask_with_half_a_tile_of_keys():
    for keys, launched in ((64, 65), (128, 128), (192, 193), (200, 200)):
        inputs = tensors((2, 5), (2, keys), size=64, dtype=torch.float16)
        key_mask = torch.ones(2, keys, dtype=torch.bool, device="meta")
        call = checked_call(*(t.to("meta").requires_grad_() for t in inputs), key_mask=key_mask)
        with Written() as mode:
            PROVIDERS["torch-cudnn"].load().forward(call)
        assert mode.shapes[CUDA_OPS["torch-cudnn"]][1][2] == launched


@pytest.mark.parametrize("keys", [5, 64])
def test_cudnn_gets_a_batch_past_its_limit_in_parts(monkeypatch, keys):
    monkeypatch.setattr(cudnn, "_LARGEST_BATCH", 2)
    monkeypatch.setattr(cudnn, "_needs_another_key", lambda block: block.k.shape[2] == 64)
    inputs, key_mask = tensors((5, 3), (5, keys), dtype=torch.float16), torch.rand(5, keys) > 0.3
    with CudaOpsOnTheCpu(), Written() as mode:
        call = checked_call(*inputs, key_mask=key_mask, return_lse=True)
        found = PROVIDERS["torch-cudnn"].load().forward(call)
    assert mode.shapes[CUDA_OPS["torch-cudnn"]][0][0] == 2
    out, lse = oracle.dense(*inputs, key_mask=key_mask)
    torch.testing.assert_close(found, (out.half(), lse.float()))


@pytest.mark.parametrize("options", [{}, dict(causal=True), dict(window_size=(2, 1))])
def test_the_cuda_flash_op_on_fake_tensors(options):
    with FakeTensorMode():
        q = torch.empty(2, 5, 4, 64, dtype=torch.bfloat16, device="cuda")
        k = torch.empty(2, 9, 2, 64, dtype=torch.bfloat16, device="cuda")
        call = checked_call(q, k, k, return_lse=True, **options)
        out, lse = PROVIDERS["torch-flash"].load().forward(call)
    assert (out.shape, out.dtype, out.is_cuda) == (q.shape, q.dtype, True)
    assert (lse.shape, lse.dtype) == ((2, 4, 5), torch.float32)


@pytest.mark.parametrize("backend", CUDA_OPS)
@pytest.mark.parametrize("options", [{}, dict(causal=True), dict(window_size=(2, 1))])
def test_cuda_backward_ops_on_meta_tensors(backend, options):
    kernel = PROVIDERS[backend].load()
    inputs = [t.to("meta").requires_grad_() for t in tensors(size=64, dtype=torch.float16)]
    call = checked_call(*inputs, return_lse=True, **options)
    out, lse = kernel.forward(call)
    found = [torch.autograd.grad(out, inputs, torch.empty_like(out))]
    if backend == "torch-flash":
        found.append(kernel.backward(call, out.detach(), lse.detach(), torch.empty_like(out))[:3])
    for gradients in found:
        assert [it.shape for it in gradients] == [it.shape for it in inputs]


@pytest.fixture
def unfused_flex(monkeypatch):
    """FlexAttention's own definition, which on a CPU has the LSE and gradients of the GPU's."""
    monkeypatch.setattr(flex, "_compiled_for", lambda *kind: flex._flex)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    return PROVIDERS["torch-flex"].load()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("packed", [False, True])
def test_flex_computes_every_option(unfused_flex, packed):
    q, k, v = tensors((12,), (12,)) if packed else tensors((2, 9), (2, 5))
    options = dict(causal=True, window_size=(3, -1), softcap=1.5, sinks=torch.randn(4))
    if not packed:
        options |= dict(key_mask=torch.rand(2, 5) > 0.3, mask=torch.randn(9, 5))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, options["sinks"])]
    offsets = (*OFFSETS, None, None) if packed else None
    found = unfused_flex.forward(checked_call(q, k, v, offsets, return_lse=True, **options))
    expected = (
        oracle.packed(q, k, v, *OFFSETS, **options) if packed else oracle.dense(q, k, v, **options)
    )
    torch.testing.assert_close(found, [it.float() for it in expected])
    losses = [out.square().sum() + lse.square().sum() for out, lse in (found, expected)]
    gradients = [torch.autograd.grad(loss, inputs) for loss in losses]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_flex_compiled_for_the_cpu():
    options = dict(lse=False, causal=True, softcap=1.5)
    for queries, keys in ((5, 9), (200, 150), (1, 300)):
        key_mask = torch.rand(2, keys) > 0.3
        assert_matches(
            "torch-flex", *tensors((2, queries), (2, keys)), key_mask=key_mask, **options
        )
    assert_matches("torch-flex", *tensors((12,), (12,)), *OFFSETS, lse=False, window_size=(2, 1))
    q, k, v = tensors()
    q[0, 0] = k[1, 0] = torch.nan
    out = hotshoe.attention(q, k, v, window_size=(-1, 0), backend="torch-flex")
    assert torch.equal(out.isnan(), oracle.dense(q, k, v, window_size=(-1, 0))[0].isnan())


@pytest.mark.slow
def test_flex_inside_a_compiled_function():
    compiled = torch.compile(
        lambda *inputs, **given: hotshoe.attention(*inputs, **given), fullgraph=True
    )
    assert_matches("torch-flex", *tensors(), run=compiled, lse=False, mask=torch.randn(5, 9) > 0)
    assert_matches("torch-flex", *tensors(), run=compiled, lse=False, causal=True)
