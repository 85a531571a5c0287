"""`attach`: put every attention module of a model on hotshoe, or raise and change nothing."""

from collections.abc import Iterable, Mapping

from torch import nn

from hotshoe.core.errors import InputError
from hotshoe.core.validation import checked_flag
from hotshoe.integrations import coverage, drift, function_mode, reading, survey
from hotshoe.integrations.sites import SITE, Changes, Documents, Site
from hotshoe.integrations.survey import Found, Route
from hotshoe.selection import scope
from hotshoe.selection.names import Backend

_LAYER = "_hotshoe_layer"  # how many attachments a module is under


class Attachment:
    """What `attach` returns. As a context manager it detaches at the end of the block."""

    backends: dict[str, str]
    """The backend of each attached module, by the path that its receipts carry."""
    skipped: tuple[str, ...]
    """The attention modules that `skip` left as they were."""
    function_mode: tuple[str, ...]
    """The attached modules that are routed through a function mode."""

    def __init__(self, found: list[Found], backends: dict[str, str], changes: Changes) -> None:
        self.backends = backends
        self.skipped = tuple(one.path for one in found if one.path not in backends)
        served = [one for one in found if one.path in backends]
        self.function_mode = tuple(one.path for one in served if one.route is Route.FUNCTION_MODE)
        self._changes = changes
        self._layers = [(one.module, vars(one.module).get(_LAYER, 0) + 1) for one in served]
        for module, layer in self._layers:
            changes.put(vars(module), _LAYER, layer)

    def detach(self) -> None:
        """Restore the model. A second call does nothing."""
        if any(vars(module)[_LAYER] != layer for module, layer in self._layers):
            raise InputError("this model was attached again afterwards: detach that one first")
        self._changes.undo()
        self._layers = []

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        names = ", ".join(dict.fromkeys(self.backends.values()))
        skipped = f", {len(self.skipped)} skipped" if self.skipped else ""
        state = "on" if self._layers else "detached from"
        return f"<Attachment: {len(self.backends)} attention modules {state} {names}{skipped}>"


def attach(
    model: object,
    backend: Backend | Mapping[str, Backend] | None = None,
    *,
    skip: Iterable[str] = (),
    separate_documents: bool = True,
) -> Attachment:
    """Run all the attention of a torch model, or of a pipeline's models, on `backend`.

    The default is the backend in force now. A mapping gives a backend to each component or module
    path that it names, and "" names the whole. `skip` lists paths to leave as they are.
    If any other attention module cannot be served, this raises and changes nothing.

    In a causal model of transformers, `position_ids` that restart and `cu_seq_lens_q` separate
    packed documents. With `separate_documents=False` they do so only where stock attention does.
    """
    documents = Documents(checked_flag("separate_documents", separate_documents))
    components = survey.components(model)
    if not components:
        raise InputError(
            f"attach takes a torch.nn.Module or a pipeline that holds some, "
            f"got {type(model).__name__}"
        )
    modules = _modules(components)
    reading.names_in_class.cache_clear()  # a class may have been patched since it was read
    found = [one for one in (survey.examine(*entry) for entry in modules.items()) if one]
    choices = coverage.Choices(backend, skip, modules)
    backends = {one.path: choices.backend(one.path) for one in found if choices.serves(one.path)}
    for name in dict.fromkeys(backends.values()):
        scope.require(name)
    coverage.check(type(model).__name__, found, backends, choices)
    changes = Changes()
    try:
        _release(found, backends, changes)
        _connect(modules, found, backends, choices, documents, changes)
        for path, component in components.items():
            if choices.serves(path):
                _enclose(component, path, found, backends, choices, changes)
        attention = {one.module for one in found}
        served = {modules[path] for path in backends}
        covered = {module for path, module in modules.items() if choices.serves(path)}
        drift.watch_modules(model, attention, served, covered, changes)
        return Attachment(found, backends, changes)
    except BaseException:
        changes.undo()
        raise


def _modules(components: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """A module that appears in several places goes by its first path."""
    paths: dict[nn.Module, str] = {}
    for name, component in components.items():
        for path, module in survey.walk(component, name):
            paths.setdefault(module, path)
    return {path: module for module, path in paths.items()}


def _release(found: list[Found], backends: dict[str, str], changes: Changes) -> None:
    """Take an earlier attachment off the modules that this one serves or that it has lost."""
    for path, module, route, _ in found:
        if vars(module).get(SITE) is None:
            continue
        if path in backends or route is Route.NONE or drift.fails_its_check(module):
            drift.unwatch_attention(module, changes)
            function_mode.disconnect(module, changes)


def _connect(
    modules: dict[str, nn.Module],
    found: list[Found],
    backends: dict[str, str],
    choices: coverage.Choices,
    documents: Documents,
    changes: Changes,
) -> None:
    sites = {modules[path]: Site(backend, path) for path, backend in backends.items()}
    for one in sites.values():
        one.documents = documents
    on_interface = [one.module for one in found if one.route is Route.TRANSFORMERS]
    if any(module in sites for module in on_interface):
        from hotshoe.integrations import transformers

        covered = [module for path, module in modules.items() if choices.serves(path)]
        transformers.connect(covered, on_interface, sites, changes)
    for _, module, route, _ in found:
        if module not in sites:
            continue
        if survey.has_processor(module):
            from hotshoe.integrations import diffusers

            diffusers.connect(module, sites[module] if route is Route.DIFFUSERS else None, changes)
        if route is Route.FUNCTION_MODE:
            function_mode.connect(module, sites[module], function_mode.demand_on(module), changes)
    for path, module in modules.items():
        if isinstance(module, survey.FUSED_PARENTS) and any(m in sites for m in module.modules()):
            site = Site(choices.backend(path), path) if choices.serves(path) else None
            function_mode.connect(module, site, function_mode.ANYTHING, changes)


def _enclose(
    component: nn.Module,
    path: str,
    found: list[Found],
    backends: dict[str, str],
    choices: coverage.Choices,
    changes: Changes,
) -> None:
    """Catch the SDPA calls that reading the code of a plain torch model did not reveal."""
    inside = [module for _, module in survey.walk(component, path)]
    if any(reading.is_hosted(type(module)) for module in inside):
        return
    members = set(inside)
    attention = [one for one in found if one.module in members]
    if not attention or any(
        one.route in (Route.TRANSFORMERS, Route.DIFFUSERS) for one in attention
    ):
        return
    callers = {one.module for one in attention}
    if inside[0] not in callers:
        site = Site(choices.backend(path), path)
        function_mode.connect(inside[0], site, function_mode.ANYTHING, changes)
    for skipped_path, module in survey.walk(component, path):
        if skipped_path in choices.skip or (module in callers and skipped_path not in backends):
            function_mode.connect(module, None, function_mode.ANYTHING, changes)
