"""`gate.compare`, the gate for images and receipts that are already on disk."""

import math
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hotshoe.core import paths
from hotshoe.core.errors import InputError
from hotshoe.gate import files
from hotshoe.gate.files import SavedImage
from hotshoe.gate.images import NotImagesError, check_alike
from hotshoe.gate.kernels import Expect, Expectation
from hotshoe.gate.metrics import Measures, Thresholds, latent_error, scored
from hotshoe.gate.report import (
    SIDES,
    Check,
    Kernel,
    LatentScore,
    Pair,
    Report,
    Score,
    lowest,
    worst_pairs,
)
from hotshoe.observe import folders
from hotshoe.observe.folders import Folder
from hotshoe.observe.receipts import OTHER_PROCESS, Receipt, counted

# The formats that can be animated, and the milliseconds to which each rounds a frame's duration.
_TICKS = {"GIF": 10.0, "WEBP": 1.0, "PNG": 1.0, "MP4": 1.0}
_NOT_A_FILE = "is a broken link or not a regular file"


def compare(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    expect: Expect | None = None,
    receipts: Sequence[Folder | None] | None = None,
    min_ssim: float = 0.94,
    min_psnr: float | None = None,
    progress: Callable[[str], object] | None = None,
    max_latent_error: float | None = None,
) -> Report:
    """Score two files of images, video or latents, or two folders of them.

    With `expect`, `receipts` is the pair of HOTSHOE_RECEIPTS folders that the two runs wrote.
    `expect=(None, name)` with `receipts=(None, folder)` proves the candidate alone.
    """
    thresholds = Thresholds(min_ssim, min_psnr, max_latent_error)
    expectation = None if expect is None else Expectation(expect)
    found = _Findings()
    kernels_check, kernels = _kernels(expectation, receipts, found.notes)
    pairs = _paired(paths.user_path(reference), paths.user_path(candidate), found.unread)
    for number, (name, pair) in enumerate(pairs.items(), 1):
        if progress is not None:
            progress(f"[{number}/{len(pairs)}] {name}")
        found.add(name, pair)
    if not found.scores and not found.latents:
        raise InputError(found.not_images[0])
    if max_latent_error is not None and not found.latents:
        raise InputError("max_latent_error is set, and no NumPy file has 'latent' in its name")
    measures = Measures(tuple(found.scores), tuple(found.latents))
    thresholds.require_limit(measures)
    noise, latents, *others = (
        Check(name, "not-run", "saved images do not allow this check")
        for name in ("noise", "latents", "calls", "sensitivity")
    )
    if found.latents:
        latents = thresholds.check_latents(found.latents)
    return Report(
        (kernels_check, noise, found.check_images(thresholds), latents, *others),
        measures.scores,
        kernels,
        asdict(thresholds),
        about=dict(zip(SIDES, map(str, (reference, candidate)), strict=True)),
        _pairs=found.pairs,
        not_compared=(*found.notes, *found.unread, *found.not_images),
        latent_scores=measures.latents,
        one_sided=expectation is not None and expectation.is_one_sided,
    )


