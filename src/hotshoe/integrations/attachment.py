"""`attach`: put every attention module of a model on hotshoe, or raise and change nothing."""

import difflib
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from hotshoe import _torch
from hotshoe.core.call import DTYPE_NAMES
from hotshoe.core.errors import InputError, Reason, UnsupportedError
from hotshoe.core.request import Request
from hotshoe.core.validation import checked_flag, shown
from hotshoe.integrations import drift, function_mode, mask_sources, survey
from hotshoe.integrations.sites import SITE, Changes, Documents, Site
from hotshoe.integrations.survey import Found, Route
from hotshoe.selection import names, scope
from hotshoe.selection.choice import plan_for
from hotshoe.selection.names import Backend

_DEPTH = "_hotshoe_layer"  # the number of nested attachments on a module
_HEAD_SIZES = (
    "qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim", "dim_head",
)  # fmt: skip
_MAKERS_OF_MASKS = ("relative_attention_bias", "relative_position_bias", "indexer")  # children
_HEAD_COUNTS = ("heads", "num_heads", "n_heads", "n_head", "num_attention_heads")
# The names of query projections, and how many of q, k and v each produces.
_QUERY_PROJECTIONS = {
    "to_q": 1,
    "q_proj": 1,
    "q": 1,
    "query": 1,
    "to_qkv": 3,
    "qkv": 3,
    "c_attn": 3,
}


class Attachment:
    """The result of `attach`. As a context manager, it detaches at the end of the block."""

    backends: dict[str, str]
    """The backend of each attached module, by the path that its receipts carry."""
    skipped: tuple[str, ...]
    """The attention modules that `skip` left as they were."""
    function_mode: tuple[str, ...]
    """The attached modules that are routed through a function mode."""
    other_attention: dict[str, str]
    """Modules that compute another function, which stay as they are: its name, by their path."""

    def __init__(
        self, found: list[Found], backends: dict[str, str], others: dict[str, str], changes: Changes
    ) -> None:
        self.backends = backends
        self.other_attention = others
        self.skipped = tuple(one.path for one in found if one.path not in backends)
        served = [one for one in found if one.path in backends]
        self.function_mode = tuple(one.path for one in served if one.route is Route.FUNCTION_MODE)
        self._changes = changes
        self._depths = [(one.module, vars(one.module).get(_DEPTH, 0) + 1) for one in served]
        for module, depth in self._depths:
            changes.put(vars(module), _DEPTH, depth)

    def detach(self) -> None:
        """Restore the model, and undo the host patches that no other model needs.

        A second call does nothing.
        """
        if any(vars(module)[_DEPTH] != depth for module, depth in self._depths):
            raise InputError("the model has a newer attachment: detach that one first")
        self._changes.undo()
        self._depths = []

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        names = ", ".join(dict.fromkeys(self.backends.values()))
        skipped = f", {len(self.skipped)} skipped" if self.skipped else ""
        for kind, count in Counter(self.other_attention.values()).items():
            skipped += f", {count} of {kind} left as they are"
        state = "on" if self._depths else "detached from"
        return f"<Attachment: {len(self.backends)} attention modules {state} {names}{skipped}>"


