"""Sees the calls of a Python function, through every reference that a program holds to it.

`from x import f` keeps the function itself, so replacing `x.f` would miss those calls. Instead the
function gets new code with the same parameters, which calls the old code through us. Its identity,
signature and attributes stay as they were.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from hotshoe import _torch
from hotshoe.observe.receipts import PYTHON_CALL
from hotshoe.observe.stock import calls, compiled
from hotshoe.observe.stock.arguments import Signature
from hotshoe.observe.stock.calls import Kernel
from hotshoe.observe.stock.ops import Around

_PREFIX = "_hotshoe_watch_"  # of the global through which the new code finds us
_numbers = itertools.count()
_undo: dict[object, Callable[[], None]] = {}  # by what was changed


def watch(function: FunctionType, kernel: Kernel, has_ops: bool) -> None:
    """Count the function's calls. With `has_ops`, they can be counted in compiled code too."""
    if function in _undo:
        return
    parameters = _signature(function).parameters.values()
    signature = Signature(
        [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD],
        {it.name: it.default for it in parameters if it.default is not it.empty},
    )
    around = functools.partial(calls.observed, kernel, signature, PYTHON_CALL)
    intercept(function, around, None if has_ops else kernel)


def watch_in_extension(module: ModuleType, name: str, kernel: Kernel) -> None:
    """A compiled function has no code to replace. Its callers look it up at each call."""
    if (module, name) not in _undo:
        original = getattr(module, name)
        around = functools.partial(calls.observed, kernel, Signature([*"qkv"], {}), PYTHON_CALL)
        setattr(module, name, functools.wraps(original)(_detour(original, around, None)))
        _undo[module, name] = lambda: setattr(module, name, original)


def intercept(function: FunctionType, around: Around, inlined: Kernel | None = None) -> None:
    """Have `around(run, args, kwargs)` called in place of the function.

    torch.compile traces only the old code. If it does, `inlined` is counted by the graph's runs.
    """
    if function in _undo:
        return
    code, namespace = function.__code__, function.__globals__
    # The same new code serves every watch, so that compiled code is not compiled again for each.
    made = namespace.setdefault(f"{_PREFIX}made", {})
    if function not in made:
        name = f"{_PREFIX}{next(_numbers)}"
        original = FunctionType(code, namespace, None, function.__defaults__, function.__closure__)
        original.__kwdefaults__ = function.__kwdefaults__
        made[function] = _code_that_calls(name, function), [around]
        namespace[name] = _detour(original, functools.partial(_latest, made[function][1]), inlined)
    function.__code__, made[function][1][0] = made[function][0], around
    _torch.skip_frame(function)
    _undo[function] = lambda: setattr(function, "__code__", code)


def undo() -> None:
    while _undo:
        _undo.popitem()[1]()


def _latest(holder: list[Around], run: Any, args: Any, kwargs: Any) -> Any:
    return holder[0](run, args, kwargs)


def _detour(original: Callable[..., Any], around: Around, inlined: Kernel | None) -> Any:
    is_traced = sys.modules["torch"].compiler.is_dynamo_compiling
    provider, build, file = (
        (inlined.provider, inlined.build, original.__code__.co_filename) if inlined else [""] * 3
    )

    def detour(*args: Any, **kwargs: Any) -> Any:
        if not is_traced():
            return around(original, args, kwargs)
        result = original(*args, **kwargs)
        compiled.note_inlined(provider, build, file)
        return result

    for function in (detour, is_traced, _latest):
        _torch.skip_frame(function)
    return detour


def _signature(function: FunctionType) -> inspect.Signature:
    """That of the code itself, whatever `__wrapped__` or `__signature__` say."""
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare)


def _code_that_calls(name: str, function: FunctionType) -> CodeType:
    """Code with the function's parameters and free variables, which passes the former to `name`."""
    old, signature = function.__code__, _signature(function)
    bare = [it.replace(default=it.empty) for it in signature.parameters.values()]
    passed = [f"{it}={it}" if it.kind == it.KEYWORD_ONLY else str(it) for it in bare]
    free = ", ".join(old.co_freevars)
    source = (
        f"def enclosing({free}):\n"
        f"  def function{signature.replace(parameters=bare)}: "
        f"{f'nonlocal {free}; ' if free else ''}return {name}({', '.join(passed)})"
    )
    code = compile(source, old.co_filename, "exec")
    for _ in ("enclosing", "function"):
        code = next(it for it in code.co_consts if isinstance(it, CodeType))
    return code.replace(co_name=old.co_name, co_firstlineno=old.co_firstlineno)
