"""Other environments for the slow tests, each built once under .lanes/."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
LANES = ROOT / ".lanes"


def pip(*arguments, python=sys.executable):
    command = [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
    subprocess.run(command, check=True)


def built_once(name, recipe, build):
    """The folder `name`, filled by `build(folder)` unless the same `recipe` already filled it."""
    folder = LANES / name
    stamp = folder / ".recipe"
    if not stamp.exists() or stamp.read_text() != repr(recipe):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder)
        stamp.write_text(repr(recipe))
    return folder


def overlay(name, *requirements):
    """A folder with these packages alone, to put ahead of this environment on PYTHONPATH."""
    return built_once(
        name,
        requirements,
        lambda folder: pip("install", "--no-deps", "--target", folder, *requirements),
    )
