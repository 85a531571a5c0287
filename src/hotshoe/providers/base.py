"""What a provider is: a name with its limits, and the kernel that loading it yields."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hotshoe.core.call import Call, Gradients
from hotshoe.core.capabilities import Capabilities
from hotshoe.core.errors import Reason, UnsupportedError
from hotshoe.core.host import Host
from hotshoe.core.request import Request


class Kernel(ABC):
    """A provider as it is installed here."""

    build: str  # for receipts: the instruction set, package version or Hub commit
    capabilities: Capabilities  # of this build, which may lack some of its provider's
    lse_gradient = True  # whether a gradient that arrives for LSE reaches the inputs
    routes_by_length = True  # whether lengths can send one kind of call down several paths

    @abstractmethod
    def forward(self, call: Call) -> tuple[Tensor, Tensor | None]:
        """`out`, and `lse` if asked for, in hotshoe's conventions and joined to autograd.

        Only calls that `capabilities` admits arrive. torch.compile traces this method.
        """

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
    ) -> Gradients:
        """This call's share of the gradients, where `out` and `lse` may cover more keys.

        A kernel has it if it admits the request with `external_backward=True`.
        """
        reason = Reason(
            "unsupported-external-backward",
            "it has no backward pass that starts from a given out and lse",
            "name a provider that has one",
        )
        raise UnsupportedError(f"{self.build} cannot compute these gradients", [reason])

    def build_for(self, call: Call) -> str:
        """`build`, for a kernel that picks among others call by call."""
        return self.build

    def is_fast(self, request: Request, host: Host) -> bool:
        """If not, `auto` takes it only where nothing else but `reference` is left."""
        return True

    def reservations(self, request: Request) -> tuple[Reason, ...]:
        """Why the tensors' values may yet make it refuse this call. `auto` then passes it over."""
        return ()

    def bare(self, call: Call) -> Callable[[], object] | None:
        """The provider's own function with its arguments bound, for timing hotshoe against it."""
        return None


@dataclass(frozen=True)
class Provider:
    name: str
    capabilities: Capabilities  # the most that any build offers
    load: Callable[[], Kernel]  # raises UnavailableError
    embedded: bool = False  # we wrote it, so it needs no first-use check
    remote: bool = False  # loading downloads it, so it loads as soon as it is selected
