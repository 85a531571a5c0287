"""Modules that call torch's SDPA themselves: a function mode around them takes the call."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotshoe.integrations import reading, survey
from hotshoe.integrations.refusals import unsupported
from hotshoe.integrations.sdpa import sdpa_at
from hotshoe.integrations.sites import SITE, Changes, Site, SiteMode, innermost_site_mode

_DEMAND = "_hotshoe_demand"
_ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention
_SDPAS = (functional.scaled_dot_product_attention, _ATEN_SDPA, _ATEN_SDPA.default)
_SOFTMAXES = (torch.softmax, Tensor.softmax, functional.softmax)
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)

# What a method must do for its run to count as served.
ANYTHING = "anything"  # it only encloses attention modules
NO_BARE_SOFTMAX = "no bare softmax"  # it may skip attention, but not compute it by hand
A_CALL = "a call"


def demand_on(module: nn.Module) -> str:
    """A module that can reach another kernel would show no softmax while it used that one."""
    if survey.has_processor(module):
        return A_CALL
    names = reading.names_in_module(module)
    return A_CALL if reading.DISPATCH in names or reading.other_kernels(names) else NO_BARE_SOFTMAX


def connect(module: nn.Module, site: Site | None, demand: str, changes: Changes) -> None:
    """A `site` of None keeps the module on torch's SDPA inside an enclosing mode."""
    state = vars(module)
    if site is None and _DEMAND in state:
        return  # an earlier attachment goes on serving it
    if _DEMAND not in state:  # otherwise an earlier attachment's wrappers serve
        # A parent may call the other methods directly, without going through `forward`.
        others = reading.methods_using(type(module), reading.SDPA | {reading.DISPATCH})
        for name in dict.fromkeys(["forward", *others]):
            is_absent = getattr(type(module), name) is nn.Module.forward  # as in a container
            if not is_absent and not name.startswith("__"):
                changes.put(state, name, _RoutedMethod(module, name).bound)
    changes.put(state, SITE, site)
    changes.put(state, _DEMAND, demand)


class _RoutedMethod:
    """Stands in for one method of one module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = name
        self.method = getattr(module, name)  # the class's, or another library's wrapper

    @property
    def bound(self) -> MethodType:
        """The one form that survives deepcopy and pickle, and compiles once for many blocks."""
        return MethodType(_with_signature_of(getattr(type(self.module), self.name)), self)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        demand = getattr(self.module, _DEMAND, None)
        if demand is None:  # detached, beneath a wrapper that came later
            return self.method(*args, **kwargs)
        if self.name != "forward" and getattr(innermost_site_mode(), "module", None) is self.module:
            return self.method(*args, **kwargs)  # the calling method must see that it was served
        router = _Router(self.module)
        with router:
            result = self.method(*args, **kwargs)
        by_hand = demand != ANYTHING and router.saw_softmax
        if not router.served and (by_hand or (demand == A_CALL and self.name == "forward")):
            raise _bypassed(self.module)
        return result


@functools.lru_cache(maxsize=256)
def _with_signature_of(method: Callable[..., Any]) -> Callable[..., Any]:
    def bound(self: _RoutedMethod, /, *args: Any, **kwargs: Any) -> Any:  # pickle goes by this name
        return self.run(*args, **kwargs)

    vars(bound)["__signature__"] = inspect.signature(method)
    return bound


class _Router(SiteMode):
    saw_softmax = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SDPAS:
            serve: Callable[..., Any] = sdpa_at
        elif func is functional.multi_head_attention_forward:
            serve = _multi_head_attention
        else:
            if func in _SOFTMAXES:
                self.saw_softmax = True
            return func(*args, **kwargs)
        with self.serving():
            return func(*args, **kwargs) if self.site is None else serve(self.site, *args, **kwargs)


@torch._disable_dynamo  # unlike torch.compiler.disable, it does not import the compiler
def _multi_head_attention(site: Site, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """torch's own code for the projections and masks, with its name for SDPA bound to ours."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    visible = _padding_alone(given)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
        return sdpa_at(site, q, k, v, mask if visible is None else visible, *options)

    stock: Any = functional.multi_head_attention_forward
    names = dict(stock.__globals__, scaled_dot_product_attention=attend)
    out, _ = FunctionType(stock.__code__, names)(**{**given, "need_weights": False})
    # No provider returns the weights, so torch works them out beside the provider's output.
    return out, stock(**given)[1] if given["need_weights"] else None


def _padding_alone(given: dict[str, Any]) -> Tensor | None:
    """The visible keys, if padding is the only mask. torch has by now made it additive."""
    padding: Tensor | None = given["key_padding_mask"]
    if padding is None or padding.requires_grad or given["attn_mask"] is not None:
        return None
    if given["bias_k"] is not None or given["add_zero_attn"]:  # these add keys
        return None
    visible = padding == 0
    if padding.is_floating_point() and not (visible | padding.isneginf()).all():
        return None
    return visible[..., None, None, :]


def _bypassed(module: nn.Module) -> Exception:
    path = getattr(module, SITE).path.text
    return unsupported(
        "module",
        f"{path or 'the model'} ({type(module).__name__}) ran without calling torch's SDPA",
        f"switch the module to its SDPA path, or attach with skip=[{path!r}]",
    )
