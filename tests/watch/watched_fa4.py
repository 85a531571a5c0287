"""Run beside flash-attn-4: its real Python layer under a watch, with each launch left out."""

import torch
from cutlass import cute

import hotshoe

launches = []
cute.compile = lambda *arguments, **options: lambda *arguments, **options: launches.append(1)


class OnCuda(torch.Tensor):
    is_cuda = True


q, k, v = torch.randn(3, 2, 24, 4, 64).bfloat16().as_subclass(OnCuda)
offsets = torch.tensor([0, 5, 48]).int().as_subclass(OnCuda)
with hotshoe.watch("fa4") as log:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func, interface

    for _ in range(2):
        flash_attn_func(q, k, v, causal=True, window_size=(8, 0))
    flash_attn_varlen_func(
        *(it.flatten(0, 1) for it in (q, k, v)), cu_seqlens_q=offsets, cu_seqlens_k=offsets
    )
print(log)
assert [(it.provider, it.calls) for it in log.receipts] == [("fa4-standalone", n) for n in (2, 1)]
assert len(launches) == 3
assert len(interface._flash_attn_fwd.compile_cache.cache) == 2
assert log.receipts[0].build == "flash-attn-4 4.0.0b43, flash_attn.cute"
