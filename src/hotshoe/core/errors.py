"""hotshoe's errors, and the coded reasons that refusals carry."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """One thing that keeps a provider from serving a call, and what fixes it."""

    code: str
    message: str
    fix: str
    provider: str | None = None

    @property
    def is_about_the_call(self) -> bool:
        """Whether another call could run; otherwise the install or the machine is at fault."""
        return self.code.startswith("unsupported-")

    def __str__(self) -> str:
        subject = f"{self.provider}: " if self.provider else ""
        return f"{subject}{self.message} [{self.code}]\n    fix: {self.fix}"


class HotshoeError(Exception):
    """The base of every error that hotshoe raises."""


class InputError(HotshoeError, ValueError):
    """The call is malformed."""


class RefusalError(HotshoeError):
    """An error that lists every reason behind it."""

    summary: str
    reasons: tuple[Reason, ...]

    def __init__(self, summary: str, reasons: Iterable[Reason] = ()) -> None:
        self.summary = summary
        self.reasons = tuple(reasons)
        super().__init__(summary, self.reasons)  # pickling rebuilds the error from these

    def __str__(self) -> str:
        return "\n  ".join([self.summary, *map(str, self.reasons)])


class UnsupportedError(RefusalError, NotImplementedError):
    """The provider cannot compute this call."""


class UnavailableError(RefusalError):
    """The provider cannot load or run here. Not an ImportError: import guards swallow those."""


class ConformanceError(RefusalError):
    """The provider computed a wrong answer."""


class UnexpectedKernelError(HotshoeError):
    """A watched block ran a kernel that was not expected, or none."""


class FallbackWarning(UserWarning):
    """`auto` passed over a broken install, or had only `reference` left."""
