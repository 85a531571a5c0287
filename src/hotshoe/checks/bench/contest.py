"""One shape in one dtype: every contestant is checked, then all are timed in turns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

import hotshoe
from hotshoe.checks.bench import limits
from hotshoe.checks.bench.layouts import Layout, layouts
from hotshoe.checks.bench.peers import PEERS, Peer
from hotshoe.checks.bench.shapes import Inputs, Shape
from hotshoe.checks.bench.timing import best_times
from hotshoe.core.causes import described
from hotshoe.core.environment import forced_isa
from hotshoe.core.errors import ConformanceError, RefusalError
from hotshoe.core.validation import checked_call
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

    @property
    def is_wrong(self) -> bool:
        return self.problem is not None and self.problem.startswith(_WRONG)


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

    @property
    def best_peer(self) -> float | None:
        return min((peer.seconds for peer in self.peers if peer.seconds), default=None)


@dataclass
class Bench:
    backends: Sequence[str]
    device: str = "cpu"
    backward: bool = False
    rounds: int = 5
    versions: dict[str, str] = field(default_factory=dict, init=False)
    missing: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for peer in PEERS:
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
        problems: dict[str, str] = {}
        for name, setting, run in self._contestants(inputs):
            if isinstance(run, str):
                problems[name] = run
            else:
                runs[name, setting] = run
        bounds = self._limits(dtype)
        runs |= {(f"{_LIMIT} {n}", ""): bound.run for n, bound in enumerate(bounds)}
        times = best_times(runs, self.rounds, self.device, group=lambda key: key[0])

        def entry(name: str) -> Entry:
            found = [(seconds, setting) for (who, setting), seconds in times.items() if who == name]
            if not found:
                return Entry(name, problem=problems[name])
            return Entry(name, *min(found), bare_seconds=times.get((f"bare {name}", "")))

        operations = shape.operations * (_TRAINING_WORK if self.backward else 1)
        rates = [bound.amount / times[f"{_LIMIT} {n}", ""] for n, bound in enumerate(bounds)]
        if rates:
            touched = shape.elements_touched * dtype.itemsize
            rates.append(max(operations / rates[0], touched / rates[1]))
        providers, peers = list(map(entry, self.backends)), list(map(entry, self.versions))
        return Outcome(
            shape.name, shape.description, dtype_name, operations, providers, peers, *rates
        )

    def _limits(self, dtype: torch.dtype) -> list[limits.Limit]:
        if self.device != "cpu" or "cpu" not in self.backends:
            return []
        return [limits.multiply_add_limit(dtype), self._bandwidth]

    @functools.cached_property
    def _bandwidth(self) -> limits.Limit:
        return limits.bandwidth_limit()

    def _contestants(self, inputs: Inputs) -> Iterator[tuple[str, str, Run | str]]:
        """A name, a setting, and what to time; or in its place, why there is nothing."""
        expected = _bound(inputs, "reference")()
        for backend in self.backends:
            try:
                yield from self._provider(backend, inputs, expected)
            except ConformanceError as error:
                yield backend, "", f"{_WRONG}: {error.reasons[0].message}"
            except RefusalError as error:
                yield backend, "", "; ".join(reason.message for reason in error.reasons)
            except RuntimeError as error:  # out of memory, most often: the others can go on
                yield backend, "", f"failed: {described(error)}"
        sinkless = _bound(inputs.without_sinks(), "reference")() if inputs.shape.sinks else expected
        for layout in layouts(inputs):
            for peer in (peer for peer in PEERS if peer.name in self.versions):
                try:
                    run = self._peer(peer, layout, expected if peer.has_sinks else sinkless)
                except RuntimeError as error:
                    run = f"failed: {str(error).strip().splitlines()[-1]}"
                yield peer.name, layout.name, run

    def _provider(
        self, backend: str, inputs: Inputs, expected: Tensor
    ) -> Iterator[tuple[str, str, Run | str]]:
        tensors = [t.requires_grad_(self.backward) for t in (inputs.q, inputs.k, inputs.v)]
        run = _bound(inputs, backend)
        with hotshoe.record() as log:
            wrong = _mismatch(run(), expected)
        yield backend, log.receipts[0].build, wrong or self._timed(run, tensors)
        bare = None if self.backward else _bare(inputs, backend)
        if bare is not None:
            yield f"bare {backend}", "", bare

    def _peer(self, peer: Peer, layout: Layout, expected: Tensor) -> Run | str:
        pieces = layout.pieces
        if self.backward:
            pieces = [piece.with_gradients() for piece in pieces]
        calls = [peer.prepare(piece) for piece in pieces]
        wrong = _mismatch(layout.restore([call() for call in calls]), expected)
        timed = [self._timed(call, piece[:3]) for call, piece in zip(calls, pieces, strict=True)]
        return wrong or (timed[0] if len(timed) == 1 else lambda: [run() for run in timed])

    def _timed(self, forward: Callable[[], Tensor], tensors: Sequence[Tensor]) -> Run:
        if not self.backward:
            return forward
        d_out = torch.randn_like(forward())
        return lambda: torch.autograd.grad(forward(), tensors, d_out)


def _bound(inputs: Inputs, backend: str) -> Callable[[], Tensor]:
    call = hotshoe.varlen_attention if inputs.shape.packed else hotshoe.attention
    return functools.partial(call, inputs.q, inputs.k, inputs.v, backend=backend, **inputs.options)


def _bare(inputs: Inputs, backend: str) -> Run | None:
    options = dict(inputs.options)
    offsets = options.pop("cu_seqlens_q", None)
    packing = None if offsets is None else (offsets, None, None, None)
    call = checked_call(inputs.q, inputs.k, inputs.v, packing, **options)
    return choose(backend, call.request(), forced_isa()).kernel.bare(call)


def _mismatch(found: Tensor, expected: Tensor) -> str | None:
    bound = _TOLERANCE[expected.dtype]
    if torch.allclose(found, expected, rtol=bound, atol=bound):
        return None
    return f"{_WRONG}: off by {(found.float() - expected.float()).abs().max().item():.2g}"
