"""`compare` on the MP4 and NumPy files that video pipelines save."""

import pickle
import sys
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import hotshoe
from gate_sides import command
from hotshoe import gate

CLIP = np.random.default_rng(0).integers(0, 256, (5, 24, 40, 3), np.uint8)
RAMP = np.broadcast_to(np.linspace((200, 30, 60), (20, 180, 240), 40), CLIP.shape).astype(np.uint8)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side in "ab":
        Path(side).mkdir()
    np.save("a/clip.npy", CLIP)


@pytest.fixture
def compare(capsys):
    return partial(command, capsys, "compare")


def save_video(name, clip=CLIP, rate=8, form="rgb24", sound=False, turn=0, **options):
    """In RGB it is lossless."""
    with av.open(f"file:{name}", "w", "mp4", options) as file:
        stream = file.add_stream("libx264rgb" if form == "rgb24" else "libx264", rate, {"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = *clip.shape[1:3], form
        if turn:
            stream.set_display_rotation(turn)
        if sound:
            track = file.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 2048), "f4"), "fltp", "mono")
            silence.rate = 8000
            file.mux([*track.encode(silence), *track.encode()])
        for frame in clip:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), "rgb24")))
        file.mux(stream.encode())


SAVED = {
    "clip.mp4": save_video,
    "clip.MP4": partial(save_video, movflags="frag_keyframe+empty_moov"),
    "clip.mov": partial(save_video, clip=np.rot90(CLIP, -1, (1, 2)), turn=90),
    "clip.npy": lambda it: np.save(it, np.asfortranarray(CLIP.transpose(3, 0, 1, 2)[None] / 255)),
    "clip.npz": lambda it: np.savez_compressed(it, (CLIP / 255).astype(">f2")),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_frame_reads_as_it_was_made(name):
    SAVED[name](f"b/{name}")
    report = gate.compare("a", "b")
    assert [(it.index, it.psnr) for it in report.scores] == [(n, np.inf) for n in range(5)]


def test_yuv_comes_back_in_its_colours():
    np.save("a/clip.npy", RAMP)
    save_video("b/clip.mp4", RAMP, form="yuv420p")
    assert gate.compare("a", "b", min_psnr=38).passed


def test_one_wrong_frame_or_another_rate_is_drift(compare):
    save_video("http:x.mp4")  # and a name is not an address
    save_video("y.mp4", CLIP[[0, 1, 2, 2, 4]])
    save_video("z.mp4", rate=16)
    status, out, _ = compare("http:x.mp4", "y.mp4", "--report", "page.html")
    assert (status, "at http:x.mp4, image 3" in out) == (1, True)
    assert "lasts 125 ms in the reference and 62.5" in str(gate.compare("http:x.mp4", "z.mp4"))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda: save_video("b/clip.mp4", RAMP, sound=True), "its audio track"),
        (lambda: save_video("b/clip.mp4", RAMP, form="yuv444p10le"), "top 8 of its 10 bits"),
        (lambda: np.savez("b/clip.npz", frames=RAMP, fps=8), "its array 'fps'"),
        (lambda: np.save("b/clip.npy", RAMP * np.uint16(257)), "top 8 of its 16 bits"),
    ],
)
def test_what_a_file_holds_besides_is_named(write, words):
    np.save("a/clip.npy", RAMP)
    write()
    report = gate.compare("a", "b")
    assert report.passed, report
    assert words in report.not_compared[0]


def spoilt(write, change):
    def written(name):
        write(name)
        Path(name).write_bytes(change(Path(name).read_bytes()))

    return written


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


streamable = partial(save_video, movflags="faststart")
REFUSED = [
    ("mp4", Path.touch, "is empty"),
    ("mp4", lambda it: it.write_text("version https://git-lfs"), "git lfs pull"),
    ("mp4", lambda it: it.write_text("ffconcat version 1.0\nfile a.mp4"), "cannot be read"),
    ("mp4", spoilt(save_video, lambda it: it[:-2000]), "cannot be read"),
    ("mp4", spoilt(streamable, lambda it: it[:-2000]), "cannot be read"),
    ("mp4", spoilt(streamable, lambda it: it[: it.index(b"mdat") + 4]), "has 0 of its 5 frames"),
    ("mp4", lambda it: save_video(it, CLIP[:4]), "numbers of images differ: 5 in"),
    ("npy", spoilt(partial(np.save, arr=CLIP), lambda it: it[:-9]), "truncated"),
    ("npy", lambda it: np.save(it, np.array([Trap()])), "never loaded"),
    ("npy", lambda it: it.write_bytes(pickle.dumps(Trap())), "never loaded"),
    ("npz", lambda it: np.savez(it, np.array([Trap()])), "never loaded"),
    ("npz", lambda it: np.savez(it, a=CLIP, b=CLIP), "holds 'a', 'b'"),
    ("npy", lambda it: np.save(it, CLIP / 127.5 - 1), "lie in [0, 1]"),
    ("npy", lambda it: np.save(it, CLIP.astype(int)), "int64"),
    ("npy", lambda it: np.save(it, np.array("text")), "must be PIL, NumPy or torch images"),
]


@pytest.mark.parametrize(("suffix", "write", "words"), REFUSED)
def test_any_other_file_is_refused_with_its_name_and_the_cause(compare, suffix, write, words):
    write(Path(f"b/clip.{suffix}"))
    status, out, error = compare("a", "b")
    assert (status, out) == (2, "")
    assert words in error
    assert f"b/clip.{suffix}" in error
    assert not Path("unpickled").exists()


def test_a_missing_library_is_named(monkeypatch, compare):
    save_video("b/clip.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'hotshoe[gate]'" in compare("a", "b")[2]


def test_a_video_pairs_beside_its_preview_and_its_array():
    for side in "ab":
        Image.fromarray(CLIP[0]).save(f"{side}/clip.png")
        save_video(f"{side}/clip.mp4")
        np.save(f"{side}/clip.npy", CLIP)
        np.save(f"{side}/embeddings.npy", np.ones((2, 77, 8)))
    report = gate.compare("a", "b")
    assert {it.source for it in report.scores} == {"clip.png", "clip.mp4", "clip.npy"}
    assert [it.split(":")[0] for it in report.not_compared] == ["embeddings.npy was not scored"]
    Path("b/clip.mp4").rename("b/other.mp4")
    for pair in ("ab", "ba"):
        with pytest.raises(hotshoe.InputError, match="mp4 has no partner"):
            gate.compare(*pair)


def test_files_of_latents_are_held_to_a_limit(compare):
    latents = np.random.default_rng(0).normal(size=(1, 4, 8, 8))
    np.save("b/clip.npy", CLIP)
    np.save("a/latents.npy", latents)
    np.save("b/latents.npy", latents * 1.25)
    (score,) = gate.compare("a", "b").latent_scores
    assert (score.label, score.error) == ("latents.npy", pytest.approx(0.25))
    pair = ("a/latents.npy", "b/latents.npy")
    assert [compare(*pair, "--max-latent-error", it)[0] for it in (0.3, 0.2)] == [0, 1]
    assert "set max_latent_error" in compare(*pair)[2]
    assert "no NumPy file has" in compare("a/clip.npy", "b/clip.npy", "--max-latent-error", 1)[2]
