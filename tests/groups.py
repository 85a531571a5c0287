"""The fixture `processes` keeps four ranks up for a whole test file, and runs its functions.

    results = processes.run(3, function, *arguments)  # function(group, *arguments) on 3 ranks

A group is named by its size, or is a mesh such as `dict(ring=2, ulysses=2)`.
"""

import functools
import importlib.util
import math
import pickle
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hotshoe.bench.ranks import Ranks

WORLD = 4


def size_of(group):
    return math.prod(group.values()) if isinstance(group, dict) else group


class Processes:
    def __init__(self):
        self._ranks = None

    def run(self, group, function, *arguments):
        """Call `function` on each rank of the group, and return the results in rank order."""
        self._ranks = self._ranks or Ranks(WORLD, timeout=90)
        try:
            results = self._ranks.run(*task(group, function, *arguments))
        except BaseException:
            self.close()  # some ranks may still be waiting for the one that failed
            raise
        return [pickle.loads(result) for result in results[-size_of(group) :]]

    def close(self):
        if self._ranks is not None:
            self._ranks.close()
            self._ranks = None


def task(group, function, *arguments):
    """Return arguments for `Ranks.start`. Tensors are sent by value, so results are pickled."""
    return _run, group, function.__code__.co_filename, function.__name__, pickle.dumps(arguments)


_groups = {}


@functools.cache
def _names_in(file):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def _run(name, file, function, arguments):
    """A smaller group is made of the last ranks, so that its numbers differ from the world's."""
    members = list(range(dist.get_world_size()))[-size_of(name) :]
    if str(name) not in _groups:
        _groups[str(name)] = _group(name, members)
    if dist.get_rank() not in members:
        return pickle.dumps(None)
    torch.manual_seed(0)
    return pickle.dumps(_names_in(file)[function](_groups[str(name)], *pickle.loads(arguments)))


def _group(name, members):
    if isinstance(name, dict):
        ranks = torch.tensor(members).view(*name.values())
        return DeviceMesh("cpu", ranks, mesh_dim_names=tuple(name))
    return None if name == dist.get_world_size() else dist.new_group(members)


def place_in(group):
    """Return this rank's number in a group or a mesh."""
    if isinstance(group, DeviceMesh):
        return group.mesh.flatten().tolist().index(dist.get_rank())
    return dist.get_rank(group)


def raised(function, *arguments, **options):
    """Return the error that the call raises, or None."""
    try:
        function(*arguments, **options)
    except Exception as error:
        return error
    return None
