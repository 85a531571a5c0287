"""Modules that call torch's SDPA themselves: a function mode around them takes the call."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hotshoe.integrations import survey
from hotshoe.integrations.refusals import unsupported
from hotshoe.integrations.sdpa import sdpa_at
from hotshoe.integrations.sites import SITE, Changes, Site

_DEMAND = "_hotshoe_demand"
_SOFTMAXES = (torch.softmax, Tensor.softmax, functional.softmax)
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)

# What a method must do for its run to count as served.
ANYTHING = "anything"  # it only encloses attention modules
NO_BARE_SOFTMAX = "no bare softmax"  # it may skip attention, but not compute it by hand
A_CALL = "a call"


def connect(module: nn.Module, site: Site | None, demand: str, changes: Changes) -> None:
    """A `site` of None keeps the module on torch's SDPA inside an enclosing mode."""
    state = vars(module)
    if site is None and _DEMAND in state:
        return  # an earlier attachment goes on serving it
    if _DEMAND not in state:  # otherwise an earlier attachment's wrappers serve
        for name in dict.fromkeys(["forward", *survey.methods_calling_sdpa(type(module))]):
            changes.put(state, name, _RoutedMethod(module, name))
    changes.put(state, SITE, site)
    changes.put(state, _DEMAND, demand)


class _RoutedMethod:
    """Stands in for a method of one module. Unlike a closure, it survives deepcopy and pickle."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = self.__name__ = name
        self.replaced = vars(module).get(name)  # another library's wrapper

    @property
    def __wrapped__(self) -> Any:
        if self.replaced is not None:
            return self.replaced
        return inspect.getattr_static(type(self.module), self.name).__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, method = self.module, self.replaced
        if method is None and self.name == "forward":  # in a form that torch.compile can trace
            method, args = type(module).forward, (module, *args)
        elif method is None:
            method = self.__wrapped__
        demand = getattr(module, _DEMAND, None)
        if demand is None:  # detached, beneath a wrapper that came later
            return method(*args, **kwargs)
        router = _Router(getattr(module, SITE))
        with router:
            result = method(*args, **kwargs)
        if not router.served and (
            (demand == A_CALL and self.name == "forward")
            or (demand != ANYTHING and router.saw_softmax)
        ):
            raise _bypassed(module)
        return result


class _Router(TorchFunctionMode):
    def __init__(self, site: Site | None) -> None:
        super().__init__()
        self.site = site
        self.served = False
        self.saw_softmax = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            serve: Callable[..., Any] = sdpa_at
        elif func is functional.multi_head_attention_forward:
            serve = _multi_head_attention
        else:
            if func in _SOFTMAXES:
                self.saw_softmax = True
            return func(*args, **kwargs)
        self.served = True
        # An enclosing router must not take the call again, nor a provider's own call of SDPA.
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs) if self.site is None else serve(self.site, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _multi_head_attention(site: Site, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """torch's own code for the projections and masks, with its name for SDPA bound to ours."""
    stock: Any = functional.multi_head_attention_forward
    names = dict(stock.__globals__, scaled_dot_product_attention=lambda *a: sdpa_at(site, *a))
    routed = FunctionType(stock.__code__, names, argdefs=stock.__defaults__)
    given = _MULTI_HEAD.bind(*args, **kwargs)
    given.apply_defaults()
    out, _ = routed(**{**given.arguments, "need_weights": False})
    # No provider returns the weights, so torch works them out beside the provider's output.
    return out, stock(*args, **kwargs)[1] if given.arguments["need_weights"] else None


def _bypassed(module: nn.Module) -> Exception:
    path = getattr(module, SITE).path.text
    return unsupported(
        "module",
        f"{path or 'the model'} ({type(module).__name__}) ran without calling torch's SDPA",
        f"switch the module to its SDPA path, or attach with skip=[{path!r}]",
    )
