"""A module's name is not its identity: packages share names, and shims re-export each other."""

import inspect
from types import ModuleType

from hotshoe.core.errors import Reason
from hotshoe.providers import loading
from hotshoe.providers.flash.kernel import DENSE, VARLEN, has_functions

# Where each generation defines its functions. The first match counts.
_HOMES = {
    "flash_attn.cute.": 4,
    "flash_attn.": 2,
    "flash_attn_interface.": 3,
    "flash_attn_3.": 3,
    "fa3_fwd_interface.": 3,
}


def require_functions(module: ModuleType, distribution: str, namesake: str, install: str) -> None:
    """`namesake` says what else goes by the module's name."""
    if has_functions(module):
        return
    message = f"the module {module.__name__} has no attention functions"
    if version := loading.installed_version(distribution):
        message += f", though {distribution} {version} is installed"
        fix = f"reinstall {distribution}, and see that no other {module.__name__} is on the path"
        raise loading.unavailable(Reason("import-failed", message, fix))
    raise loading.unavailable(Reason("not-installed", f"{message}; {namesake}", install))


def require_generation(module: ModuleType, generation: int) -> None:
    for name in (DENSE, VARLEN):
        function = getattr(module, name, None)
        home = getattr(inspect.unwrap(function), "__module__", "") if callable(function) else ""
        found = next((n for it, n in _HOMES.items() if f"{home}.".startswith(it)), generation)
        if found != generation:
            message = f"{module.__name__}.{name} is FlashAttention {found}, from {home}"
            fix = f"name fa{found}, or take the module that re-exports it off the path"
            raise loading.unavailable(Reason("namespace-collision", message, fix))
