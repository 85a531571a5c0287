"""Run beside a CUDA build of torch: the real Python layers and meta kernels, on fake tensors."""

import torch
from torch._subclasses import FakeTensorMode

from hotshoe.core.call import Call, Packing
from hotshoe.providers.registry import PROVIDERS
from machines import H100


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def calls():
    dense = Call(empty(2, 40, 4, 64), empty(2, 24, 2, 64), empty(2, 24, 2, 64), return_lse=True)
    offsets = (empty(4, dtype=torch.int32) for _ in "qk")
    tensors = empty(50, 4, 64), empty(70, 2, 64), empty(70, 2, 64)
    packed = Call(*tensors, Packing(*offsets, 30, 40), return_lse=True)
    yield dense._replace(return_lse=False)
    yield dense._replace(window_size=(8, -1))
    yield dense._replace(causal=True, softcap=30.0, sinks=empty(4, dtype=torch.float32))
    yield dense._replace(causal=True, key_mask=empty(2, 24, dtype=torch.bool))
    yield dense._replace(mask=empty(1, 1, 40, 24))
    yield packed._replace(causal=True, deterministic=True)


for name, expected in {
    "fa4-standalone": 5,
    "torch-flash": 4,
    "torch-cudnn": 4,
    "torch-efficient": 4,
}.items():
    kernel = PROVIDERS[name].load()
    served = 0
    with FakeTensorMode():
        for call in calls():
            reads_offsets = call.packing is not None and name in ("torch-cudnn", "torch-efficient")
            if reads_offsets or any(kernel.capabilities.refusals(call.request(), H100)):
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
