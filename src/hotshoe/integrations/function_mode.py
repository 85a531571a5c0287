"""Route modules that call torch's SDPA directly, through a `TorchFunctionMode` around them."""

import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotshoe import _torch
from hotshoe.integrations import drift, survey
from hotshoe.integrations.refusals import refuse
from hotshoe.integrations.sdpa import sdpa_at
from hotshoe.integrations.sites import (
    SITE,
    Changes,
    Site,
    SiteMode,
    innermost_site_mode,
    refuse_skipped_scores,
)

_REQUIRED = "_hotshoe_demand"
_ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention
_TORCH_SDPA = _torch.sdpa
_SDPAS = (_TORCH_SDPA, _ATEN_SDPA, _ATEN_SDPA.default)
_SOFTMAXES = (torch.softmax, Tensor.softmax, functional.softmax)
_PROJECTIONS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_CALLS = ("_call_impl", "_compiled_call_impl")  # what `module(...)` runs, around `forward`
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)

# What a method must do for its run to count as served. Pickles hold these values.
ANYTHING = "anything"  # the module only encloses attention modules
NO_BARE_SOFTMAX = "no bare softmax"  # it may skip attention, but must not compute it by hand
A_CALL = "a call"  # it must call SDPA


def requirement_for(module: nn.Module) -> str:
    """A module that can use another kernel must call SDPA, since a kernel shows no softmax."""
    if survey.has_processor(module):
        return A_CALL
    names = survey.names_in_module(module)
    return A_CALL if survey.DISPATCH in names or survey.other_kernels(names) else NO_BARE_SOFTMAX


def connect(module: nn.Module, site: Site | None, required: str, changes: Changes) -> None:
    """Wrap the module's methods. With no site, it stays on torch's SDPA inside an outer mode."""
    state = vars(module)
    if site is None and state.get(_REQUIRED) is not None:
        return  # an earlier attachment goes on serving it
    # A parent may call the other methods directly, without going through `forward`.
    names = survey.methods_using(type(module), survey.SDPA | {survey.DISPATCH})
    if type(module).forward is not nn.Module.forward:  # a container has none
        names += ["forward", *(name for name in _CALLS if getattr(module, name) is not None)]
    for name in dict.fromkeys(names):
        if not name.startswith("__") and not _is_routed(module, name):
            changes.put(state, name, _RoutedMethod(module, name).bound)
    if required != ANYTHING and _check_routing not in _torch.forward_pre_hooks(module).values():
        changes.on_undo(module.register_forward_pre_hook(_check_routing).remove)
    if site is not None:
        site.takes_sdpa = True
    changes.put(state, SITE, site)
    changes.put(state, _REQUIRED, required)


def disconnect(module: nn.Module, changes: Changes) -> None:
    """Make the wrappers of an earlier attachment pass their calls on."""
    changes.put(vars(module), _REQUIRED, None)


def _is_routed(module: nn.Module, name: str) -> bool:
    method = module.__dict__.get(name)
    return isinstance(method, MethodType) and isinstance(method.__self__, _RoutedMethod)


@drift.never_compiled_alone
def _check_routing(module: nn.Module, args: object) -> None:
    """Raise if both wrappers were bypassed, as torch.compile can do in torch 2.9."""
    if module.__dict__.get(_REQUIRED) is None or _is_routed(module, "forward"):
        return
    if (mode := innermost_site_mode()) is None or mode.module is not module:
        drift.refuse_change(f"the forward of {type(module).__name__} was replaced")


