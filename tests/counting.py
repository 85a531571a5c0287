"""Counts what would cost time on a GPU: launches, copies of K and V, and synchronisations."""

import contextlib
import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")
_READS = ("tolist", "item", "__bool__", "__int__", "__index__", "__float__", "nonzero", "cpu")


class Counts:
    def __init__(self):
        self.ops, self.kernels, self.syncs, self.copies = [], [], [], 0
        self.is_paused = False  # then only `syncs` grows
        self.is_in_provider = False
        self._watched = set()

    def watch(self, *tensors):
        """An op that reads one of these, and is no attention kernel, counts as a copy."""
        self._watched |= {_memory(tensor) for tensor in tensors}

    def around(self, provider):
        """The provider's function, with its own work left out."""

        @functools.wraps(provider)
        def run(*arguments, **options):
            self.kernels.append(getattr(provider, "__name__", "provider"))
            self.is_in_provider = True
            try:
                return provider(*arguments, **options)
            finally:
                self.is_in_provider = False

        return run

    @contextlib.contextmanager
    def counting(self):
        self.ops, self.kernels, self.syncs, self.copies = [], [], [], 0
        with _Ops(self), _Reads(self):
            yield self

    def extras(self):
        return self.ops, self.copies, self.syncs


def _memory(tensor):
    return tensor.untyped_storage()._cdata


class _Ops(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        counts, name = self.counts, op.overloadpacket.__name__
        is_free = op.is_view or name in _ALLOCATIONS or op.namespace == "prim"
        if not (is_free or counts.is_paused or counts.is_in_provider):
            if "attention" in name or "flash_attn" in name:
                counts.kernels.append(name)
            else:
                counts.ops.append(name)
                tensors = [it for it in tree_leaves(args) if isinstance(it, torch.Tensor)]
                counts.copies += any(_memory(it) in counts._watched for it in tensors)
        return op(*args, **(kwargs or {}))


class _Reads(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.on_the_host = counts, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if function is torch.tensor and (kwargs or {}).get("device") == "cpu":
            self.on_the_host.append(result)
        elif name in _READS and not self.counts.is_in_provider:
            self.counts.syncs += [name] * all(args[0] is not it for it in self.on_the_host)
        return result
