"""A saved baseline: writing a side's runs to a folder, and reading them back as the reference."""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotshoe.core import paths
from hotshoe.core.errors import InputError
from hotshoe.gate import files, manifest, versions
from hotshoe.gate.cases import Case, cases_of
from hotshoe.gate.images import picture
from hotshoe.gate.kernels import builds
from hotshoe.gate.metrics import Measures, Thresholds
from hotshoe.gate.report import SIDES, Check, LatentScore, Score
from hotshoe.gate.samples import SUMS, Excerpt
from hotshoe.gate.sides import Run, Side, within
from hotshoe.observe.folders import Folder
from hotshoe.observe.receipts import Receipt, Seen, without_geometry

_HEADS_KEPT, _COLUMNS_KEPT = 1, 2  # of an excerpt: a mask or a scale changes all of them


class Baseline:
    """The reference's side, read from a folder. Opening one checks all of its files."""

    name = SIDES[0]

    def __init__(self, folder: Folder) -> None:
        self.folder = paths.user_path(folder)
        self._manifest = manifest.read(self.folder)
        self.prompts = self._manifest.prompts
        self.seen: Seen = [
            (it.evidence, _receipt(it, module, calls))
            for it in self._manifest.kernels
            for module, calls in it.calls.items()
        ]
        outputs = {(it.seed, it.prompt): it for it in self._manifest.outputs}
        cases = cases_of(self._manifest.seeds, self.prompts)
        self._outputs = {case: outputs[case[:2]] for case in cases}
        self._read = {self.folder / manifest.NAME}
        self._runs = {case: self._read_run(case, it) for case, it in self._outputs.items()}
        self.notes = [
            f"{path} was not read: the baseline does not list it"
            for path in paths.listing(self.folder).files
            if files.is_named_as_output(path) and path not in self._read
        ]

    def select(self, seeds: Sequence[int] | None, prompts: Sequence[str] | None) -> list[Case]:
        """Return the cases with these seeds and prompts, where None stands for all that it has."""
        asked: dict[str, tuple[Any, Any]] = {
            "seed": (seeds, self._manifest.seeds),
            "prompt": (prompts, self.prompts),
        }
        for noun, (given, saved) in asked.items():
            if absent := [it for it in given or () if it not in saved]:
                has = f"its {noun}s are {_listed(saved)}" if saved else "it was saved without any"
                raise InputError(
                    f"the baseline {self.folder} has no {noun} {_listed(absent)}: {has}"
                )
            if unused := [it for it in saved if it not in (given or saved)]:
                self.notes += (f"the baseline's {noun} {it!r} was not asked for" for it in unused)
        cases = [it for it in self._runs if seeds is None or it.seed in seeds]
        return [it for it in cases if prompts is None or it.text in prompts]

    def check_fits(self, settings: Mapping[str, object] | None, thresholds: Thresholds) -> None:
        """Refuse, before anything runs, what this baseline could not be compared under."""
        saved = self._manifest.settings
        if saved is not None and settings is not None and saved != settings:
            names = [
                it for it in {**saved, **settings} if saved.get(it, ...) != settings.get(it, ...)
            ]
            before, now = (_spelled(it, names) for it in (saved, settings))
            raise InputError(
                f"the baseline {self.folder} was saved with {before}, and this run has {now}"
            )
        has_limit = thresholds.max_latent_error is not None
        if has_limit and any(run.latents is None for run in self._runs.values()):
            raise InputError(
                f"max_latent_error is set, and the baseline {self.folder} has no latents"
            )
        if not has_limit and not all(run.frames for run in self._runs.values()):
            raise InputError(
                f"the baseline {self.folder} has only latents, so set max_latent_error"
            )

    def run(self, case: Case) -> Run:
        return self._runs[case]

    def repeat(self, case: Case) -> Measures:
        """Return how close the side came to itself when it was saved."""
        images, latents = self._outputs[case].images, self._outputs[case].latents
        psnrs = (math.inf if it.repeat_psnr is None else it.repeat_psnr for it in images)
        scores = tuple(
            Score(case.seed, index, image.repeat_ssim, psnr, case.prompt)
            for index, (image, psnr) in enumerate(zip(images, psnrs, strict=True))
        )
        errors = [] if latents is None else [latents.repeat_error]
        return Measures(scores, tuple(LatentScore(case.seed, it, case.prompt) for it in errors))

    def calls(self) -> Check:
        sampled = self._manifest.sampled
        if sampled is None:
            return Check("calls", "not-run", "the reference could not be sampled when it was saved")
        share = within(sampled.share_of_tolerance, sampled.calls)
        return Check("calls", "passed", f"when it was saved, the reference was {share}")

    def changes(self, seen: Seen, about: Mapping[str, str]) -> dict[str, tuple[str, str]]:
        """Return each build, line of `about` and version that differs now, with both values."""
        recorded = self._manifest.versions
        pairs = (
            ("build of ", builds(self.seen), builds(seen)),
            ("", self._manifest.about, about),
            ("", recorded, versions.installed(recorded)),
        )
        return {
            f"{prefix}{name}": (value, now[name])
            for prefix, before, now in pairs
            for name, value in before.items()
            if now.get(name, value) != value
        }

    def _read_run(self, case: Case, output: manifest.Output) -> Run:
        frames, latents = [], None
        for index, image in enumerate(output.images):
            path = self._file(manifest.image_name(case, index))
            found = files.read_file(path).frames
            _check_digest(path, [it.pixels for it in found], image.sha256)
            frames += found
        if output.latents is not None:
            path = self._file(manifest.latents_name(case))
            latents, _ = files.read_latents(path)
            _check_digest(path, [latents], output.latents.sha256)
        first_calls = {
            name: list(map(self._excerpt, it)) for name, it in output.first_calls.items()
        }
        name = f"the baseline's output for {case.label}"
        return Run(name, case, frames, latents, self.seen, first_calls)

    def _file(self, name: str) -> Path:
        path = self.folder / name
        if not paths.is_regular_file(path):
            raise InputError(
                f"the baseline {self.folder} is incomplete: {name} is missing. "
                f"If it came from git, check that .gitignore lets *{path.suffix} in"
            )
        self._read.add(path)
        return path

    def _excerpt(self, rows: manifest.Rows) -> Excerpt:
        try:
            inputs = _decoded(rows.inputs, [3, 1 + SUMS])
            return Excerpt(rows.shapes, inputs, _decoded(rows.exact, rows.exact_shape))
        except ValueError as error:
            path = self.folder / manifest.NAME
            raise InputError(f"{path} is damaged in first_calls: {error}") from error


