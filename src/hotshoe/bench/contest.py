"""Checks each backend's and each peer's output on one shape, and then times them all in turns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

import hotshoe
from hotshoe import _torch
from hotshoe.bench import machine
from hotshoe.bench.flex import FLEX, flex_peer
from hotshoe.bench.measuring import best_times
from hotshoe.bench.peers import PEERS, Arrangement, Peer, arrangements
from hotshoe.bench.shapes import Inputs, Shape
from hotshoe.conformance.comparison import TOLERANCES
from hotshoe.core.call import DTYPE_NAMES
from hotshoe.core.causes import error_line
from hotshoe.core.errors import ConformanceError, InputError, RefusalError
from hotshoe.selection import dispatch
from hotshoe.selection.dispatch import choice_for
from hotshoe.selection.repeats import spans_of
from hotshoe.verify.results import Finding, Status

_TRAINING_WORK = 3.5  # five products in the backward pass, beside the forward's two
_CHECKED_QUERIES = 1024  # the last ones of a call with blocks. `reference` skips no block

Run = Callable[[], object]


@dataclass(frozen=True)
class Entry:
    """The best time of a backend or a peer, or the `problem` that kept it from being timed."""

    name: str
    seconds: float | None = None
    setting: str = ""  # a peer's best arrangement, or a provider's build
    problem: str | None = None
    bare_seconds: float | None = None  # the provider's own function, without hotshoe
    provider: str | None = None  # the one that ran, where the name leaves a choice
    status: Status = "passed"
    plain_seconds: float | None = None  # the same call without its dropout, ALiBi, pages or blocks
    error: float | None = None  # a provider's relative L2 error, against `reference`
    approximate: bool = False


@dataclass(frozen=True)
class Outcome:
    """The times for one shape in one dtype, as `hotshoe bench --json` prints them."""

    shape: str
    description: str
    dtype: str
    operations: float
    providers: list[Entry]
    peers: list[Entry]
    peak_flops: float | None = None
    bandwidth: float | None = None  # bytes a second
    limit_seconds: float | None = None  # the least time that those two allow
    stock_seconds: float | None = None  # SDPA's time, called as a model would call it
    flex: Entry | None = None  # compiled, with the shape's blocks. `peers` attend to all keys

    def finding(self, entry: Entry) -> Finding:
        """Gathers what was measured for one of `providers`, for a file of results."""
        if entry.seconds is None:
            return Finding(entry.status, entry.problem or "")
        ran = entry.provider or entry.name
        times = {ran: entry.seconds, "bare": entry.bare_seconds, "stock SDPA": self.stock_seconds}
        data = {
            "provider": ran,
            "seconds": entry.seconds,
            "bare_seconds": entry.bare_seconds,
            "stock_seconds": self.stock_seconds,
            "peers": {peer.name: peer.seconds or peer.problem for peer in self.peers},
            "operations": self.operations,
        }
        if self.flex is not None:
            data["flex_seconds"] = times["flex"] = self.flex.seconds
        if entry.approximate:
            data["error"] = entry.error
        if entry.plain_seconds is not None:
            data["plain_seconds"] = entry.plain_seconds
        detail = ", ".join(f"{name} {it * 1e3:.4g} ms" for name, it in times.items() if it)
        return Finding("passed", detail, data)

    @property
    def best_exact(self) -> float | None:
        """The least time of a provider that did not quantise."""
        exact = (it.seconds for it in self.providers if it.seconds and not it.approximate)
        return min(exact, default=None)

    @property
    def best_peer(self) -> float | None:
        return min((peer.seconds for peer in self.peers if peer.seconds), default=None)


class _Contestant(NamedTuple):
    entry: Entry
    run: Run | None = None  # None if the entry has a problem
    bare: Run | None = None
    plain: Run | None = None


_ROLES = ("call", "bare", "plain")


@dataclass
class Bench:
    """`versions` lists the peers that import, and `missing` has the errors of the others."""

    backends: Sequence[str]
    device: str = "cpu"
    backward: bool = False
    rounds: int = 5
    peers: Sequence[Peer] = field(default_factory=lambda: PEERS)
    versions: dict[str, str] = field(default_factory=dict, init=False)
    missing: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for peer in self.peers:
            if (peer.cpu_only and self.device != "cpu") or (self.backward and not peer.trains):
                continue
            try:
                self.versions[peer.name] = peer.version()
            except Exception as error:  # a peer built for another torch raises anything
                self.missing[peer.name] = f"{type(error).__name__}: {error}"

    def contest(self, shape: Shape, dtype_name: str) -> Outcome:
        if self.backward and shape.page_size:
            raise InputError(f"--shape {shape}: a paged call has no backward pass")
        dtype = getattr(torch, dtype_name)
        contestants = list(self._contestants(shape.inputs(dtype, self.device)))
        limits = self._limits(dtype)
        runs: dict[tuple[str, str, str], Run] = {}  # by role, name and setting
        for entry, *calls in contestants:
            roles = zip(_ROLES, calls, strict=True)
            runs |= {(role, entry.name, entry.setting): run for role, run in roles if run}
        runs |= {("limit", name, ""): limit.run for name, limit in limits.items()}
        times = best_times(runs, self.rounds, self.device, group=lambda key: key[:2])
        entries: dict[str, list[Entry]] = {}
        for entry, *_ in contestants:
            seconds, bare, plain = (times.get((it, entry.name, entry.setting)) for it in _ROLES)
            timed = replace(entry, seconds=seconds, bare_seconds=bare, plain_seconds=plain)
            entries.setdefault(entry.name, []).append(timed)

        def best(name: str) -> Entry:
            timed = (it for it in entries[name] if it.seconds)
            return min(timed, key=lambda it: it.seconds or 0, default=entries[name][-1])

        operations = shape.operations * (_TRAINING_WORK if self.backward else 1)
        providers, peers = list(map(best, self.backends)), list(map(best, self.versions))
        outcome = Outcome(shape.name, shape.description, dtype_name, operations, providers, peers)
        if limits:
            flops, bandwidth = (it.amount / times["limit", name, ""] for name, it in limits.items())
            least = max(operations / flops, shape.elements_touched * dtype.itemsize / bandwidth)
            outcome = replace(outcome, peak_flops=flops, bandwidth=bandwidth, limit_seconds=least)
        if FLEX in entries:
            outcome = replace(outcome, flex=best(FLEX))
        # SDPA is the first peer, and its first arrangement is the one that a model would use.
        return replace(outcome, stock_seconds=entries[peers[0].name][0].seconds)

    def _limits(self, dtype: torch.dtype) -> dict[str, machine.Limit]:
        if self.device != "cpu" or "cpu" not in self.backends:
            return {}
        return {"flops": machine.multiply_add_limit(dtype), "bandwidth": self._bandwidth}

    @functools.cached_property
    def _bandwidth(self) -> machine.Limit:
        return machine.bandwidth_limit()

    def _contestants(self, inputs: Inputs) -> Iterator[_Contestant]:
        """Yields each backend, and then each peer in each arrangement.

        Masks differ between kernels, so outputs are compared without dropout.
        """
        expected = _expected(inputs.without("dropout_p"))
        for backend in self.backends:
            try:
                yield self._provider(backend, inputs, expected)
            except ConformanceError as error:
                yield _untimed(backend, "wrong", f"wrong output: {error.reasons[0].message}")
            except RefusalError as error:
                yield _untimed(backend, "refused", "; ".join(it.message for it in error.reasons))
            except RuntimeError as error:  # most often a lack of memory, so the others can go on
                yield _untimed(backend, "crashed", f"failed: {error_line(error)}")
        if inputs.shape.blocks:
            dense = inputs.without("block_mask")
            if not (self.backward and self.device == "cpu"):  # where flex has no backward pass
                flex = flex_peer(inputs.options["block_mask"])
                yield self._guarded_peer(flex, next(arrangements(dense)), expected, 0.0)
            inputs, expected = dense, _expected(dense)
        sinkless, dropout_p = expected, inputs.shape.dropout_p
        if inputs.shape.sinks:
            sinkless = inputs.without("sinks", "dropout_p").bound("reference")()
        for arrangement in arrangements(inputs):
            for peer in (peer for peer in self.peers if peer.name in self.versions):
                if dropout_p and not peer.trains:
                    yield _untimed(peer.name, "refused", "it has no dropout")
                    continue
                wanted = expected if peer.has_sinks else sinkless
                yield self._guarded_peer(peer, arrangement, wanted, dropout_p)

    def _guarded_peer(
        self, peer: Peer, arrangement: Arrangement, expected: Tensor, dropout_p: float
    ) -> _Contestant:
        try:
            return self._peer(peer, arrangement, expected, dropout_p)
        except RuntimeError as error:
            # The compiler's errors begin with their cause, and the other libraries' end with it.
            lines = str(error).strip().split("\n")
            line = lines[0 if isinstance(error, _torch.CompilerError) else -1]
            return _untimed(peer.name, "crashed", f"failed: {line}")

    def _provider(self, backend: str, inputs: Inputs, expected: Tensor) -> _Contestant:
        tensors = [t.requires_grad_(self.backward) for t in (inputs.q, inputs.k, inputs.v)]
        run, call = inputs.bound(backend), inputs.call()
        with hotshoe.record() as log:
            found = run()
        provider = log.receipts[0].provider
        if inputs.shape.dropout_p:
            found = inputs.without("dropout_p").bound(provider)()
        kernel, error = choice_for(provider, call.request()).kernel, _error(found, expected)
        stated = kernel.stated_error(call.request(), *call.longest())
        if stated is not None and not error <= stated:
            problem = f"wrong output: its error is {error:.1%}, and it states {stated:.1%}"
            return _untimed(backend, "wrong", problem)
        if stated is None and (wrong := _mismatch(found, expected)):
            return _untimed(backend, "wrong", wrong)
        entry = Entry(backend, setting=log.receipts[0].build, provider=provider)
        entry = replace(entry, error=error, approximate=stated is not None)
        spans = None if call.key_mask is None else spans_of(call)
        bare = None if self.backward else kernel.bare_call(call, spans)
        plain = None
        if inputs.shape != inputs.shape.plain:
            simpler = inputs.without("dropout_p", "alibi_slopes", "block_mask").unpaged()
            plain = self._timed(simpler.bound(provider), tensors)
        return _Contestant(entry, self._timed(run, tensors), bare, plain)

    def _peer(
        self, peer: Peer, arrangement: Arrangement, expected: Tensor, dropout_p: float
    ) -> _Contestant:
        calls = [it.with_gradients() if self.backward else it for it in arrangement.calls]
        runs = [peer.prepare(call) for call in calls]
        if wrong := _mismatch(arrangement.restore([run() for run in runs]), expected):
            return _untimed(peer.name, "wrong", wrong)
        if dropout_p:
            runs = [peer.prepare(call._replace(dropout_p=dropout_p)) for call in calls]
        timed = [self._timed(run, call[:3]) for run, call in zip(runs, calls, strict=True)]
        whole = timed[0] if len(timed) == 1 else lambda: [run() for run in timed]
        return _Contestant(Entry(peer.name, setting=arrangement.name), whole)

    def _timed(self, forward: Callable[[], Tensor], tensors: Sequence[Tensor]) -> Run:
        if not self.backward:
            return forward
        d_out = torch.randn_like(forward())
        return lambda: torch.autograd.grad(forward(), tensors, d_out)


def _expected(inputs: Inputs) -> Tensor:
    if not inputs.shape.blocks:
        return inputs.bound("reference")()
    with torch.no_grad():
        last = inputs.call().sliced(slice(-_CHECKED_QUERIES, None), slice(None))
        return dispatch.run(last, "reference")[0]


def _untimed(name: str, status: Status, problem: str) -> _Contestant:
    return _Contestant(Entry(name, problem=problem, status=status))


def _error(found: Tensor, expected: Tensor) -> float:
    found, expected = (it.detach().float() for it in (found[:, -expected.shape[1] :], expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _mismatch(found: Tensor, expected: Tensor) -> str | None:
    """These values of v are unbounded, so the tolerance is relative as well as absolute."""
    found = found[:, -expected.shape[1] :]  # `expected` may have only the last queries
    tolerance = TOLERANCES[DTYPE_NAMES[expected.dtype]].out
    if torch.allclose(found, expected, rtol=tolerance, atol=tolerance):
        return None
    return f"wrong output: off by {(found.float() - expected.float()).abs().max().item():.2g}"
