"""What a provider is: a name with its limits, and the kernel that loading it yields."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from hotshoe.core import modes
from hotshoe.core.call import Call, Forward, Gradients, Result
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import Reason, UnsupportedError
from hotshoe.core.host import Host
from hotshoe.core.padding import Spans
from hotshoe.core.request import Hints, Request
from hotshoe.providers.gradients import dropped_lse_gradient, refuse_if

_NEW_MASK = Reason(
    "unsupported-dropout",
    "the backward pass repeats the forward pass, and this kernel drew another mask from one seed",
    "call it outside torch.compile and torch.func, or name another provider",
)
_READS_ITS_SEED = Reason(
    "unsupported-capture",
    "traced dropout on this provider reads its seed on the host",
    "name torch-flash, torch-efficient or torch-cudnn, or compile without CUDA graphs",
)


def _under_its_seed(call: Call) -> AbstractContextManager[None]:
    """For a kernel that draws its mask from the device's generator."""
    if call.seed is None:
        return nullcontext()
    if modes.is_capturing(call.q):
        raise UnsupportedError("this call cannot go into a CUDA graph", [_READS_ITS_SEED])
    return modes.seeded(call.q.device, int(call.seed))


class Kernel(ABC):
    """A provider as it is installed here."""

    build: str  # for receipts: the instruction set, package version or Hub commit
    capabilities: Capabilities  # of this build, which may lack some of its provider's
    lse_gradient = True  # whether a gradient that arrives for LSE reaches the inputs
    routes_by_length = True  # whether lengths can send one kind of call down several paths

    @abstractmethod
    def forward(self, call: Call) -> Result:
        """Return `out`, and `lse` if asked for, in hotshoe's conventions and with autograd.

        It gets only calls that `capabilities` admits. torch.compile traces this method.
        """

    def prepare(self, call: Call, spans: Spans | None = None) -> Forward:
        """`forward` for calls that differ from this one only in their tensors' values and places.

        A kernel does here what it would repeat in each of them. The result must keep no tensor
        of the call's. With `spans`, it serves only calls whose `key_mask` shows exactly those.
        """
        return self.forward

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        """This call's share of the gradients, where `out` and `lse` may cover more keys.

        A kernel offers this if it admits a request with `external_backward=True`.
        """
        reason = Reason(
            "unsupported-external-backward",
            "this provider has no backward pass that starts from a given out and lse",
            "name a provider that has one",
        )
        raise UnsupportedError(f"{self.build} cannot compute these gradients", [reason])

    def needs_op(self, call: Call) -> bool:
        """Whether the call has to go through hotshoe's ops, since torch cannot follow `forward`.

        A saved program or a trace would keep every branch that `forward` took for these lengths.
        """
        return modes.is_transformed() or torch.jit.is_tracing() or modes.is_exporting()

    def forward_for_op(self, call: Call) -> tuple[Tensor, Tensor]:
        """`forward` inside the op: contiguous results, and an `lse` that is junk if unwanted."""
        # With dropout it has to take the route that its repeat will take, or the masks may differ.
        trains = bool(call.dropout_p) and "gradients" in self.capabilities.features
        with modes.with_autograd() if trains else nullcontext(), _under_its_seed(call):
            q, k, v = (tensor.detach().requires_grad_(trains) for tensor in call[:3])
            out, lse = self.forward(call._replace(q=q, k=k, v=v))
        lse = call.empty_lse() if lse is None else lse.detach().contiguous()
        return out.detach().contiguous(), lse

    def backward_for_op(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, for_mask: bool
    ) -> Gradients:
        """The gradients of `forward_for_op`, contiguous. By default it repeats the forward pass."""
        if call.return_lse and not self.lse_gradient:
            refuse_if(d_lse.any(), dropped_lse_gradient())
        wanted = ["q", "k", "v", *["sinks"] * (call.sinks is not None), *["mask"] * for_mask]
        with modes.with_autograd():
            tensors = {name: it for name, it in call._asdict().items() if isinstance(it, Tensor)}
            inputs = {
                name: it.detach().requires_grad_(name in wanted) for name, it in tensors.items()
            }
            with _under_its_seed(call):
                repeat, lse_again = self.forward(call._replace(**inputs))
            if call.dropout_p and not torch.allclose(repeat, out, 1e-2, 1e-3, equal_nan=True):
                raise UnsupportedError(f"{self.build} cannot compute these gradients", [_NEW_MASK])
            results, incoming = [repeat], [d_out]
            if lse_again is not None and self.lse_gradient:
                results, incoming = [repeat, lse_again], [d_out, d_lse]
            leaves = [inputs[name] for name in wanted]
            found = torch.autograd.grad(results, leaves, incoming, materialize_grads=True)
        return Gradients(**{name: it.contiguous() for name, it in zip(wanted, found, strict=True)})

    def build_for(self, call: Call) -> str:
        """The build to name in this call's receipt. SDPA, for one, picks a kernel call by call."""
        return self.build

    def build_now(self, traced: str) -> str:
        """The build to name when a saved program runs. `traced` is what it was when exported."""
        return self.build

    def why_exact(self, request: Request, queries: int, keys: int) -> str | None:
        """The receipt's note if this approximate kernel quantises no sequence of a call.

        `queries` and `keys` are upper bounds on the lengths of one sequence.
        """
        return None

    def stated_error(self, request: Request, queries: int, keys: int) -> float | None:
        """The error that the kernel states for such a call, or None if it computes it exactly."""
        error = self.capabilities.error
        return None if error is None or self.why_exact(request, queries, keys) else error

    def length_reasons(self, request: Request, hints: Hints) -> tuple[Reason, ...]:
        """Refusals for the call's lengths. `forward` raises them too, since hints can miss them."""
        return ()

    def is_fast(self, request: Request, host: Host, hints: Hints) -> bool:
        """Whether `auto` should take this kernel. A slow one comes just before `reference`."""
        return True

    def uses_spans(self, request: Request) -> bool:
        """Whether `prepare` gains enough from `spans` to be worth a look at `key_mask`."""
        return False

    def value_dependent_reasons(self, request: Request, hints: Hints) -> tuple[Reason, ...]:
        """Refusals that the tensors' values could cause later. If any, `auto` skips this kernel."""
        return ()

    def bare_call(self, call: Call, spans: Spans | None = None) -> Callable[[], object] | None:
        """The provider's own function with its arguments bound, for timing hotshoe against it."""
        return None


@dataclass(frozen=True)
class Provider:
    name: str
    capabilities: Capabilities  # the most that any build offers
    load: Callable[[], Kernel]  # raises UnavailableError
    embedded: bool = False  # we wrote it, so it needs no first-use check
    remote: bool = False  # loading downloads it, so it loads as soon as it is selected
