"""Compares a kernel's results with `reference`'s, and classifies the ways in which kernels fail."""

import contextlib
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hotshoe import _torch
from hotshoe.conformance import dropout, rounding
from hotshoe.conformance.cases import GRADIENT_FEATURES, with_strides
from hotshoe.core import modes
from hotshoe.core.call import Call, Forward, Result
from hotshoe.core.capabilities import unsupported
from hotshoe.core.causes import error_line, known_cause
from hotshoe.core.errors import ConformanceError, UnavailableError, UnsupportedError
from hotshoe.core.padding import Spans
from hotshoe.core.request import Request
from hotshoe.providers import reference
from hotshoe.providers.base import Kernel


class Tolerance(NamedTuple):
    out: float  # absolute, where v lies in [-1, 1]
    lse: float
    gradients: float  # relative to the gradient's largest entry


TOLERANCES = {
    "bfloat16": Tolerance(2e-2, 3e-3, 4e-2),
    "tf32": Tolerance(2e-2, 1e-2, 4e-2),  # the operands of the scores are truncated too
    "float16": Tolerance(4e-3, 3e-3, 1e-2),
    "float32": Tolerance(1e-4, 1e-4, 5e-4),
    "float64": Tolerance(1e-5, 1e-5, 1e-5),  # kernels keep the scale in float32
}
# For a whole model, relative to its output's norm. Both sides round in one dtype, in every layer.
MODEL_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4}
_MUSA_RELATIVE_LSE = 3e-3  # what vLLM-Omni allows MATE, on top of the absolute tolerance

# Only torch's own GPU allocator has an exception for this. Drivers and libraries say it in words.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory", re.I)
# How FlashAttention and its forks turn down a dtype, a head size, and a v of another head size.
_LIMIT = re.compile(r"\bonly\b.{0,40}\bsupport|\bmust be b?float|^v must have shape", re.I)


class Measure(NamedTuple):
    """How far one of a kernel's results is from the reference's."""

    quantity: str
    error: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.quantity} is off by {self.error:.2g}, where {self.tolerance:g} is allowed"


Failure = Exception | Measure  # what a kernel raised, or a measure that does not hold


def classify(
    failure: Failure,
) -> Literal["wrong", "refused", "unavailable", "out-of-memory", "crashed"]:
    """Says what a failure means. A kernel that states a limit of its own has "refused"."""
    if isinstance(failure, (Measure, ConformanceError)):
        return "wrong"
    if isinstance(failure, UnsupportedError):
        return "refused"
    text = str(failure)
    if isinstance(failure, (MemoryError, torch.OutOfMemoryError)) or _OUT_OF_MEMORY.search(text):
        return "out-of-memory"
    # Some providers import or compile their kernel at the first call. A known cause may sound like
    # a refusal, as in "only supports Ampere GPUs".
    is_broken = isinstance(failure, (UnavailableError, ImportError))
    if is_broken or known_cause(error_line(failure)) or isinstance(failure, _torch.CompilerError):
        return "unavailable"
    if isinstance(failure, NotImplementedError):
        return "refused"
    # A RuntimeError has to be more specific, since a failed launch is "not supported" too.
    denial = "build does not support" if isinstance(failure, RuntimeError) else "not support"
    is_check = isinstance(failure, (AssertionError, ValueError, RuntimeError))
    return "refused" if is_check and (denial in text or _LIMIT.search(text)) else "crashed"


def compare(
    kernel: Kernel, request: Request, call: Call, spans: Spans | None = None
) -> list[Measure]:
    """Measures each output and gradient of the kernel, and whether it changed an input."""
    exact = _in_float64(call)
    found = results(kernel, request, call, kernel.lse_gradient, spans)
    allowed, measures, oracle = _tolerance(request), [], reference.PROVIDER.load()
    stated = kernel.stated_error(request, *call.longest())
    if request.dropout_p:
        forward = kernel.prepare(call, spans)
        shown = call if stated is None else dropout.with_equal_weights(call)
        oracle = dropout.read_back(call, lambda: _seeded(forward, shown)[0])
        measures = [Measure(*it) for it in oracle.departures(exact)]
        if (once := forward(call)[0]).any() and torch.equal(once, forward(call)[0]):
            measures.append(Measure("the share in which two calls' masks differ", 1.0, 0.0))
    expected = results(oracle, request, exact, kernel.lse_gradient)
    if stated is not None:
        larger = exact._replace(softmax_scale=exact.scale() * (1 + rounding.SCALE_STEP))
        departures = rounding.departures(found, expected, oracle.forward(larger)[0], stated)
        measures += [Measure(*it) for it in departures]
        allowed = allowed._replace(lse=rounding.lse_tolerance(stated))
        del expected["out"]
    for name, truth in expected.items():
        error = distance(found[name], truth)
        if name == "out":
            tolerance = allowed.out
        elif name == "lse":
            tolerance = allowed.lse
            if request.device_type == "musa":
                tolerance += _MUSA_RELATIVE_LSE * truth.nan_to_num(0, 0, 0).abs().max().item()
        else:
            error /= max(1.0 if name == "d_sinks" else 0.1, truth.abs().max().item())
            tolerance = allowed.gradients
            if (option := name.removeprefix("d_")) in GRADIENT_FEATURES:  # may be narrower than q
                tolerance = max(tolerance, TOLERANCES[getattr(request, option)].gradients)
        measures.append(Measure(name, error, tolerance))
    if change := max(map(distance, call[:3], exact[:3])):
        measures.append(Measure("an input, after the call,", change, 0.0))
    return measures


