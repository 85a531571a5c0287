"""One shape in one dtype: every contestant is checked, then all are timed in turns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

import hotshoe
from hotshoe.bench import limits
from hotshoe.bench.layouts import Layout, layouts
from hotshoe.bench.peers import PEERS, Peer
from hotshoe.bench.shapes import Inputs, Shape
from hotshoe.bench.timing import best_times
from hotshoe.checks.results import Finding, Status
from hotshoe.core.call import checked_call
from hotshoe.core.causes import described
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import ConformanceError, RefusalError
from hotshoe.selection.choice import choose

_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
_TRAINING_WORK = 3.5  # five products in the backward pass, beside the forward's two
_LIMIT, _WRONG = "limit", "wrong output"

Run = Callable[[], object]


@dataclass(frozen=True)
class Entry:
    """A contestant's best time, or why it has none."""

    name: str
    seconds: float | None = None
    setting: str = ""  # a peer's best layout, or a provider's build
    problem: str | None = None
    bare_seconds: float | None = None  # the provider's own function, without hotshoe
    provider: str | None = None  # the one that ran, where the name leaves a choice
    status: Status = "passed"


@dataclass(frozen=True)
class Outcome:
    shape: str
    description: str
    dtype: str
    operations: float
    providers: list[Entry]
    peers: list[Entry]
    peak_flops: float | None = None
    bandwidth: float | None = None  # bytes a second
    limit_seconds: float | None = None  # by the tighter of those two
    stock_seconds: float | None = None  # of SDPA called as a model would call it

    def finding(self, entry: Entry) -> Finding:
        """All that was measured for one of `providers`."""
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
        detail = ", ".join(f"{name} {it * 1e3:.4g} ms" for name, it in times.items() if it)
        return Finding("passed", detail, data)

    @property
    def best_peer(self) -> float | None:
        return min((peer.seconds for peer in self.peers if peer.seconds), default=None)


