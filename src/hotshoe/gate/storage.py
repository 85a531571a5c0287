"""Putting a baseline's folder in place, whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hotshoe.core import paths
from hotshoe.core.errors import InputError
from hotshoe.gate import manifest

# Without this, a repository's `* text` would have git change the line ends in these files.
_ATTRIBUTES = b"*.png binary\n*.npy binary\n"
_LITTER = (".gitkeep", ".gitattributes", ".DS_Store")  # a folder with only these counts as empty


def checked_target(folder: Path, overwrite: bool) -> Path:
    """Return the real path of `folder`, if a baseline may be saved there."""
    target = paths.real(folder)
    with _writing(folder):
        if target.exists() and not target.is_dir():
            raise InputError(f"{folder} is a file, and a baseline is a folder")
        if os.path.ismount(target) or Path.cwd().is_relative_to(target):
            raise InputError(
                f"{folder} is a mount point or holds the working folder, so it cannot be "
                f"replaced in one step: name a folder inside it"
            )
        _check_contents(folder, overwrite)
        nearest = next(it for it in target.parents if it.exists())
        Path(tempfile.mkdtemp(dir=nearest)).rmdir()  # to fail now, and not after the runs
    return target


@contextlib.contextmanager
def drafted(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to fill, which takes the place of `target` if the block succeeds.

    The files in `target` that are no part of a baseline, such as a README, are carried over.
    """
    with _writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".part", ".hotshoe-", target.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            (draft / ".gitattributes").write_bytes(_ATTRIBUTES)
            yield draft
            _check_contents(target, overwrite)  # another process may have saved there since
            if not target.exists():
                draft.rename(target)
                return

            def own(folder: str, names: list[str]) -> list[str]:
                return [it for it in names if Path(folder) == target and manifest.is_own(it)]

            if os.path.lexists(target / ".gitattributes"):
                (draft / ".gitattributes").unlink()
            shutil.copytree(target, draft, symlinks=True, ignore=own, dirs_exist_ok=True)
            _swap(draft, target, target.with_name(f"{target.name}.old-{os.urandom(4).hex()}"))


def _swap(draft: Path, target: Path, aside: Path) -> None:
    """No call replaces a full folder. A process that is killed here leaves the old one aside."""
    try:
        target.rename(aside)
        draft.rename(target)
    except BaseException:
        if not target.exists():
            aside.rename(target)
        raise
    shutil.rmtree(aside, ignore_errors=True)


def _check_contents(folder: Path, overwrite: bool) -> None:
    names = sorted(it.name for it in folder.iterdir()) if folder.is_dir() else []
    if any(map(manifest.is_own, names)):
        if not overwrite:
            raise InputError(
                f"{folder} already holds a baseline: replace it with overwrite=True or --overwrite"
            )
    elif others := [name for name in names if name not in _LITTER]:
        raise InputError(f"{folder} holds {others[0]} and no baseline: name a new or empty folder")


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"a baseline cannot be written to {folder}: {cause}") from error
