"""`compare`: the gate for images that are already on disk."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hotshoe.core.errors import InputError
from hotshoe.gate import files, receipt_folders
from hotshoe.gate.images import check_alike
from hotshoe.gate.kernels import Expect, Expectation
from hotshoe.gate.metrics import Thresholds, scored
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
    kernels_check, kernels = _kernels(expect, receipts)
    pairing = files.paired(Path(reference).expanduser(), Path(candidate).expanduser())
    scores: list[Score] = []
    kept: list[Pair] = []
    for number, (name, paths) in enumerate(pairing.pairs.items(), 1):
        if progress is not None:
            progress(f"[{number}/{len(pairing.pairs)}] {name}")
        a, b = map(files.read, paths)
        check_alike(a, b, *map(str, paths))
        scores += scored(name, a, b)
        worst = lowest(scores[-len(a) :])
        kept.append(Pair(worst, a[worst.index].pixels, b[worst.index].pixels))
        kept = sorted(kept, key=lambda pair: rank(pair.score))[:_PAIRS_KEPT]
    images = thresholds.check(scores)
    if ignored := pairing.ignored:
        note = f"{counted(len(ignored), 'other file')} not read, such as {ignored[0]}"
        images = replace(images, detail=f"{images.detail}; {note}")
    noise, *others = (
        Check(name, "not-run", "saved images cannot show it")
        for name in ("noise", "latents", "calls", "sensitivity")
    )
    checks = (kernels_check, noise, images, *others)
    about = dict(zip(SIDES, map(str, (reference, candidate)), strict=True))
    return Report(checks, tuple(scores), kernels, asdict(thresholds), {}, about, tuple(kept))


def _kernels(
    expect: Expect | None, receipts: Sequence[Folder] | None
) -> tuple[Check, dict[str, tuple[Kernel, ...]]]:
    if expect is None and receipts is None:
        return Check("kernels", "not-run", "no kernel was named"), dict.fromkeys(SIDES, ())
    if expect is None or not isinstance(receipts, (tuple, list)) or len(receipts) != 2:
        raise InputError(
            "checking the kernels takes expect, and a folder of receipts for each side"
        )
    expectation = Expectation(expect)
    seen = dict(zip(SIDES, map(receipt_folders.read, receipts), strict=True))
    if Path(receipts[0]).expanduser().samefile(Path(receipts[1]).expanduser()):
        raise InputError(f"both sides' receipts are {receipts[0]}, which cannot tell them apart")
    return expectation.check(seen), {side: expectation.kernels(seen[side]) for side in SIDES}
