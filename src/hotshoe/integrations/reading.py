"""What a class's code calls, read from the names that it uses."""

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from torch import autograd, nn

DISPATCH = "dispatch_attention_fn"
SDPA = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
SOFTMAX = frozenset({"softmax", "Softmax"})

_OTHER_KERNEL = re.compile(
    r"flash_attn_\w*func|flex_attention$|memory_efficient_attention$|sageattn|_scaled_dot_product_"
)
_LEAVES = ("torch.", "einops.", "numpy.", "diffusers.models.attention_dispatch.")
_HOSTS = ("transformers.", "diffusers.")
_CALL_DEPTH = 3
_TABLE_SIZE = 32  # a table of kernels is short, and a vocabulary need not be read
_BOOKKEEPING = frozenset({*vars(nn.Module()), "_compiled_call_impl"})


def is_hosted(kind: type) -> bool:
    return kind.__module__.startswith(_HOSTS)


@functools.lru_cache(maxsize=1024)
def names_in_class(kind: type, depth: int = _CALL_DEPTH) -> frozenset[str]:
    """Overridden methods count if the override calls `super`."""
    names: set[str] = set()
    replaced: set[str] = set()
    for name, method in _definitions(kind):
        if name not in replaced:
            used = _names_in(method, depth)
            names |= used & SOFTMAX if name == "__init__" else used
            if name not in used:
                replaced.add(name)
    return frozenset(names)


def names_in_module(module: nn.Module) -> frozenset[str]:
    """Those in its class, and in the functions that it keeps in attributes."""
    kind: type = type(module)
    held = (value for name, value in vars(module).items() if name not in _BOOKKEEPING)
    return names_in_class(kind).union(*(_names_of(value, _CALL_DEPTH) for value in held))


def names_in_callable(function: object) -> frozenset[str]:
    """Those that a function, a method, a partial or a callable object uses."""
    if isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        return _names_in(function, _CALL_DEPTH)
    return _names_of(function, _CALL_DEPTH)


def other_kernels(names: frozenset[str]) -> list[str]:
    return sorted(filter(_OTHER_KERNEL.match, names))


def methods_using(kind: type, names: frozenset[str]) -> list[str]:
    return [name for name, method in _definitions(kind) if _names_in(method, _CALL_DEPTH) & names]


@functools.lru_cache(maxsize=256)
def backends_passed(processor: type) -> frozenset[str]:
    """The `backend` argument of each of its calls of diffusers' dispatcher, as source text.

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
            n: value for n, value in _reached(function) if DISPATCH in _names_of(value, depth)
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

    methods = [inspect.unwrap(method) for _, method in _definitions(processor)]
    calling = [method for method in methods if DISPATCH in _names_in(method, _CALL_DEPTH)]
    return frozenset(text for method in calling for text in passed_by(method, _CALL_DEPTH))


def _parsed(function: object) -> ast.AST | None:
    if isinstance(function, FunctionType):
        with contextlib.suppress(OSError, SyntaxError):
            return ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    return None


def _definitions(kind: type) -> list[tuple[str, FunctionType]]:
    """The methods that it defines or inherits, apart from the frameworks' own base classes."""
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
    """The name of a function and those that it uses, also from a table or a callable object."""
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
    home = f"{getattr(value, '__module__', None)}."
    if home.startswith("hotshoe."):
        return frozenset()
    is_leaf = depth == 0 or home.startswith(_LEAVES)
    if inspect.isroutine(value):
        own = frozenset({getattr(value, "__name__", "")})
        if is_leaf or not isinstance(value, FunctionType):
            return own
        return own | _names_in(value, depth - 1)
    if is_leaf or (isinstance(value, type) and not issubclass(value, autograd.Function)):
        return frozenset()
    kind: type = value if isinstance(value, type) else type(value)
    return names_in_class(kind, depth - 1)


@functools.lru_cache(maxsize=8192)
def _names_in(function: FunctionType, depth: int) -> frozenset[str]:
    """The names in a function, and in the functions that it reaches."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return frozenset()
    own = frozenset(_names_in_code(function.__code__))
    return own.union(*(_names_of(value, depth) for _, value in _reached(function)))


def _reached(function: FunctionType) -> list[tuple[str, object]]:
    """What its names stand for: globals, members of those packages and classes, and its closure."""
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
