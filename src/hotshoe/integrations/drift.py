"""Checks that raise when an attached model has changed so that stock attention would run.

All their state is plain attributes and hooks on the modules, so copies and pickles keep them.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hotshoe import _torch
from hotshoe.core.errors import UnsupportedError
from hotshoe.integrations import survey
from hotshoe.integrations.patches import Hold, Undo, wrap
from hotshoe.integrations.refusals import refuse
from hotshoe.integrations.sites import SITE, Changes, awaited

Check = Callable[[Any, object], None]  # a forward pre-hook
_Hook = TypeVar("_Hook", bound=Callable[..., object])

_IS_ATTENTION = "_hotshoe_is_attention"  # on every module that `attach` has examined
_SKIPPED = "_hotshoe_skipped"  # the names of the children that `skip` leaves alone
_CHECK = "_hotshoe_check"  # the host's own check of an attention module
_FORWARD_FILE = "_hotshoe_forward_file"  # the file that defined the class's `forward`
_KNOWN_FORWARD = "_hotshoe_known_forward"  # a replacement that `attach` has examined
_HAS_ATTENTION = "_hotshoe_has_attention"  # in the module or below it
_LAST_WALK = "_hotshoe_last_walk"  # `_last_registration` at the module's last check
_HOOK_HOLD = "_hotshoe_hook_hold"
_PIPELINE = "_hotshoe_pipeline"

# Modules added after `attach` that compute no attention, such as LoRA layers.
# The keys are the ids of the module and of its replaced `forward`.
_harmless: weakref.WeakValueDictionary[tuple[int, int], nn.Module] = weakref.WeakValueDictionary()
# A new object whenever any module is given a submodule. None while no hook reports that.
_last_registration: list[object] = [None]
_registration_hook: list[RemovableHandle] = []


def _note_registration(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """At every step, some models assign the same child again, and many slice their layers."""
    if torch.compiler.is_compiling() or _torch.children(module).get(name) is child:
        return
    is_new_list = type(module) in (nn.ModuleList, nn.Sequential) and not _is_examined(module)
    if not (is_new_list and child is not None and _is_examined(child)):
        _last_registration[0] = object()


def _is_examined(module: nn.Module) -> bool:
    return _IS_ATTENTION in module.__dict__


def _hook_registrations() -> Undo:
    """Have torch call `_note_registration` for every module in the process. This is a `Patch`."""

    def remove() -> None:
        _registration_hook.pop().remove()
        _last_registration[0] = None

    if not _registration_hook:
        register = nn.modules.module.register_module_module_registration_hook
        _registration_hook.append(register(_note_registration))
        _last_registration[0] = object()
    return remove


def never_compiled_alone(hook: _Hook) -> _Hook:
    """Let torch.compile trace the hook as part of a larger graph, but never on its own.

    Compiled on its own, a hook that all models share would use up torch's limit of recompilations.
    """
    _torch.skip_frame(hook, and_callees=True)
    return hook


def refuse_change(change: str) -> None:
    refuse(
        "unsupported-module",
        f"{change} after hotshoe.attach",
        "call hotshoe.attach again, or detach first",
    )


def watch_attention(module: nn.Module, check: Check, changes: Changes) -> None:
    """Run `check` before each call, and raise if a replaced `forward` never reaches hotshoe."""
    changes.put(vars(module), _CHECK, check)
    changes.put(vars(module), _FORWARD_FILE, _forward_file(module))
    changes.put(vars(module), _KNOWN_FORWARD, survey.replaced_forward(module))
    if _before_attention not in _torch.forward_pre_hooks(module).values():
        changes.on_undo(module.register_forward_pre_hook(_before_attention).remove)
        changes.on_undo(module.register_forward_hook(_after_attention).remove)


def unwatch_attention(module: nn.Module, changes: Changes) -> None:
    changes.put(vars(module), _CHECK, None)


def fails_its_check(module: nn.Module) -> bool:
    try:
        if (check := vars(module).get(_CHECK)) is not None:
            check(module, ())
    except UnsupportedError:
        return True
    return False


@never_compiled_alone
def _before_attention(module: nn.Module, args: object) -> None:
    if (check := module.__dict__.get(_CHECK)) is not None:
        check(module, args)
    if _has_new_forward(module):
        module.__dict__[SITE].is_awaited = awaited.call.is_set = True


@never_compiled_alone
def _after_attention(module: nn.Module, args: object, output: object) -> None:
    is_awaited = getattr(module.__dict__.get(SITE), "is_awaited", False)
    if is_awaited and _has_new_forward(module) and awaited.call.is_set:
        refuse_change(f"{type(module).__name__} ran without hotshoe: its forward was replaced")


def _has_new_forward(module: nn.Module) -> bool:
    state = module.__dict__
    if state.get(_CHECK) is None or state[SITE].takes_sdpa:
        return False
    if _forward_file(module) != state[_FORWARD_FILE]:
        return True
    forward = survey.replaced_forward(module) if "forward" in state else None
    return forward is not None and forward is not state.get(_KNOWN_FORWARD)


def _forward_file(module: nn.Module) -> str:
    """Identify the class's `forward` by its file, because the function may not pickle."""
    code = getattr(type(module).forward, "__code__", None)
    return "" if code is None else str(code.co_filename)


