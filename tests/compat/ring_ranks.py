"""Runs a ring-attention package on some ranks under the stand-in, and checks each rank's share."""

import itertools
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

import oracle
from flash_oracle import assert_close

LENGTH, CUT = 96, 32  # a pack holds two sequences, which meet at CUT


def plain(tokens, rank, ranks):
    return tokens.chunk(ranks)[rank]


def zigzag(tokens, rank, ranks):
    chunks = tokens.chunk(2 * ranks)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def striped(tokens, rank, ranks):
    return tokens[rank::ranks]


def check(name, attend, own, causal=True, packed=False, kv_heads=2):
    """`own` lists this rank's tokens."""
    torch.manual_seed(0)
    q, k, v, d_out = (torch.randn(1, LENGTH, n, 32).bfloat16() for n in (4, kv_heads, kv_heads, 4))
    whole = [it.double().requires_grad_() for it in (q, k, v)]
    second = torch.arange(LENGTH) >= CUT * packed
    out, _ = oracle.dense(*whole, causal=causal, mask=second[:, None] == second)
    expected = out, *torch.autograd.grad(out, whole, d_out.double())

    def share(tensor):
        return tensor[0, own] if packed else tensor[:, own]

    inputs = [share(it).requires_grad_() for it in (q, k, v)]
    out = attend(*inputs, causal=causal)
    found = out, *torch.autograd.grad(out, inputs, share(d_out))
    errors = [(a.double() - share(b)).abs().max() for a, b in zip(found, expected, strict=True)]
    print(f"{name}, causal={causal}: out, dq, dk, dv", *(f"{it:.1e}" for it in errors), flush=True)
    for ours, truth, factor in zip(found, expected, (1, 2, 2, 2), strict=True):
        assert_close(ours, share(truth), torch.bfloat16, factor)


def ring_flash_attn(rank, ranks):
    from transformers import modeling_flash_attention_utils as utils

    utils.is_flash_attn_greater_or_equal_2_10 = lambda: True  # transformers 5 has dropped it
    import ring_flash_attn as ring

    tokens = torch.arange(LENGTH)
    for causal in (True, False):
        check("ring", ring.ring_flash_attn_func, plain(tokens, rank, ranks), causal)
    check("zigzag", ring.zigzag_ring_flash_attn_func, zigzag(tokens, rank, ranks))
    check("stripe", ring.stripe_flash_attn_func, striped(tokens, rank, ranks))

    offsets = torch.tensor([0, CUT, LENGTH], dtype=torch.int32)
    for function, split in [
        (ring.ring_flash_attn_varlen_func, plain),
        (ring.zigzag_ring_flash_attn_varlen_func, zigzag),
    ]:

        def varlen(*inputs, causal, function=function):
            return function(*inputs, offsets // ranks, (LENGTH - CUT) // ranks, causal=causal)

        own = torch.cat([split(it, rank, ranks) for it in (tokens[:CUT], tokens[CUT:])])
        check(function.__name__, varlen, own, packed=True)

    def llama3(*inputs, causal):
        *bounds, keys = ring.llama3_flash_attn_prepare_cu_seqlens(offsets, causal, rank, ranks)
        return ring.llama3_flash_attn_varlen_func(*inputs, *bounds, 2, keys, causal=causal)

    check("llama3", llama3, plain(tokens, rank, ranks), packed=True)


def yunchang(rank, ranks):
    import yunchang

    tokens = torch.arange(LENGTH)
    check("ulysses", yunchang.UlyssesAttention(), plain(tokens, rank, ranks), kv_heads=4)
    for heads, (kind, split) in itertools.product(
        (1, 2), {"basic": plain, "zigzag": zigzag}.items()
    ):
        yunchang.set_seq_parallel_pg(heads, ranks // heads, rank, ranks)
        own = plain(split(tokens, rank // heads, ranks // heads), rank % heads, heads)
        attend = yunchang.LongContextAttention(ring_impl_type=kind)
        check(f"{kind}, {heads} x {ranks // heads}", attend, own)


def main(rank, package, ranks, folder):
    torch.set_num_threads(1)
    where = dict(init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    dist.init_process_group("gloo", timeout=timedelta(minutes=3), **where)
    globals()[package](rank, ranks)
    dist.destroy_process_group()


if __name__ == "__main__":
    package, ranks = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (package, ranks, folder), ranks)
