"""The format of a baseline: its JSON file, and the names of its other files.

Teams commit these folders, so every later release must open them. A reader passes over fields
that it does not know, and any other change needs a new `VERSION`.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from hotshoe.core.errors import InputError
from hotshoe.gate.cases import Case, cases_of
from hotshoe.gate.files import check_not_placeholder

VERSION = 1
NAME = "hotshoe-baseline.json"
_OUTPUT = re.compile(r"(prompt-\d+-)?seed--?\d+-(image-\d+\.png|latents\.npy)")
_CONFLICT = re.compile(rb"^<{7} ", re.MULTILINE)


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


class Image(_Model):
    sha256: str  # of the shape and the values, so that an optimiser may rewrite the file
    repeat_ssim: float
    repeat_psnr: float | None  # None if the repeat was equal


class Latents(_Model):
    sha256: str
    repeat_error: NonNegativeFloat


class Rows(_Model):
    """Part of a `samples.Excerpt`. Its tensors are little-endian float64, in base64."""

    shapes: str
    inputs: str
    exact: str
    exact_shape: Annotated[list[PositiveInt], Field(min_length=3, max_length=3)]


class Output(_Model):
    seed: int
    prompt: NonNegativeInt | None
    images: list[Image]
    latents: Latents | None
    first_calls: dict[str, list[Rows]]  # by component
    first_calls_sha256: str


class Kernel(_Model):
    provider: str
    build: str
    approximate: bool = False
    evidence: str
    calls: dict[str, PositiveInt]  # by module


class Sampled(_Model):
    calls: PositiveInt
    share_of_tolerance: NonNegativeFloat


class Manifest(_Model):
    version: int
    seeds: Annotated[list[int], Field(min_length=1)]
    prompts: list[str]
    prompts_sha256: str  # a run takes its prompts from here, so an edit would read as drift
    settings: dict[str, Any] | None
    about: dict[str, str]
    versions: dict[str, str]
    kernels: Annotated[list[Kernel], Field(min_length=1)]
    sampled: Sampled | None
    outputs: list[Output]


def digest_of(prompts: list[str]) -> str:
    return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()


def digest_of_calls(first_calls: dict[str, list[Rows]]) -> str:
    fields = {name: [it.model_dump() for it in rows] for name, rows in first_calls.items()}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def image_name(case: Case, index: int) -> str:
    return f"{_stem(case)}-image-{index:03}.png"


def latents_name(case: Case) -> str:
    return f"{_stem(case)}-latents.npy"


def is_own(name: str) -> bool:
    """Whether a baseline could have written a file of this name."""
    return name == NAME or bool(_OUTPUT.fullmatch(name))


def write(folder: Path, manifest: Manifest) -> None:
    # The text is ASCII, so it means the same in any encoding that an editor may choose.
    (folder / NAME).write_bytes(f"{json.dumps(manifest.model_dump(), indent=2)}\n".encode())


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}, so there is no baseline to compare with")
    if not path.is_file():
        raise InputError(
            f"{folder} lacks {NAME}, so it is not a baseline, or is an incomplete one. "
            f"To prove a candidate against other images, see expect=(None, name) and `compare`"
        )
    document = _document(path)
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged: it has no valid version")
    if version > VERSION:
        raise InputError(
            f"{path} is a baseline of version {version}, and this hotshoe reads up to "
            f"version {VERSION}: upgrade hotshoe, or save the baseline again"
        )
    try:
        manifest = Manifest.model_validate(document)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {field}: {first['msg'].lower()}") from error
    _check_outputs(manifest, path)
    return manifest


def _document(path: Path) -> object:
    try:
        check_not_placeholder(path)
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it holds a merge conflict" if _CONFLICT.search(text) else error
        raise InputError(f"{path} is damaged: {cause}") from error


def _check_outputs(manifest: Manifest, path: Path) -> None:
    """There must be one output for each prompt and seed."""
    wanted = cases_of(manifest.seeds, manifest.prompts)
    listed = {(it.seed, it.prompt) for it in manifest.outputs if it.images or it.latents}
    if absent := [case for case in wanted if case[:2] not in listed]:
        raise InputError(f"{path} is incomplete: it lists no output for {absent[0].label}")
    if not len(wanted) == len(listed) == len(manifest.outputs):
        raise InputError(f"{path} is damaged: its outputs do not match its seeds and prompts")
    if digest_of(manifest.prompts) != manifest.prompts_sha256:
        raise InputError(f"{path} is damaged: its prompts are not those that made its outputs")
    if any(digest_of_calls(it.first_calls) != it.first_calls_sha256 for it in manifest.outputs):
        raise InputError(f"{path} is damaged: the checksum of its first_calls is not theirs")


def _stem(case: Case) -> str:
    return f"seed-{case.seed}" if case.prompt is None else f"prompt-{case.prompt}-seed-{case.seed}"
