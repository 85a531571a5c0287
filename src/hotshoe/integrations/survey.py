"""Find a model's attention modules, and how each can be routed to hotshoe.

The hosts do not mark their attention, and `attach` has no inputs to run the model on. So this is
static analysis: it collects the names that a module's code uses, following its calls a few deep.
"""

import ast
import contextlib
import dis
import enum
import functools
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import autograd, nn

from hotshoe import _torch

DISPATCH = "dispatch_attention_fn"
SDPA = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
SOFTMAX = frozenset({"softmax", "Softmax"})

_OTHER_KERNEL = re.compile(
    r"flash_attn_\w*func|flex_attention$|memory_efficient_attention$|sageattn|_scaled_dot_product_"
)
# Calls into these packages are not followed.
_OPAQUE_PACKAGES = ("torch.", "einops.", "numpy.", "diffusers.models.attention_dispatch.")
_HOSTS = ("transformers.", "diffusers.")
_CALL_DEPTH = 3
_TABLE_SIZE = 32  # entries read from a dict or list: enough for a table of kernels
_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_compiled_call_impl"})
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum", "@"})
_ATTENTION_CLASS = re.compile(r"attention|attn|mhsa|mha", re.IGNORECASE)
_PROJECTION = re.compile(r"(^|_)w?(q|qkv|query)($|_)|^c_attn$", re.IGNORECASE)
_BORROWED_PROJECTIONS = frozenset({"to_q", "to_qkv", "q_proj", "qkv", "in_proj_weight"})
_SCRIPTED = re.compile(r"aten::(scaled_dot_product_attention|_native_multi_head_attention)")
_WRAPPERS = ("diffusers.hooks.hooks", "hotshoe.integrations.function_mode")
_OTHER_FUNCTIONS = {
    "deformable attention": re.compile("Deform(able)?Att"),
    "linear attention": re.compile("Linear|Lightning|Delta|Multiscale|Rwkv|GatedLin"),
    "neighbourhood attention": re.compile("Neighborhood"),
}
_FLEX = frozenset({"AttentionBackendName.FLEX", "'flex'"})

# These classes have fused paths that skip their attention modules, except under a function mode.
FUSED_PARENTS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


class Route(enum.Enum):
    TRANSFORMERS = enum.auto()  # transformers' attention interface
    DIFFUSERS = enum.auto()  # diffusers' dispatcher
    FUNCTION_MODE = enum.auto()  # a call of torch's SDPA, intercepted
    NONE = enum.auto()  # hotshoe cannot intercept its attention


class Found(NamedTuple):
    path: str
    module: nn.Module
    route: Route
    problem: str = ""  # why the route is NONE


def components(model: Any) -> dict[str, nn.Module]:
    """Return a pipeline's models by their names, or a single model under the empty name."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None)  # a diffusers pipeline
    if not isinstance(parts, Mapping):
        parts = getattr(model, "__dict__", {})
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def walk(root: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but torch.compile's wrappers appear in neither modules nor paths."""
    for name, module in root.named_modules(prefix=path):
        if not _torch.is_compiled_wrapper(module):
            yield _torch.without_compiled_parts(name), module


def examine(path: str, module: nn.Module) -> Found | None:
    """Find the module's route. Return None if the module itself computes no softmax attention."""
    if isinstance(module, torch.jit.ScriptModule):
        graph = str(getattr(module, "inlined_graph", ""))
        has_attention_name = _ATTENTION_CLASS.search(module.original_name)
        if _SCRIPTED.search(graph) or (has_attention_name and "aten::softmax" in graph):
            return Found(path, module, Route.NONE, f"{module.original_name} is TorchScript")
        return None
    if (forward := replaced_forward(module)) is not None:
        names = names_in_callable(forward)
        passes_on = names & {_INTERFACE, "processor", "forward"}
        if not passes_on and (
            route := route_by_names(type(module), names, _torch.children(module))
        ):
            return Found(path, module, *route)
    if has_processor(module):
        return _examine_processor(path, module)
    names = names_in_module(module) | (_names_in_helpers(module) & _PRODUCTS)
    route = route_by_names(type(module), names, _torch.children(module))
    return None if route is None else Found(path, module, *route)


def _names_in_helpers(module: nn.Module) -> frozenset[str]:
    """A child without weights or children may only wrap an operation, as in SqueezeBERT."""
    helpers = (it for it in module.children() if not [*it.children(), *it.parameters()])
    kinds: list[type] = [type(it) for it in helpers]
    return frozenset().union(*map(names_in_class, kinds))