def attach(
    model: object,
    backend: Backend | Mapping[str, Backend] | None = None,
    *,
    skip: Iterable[str] = (),
    separate_documents: bool = True,
    harmless: Iterable[str] = (),
) -> Attachment:
    """Run all the attention of a torch model, or of a pipeline's models, on `backend`.

    The default is the backend in force now. A mapping gives a backend to each component or module
    path that it names, and "" names the whole. `skip` lists paths to leave as they are.
    If any other attention module cannot be served, this raises and changes nothing.

    In a causal model of transformers, `position_ids` that restart and `cu_seq_lens_q` separate
    packed documents. With `separate_documents=False` they do so only where stock attention does.

    An unknown keyword argument that reaches attention is refused, unless `harmless` names it.
    """
    ignored = _checked_names(harmless)
    documents = Documents(checked_flag("separate_documents", separate_documents))
    components = survey.components(model)
    if not components:
        raise InputError(
            f"attach takes a torch.nn.Module or a pipeline that holds some, "
            f"got {type(model).__name__}"
        )
    modules = _modules(components)
    survey.names_in_class.cache_clear()  # a class may have been patched since it was read
    found = [one for one in (survey.examine(*entry) for entry in modules.items()) if one]
    others = survey.other_attention(modules, found)
    chosen = _BackendMap(backend, skip, modules)
    backends = {one.path: chosen.backend(one.path) for one in found if chosen.serves(one.path)}
    for name in dict.fromkeys(backends.values()):
        scope.require(name)
    if not found:
        raise _no_attention(type(model).__name__, others)
    _check_coverage(type(model).__name__, found, backends, chosen)
    _warn_of_masks(found, backends, chosen)
    changes = Changes()
    try:
        _disconnect_earlier(found, backends, changes)
        sites = {modules[path]: Site(backend, path) for path, backend in backends.items()}
        for site in sites.values():
            site.documents, site.harmless = documents, ignored
        _connect(modules, found, sites, chosen, changes)
        for path, component in components.items():
            if chosen.serves(path):
                _catch_other_sdpa_calls(component, path, found, backends, chosen, changes)
        attention = {one.module for one in found}
        served = {modules[path] for path in backends}
        covered = {module for path, module in modules.items() if chosen.serves(path)}
        drift.watch_modules(model, attention, served, covered, changes)
        return Attachment(found, backends, others, changes)
    except BaseException:
        changes.undo()
        raise


class _BackendMap:
    """Holds the `backend` and `skip` arguments of `attach`. The longest matching path decides."""

    def __init__(
        self,
        backend: Backend | Mapping[str, Backend] | None,
        skip: Iterable[str],
        paths: Collection[str],
    ) -> None:
        given = dict(backend) if isinstance(backend, Mapping) else {"": backend}
        if given.get("") is None:
            given[""] = scope.current_backend()
        if not isinstance(skip, Iterable):
            raise InputError(f"skip must be a list of paths, got {shown(skip)}")
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        for argument, named in (("backend", given), ("skip", self.skip)):
            for path in named:
                _check_path(argument, path, paths)
        self.backends = {path: names.spelled(name) for path, name in given.items()}
        for name in self.backends.values():
            names.parse(name)
        for path in self.skip:
            if path and path in self.backends:
                raise InputError(f"{path!r} is named in both backend and skip")

    def serves(self, path: str) -> bool:
        return _nearest(path, [*self.backends, *self.skip]) not in self.skip

    def backend(self, path: str) -> str:
        return self.backends[_nearest(path, self.backends)]


def _checked_names(harmless: Iterable[str]) -> frozenset[str]:
    is_many = isinstance(harmless, Iterable) and not isinstance(harmless, str)
    given = list(harmless) if is_many else [harmless]
    if not all(isinstance(name, str) for name in given):
        raise InputError(f"harmless must list the names of arguments, got {shown(harmless)}")
    return frozenset(map(str, given))


