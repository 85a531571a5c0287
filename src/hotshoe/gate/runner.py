"""`gate.run` and `gate.save_baseline`: from their arguments to a report."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hotshoe.core.errors import InputError
from hotshoe.core.paths import user_path
from hotshoe.core.validation import shown
from hotshoe.gate import baseline, storage
from hotshoe.gate.baseline import Baseline
from hotshoe.gate.cases import SEEDS, cases_of, checked_fields, checked_prompts, checked_seeds
from hotshoe.gate.checks import Gate, RepeatGate
from hotshoe.gate.kernels import Expect, Expectation
from hotshoe.gate.metrics import Thresholds
from hotshoe.gate.report import SIDES, NotSavedError, Report
from hotshoe.gate.sides import Side
from hotshoe.observe.folders import Folder


def run(
    reference: Callable[..., object] | Folder,
    candidate: Callable[..., object],
    *,
    expect: Expect,
    seeds: Iterable[int] = SEEDS,
    min_ssim: float = 0.94,
    min_psnr: float | None = None,
    max_latent_error: float | None = None,
    receipts: Folder | Sequence[Folder | None] | None = None,
    progress: Callable[[str], object] | None = None,
    prompts: Iterable[str] | None = None,
    settings: Mapping[str, object] | None = None,
    about: Mapping[str, object] | None = None,
) -> Report:
    """Compare the outputs of two functions of a seed, and prove which kernels made them.

    With `prompts`, the functions take a seed and a prompt. The reference may be the folder of a
    baseline: its seeds and prompts are then the default, and `settings` must be its own.

    `expect` is the provider that both must run, a pair (reference, candidate), or a mapping from
    components' paths to either, where "" is the rest. A pair (None, name) proves the candidate
    alone. `receipts` is the HOTSHOE_RECEIPTS folder of a server that is already running, or a pair
    of them. `progress` gets a line before each run. An error that a side raises is passed on.
    """
    expected = Expectation(expect, has_baseline=isinstance(reference, (str, os.PathLike)))
    thresholds = Thresholds(min_ssim, min_psnr, max_latent_error)
    numbers, texts, folders = checked_seeds(seeds), checked_prompts(prompts), _folders(receipts)
    fixed, lines = checked_fields("settings", settings), _lines(about)
    first: Side | Baseline
    if isinstance(reference, (str, os.PathLike)):
        first = Baseline(reference)
        cases = first.select(None if seeds is SEEDS else numbers, texts or None)
        first.check_fits(None if settings is None else fixed, thresholds)
        texts = first.prompts
    else:
        cases = cases_of(numbers, texts)
        first = Side(SIDES[0], reference, cases[0], expected, folders[0], progress)
    second = Side(SIDES[1], candidate, cases[0], expected, folders[1], progress)
    report = Gate((first, second), expected, thresholds, cases).report()
    report = replace(report, prompts=tuple(texts), about=lines | _lines(fixed))
    if isinstance(first, Side):
        return report
    return replace(report, baseline=str(first.folder), changes=first.changes(second.seen, lines))


def save_baseline(
    side: Callable[..., object],
    folder: Folder,
    *,
    expect: Expect,
    seeds: Iterable[int] = SEEDS,
    overwrite: bool = False,
    min_ssim: float = 0.94,
    min_psnr: float | None = None,
    max_latent_error: float | None = None,
    receipts: Folder | None = None,
    progress: Callable[[str], object] | None = None,
    prompts: Iterable[str] | None = None,
    settings: Mapping[str, object] | None = None,
    about: Mapping[str, object] | None = None,
) -> Report:
    """Save the outputs of `side` as a folder that `run` takes for its reference.

    The side makes each output twice. If it runs another kernel than `expect`, misses a threshold
    against itself or gets a sampled call wrong, this raises `NotSavedError` and writes nothing.
    An earlier baseline is replaced only with `overwrite`. The other arguments are as in `run`.
    """
    expected = Expectation(expect)
    if expected.is_one_sided:
        raise InputError("a baseline must prove its kernel, so expect cannot name None for it")
    if not isinstance(overwrite, bool):
        raise InputError(f"overwrite must be True or False, got {shown(overwrite)}")
    thresholds = Thresholds(min_ssim, min_psnr, max_latent_error)
    texts = checked_prompts(prompts)
    cases = cases_of(checked_seeds(seeds), texts)
    fixed, lines = checked_fields("settings", settings), _lines(about)
    path = user_path(folder)
    target = storage.checked_target(path, overwrite)
    reference = Side(SIDES[0], side, cases[0], expected, _folders(receipts)[0], progress)
    gate = RepeatGate([reference], expected, thresholds, cases)
    report = replace(
        gate.report(), prompts=tuple(texts), about=lines | _lines(fixed), baseline=str(path)
    )
    if not report.passed:
        raise NotSavedError(report)
    outputs = [(gate.runs[case][0], gate.measures[case]) for case in cases]
    with storage.drafted(target, overwrite) as draft:
        baseline.write(draft, reference, outputs, None if settings is None else fixed, lines)
    return report


def _lines(about: object) -> dict[str, str]:
    if about is not None and not isinstance(about, Mapping):
        raise InputError(f"about must be a mapping, got {shown(about)}")
    return {str(name): str(value) for name, value in (about or {}).items()}


def _folders(receipts: Any) -> Sequence[Folder | None]:
    pair = receipts if isinstance(receipts, (tuple, list)) else (receipts, receipts)
    if len(pair) != 2 or not all(it is None or isinstance(it, (str, os.PathLike)) for it in pair):
        raise InputError(f"receipts must be a folder or a pair of them, got {shown(receipts)}")
    for folder in pair:
        if folder is not None:
            user_path(folder)  # an unusable path is refused before either side runs
    return pair
