"""Small cases of a request, computed by a kernel and measured against `reference`."""

import contextlib
import contextvars
import math
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.core import layout, modes
from hotshoe.core.call import Call
from hotshoe.core.capabilities import unsupported
from hotshoe.core.causes import described, known_cause
from hotshoe.core.errors import UnsupportedError
from hotshoe.core.layout import Packing
from hotshoe.core.options import NO_WINDOW, OPTIONS
from hotshoe.core.request import Request
from hotshoe.providers import reference
from hotshoe.providers.base import Kernel

# Output, LSE, gradients. v lies in [-1, 1]; a gradient's error is relative to its largest entry.
_TOLERANCES = {
    "bfloat16": (2e-2, 3e-3, 4e-2),
    "tf32": (2e-2, 1e-2, 4e-2),  # the operands of the scores are truncated too
    "float16": (4e-3, 3e-3, 1e-2),
    "float32": (1e-4, 1e-4, 5e-4),
    "float64": (1e-5, 1e-5, 1e-5),  # kernels keep the scale in float32
}
_MUSA_RELATIVE_LSE = 3e-3  # what vLLM-Omni allows MATE, on top of the absolute tolerance
_BACKWARD = ("gradients", "external_backward")
# How FlashAttention and its forks turn down a dtype, a head size, and a v of another head size.
_LIMIT = re.compile(r"\bonly\b.{0,40}\bsupport|\bmust be b?float|^v must have shape", re.IGNORECASE)
_INPUTS = ("q", "k", "v", "sinks", "mask")


# How a tensor lies in memory. Hosts pass slices of a fused projection, and of a cache that has its
# heads first.
Strides = Literal["contiguous", "fused", "cache"]


class Lengths(NamedTuple):
    """Of each sequence of a pack. A dense case is a `batch` of sequences like the first."""

    queries: Sequence[int]
    keys: Sequence[int]
    layouts: tuple[Strides, Strides, Strides] = ("contiguous",) * 3  # of q, k and v
    batch: int = 2

    @property
    def has_views(self) -> bool:
        return set(self.layouts) != {"contiguous"}


# Lq != Lk shows the alignment, and the second sequence has rows that see no key under a band.
TINY = Lengths((7, 9, 3), (12, 5, 3))
_VIEWS = TINY._replace(layouts=("fused", "cache", "fused"))
_SELF = Lengths((7, 9, 3), (7, 9, 3))  # q and k share their offsets
_SQUARE = Lengths((17,), (17,))
_MORE_QUERIES = Lengths((12,), (5,))
_DECODING = Lengths((1,) * 9, (12, 5, 3) * 3)  # no essence has 9 heads
# Several tiles with a ragged end, and enough queries that no kernel takes the call for decoding.
_LONG = Lengths((277, 20), (331, 40), ("cache", "fused", "cache"), batch=1)
_LONG_DECODING = Lengths((1, 1, 1), (1100, 20, 300), ("fused", "cache", "cache"))  # keys are split
_LONG_WINDOW = 150
SOFTCAP = 1.5  # at 1, a kernel that leaves out either of its two factors would pass


class Measure(NamedTuple):
    quantity: str
    error: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.quantity} is off by {self.error:.2g}, where {self.tolerance:g} is allowed"


def is_honest_refusal(error: object) -> bool:
    """Whether a kernel says that it cannot, in any of the ways in which providers say so."""
    if isinstance(error, NotImplementedError):
        return True
    if not isinstance(error, (AssertionError, ValueError, RuntimeError)):
        return False
    # Narrower for a RuntimeError, since a failed launch is "not supported" too.
    denial = "build does not support" if isinstance(error, RuntimeError) else "not support"
    says_so = denial in str(error) or _LIMIT.search(str(error)) is not None
    return says_so and known_cause(described(error)) is None  # "only supports Ampere GPUs"


