"""`compare`: the gate for images that are already on disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hotshoe.core.errors import InputError
from hotshoe.gate import files, paths, receipt_folders
from hotshoe.gate.files import SavedImage
from hotshoe.gate.images import check_alike
from hotshoe.gate.kernels import Expect, Expectation
from hotshoe.gate.metrics import Thresholds, scored
from hotshoe.gate.pairing import paired
from hotshoe.gate.receipt_folders import Folder
from hotshoe.gate.report import SIDES, Check, Kernel, Pair, Report, Score, counted, lowest, rank

_PAIRS_KEPT = 12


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
    kernels_check, kernels, unread_receipts = _kernels(expect, receipts)
    pairs, unread = paired(paths.user_path(reference), paths.user_path(candidate))
    scores: list[Score] = []
    kept: list[Pair] = []
    mistimed: list[str] = []
    notes: list[str] = []
    for number, (name, pair) in enumerate(pairs.items(), 1):
        if progress is not None:
            progress(f"[{number}/{len(pairs)}] {name}")
        a, b = map(files.read, pair)
        check_alike(a.frames, b.frames, *map(str, pair))
        scores += scored(name, a.frames, b.frames)
        if fault := files.timing_fault(a, b):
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
        Check(name, "not-run", "saved images cannot show it")
        for name in ("noise", "latents", "calls", "sensitivity")
    )
    checks = (kernels_check, noise, images, *others)
    about = dict(zip(SIDES, map(str, (reference, candidate)), strict=True))
    return Report(
        checks, tuple(scores), kernels, asdict(thresholds), about=about, _pairs=tuple(kept),
        not_compared=(*unread_receipts, *notes, *unread),
    )  # fmt: skip


def _left_out(name: str, pair: tuple[Path, Path], a: SavedImage, b: SavedImage) -> Iterator[str]:
    if pair[0].samefile(pair[1]):
        yield f"{pair[0]} and {pair[1]} are one file, which was scored against itself"
    for path, image in zip(pair, (a, b), strict=True):
        yield from (f"part of {path} was not read: {part}" for part in image.omitted)
    yield from (f"in {name}, {difference}" for difference in files.unscored_differences(a, b))


def _kernels(
    expect: Expect | None, receipts: Sequence[Folder] | None
) -> tuple[Check, dict[str, tuple[Kernel, ...]], list[str]]:
    """The check, each side's kernels, and what was not read in the folders."""
    if expect is None and receipts is None:
        return Check("kernels", "not-run", "no kernel was named"), dict.fromkeys(SIDES, ()), []
    if expect is None or not isinstance(receipts, (tuple, list)) or len(receipts) != 2:
        raise InputError(
            "checking the kernels takes expect, and a folder of receipts for each side"
        )
    expectation = Expectation(expect)
    found, unread = receipt_folders.read_pair(receipts[0], receipts[1], files.is_named_as_image)
    seen = dict(zip(SIDES, found, strict=True))
    kernels = {side: expectation.kernels(seen[side]) for side in SIDES}
    return expectation.check(seen), kernels, unread