class _Findings:
    """What the pairs of files have shown so far."""

    def __init__(self) -> None:
        self.scores: list[Score] = []
        self.latents: list[LatentScore] = []
        self.pairs: tuple[Pair, ...] = ()
        self._mistimed: list[str] = []
        # A sentence for each thing that the verdict leaves out.
        self.notes: list[str] = []
        self.unread: list[str] = []  # files that were not opened
        self.not_images: list[str] = []  # arrays that hold something else, such as embeddings

    def add(self, name: str, pair: tuple[Path, Path]) -> None:
        if pair[0].samefile(pair[1]):
            self.notes.append(
                f"{pair[0]} and {pair[1]} are one file, which was scored against itself"
            )
        if any(map(files.is_named_as_latents, pair)):
            self._add_latents(name, pair)
            return
        a, b = map(_images_or_error, pair)
        if isinstance(a, NotImagesError) and isinstance(b, NotImagesError):
            self.not_images.append(f"{name} was not scored: {a}")
        elif isinstance(a, NotImagesError):
            raise a
        elif isinstance(b, NotImagesError):
            raise b
        else:
            self._add_images(name, pair, a, b)

    def check_images(self, thresholds: Thresholds) -> Check:
        mistimed = self._mistimed[:1]
        if more := len(self._mistimed[1:]):
            mistimed.append(f"the durations also differ in {counted(more, 'more file')}")
        check = thresholds.check_images(self.scores, mistimed)
        if unread := len(self.unread + self.not_images):
            return replace(
                check, detail=f"{check.detail}; {counted(unread, 'other file')} not read"
            )
        return check

    def _add_latents(self, name: str, pair: tuple[Path, Path]) -> None:
        (a, a_omitted), (b, b_omitted) = map(files.read_latents, pair)
        self._note_omitted(pair, (a_omitted, b_omitted))
        try:
            self.latents.append(LatentScore(name, latent_error(a, b)))
        except InputError as error:
            raise InputError(f"in {name}, {error}") from error

    def _add_images(self, name: str, pair: tuple[Path, Path], a: SavedImage, b: SavedImage) -> None:
        check_alike(a.frames, b.frames, *map(str, pair))
        scores = scored(name, a.frames, b.frames)
        self.scores += scores
        if fault := _timing_fault(a, b):
            self._mistimed.append(f"in {name}, {fault}")
        self._note_omitted(pair, (a.omitted, b.omitted))
        self.notes += (f"in {name}, {it}" for it in _left_out(a, b))
        worst = lowest(scores)
        shown = Pair(worst, a.frames[worst.index].pixels, b.frames[worst.index].pixels)
        self.pairs = worst_pairs([*self.pairs, shown])

    def _note_omitted(self, pair: tuple[Path, Path], omitted: Sequence[list[str]]) -> None:
        for path, parts in zip(pair, omitted, strict=True):
            self.notes += (f"part of {path} was not read: {part}" for part in parts)


def _images_or_error(path: Path) -> SavedImage | NotImagesError:
    try:
        return files.read_file(path)
    except NotImagesError as error:
        return error


def _left_out(a: SavedImage, b: SavedImage) -> Iterator[str]:
    """Name the differences between two files that their scores do not cover."""
    if a.colours != b.colours and any(map(any, a.colours + b.colours)):
        yield "the colour profiles differ, and only the stored values were scored"
    if len(a.frames) > 1 and (a.format in _TICKS) != (b.format in _TICKS):
        yield "only one side has frame durations, so they were not compared"
    elif len(a.frames) > 1 and a.loops != b.loops:
        counts = " and ".join("none" if it.loops is None else str(it.loops) for it in (a, b))
        yield f"the loop counts differ ({counts}), and one pass was scored"


def _timing_fault(a: SavedImage, b: SavedImage) -> str | None:
    """Encoders fold equal frames into a longer one, so unequal durations can hide a change."""
    is_still = len(a.frames) == 1 and not (a.durations[0] and b.durations[0])
    if is_still or not {a.format, b.format} <= _TICKS.keys():
        return None
    # Each MP4 file counts time in units of its own.
    rounding = 0.0 if a.format == b.format != "MP4" else max(_TICKS[a.format], _TICKS[b.format])
    for index, (one, other) in enumerate(zip(a.durations, b.durations, strict=True)):
        if not math.isclose(one, other) and abs(one - other) >= rounding:
            return f"frame {index} lasts {one:g} ms in the reference and {other:g} in the candidate"
    return None


def _kernels(
    expectation: Expectation | None, receipts: Sequence[Folder | None] | None, notes: list[str]
) -> tuple[Check, dict[str, tuple[Kernel, ...]]]:
    """Return the `kernels` check, and each side's kernels."""
    if expectation is None and receipts is None:
        return Check("kernels", "not-run", "no kernel was named"), dict.fromkeys(SIDES, ())
    if (
        expectation is None
        or not (isinstance(receipts, (tuple, list)) and len(receipts) == 2)
        or receipts[1] is None
        or (receipts[0] is None and not expectation.is_one_sided)
    ):
        raise InputError(
            "checking the kernels takes expect, and a folder of receipts for each side; "
            "or expect=(None, name) and receipts=(None, folder) for the candidate alone"
        )
    a, b = (None if it is None else _receipts_folder(it) for it in receipts)
    if a and b and a.samefile(b):
        raise InputError(f"both sides' receipts are {receipts[0]}, which cannot tell them apart")
    first, second = _receipts_in(a, b, notes), _receipts_in(b, a, notes)
    if shared := first.keys() & second.keys():
        raise InputError(
            f"both sides' receipts include {min(shared)}, which cannot tell them apart"
        )
    seen = {
        side: [(OTHER_PROCESS, it) for of_file in by_file.values() for it in of_file]
        for side, by_file in zip(SIDES, (first, second), strict=True)
    }
    return expectation.check(seen), {side: expectation.kernels(seen[side]) for side in SIDES}


