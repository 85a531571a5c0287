"""All that a user's files hold is compared, or the report names it."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

import hotshoe
from gate_sides import attached, command
from hotshoe import gate

A, B = (
    Image.fromarray(it) for it in np.random.default_rng(0).integers(0, 255, (2, 16, 16, 3), "u1")
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side in "ab":
        save(A, f"{side}/one.png")
        write_receipts(f"r{side}", "cpu")


def save(image, name, *more, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    frames = dict(save_all=True, append_images=more) if more else {}
    image.save(name, options.pop("form", None), lossless=True, **frames, **options)


def write_receipts(folder, provider, name="receipts-1-a.json", calls=1, **header):
    file = Path(folder, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    receipt = {"provider": provider, "build": "one", "module": None, "calls": calls}
    file.write_text(json.dumps({"version": 1, "receipts": [receipt], **header}))
    os.utime(file, (0, 0))


def with_receipts(a="ra", b="rb"):
    return gate.compare("a", "b", expect="cpu", receipts=(a, b))


def only_note(report):
    assert report.passed, report
    (note,) = report.not_compared
    assert note in str(report)
    return note


def test_a_plain_comparison_leaves_nothing_out():
    Path("a/.DS_Store").touch()
    Path("a/._one.png").write_bytes(b"\0\5\26\7attributes")
    report = with_receipts()
    assert (report.verdict, report.not_compared) == ("pass", ())


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_frames_that_an_encoder_folded_still_differ(suffix):
    save(A, f"x.{suffix}", A, A, A, B, duration=100)
    save(A, f"y.{suffix}", B, B, B, B, duration=100)
    report = gate.compare(f"x.{suffix}", f"y.{suffix}")
    assert report.verdict == "drift"
    assert "frame 0 lasts 400 ms in the reference and 100 in the candidate" in str(report)


@pytest.mark.parametrize(
    ("suffix", "duration", "verdict"),
    [
        ("gif", 1000 / 24, "pass"),
        ("webp", 1000 / 24, "pass"),
        ("gif", 60, "drift"),
        ("webp", 44, "drift"),
    ],
)
def test_only_a_formats_own_rounding_of_durations_is_allowed(suffix, duration, verdict):
    frames = [it.convert("L").convert("RGB") for it in (A, B, A)]
    save(frames[0], "x.png", *frames[1:], duration=1000 / 24, loop=0)
    save(frames[0], f"y.{suffix}", *frames[1:], duration=duration, loop=0)
    report = gate.compare("x.png", f"y.{suffix}")
    assert (report.verdict, report.not_compared) == (verdict, ())


def test_an_open_animation_counts_with_all_its_frames():
    save(A, "x.png", B)
    save(A, "y.png", B.rotate(180))
    with Image.open("x.png") as x, Image.open("y.png") as y:
        assert gate.ssim(x, y) == gate.ssim(B, B.rotate(180)) < 0.5
        assert (x.tell(), x.convert("RGB").tobytes()) == (0, A.tobytes())


def deep(level):
    return Image.fromarray(np.full((16, 16), level, np.uint16))


def broken_animation(name):
    """Pillow reads only the first frame if the count of frames is zero."""
    save(A, name, B)
    data = Path(name).read_bytes()
    start = data.index(b"acTL")
    chunk = b"acTL" + bytes(8)
    Path(name).write_bytes(
        data[:start] + chunk + zlib.crc32(chunk).to_bytes(4, "big") + data[start + 16 :]
    )


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# How to save each side, and the words that name what the scores leave out.
UNSCORED = {
    "colour profiles differ": (lambda it: save(A, it), lambda it: save(A, it, icc_profile=PROFILE)),
    "loop counts differ (0 and 3)": (lambda it: save(A, it, B), lambda it: save(A, it, B, loop=3)),
    "only one side has frame durations": (
        lambda it: save(A, it, B, duration=50),
        lambda it: save(A, it, B, form="TIFF"),
    ),
    "top 8 of its 16 bits": (
        lambda it: save(A.point(lambda _: 0), it),
        lambda it: save(deep(200), it),
    ),
    "all but the top 8": (
        lambda it: save(deep(200), it, form="TIFF"),
        lambda it: save(A.point(lambda _: 0), it),
    ),
    "extra channels": (lambda it: save(A, it), lambda it: save(A.convert("RGBX"), it, form="TIFF")),
    "further pictures": (
        lambda it: save(A, it, form="JPEG"),
        lambda it: save(A, it, B, form="MPO"),
    ),
    "Invalid APNG": (lambda it: save(A, it), broken_animation),
    "are one file": (lambda it: save(A, it), lambda it: Path(it).symlink_to("../a/two.png")),
}


@pytest.mark.parametrize("words", UNSCORED)
def test_what_the_scores_leave_out_of_a_file_is_named(words):
    for write, name in zip(UNSCORED[words], ("a/two.png", "b/two.png"), strict=True):
        write(name)
    note = only_note(gate.compare("a", "b"))
    assert words in note
    assert "two.png" in note


def test_a_truncated_file_is_refused_although_the_program_lets_pillow_fill_it_in(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Path("b/one.png").write_bytes(Path("a/one.png").read_bytes()[:-40])
    with pytest.raises(hotshoe.InputError, match="truncated"):
        gate.compare("a", "b")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    "name", ["...and a cat.png", ".png", "._cat.png", ".run/cat.png", "ONE.png"]
)
def test_every_name_is_compared(name):
    save(A, f"a/{name}", form="PNG")
    save(B, f"b/{name}", form="PNG")
    report = gate.compare("a", "b")
    assert (report.verdict, report.worst.source, len(report.scores)) == ("drift", name, 2)


def test_linked_folders_are_compared_under_each_name():
    save(A, "a/first/cat.png")
    save(A, "b/first/cat.png")
    save(B, "elsewhere/cat.png")
    Path("a/latest").symlink_to("first")
    Path("b/latest").symlink_to("../elsewhere")
    report = gate.compare("a", "b")
    assert (report.verdict, report.worst.source) == ("drift", "latest/cat.png")


STRAYS = {
    ".ipynb_checkpoints/one.png": lambda it: save(B, it),
    "clip.mp4": Path.touch,
    "no suffix": lambda it: save(B, it, form="PNG"),
    "here": lambda it: it.symlink_to("."),
    "up": lambda it: it.symlink_to(".."),
    "itself": lambda it: it.symlink_to("itself"),
    "unmounted": lambda it: it.symlink_to("../nowhere"),
    "pipe": os.mkfifo,
}


@pytest.mark.parametrize("name", STRAYS)
def test_whatever_else_a_folder_holds_is_named(name):
    STRAYS[name](Path("b", name))
    assert only_note(gate.compare("a", "b")).startswith(f"b/{name} was not read")


@pytest.mark.parametrize("folder", ["b/locked", "rb/locked"])
def test_a_folder_that_cannot_be_listed_is_named(monkeypatch, folder):
    Path(folder).mkdir()
    iterdir = Path.iterdir

    def refusing(path):  # permissions would not stop root
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", refusing)
    assert only_note(with_receipts()) == f"{folder} was not read: Permission denied"


def test_the_text_the_json_and_the_page_all_name_them(capsys):
    names = [f"b/clip{number:02}.mp4" for number in range(25)]
    for name in names:
        Path(name).touch()
    status, text, _ = command(capsys, "compare", "a", "b", "--report", "page.html")
    assert (status, names[19] in text, "and 5 more" in text) == (0, True, True)
    notes = json.loads(command(capsys, "compare", "a", "b", "--json")[1])["not_compared"]
    assert [note.split()[0] for note in notes] == names
    assert all(name in Path("page.html").read_text() for name in names)


@pytest.mark.parametrize("place", ["rb/node2", "rb/.node2/deeper", "elsewhere"])
def test_receipts_count_wherever_they_lie_in_the_folder(place):
    write_receipts(place, "torch-sdpa")  # under the name of the file above it
    Path("elsewhere").mkdir(exist_ok=True)
    Path("rb/linked").symlink_to("../elsewhere")
    report = with_receipts()
    assert report.verdict == "wrong-kernel"
    assert {(it.provider, it.calls) for it in report.kernels["candidate"]} == {
        ("cpu", 1),
        ("torch-sdpa", 1),
    }


def test_receipts_count_once_and_for_one_side():
    write_receipts("ra/inner", "cpu", calls=5)
    Path("ra/inner/receipts-again.json").symlink_to("receipts-1-a.json")
    kernels = with_receipts("ra", "ra/inner").kernels
    assert [it.calls for side in kernels.values() for it in side] == [1, 5]
    Path("rb/borrowed").symlink_to("../ra/inner")
    with pytest.raises(hotshoe.InputError, match="cannot tell them apart"):
        with_receipts()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Path("rb/receipts-2-b.part").write_text("{"), "stopped while writing"),
        (lambda: write_receipts("rb", "torch-sdpa", "node2.json"), "node2.json was not read"),
        (lambda: write_receipts("rb", "cpu", settled=False), "is not settled"),
        (lambda: Path("rb/node2").symlink_to("../nowhere"), "broken link"),
    ],
)
def test_receipts_that_may_be_missing_are_named(make, words):
    make()
    assert words in only_note(with_receipts())


def test_a_live_gate_reads_subfolders_and_names_a_folder_that_is_not_there():
    def served(seed):
        write_receipts("rb/node2", "torch-sdpa", calls=2 + len(runs))
        runs.append(seed)
        return attached("cpu")(seed)

    runs = []
    report = gate.run(attached("cpu"), served, expect="cpu", seeds=[0], receipts=("typo", "rb"))
    assert report.verdict == "wrong-kernel"
    assert report.not_compared == ("typo was not read: No such file or directory",)


def test_a_tilde_that_names_no_user_is_part_of_a_name(capsys):
    for name in ("a", "b", "ra", "rb"):
        shutil.move(name, f"~no-one-{name}")
    receipts = ["--receipts-a", "~no-one-ra", "--receipts-b", "~no-one-rb", "--expect", "cpu"]
    arguments = ["~no-one-a", "~no-one-b", *receipts, "--report", "~no-one.html"]
    assert command(capsys, "compare", *arguments)[0] == 0
    assert Path("~no-one.html").is_file()
    report = gate.run(
        attached("cpu"), attached("cpu"), expect="cpu", seeds=[0], receipts="~no-one-ra"
    )
    assert (report.verdict, report.not_compared) == ("pass", ())


def test_a_report_does_not_overwrite_an_image_in_the_home_folder(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    status, _, error = command(capsys, "compare", "~/a", "~/b", "--report", "~/a/one.png")
    assert (status, "would overwrite" in error) == (2, True)


@pytest.mark.parametrize(
    "path", ["~no-one/x.png", "x" * 300, "a\0b", "~\0", "\ud800", "loop", "", 3, b"a"]
)
def test_no_path_leaks_an_error_of_pythons(path):
    Path("loop").symlink_to("loop")
    report = gate.compare("a", "b")
    for use in (
        lambda: gate.compare(path, "b"),
        lambda: with_receipts(path),
        lambda: report.save_html(path),
    ):
        with pytest.raises(hotshoe.InputError):
            use()