def _modules(components: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return every module by its path. One that appears twice goes by its first path."""
    paths: dict[nn.Module, str] = {}
    for name, component in components.items():
        for path, module in survey.walk(component, name):
            paths.setdefault(module, path)
    return {path: module for module, path in paths.items()}


def _disconnect_earlier(found: list[Found], backends: dict[str, str], changes: Changes) -> None:
    """Switch off an earlier attachment on modules that this one serves or that have changed."""
    for path, module, route, _ in found:
        if vars(module).get(SITE) is None:
            continue
        if path in backends or route is Route.NONE or drift.fails_its_check(module):
            drift.unwatch_attention(module, changes)
            function_mode.disconnect(module, changes)


def _connect(
    modules: dict[str, nn.Module],
    found: list[Found],
    sites: dict[nn.Module, Site],
    chosen: _BackendMap,
    changes: Changes,
) -> None:
    on_interface = [one.module for one in found if one.route is Route.TRANSFORMERS]
    if any(module in sites for module in on_interface):
        from hotshoe.integrations import transformers_attention

        covered = [module for path, module in modules.items() if chosen.serves(path)]
        transformers_attention.connect(covered, on_interface, sites, changes)
    for _, module, route, _ in found:
        if module not in sites:
            continue
        if survey.has_processor(module):
            from hotshoe.integrations import diffusers

            diffusers.connect(module, sites[module] if route is Route.DIFFUSERS else None, changes)
        if route is Route.FUNCTION_MODE:
            function_mode.connect(
                module, sites[module], function_mode.requirement_for(module), changes
            )
    with_own_masks = sites.keys() - on_interface
    for path, module in modules.items():
        children = _torch.children(module).items()
        if inside := {name: sites[child] for name, child in children if child in with_own_masks}:
            mask_sources.connect(module, inside, changes)
        if isinstance(module, survey.FUSED_PARENTS) and any(m in sites for m in module.modules()):
            site = Site(chosen.backend(path), path) if chosen.serves(path) else None
            function_mode.connect(module, site, function_mode.ANYTHING, changes)


def _catch_other_sdpa_calls(
    component: nn.Module,
    path: str,
    found: list[Found],
    backends: dict[str, str],
    chosen: _BackendMap,
    changes: Changes,
) -> None:
    """Put a function mode around a plain torch model, for SDPA calls that `survey` missed."""
    inside = [module for _, module in survey.walk(component, path)]
    if any(survey.is_hosted(type(module)) for module in inside):
        return
    members = set(inside)
    attention = [one for one in found if one.module in members]
    if not attention or any(
        one.route in (Route.TRANSFORMERS, Route.DIFFUSERS) for one in attention
    ):
        return
    callers = {one.module for one in attention}
    if inside[0] not in callers:
        site = Site(chosen.backend(path), path)
        function_mode.connect(inside[0], site, function_mode.ANYTHING, changes)
    for skipped_path, module in survey.walk(component, path):
        if skipped_path in chosen.skip or (module in callers and skipped_path not in backends):
            function_mode.connect(module, None, function_mode.ANYTHING, changes)


def _no_attention(model: str, others: dict[str, str]) -> UnsupportedError:
    message = "no module calls torch's SDPA, nn.MultiheadAttention or a host's attention interface"
    fix = "call hotshoe.attention or hotshoe.scaled_dot_product_attention in the model's code"
    if others:
        kinds = " and ".join(dict.fromkeys(others.values()))
        message = f"{_summary([*others])}: {kinds} is another function, which no provider computes"
        fix = "run this model as it is"
    summary = f"hotshoe found no attention {'to serve ' if others else ''}in {model}"
    return UnsupportedError(summary, [Reason("unsupported-model", message, fix)])


def _check_coverage(
    model: str, found: list[Found], backends: dict[str, str], chosen: _BackendMap
) -> None:
    """Raise unless each module in `backends` has a route, and a head size its backend takes."""
    if not backends:
        raise InputError(f"skip={chosen.skip} leaves no attention module of {model} to attach")
    out_of_reach: dict[str, list[str]] = {}
    too_wide: dict[tuple[Reason, ...], list[str]] = {}
    for one in found:
        if one.path not in backends:
            continue
        if one.route is Route.NONE:
            out_of_reach.setdefault(one.problem, []).append(one.path)
        elif refusals := _head_size_refusals(one.module, backends[one.path]):
            too_wide.setdefault(refusals, []).append(one.path)
    if not out_of_reach and not too_wide:
        return
    unreachable = [path for paths in out_of_reach.values() for path in paths]
    wide = [path for paths in too_wide.values() for path in paths]
    all_paths = [one.path for one in found]
    skip = [*chosen.skip, *_shortest_cover(unreachable, all_paths)]
    skipping = f"pass skip={skip} to leave these modules as they are"
    if len(unreachable) == len(backends):
        skipping = "use a model whose attention calls torch's SDPA: none of this one can be served"
    mapping = {**chosen.backends, **dict.fromkeys(_shortest_cover(wide, all_paths), "auto")}
    remapping = f"pass backend={mapping}"
    if len(unreachable) + len(wide) < len(backends):
        remapping += f", or skip={[*chosen.skip, *_shortest_cover(unreachable + wide, all_paths)]}"
    reasons = [
        Reason("unsupported-module", f"{_summary(paths)}: {problem}", skipping)
        for problem, paths in out_of_reach.items()
    ] + [
        Reason(reason.code, f"{_summary(paths)}: {reason.message}", remapping, reason.provider)
        for refusals, paths in too_wide.items()
        for reason in refusals
    ]
    count = f"{len(unreachable) + len(wide)} of the {len(found)} attention modules of {model}"
    raise UnsupportedError(f"hotshoe cannot serve {count}, so the model is unchanged", reasons)


def _warn_of_masks(found: list[Found], backends: dict[str, str], chosen: _BackendMap) -> None:
    """This is no refusal, since a program may never call them, as when it brings its embeddings."""
    served = [one for one in found if one.path in backends]
    kinds = {
        type(one.module)
        for one in served
        if any(_torch.children(one.module).get(name) is not None for name in _MAKERS_OF_MASKS)
    }
    paths = [
        one.path
        for one in served
        if type(one.module) in kinds and _takes_no_mask(one.module, backends[one.path])
    ]
    if paths:
        cover = _shortest_cover(paths, [one.path for one in found])
        warnings.warn(
            f"hotshoe: {_summary(paths)} pass a position bias or selected keys as a mask, which "
            f"{backends[paths[0]]} will refuse when they run. To run them elsewhere, attach with "
            f"backend={chosen.backends | dict.fromkeys(cover, 'auto')}",
            stacklevel=3,
        )


def _takes_no_mask(module: nn.Module, backend: str) -> bool:
    request = _request_of(module, 64)
    return bool(_refusals(backend, request._replace(mask=request.dtype), "unsupported-float-mask"))


def _head_size_refusals(module: nn.Module, backend: str) -> tuple[Reason, ...]:
    """Only the head size is checked here, because a model often moves after it is attached."""
    size = _head_size(module)
    if size is None:
        return ()
    return _refusals(backend, _request_of(module, size), "unsupported-head-dim")


def _request_of(module: nn.Module, head_size: int) -> Request:
    weight = next((p for p in module.parameters() if p.is_floating_point()), None)
    device = "cpu" if weight is None or weight.is_meta else str(weight.device)
    dtype = "bfloat16" if weight is None else DTYPE_NAMES.get(weight.dtype, "bfloat16")
    return Request(device, dtype, 1, 1, head_size, head_size)


def _refusals(backend: str, request: Request, code: str) -> tuple[Reason, ...]:
    """The reasons with this code, if every provider that has loaded gives one."""
    plan, _ = plan_for(backend, request)
    loaded = [rs for rs in plan.rejected.values() if all(r.is_about_the_call for r in rs)]
    refusals = [[r for r in reasons if r.code == code] for reasons in loaded]
    if plan.provider is not None or not all(refusals):
        return ()
    return tuple(reasons[0] for reasons in refusals)


def _head_size(module: nn.Module) -> int | None:
    """Return None if the attributes do not show the size. The first call then checks it."""
    state = vars(module)
    for name in _HEAD_SIZES:
        if isinstance(state.get(name), int):
            return int(state[name])
    heads = next((state[name] for name in _HEAD_COUNTS if isinstance(state.get(name), int)), None)
    for name, parts in _QUERY_PROJECTIONS.items():
        projection = _torch.children(module).get(name)
        if hasattr(projection, "out_channels"):  # a VAE's convolution, which makes one head
            return int(projection.out_channels) // (parts * (heads or 1))  # type: ignore
        if heads and hasattr(projection, "out_features"):
            return int(projection.out_features) // (parts * heads)  # type: ignore
    return None


def _is_within(path: str, ancestor: str) -> bool:
    return ancestor in ("", path) or path.startswith(f"{ancestor}.")


def _nearest(path: str, ancestors: Iterable[str]) -> str:
    return max((ancestor for ancestor in ancestors if _is_within(path, ancestor)), key=len)


def _check_path(argument: str, path: object, paths: Collection[str]) -> None:
    if not isinstance(path, str):
        raise InputError(f"{argument} must name modules by their paths, got {shown(path)}")
    if path and path not in paths:
        close = difflib.get_close_matches(path[:200], paths)
        known = close or [other for other in paths if other and "." not in other]
        raise InputError(
            f"{argument} names {shown(path)}, which is no component or module of this model; "
            f"did you mean one of {known[:12]}?"
        )


def _shortest_cover(paths: list[str], all_paths: list[str]) -> list[str]:
    """Return the shortest paths that contain `paths` and no other attention module."""
    others = set(all_paths) - set(paths)
    if not others:
        return [""] if paths else []
    taken = {ancestor for other in others for ancestor in survey.ancestry(other)}
    shortest = (next((a for a in survey.ancestry(path) if a not in taken), path) for path in paths)
    return list(dict.fromkeys(shortest))


def _summary(paths: list[str]) -> str:
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return f"{paths[0] or 'the model'}{more}"