def _receipts_folder(given: Folder) -> Path:
    folder = paths.user_path(given)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of receipts")
    return folder


def _receipts_in(
    folder: Path | None, other: Path | None, notes: list[str]
) -> dict[Path, list[Receipt]]:
    """Read one side's folder. If the other side's folder lies inside it, leave that one out."""
    if folder is None:
        return {}
    listed, skipped = paths.listing(folder)
    if other is not None and paths.real(other).is_relative_to(paths.real(folder)):
        inner = folder / paths.real(other).relative_to(paths.real(folder))
        listed = [it for it in listed if not it.is_relative_to(inner)]
    known = (folders.is_receipts_file, files.is_named_as_output)
    unknown = (it for it in listed if not any(is_known(it) for is_known in known))
    notes += [*skipped, *map(folders.unread_note, unknown)]
    return folders.read_files(listed, notes)


def _paired(a: Path, b: Path, unread: list[str]) -> dict[str, tuple[Path, Path]]:
    """Pair two files, or the images of two folders. Each pair is named after its file in `a`."""
    for path in (a, b):
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"there is no file or folder {path}")
    if a.is_dir() != b.is_dir():
        raise InputError(f"give two files or two folders, not one of each: {a} and {b}")
    if paths.real(a) == paths.real(b):
        raise InputError(f"this would compare {a} with itself")
    if a.is_file():
        return {a.name: (a, b)}
    first, second = _by_partner(a, b, unread)
    suffixes = {path.suffix.lower() for path in first.values()}
    for own, other, folder in ((first, second, b), (second, first, a)):
        alone = {key: path for key, path in own.items() if key not in other}
        # Tools leave hidden copies on one side, as Jupyter does in .ipynb_checkpoints. And a
        # candidate may add videos or arrays, where the reference keeps none.
        if visible := [
            path
            for key, path in alone.items()
            if "/." not in f"/{key}"
            and (files.is_named_as_picture(path) or path.suffix.lower() in suffixes)
        ]:
            more = f" (nor have {len(visible) - 1} more)" if len(visible) > 1 else ""
            raise InputError(f"{visible[0]} has no partner in {folder}{more}")
        unread += [f"{path} was not read: it has no partner in {folder}" for path in alone.values()]
    pairs = {
        path.relative_to(a).as_posix(): (path, second[key])
        for key, path in first.items()
        if key in second
    }
    if not pairs:
        raise InputError(f"no image in {a} has a partner in {b}")
    return pairs


def _by_partner(a: Path, b: Path, unread: list[str]) -> list[dict[str, Path]]:
    """Key each folder's outputs by their relative paths without the suffix.

    A video or an array that shares that with another file, such as its preview, keeps its suffix.
    """
    stems = [{path: _stem(path, it) for path in _outputs(it, unread)} for it in (a, b)]
    shared = {stem for side in stems for stem, count in Counter(side.values()).items() if count > 1}
    found: list[dict[str, Path]] = [{}, {}]
    for side, keyed in zip(stems, found, strict=True):
        for path, stem in side.items():
            keeps_suffix = stem in shared and not files.is_named_as_picture(path)
            key = stem + path.suffix.lower() if keeps_suffix else stem
            if keyed.setdefault(key, path) != path:
                raise InputError(f"{keyed[key]} and {path} would have the same partner")
    return found


def _stem(path: Path, folder: Path) -> str:
    stem = path.relative_to(folder).as_posix().rpartition(".")[0]
    return unicodedata.normalize("NFC", stem)  # macOS spells accents its own way


def _outputs(folder: Path, unread: list[str]) -> list[Path]:
    listing = paths.listing(folder)
    unread += listing.skipped
    found = []
    for path in listing.files:
        is_regular = paths.is_regular_file(path)
        if not files.is_named_as_output(path):
            cause = "it is not named as an image" if is_regular else f"it {_NOT_A_FILE}"
            unread.append(f"{path} was not read: {cause}")
        elif is_regular:
            found.append(path)
        else:
            raise InputError(f"{path} {_NOT_A_FILE}")
    if not found:
        cause = f" ({listing.skipped[0]})" if listing.skipped else ""
        raise InputError(f"{folder} holds no {', '.join(files.FORMATS)} file{cause}")
    return found
