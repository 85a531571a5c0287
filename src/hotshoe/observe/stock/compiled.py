"""Counts the attention that torch.compile turns into generated code, where no call is left to see.

That is flex, SDPA's math kernel, a hand-written softmax, and a kernel that is no op. Each run of
the graph counts once for each such place in it, in a receipt that has `compiled=True`.
"""

import functools
import inspect
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from hotshoe import _torch
from hotshoe.observe import places, recording
from hotshoe.observe.kernels import EAGER, FUSED_SDPA, MATH
from hotshoe.observe.places import Place
from hotshoe.observe.receipts import COMPILER, Kind, without_geometry
from hotshoe.observe.stock import calls, eager, slow_paths
from hotshoe.observe.stock.arguments import Arguments

_FRAME = re.compile(r'File "(.*)", line \d+, in (\S+)')
_IN_PROVIDER = re.compile(r"hotshoe[/\\]providers[/\\]")


class Site(NamedTuple):
    """A place in a graph that computes attention."""

    provider: str
    build: str = ""
    note: str | None = None


_FUSED, _UNKNOWN_SOFTMAX = Site("a fused kernel of SDPA's"), Site("a softmax")
_OWN_FUSED = Site("such a kernel, in a call of hotshoe's")
_CACHED_MATH = (
    "SDPA chose a fused kernel, and the compiled code ran none: torch's cache can hold code that "
    "was compiled with that kernel switched off; set TORCHINDUCTOR_FORCE_DISABLE_CACHES=1"
)
_math_nodes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # with their notes


def flex_build() -> str:
    return f"torch {sys.modules['torch'].__version__}, flex_attention"


def math_build() -> str:
    return f"torch {sys.modules['torch'].__version__}, math"


def note_traced_math(given: Arguments) -> None:
    """SDPA has chosen math for the fake tensors of the node that is being traced."""
    if "torch._dynamo.utils" in sys.modules and (node := _torch.traced_node()) is not None:
        _math_nodes[node] = slow_paths.why_not_flash(given)


@_torch.constant
def note_inlined(provider: str, build: str, file: str) -> None:
    """torch.compile runs this as it traces, and leaves nothing of it in the graph."""
    with recording.faults_noted():
        if provider and not any(_IN_PROVIDER.search(it.filename) for it in _torch.traced_stack()):
            _inlined_in(_torch.tracer().output).append((Site(provider, build), file))


def _inlined_in(output_graph: Any) -> list[tuple[Site, str]]:
    """The kernels that were inlined into a graph that is being traced, each with its file."""
    return vars(output_graph).setdefault("_hotshoe_inlined", [])  # type: ignore[no-any-return]


def around_backend(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Look at the graph that is handed to a backend, which happens even if its cache is warm."""
    sites: Counter[Site] = Counter()
    with recording.faults_noted():
        if not (places.is_for_hotshoe() or sys.modules["torch"].compiler.is_exporting()):
            sites.update(_sites_in(args[1], _inlined_in(args[0])))
    generated = run(*args, **kwargs)
    return _counting(generated, sites) if sites.keys() - {_OWN_FUSED} else generated


def _counting(generated: Callable[..., Any], sites: Counter[Site]) -> Callable[..., Any]:
    hidden: Counter[Site] | None = None  # the first run tells: later ones may replay a CUDA graph

    @functools.wraps(generated)
    def counting(*args: Any, **kwargs: Any) -> Any:
        nonlocal hidden
        if not recording.watchers:
            return generated(*args, **kwargs)
        tally = recording.thread.tally
        before, outer, tally.is_in_graph = Counter(tally.providers), tally.is_in_graph, True
        try:
            result = generated(*args, **kwargs)
        finally:
            tally.is_in_graph = outer
        with recording.faults_noted():
            tensors = (it for it in args if isinstance(it, sys.modules["torch"].Tensor))
            if (tensor := next(tensors, None)) is None or calls.is_real(tensor):
                if hidden is None:
                    hidden = _hidden(sites, Counter(tally.providers) - before)
                _count(hidden)
        return result

    return counting


def _hidden(sites: Counter[Site], seen: Counter[str]) -> Counter[Site]:
    """Some backends keep the ops, and Inductor turns some softmaxes into SDPA. Those were seen."""
    fused = sum(seen[it] for it in FUSED_SDPA)
    seen[EAGER] += max(0, fused - sites[_FUSED] - sites[_OWN_FUSED])
    hidden: Counter[Site] = Counter()
    if not fused and not seen[MATH]:
        hidden[Site(MATH, math_build(), _CACHED_MATH)] = sites[_FUSED]
    for site in sites.elements():
        provider = EAGER if site is _UNKNOWN_SOFTMAX else site.provider
        seen[provider] -= 1
        hidden[site] += seen[provider] < 0 and site not in (_FUSED, _OWN_FUSED)
    return +hidden


def _count(sites: Counter[Site]) -> None:
    for site, number in sites.items():
        if site is _UNKNOWN_SOFTMAX:
            recording.remark("softmax", str(places.here()) or "compiled code")
            continue
        for listener in recording.watchers:
            listener.add(_kind_of(site, places.here()), number, None)


@functools.lru_cache(maxsize=4096)
def _kind_of(site: Site, place: Place) -> Kind:
    receipt = without_geometry(site.provider, site.build, 0, place.module)
    return Kind(
        replace(receipt, note=site.note, component=place.component, compiled=True), COMPILER
    )


def _sites_in(graph: Any, inlined: list[tuple[Site, str]]) -> Iterator[Site]:
    parts = (it for it in graph.modules() if isinstance(it, sys.modules["torch"].fx.GraphModule))
    nodes = (it for part in parts for it in part.graph.nodes if it.op.startswith("call_"))
    files, delegating = {file for _, file in inlined}, set()
    for node in nodes:
        name = str(getattr(node.target, "__name__", node.target))
        frames = _FRAME.findall(trace := node.meta.get("stack_trace") or "")
        own_files = files.intersection(file for file, _ in frames)
        if "scaled_dot_product" in name:
            delegating |= own_files  # the function only has a kernel's name
        if "scaled_dot_product" in name and node not in _math_nodes:
            yield _OWN_FUSED if _IN_PROVIDER.search(trace) else _FUSED
        elif _IN_PROVIDER.search(trace):
            continue
        elif node in _math_nodes:
            yield Site(MATH, math_build(), _math_nodes[node])
        elif name == eager.IN_TORCH:
            yield _multi_head(node)
        elif name == "flex_attention":
            yield Site("torch-flex", flex_build())
        elif name == "softmax" and not own_files:
            yield from _softmax_at(node, frames[-1][1] if frames else "")
    yield from (site for site, file in inlined if file not in delegating)


def _multi_head(node: Any) -> Site:
    """torch.compile keeps this function as one node."""
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    if not given.get("need_weights", True):
        return _FUSED
    return Site(EAGER, eager.build_of("torch"), eager.note_for("torch"))


def _softmax_at(node: Any, function: str) -> Iterator[Site]:
    classes = [kind for _, kind in node.meta.get("nn_module_stack", {}).values()]
    owner = next((it for it in reversed(classes) if it.__name__ != "Softmax"), None)
    rank = getattr(node.meta.get("example_value"), "ndim", 0)
    if not eager.is_attention(function, getattr(owner, "__name__", "")):
        yield from [_UNKNOWN_SOFTMAX] * (rank == 4)
    else:
        name = getattr(owner, "__module__", "")
        if (host := name.partition(".")[0]) in eager.HOSTS:
            yield Site(EAGER, eager.build_of(host), eager.note_for(name))
        else:
            yield _UNKNOWN_SOFTMAX
