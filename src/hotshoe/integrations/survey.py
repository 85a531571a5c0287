"""Find a model's attention modules, and the route to each, by the names that their code uses.

Hosts mark neither, and a model cannot be run to find out, since `attach` has no inputs for it.
"""

import enum
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from hotshoe import _torch
from hotshoe.integrations import reading
from hotshoe.integrations.reading import DISPATCH, SDPA, SOFTMAX

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum", "@"})
_ATTENTION_CLASS = re.compile(r"attention|attn|mhsa|mha", re.IGNORECASE)
_PROJECTION = re.compile(r"(^|_)w?(q|qkv|query)($|_)|^c_attn$", re.IGNORECASE)
_BORROWED_PROJECTIONS = frozenset({"to_q", "to_qkv", "q_proj", "qkv", "in_proj_weight"})
_SCRIPTED = re.compile(r"aten::(scaled_dot_product_attention|_native_multi_head_attention)")
_WRAPPERS = ("diffusers.hooks.hooks", "hotshoe.integrations.function_mode")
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


def components(model: Any) -> dict[str, nn.Module]:
    """The models in `model`, by the first part of their modules' paths."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None)  # a diffusers pipeline
    if not isinstance(parts, Mapping):
        parts = getattr(model, "__dict__", {})
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def is_compiled_wrapper(module: nn.Module) -> bool:
    return _torch.is_compiled_wrapper(module)


def walk(root: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, seeing through the wrappers of torch.compile."""
    for name, module in root.named_modules(prefix=path):
        if not is_compiled_wrapper(module):
            yield ".".join(part for part in name.split(".") if part != "_orig_mod"), module


def examine(path: str, module: nn.Module) -> Found | None:
    """None if the module computes no softmax attention itself."""
    if isinstance(module, torch.jit.ScriptModule):
        graph = str(getattr(module, "inlined_graph", ""))
        named_so = _ATTENTION_CLASS.search(module.original_name)
        if _SCRIPTED.search(graph) or (named_so and "aten::softmax" in graph):
            return Found(path, module, Route.NONE, f"{module.original_name} is TorchScript")
        return None
    if (forward := replaced_forward(module)) is not None:
        names = reading.names_in_callable(forward)
        passes_on = names & {_INTERFACE, "processor", "forward"}
        if not passes_on and (
            route := route_by_names(type(module), names, _torch.children(module))
        ):
            return Found(path, module, *route)
    if has_processor(module):
        return _examine_processor(path, module)
    route = route_by_names(type(module), reading.names_in_module(module), _torch.children(module))
    return None if route is None else Found(path, module, *route)


def route_by_names(
    kind: type, names: frozenset[str], children: Iterable[str]
) -> tuple[Route, str] | None:
    """The route and the obstacle of a module whose code uses `names`, if it computes attention."""
    if _INTERFACE in names:
        return Route.TRANSFORMERS, ""
    if names & SDPA or DISPATCH in names:
        return Route.FUNCTION_MODE, ""
    if kernels := reading.other_kernels(names):
        return Route.NONE, f"{kind.__name__} calls {kernels[0]} itself"
    has_queries = names & _BORROWED_PROJECTIONS or any(map(_PROJECTION.search, children))
    is_attention = has_queries or _ATTENTION_CLASS.search(kind.__name__)
    if is_attention and names & SOFTMAX and names & _PRODUCTS:
        return Route.NONE, f"{kind.__name__} computes its softmax itself"
    return None


def replaced_forward(module: nn.Module) -> object:
    """The `forward` that was set on this one module, or None.

    The wrappers of accelerate, diffusers and hotshoe do not count: they compute no attention.
    """
    forward = module.__dict__.get("forward")
    if forward is not None and _home_of(forward) == "accelerate.hooks":
        forward = module.__dict__.get("_old_forward")
    if forward is None or _home_of(forward) in _WRAPPERS:
        return None
    is_own = isinstance(forward, MethodType) and forward.__func__ is type(module).forward
    return None if is_own and forward.__self__ is module else forward


def _home_of(function: object) -> object:
    if isinstance(function, functools.partial):
        function = function.func
    elif isinstance(function, MethodType):
        function = function.__func__
    return getattr(function, "__module__", None)


def has_processor(module: nn.Module) -> bool:
    """Whether it is one of diffusers' attention modules, which leave the work to a processor."""
    processor = vars(module).get("processor", _torch.children(module).get("processor"))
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