def results(
    kernel: Kernel, request: Request, call: Call, lse_gradient: bool, spans: Spans | None = None
) -> dict[str, Tensor]:
    """Returns outputs and gradients by name. With `lse_gradient`, LSE is differentiated too."""
    asked = call._replace(return_lse=True) if request.external_backward else call
    out, lse = _seeded(kernel.prepare(asked, spans), asked)
    tensors = {"out": out} if lse is None else {"out": out, "lse": lse}
    d_out = with_strides(_incoming(out), "contiguous" if call.q.is_contiguous() else "cache")
    if request.external_backward:
        assert lse is not None
        # These values are as if other keys held half of every row's weight.
        shares = kernel.backward(call, out.detach() / 2, lse.detach() + 0.7, d_out)
        tensors |= {"dq from lse": shares.q, "dk from lse": shares.k, "dv from lse": shares.v}
    if request.gradients:
        outputs, seeds = [out], [d_out]
        if lse is not None and lse_gradient:
            outputs, seeds = [out, lse], [d_out, _incoming(lse).masked_fill(lse.isinf(), 0.0)]
        fields = call._asdict().items()
        inputs = {name: it for name, it in fields if isinstance(it, Tensor) and it.requires_grad}
        gradients: Sequence[Tensor | None] = [None] * len(inputs)
        if all(output.requires_grad for output in outputs):
            gradients = torch.autograd.grad(outputs, [*inputs.values()], seeds, allow_unused=True)
        for name, gradient in zip(inputs, gradients, strict=True):
            if gradient is None:
                reason = unsupported(GRADIENT_FEATURES.get(name, "gradients"), request)
                raise UnsupportedError(f"no gradient reaches {name}", [reason])
            tensors[f"d_{name}"] = gradient
    return tensors


def _seeded(forward: Forward, call: Call) -> Result:
    with modes.seeded(call.q.device, 0) if call.dropout_p else contextlib.nullcontext():
        return forward(call)


def distance(found: Tensor, truth: Tensor) -> float:
    """The largest absolute difference. A NaN or an infinity matches only itself."""
    found, truth = found.detach().cpu().double(), truth.detach().cpu().double()
    if found.shape != truth.shape:
        return torch.inf
    gaps = (found - truth).abs().masked_fill((found == truth) | (found.isnan() & truth.isnan()), 0)
    return gaps.nan_to_num(torch.inf, torch.inf).max().item() if gaps.numel() else 0.0


def output_tolerance(request: Request) -> float:
    return _tolerance(request).out


def _tolerance(request: Request) -> Tolerance:
    """A caller who lets float32 products run in TF32 or bfloat16 gets that precision."""
    backend = torch.backends.mkldnn if request.device_type == "cpu" else torch.backends.cuda
    allowed = backend.matmul.fp32_precision  # type: ignore[attr-defined, unused-ignore]
    is_truncated = request.dtype == "float32" and allowed in ("tf32", "bf16")
    return TOLERANCES["tf32" if is_truncated else request.dtype]


def _incoming(like: Tensor) -> Tensor:
    """A gradient to send back, whose values every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)
    return (torch.randint(-8, 9, like.shape, generator=generator, device="cpu") / 8).to(like)


def _in_float64(call: Call) -> Call:
    """Copies the call to the CPU in float64, out of reach of TF32 and of a broken device."""

    def copied(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().cpu().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    exact = Call(*(copied(field) if isinstance(field, Tensor) else field for field in call))
    if (blocks := call.block_mask) is not None:
        exact = exact._replace(block_mask=blocks._replace(visible=copied(blocks.visible)))
    return exact if call.packing is None else exact._replace(packing=call.packing.to("cpu"))