class _RoutedMethod:
    """Runs one method of one module inside a `_Router`.

    Other libraries replace `forward` and later restore what they found, which can drop this
    wrapper. So the module's call is wrapped too, and takes over whenever `forward` is not ours.
    """

    may_skip_attention = False  # older pickles lack this attribute

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = name
        self.method = getattr(module, name)  # the class's, or another library's wrapper
        self.may_skip_attention = name in _CALLS or name in vars(module)  # a cache may skip it

    @property
    def bound(self) -> MethodType:
        """Only a bound method survives deepcopy and pickle, and compiles once for many blocks."""
        name = "forward" if self.name in _CALLS else self.name
        return MethodType(_with_signature_of(getattr(type(self.module), name)), self)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        module, required = self.module, getattr(self.module, _REQUIRED, None)
        # No requirement means that the module is detached, but a later wrapper still calls ours.
        if required is None or (self.name in _CALLS and _is_routed(module, "forward")):
            return self.method(*args, **kwargs)
        outer = innermost_site_mode()
        if outer is not None and outer.module is module:
            if self.name != "forward":  # the calling method must see that it was served
                return self.method(*args, **kwargs)
            outer.served = True  # this wrapper makes the check instead of the outer one
        router = _Router(module)
        with router:
            result = self.method(*args, **kwargs)
        if not router.served and required != ANYTHING:
            self._refuse_bypass(router, required)
        return result

    def _refuse_bypass(self, router: "_Router", required: str) -> None:
        is_main_method = self.name == "forward" or self.name in _CALLS
        has_run = is_main_method and (router.saw_projection or not self.may_skip_attention)
        is_replaced = functional.scaled_dot_product_attention is not _TORCH_SDPA
        has_other_forward = self.name in _CALLS and survey.replaced_forward(self.module) is not None
        if router.saw_softmax or (
            has_run and (required == A_CALL or is_replaced or has_other_forward)
        ):
            path = getattr(self.module, SITE).path.text
            name = f"{path or 'the model'} ({type(self.module).__name__})"
            fix = "switch the module to its SDPA path"
            if is_replaced:
                fix = "restore torch.nn.functional.scaled_dot_product_attention"
            message = f"{name} ran without calling torch's SDPA"
            refuse("unsupported-module", message, f"{fix}, or attach with skip=['{path}']")


@functools.lru_cache(maxsize=256)
def _with_signature_of(method: Callable[..., Any]) -> Callable[..., Any]:
    def bound(self: _RoutedMethod, /, *args: Any, **kwargs: Any) -> Any:  # pickle goes by this name
        return self.run(*args, **kwargs)

    vars(bound)["__signature__"] = inspect.signature(method)
    return bound


class _Router(SiteMode):
    """Sends SDPA calls to hotshoe, and notes the signs of attention that bypasses it."""

    saw_softmax = saw_projection = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SDPAS:
            serve: Callable[..., Any] = sdpa_at
        elif func is functional.multi_head_attention_forward:
            serve = _multi_head_attention
        elif func is Tensor.unflatten:  # under a mode, torch.compile cannot trace the method
            return torch.unflatten(*args, **kwargs)
        else:
            if func in _SOFTMAXES:
                self.saw_softmax = True
            elif func in _PROJECTIONS:
                self.saw_projection = True
            return func(*args, **kwargs)
        if self.site is not None:
            refuse_skipped_scores()
        with self.serving():
            return func(*args, **kwargs) if self.site is None else serve(self.site, *args, **kwargs)


_OTHER_MASK = (
    "hotshoe: under dropout, the weights that nn.MultiheadAttention returns have another mask than "
    "its output. Pass need_weights=False, or attach with skip=[...] if you use them."
)


@_torch.without_dynamo  # unlike torch.compiler.disable, it does not import the compiler
def _multi_head_attention(site: Site, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Run torch's own code for the projections and masks, with hotshoe in place of its SDPA."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    stock: Any = functional.multi_head_attention_forward
    names = dict(stock.__globals__, scaled_dot_product_attention=functools.partial(sdpa_at, site))
    out, _ = FunctionType(stock.__code__, names)(**{**given, "need_weights": False})
    if given["need_weights"] and given["training"] and given["dropout_p"]:
        warnings.warn(_OTHER_MASK, stacklevel=1)
    # No provider returns the weights, so torch works them out beside the provider's output.
    return out, stock(**given)[1] if given["need_weights"] else None
