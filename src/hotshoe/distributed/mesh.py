"""The process groups of a distributed call, and all communication within them."""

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
Messages = Iterable[tuple[int, Tensor]]  # pairs of a peer's rank and a tensor
StartTransfer = Callable[[Messages, Messages], "Transfer"]  # takes the sends and the receives

_AXES = ("ring", "ulysses")
_Item = TypeVar("_Item")
_connected: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[torch.device]]" = (
    weakref.WeakKeyDictionary()
)


class GroupError(HotshoeError, RuntimeError):
    """A rank died, or did not answer within the group's timeout. The group is then unusable."""


@contextlib.contextmanager
def _as_group_error(group: "dist.ProcessGroup | None") -> Iterator[None]:
    """Raise a failure to communicate as a `GroupError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        ranks = dist.get_process_group_ranks(group)
        raise GroupError(
            f"rank {dist.get_rank()} lost touch with the group of ranks {shown(ranks)}: a rank "
            f"has died, or has not made the same call within the group's timeout ({error})"
        ) from error


@dataclass(frozen=True)
class Axis:
    """One dimension of a mesh and its process group. The default has only this rank."""

    group: "dist.ProcessGroup | None" = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: "dist.ProcessGroup") -> "Axis":
        return cls(group, group.rank(), group.size())

    @property
    def backends(self) -> dict[str, str]:
        """Map each type of device to the group's backend for it, such as gloo or nccl."""
        pairs = (pair.partition(":") for pair in dist.get_backend_config(self.group).split(","))
        return {device: backend for device, _, backend in pairs}

    def all_gather(self, values: Tensor) -> Tensor:
        """Stack every rank's small CPU tensor. A CPU backend is preferred, so no GPU waits."""
        if self.size == 1:
            return values[None]
        backends = self.backends
        values = values.to("cpu" if "cpu" in backends else next(iter(backends)))
        gathered = values.new_empty(self.size, *values.shape)
        with _as_group_error(self.group):
            dist.all_gather(list(gathered), values, self.group)
            return gathered.cpu()

    def check_can_send(self, device: torch.device) -> None:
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
        """Run one collective, because NCCL needs every rank in a group's first operation."""
        if self.group is not None and self.size > 1 and device.type != "cpu":
            devices = _connected.setdefault(self.group, set())
            if device not in devices:
                with _as_group_error(self.group):
                    dist.all_reduce(torch.zeros(1, device=device), group=self.group)
                devices.add(device)


class Transfer:
    """A batch of asynchronous sends and receives. Peers must list theirs in the same order."""

    def __init__(self, axis: Axis, sends: Messages, receives: Messages) -> None:
        self._group = axis.group
        sends = [(peer, tensor.resolve_neg().contiguous()) for peer, tensor in sends]
        self._messages = [  # Holding these keeps the buffers alive.
            dist.P2POp(op, tensor, group=axis.group, group_peer=peer)
            for op, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
            if tensor.numel()
        ]
        with _as_group_error(self._group):
            self._works = dist.batch_isend_irecv(self._messages) if self._messages else []

    def wait(self) -> None:
        with _as_group_error(self._group):
            for work in self._works:
                work.wait()
        self._works, self._messages = [], []


@contextlib.contextmanager
def overlapping(axis: Axis) -> Iterator[StartTransfer]:
    """Yield a function that starts transfers. They are completed even if the block raises.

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
class Mesh:
    """A 2-D grid of ranks. Ulysses runs within each row, and the ring runs across the rows."""

    ring: Axis
    ulysses: Axis
    row_major: bool = True  # whether shards are numbered row by row, or column by column
    is_sorted: bool = True  # whether the process groups number this rank as the mesh does

    @property
    def size(self) -> int:
        return self.ring.size * self.ulysses.size

    @property
    def rank(self) -> int:
        """The index of this rank's shard in the sequence."""
        return self.rows(range(self.size))[self.ring.rank][self.ulysses.rank]

    def rows(self, items: Sequence[_Item]) -> list[Sequence[_Item]]:
        """Arrange one item for each rank, given in shard order, into the rows of the grid."""
        height, width = self.ring.size, self.ulysses.size
        if self.row_major:
            return [items[row * width : (row + 1) * width] for row in range(height)]
        return [items[row::height] for row in range(height)]

    def all_gather(self, values: Tensor) -> Tensor:
        """Stack every rank's small CPU tensor, in shard order."""
        grid = self.ring.all_gather(self.ulysses.all_gather(values))
        return (grid if self.row_major else grid.transpose(0, 1)).flatten(0, 1)

    def check_usable(self, device: torch.device) -> None:
        if not self.is_sorted:
            raise InputError("the ranks of the mesh must increase along each of its dimensions")
        self.ring.check_can_send(device)
        self.ulysses.check_can_send(device)

    def connect(self, device: torch.device) -> None:
        self.ulysses.connect(device)
        self.ring.connect(device)


def mesh_of(group: Group, as_ring: bool = True) -> Mesh:
    """Build the grid. A process group or a 1-D mesh is all ring if `as_ring`, or all Ulysses."""
    if not dist.is_initialized():
        raise InputError(
            "torch.distributed is not initialised: start the program with torchrun, "
            "and call torch.distributed.init_process_group first"
        )
    if not isinstance(group, DeviceMesh):
        axis = Axis.of(_checked_group(group))
        return Mesh(axis, Axis()) if as_ring else Mesh(Axis(), axis)
    coordinate = group.get_coordinate()
    if coordinate is None:
        raise InputError(
            f"rank {dist.get_rank()} is not in the mesh, so it must not make this call"
        )
    dims = _mesh_dims(group)
    axes = [Axis.of(group.get_group(dim)) for dim in dims]
    is_sorted = all(axis.rank == coordinate[dim] for axis, dim in zip(axes, dims, strict=True))
    if len(axes) == 1:
        axes.insert(int(as_ring), Axis())
    return Mesh(axes[0], axes[1], dims[0] <= dims[-1], is_sorted)


def _checked_group(group: object) -> "dist.ProcessGroup":
    group = dist.group.WORLD if group is None else group
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(
            f"rank {dist.get_rank()} is not in the group, so it must not make this call"
        )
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
