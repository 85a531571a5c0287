"""`hotshoe gate` and `hotshoe compare`."""

import contextlib
import enum
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotshoe import gate as library
from hotshoe.cli.output import JsonFlag, print_json, print_table
from hotshoe.core.errors import InputError
from hotshoe.core.paths import user_path

if TYPE_CHECKING:
    from hotshoe.gate import Report

_SCORES_SHOWN = 20

MinSsim = Annotated[float, typer.Option(help="The SSIM that the worst image must reach.")]
MinPsnr = Annotated[float | None, typer.Option(help="The PSNR in dB that every image must reach.")]
Page = Annotated[Path | None, typer.Option("--report", help="Write an HTML page to this file.")]


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def gate(
    model: Annotated[str, typer.Argument(help="A diffusers pipeline: a Hub name or a folder.")],
    backend: Annotated[str, typer.Option(help="The attached side's provider.")],
    against: Annotated[
        str | None, typer.Option(help="The stock side's kernel; --backend if absent.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The prompt, if one is needed.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Denoising steps.")] = 20,
    size: Annotated[str | None, typer.Option(help="512, or width by height: 768x512.")] = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="If absent: float32 on a CPU, and bfloat16 elsewhere.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:1, ...; the accelerator if absent.")
    ] = None,
    seeds: Annotated[str, typer.Option(help="The seeds, separated by commas.")] = "0,1,2",
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. A component that stays on torch's SDPA on both sides."),
    ] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. Another argument of the pipeline: guidance_scale=4."),
    ] = None,
    min_ssim: MinSsim = 0.94,
    min_psnr: MinPsnr = None,
    max_latent_error: Annotated[
        float | None, typer.Option(help="A limit on the final latents' relative L2 error.")
    ] = None,
    page: Page = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a diffusers pipeline stock and attached, and prove which kernels were compared."""
    numbers = _seeds(seeds)
    lengths = _size(size)
    arguments = {"num_inference_steps": steps, **lengths, **dict(map(_argument, arg or []))}
    if prompt is not None:
        arguments["prompt"] = prompt
    _check_writable(page)
    run = library.run  # this comes first, since it reports a missing extra properly
    from hotshoe.core.devices import checked_device
    from hotshoe.gate import images, metrics, pipelines
    from hotshoe.observe.expectation import single_name

    # Loading can take minutes, so whatever can be refused is refused before it.
    metrics.Thresholds(min_ssim, min_psnr, max_latent_error)
    if lengths:
        images.check_size(lengths["width"], lengths["height"], "--size")
    single_name(backend)
    pipelines.stock_name(against or backend)
    device = checked_device(device)
    precision = dtype.value if dtype else "float32" if device == "cpu" else "bfloat16"
    with contextlib.redirect_stdout(sys.stderr):  # a pipeline may print
        _progress(f"loading {model}")
        pipeline = pipelines.load(model, precision, device)
        sides = pipelines.Sides(pipeline, backend, against or backend, arguments, skip or [])
        report = run(
            sides.stock, sides.attached, expect=sides.expect, seeds=numbers, min_ssim=min_ssim,
            min_psnr=min_psnr, max_latent_error=max_latent_error, progress=_progress,
        )  # fmt: skip
    about = {"model": model, **arguments, "dtype": precision, "device": device}
    report.about.update({name: str(value) for name, value in about.items()})
    _finish(report, page, as_json)


def compare(
    a: Annotated[Path, typer.Argument(help="The reference: an image, or a folder of them.")],
    b: Annotated[Path, typer.Argument(help="The candidate. Files pair by name, in any format.")],
    expect: Annotated[
        str | None, typer.Option(help="The provider that both sides' receipts must show.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="A's provider, if it is meant to differ from B's.")
    ] = None,
    receipts_a: Annotated[Path | None, typer.Option(help="A's HOTSHOE_RECEIPTS folder.")] = None,
    receipts_b: Annotated[Path | None, typer.Option(help="B's HOTSHOE_RECEIPTS folder.")] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="Repeatable. A component that ran on torch's SDPA.")
    ] = None,
    min_ssim: MinSsim = 0.94,
    min_psnr: MinPsnr = None,
    page: Page = None,
    as_json: JsonFlag = False,
) -> None:
    """Score saved images, and check the kernels in the receipts of their runs."""
    receipts, expected = None, None
    if expect and receipts_a and receipts_b:
        receipts = (receipts_a, receipts_b)
        names = expect if against in (None, expect) else (str(against), expect)
        expected = {"": names, **dict.fromkeys(skip or [], "torch-sdpa")}
    elif any(it is not None for it in (expect, against, receipts_a, receipts_b, skip or None)):
        raise InputError("checking the kernels takes --expect, --receipts-a and --receipts-b")
    _check_writable(page)
    report = library.compare(
        a, b, expect=expected, receipts=receipts, min_ssim=min_ssim, min_psnr=min_psnr,
        progress=_progress if user_path(a).is_dir() else None,
    )  # fmt: skip
    _finish(report, page, as_json)


def _finish(report: "Report", page: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(**report.to_dict())
    else:
        _print(report)
    if page is not None:
        report.save_html(page)
    raise typer.Exit(0 if report.passed else 1)


def _print(report: "Report") -> None:
    from hotshoe.gate.report import rank, shortened

    kernels = [
        [side, it.component or "", it.provider, it.build, str(it.calls), it.evidence]
        for side, found in report.kernels.items()
        for it in found
    ]
    if kernels:
        _table(["side", "component", "provider", "build", "calls", "evidence"], kernels)
    worst = set(sorted(report.scores, key=rank)[:_SCORES_SHOWN])
    scores = [[it.label, f"{it.ssim:.4f}", f"{it.psnr:.2f}"] for it in report.scores if it in worst]
    if hidden := len(report.scores) - len(scores):
        scores.append([f"and {hidden} no worse", "", ""])
    _table(["image", "SSIM", "PSNR"], scores)
    _table(["check", "status", "detail"], [[it.name, it.status, it.detail] for it in report.checks])
    if report.not_compared:
        _table(["not compared"], [[note] for note in shortened(report.not_compared)])
    not_run = f" (not run: {', '.join(report.not_run)})" if report.not_run else ""
    typer.echo(f"verdict: {report.verdict}{not_run}")


def _table(columns: list[str], rows: list[list[str]]) -> None:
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
