"""How every installed provider is imported: once, telling absent from broken from impostor."""

import importlib
import importlib.metadata
import inspect
import threading
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

from packaging.version import InvalidVersion, Version

from hotshoe.core import stand_in
from hotshoe.core.causes import error_line, known_cause
from hotshoe.core.errors import HotshoeError, Reason, UnavailableError
from hotshoe.providers.base import Kernel

DENSE, VARLEN = "flash_attn_func", "flash_attn_varlen_func"
# Where each generation defines its functions. The first match counts.
_HOMES = {
    "flash_attn.cute.": 4,
    "flash_attn.": 2,
    "flash_attn_interface.": 3,
    "flash_attn_3.": 3,
    "fa3_fwd_interface.": 3,
}

_outcomes: dict[Callable[[], Kernel], Kernel | UnavailableError] = {}


def once(load: Callable[[], Kernel], transient: tuple[str, ...] = ()) -> Callable[[], Kernel]:
    """Cache the kernel, or the first error: a second try at a broken import fails differently.

    An error with one of the `transient` codes is not kept.
    """
    lock = threading.RLock()

    def loaded() -> Kernel:
        with lock:
            outcome = _outcomes.get(load)
            if outcome is None:
                try:
                    with stand_in.bypassed():
                        outcome = _guarded(load)
                except UnavailableError as error:
                    if any(reason.code in transient for reason in error.reasons):
                        raise
                    outcome = error
                _outcomes[load] = outcome
        if isinstance(outcome, UnavailableError):
            raise UnavailableError(outcome.summary, outcome.reasons) from outcome.__cause__
        return outcome

    return loaded


def _guarded(load: Callable[[], Kernel]) -> Kernel:
    """A lazy module fails only when it is first looked at, after its import has succeeded."""
    try:
        return load()
    except HotshoeError:
        raise
    except Exception as error:
        raise unavailable(failure_reason(error)) from error


def forget() -> None:
    _outcomes.clear()
    importlib.invalidate_caches()


def import_provider(name: str, install: str) -> ModuleType:
    """The module `name`. `install` is the fix where it is absent."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # a provider runs its compiler's code as it is imported
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            reason = Reason("not-installed", f"there is no module {name}", install)
        else:
            message = f"{name} is installed and will not import: {error_line(error)}"
            reason = replace(failure_reason(error), message=message)
        raise unavailable(reason) from error


def require_functions(module: ModuleType, distribution: str, namesake: str, install: str) -> None:
    """Packages share module names. `namesake` says what else goes by this module's name."""
    if hasattr(module, DENSE) or hasattr(module, VARLEN):
        return
    message = f"the module {module.__name__} has no attention functions"
    if version := installed_version(distribution):
        message += f", though {distribution} {version} is installed"
        fix = f"reinstall {distribution}, and see that no other {module.__name__} is on the path"
        raise unavailable(Reason("import-failed", message, fix))
    raise unavailable(Reason("not-installed", f"{message}; {namesake}", install))


def require_generation(module: ModuleType, generation: int) -> None:
    """A shim can re-export one generation's functions under another's name."""
    for name in (DENSE, VARLEN):
        function = getattr(module, name, None)
        home = getattr(inspect.unwrap(function), "__module__", "") if callable(function) else ""
        found = next((n for it, n in _HOMES.items() if f"{home}.".startswith(it)), generation)
        if found != generation:
            message = f"{module.__name__}.{name} is FlashAttention {found}, from {home}"
            fix = f"name fa{found}, or take the module that re-exports it off the path"
            raise unavailable(Reason("namespace-collision", message, fix))


def failure_reason(error: Exception) -> Reason:
    text = error_line(error)
    fix = "install what the error names; else reinstall or uninstall the provider"
    return known_cause(text) or Reason("import-failed", text, fix)


def unavailable(*reasons: Reason) -> UnavailableError:
    return UnavailableError("the provider cannot be loaded", reasons)


def installed_version(distribution: str) -> str | None:
    try:
        return stand_in.real_version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_absent(error: UnavailableError) -> bool:
    return all(reason.code == "not-installed" for reason in error.reasons)


def is_older(version: str | None, than: str) -> bool:
    """Whether `version` is older than `than`. An unknown version is not."""
    try:
        return Version(str(version)) < Version(than)
    except InvalidVersion:
        return False


def build_text(distribution: str, version: str | None, module: str) -> str:
    return f"{distribution} {version or 'of unknown version'}, {module}"