@dataclass
class Bench:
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
        dtype = getattr(torch, dtype_name)
        inputs = shape.inputs(dtype, self.device)
        runs: dict[tuple[str, str], Run] = {}
        entries: dict[str, list[Entry]] = {}
        for contestant, run in self._contestants(inputs):
            entries.setdefault(contestant.name, []).append(contestant)
            if run is not None:
                runs[contestant.name, contestant.setting] = run
        bounds = self._limits(dtype)
        runs |= {(f"{_LIMIT} {n}", ""): bound.run for n, bound in enumerate(bounds)}
        times = best_times(runs, self.rounds, self.device, group=lambda key: key[0])

        def entry(name: str) -> Entry:
            timed = [it for it in entries[name] if it.problem is None]
            if not timed:
                return replace(entries[name][-1], setting="")
            best = min(timed, key=lambda it: times[name, it.setting])
            bare = times.get((f"bare {name}", ""))
            return replace(best, seconds=times[name, best.setting], bare_seconds=bare)

        operations = shape.operations * (_TRAINING_WORK if self.backward else 1)
        rates = [bound.amount / times[f"{_LIMIT} {n}", ""] for n, bound in enumerate(bounds)]
        if rates:
            touched = shape.elements_touched * dtype.itemsize
            rates.append(max(operations / rates[0], touched / rates[1]))
        providers, peers = list(map(entry, self.backends)), list(map(entry, self.versions))
        outcome = Outcome(
            shape.name, shape.description, dtype_name, operations, providers, peers, *rates
        )
        stock = entries[peers[0].name][0]  # SDPA is the first peer, and its first layout is plain
        return replace(outcome, stock_seconds=times.get((stock.name, stock.setting)))

    def _limits(self, dtype: torch.dtype) -> list[limits.Limit]:
        if self.device != "cpu" or "cpu" not in self.backends:
            return []
        return [limits.multiply_add_limit(dtype), self._bandwidth]

    @functools.cached_property
    def _bandwidth(self) -> limits.Limit:
        return limits.bandwidth_limit()

    def _contestants(self, inputs: Inputs) -> Iterator[tuple[Entry, Run | None]]:
        """Each with what to time, or with the problem that keeps it from being timed."""
        expected = _bound(inputs, "reference")()
        for backend in self.backends:
            try:
                yield from self._provider(backend, inputs, expected)
            except ConformanceError as error:
                yield _untimed(backend, "wrong", f"{_WRONG}: {error.reasons[0].message}")
            except RefusalError as error:
                yield _untimed(backend, "refused", "; ".join(it.message for it in error.reasons))
            except RuntimeError as error:  # out of memory, most often: the others can go on
                yield _untimed(backend, "crashed", f"failed: {described(error)}")
        sinkless = _bound(inputs.without_sinks(), "reference")() if inputs.shape.sinks else expected
        for layout in layouts(inputs):
            for peer in (peer for peer in self.peers if peer.name in self.versions):
                try:
                    yield self._peer(peer, layout, expected if peer.has_sinks else sinkless)
                except RuntimeError as error:
                    last_line = str(error).strip().rpartition("\n")[2]
                    yield _untimed(peer.name, "crashed", f"failed: {last_line}")

    def _provider(
        self, backend: str, inputs: Inputs, expected: Tensor
    ) -> Iterator[tuple[Entry, Run | None]]:
        tensors = [t.requires_grad_(self.backward) for t in (inputs.q, inputs.k, inputs.v)]
        run = _bound(inputs, backend)
        with hotshoe.record() as log:
            wrong = _mismatch(run(), expected)
        if wrong:
            yield _untimed(backend, "wrong", wrong)
            return
        receipt, timed = log.receipts[0], self._timed(run, tensors)
        bare = None if self.backward else _bare(inputs, backend)
        yield Entry(backend, setting=receipt.build, provider=receipt.provider), timed
        if bare is not None:
            yield Entry(f"bare {backend}"), bare

    def _peer(self, peer: Peer, layout: Layout, expected: Tensor) -> tuple[Entry, Run | None]:
        pieces = layout.pieces
        if self.backward:
            pieces = [piece.with_gradients() for piece in pieces]
        calls = [peer.prepare(piece) for piece in pieces]
        if wrong := _mismatch(layout.restore([call() for call in calls]), expected):
            return _untimed(peer.name, "wrong", wrong)
        timed = [self._timed(call, piece[:3]) for call, piece in zip(calls, pieces, strict=True)]
        whole = timed[0] if len(timed) == 1 else lambda: [run() for run in timed]
        return Entry(peer.name, setting=layout.name), whole

    def _timed(self, forward: Callable[[], Tensor], tensors: Sequence[Tensor]) -> Run:
        if not self.backward:
            return forward
        d_out = torch.randn_like(forward())
        return lambda: torch.autograd.grad(forward(), tensors, d_out)


def _untimed(name: str, status: Status, problem: str) -> tuple[Entry, None]:
    return Entry(name, problem=problem, status=status), None


def _bound(inputs: Inputs, backend: str) -> Callable[[], Tensor]:
    call = hotshoe.varlen_attention if inputs.shape.packed else hotshoe.attention
    return functools.partial(call, inputs.q, inputs.k, inputs.v, backend=backend, **inputs.options)


def _bare(inputs: Inputs, backend: str) -> Run | None:
    options = dict(inputs.options)
    offsets = options.pop("cu_seqlens_q", None)
    packing = None if offsets is None else (offsets, None, None, None)
    call = checked_call(inputs.q, inputs.k, inputs.v, packing, **options)
    return choose(backend, call.request(), forced_isa()).kernel.bare_call(call)


def _mismatch(found: Tensor, expected: Tensor) -> str | None:
    bound = _TOLERANCE[expected.dtype]
    if torch.allclose(found, expected, rtol=bound, atol=bound):
        return None
    return f"{_WRONG}: off by {(found.float() - expected.float()).abs().max().item():.2g}"
