"""Run beside a CUDA build of torch: the real Python layers and meta kernels, on fake tensors."""

import itertools

import torch
from cutlass import cute
from torch._subclasses import FakeTensorMode

from hotshoe.core.call import Call
from hotshoe.core.layout import Layout, Packing
from hotshoe.providers.registry import PROVIDERS
from machines import H100


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def calls():
    dense = Call(empty(2, 40, 4, 64), empty(2, 24, 2, 64), empty(2, 24, 2, 64), return_lse=True)
    offsets = (empty(4, dtype=torch.int32) for _ in "qk")
    tensors = empty(50, 4, 64), empty(70, 2, 64), empty(70, 2, 64)
    packed = Call(*tensors, Packing(*map(Layout, offsets, (30, 40))), return_lse=True)
    yield dense._replace(return_lse=False)
    yield dense._replace(window_size=(8, -1))
    yield dense._replace(causal=True, softcap=30.0, sinks=empty(4, dtype=torch.float32))
    yield dense._replace(causal=True, key_mask=empty(2, 24, dtype=torch.bool))
    yield dense._replace(mask=empty(1, 1, 40, 24))
    yield packed._replace(causal=True, deterministic=True)
    yield packed
    yield dense._replace(dropout_p=0.125)
    yield packed._replace(dropout_p=0.125)
    table, lengths = empty(3, 2, dtype=torch.int32), empty(3, dtype=torch.int32)
    pages = Layout(empty(4, dtype=torch.int64), 300, lengths, table)
    k, v = empty(5, 256, 2, 64), empty(5, 256, 2, 64)
    yield packed._replace(k=k, v=v, packing=packed.packing._replace(k=pages), causal=True)


for name, expected in {
    "fa4-standalone": 7,
    "torch-flash": 8,
    "torch-cudnn": 5,
    "torch-efficient": 8,
}.items():
    kernel = PROVIDERS[name].load()
    served = 0
    with FakeTensorMode():
        for call in calls():
            reads_offsets = call.packing is not None and name == "torch-cudnn"
            if reads_offsets or any(kernel.capabilities.unsupported_reasons(call.request(), H100)):
                continue
            out, lse = kernel.forward(call)
            assert (out.shape, out.dtype, out.is_cuda) == (call.q.shape, call.q.dtype, True)
            if call.return_lse:
                assert (lse.shape, lse.dtype) == (call.empty_lse().shape, torch.float32)
            else:
                assert lse is None
            served += 1
    print(kernel.build, "served", served)
    assert served == expected
assert PROVIDERS["fa4-standalone"].load().build == "flash-attn-4 4.0.0b43, flash_attn.cute"


def train_fa4(heads, sizes, packed, options):
    """On fake CPU tensors, which it takes: autograd would ask for a driver on fake CUDA ones."""

    def leaf(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)

    batch = () if packed else (2,)
    q, k, v = (leaf(*batch, *it) for it in zip((40, 24, 24), (4, heads, heads), sizes, strict=True))
    offsets = (torch.empty(4, dtype=torch.int32) for _ in "qk")
    sinks = leaf(4) if options else None
    call = Call(
        q,
        k,
        v,
        Packing(*map(Layout, offsets, (30, 20))) if packed else None,
        sinks=sinks,
        **options,
    )
    kernel = PROVIDERS["fa4-standalone"].load()
    if any(kernel.capabilities.unsupported_reasons(call.request()._replace(device="cuda:0"), H100)):
        return False
    outputs = kernel.forward(call._replace(return_lse=True))
    inputs = [tensor for tensor in (q, k, v, sinks) if tensor is not None]
    gradients = torch.autograd.grad(outputs, inputs, [torch.empty_like(it) for it in outputs])
    assert [it.shape for it in gradients] == [it.shape for it in inputs]
    return True


# Whatever hotshoe admits, the package's own checks must admit. They run before it compiles.
cute.compile = lambda *arguments, **options: None
SIZES = [(n, n, n) for n in (8, 72, 160, 256)] + [(192, 192, 128), (64, 64, 256), (256, 256, 64)]
EVERYTHING = dict(window_size=(8, 2), softcap=30.0, deterministic=True)
with FakeTensorMode():
    cases = itertools.product((4, 2), SIZES, (False, True), ({}, EVERYTHING))
    assert sum(itertools.starmap(train_fa4, cases)) == 36
