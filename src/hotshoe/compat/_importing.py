"""Makes `import flash_attn` find the stand-in, in this process and in its children."""

import importlib
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from hotshoe.core import stand_in
from hotshoe.core.errors import HotshoeError, InputError

_SOURCES = {name: source for names in stand_in.MODULES.values() for name, source in names.items()}
# These modules of flash-attn are not offered. Each maps to a description, for the import error.
_NOT_OFFERED = {
    f"flash_attn.{name}": what
    for what, names in {
        "fused norms": ("ops.rms_norm", "ops.layer_norm", "ops.triton.layer_norm"),
        "fused MLP kernels": (
            *("ops.fused_dense", "ops.activations"),
            *("ops.triton.mlp", "ops.triton.linear", "ops.triton.k_activations"),
        ),
        "fused losses": ("losses", "ops.triton.cross_entropy"),
        "model code": ("modules", "models", "utils", "layers.patch_embed"),
        "Triton or block-sparse kernels": (
            *("flash_attn_triton", "flash_attn_triton_og", "flash_attn_triton_amd"),
            *("flash_blocksparse_attention", "flash_blocksparse_attn_interface"),
        ),
    }.items()
    for name in names
}


class NotOfferedError(HotshoeError, ModuleNotFoundError):
    """The stand-in lacks this module. Code that guards the import still catches the error."""


def install(only: str | None = None) -> None:
    """Make FlashAttention's imports and metadata resolve to hotshoe's, here and in children.

    `only` is "fa2" for `flash_attn` alone, or "fa3" for `flash_attn_interface` alone.
    Call it before the imports that it should serve. Calling it again does no harm.
    """
    folders = _folders(only)
    os.environ["PYTHONPATH"] = python_path(os.environ, only)
    sys.path[:] = [*folders, *(entry for entry in sys.path if entry not in folders)]
    names = [name for folder in folders for name in stand_in.MODULES[Path(folder).name]]
    if renamed := stand_in.rename_real_modules(names):
        warnings.warn(
            f"hotshoe: the real {renamed[0]} was imported before the stand-in was installed, "
            f"so the names already imported from it do not run through hotshoe",
            stacklevel=2,
        )


def python_path(environment: Mapping[str, str], only: str | None) -> str:
    """Return the PYTHONPATH that gives a child process the stand-in."""
    folders, given = _folders(only), environment.get("PYTHONPATH")
    others = [entry for entry in given.split(os.pathsep) if entry not in folders] if given else []
    return os.pathsep.join([*folders, *others])


def _folders(only: str | None) -> list[str]:
    if only not in (None, *stand_in.MODULES):
        raise InputError(f"only must be 'fa2' or 'fa3', got {only!r:.60}")
    return [str(stand_in.FOLDER / name) for name in stand_in.MODULES if only in (None, name)]


def fill(name: str) -> None:
    """Fill the stub module `name`, which is being imported, from its implementation here."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    namespace, source = vars(sys.modules[name]), _SOURCES[name]
    contents = vars(importlib.import_module(f"{__package__}.{source}")) if source else {}
    for key, value in contents.items():
        belongs_to_stub = key.startswith("__") and key not in ("__all__", "__doc__", "__version__")
        if not belongs_to_stub and not isinstance(value, ModuleType):
            namespace[key] = value

    def missing(attribute: str) -> object:
        # A real submodule that hotshoe loaded as a provider is set only on the real parent.
        if submodule := sys.modules.get(f"{name}.{attribute}"):
            return submodule
        if "__getattr__" in contents:
            return contents["__getattr__"](attribute)
        raise AttributeError(f"module {name!r}, hotshoe's stand-in, has no attribute {attribute!r}")

    if source:  # An ImportError for a missing name then shows that the module is hotshoe's.
        namespace.setdefault("__file__", contents["__file__"])
    namespace.update({stand_in.MARK: True, "__getattr__": missing})
    if name == "flash_attn":
        importlib.import_module("flash_attn.flash_attn_interface")  # The real package does so too.


class _Finder(MetaPathFinder, Loader):
    """Finds and loads the submodules of the stand-in's packages."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if not stand_in.is_module(sys.modules.get(parent)):
            return None
        if name in _SOURCES or name in _NOT_OFFERED:
            is_package = any(other.startswith(f"{name}.") for other in _SOURCES)
            return ModuleSpec(name, self, origin="hotshoe's stand-in", is_package=is_package)
        # FlashAttention 4 is another project, which lives in flash_attn/cute.
        return PathFinder.find_spec(name, [str(Path(it, *parent.split("."))) for it in sys.path])

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _NOT_OFFERED:
            raise NotOfferedError(
                f"No module named {name!r}: flash_attn is hotshoe's stand-in here, which has "
                f"attention, padding and rotary embeddings, and no {_NOT_OFFERED[name]}. "
                f"Configure the model to use its plain torch implementation"
            )
        fill(name)


_FINDER = _Finder()
