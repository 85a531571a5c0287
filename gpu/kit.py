"""`make gpu-kit`: published kernels, packed into sets small enough to take to an offline machine.

Run it as `python -m gpu.kit [SET]...`. It needs pip and a network, but no torch and no GPU.
"""

import argparse
import hashlib
import io
import json
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent.parent / ".gpu-kit"
MOST_BYTES = 60_000_000
_SUFFIX = ".tar.xz"
_RECIPE = "recipe.json"  # the first file of a set
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64")
# FA4's two large libraries share code, which only a dictionary of this size can find.
_FILTERS = ({"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "dict_size": 192 * 2**20})

_VLLM, _BUNDLE = "vllm==0.36.0", "vllm/vllm_flash_attn"
# vLLM's own __init__.py and platforms import the whole server. Its kernels ask only this of them.
_VLLM_PLATFORMS = '''\
"""Written by hotshoe's kit, in place of vLLM's platform layer."""

import torch


class _Platform:
    def _capability(self):
        major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
        return 10 * major + minor

    def has_device_capability(self, capability):
        return self._capability() >= capability

    def is_device_capability_family(self, capability):
        return self._capability() // 10 == capability // 10


current_platform = _Platform()
'''


class KitError(Exception):
    """A set cannot be built or unpacked."""


class Part(NamedTuple):
    """What a set takes from one wheel."""

    requirement: str
    files: tuple[str, ...] = ("*",)  # patterns of the files to take
    added: tuple[tuple[str, str], ...] = ()  # the names and texts of files to put beside them


def _vllm(with_fa2: bool) -> Part:
    files = ["__init__.py", "flash_attn_interface.py"]
    added = [("vllm/__init__.py", ""), ("vllm/platforms.py", _VLLM_PLATFORMS)]
    if with_fa2:
        files.append("_vllm_fa2_C.*")
    else:  # Python prefers the real library to this file, where another set has brought it
        added.append((f"{_BUNDLE}/_vllm_fa2_C.py", "raise ImportError('this kit leaves it out')"))
    patterns = (f"{_BUNDLE}/{it}" for it in (*files, "_vllm_fa3_C.*"))
    return Part(_VLLM, ("*.dist-info/METADATA", "*/LICENSE", *patterns), tuple(added))


_DIFFUSERS, _EINOPS = Part("diffusers==0.43.0"), Part("einops==0.8.1")
_CUTLASS = ("", "-libs-base", "-libs-core", "-libs-cu13")  # 4.9.0 would not fit

SETS = {
    "fa3": (Part("fa3-fwd==0.0.3"), _vllm(with_fa2=False), _EINOPS, _DIFFUSERS),
    # Version 2 has no wheel. Version 1 needs only the Triton that comes with torch.
    "sage": (Part("sageattention==1.0.6"), _DIFFUSERS),
    "vllm": (_vllm(with_fa2=True), _DIFFUSERS),
    "fa4": (
        Part("flash-attn-4==4.0.0b43"),
        Part("quack-kernels==0.6.5"),
        Part("apache-tvm-ffi==0.1.16"),
        Part("torch-c-dlpack-ext==0.1.5"),
        *(Part(f"nvidia-cutlass-dsl{suffix}==4.7.0") for suffix in _CUTLASS),
        # vLLM's copy of FA4, which loads only beside the kernels of one of the other sets.
        Part(_VLLM, (f"{_BUNDLE}/cute/*",)),
        _EINOPS,
        _DIFFUSERS,
    ),
}


def build(name: str, parts: Sequence[Part], python: str, folder: Path) -> Path:
    """Builds the set's archive for this version of Python, unless it is up to date."""
    archive, recipe = folder / f"{name}{_SUFFIX}", json.dumps({"python": python, "parts": parts})
    if archive.exists() and _recipe_of(archive) == recipe:
        return archive
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, archive.name)
        with (
            lzma.open(draft, "wb", filters=_FILTERS) as packed,
            tarfile.open(fileobj=packed, mode="w|") as tar,
        ):
            _add(tar, _RECIPE, recipe.encode())
            for part in parts:
                print(f"{name}: packing {part.requirement}", file=sys.stderr, flush=True)
                for path, content in _files(part, python):
                    _add(tar, path, content)
        if (size := draft.stat().st_size) > MOST_BYTES:
            raise KitError(f"the set {name} has {size:,} bytes, and {MOST_BYTES:,} are allowed")
        return draft.replace(archive)


def _files(part: Part, python: str) -> Iterator[tuple[str, bytes]]:
    with tempfile.TemporaryDirectory() as downloads:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--only-binary=:all:", "--implementation=cp", f"--python-version={python}"]
        command += [f"--platform={platform}" for platform in _PLATFORMS]
        command += ["--disable-pip-version-check", "--dest", downloads, part.requirement]
        pip = subprocess.run(command, capture_output=True, text=True)
        if pip.returncode:
            raise KitError(f"pip could not download {part.requirement}:\n{pip.stderr.strip()}")
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            for path in wheel.namelist():
                if not path.endswith("/") and any(fnmatchcase(path, it) for it in part.files):
                    yield path, wheel.read(path)
    yield from ((path, text.encode()) for path, text in part.added)


def _add(tar: tarfile.TarFile, path: str, content: bytes) -> None:
    """No date or owner is stored, so building a set again gives the same bytes."""
    member = tarfile.TarInfo(path)
    member.size, member.mode = len(content), 0o755
    tar.addfile(member, io.BytesIO(content))


def _recipe_of(archive: Path) -> str | None:
    try:
        with tarfile.open(archive) as tar:
            first = tar.next()
            file = first and tar.extractfile(first)
            return file.read().decode() if file else None
    except (tarfile.TarError, lzma.LZMAError, EOFError):
        return None


def sets_in(path: Path) -> dict[str, Path]:
    """Returns the archives by name. `path` is one archive, or a folder of them."""
    archives = [path] if path.is_file() else sorted(path.glob(f"*{_SUFFIX}"))
    return {archive.name.removesuffix(_SUFFIX): archive for archive in archives}


def digest(archive: Path) -> str:
    return hashlib.sha256(archive.read_bytes()).hexdigest()[:12]


def unpacked(archives: Sequence[Path], cache: Path) -> Path:
    """Unpacks these sets into one folder of packages, unless an earlier run has done so."""
    site = cache / "-".join(map(digest, archives))
    if site.exists():
        return site
    draft = site.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    for archive in archives:
        try:
            with tarfile.open(archive, "r|xz", bufsize=2**16) as tar:
                tar.extractall(draft, filter="data")
        except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
            raise KitError(f"{archive} is damaged ({error}): run `make gpu-kit` again") from error
    return draft.rename(site)


def main() -> None:
    parser = argparse.ArgumentParser("python -m gpu.kit", description="Build the kit's sets.")
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"of {', '.join(SETS)}; else all")
    parser.add_argument("--python", default="3.12", help="Python's version on the GPU's machine")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    if unknown := [name for name in options.sets if name not in SETS]:
        parser.error(f"there is no set {unknown[0]!r}; the sets are {', '.join(SETS)}")
    try:
        for name in options.sets or SETS:
            archive = build(name, SETS[name], options.python, options.folder)
            print(f"{archive}: {archive.stat().st_size / 1e6:.1f} MB", flush=True)
    except (KitError, OSError) as error:
        sys.exit(f"gpu-kit: {error}")


if __name__ == "__main__":
    main()
