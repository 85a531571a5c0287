"""Random calls over every option at once, and the bounds that their results must hold."""

import os
import random
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch

import hotshoe
import oracle
from hotshoe.providers import cpu

INSTRUCTION_SETS = cpu.instruction_sets()
ENGINES = ("reference", *INSTRUCTION_SETS)
needs_int8 = pytest.mark.skipif("avx2" not in INSTRUCTION_SETS, reason="cpu-int8 is exact here")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# On both sides of a vector, a tile and a key block.
LENGTHS = (0, 1, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 33, 47, 48, 49, 63, 64, 65, 95, 96, 97, 130, 193)
HEAD_SIZES = (1, 2, 3, 8, 15, 16, 17, 31, 32, 33, 40, 64, 64, 72, 80, 96, 128, 130)
BLOCK_SIZES = (1, 2, 3, 7, 16, 32, 48, 63, 64, 64, 64, 65, 100, 128, 128, 192, 256, 5000)


@contextmanager
def engine(name):
    """`reference`, or `cpu` on one instruction set; the receipts must agree."""
    forced = {} if name == "reference" else {"HOTSHOE_CPU_ISA": name}
    backend = "cpu" if forced else name
    with mock.patch.dict(os.environ, forced), hotshoe.use(backend), hotshoe.record() as log:
        yield
    assert {r.build if r.provider == "cpu" else r.provider for r in log.receipts} == {name}


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    offsets: tuple = ()
    options: dict = field(default_factory=dict)
    kept: torch.Tensor = None  # dropout's mask, once `read_mask` has found it

    def run(self):
        call = hotshoe.varlen_attention if self.offsets else hotshoe.attention
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return call(self.q, self.k, self.v, *self.offsets, return_lse=True, **self.options)

    def expected(self, dtype=torch.float64):
        call = oracle.packed if self.offsets else oracle.dense
        options = dict(self.options, dtype=dtype, kept=self.kept)
        return call(self.q, self.k, self.v, *self.offsets, **options)

    def read_mask(self):
        """Where V is an identity matrix, the output is the dropped weights."""
        keys = self.v.shape[-3]
        options = {name: it for name, it in self.options.items() if name != "alibi_slopes"}
        columns = []
        with torch.no_grad():
            for part in torch.eye(keys, max(keys, 1), dtype=self.v.dtype).split(1024, 1):
                v = part[:, None].expand(*self.v.shape[:-1], -1)
                columns.append(Case(self.q * 0, self.k, v, self.offsets, options).run()[0] != 0)
        kept = torch.cat(columns, -1)[..., :keys].transpose(-2, -3)
        self.kept = kept[None] if self.offsets else kept

    def __str__(self):
        options = {name: getattr(value, "shape", value) for name, value in self.options.items()}
        return f"q {self.q.shape}, k {self.k.shape}, v {self.v.shape}, {self.offsets}, {options}"


def random_case(seed, dtype, random_lengths=None):
    rng, random_lengths = random.Random(seed), random_lengths or _random_lengths
    torch.manual_seed(seed)
    kv_heads, group = rng.choice((1, 2, 3)), rng.choice((1, 1, 2, 3, 4, 5))
    head_dim = rng.choice(HEAD_SIZES)
    value_dim = head_dim if rng.random() < 0.6 else rng.choice(HEAD_SIZES)
    options = _random_options(rng, kv_heads * group)
    if rng.random() < 0.35:
        queries, keys = zip(*(random_lengths(rng) for _ in range(rng.randint(1, 4))), strict=True)
        offsets = ([0, *accumulate(queries)], [0, *accumulate(keys)])
        q_shape, k_shape = (sum(queries),), (sum(keys),)
    else:
        batch, (queries, keys), offsets = rng.choice((1, 2, 3)), random_lengths(rng), ()
        q_shape, k_shape = (batch, queries), (batch, keys)
        options |= _random_masks(rng, (batch, kv_heads * group, queries, keys), dtype)
    q = _strided(rng, torch.randn(*q_shape, kv_heads * group, head_dim).to(dtype))
    k = _strided(rng, torch.randn(*k_shape, kv_heads, head_dim).to(dtype))
    v = _strided(rng, torch.randn(*k_shape, kv_heads, value_dim).to(dtype))
    if rng.random() < 0.25:
        sequences = len(offsets[0]) - 1 if offsets else len(q)
        options["alibi_slopes"] = 0.3 * torch.rand(rng.choice(((), (sequences,))) + q.shape[-2:-1])
    return Case(q, k, v, offsets, options)


def with_dropout(case, seed):
    """Half precision gets an exact gain, or the rounding of `out` would count against `dq`."""
    rates = (0.1, 0.25, 0.6) if case.q.dtype == torch.float32 else (0.5,)
    case.options["dropout_p"] = random.Random(seed).choice(rates)
    return case


