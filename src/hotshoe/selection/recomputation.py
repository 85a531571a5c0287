"""Which `use` block built the autograd node that is running now.

Activation checkpointing repeats a forward pass inside `backward()`, often after the block has
ended, and on a GPU in another thread. Autograd numbers the nodes of each thread in order of
creation, so noting that number wherever `use` begins or ends dates every node.
"""

import bisect
import threading
from dataclasses import dataclass, field

import torch

from hotshoe.core.errors import Reason, UnsupportedError

_MARKS_KEPT = 4096
_FORGOTTEN = "?"


@dataclass
class _Timeline:
    """From node `starts[n]` onwards, `backends[n]` was in force."""

    starts: list[int] = field(default_factory=lambda: [0])
    backends: list[str | None] = field(default_factory=lambda: [None])

    def at(self, node: int) -> str | None:
        return self.backends[bisect.bisect_right(self.starts, node) - 1]


_timelines: dict[threading.Thread, _Timeline] = {}


def mark(backend: str | None) -> None:
    """The nodes that this thread creates from now on belong to `backend`."""
    thread = threading.current_thread()
    if thread not in _timelines:
        for ended in [known for known in list(_timelines) if not known.is_alive()]:
            _timelines.pop(ended, None)
        _timelines[thread] = _Timeline()
    timeline = _timelines[thread]
    next_node = torch.autograd._get_sequence_nr()
    if timeline.starts[-1] == next_node:
        timeline.backends[-1] = backend
    else:
        timeline.backends.append(backend)
        timeline.starts.append(next_node)
    if len(timeline.starts) > 2 * _MARKS_KEPT:
        timeline.starts[:_MARKS_KEPT] = [0]
        timeline.backends[:_MARKS_KEPT] = [_FORGOTTEN]


def backend_of_forward() -> str | None:
    """None if the node was built outside every `use` block."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    thread = threading.current_thread()
    if isinstance(thread, threading._DummyThread):  # autograd's own worker for a device
        timelines = [line for owner, line in list(_timelines.items()) if owner is not thread]
    else:
        timelines = [_timelines.get(thread, _Timeline())]
    backends = {timeline.at(node._sequence_nr()) for timeline in timelines}
    if len(backends) > 1 or _FORGOTTEN in backends:
        reason = Reason(
            "unsupported-recomputation",
            "several `use` blocks may have run the forward pass that is being repeated",
            "pass backend= inside the checkpointed function, or attach the model",
        )
        raise UnsupportedError("hotshoe cannot tell which provider ran the forward pass", [reason])
    return backends.pop() if backends else None
