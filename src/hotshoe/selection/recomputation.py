"""Which `use` block built the autograd node that is running now.

Activation checkpointing repeats a forward pass inside `backward()`, often after the block has
ended, and on a GPU in another thread. Autograd numbers the nodes of each thread in order of
creation, so noting that number wherever `use` begins or ends dates every node.

A reentrant checkpoint builds new nodes as it repeats, and runs a backward pass over them. Their
dates say nothing about the forward pass, so the date of the checkpoint's own node counts for them.
"""

import bisect
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch.autograd.function import BackwardCFunction

from hotshoe import _torch
from hotshoe.core.errors import Reason, UnsupportedError

_MARKS_KEPT = 4096
_NODE_ENTRIES = {
    method.__code__ for name, method in vars(BackwardCFunction).items() if name.startswith("apply")
}


class Block(NamedTuple):
    """A `use` block, or with no backend the time outside all of them."""

    backend: str | None = None
    is_repeated: bool = False  # it was entered during a backward pass


_FORGOTTEN = Block("?")


@dataclass
class _Timeline:
    """From node `starts[n]` onwards, `blocks[n]` was in force."""

    starts: list[int] = field(default_factory=lambda: [0])
    blocks: list[Block] = field(default_factory=lambda: [Block()])

    def at(self, node: Any) -> Block:
        return self.blocks[bisect.bisect_right(self.starts, _torch.node_number(node)) - 1]


_timelines: dict[threading.Thread, _Timeline] = {}


def mark(block: Block) -> None:
    """The nodes that this thread creates from now on belong to `block`."""
    thread = threading.current_thread()
    if thread not in _timelines:
        for ended in [known for known in list(_timelines) if not known.is_alive()]:
            _timelines.pop(ended, None)
        _timelines[thread] = _Timeline()
    timeline = _timelines[thread]
    next_node = _torch.next_node_number()
    if timeline.starts[-1] == next_node:
        timeline.blocks[-1] = block
    else:
        timeline.blocks.append(block)
        timeline.starts.append(next_node)
    if len(timeline.starts) > 2 * _MARKS_KEPT:
        timeline.starts[:_MARKS_KEPT] = [0]
        timeline.blocks[:_MARKS_KEPT] = [_FORGOTTEN]


def has_marks() -> bool:
    """Whether any `use` block has been entered in this process."""
    return bool(_timelines)


def backend_of_forward() -> str | None:
    """The backend in force when the running node was built. None outside every `use` block."""
    node = _torch.current_node()
    if node is None:
        return None
    thread = threading.current_thread()
    own = _timelines.get(thread, _Timeline())
    *inner, node = node, *(outer for outer in _running_nodes() if outer is not node)
    for block in map(own.at, inner):
        if block.is_repeated:
            return block.backend
    if isinstance(thread, threading._DummyThread):  # autograd's own worker for a device
        timelines = [line for owner, line in list(_timelines.items()) if owner is not thread]
    else:
        timelines = [own]
    backends = {timeline.at(node).backend for timeline in timelines}
    if len(backends) > 1 or _FORGOTTEN.backend in backends:
        reason = Reason(
            "unsupported-recomputation",
            "several `use` blocks may have run the forward pass that is being repeated",
            "pass backend= inside the checkpointed function, or attach the model",
        )
        raise UnsupportedError("hotshoe cannot tell which provider ran the forward pass", [reason])
    return backends.pop() if backends else None


def _running_nodes() -> Iterator[Any]:
    """The nodes written in Python whose backward steps this thread is in, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code in _NODE_ENTRIES:
            yield frame.f_locals["self"]
        frame = frame.f_back
