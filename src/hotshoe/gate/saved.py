"""`gate.compare`, the gate for images and receipts that are already on disk."""

import math
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hotshoe.core import paths
from hotshoe.core.errors import InputError
from hotshoe.gate.images import FORMATS, SavedImage, check_alike, is_named_as_image, read_file
from hotshoe.gate.kernels import Expect, Expectation
from hotshoe.gate.metrics import Thresholds, scored
from hotshoe.gate.report import SIDES, Check, Kernel, Pair, Report, Score, lowest, rank
from hotshoe.observe import folders
from hotshoe.observe.folders import Folder
from hotshoe.observe.receipts import OTHER_PROCESS, Receipt, counted

_PAIRS_KEPT = 12  # the worst pairs, which the page shows
# The formats that can be animated, and the milliseconds to which each rounds a frame's duration.
_TICKS = {"GIF": 10.0, "WEBP": 1.0, "PNG": 1.0}
_NOT_A_FILE = "is a broken link or not a regular file"


def compare(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    expect: Expect | None = None,
    receipts: Sequence[Folder] | None = None,
    min_ssim: float = 0.94,
    min_psnr: float | None = None,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Score two image files, or two folders of them.

    With `expect`, `receipts` is the pair of HOTSHOE_RECEIPTS folders that the two runs wrote.
    """
    thresholds = Thresholds(min_ssim, min_psnr)
    notes: list[str] = []  # a sentence for each thing that the verdict leaves out
    kernels_check, kernels = _kernels(expect, receipts, notes)
    unread: list[str] = []  # the same, for files in the folders of images
    pairs = _paired(paths.user_path(reference), paths.user_path(candidate), unread)
    scores: list[Score] = []
    kept: list[Pair] = []
    mistimed: list[str] = []
    for number, (name, pair) in enumerate(pairs.items(), 1):
        if progress is not None:
            progress(f"[{number}/{len(pairs)}] {name}")
        a, b = map(read_file, pair)
        check_alike(a.frames, b.frames, *map(str, pair))
        scores += scored(name, a.frames, b.frames)
        if fault := _timing_fault(a, b):
            mistimed.append(f"in {name}, {fault}")
        notes += _left_out(name, pair, a, b)
        worst = lowest(scores[-len(a.frames) :])
        kept.append(Pair(worst, a.frames[worst.index].pixels, b.frames[worst.index].pixels))
        kept = sorted(kept, key=lambda it: rank(it.score))[:_PAIRS_KEPT]
    if len(mistimed) > 1:
        mistimed[1:] = [f"the durations also differ in {counted(len(mistimed) - 1, 'more file')}"]
    images = thresholds.check(scores, mistimed)
    if unread:
        note = f"{counted(len(unread), 'other file')} not read"
        images = replace(images, detail=f"{images.detail}; {note}")
    noise, *others = (
        Check(name, "not-run", "saved images do not allow this check")
        for name in ("noise", "latents", "calls", "sensitivity")
    )
    checks = (kernels_check, noise, images, *others)
    about = dict(zip(SIDES, map(str, (reference, candidate)), strict=True))
    return Report(
        checks, tuple(scores), kernels, asdict(thresholds), about=about, _pairs=tuple(kept),
        not_compared=(*notes, *unread),
    )  # fmt: skip


def _left_out(name: str, pair: tuple[Path, Path], a: SavedImage, b: SavedImage) -> Iterator[str]:
    """Name whatever the scores of a pair of files do not cover."""
    if pair[0].samefile(pair[1]):
        yield f"{pair[0]} and {pair[1]} are one file, which was scored against itself"
    for path, image in zip(pair, (a, b), strict=True):
        yield from (f"part of {path} was not read: {part}" for part in image.omitted)
    if a.colours != b.colours:
        yield f"in {name}, the colour profiles differ, and only the stored values were scored"
    if len(a.frames) > 1 and (a.format in _TICKS) != (b.format in _TICKS):
        yield f"in {name}, only one side has frame durations, so they were not compared"
    elif len(a.frames) > 1 and a.loops != b.loops:
        counts = " and ".join("none" if it.loops is None else str(it.loops) for it in (a, b))
        yield f"in {name}, the loop counts differ ({counts}), and one pass was scored"


def _timing_fault(a: SavedImage, b: SavedImage) -> str | None:
    """Encoders fold equal frames into a longer one, so unequal durations can hide a change."""
    is_still = len(a.frames) == 1 and not (a.durations[0] and b.durations[0])
    if is_still or not {a.format, b.format} <= _TICKS.keys():
        return None
    rounding = 0.0 if a.format == b.format else max(_TICKS[a.format], _TICKS[b.format])
    for index, (one, other) in enumerate(zip(a.durations, b.durations, strict=True)):
        if not math.isclose(one, other) and abs(one - other) >= rounding:
            return f"frame {index} lasts {one:g} ms in the reference and {other:g} in the candidate"
    return None


def _kernels(
    expect: Expect | None, receipts: Sequence[Folder] | None, notes: list[str]
) -> tuple[Check, dict[str, tuple[Kernel, ...]]]:
    """Return the `kernels` check, and each side's kernels."""
    if expect is None and receipts is None:
        return Check("kernels", "not-run", "no kernel was named"), dict.fromkeys(SIDES, ())
    if expect is None or not isinstance(receipts, (tuple, list)) or len(receipts) != 2:
        raise InputError(
            "checking the kernels takes expect, and a folder of receipts for each side"
        )
    expectation = Expectation(expect)
    a, b = map(paths.user_path, receipts)
    for folder in (a, b):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder of receipts")
    if a.samefile(b):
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


def _receipts_in(folder: Path, other: Path, notes: list[str]) -> dict[Path, list[Receipt]]:
    """Read one side's folder. If the other side's folder lies inside it, leave that one out."""
    files, skipped = paths.listing(folder)
    if paths.real(other).is_relative_to(paths.real(folder)):
        inner = folder / paths.real(other).relative_to(paths.real(folder))
        files = [it for it in files if not it.is_relative_to(inner)]
    unknown = (it for it in files if not folders.is_receipts_file(it) and not is_named_as_image(it))
    notes += [*skipped, *map(folders.unread_note, unknown)]
    return folders.read_files(files, notes)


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
    first, second = _images(a, unread), _images(b, unread)
    for own, other, folder in ((first, second, b), (second, first, a)):
        alone = {key: path for key, path in own.items() if key not in other}
        # Tools leave hidden copies on one side, as Jupyter does in .ipynb_checkpoints.
        if visible := [path for key, path in alone.items() if "/." not in f"/{key}"]:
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


def _images(folder: Path, unread: list[str]) -> dict[str, Path]:
    """Return the folder's images, by their relative paths without the suffix."""
    listing = paths.listing(folder)
    unread += listing.skipped
    found: dict[str, Path] = {}
    for path in listing.files:
        is_regular = paths.is_regular_file(path)
        if not is_named_as_image(path):
            cause = "it is not named as an image" if is_regular else f"it {_NOT_A_FILE}"
            unread.append(f"{path} was not read: {cause}")
            continue
        if not is_regular:
            raise InputError(f"{path} {_NOT_A_FILE}")
        stem = path.relative_to(folder).as_posix().rpartition(".")[0]
        key = unicodedata.normalize("NFC", stem)  # macOS spells accents its own way
        if found.setdefault(key, path) != path:
            raise InputError(f"{found[key]} and {path} would have the same partner")
    if not found:
        cause = f" ({listing.skipped[0]})" if listing.skipped else ""
        raise InputError(f"{folder} holds no {', '.join(FORMATS)} file{cause}")
    return found
