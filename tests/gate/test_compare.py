"""`hotshoe compare`, the files that people save, and the report's page."""

import base64
import io
import json
import struct
import zlib
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hotshoe
from gate_sides import attached, command, prompted
from hotshoe import gate

COLOUR = Image.fromarray(np.random.default_rng(0).integers(0, 5, (24, 40, 3), np.uint8) * 60)
GREY = COLOUR.convert("L")
ORIENTATION = 0x0112


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side in "ab":
        (tmp_path / side).mkdir()
        COLOUR.save(f"{side}/one.png")


@pytest.fixture
def compare(capsys):
    return partial(command, capsys, "compare")


def png(width, height, depth, rows):
    """An RGB PNG, since Pillow writes none of 16 bits."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = (
        b"IHDR" + header,
        b"IDAT" + zlib.compress(b"".join(b"\0" + it for it in rows)),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def turned(image, form, **options):
    """As a phone held upright saves it."""
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), form, exif=exif, **options)


def wide(image):
    return np.asarray(image).astype(np.uint16) * 257


SAVED = {
    "opaque alpha": (COLOUR, encoded(COLOUR.convert("RGBA"))),
    "palette": (COLOUR, encoded(COLOUR.quantize(125))),
    "grey": (GREY, encoded(GREY)),
    "grey with alpha": (GREY, encoded(GREY.convert("LA"))),
    "one bit": (GREY.convert("1"), encoded(GREY.convert("1"))),
    "16-bit grey": (GREY, encoded(Image.fromarray(wide(GREY)))),
    "16-bit grey TIFF": (GREY, encoded(Image.fromarray(wide(GREY)), "TIFF")),
    "16-bit colour": (COLOUR, png(40, 24, 16, [it.tobytes() for it in wide(COLOUR)])),
    "turned PNG": (COLOUR, turned(COLOUR, "PNG")),
    "turned WebP": (COLOUR, turned(COLOUR, "WEBP", lossless=True)),
    "turned TIFF": (COLOUR, turned(COLOUR, "TIFF")),
    "BMP": (COLOUR, encoded(COLOUR, "BMP")),
    "GIF": (COLOUR, encoded(COLOUR.quantize(125), "GIF")),
}


@pytest.mark.parametrize(("clean", "content"), SAVED.values(), ids=SAVED)
def test_a_file_scores_as_the_clean_one_whatever_its_suffix(tmp_path, clean, content):
    clean.convert("RGB").save("a/one.png")
    (tmp_path / "b/one.png").write_bytes(content)
    assert gate.compare("a", "b").worst.psnr == float("inf")


def test_a_turned_jpeg_scores_as_the_upright_one(tmp_path):
    (tmp_path / "turned.JPG").write_bytes(turned(COLOUR, "JPEG", quality=100, subsampling=0))
    assert gate.compare("a/one.png", "turned.JPG").worst.ssim > 0.999


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF"])
def test_every_frame_of_an_animation_counts(tmp_path, form):
    for side, last in (("a", COLOUR), ("b", GREY.convert("RGB"))):
        frames = dict(save_all=True, append_images=[COLOUR.rotate(180), last], lossless=True)
        (tmp_path / side / "one.png").write_bytes(encoded(COLOUR, form, **frames))
    report = gate.compare("a", "b")
    assert [it.ssim == 1 for it in report.scores] == [True, True, False]


def see_through():
    image = COLOUR.convert("RGBA")
    image.putpixel((0, 0), (0, 0, 0, 0))
    return image


REFUSED = {
    "transparent pixels": encoded(see_through()),
    "mode CMYK": encoded(COLOUR.convert("CMYK"), "JPEG"),
    "is 24x40": encoded(COLOUR.transpose(Image.Transpose.ROTATE_90)),
    "is empty": b"",
    "truncated": encoded(COLOUR)[:200],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "is none of PNG": b"<html>Sign in</html>",
    "4097x4096, over the limit of 16,777,216 pixels": png(4097, 4096, 8, []),
    "is over the limit": png(10**5, 10**5, 8, []),
}


@pytest.mark.parametrize("words", REFUSED)
def test_any_other_file_is_refused_with_its_name_and_the_cause(tmp_path, compare, words):
    (tmp_path / "b/one.png").write_bytes(REFUSED[words])
    status, out, error = compare("a", "b")
    assert (status, out) == (2, "")
    assert words in error
    assert "b/one.png" in error


def test_folders_pair_by_path_across_formats(tmp_path, compare):
    for side, name in (("a", "caf\u00e9.png"), ("b", "cafe\u0301.BMP")):
        (tmp_path / side / "more").mkdir()
        COLOUR.save(f"{side}/more/{name}")
    for litter in ("a/._one.png", "a/.DS_Store", "b/prompts.txt"):
        (tmp_path / litter).touch()
    status, out, _ = compare("a", "b", "--json")
    report = json.loads(out)
    assert (status, report["version"], report["verdict"]) == (0, 1, "pass")
    assert [it["source"] for it in report["scores"]] == ["more/caf\u00e9.png", "one.png"]
    assert [it["name"] for it in report["checks"] if it["status"] != "not-run"] == ["images"]
    assert "1 other file not read" in out


@pytest.mark.parametrize(
    ("extra", "arguments", "words"),
    [
        ("a/two.png", "a b", "a/two.png has no partner in b"),
        ("b/two.png", "a b", "b/two.png has no partner in a"),
        ("b/one.jpg", "a b", "the same partner"),
        ("b/two.ppm", "a b", "b/two.ppm has no partner in a"),
        ("c.png", "a c.png", "not one of each"),
        ("c.png", "a d", "no file or folder d"),
        ("c.png", "a a", "with itself"),
        ("c.png", "a/one.png b/../a/one.png", "with itself"),
        ("c.png", "a b --expect cpu", "--receipts-a and --receipts-b"),
        ("c.png", "a b --expect cpu --receipts-a a --receipts-b a", "cannot tell them apart"),
        ("c.png", "a b --expect cpu --receipts-a a --receipts-b d", "d is not a folder"),
        ("c.png", "a b --min-ssim 94", "from 0 to 1"),
        ("c.png", "a b --report c.png", "would overwrite c.png"),
        ("c.png", "a b --report d/page.html", "a folder that exists"),
    ],
)
def test_wrong_usage(compare, extra, arguments, words):
    COLOUR.save(extra)
    status, _, error = compare(*arguments.split())
    assert status == 2
    assert words in error


def test_drift_exits_with_1_and_names_the_file(compare):
    GREY.save("b/one.png")
    status, out, _ = compare("a", "b")
    assert status == 1
    assert "under 0.94, at one.png" in out
    assert "verdict: drift (not run: kernels, noise, latents, calls, sensitivity)" in out


@pytest.mark.parametrize(
    ("backends", "options", "verdict"),
    [
        (["cpu", "cpu"], "--expect cpu", "pass"),
        (["cpu", "cpu"], "--expect fa3-hub", "wrong-kernel"),
        (["torch-sdpa", "cpu"], "--expect cpu", "wrong-kernel"),
        (["torch-sdpa", "cpu"], "--expect cpu --against TORCH_SDPA", "pass"),
        (["cpu"], "--expect cpu", "wrong-kernel"),
    ],
)
def test_receipts_prove_the_kernels(monkeypatch, compare, backends, options, verdict):
    monkeypatch.setattr("hotshoe.observe.files._SECONDS_TO_SETTLE", 0.01)
    for folder, backend in zip("ab", backends, strict=False):
        monkeypatch.setenv("HOTSHOE_RECEIPTS", str(Path(folder).absolute()))
        hotshoe.attention(*torch.ones(3, 1, 2, 1, 8), backend=backend)
    _, out, _ = compare("a", "b", "--receipts-a", "a", "--receipts-b", "b", *options.split())
    assert f"verdict: {verdict} " in out


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--expect cpu", 0, "verdict: pass (only the candidate's kernel was checked; "),
        ("--expect cpu --against none --skip vae", 0, "the reference's kernel is not proved"),
        ("--expect cpu --against none --receipts-a a", 0, "verdict: pass (only the candidate's"),
        ("--expect fa3-hub", 1, "the candidate ran cpu"),
        ("--expect cpu --against cpu", 2, "takes --receipts-a"),
    ],
)
def test_the_candidates_receipts_prove_it_alone(monkeypatch, compare, options, status, words):
    monkeypatch.setattr("hotshoe.observe.files._SECONDS_TO_SETTLE", 0.01)
    monkeypatch.setenv("HOTSHOE_RECEIPTS", str(Path("b").absolute()))
    hotshoe.attention(*torch.ones(3, 1, 2, 1, 8), backend="cpu")
    found, out, error = compare("a", "b", "--receipts-b", "b", *options.split())
    assert (found, words in out + error) == (status, True), out + error


@pytest.mark.parametrize(
    ("expect", "receipts"),
    [("cpu", (None, "b")), ((None, "cpu"), ("a", None)), (None, (None, "b"))],
)
def test_a_side_that_must_be_proved_needs_receipts(expect, receipts):
    with pytest.raises(hotshoe.InputError, match="checking the kernels takes"):
        gate.compare("a", "b", expect=expect, receipts=receipts)


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"version": 2}', '{"version": 1}', '{"version": 1, "receipts": [{"calls": 1}]}'],
)
def test_damaged_receipts_are_an_error(tmp_path, text):
    (tmp_path / "a/receipts-1-0.json").write_text(text)
    with pytest.raises(hotshoe.InputError, match=r"receipts-1-0\.json cannot be read"):
        gate.compare("a", "b", expect="cpu", receipts=("a", "b"))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def test_the_page_holds_its_images_and_keeps_text_as_text(tmp_path):
    name, prompt = (
        '<svg onload="a()">{{ 7 * 7 }}\udcff.png',
        "</small><script>b()</script> & \u732b",
    )
    changed = COLOUR.copy()
    changed.putpixel((7, 3), (255, 255, 255))
    COLOUR.save(f"a/{name}")
    changed.save(f"b/{name}")
    report = gate.compare("a", "b")
    report.about["prompt"] = prompt
    report.save_html("page.html")
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"svg", "script", "link"}
    assert name[:-5] in page.text
    assert prompt in page.text
    contents = (
        base64.b64decode(it.removeprefix("data:image/png;base64,")) for it in page.addresses
    )
    reference, candidate, difference, *others = (Image.open(io.BytesIO(it)) for it in contents)
    assert (reference.tobytes(), candidate.tobytes()) == (COLOUR.tobytes(), changed.tobytes())
    assert difference.getbbox() == (7, 3, 8, 4)
    assert len(others) == 3


def test_the_pages_of_a_baseline_keep_text_as_text(tmp_path):
    texts = [f"<script>{it}()</script> {{{{ 7 * 7 }}}} &amp;" for it in "abcde"]
    folder, prompt, name, before, now = (it.replace("/", "") for it in texts)
    side = prompted(attached("cpu"))
    options = dict(expect="cpu", seeds=[0], prompts=[prompt])
    gate.save_baseline(side, folder, about={name: before}, **options).save_html("saved.html")
    gate.run(folder, side, about={name: now}, **options).save_html("used.html")
    for page in (Page(tmp_path / "saved.html"), Page(tmp_path / "used.html")):
        assert "script" not in page.tags
        assert all(it in page.text for it in (folder, prompt, name, before))


def test_a_name_cannot_steer_the_terminal(compare):
    for side in "ab":
        COLOUR.save(f"{side}/\x1b[2J[red]\udcff.png")
    status, out, error = compare("a", "b")
    assert status == 0
    assert r"\x1b[2J[red]\udcff.png" in out
    assert "\x1b" not in out + error
