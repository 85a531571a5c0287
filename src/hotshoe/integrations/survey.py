"""Find a model's attention modules, and the route to each, by the names that their code uses.

Hosts mark neither, and a model cannot be run to find out, since `attach` has no inputs for it.
"""

import contextlib
import dis
import enum
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from torch import nn

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_DISPATCH = "dispatch_attention_fn"
_SDPA = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_SOFTMAX = frozenset({"softmax", "Softmax"})
_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum", "@"})
_OTHER_KERNEL = re.compile(
    r"flash_attn_\w*func|flex_attention$|memory_efficient_attention$|sageattn"
)
_ATTENTION_CLASS = re.compile(r"attention|attn|mhsa|mha", re.IGNORECASE)
_PROJECTION = re.compile(r"(^|_)w?(q|qkv|query)($|_)|^c_attn$", re.IGNORECASE)
_FIXED_FLEX = re.compile(r"""backend=(AttentionBackendName\.FLEX|["']flex["'])""")
_LEAVES = ("torch", "hotshoe", "einops", "numpy", "diffusers.models.attention_dispatch")
_CALL_DEPTH = 3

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
    if has_processor(module):
        return _examine_processor(path, module)
    names = _names_in_class(_class_of(module)) | _names_in_attributes(module)
    if _INTERFACE in names:
        return Found(path, module, Route.TRANSFORMERS)
    if names & _SDPA or _DISPATCH in names:
        return Found(path, module, Route.FUNCTION_MODE)
    kind = type(module).__name__
    kernels = sorted(filter(_OTHER_KERNEL.match, names))
    if kernels:
        return Found(path, module, Route.NONE, f"{kind} calls {kernels[0]} itself")
    named_so = _ATTENTION_CLASS.search(kind) or any(map(_PROJECTION.search, module._modules))
    if named_so and names & _SOFTMAX and names & _PRODUCTS:
        return Found(path, module, Route.NONE, f"{kind} computes its softmax itself")
    return None


def has_processor(module: nn.Module) -> bool:
    """Whether it is one of diffusers' attention modules, which leave the work to a processor."""
    processor = vars(module).get("processor", module._modules.get("processor"))
    if not callable(processor):
        return False
    return hasattr(module, "set_processor") or hasattr(processor, "_attention_backend")


def uses_dispatcher(kind: type) -> bool:
    return _DISPATCH in _names_in_class(kind)


def methods_calling_sdpa(kind: type) -> list[str]:
    """A parent may call these directly, without going through `forward`."""
    return [
        name
        for name, method in _methods(kind).items()
        if not name.startswith("__") and _names_in(method, _CALL_DEPTH) & (_SDPA | {_DISPATCH})
    ]


def _class_of(instance: object) -> type:
    return type(instance)


def _examine_processor(path: str, module: nn.Module) -> Found | None:
    kind = _class_of(module.processor)
    names = _names_in_class(kind)
    if _DISPATCH in names:
        source = _source(kind)
        if _FIXED_FLEX.search(source):
            return Found(path, module, Route.NONE, f"{kind.__name__} insists on flex attention")
        obeys = source.count("backend=self._attention_backend") >= source.count(f"{_DISPATCH}(")
        if (
            source
            and obeys
            and hasattr(module.processor, "_attention_backend")
            and not names & _SDPA
        ):
            return Found(path, module, Route.DIFFUSERS)
    if _DISPATCH in names or names & _SDPA:
        return Found(path, module, Route.FUNCTION_MODE)
    if re.search("Linear|Multiscale", kind.__name__) and not names & _SOFTMAX:
        return None  # linear attention is another function, which no provider computes
    obstacle = f"its processor {kind.__name__} calls neither SDPA nor diffusers' dispatcher"
    return Found(path, module, Route.NONE, obstacle)


@functools.lru_cache(maxsize=256)
def _source(kind: type) -> str:
    """Of the methods that call the dispatcher or name its backend; empty if it cannot be read."""
    try:
        return "".join(
            inspect.getsource(method)
            for method in _methods(kind).values()
            if _DISPATCH in _names_in(method, _CALL_DEPTH)
        )
    except OSError:
        return ""


def _methods(kind: type) -> dict[str, FunctionType]:
    """Those it defines or inherits, apart from the frameworks' own base classes."""
    return {
        name: function
        for name, function in _definitions(kind)[::-1]
        if isinstance(function, FunctionType)
    }


def _definitions(kind: type) -> list[tuple[str, object]]:
    return [
        (name, getattr(member, "__func__", member))
        for base in kind.__mro__
        if not _is_framework_base(base)
        for name, member in vars(base).items()
    ]


def _is_framework_base(base: type) -> bool:
    hosted = base.__module__.startswith(("transformers.", "diffusers."))
    return base is nn.Module or (hosted and base.__name__.endswith(("Mixin", "PreTrainedModel")))


@functools.lru_cache(maxsize=1024)
def _names_in_class(kind: type) -> frozenset[str]:
    """Overridden methods count if the override calls `super`."""
    names: set[str] = set()
    replaced: set[str] = set()
    for name, member in _definitions(kind):
        if isinstance(member, FunctionType) and name not in replaced:
            used = _names_in(member, _CALL_DEPTH)
            names |= used & _SOFTMAX if name == "__init__" else used
            if name not in used:
                replaced.add(name)
    return frozenset(names)


def _names_in_attributes(module: nn.Module) -> frozenset[str]:
    """For a module that keeps its attention function in an attribute."""
    names: set[str] = set()
    for name, value in vars(module).items():
        if name != "_compiled_call_impl":
            names |= _names_of(value, _CALL_DEPTH)
    return frozenset(names)


def _names_of(value: object, depth: int) -> frozenset[str]:
    """A function's own name, and those that it uses."""
    if isinstance(value, functools.partial):
        value = value.func
    if not inspect.isroutine(value):
        return frozenset()
    home = f"{getattr(value, '__module__', None)}."
    if home.startswith("hotshoe."):
        return frozenset()
    own = frozenset({getattr(value, "__name__", "")})
    if depth == 0 or not isinstance(value, FunctionType):
        return own
    if home.startswith(tuple(f"{leaf}." for leaf in _LEAVES)):
        return own
    return own | _names_in(value, depth - 1)


@functools.lru_cache(maxsize=8192)
def _names_in(function: FunctionType, depth: int) -> frozenset[str]:
    """The names in a function, and in the functions that it reaches through its globals."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return frozenset()
    own = set(_names_in_code(function.__code__))
    reached = [function.__globals__[name] for name in own if name in function.__globals__]
    packages = [value for value in reached if isinstance(value, ModuleType)]
    reached += [vars(package)[name] for package in packages for name in own & set(vars(package))]
    for cell in function.__closure__ or ():  # decorators that do not say what they wrap
        with contextlib.suppress(ValueError):  # an empty cell
            reached.append(cell.cell_contents)
    return frozenset(own).union(*(_names_of(value, depth) for value in reached))


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for step in dis.get_instructions(code):
        if step.argrepr == "@" or step.opname == "BINARY_MATRIX_MULTIPLY":
            yield "@"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)
