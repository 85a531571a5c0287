"""The outcome of choosing a provider for one request."""

from dataclasses import dataclass, field

from hotshoe.core.errors import Reason, RefusalError, UnavailableError, UnsupportedError
from hotshoe.core.request import Request


@dataclass(frozen=True)
class Plan:
    """Which provider serves a request (None if none can), and why each before it did not."""

    backend: str
    _request: Request = field(repr=False)
    provider: str | None
    build: str | None
    rejected: dict[str, tuple[Reason, ...]]
    _cause: BaseException | None = field(default=None, repr=False, compare=False)
    stated_error: float | None = None  # None unless the provider would quantise the call

    def error(self) -> RefusalError:
        """What a call raises when the plan has no provider."""
        one_could_run = any(
            all(reason.is_about_the_call for reason in reasons)
            for reasons in self.rejected.values()
        )
        kind = UnsupportedError if one_could_run else UnavailableError
        error = kind(
            f"backend {self.backend!r} cannot serve this call ({self._request})", self.reasons
        )
        error.__cause__ = self._cause
        return error

    @property
    def reasons(self) -> tuple[Reason, ...]:
        return tuple(reason for reasons in self.rejected.values() for reason in reasons)

    def __str__(self) -> str:
        outcome = f"{self.provider} ({self.build})" if self.provider else "no provider"
        heading = f"{self.backend} -> {outcome} for {self._request}"
        if self.stated_error is not None:
            heading += f"; approximate, with a stated error of {self.stated_error:.1%}"
        return "\n  ".join([heading, *map(str, self.reasons)])
