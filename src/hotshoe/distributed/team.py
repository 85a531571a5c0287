"""The ranks that share a sequence, and every message that passes between them."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hotshoe.core.errors import HotshoeError, InputError
from hotshoe.core.validation import shown

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"
Messages = Iterable[tuple[int, Tensor]]  # each with its peer
Start = Callable[[Messages, Messages], "Transfer"]  # from the sends and the receives

_AXES = ("ring", "ulysses")
_Item = TypeVar("_Item")
_connected: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[torch.device]]" = (
    weakref.WeakKeyDictionary()
)


class GroupError(HotshoeError, RuntimeError):
    """A rank died, or did not answer within the group's time limit. The group is then unusable."""


@contextlib.contextmanager
def _talking(group: "dist.ProcessGroup | None") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        ranks = dist.get_process_group_ranks(group)
        raise GroupError(
            f"rank {dist.get_rank()} lost touch with the group of ranks {shown(ranks)}: one has "
            f"died, or has not made the same call within the group's timeout ({error})"
        ) from error


@dataclass(frozen=True)
class Axis:
    """One process group. Without one, this rank is alone."""

    group: "dist.ProcessGroup | None" = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: "dist.ProcessGroup") -> "Axis":
        return cls(group, group.rank(), group.size())

    @property
    def backends(self) -> dict[str, str]:
        """By the type of device that each carries."""
        pairs = (pair.partition(":") for pair in dist.get_backend_config(self.group).split(","))
        return {device: backend for device, _, backend in pairs}

    def stacked(self, values: Tensor) -> Tensor:
        """Every rank's small CPU tensor. On a CPU backend, if any, no accelerator has to wait."""
        if self.size == 1:
            return values[None]
        backends = self.backends
        values = values.to("cpu" if "cpu" in backends else next(iter(backends)))
        everyone = values.new_empty(self.size, *values.shape)
        with _talking(self.group):
            dist.all_gather(list(everyone), values, self.group)
            return everyone.cpu()

    def check_carries(self, device: torch.device) -> None:
        if self.size == 1:
            return
        backend = self.backends.get(device.type)
        if backend is None or (backend == "gloo" and device.type != "cpu"):
            raise InputError(
                f"the tensors are on {device}, and a group with the backend "
                f"{dist.get_backend_config(self.group)} cannot send them from rank to rank: "
                f"use gloo for the CPU, nccl for GPUs, or 'cpu:gloo,cuda:nccl' for both"
            )

    def connect(self, device: torch.device) -> None:
        """NCCL needs every rank in a group's first operation, and a transfer may leave some out."""
        if self.group is not None and self.size > 1 and device.type != "cpu":
            devices = _connected.setdefault(self.group, set())
            if device not in devices:
                with _talking(self.group):
                    dist.all_reduce(torch.zeros(1, device=device), group=self.group)
                devices.add(device)


class Transfer:
    """Messages in flight. Two ranks list theirs in the same order."""

    def __init__(self, axis: Axis, sends: Messages, receives: Messages) -> None:
        self._group = axis.group
        sends = [(peer, tensor.resolve_neg().contiguous()) for peer, tensor in sends]
        self._messages = [  # they keep the buffers alive
            dist.P2POp(verb, tensor, group=axis.group, group_peer=peer)
            for verb, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
            if tensor.numel()
        ]
        with _talking(self._group):
            self._works = dist.batch_isend_irecv(self._messages) if self._messages else []

    def wait(self) -> None:
        with _talking(self._group):
            for work in self._works:
                work.wait()
        self._works, self._messages = [], []


@contextlib.contextmanager
def overlapping(axis: Axis) -> Iterator[Start]:
    """Starts transfers that run beside a kernel, and lets them end even if the kernel raises.

    gloo never recovers from a dropped message, and a program may retry after running out of memory.
    """
    started: list[Transfer] = []

    def start(sends: Messages, receives: Messages) -> Transfer:
        started.append(Transfer(axis, sends, receives))
        return started[-1]

    try:
        yield start
    except GroupError:
        raise
    except Exception:
        with contextlib.suppress(GroupError):
            for transfer in started:
                transfer.wait()
        raise


@dataclass(frozen=True)
class Team:
    """A grid of ranks: Ulysses runs within each row, and the ring across the rows."""

    ring: Axis
    ulysses: Axis
    rows_first: bool = True  # whether the sequence runs along each row in turn, or each column
    is_orderly: bool = True  # whether the groups number this rank as the mesh does

    @property
    def size(self) -> int:
        return self.ring.size * self.ulysses.size

    @property
    def rank(self) -> int:
        """This rank's place in the sequence."""
        return self.rows(range(self.size))[self.ring.rank][self.ulysses.rank]

    def rows(self, items: Sequence[_Item]) -> list[Sequence[_Item]]:
        """One item a rank, from the order of the sequence into the grid."""
        height, width = self.ring.size, self.ulysses.size
        if self.rows_first:
            return [items[row * width : (row + 1) * width] for row in range(height)]
        return [items[row::height] for row in range(height)]

    def stacked(self, values: Tensor) -> Tensor:
        """Every rank's small CPU tensor, in the order of the sequence."""
        grid = self.ring.stacked(self.ulysses.stacked(values))
        return (grid if self.rows_first else grid.transpose(0, 1)).flatten(0, 1)

    def check_serves(self, device: torch.device) -> None:
        if not self.is_orderly:
            raise InputError("the ranks of the mesh must rise along each of its dimensions")
        self.ring.check_carries(device)
        self.ulysses.check_carries(device)

    def connect(self, device: torch.device) -> None:
        self.ulysses.connect(device)
        self.ring.connect(device)


def team_of(group: Group, as_ring: bool = True) -> Team:
    """A plain group or a 1-D mesh becomes one column if `as_ring`, and otherwise one row."""
    if not dist.is_initialized():
        raise InputError(
            "torch.distributed is not initialised: start the program with torchrun, "
            "and call torch.distributed.init_process_group first"
        )
    if not isinstance(group, DeviceMesh):
        axis = Axis.of(_checked_group(group))
        return Team(axis, Axis()) if as_ring else Team(Axis(), axis)
    place = group.get_coordinate()
    if place is None:
        raise InputError(f"rank {dist.get_rank()} is not in the mesh, so it must not call")
    dims = _mesh_dims(group)
    axes = [Axis.of(group.get_group(dim)) for dim in dims]
    is_orderly = all(axis.rank == place[dim] for axis, dim in zip(axes, dims, strict=True))
    if len(axes) == 1:
        axes.insert(int(as_ring), Axis())
    return Team(axes[0], axes[1], dims[0] <= dims[-1], is_orderly)


def _checked_group(group: object) -> "dist.ProcessGroup":
    group = dist.group.WORLD if group is None else group
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"rank {dist.get_rank()} is not in the group, so it must not call")
    raise InputError(f"group must be a ProcessGroup, a DeviceMesh or None, got {shown(group)}")


def _mesh_dims(mesh: DeviceMesh) -> list[int]:
    names = mesh.mesh_dim_names
    if mesh.ndim == 1 or (mesh.ndim == 2 and not names):
        return list(range(mesh.ndim))
    if not names or not set(_AXES) <= set(names):
        raise InputError(
            f"a mesh of {mesh.ndim} dimensions must name two of them 'ring' and 'ulysses', got "
            f"{names}; to split the sequence along one dimension alone, pass mesh[name]"
        )
    return [names.index(name) for name in _AXES]
