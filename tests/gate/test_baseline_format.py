"""A committed baseline keeps opening, whatever git and editors do to it, or says why not."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hotshoe
from gate_sides import attached, prompted, with_latents
from hotshoe import gate

VERSION_1 = Path(__file__).parent / "data/baseline-1"  # never save this one again
MANIFEST = Path("golden/hotshoe-baseline.json")
IMAGE = Path("golden/prompt-1-seed-3-image-000.png")
LATENTS = Path("golden/prompt-1-seed-3-latents.npy")


@pytest.fixture(autouse=True)
def _with_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(VERSION_1, "golden")


def check_it_passes(folder="golden"):
    side = prompted(with_latents(attached("cpu")))
    report = gate.run(folder, side, expect="cpu", max_latent_error=1e-3, settings={"scale": 4.0})
    assert (report.verdict, report.not_run, report.not_compared) == ("pass", (), ()), report
    assert "not compared" not in str(report)  # its first calls are still understood
    assert report.prompts == ("a cat", "un caf\u00e9\n\u732b")
    assert [it.label for it in report.scores] == ["prompt 0, seed 3", "prompt 1, seed 3"]


def test_version_1_opens():
    check_it_passes()


def with_short_numbers(text):
    """JavaScript's formatters write 4.0 as 4."""
    return json.loads(text, parse_float=lambda it: float(it) if float(it) % 1 else int(float(it)))


REWRITTEN = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell's UTF-16": lambda text: text.encode("utf-16"),
    "one line": lambda text: json.dumps(with_short_numbers(text)).encode(),
    "sorted, with tabs and no escapes": lambda text: json.dumps(
        json.loads(text), sort_keys=True, indent="\t", ensure_ascii=False
    ).encode(),
    "a field from a later release": lambda text: text.replace("{", '{"new": 1,', 1).encode(),
}


@pytest.mark.parametrize("rewrite", REWRITTEN.values(), ids=REWRITTEN)
def test_an_editor_may_rewrite_the_json(rewrite):
    MANIFEST.write_bytes(rewrite(MANIFEST.read_text()))
    check_it_passes()


def test_an_optimiser_may_rewrite_the_images():
    Image.open(IMAGE).convert("RGBA").save(IMAGE, compress_level=0)
    check_it_passes()


@pytest.mark.parametrize("attributes", ["", "* text=auto", "* text eol=crlf"])
def test_it_survives_a_checkout_as_on_windows(attributes):
    def git(line):
        options = "-c core.autocrlf=true -c core.safecrlf=false -c user.name=a -c user.email=a@b"
        subprocess.run(["git", *options.split(), *line.split()], check=True, capture_output=True)

    shutil.rmtree("golden")
    side = prompted(with_latents(attached("cpu")))
    gate.save_baseline(
        side, "golden", expect="cpu", seeds=[3], prompts=["a cat", "un caf\u00e9\n\u732b"]
    )
    Path(".gitattributes").write_text(attributes)
    for line in ("init", "add .", "commit -m golden", "clone . clone"):
        git(line)
    assert b"\r\n" in Path("clone", MANIFEST).read_bytes()
    check_it_passes("clone/golden")


def edited(change):
    def edit():
        document = json.loads(MANIFEST.read_bytes())
        change(document)
        MANIFEST.write_text(json.dumps(document))

    return edit


def cut(path):
    return lambda: path.write_bytes(path.read_bytes()[:-60])


def one_pixel_changed():
    pixels = np.array(Image.open(IMAGE))
    pixels[3, 4, 0] ^= 1
    Image.fromarray(pixels).save(IMAGE)


POINTER = "version https://git-lfs.github.com/spec/v1\n"
DAMAGE = {
    "there is no folder golden": lambda: shutil.rmtree("golden"),
    "golden lacks hotshoe-baseline.json": MANIFEST.unlink,
    f"incomplete: {IMAGE.name} is missing": IMAGE.unlink,
    ".gitignore lets *.npy in": LATENTS.unlink,
    "json is empty": lambda: MANIFEST.write_text(""),
    "json is damaged: ": cut(MANIFEST),
    "png cannot be read: image file is truncated": cut(IMAGE),
    "npy is truncated": cut(LATENTS),
    "png is a Git LFS pointer": lambda: IMAGE.write_text(POINTER),
    "npy is a Git LFS pointer": lambda: LATENTS.write_text(POINTER),
    "json is a Git LFS pointer": lambda: MANIFEST.write_text(POINTER),
    "a merge conflict": lambda: MANIFEST.write_text("{\n<<<<<<< HEAD\n"),
    "png is damaged or was changed": one_pixel_changed,
    "npy is damaged or was changed": lambda: np.save(LATENTS, np.load(LATENTS).flatten()),
    "no valid version": lambda: MANIFEST.write_text("[]"),
    "version 2, and this hotshoe reads up to version 1": lambda: MANIFEST.write_text(
        '{"version": 2}'
    ),
    "at kernels: field required": edited(lambda it: it.pop("kernels")),
    "at seeds.0: input should be a valid integer": edited(lambda it: it.update(seeds=["3"])),
    "no output for prompt 1, seed 3": edited(lambda it: it["outputs"].pop()),
    "no output for prompt 0, seed 5": edited(lambda it: it.update(seeds=[5])),
    "do not match its seeds and prompts": edited(lambda it: it["prompts"].pop()),
    "its prompts are not those": edited(lambda it: it["prompts"].reverse()),
    "checksum of its first_calls": edited(lambda it: it["outputs"][0]["first_calls"].clear()),
    "first_calls is not theirs": edited(
        lambda it: it["outputs"][0]["first_calls"]["denoiser"][0].update(exact="AAAA")
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named_before_anything_runs(words):
    DAMAGE[words]()
    with pytest.raises(hotshoe.InputError) as raised:
        gate.run("golden", lambda *_: pytest.fail("it ran"), expect="cpu")
    assert words in str(raised.value)


def test_an_image_that_the_baseline_does_not_list_is_named():
    shutil.copy(IMAGE, "golden/prompt-1-seed-4-image-000.png")
    report = gate.run("golden", prompted(attached("cpu")), expect="cpu")
    assert report.not_compared == (
        "golden/prompt-1-seed-4-image-000.png was not read: the baseline does not list it",
    )
