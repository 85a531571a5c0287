"""Find a model's attention modules, and the route to each, by the names that their code uses.

Hosts mark neither, and a model cannot be run to find out, since `attach` has no inputs for it.
"""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from hotshoe.integrations import reading
from hotshoe.integrations.reading import DISPATCH, SDPA, SOFTMAX

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum", "@"})
_ATTENTION_CLASS = re.compile(r"attention|attn|mhsa|mha", re.IGNORECASE)
_PROJECTION = re.compile(r"(^|_)w?(q|qkv|query)($|_)|^c_attn$", re.IGNORECASE)
_BORROWED_PROJECTIONS = frozenset({"to_q", "to_qkv", "q_proj", "qkv", "in_proj_weight"})
_SCRIPTED = re.compile(r"aten::(scaled_dot_product_attention|_native_multi_head_attention)")
_FLEX = frozenset({"AttentionBackendName.FLEX", "'flex'"})

# torch's fused paths for these skip their attention modules, unless a function mode is active.
FUSED_PARENTS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


class Route(enum.Enum):
    TRANSFORMERS = enum.auto()  # transformers' attention interface
    DIFFUSERS = enum.auto()  # diffusers' dispatcher
    FUNCTION_MODE = enum.auto()  # a call of torch's SDPA, intercepted
    NONE = enum.auto()


class Found(NamedTuple):
    path: str
    module: nn.Module
    route: Route
    obstacle: str = ""  # why the route is NONE


def walk(root: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, seeing through the wrappers of torch.compile."""
    for name, module in root.named_modules(prefix=path):
        if "_orig_mod" not in module._modules:
            yield ".".join(part for part in name.split(".") if part != "_orig_mod"), module


def examine(path: str, module: nn.Module) -> Found | None:
    """None if the module computes no softmax attention itself."""
    if isinstance(module, torch.jit.ScriptModule):
        graph = str(getattr(module, "inlined_graph", ""))
        named_so = _ATTENTION_CLASS.search(module.original_name)
        if _SCRIPTED.search(graph) or (named_so and "aten::softmax" in graph):
            return Found(path, module, Route.NONE, f"{module.original_name} is TorchScript")
        return None
    if has_processor(module):
        return _examine_processor(path, module)
    kind, names = type(module).__name__, reading.names_in_module(module)
    if _INTERFACE in names:
        return Found(path, module, Route.TRANSFORMERS)
    if names & SDPA or DISPATCH in names:
        return Found(path, module, Route.FUNCTION_MODE)
    if kernels := reading.other_kernels(names):
        return Found(path, module, Route.NONE, f"{kind} calls {kernels[0]} itself")
    has_queries = names & _BORROWED_PROJECTIONS or any(map(_PROJECTION.search, module._modules))
    is_attention = has_queries or _ATTENTION_CLASS.search(kind)
    if is_attention and names & SOFTMAX and names & _PRODUCTS:
        return Found(path, module, Route.NONE, f"{kind} computes its softmax itself")
    return None


def has_processor(module: nn.Module) -> bool:
    """Whether it is one of diffusers' attention modules, which leave the work to a processor."""
    processor = vars(module).get("processor", module._modules.get("processor"))
    if not callable(processor):
        return False
    return hasattr(module, "set_processor") or hasattr(processor, "_attention_backend")


def _examine_processor(path: str, module: nn.Module) -> Found | None:
    kind: type = type(module.processor)
    names = reading.names_in_class(kind)
    if DISPATCH in names:
        passed = reading.backends_passed(kind)
        if passed & _FLEX or getattr(kind, "_attention_backend", None) == "flex":
            return Found(path, module, Route.NONE, f"{kind.__name__} insists on flex attention")
        obeys = passed == {"self._attention_backend"} and not names & SDPA
        if obeys and hasattr(module.processor, "_attention_backend"):
            return Found(path, module, Route.DIFFUSERS)
    if DISPATCH in names or names & SDPA:
        return Found(path, module, Route.FUNCTION_MODE)
    if re.search("Linear|Multiscale", kind.__name__) and not names & SOFTMAX:
        return None  # linear attention is another function, which no provider computes
    obstacle = f"its processor {kind.__name__} calls neither SDPA nor diffusers' dispatcher"
    return Found(path, module, Route.NONE, obstacle)
