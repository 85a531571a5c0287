"""Makes `import flash_attn` find the stand-in, in this process and in its children."""

import contextlib
import importlib
import opcode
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
        "Triton MLP kernels": ("ops.triton.mlp", "ops.triton.linear", "ops.triton.k_activations"),
        "model code": ("modules", "models", "utils", "layers.patch_embed"),
        "Triton or block-sparse kernels": (
            *("flash_attn_triton", "flash_attn_triton_og", "flash_attn_triton_amd"),
            *("flash_blocksparse_attention", "flash_blocksparse_attn_interface"),
        ),
    }.items()
    for name in names
}
# The compiled extensions of each generation, in any release.
_EXTENSIONS = {
    name: generation
    for generation, names in {
        "fa2": (
            *("flash_attn_2_cuda", "flash_attn_cuda", "dropout_layer_norm", "fused_dense_lib"),
            *("rotary_emb", "xentropy_cuda_lib"),
        ),
        "fa3": ("flash_attn_3._C", "flash_attn_3_cuda", "flashattn_hopper_cuda"),
    }.items()
    for name in names
}
_IMPORT_FROM = opcode.opmap["IMPORT_FROM"]


class NotOfferedError(HotshoeError, ModuleNotFoundError):
    """The stand-in lacks this module or name. Code that guards the import still catches it."""

    def __init__(self, message: str, wanted: str = "") -> None:
        super().__init__(message)
        self.wanted = wanted  # in full, with dots


def generation_of(name: str) -> str | None:
    """The FlashAttention that a module or a name in it belongs to, whether it is offered or not."""
    package = name.partition(".")[0]
    owners = (generation for generation, names in stand_in.MODULES.items() if package in names)
    return _EXTENSIONS.get(name) or next(owners, None)


def install(only: str | None = None) -> None:
    """Make FlashAttention's imports and metadata resolve to hotshoe's, here and in children.

    `only` is "fa2" for `flash_attn` alone, or "fa3" for `flash_attn_interface` alone.
    Call it before the imports that it should serve. Calling it again does no harm.
    """
    folders = _folders(only)
    add_finders()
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


def add_finders() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if _LAST_FINDER not in sys.meta_path:
        sys.meta_path.append(_LAST_FINDER)


def fill(name: str) -> None:
    """Fill the stub module `name`, which is being imported, from its implementation here."""
    add_finders()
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
            with contextlib.suppress(AttributeError):
                return contents["__getattr__"](attribute)
        caller = sys._getframe(1)
        # `from ... import` would replace the AttributeError with an error that explains nothing.
        if caller.f_code.co_code[caller.f_lasti] == _IMPORT_FROM:
            raise NotOfferedError(
                f"cannot import name {attribute!r} from {name!r}, which is hotshoe's stand-in here "
                f"and does not offer it",
                f"{name}.{attribute}",
            )
        raise AttributeError(f"module {name!r}, hotshoe's stand-in, has no attribute {attribute!r}")

    if source:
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
                f"FlashAttention's functions and fused ops, and no {_NOT_OFFERED[name]}. "
                f"Configure the model to use its plain torch implementation",
                name,
            )
        fill(name)


class _LastFinder(MetaPathFinder):
    """Explains an extension that no other finder has, which would read like a broken install."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _EXTENSIONS or _EXTENSIONS[name] not in stand_in.generations():
            return None
        if sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":  # It is a mere probe.
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:  # These were added since.
            if spec := finder.find_spec(name, path, target):
                return spec
        error = NotOfferedError(
            f"No module named {name!r}: FlashAttention is hotshoe's stand-in here, which has its "
            f"Python functions, and none of its compiled extensions",
            name,
        )
        error.name = name
        raise error


_FINDER, _LAST_FINDER = _Finder(), _LastFinder()