def write(
    folder: Path,
    side: Side,
    outputs: Sequence[tuple[Run, Measures]],
    settings: dict[str, Any] | None,
    about: dict[str, str],
) -> None:
    """Fill `folder` with runs of `side`. Each comes with its distance from its repeat."""
    sampled = None
    if side.calls().status == "passed":
        share = round(max(sample.excess for sample in side.samples), 3)
        sampled = manifest.Sampled(calls=len(side.samples), share_of_tolerance=share)
    cases = [run.case for run, _ in outputs]
    prompts = list(dict.fromkeys(it.text for it in cases if it.text is not None))
    contents = manifest.Manifest(
        version=manifest.VERSION,
        seeds=list(dict.fromkeys(it.seed for it in cases)),
        prompts=prompts,
        prompts_sha256=manifest.digest_of(prompts),
        settings=settings,
        about=about,
        versions=versions.in_use(),
        kernels=list(_kernels(side.seen)),
        sampled=sampled,
        outputs=[_write_run(folder, *output) for output in outputs],
    )
    manifest.write(folder, contents)


def _write_run(folder: Path, run: Run, repeat: Measures) -> manifest.Output:
    images, latents = [], None
    for frame, score in zip(run.frames, repeat.scores, strict=True):
        picture(frame.pixels).save(folder / manifest.image_name(run.case, score.index))
        psnr = None if math.isinf(score.psnr) else score.psnr
        digest = _digest(frame.pixels)
        images.append(manifest.Image(sha256=digest, repeat_ssim=score.ssim, repeat_psnr=psnr))
    if run.latents is not None:
        if not repeat.latents or math.isinf(repeat.latents[0].error):
            raise InputError(f"{run.name} has latents that its repeat lacks, or that are all zero")
        values = run.latents.double()  # NumPy has no bfloat16, and float32 holds it exactly
        values = values.float() if values.float().double().equal(values) else values
        np.save(folder / manifest.latents_name(run.case), values.contiguous().numpy())
        latents = manifest.Latents(sha256=_digest(values), repeat_error=repeat.latents[0].error)
    first_calls = {name: list(map(_rows, it)) for name, it in run.first_calls.items()}
    return manifest.Output(
        seed=run.case.seed,
        prompt=run.case.prompt,
        images=images,
        latents=latents,
        first_calls=first_calls,
        first_calls_sha256=manifest.digest_of_calls(first_calls),
    )


def _rows(excerpt: Excerpt) -> manifest.Rows:
    kept = excerpt.exact[:_HEADS_KEPT, :, :_COLUMNS_KEPT]
    return manifest.Rows(
        shapes=excerpt.shapes,
        inputs=_encoded(excerpt.inputs),
        exact=_encoded(kept),
        exact_shape=list(kept.shape),
    )


def _encoded(values: Tensor) -> str:
    return base64.b64encode(values.numpy().astype("<f8").tobytes()).decode()


def _decoded(text: str, shape: list[int]) -> Tensor:
    values = np.frombuffer(base64.b64decode(text), "<f8").reshape(shape)
    return torch.from_numpy(values.astype(np.float64))


def _kernels(seen: Seen) -> Iterator[manifest.Kernel]:
    groups: dict[tuple[str, str, bool, str], Counter[str]] = {}
    for evidence, it in seen:
        key = (it.provider, it.build, it.approximate, evidence)
        groups.setdefault(key, Counter())[it.module or ""] += it.calls
    for (provider, build, approximate, evidence), calls in groups.items():
        yield manifest.Kernel(
            provider=provider, build=build, approximate=approximate, evidence=evidence,
            calls=dict(+calls),
        )  # fmt: skip


def _receipt(kernel: manifest.Kernel, module: str, calls: int) -> Receipt:
    receipt = without_geometry(kernel.provider, kernel.build, calls, module or None)
    return replace(receipt, approximate=kernel.approximate)


def _digest(values: Tensor) -> str:
    array = values.numpy().astype("<f8" if values.is_floating_point() else "u1", copy=False)
    return hashlib.sha256(str(list(array.shape)).encode() + array.tobytes()).hexdigest()


def _check_digest(path: Path, found: list[Tensor], digest: str) -> None:
    if list(map(_digest, found)) != [digest]:
        raise InputError(
            f"{path} is damaged or was changed: its checksum is not the baseline's. "
            f"Restore it, or save the baseline again"
        )


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(repr, values))


def _spelled(settings: Mapping[str, object], names: Sequence[str]) -> str:
    return ", ".join(f"{it}={settings[it]!r}" if it in settings else f"no {it}" for it in names)
