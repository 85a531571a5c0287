"""Runs FlashAttention's own Triton norm and loss in Triton's interpreter, and compares ours.

Its argument is the folder of FlashAttention's source. It needs TRITON_INTERPRET=1.
"""

import contextlib
import importlib
import itertools
import sys
from types import ModuleType, SimpleNamespace

import torch
import triton

from hotshoe.compat.flash_attn.ops.triton import cross_entropy, layer_norm

# The originals ask a GPU how to launch their kernels, and register them as ops.
torch.cuda.current_device = lambda: 0
torch.cuda.device = lambda index: contextlib.nullcontext()
torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=1)
torch.library.wrap_triton = lambda kernel: kernel
triton.autotune = lambda **settings: lambda kernel: kernel
sys.modules["flash_attn"] = package = ModuleType("flash_attn")
package.__path__ = [f"{sys.argv[1]}/flash_attn"]
sys.modules["flash_attn.utils.library"] = SimpleNamespace(triton_op=lambda *_, **__: lambda it: it)


def compare(name, ours, tensors, **options):
    original = getattr(importlib.import_module(f"flash_attn.ops.triton.{name}"), ours.__name__)
    outcomes = []
    for function in (ours, original):
        leaves = {key: it.clone().requires_grad_() for key, it in tensors.items()}
        results = function(**leaves, **options)
        results = results if isinstance(results, tuple) else (results,)
        torch.manual_seed(1)
        loss = sum((it * torch.randn(it.shape)).sum() for it in results if it is not None)
        gradients = torch.autograd.grad(loss, list(leaves.values()))
        # In half precision the original's backward pass starts from a rounded sum.
        is_single = all(it.dtype == torch.float32 for it in tensors.values())
        outcomes.append((results, gradients if is_single else ()))
    torch.testing.assert_close(*outcomes, msg=lambda text: f"{[*tensors]} {options}: {text}")


torch.manual_seed(0)
FLAGS = ("prenorm", "residual_in_fp32", "zero_centered_weight", "is_rms_norm")
for dtype, extra, flags in itertools.product(
    (torch.float32, torch.float16),
    ("", "residual", "x1", "weight1 bias1", "residual x1 weight1", "rowscale"),
    itertools.product((False, True), repeat=len(FLAGS)),
):
    shapes = dict(x=(2, 3, 24), weight=24, bias=24)
    shapes |= {it: 24 if it in ("weight1", "bias1") else (2, 3, 24) for it in extra.split()}
    tensors = {key: torch.randn(it).to(dtype) for key, it in shapes.items() if key != "rowscale"}
    options = dict(zip(FLAGS, flags, strict=True), eps=0.1, return_dropout_mask=flags[0] ^ flags[1])
    options["rowscale"] = torch.randn(2, 3) if extra == "rowscale" else None
    compare("layer_norm", layer_norm.layer_norm_fn, tensors, **options)

for dtype, smoothing, scale, z_scale, has_lse in itertools.product(
    (torch.float32, torch.float16), (0.0, 0.2), (1.0, 0.5), (0.0, 0.1), (False, True)
):
    if smoothing and dtype == torch.float16:
        continue  # The interpreter, unlike a GPU, keeps a product with a Python float in float16.
    logits = torch.randn(4, 20).to(dtype)
    options = dict(label_smoothing=smoothing, logit_scale=scale, lse_square_scale=z_scale)
    options |= dict(labels=torch.tensor([0, -100, 19, 7]))
    options["precomputed_lse"] = logits.float().logsumexp(1) + 0.5 if has_lse else None
    compare("cross_entropy", cross_entropy.cross_entropy_loss, dict(logits=logits), **options)
