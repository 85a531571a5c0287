"""Run beside the real FlashAttention 4: its own checks must admit every block mask that we do."""

import itertools
import os
from unittest import mock

import torch
from cutlass import cute
from flash_attn.cute import interface
from torch._subclasses import FakeTensor, FakeTensorMode

import doubles
import machines
from hotshoe.core.blocks import BlockMap
from hotshoe.core.call import Call
from hotshoe.providers.flash import kernel as flash
from hotshoe.providers.registry import PROVIDERS

HOST, ADMITTED = {
    "sm_80": (machines.A100, 144),
    "sm_90": (machines.H100, 258),
    "sm_100": (machines.B200, 69),
    "sm_120": (machines.RTX_5090, 144),
}[os.environ["FLASH_ATTENTION_ARCH"]]
HEAD_SIZES = [(n, n) for n in (8, 64, 96, 128, 160, 256)] + [(192, 128), (64, 256)]
BLOCK_SIZES = [(64, 64), (128, 128), (192, 128), (128, 64), (256, 128), (512, 256), (100, 100)]
EVERYTHING = dict(causal=True, window_size=(200, -1), softcap=30.0)

fields = doubles.BlockSparseTensorsTorch._fields
assert interface.BlockSparseTensorsTorch._fields[: len(fields)] == fields

flash.detect_host = lambda device: HOST
KERNEL = PROVIDERS["fa4-standalone"].load()


def spy(name):
    return mock.patch.object(interface, name, side_effect=getattr(interface, name))


def is_admitted(head_sizes, size, kv_heads, queries, options, trains):
    q, k, v = (
        torch.empty(2, *shape, dtype=torch.bfloat16, requires_grad=trains)
        for shape in zip(
            (queries, 700, 700), (4, kv_heads, kv_heads), (head_sizes[0], *head_sizes), strict=True
        )
    )
    shape = (1, 4 if kv_heads == 4 else 1, -(-queries // size[0]), -(-700 // size[1]))
    blocks = BlockMap(torch.empty(shape, dtype=torch.bool), size)
    call = Call(q, k, v, block_mask=blocks, return_lse=True, **options)
    if any(KERNEL.capabilities.unsupported_reasons(call.request()._replace(device="cuda:0"), HOST)):
        return False
    with spy("normalize_block_sparse_config") as forward:
        out, lse = KERNEL.forward(call)
    assert forward.call_count == 1
    assert (out.shape, lse.shape) == (call.empty_out().shape, call.empty_lse().shape)
    if trains:
        with spy("normalize_block_sparse_config_bwd") as backward:
            torch.autograd.grad(out, (q, k, v), torch.empty_like(out))
        assert backward.call_count == 1  # or it ran dense
    return True


with FakeTensorMode():
    # One kernel is really compiled. For the others, the checks before that run.
    with torch.device("cuda"):
        assert is_admitted((128, 128), (256, 128), 2, 600, {}, False)
    # Autograd would ask for a driver on fake CUDA tensors. Only the lists must claim to be there.
    FakeTensor.is_cuda = property(lambda tensor: tensor.dtype == torch.int32)
    cute.compile = lambda *arguments, **options: None
    shapes = (4, 600, {}), (2, 600, EVERYTHING), (2, 1, {})
    cases = itertools.product(HEAD_SIZES, BLOCK_SIZES, shapes, (False, True))
    admitted = sum(is_admitted(heads, size, *rest, trains) for heads, size, rest, trains in cases)
    assert admitted == ADMITTED, admitted