def with_blocks(case, seed):
    """Gives a dense case a block mask of any size and sparsity. A pack stays as it is."""
    if case.offsets:
        return case
    rng, (batch, queries, heads, _) = random.Random(seed), case.q.shape
    size = rng.choice(BLOCK_SIZES), rng.choice(BLOCK_SIZES)
    size = size if rng.random() < 0.6 else (size[0],) * 2
    shape = [rng.choice((n, n, 1)) for n in (batch, heads)]
    for length, side in zip((queries, case.k.shape[1]), size, strict=True):
        shape.append(1 if rng.random() < 0.1 else -(-length // side))
    generator = torch.Generator().manual_seed(seed)
    visible = torch.rand(shape, generator=generator) < rng.choice((0.0, 0.15, 0.5, 0.5, 0.9, 1.0))
    if rng.random() < 0.4:  # a row of blocks that sees nothing, and a column that nothing sees
        row, column = rng.randint(0, shape[2]), rng.randint(0, shape[3])
        visible[:, :, row : row + 1] = visible[..., column : column + 1] = False
    case.options["block_mask"] = hotshoe.Blocks(visible, size)
    return case


def lengths_for_blocks(rng):
    """Several large blocks, which end with the sequence or just beside it."""
    if rng.random() < 0.5:
        return _random_lengths(rng)
    return tuple(64 * rng.randint(1, 6) + rng.choice((0, 0, -1, 1, 23)) for _ in "qk")


def in_pages(case, seed):
    """The arguments of `paged_attention` for a case without masks. All that is unused is poison."""
    rng = random.Random(seed)
    lengths = [case.k.shape[1]] * len(case.k)
    if case.offsets:
        lengths = [end - start for start, end in pairwise(case.offsets[1])]
    size = rng.choice((1, 3, 16, 100, 256, None))
    has_table, size = size is not None, size or max(lengths) + 2
    width = max(lengths) // size + 1
    pages = list(range(len(lengths) * width))
    if has_table:
        rng.shuffle(pages)
    table = torch.tensor(pages).view(-1, width)
    caches = []
    for tensor in (case.k, case.v):
        cache = tensor.new_full((len(pages), size, *tensor.shape[-2:]), torch.nan)
        for row, tokens in zip(table, tensor.flatten(0, -3).split(lengths), strict=True):
            j = torch.arange(len(tokens))
            cache[row[j // size], j % size] = tokens
        caches.append(_strided(rng, cache))
    lengths = torch.tensor(lengths)
    table[torch.arange(width) * size >= lengths[:, None]] = rng.choice((-1, 2**31 - 1))
    options = {name: it for name, it in case.options.items() if "mask" not in name}
    options["cu_seqlens_q"] = case.offsets[0] if case.offsets else None
    return (case.q, *caches, table if has_table else None, lengths), options


def with_large_scores(case, seed):
    """All of q and k is large, or one channel is, as in a model with massive activations."""
    rng = random.Random(seed)
    size = rng.choice((30, 300, 3000) if case.q.dtype == torch.float16 else (30, 300, 1e4, 1e6))
    if rng.random() < 0.5:
        case.q, case.k = case.q * size, case.k * size
    else:
        case.q[..., 0] += size
        case.k[..., 0] += rng.choice((size, -size))
    return case


def _random_lengths(rng):
    kind = rng.random()
    if kind < 0.15:  # long enough for the keys to be split
        return rng.choice((1, 1, 2, 5, 20)), rng.randint(1500, 2500)
    if kind < 0.2:  # several chunks of rows
        return rng.randint(260, 400), rng.choice(LENGTHS)
    queries = rng.choice(LENGTHS)
    return queries, queries if kind < 0.5 else rng.choice(LENGTHS)


def _random_options(rng, heads):
    sides = (None, -1, 0, 1, 5, 40, 100, 1700)
    every = dict(
        causal=True,
        softmax_scale=rng.choice((0.05, 0.15, 0.0, -0.1)),
        window_size=(rng.choice(sides), rng.choice(sides)),
        softcap=rng.choice((0.5, 3.0, 50.0, 0.0, -1.0)),
        sinks=2 * torch.randn(rng.choice(((heads,), (1, heads), (3, heads)))),
    )
    return {name: value for name, value in every.items() if rng.random() < 0.35}


def _random_masks(rng, shape, dtype):
    batch, _, _, keys = shape
    masks = {}
    if rng.random() < 0.4:
        visible = torch.rand(batch, keys) < rng.choice((0.1, 0.7, 1.0))
        for row in visible:
            start = rng.choice((0, rng.randint(0, keys)))
            row[start : rng.choice((keys, rng.randint(start, keys)))] = False
        masks["key_mask"] = visible.to(rng.choice((torch.bool, torch.int64)))
    if rng.random() < 0.45:
        shape = [rng.choice((size, size, 1)) for size in shape][rng.choice((0, 0, 1, 2)) :]
        visible = torch.rand(shape) < rng.choice((0.05, 0.8))
        visible[..., : rng.choice((0, shape[-1] // 2))] = False
        visible[..., : rng.choice((0, shape[-2] // 2)), :] = False
        bias = torch.randn(shape).to(dtype).masked_fill(~visible, oracle.NEVER)
        mask = rng.choice((visible, visible, bias, bias.float(), bias.double()))
        masks["mask"] = mask.mT.contiguous().mT if rng.random() < 0.2 else mask
    return masks


def _strided(rng, tensor):
    """The same values in another layout, with NaN in every gap."""
    kind = rng.random()
    if kind < 0.25:
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    if kind < 0.6:
        size = tensor.shape[-1]
        padded = tensor.new_full((*tensor.shape[:-1], 2 * size + 1), torch.nan)
        view = padded[..., 1::2] if kind < 0.35 else padded[..., 1 : size + 1]
        return view.copy_(tensor)
    return tensor


def differentiable(case):
    inputs = dict(q=case.q, k=case.k, v=case.v)
    inputs |= {name: case.options.get(name) for name in ("sinks", "mask")}
    return {name: it for name, it in inputs.items() if it is not None and it.is_floating_point()}


def gradients(case, compute):
    """Of all that is `differentiable`, from `out` and `lse`. The same comes in for any dtype."""
    inputs = [tensor.requires_grad_() for tensor in differentiable(case).values()]
    result, generator = compute(), torch.Generator().manual_seed(0)
    incoming = [torch.randn(t.shape, generator=generator).bfloat16().to(t.dtype) for t in result]
    incoming[1].masked_fill_(result[1] == oracle.NEVER, 0)
    return torch.autograd.grad(result, inputs, incoming, materialize_grads=True)


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def assert_close(found, exact, tolerance=2e-5, label=""):
    torch.testing.assert_close(
        found,
        exact,
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
        msg=lambda text: f"{label}\n{text}",
    )


def assert_within_twice_plain(found, exact, plain, label):
    """At most twice the error of plain torch arithmetic in that dtype, plus a rounding step."""
    step = torch.finfo(found.dtype).eps * largest(exact)
    error, allowed = largest(found.double() - exact), 2 * largest(plain.double() - exact) + step
    assert error <= allowed, f"{label}: error {error:.2e} exceeds {allowed:.2e}"


def assert_accurate(case, engines=ENGINES):
    dtype = case.q.dtype
    exact_out, exact_lse = case.expected()
    plain_out = None if dtype == torch.float32 else case.expected(dtype)[0]
    out_tolerance, lse_tolerance = (2e-5, 2e-5) if dtype == torch.float32 else (2e-2, 3e-3)
    for name in engines:
        with engine(name):
            out, lse = case.run()
        label = f"{name}, {case}"
        assert (out.dtype, lse.dtype) == (dtype, torch.float32), label
        assert_close(out, exact_out, out_tolerance, label)
        assert_close(lse, exact_lse, lse_tolerance, label)
        if plain_out is not None:
            assert_within_twice_plain(out, exact_out, plain_out, label)


def widened(case):
    """A float64 twin, whose gradients are not rounded on their way back to the inputs."""
    options = dict(case.options)
    wide = {name: it.detach().double() for name, it in differentiable(case).items()}
    return Case(*map(wide.pop, "qkv"), case.offsets, options | wide, case.kept)


def assert_accurate_gradients(case, engines=ENGINES):
    dtype, twin = case.q.dtype, widened(case)
    exact = gradients(twin, twin.expected)
    plain = gradients(case, lambda: case.expected(dtype))
    for name in engines:
        with engine(name):
            found = gradients(case, case.run)
        for of, ours, wanted, theirs in zip(differentiable(case), found, exact, plain, strict=True):
            label = f"{name}, d{of}, {case}"
            if dtype == torch.float32:
                scale = max(1.0, wanted.abs().max().item()) if wanted.numel() else 1.0
                assert_close(ours / scale, wanted / scale, 2e-5, label)
            else:
                assert_within_twice_plain(ours.to(dtype), wanted, theirs, label)


def assert_accurate_with_dropout(case, engines=ENGINES):
    for name in engines:
        with engine(name):
            case.read_mask()
        assert_accurate(case, [name])
        assert_accurate_gradients(case, [name])


def assert_paged_as_dense(case, seed, engines=ENGINES):
    """`cpu` must give the same bits as for the same keys laid out densely."""
    case.options = {name: it for name, it in case.options.items() if "mask" not in name}
    arguments, options = in_pages(case, seed)
    for name in engines:
        with engine(name):
            found, dense = (
                hotshoe.paged_attention(*arguments, return_lse=True, **options),
                case.run(),
            )
        torch.testing.assert_close(found, dense, atol=0, rtol=0, msg=f"{name}, {case}")


def assert_weights_sum_to_one(case, engines=ENGINES):
    """With d_out all ones and no sinks, dv summed over the keys counts the rows that see a key."""
    case.options.pop("sinks", None)
    rows = (case.expected()[1] != oracle.NEVER).sum().double()
    case.v.requires_grad_()
    for name in engines:
        with engine(name):
            (dv,) = torch.autograd.grad(case.run()[0].sum(), case.v)
        tolerance = 2e-5 if dv.dtype == torch.float32 else 8e-3
        assert_close(dv.double().sum() / dv.shape[-1], rows, tolerance, f"{name}, {case}")