def other_attention(modules: Mapping[str, nn.Module], found: list[Found]) -> dict[str, str]:
    """Name the function of each module that is called attention, and is not softmax(q k) v."""
    others: dict[str, str] = {}
    holders = {parent for one in found for parent in (one.path, *ancestry(one.path))}
    for path, module in modules.items():
        name = type(module).__name__
        if not isinstance(module, torch.jit.ScriptModule) and has_processor(module):
            name += type(module.processor).__name__
        if path in holders or not (_ATTENTION_CLASS.search(name) or "DeltaNet" in name):
            continue
        if not others.keys() & ancestry(path):
            kinds = (kind for kind, pattern in _OTHER_FUNCTIONS.items() if pattern.search(name))
            if (kind := next(kinds, None)) is not None:
                others[path] = kind
    return others


def ancestry(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def route_by_names(
    kind: type, names: frozenset[str], children: Iterable[str]
) -> tuple[Route, str] | None:
    """Return the route and the problem of code that uses `names`. None means no attention."""
    if _INTERFACE in names:
        return Route.TRANSFORMERS, ""
    if names & SDPA or DISPATCH in names:
        return Route.FUNCTION_MODE, ""
    if kernels := other_kernels(names):
        return Route.NONE, f"{kind.__name__} calls {kernels[0]} itself"
    has_queries = names & _BORROWED_PROJECTIONS or any(map(_PROJECTION.search, children))
    is_attention = has_queries or _ATTENTION_CLASS.search(kind.__name__)
    is_indexer = kind.__name__.endswith("Indexer")  # it scores keys, to select some for attention
    if is_attention and not is_indexer and names & SOFTMAX and names & _PRODUCTS:
        return Route.NONE, f"{kind.__name__} computes its softmax itself"
    return None


def replaced_forward(module: nn.Module) -> object:
    """Return the `forward` that was set on this module instance, or None.

    The wrappers of accelerate, diffusers and hotshoe do not count: they compute no attention.
    """
    forward = module.__dict__.get("forward")
    if forward is not None and _defining_module(forward) == "accelerate.hooks":
        forward = module.__dict__.get("_old_forward")
    if forward is None or _defining_module(forward) in _WRAPPERS:
        return None
    is_own = isinstance(forward, MethodType) and forward.__func__ is type(module).forward
    return None if is_own and forward.__self__ is module else forward


def _defining_module(function: object) -> object:
    if isinstance(function, functools.partial):
        function = function.func
    elif isinstance(function, MethodType):
        function = function.__func__
    return getattr(function, "__module__", None)


def has_processor(module: nn.Module) -> bool:
    """diffusers' attention modules leave the computation to a processor object."""
    processor = vars(module).get("processor", _torch.children(module).get("processor"))
    if not callable(processor):
        return False
    return hasattr(module, "set_processor") or hasattr(processor, "_attention_backend")


def _examine_processor(path: str, module: nn.Module) -> Found | None:
    kind: type = type(module.processor)
    names = names_in_class(kind)
    if DISPATCH in names:
        passed = backends_passed(kind)
        if passed & _FLEX or getattr(kind, "_attention_backend", None) == "flex":
            return Found(path, module, Route.NONE, f"{kind.__name__} insists on flex attention")
        passes_backend = passed == {"self._attention_backend"} and not names & SDPA
        if passes_backend and hasattr(module.processor, "_attention_backend"):
            return Found(path, module, Route.DIFFUSERS)
    if DISPATCH in names or names & SDPA:
        return Found(path, module, Route.FUNCTION_MODE)
    if re.search("Linear|Multiscale", kind.__name__) and not names & SOFTMAX:
        return None  # linear attention is another function, which no provider computes
    problem = f"the processor {kind.__name__} calls neither SDPA nor diffusers' dispatcher"
    return Found(path, module, Route.NONE, problem)


def is_hosted(kind: type) -> bool:
    return kind.__module__.startswith(_HOSTS)


@functools.lru_cache(maxsize=1024)
def names_in_class(kind: type, depth: int = _CALL_DEPTH) -> frozenset[str]:
    """Return the names that the methods use. An overridden one counts if `super` calls it."""
    names: set[str] = set()
    replaced: set[str] = set()
    for name, method in _methods_of(kind):
        if name not in replaced:
            used = _names_in(method, depth)
            names |= used & SOFTMAX if name == "__init__" else used
            if name not in used:
                replaced.add(name)
    return frozenset(names)


def names_in_module(module: nn.Module) -> frozenset[str]:
    """Return the names used by the module's class and by the functions in its attributes."""
    kind: type = type(module)
    held = (value for name, value in vars(module).items() if name not in _MODULE_INTERNALS)
    return names_in_class(kind).union(*(_names_of(value, _CALL_DEPTH) for value in held))


def names_in_callable(function: object) -> frozenset[str]:
    """Return the names used by a function, a method, a partial or a callable object."""
    if isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        return _names_in(function, _CALL_DEPTH)
    return _names_of(function, _CALL_DEPTH)


def other_kernels(names: frozenset[str]) -> list[str]:
    return sorted(filter(_OTHER_KERNEL.match, names))


def methods_using(kind: type, names: frozenset[str]) -> list[str]:
    return [name for name, method in _methods_of(kind) if _names_in(method, _CALL_DEPTH) & names]


@functools.lru_cache(maxsize=256)
def backends_passed(processor: type) -> frozenset[str]:
    """Return the source text of `backend=` in each of the processor's calls of the dispatcher.

    "?" stands for a call that cannot be followed, or that lies outside the processor's own files.
    """
    files = [
        vars(sys.modules[b.__module__]) for b in processor.__mro__ if b.__module__ in sys.modules
    ]

    def passed_by(function: object, depth: int) -> Iterator[str]:
        tree = _parsed(function) if depth >= 0 else None
        if tree is None or not any(
            file is getattr(function, "__globals__", None) for file in files
        ):
            yield "?"
            return
        assert isinstance(function, FunctionType)
        helpers = {
            n: value
            for n, value in _referenced_values(function)
            if DISPATCH in _names_of(value, depth)
        }
        calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in ast.walk(tree):
            name = next((getattr(node, f) for f in ("id", "attr", "name") if hasattr(node, f)), "")
            if name != DISPATCH and name not in helpers:
                continue
            if not isinstance(node, ast.Name) or node not in calls:
                yield "?"
                continue
            given = {word.arg: ast.unparse(word.value) for word in calls[node].keywords}
            inner = ["backend"] if name == DISPATCH else passed_by(helpers[name], depth - 1)
            yield from (given.get("backend", "None") if t == "backend" else t for t in inner)

    methods = [inspect.unwrap(method) for _, method in _methods_of(processor)]
    calling = [method for method in methods if DISPATCH in _names_in(method, _CALL_DEPTH)]
    return frozenset(text for method in calling for text in passed_by(method, _CALL_DEPTH))


def _parsed(function: object) -> ast.AST | None:
    if isinstance(function, FunctionType):
        with contextlib.suppress(OSError, SyntaxError):
            return ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    return None


def _methods_of(kind: type) -> list[tuple[str, FunctionType]]:
    """List a class's own and inherited methods, except those of the frameworks' base classes."""
    members = (
        (name, _function_of(member))
        for base in kind.__mro__
        if base is not nn.Module
        and not (is_hosted(base) and base.__name__.endswith(("Mixin", "PreTrainedModel")))
        for name, member in vars(base).items()
    )
    return [(name, member) for name, member in members if isinstance(member, FunctionType)]


def _function_of(member: object) -> object:
    return member.__func__ if isinstance(member, (staticmethod, classmethod)) else member


def _names_of(value: object, depth: int) -> frozenset[str]:
    """Return a function's own name and the names it uses, also for a table or a callable."""
    if isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, (dict, list, tuple)):
        entries = itertools.islice(
            value.values() if isinstance(value, dict) else value, _TABLE_SIZE
        )
        functions = [e for e in entries if inspect.isroutine(e) or isinstance(e, functools.partial)]
        return frozenset().union(*(_names_of(function, depth) for function in functions))
    if not callable(value) or isinstance(value, nn.Module):  # a module is examined by itself
        return frozenset()
    package = f"{getattr(value, '__module__', None)}."
    if package.startswith("hotshoe."):
        return frozenset()
    is_opaque = depth == 0 or package.startswith(_OPAQUE_PACKAGES)
    if inspect.isroutine(value):
        own = frozenset({getattr(value, "__name__", "")})
        if is_opaque or not isinstance(value, FunctionType):
            return own
        return own | _names_in(value, depth - 1)
    if is_opaque or (isinstance(value, type) and not issubclass(value, autograd.Function)):
        return frozenset()
    kind: type = value if isinstance(value, type) else type(value)
    return names_in_class(kind, depth - 1)


@functools.lru_cache(maxsize=8192)
def _names_in(function: FunctionType, depth: int) -> frozenset[str]:
    """Return the names used in a function, and in the functions that it refers to."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return frozenset()
    own = frozenset(_names_in_code(function.__code__))
    return own.union(*(_names_of(value, depth) for _, value in _referenced_values(function)))


def _referenced_values(function: FunctionType) -> list[tuple[str, object]]:
    """Resolve a function's names: globals, members of global modules and classes, and closure."""
    own = set(_names_in_code(function.__code__))
    reached = [(name, function.__globals__[name]) for name in own if name in function.__globals__]
    owners = [vars(value) for _, value in reached if isinstance(value, (ModuleType, type))]
    members = [(name, owner[name]) for owner in owners for name in own if name in owner]
    reached += [(name, _function_of(member)) for name, member in members if name != "__init__"]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            reached.append((name, cell.cell_contents))
    return reached


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for step in dis.get_instructions(code):
        if step.argrepr == "@" or step.opname == "BINARY_MATRIX_MULTIPLY":
            yield "@"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)
