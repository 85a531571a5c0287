"""Causal ring attention, forward and backward: `torchrun --nproc-per-node 2 examples/ring.py`."""

import os

import torch
import torch.distributed as dist

import hotshoe
from hotshoe.distributed import gather, ring_attention, shard

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device, backend = "cuda", "cpu:gloo,cuda:nccl"
else:
    device, backend = "cpu", "gloo"
dist.init_process_group(backend)

torch.manual_seed(0)  # the same on every rank; a model would only ever hold its own slice
whole = torch.randn(3, 1, 2048, 4, 64).to(device, torch.bfloat16)
q, k, v = (shard(tensor, layout="balanced").requires_grad_() for tensor in whole)

with hotshoe.record() as log:
    out = ring_attention(q, k, v, causal=True, layout="balanced")
out.square().sum().backward()

found = gather(out.detach(), layout="balanced")
if dist.get_rank() == 0:
    error = (found - hotshoe.attention(*whole, causal=True)).abs().max()
    print(f"{log}\nlargest difference from one process: {error:.1e}")
dist.destroy_process_group()