def essence(request: Request) -> Request:
    """The request at its smallest, with values for which each option changes the answer."""
    kv_heads = min(request.kv_heads, 2)
    # Some kernels sum dk and dv over a group in q's dtype, so a large one blurs a sound result.
    group = min(request.heads // request.kv_heads, 8)
    left, right = request.window_size
    right = -1 if request.causal else right
    scale = request.softmax_scale
    if scale is not None and scale != 0:
        scale = (1.5 if scale > 0 else -1.5) * request.head_dim**-0.5
    return request._replace(
        heads=group * kv_heads,
        kv_heads=kv_heads,
        softmax_scale=scale,
        window_size=(3 if left > 0 else left, min(right, 1)),  # some kernels take 0 for "off"
        softcap=SOFTCAP if request.softcap > 0 else 0.0,
    )


def variants(kernel: Kernel, request: Request) -> Iterator[tuple[Request, Lengths]]:
    """The cases of the first-use check: tiny ones, views, and enough keys for several tiles."""
    request = essence(request)
    yield from _tiny_variants(kernel, request)
    if request.packed:
        yield request, _SELF
    yield request, _VIEWS
    left, right = request.window_size
    long = request._replace(window_size=(_LONG_WINDOW if left > 0 else left, right))
    # With more heads the reference would be slow, and a group's sum of gradients blurred.
    heads = min(request.heads // request.kv_heads, 4 // request.kv_heads) * request.kv_heads
    yield long._replace(heads=heads), _LONG
    yield long.without(*_BACKWARD), _LONG_DECODING


def _tiny_variants(kernel: Kernel, request: Request) -> Iterator[tuple[Request, Lengths]]:
    """A case for each path that a call's lengths can pick."""
    if not kernel.routes_by_length:
        yield request, TINY
        return
    left, right = request.window_size
    is_dense = not (request.packed or request.key_mask)
    # A side that reaches past every key is dropped, which a side of 0 never does.
    for window in product(*((side, -1) if side > 0 else (side,) for side in (left, right))):
        narrowed = request._replace(window_size=(window[0], window[1]))
        yield narrowed, TINY
        if is_dense and window == (NO_WINDOW if request.causal else (-1, 0)):
            yield narrowed, _SQUARE  # only then is a top-left kernel's own causality used
        if window == NO_WINDOW and request.heads != request.kv_heads:
            yield narrowed.without(*_BACKWARD), _DECODING  # a group is folded into rows
    if is_dense and request.window_size != NO_WINDOW and right != 0 and not request.causal:
        past_the_keys = -1 if right < 0 else _MORE_QUERIES.keys[0] + 2  # see `packs.outruns_keys`
        yield request._replace(window_size=(left, past_the_keys)), _MORE_QUERIES


def case(request: Request, lengths: Lengths = TINY) -> Call:
    """Seeded inputs on the request's device. The global random state is not touched."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def placed(values: Tensor, dtype: str | None, gradient: bool = False) -> Tensor:
        return values.to(request.device, getattr(torch, dtype or "")).requires_grad_(gradient)

    queries, keys = list(lengths.queries), list(lengths.keys)
    packing = key_mask = mask = sinks = None
    if request.packed:
        queries[0] += sum(queries) == request.heads  # or (H, T) and (T, H) would look alike
        of_q, of_k = (layout.of_lengths(side, request.device) for side in (queries, keys))
        packing = Packing(of_q, of_q if queries == keys else of_k)
        q_rows, k_rows = [sum(queries)], [sum(keys)]
    else:
        queries[0] += queries[0] == request.heads
        q_rows, k_rows = [lengths.batch, queries[0]], [lengths.batch, keys[0]]
    if request.key_mask:
        key_mask = placed(_key_mask(request, keys[0])[-lengths.batch :], "bool")
    if request.mask is not None:
        values = normal(lengths.batch, request.heads, queries[0], keys[0])
        values[:, :, 0] = -torch.inf
        values = values > -0.5 if request.mask == "bool" else values
        mask = placed(values, request.mask, request.mask_gradients)
    if request.sinks is not None:
        values = torch.linspace(0.5, -1.5, request.heads, device="cpu") + math.log(max(keys))
        sinks = placed(values, request.sinks, request.sink_gradients)
    q = normal(*q_rows, request.heads, request.head_dim)
    k = normal(*k_rows, request.kv_heads, request.head_dim)
    v = normal(*k_rows, request.kv_heads, request.value_dim).tanh()
    if max(keys) > _LONG_WINDOW:  # or the mean of many values would hide a fault in a few
        _single_out_keys(q, k, packing)
    q, k, v = (
        _laid_out(placed(values, request.dtype), strides).requires_grad_(request.gradients)
        for values, strides in zip((q, k, v), lengths.layouts, strict=True)
    )
    scalars = {name: getattr(request, name) for name, it in OPTIONS.items() if not it.tensor}
    return Call(q, k, v, packing, key_mask=key_mask, mask=mask, sinks=sinks, **scalars)


def _single_out_keys(q: Tensor, k: Tensor, packing: Packing | None) -> None:
    """Give a few keys, the last among them, a good share of the first sequence's weight."""
    keys = k.shape[-3] if packing is None else int(packing.k.offsets[1])
    lift = math.sqrt(math.log(keys) * math.sqrt(q.shape[-1]) / 2)  # adds ln(keys) / 2 to a score
    q[..., 0], k[..., 0] = lift, 0.0
    k[..., keys - 1 : keys, :, 0] = k[..., keys // 5 : keys : keys // 5, :, 0] = lift


def _laid_out(values: Tensor, strides: Strides) -> Tensor:
    """The same values as a view of a larger tensor, whose other elements differ from them."""
    if strides == "contiguous":
        return values
    *batch, length, heads, size = values.shape
    if strides == "fused":
        view = values.new_ones(*batch, length, 3, heads, size).select(-3, 1)
    else:
        view = values.new_ones(*batch, heads, length + 8, size)[..., :length, :].transpose(-2, -3)
    return view.copy_(values).detach()


def _key_mask(request: Request, keys: int) -> Tensor:
    """Left padding, and whatever else can be packed under the request's band."""
    visible = torch.ones(2, keys, dtype=torch.bool, device="cpu")
    visible[0, : keys * 2 // 3] = False
    if request.window_size[0] < 0:
        visible[1, 1:3] = visible[1, -2:] = False
    return visible


def measures(kernel: Kernel, request: Request, lengths: Lengths = TINY) -> list[Measure]:
    """Whatever state the caller is in, it neither reaches the trial nor is changed by it."""
    with _isolated(torch.device(request.device)):
        return contextvars.Context().run(measured, kernel, request, case(request, lengths))


def measured(kernel: Kernel, request: Request, call: Call) -> list[Measure]:
    exact = _exact(call)
    expected = results(reference.PROVIDER.load(), request, exact, kernel)
    found = results(kernel, request, call, kernel)
    for_out, for_lse, for_gradients = _TOLERANCES[_precision(request)]
    if request.device_type == "musa" and "lse" in expected:
        for_lse += _MUSA_RELATIVE_LSE * expected["lse"].nan_to_num(0, 0, 0).abs().max().item()
    findings = []
    for name, truth in expected.items():
        error = distance(found[name], truth)
        if name in ("out", "lse"):
            findings.append(Measure(name, error, for_out if name == "out" else for_lse))
        else:
            narrow = name in ("d_sinks", "d_mask") and getattr(request, name[2:]) != request.dtype
            floor = _TOLERANCES[getattr(request, name[2:])][2] if narrow else 0.0
            scale = max(1.0 if name == "d_sinks" else 0.1, truth.abs().max().item())
            findings.append(Measure(name, error / scale, max(for_gradients, floor)))
    inputs = zip(call[:3], exact[:3], strict=True)
    if change := max(distance(after, before) for after, before in inputs):
        findings.append(Measure("an input, after the call,", change, 0.0))
    return findings


def results(kernel: Kernel, request: Request, call: Call, tried: Kernel) -> dict[str, Tensor]:
    """Outputs and gradients by name. LSE gets a gradient only if the `tried` kernel takes one."""
    out, lse = kernel.forward(call._replace(return_lse=True) if request.external_backward else call)
    tensors = {"out": out} if lse is None else {"out": out, "lse": lse}
    d_out = _laid_out(_pattern(out), "contiguous" if call.q.is_contiguous() else "cache")
    if request.external_backward:
        assert lse is not None
        # As if other keys held half of every row's weight.
        shares = kernel.backward(call, out.detach() / 2, lse.detach() + 0.7, d_out)
        tensors |= {"dq from lse": shares.q, "dk from lse": shares.k, "dv from lse": shares.v}
    if request.gradients:
        outputs, seeds = [out], [d_out]
        if lse is not None and tried.lse_gradient:
            outputs, seeds = [out, lse], [d_out, _pattern(lse).masked_fill(lse.isinf(), 0.0)]
        inputs = {name: getattr(call, name) for name in _INPUTS}
        inputs = {name: t for name, t in inputs.items() if t is not None and t.requires_grad}
        gradients: Sequence[Tensor | None] = [None] * len(inputs)
        if all(output.requires_grad for output in outputs):
            gradients = torch.autograd.grad(outputs, [*inputs.values()], seeds, allow_unused=True)
        for name, gradient in zip(inputs, gradients, strict=True):
            if gradient is None:
                feature = {"sinks": "sink_gradients", "mask": "mask_gradients"}
                reason = unsupported(feature.get(name, "gradients"), request)
                raise UnsupportedError(f"no gradient reaches {name}", [reason])
            tensors[f"d_{name}"] = gradient
    return tensors


def _pattern(like: Tensor) -> Tensor:
    """A gradient to send back, the same in every dtype."""
    generator = torch.Generator().manual_seed(1)
    return (torch.randint(-8, 9, like.shape, generator=generator, device="cpu") / 8).to(like)


def _exact(call: Call) -> Call:
    """A copy on the CPU in float64, out of reach of TF32 and of a broken device."""

    def copied(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().cpu().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    fields = [copied(field) if isinstance(field, Tensor) else field for field in call]
    exact = Call(*fields)
    if call.packing is None:
        return exact
    return exact._replace(
        packing=Packing(*(it._replace(offsets=it.offsets.cpu()) for it in call.packing))
    )


def distance(found: Tensor, truth: Tensor) -> float:
    found, truth = found.detach().cpu().double(), truth.detach()
    if found.shape != truth.shape:
        return torch.inf
    gaps = (found - truth).abs().masked_fill((found == truth) | (found.isnan() & truth.isnan()), 0)
    return gaps.nan_to_num(torch.inf, torch.inf).max().item() if gaps.numel() else 0.0


def output_tolerance(request: Request) -> float:
    return _TOLERANCES[_precision(request)][0]


def _precision(request: Request) -> str:
    """A caller who lets float32 products run in TF32 or bfloat16 gets that precision."""
    backend = torch.backends.mkldnn if request.device_type == "cpu" else torch.backends.cuda
    allowed = backend.matmul.fp32_precision  # type: ignore[attr-defined, unused-ignore]
    return "tf32" if request.dtype == "float32" and allowed in ("tf32", "bf16") else request.dtype


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """On the caller's thread: on another, a kernel that compiles would wait for torch.compile."""
    accelerators = [device] if hasattr(getattr(torch, device.type, None), "get_rng_state") else []
    with (
        _torch.without_transforms(),
        _torch.without_dispatch_modes(),
        _without_function_modes(),
        modes.with_autograd(),
        _torch.without_autocast(),
        _own_saved_tensors(),
        _untraced(),
        torch.profiler.record_function("hotshoe::trial"),  # so that a watcher leaves its ops out
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"),
    ):
        yield


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """Pauses `torch.jit.trace`. Inside an op it is paused already, and may not be touched."""
    tracing = _torch.jit_trace()
    with contextlib.ExitStack() as stack:
        if tracing is not None:
            stack.callback(_torch.set_jit_trace, tracing)
            _torch.set_jit_trace(None)
        yield


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Switching them off altogether would break FlexAttention, which enters one of its own."""
    with contextlib.ExitStack() as stack:
        for _ in _torch.function_modes():
            stack.enter_context(_torch.pop_function_mode())
        yield


def _own_saved_tensors() -> contextlib.AbstractContextManager[object]:
    """Activation checkpointing counts what is saved, and the trial is not repeated."""
    if not _torch.allows_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
