"""Shards a call, runs it on several ranks, and compares the results with the oracle's."""

import random
from itertools import pairwise

import torch

import hotshoe
import oracle
from cases import Case, assert_close, assert_within_twice_plain
from groups import place_in, size_of


def uneven(rng, total, ranks):
    """Return random lengths that add up to `total`. Empty shards are common."""
    cuts = sorted(rng.choice((0, total, *[rng.randint(0, total)] * 8)) for _ in range(ranks - 1))
    return [b - a for a, b in pairwise([0, *cuts, total])]


def positions(lengths, layout="contiguous", replicated=(0, 0)):
    """Return the tokens that each rank holds, as docs/distributed.md defines them."""
    before, after = replicated
    tokens = list(range(before + sum(lengths) + after))
    first, rest, last = tokens[:before], tokens[before : len(tokens) - after], tokens[::-1][:after]
    held = []
    for length in lengths:
        from_the_end = length // 2 if layout == "balanced" else 0
        start = [rest.pop(0) for _ in range(length - from_the_end)]
        end = [rest.pop() for _ in range(from_the_end)]
        held.append(torch.tensor(first + start + end[::-1] + last[::-1], dtype=torch.int64))
    return held


def on_a_rank(group, method, parts, options):
    """Return `out` and `lse`, any gradients, and each receipt's provider and count."""
    inputs, own_options, incoming = parts[place_in(group)]
    options = options | own_options
    leaves = [t for t in (*inputs, options.get("sinks")) if t is not None]
    copies = [t.requires_grad_(bool(incoming)).detach().clone() for t in leaves]
    with hotshoe.record() as log:
        attention = getattr(hotshoe.distributed, f"{method}_attention")
        results = attention(*inputs, group=group, return_lse=True, **options)
    gradients = torch.autograd.grad(results[: len(incoming)], leaves, incoming) if incoming else ()
    torch.testing.assert_close(leaves, copies, rtol=0, atol=0, equal_nan=True)
    receipts = [(it.provider, it.calls) for it in log.receipts]
    return [t.detach() for t in results], gradients, receipts


def assert_matches(
    processes, group, method, case, *, seed=0, lengths=None, through=("out", "lse"), **extra
):
    """The loss is the sum of the ranks' losses, which reach the inputs `through` these results."""
    rng, dim = random.Random(seed), 0 if case.offsets else 1
    layout, replicated = extra.get("layout"), extra.get("replicated", (0, 0))
    queries, keys = (t.shape[dim] - sum(replicated) for t in (case.q, case.k))
    lengths = lengths or [uneven(rng, total, size_of(group)) for total in (queries, keys)]
    q_held, k_held = (positions(side, layout, replicated) for side in lengths)
    label = f"{method} on {group}, {lengths}, {extra}, {case}"

    def cut(results, held):
        return [results[0].index_select(dim, held), results[1].index_select(-1, held)]

    copy = _with_dtype(case, torch.float64)
    exact = copy.expected()
    parts = []
    for of_q, of_k in zip(q_held, k_held, strict=True):
        inputs = [t.index_select(dim, of_k) for t in (case.k, case.v)]
        own = {name: t[:, of_k] for name, t in case.options.items() if name == "key_mask"}
        incoming = [torch.randn(t.shape).bfloat16().float() for t in cut(exact, of_q)]
        incoming[1].masked_fill_(cut(exact, of_q)[1] == oracle.NEVER, 0)
        incoming = [incoming[0].to(case.q.dtype), incoming[1]][: len(through)]
        parts.append(([case.q.index_select(dim, of_q), *inputs], own, incoming))
    offsets = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), case.offsets, strict=False))
    found = processes.run(group, on_a_rank, method, parts, case.options | offsets | extra)
    ran = [receipts for *_, receipts in found if receipts]
    assert bool(ran) == _needs_a_kernel(group, method, case), label
    if ran:  # Each rank that computed has one receipt, for one call, and all name one provider.
        assert ran == [[(extra.get("backend", ran[0][0][0]), 1)]] * len(ran), label

    def gradients(copy, results):
        cuts = [t for held in q_held for t in cut(results, held)[: len(through)]]
        incoming = [t for *_, incoming in parts for t in incoming]
        incoming = [given.to(t.dtype) for given, t in zip(incoming, cuts, strict=True)]
        leaves = [t for t in (copy.q, copy.k, copy.v, copy.options.get("sinks")) if t is not None]
        return torch.autograd.grad(cuts, leaves, incoming, materialize_grads=True)

    narrow = _with_dtype(case, case.q.dtype)
    plain = narrow.expected(case.q.dtype)
    for held, ((out, lse), *_) in zip(q_held, found, strict=True):
        assert (out.dtype, lse.dtype) == (case.q.dtype, torch.promote_types(out.dtype, torch.float))
        tolerances = {8: (1e-11, 1e-11), 4: (2e-5, 2e-5), 2: (2e-2, 3e-3)}[out.itemsize]
        for ours, wanted, tolerance in zip((out, lse), cut(exact, held), tolerances, strict=True):
            assert_close(ours, wanted, tolerance, label)
    if not through:
        return
    for n, truths in enumerate(zip(gradients(copy, exact), gradients(narrow, plain), strict=True)):
        total = torch.zeros_like(truths[0])
        for rank, (_, shares, _) in enumerate(found):
            if n == 3:  # the sinks
                total += shares[n]
            else:
                total.index_add_(dim, (k_held if n else q_held)[rank], shares[n].double())
        _assert_gradient(total.to(case.q.dtype), *truths, f"gradient {n}, {label}")


def _needs_a_kernel(group, method, case):
    """Ulysses always calls its kernel. A ring does so only if a key is in some query's band."""
    is_grid = isinstance(group, dict) and "ring" in group
    sizes = group if is_grid else {"ring": 1, "ulysses": 1, method: size_of(group)}
    if sizes["ring"] == 1 and (method == "ulysses" or sizes["ulysses"] > 1):
        return True
    band = {name: it for name, it in case.options.items() if name in ("causal", "window_size")}
    batch = () if case.offsets else (1,)
    zeros = (torch.zeros(*batch, t.shape[-3], 1, 1) for t in (case.q, case.k, case.v))
    return bool((Case(*zeros, case.offsets, band).expected()[1] != oracle.NEVER).any())


def _with_dtype(case, dtype):
    options = dict(case.options)
    if "sinks" in options:
        options["sinks"] = options["sinks"].double().detach().requires_grad_()
    inputs = (t.detach().to(dtype).requires_grad_() for t in (case.q, case.k, case.v))
    return Case(*inputs, case.offsets, options)


def _assert_gradient(found, exact, plain, label):
    """Apply the same bounds as for a call in one process."""
    if found.itemsize == 2:
        assert_within_twice_plain(found, exact, plain, label)
    else:
        scale = max(1.0, exact.abs().max().item()) if exact.numel() else 1.0
        assert_close(found / scale, exact / scale, 2e-5 if found.itemsize == 4 else 1e-11, label)
