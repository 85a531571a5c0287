"""The entry of `make gpu`. It uses neither typer nor rich, since only torch may be installed."""

import argparse
import os
import site
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import hotshoe
from gpu import kit
from hotshoe.core.errors import InputError

_TREE = Path(__file__).parent.parent
_UNPACKED = _TREE / "build/gpu-kit"


def main() -> None:
    """Exits with 0 if all that ran holds, 1 if not, and 2 for wrong usage."""
    started, parser = time.monotonic(), _parser()
    options = parser.parse_args()
    # Each process would otherwise start a compiler's worker on every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        _require_this_tree()
        sets = _put_kit_on_path(options.kit)
        _find_packaging()
        from gpu.run import run  # imports torch, which has to see the kit's packages

        sys.exit(0 if run(options, sets, started + options.budget) else 1)
    except (InputError, kit.KitError, OSError) as error:
        parser.exit(2, f"gpu: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "gpu: interrupted; the same command goes on from here\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m gpu", description="Check hotshoe on a device.")
    add = parser.add_argument
    add("--device", help="cuda, cuda:1, xpu, musa, ..., or cpu to rehearse; else the accelerator")
    add("--budget", type=_positive, default=470, help="seconds for the whole run (%(default)s)")
    add("--kit", help=f"a set, a folder of sets, or none; else {kit.FOLDER.name} if it exists")
    add("--results", type=Path, help="the folder for the results; else gpu/results")
    add("--backend", action="append", help="only this one; repeatable")
    add("--case", action="append", help='only cases with this in their "stage: name"; repeatable')
    add("--jobs", type=_positive, help="checks that run side by side; else by cores and memory")
    add("--timeout", type=_positive, default=120, help="seconds for one case (%(default)s)")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _require_this_tree() -> None:
    """An editable install of another tree comes before PYTHONPATH, and would be checked instead."""
    imported = Path(hotshoe.__file__).resolve().parent
    if imported != (_TREE / "src/hotshoe").resolve():
        raise InputError(f"this Python takes hotshoe from {imported}: name another, with PYTHON=")


def _put_kit_on_path(named: str | None) -> dict[str, str]:
    """Unpacks the chosen sets ahead of the installed packages, and returns their digests."""
    built = kit.sets_in(kit.FOLDER)
    sets = {} if named == "none" else built if named is None else kit.sets_in(Path(named))
    if not sets and named in built:
        sets = {named: built[named]}
    if named not in (None, "none") and not sets:
        raise InputError(f"there is no set at {named}: `make gpu-kit` builds them")
    if sets:
        print(f"Unpacking the kit: {', '.join(sets)}", file=sys.stderr, flush=True)
        folder = str(kit.unpacked(list(sets.values()), _UNPACKED))
        sys.path.insert(0, folder)
        site.addsitedir(folder)  # FA4's compiler is found through a .pth file
    return {name: kit.digest(archive) for name, archive in sets.items()}


def _find_packaging() -> None:
    """hotshoe needs `packaging`. torch does not bring it, but its setuptools has a copy."""
    if find_spec("torch") is None:
        raise InputError(f"{sys.executable} has no torch: name one that has, with PYTHON=")
    if find_spec("packaging") is None and (setuptools := find_spec("setuptools")):
        sys.path.append(str(Path(setuptools.origin or "").with_name("_vendor")))


if __name__ == "__main__":
    main()
