"""`hotshoe gate` and `hotshoe compare`."""

import contextlib
import enum
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotshoe import gate as library
from hotshoe.cli.output import JsonFlag, print_json, print_table
from hotshoe.core.errors import InputError
from hotshoe.core.paths import user_path

if TYPE_CHECKING:
    from hotshoe.gate import Report

_SCORES_SHOWN = 20
_NO_KERNEL = "none"  # for --against

MinSsim = Annotated[float, typer.Option(help="The SSIM that the worst image must reach.")]
MinPsnr = Annotated[float | None, typer.Option(help="The PSNR in dB that every image must reach.")]
MaxLatentError = Annotated[
    float | None, typer.Option(help="A limit on the final latents' relative L2 error.")
]
Page = Annotated[Path | None, typer.Option("--report", help="Write an HTML page to this file.")]


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def gate(
    model: Annotated[str, typer.Argument(help="A diffusers pipeline: a Hub name or a folder.")],
    backend: Annotated[str, typer.Option(help="The attached side's provider.")],
    against: Annotated[
        str | None,
        typer.Option(help="The reference's kernel; --backend if absent. none leaves it unproved."),
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Each prompt is run with each seed.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Denoising steps.")] = 20,
    size: Annotated[str | None, typer.Option(help="512, or width by height: 768x512.")] = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="If absent: float32 on a CPU, and bfloat16 elsewhere.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:1, ...; the accelerator if absent.")
    ] = None,
    seeds: Annotated[
        str | None, typer.Option(help="Separated by commas; 0,1,2 or the baseline's if absent.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. A component that stays on torch's SDPA on both sides."),
    ] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. Another argument of the pipeline: guidance_scale=4."),
    ] = None,
    latents_only: Annotated[
        bool, typer.Option("--latents-only", help="Compare the latents, and decode no image.")
    ] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="DIR", help="Take this baseline for the reference.")
    ] = None,
    save_baseline: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Save the attached side, or with --against the stock."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let --save-baseline replace a baseline.")
    ] = False,
    min_ssim: MinSsim = 0.94,
    min_psnr: MinPsnr = None,
    max_latent_error: MaxLatentError = None,
    page: Page = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a diffusers pipeline attached, against stock or a baseline, and prove the kernels."""
    numbers = None if seeds is None else _seeds(seeds)
    lengths = _size(size)
    arguments = {"num_inference_steps": steps, **lengths, **dict(map(_argument, arg or []))}
    reference = _reference(against, backend)
    is_saving = save_baseline is not None
    if is_saving and baseline is not None:
        raise InputError("give --baseline or --save-baseline, and not both")
    if is_saving and reference is None:
        raise InputError("a baseline must prove its kernel, so --against cannot be none")
    if overwrite and not is_saving:
        raise InputError("--overwrite goes with --save-baseline")
    if latents_only and max_latent_error is None and not is_saving:
        raise InputError("--latents-only needs a limit: give --max-latent-error")
    _check_writable(page)
    run = library.run  # this comes first, since it reports a missing extra properly
    from hotshoe.core.devices import checked_device
    from hotshoe.gate import cases, images, kernels, metrics, pipelines, storage
    from hotshoe.gate.baseline import Baseline

    # Loading can take minutes, so whatever can be refused is refused before it.
    thresholds = metrics.Thresholds(min_ssim, min_psnr, max_latent_error)
    if lengths:
        images.check_size(lengths["width"], lengths["height"], "--size")
    kernels.Expectation((reference, backend))
    runs_stock = baseline is None and not (is_saving and against is None)
    if runs_stock and reference is not None:
        pipelines.stock_name(reference)
    settings, prompts = None, prompt or None
    if is_saving or baseline is not None:
        form = {"output_type": "latent"} if latents_only else {}
        settings = cases.checked_fields("--arg", arguments | form)
    if save_baseline is not None:
        storage.checked_target(user_path(save_baseline), overwrite)
    if baseline is not None:
        saved = Baseline(baseline)
        saved.select(numbers, prompts)
        saved.check_fits(settings, thresholds)
        prompts = prompts or saved.prompts or None
    device = checked_device(device)
    precision = dtype.value if dtype else "float32" if device == "cpu" else "bfloat16"
    about = {"model": model, **arguments, "dtype": precision, "device": device}
    with contextlib.redirect_stdout(sys.stderr):  # a pipeline may print
        _progress(f"loading {model}")
        sides = pipelines.Sides(
            pipelines.load(model, precision, device), backend, reference, arguments, skip or [],
            prompted=bool(prompts), latents_only=latents_only, runs_stock=runs_stock,
        )  # fmt: skip
        options: dict[str, Any] = dict(
            expect=sides.expect, seeds=numbers or cases.SEEDS, prompts=prompts, settings=settings,
            about=about, progress=_progress, **asdict(thresholds),
        )  # fmt: skip
        if save_baseline is None:
            report = run(baseline or sides.stock, sides.attached, **options)
        else:
            side = sides.stock if runs_stock else sides.attached
            try:
                report = library.save_baseline(side, save_baseline, overwrite=overwrite, **options)
            except library.NotSavedError as error:
                report = error.report
    if len(report.prompts) == 1:
        report.about["prompt"] = report.prompts[0]
    _finish(report, page, as_json)


def compare(
    a: Annotated[Path, typer.Argument(help="The reference: an image, video, array or folder.")],
    b: Annotated[Path, typer.Argument(help="The candidate. Files pair by name, in any format.")],
    expect: Annotated[
        str | None, typer.Option(help="The provider that the receipts must show.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="A's provider, if it is meant to differ from B's.")
    ] = None,
    receipts_a: Annotated[
        Path | None, typer.Option(help="A's HOTSHOE_RECEIPTS folder. Without it, only B is proved.")
    ] = None,
    receipts_b: Annotated[Path | None, typer.Option(help="B's HOTSHOE_RECEIPTS folder.")] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="Repeatable. A component that ran on torch's SDPA.")
    ] = None,
    min_ssim: MinSsim = 0.94,
    min_psnr: MinPsnr = None,
    max_latent_error: MaxLatentError = None,
    page: Page = None,
    as_json: JsonFlag = False,
) -> None:
    """Score saved outputs, and check the kernels in the receipts of their runs."""
    _check_writable(page)
    score = library.compare  # this comes first, since it reports a missing extra properly
    from hotshoe.gate.kernels import expect_of

    receipts, expected = None, None
    if expect and receipts_b:
        reference = _reference(against, expect) if receipts_a or against else None
        if reference is not None and receipts_a is None:
            raise InputError(f"proving that A ran {reference} takes --receipts-a")
        receipts, expected = (receipts_a, receipts_b), expect_of(reference, expect, skip or [])
    elif any(it is not None for it in (expect, against, receipts_a, receipts_b, skip or None)):
        raise InputError(
            "checking the kernels takes --expect, --receipts-a and --receipts-b; "
            "leave out --receipts-a to prove B alone"
        )
    report = score(
        a, b, expect=expected, receipts=receipts, min_ssim=min_ssim, min_psnr=min_psnr,
        max_latent_error=max_latent_error, progress=_progress if user_path(a).is_dir() else None,
    )  # fmt: skip
    _finish(report, page, as_json)


def _reference(against: str | None, candidate: str) -> str | None:
    """Return the kernel that the reference must prove, if any."""
    return None if (against or "").lower() == _NO_KERNEL else against or candidate


def _finish(report: "Report", page: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(**report.to_dict())
    else:
        _print(report)
    if page is not None:
        report.save_html(page)
    raise typer.Exit(0 if report.passed else 1)


def _print(report: "Report") -> None:
    from hotshoe.gate.report import ONE_SIDED, rank, shortened

    kernels = [
        [side, it.component or "", it.provider, it.build, str(it.calls), it.evidence]
        for side, found in report.kernels.items()
        for it in found
    ]
    _table(["side", "component", "provider", "build", "calls", "evidence"], kernels)
    _table(["prompt", "text"], [[str(number), it] for number, it in enumerate(report.prompts)])
    worst = set(sorted(report.scores, key=rank)[:_SCORES_SHOWN])
    scores = [[it.label, f"{it.ssim:.4f}", f"{it.psnr:.2f}"] for it in report.scores if it in worst]
    if hidden := len(report.scores) - len(scores):
        scores.append([f"and {hidden} no worse", "", ""])
    _table(["image", "SSIM", "PSNR"], scores)
    if not scores:
        _table(["latents", "error"], [[it.label, f"{it.error:.2g}"] for it in report.latent_scores])
    _table(["changed", "baseline", "now"], [[name, *it] for name, it in report.changes.items()])
    _table(["check", "status", "detail"], [[it.name, it.status, it.detail] for it in report.checks])
    _table(["not compared"], [[note] for note in shortened(report.not_compared)])
    remarks = [ONE_SIDED] if report.one_sided else []
    remarks += [f"not run: {', '.join(report.not_run)}"] if report.not_run else []
    typer.echo(f"verdict: {report.verdict}" + (f" ({'; '.join(remarks)})" if remarks else ""))
    if "candidate" not in report.kernels:
        saved = "the baseline was saved" if report.passed else "nothing was saved"
        typer.echo(_printable(f"{saved} to {report.baseline}"))


def _table(columns: list[str], rows: list[list[str]]) -> None:
    if rows:
        print_table(columns, ([_printable(cell) for cell in row] for row in rows))
        typer.echo()


def _progress(line: str) -> None:
    typer.echo(_printable(line), err=True)


def _printable(text: str) -> str:
    """Escape control characters and undecodable bytes, which a file's name may hold."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def _seeds(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(re.fullmatch("[0-9]{1,19}", part) for part in parts):
        raise InputError(f"--seeds takes whole numbers such as 0,1,2, got {text!r:.80}")
    return [int(part) for part in parts]


def _size(text: str | None) -> dict[str, int]:
    if text is None:
        return {}
    found = re.fullmatch(r"\s*([1-9][0-9]{0,5})(?:\s*[xX\u00d7*]\s*([1-9][0-9]{0,5}))?\s*", text)
    if found is None:
        raise InputError(f"--size takes 512, or width by height as in 768x512, got {text!r:.80}")
    return {"width": int(found[1]), "height": int(found[2] or found[1])}


def _argument(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise InputError(f"--arg takes name=value, got {text!r:.80}")
    try:
        return name, json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(value, value)
        )
    except ValueError:
        return name, value


def _check_writable(page: Path | None) -> None:
    if page is None:
        return
    page = user_path(page)
    if page.is_dir() or not page.parent.is_dir():
        raise InputError(f"--report must name a file in a folder that exists, got {page}")
    if page.exists() and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report would overwrite {page}, which is not an HTML page")