def watch_modules(
    model: object,
    attention: Collection[nn.Module],
    served: Collection[nn.Module],
    covered: Collection[nn.Module],
    changes: Changes,
) -> None:
    """Raise at the next call of `model` if it has gained attention that is not attached.

    `covered` are the modules that `skip` does not name, and `served` is the attention among them.
    """

    def skipped(children: Mapping[str, nn.Module | None]) -> tuple[str, ...]:
        return tuple(
            name
            for name, child in children.items()
            if child is not None and not any(inner in covered for inner in child.modules())
        )

    hold = changes.hold((_hook_registrations,))
    components = survey.components(model)
    for component in components.values():
        earlier: set[nn.Module] = set()
        for _, module in survey.walk(component, ""):
            earlier.add(module)
            inside = set(module.modules())
            if inside.isdisjoint(covered):  # left unmarked, so that it is noticed if it is moved
                continue
            ancestors = [  # a child that holds its parent would make the walk endless
                name
                for name, child in _torch.children(module).items()
                if child in earlier and module in child.modules()
            ]
            changes.put(vars(module), _IS_ATTENTION, module in attention)
            changes.put(vars(module), _HAS_ATTENTION, not inside.isdisjoint(attention))
            changes.put(vars(module), _SKIPPED, (*skipped(_torch.children(module)), *ancestors))
        for module in _entry_points(component, served):
            changes.put(vars(module), _LAST_WALK, [None])
            changes.put(vars(module), _HOOK_HOLD, hold)
            if _check_modules not in _torch.forward_pre_hooks(module).values():
                changes.on_undo(module.register_forward_pre_hook(_check_modules).remove)
    if callable(model) and not isinstance(model, nn.Module):
        watched = _WatchedPipeline(type(model), skipped(components))
        changes.on_undo(watched.hold.release)
        changes.put(vars(model), _PIPELINE, watched)


def _entry_points(
    module: nn.Module, served: Collection[nn.Module], is_checked: bool = False
) -> Iterator[nn.Module]:
    """Yield the modules that programs call, such as a VAE's decoder, but no repeated blocks."""
    if (is_checked and module in served) or not any(inner in served for inner in module.modules()):
        return
    if type(module).forward is not nn.Module.forward and not _torch.is_compiled_wrapper(module):
        yield module
        is_checked = True
    if not (is_checked and isinstance(module, (nn.ModuleList, nn.Sequential))):
        for name, child in module.named_children():
            if name not in vars(module).get(_SKIPPED, ()):
                yield from _entry_points(child, served, is_checked)


@never_compiled_alone
def _check_modules(module: nn.Module, args: object) -> None:
    """This runs in each forward pass, so it walks the whole model only after a change."""
    if torch.compiler.is_compiling():
        _refuse_unattached(module, type(module).__name__)
        return
    last_walk, now = module.__dict__.get(_LAST_WALK, [None]), _last_registration[0]
    _refuse_unattached(module, type(module).__name__, now is None or last_walk[0] is not now)
    last_walk[0] = now


def _refuse_unattached(module: nn.Module, name: str, is_thorough: bool = True) -> None:
    if (path := _find_unattached(module, is_thorough)) is not None:
        refuse_change(f"{name}{path} computes attention, and was added or replaced")


def _find_unattached(module: nn.Module, is_thorough: bool) -> str | None:
    """Return the path below `module` of attention that is not attached, or None.

    A quick walk leaves out the parts that had no attention, and those that check themselves.
    """
    state = module.__dict__
    was_attention = state.get(_IS_ATTENTION)
    needs_examining = was_attention is None or (not was_attention and "forward" in state)
    if needs_examining and _computes_attention(module):
        return ""
    skipped = state.get(_SKIPPED, ())
    for name, child in _torch.children(module).items():
        if child is None or name in skipped:
            continue
        inner = child.__dict__
        is_plain = not inner.get(_HAS_ATTENTION, True) and "forward" not in inner
        if not is_thorough and (is_plain or _LAST_WALK in inner):
            continue
        if (path := _find_unattached(child, is_thorough)) is not None:
            return f".{name}{path}"
    return None


def _computes_attention(module: nn.Module) -> bool:
    is_known = _is_examined(module)
    if _torch.is_compiled_wrapper(module):
        return False
    if torch.compiler.is_compiling():
        return not is_known and (
            survey.has_processor(module)
            or _class_computes_attention(type(module), *_torch.children(module))
        )
    forward = survey.replaced_forward(module)
    if (is_known and forward is None) or (id(module), id(forward)) in _harmless:
        return False
    if survey.examine("", module) is not None:
        return True
    _harmless[id(module), id(forward)] = module
    return False


@_torch.constant
def _class_computes_attention(kind: type, *children: str) -> bool:
    """Stands in for `survey.examine` in a trace, where only classes and names are constants."""
    return survey.route_by_names(kind, survey.names_in_class(kind), children) is not None


class _WatchedPipeline:
    """Marks an attached pipeline, whose components are checked at each call.

    Python looks `__call__` up on the class, so the class is patched. The wrapper passes on the
    calls of pipelines without this mark.
    """

    def __init__(self, kind: Any, skipped: tuple[str, ...]) -> None:
        self.kind = kind
        self.skipped = skipped
        self.hold = Hold((wrap, kind, "__call__", _checking_components))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _WatchedPipeline, (self.kind, self.skipped)


def _checking_components(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(pipeline: object, /, *args: Any, **kwargs: Any) -> Any:
        if (watched := vars(pipeline).get(_PIPELINE)) is not None:
            for name, component in survey.components(pipeline).items():
                if name not in watched.skipped:
                    _refuse_unattached(component, name)
        return stock(pipeline, *args, **kwargs)

    return call
