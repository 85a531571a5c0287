"""A packed bfloat16 call with grouped heads and LSE: what ran, how close it is, and how fast."""

import timeit
from itertools import accumulate

import torch
from torch.nn.functional import scaled_dot_product_attention

import hotshoe

torch.manual_seed(0)
lengths = [700, 61, 1500, 1, 333]
offsets = hotshoe.Offsets([0, *accumulate(lengths)])
q, k, v = (torch.randn(sum(lengths), heads, 128).bfloat16() for heads in (8, 2, 2))


def attend(q, k, v, backend):
    return hotshoe.varlen_attention(q, k, v, offsets, causal=True, return_lse=True, backend=backend)


with hotshoe.record() as log:
    out, lse = attend(q, k, v, "cpu")
print(f"sequences: {lengths}; out {tuple(out.shape)}, lse {tuple(lse.shape)}")
print(f"receipt:   {log}")

exact_out, exact_lse = attend(q.float(), k.float(), v.float(), "reference")
errors = (out - exact_out).abs().max(), (lse - exact_lse).abs().max()
print("error:     out {:.1e}, lse {:.1e} at most, against the fp32 reference".format(*errors))

# SDPA has no packed call, so it gets one call for each sequence, in its own layout.
sequences = [
    [tokens.transpose(0, 1)[None].contiguous() for tokens in sequence]
    for sequence in zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
]


def sdpa():
    return [scaled_dot_product_attention(*s, is_causal=True, enable_gqa=True) for s in sequences]


turns = [
    [timeit.timeit(run, number=1) for run in (lambda: attend(q, k, v, "cpu"), sdpa)]
    for _ in range(7)
]
ours, theirs = map(min, zip(*turns, strict=True))
print(
    f"speed:     {ours * 1e3:.1f} ms against SDPA's {theirs * 1e3:.1f} ms, "
    f"{theirs / ours:.1f} times as fast on {torch.get_num_threads()} threads"
)
