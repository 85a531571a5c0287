"""Saving a baseline, and judging a candidate against it."""

import json
import math
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

import hotshoe
import models
from gate_sides import (
    Attention,
    Toy,
    attached,
    detail,
    faulty_kernel,
    kernels,
    prompted,
    statuses,
    with_latents,
    within,
)
from hotshoe import gate

MANIFEST = Path("golden/hotshoe-baseline.json")
save = partial(gate.save_baseline, folder="golden", expect="cpu", seeds=[4, 7])
run = partial(gate.run, "golden", expect="cpu")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def never(*arguments):
    pytest.fail("it ran")


def everything():
    return {it: it.is_file() and it.read_bytes() for it in Path().rglob("*")}


def test_a_baseline_holds_the_outputs_exactly_and_gets_every_check():
    side = with_latents(attached("cpu"))
    saving = save(side)
    assert kernels(saving) == [[("cpu", 2 * 2 * 2)]]  # seeds, runs, steps
    for seed in (4, 7):
        made = side(seed)
        pixels = (made.images[0].permute(1, 2, 0) * 255).round().numpy()
        with Image.open(f"golden/seed-{seed}-image-000.png") as image:
            assert np.array_equal(image, pixels)
        assert np.array_equal(np.load(f"golden/seed-{seed}-latents.npy"), made.latents)
    report = run(side)
    assert (report.verdict, report.not_run, report.not_compared) == ("pass", (), ()), report
    assert [(it.source, it.psnr) for it in report.scores] == [(4, math.inf), (7, math.inf)]
    assert (report.latent_errors, report.changes, report.baseline) == ({4: 0, 7: 0}, {}, "golden")
    assert kernels(report) == [[("cpu", 8)], [("cpu", 6)]]


def test_saving_again_writes_the_same_bytes():
    save(with_latents(attached("cpu")))
    first = everything()
    save(with_latents(attached("cpu")), overwrite=True)
    assert everything() == first


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_latents_of_any_dtype_come_back_exactly(dtype):
    side = with_latents(Toy(dtype=dtype))
    save(side, expect="torch-flash")
    assert run(side, expect="torch-flash", max_latent_error=0).passed


@pytest.mark.parametrize("bug", ["scale x1.05", "last key dropped"])
@pytest.mark.parametrize("where", ["in the kernel", "on the way to it"])
def test_a_bug_that_the_images_pass_is_found_in_the_calls(bug, where):
    save(attached("cpu"))
    planted = partial(faulty_kernel, models.BUGS[bug])
    if where == "on the way to it":
        planted = partial(models.planted, bug)
    report = run(within(planted, attached("cpu")), min_ssim=0.1)
    assert report.verdict == "drift"
    assert (statuses(report)["images"], statuses(report)["calls"]) == ("passed", "failed")


def rounded_otherwise(size):
    """As another machine would make the inputs of attention."""
    toy = attached("cpu")
    toy.denoiser.register_forward_pre_hook(
        lambda _, inputs: inputs[0] * (1 + size * torch.randn_like(inputs[0]))
    )
    return toy


@pytest.mark.parametrize("size", [1e-7, 1e-6])
def test_a_lost_scale_is_found_although_the_inputs_round_otherwise(size):
    save(attached("cpu"), seeds=range(20))
    report = run(rounded_otherwise(size))
    assert (report.verdict, "not compared" in detail(report, "calls")) == ("pass", False), report
    with models.planted("scale x1.05"):
        assert "another mask or scale" in detail(run(rounded_otherwise(size)), "calls")


def test_the_report_says_when_masks_and_scales_could_not_be_compared():
    save(attached("cpu"))
    assert "not compared" not in detail(run(attached("cpu")), "calls")
    report = run(rounded_otherwise(1e-3))
    assert report.passed, report
    assert "masks and scales were not compared" in detail(report, "calls")


def test_another_provider_is_wrong_kernel_on_either_side():
    save(Toy(), expect="torch-sdpa")
    report = run(attached("cpu"))
    assert (report.verdict, statuses(report)["images"]) == ("wrong-kernel", "passed")
    assert "the reference ran torch-flash" in detail(report, "kernels")
    assert "the candidate ran cpu" in detail(run(attached("cpu"), expect="sdpa"), "kernels")
    math_only = within(partial(sdpa_kernel, SDPBackend.MATH), Toy())
    assert "providers of torch-sdpa differ" in detail(run(math_only, expect="sdpa"), "kernels")
    assert run(attached("torch-sdpa"), expect="torch-flash").passed
    assert run(attached("cpu"), expect=("torch-flash", "cpu")).passed
    assert run(attached("cpu"), expect=(None, "cpu")).passed


def test_components_are_judged_by_the_modules_that_the_baseline_kept():
    toy = attached("cpu", Toy(vae=Attention()), skip=["vae"])
    expect = {"": "cpu", "vae": "torch-sdpa"}
    save(toy, expect=expect)
    assert run(toy, expect=expect).passed
    report = run(attached("cpu", Toy(vae=Attention())))
    assert "in vae.0, where cpu was expected" in detail(report, "kernels")


def test_another_build_is_allowed_and_every_change_is_listed():
    save(attached("cpu"), about={"dtype": "float16", "team": "a"})
    saved = json.loads(MANIFEST.read_bytes())
    assert saved["versions"]["numpy"] == np.__version__
    build, saved["kernels"][0]["build"] = saved["kernels"][0]["build"], "vax"
    saved["versions"] |= {"numpy": "0.1", "hotshoe": "0.0", "a-package-since-removed": "3"}
    MANIFEST.write_text(json.dumps(saved))
    report = run(attached("cpu"), about={"dtype": "float32", "team": "a"})
    assert report.passed, report
    assert report.changes == {
        "build of cpu": ("vax", build),
        "dtype": ("float16", "float32"),
        "hotshoe": ("0.0", hotshoe.__version__),
        "numpy": ("0.1", np.__version__),
        "a-package-since-removed": ("3", "not installed"),
    }
    assert "both sides ran different builds of cpu" in detail(report, "kernels")
    assert f"numpy: 0.1 -> {np.__version__}" in str(report)
    assert {"name": "build of cpu", "baseline": "vax", "now": build} in report.to_dict()["changes"]
    report.save_html("page.html")
    assert "a-package-since-removed" in Path("page.html").read_text()


def test_an_approximate_baseline_is_not_taken_for_the_build_that_it_ran():
    save(attached("cpu"))
    saved = json.loads(MANIFEST.read_bytes())
    build = "kernels-community/flash-attn3 v1, a-folder, commit abc"
    saved["kernels"][0] |= {"provider": "fa3-fp8", "build": build, "approximate": True}
    MANIFEST.write_text(json.dumps(saved))
    report = run(attached("cpu"), expect=("fa3-hub", "cpu"))
    assert (report.verdict, kernels(report)[0]) == ("wrong-kernel", [("fa3-fp8", 8)])


def noisy(size, seeds=(4, 7)):
    toy = attached("cpu")
    return lambda seed: (toy(seed) + (seed in seeds) * size * torch.randn(16, 16)).clamp(0, 1)


def test_a_threshold_that_the_baseline_missed_against_itself_is_noisy():
    save(noisy(0.01))
    assert run(attached("cpu")).passed
    report = run(attached("cpu"), min_psnr=38.5)  # its noise is 40 dB, and 37 dB between two runs
    assert report.verdict == "noisy"
    assert "the reference differs from itself" in detail(report, "noise")


UNPROVED = {
    "another kernel": (Toy, "wrong-kernel"),
    "no attention": (lambda: lambda seed: torch.zeros(3, 16, 16), "wrong-kernel"),
    "noise on the last seed": (partial(noisy, 0.3, [7]), "noisy"),
    "NaN": (lambda: lambda seed: attached("cpu")(seed) * math.nan, "drift"),
    "a faulty kernel": (
        lambda: within(partial(faulty_kernel, models.BUGS["scale x1.05"]), attached("cpu")),
        "drift",
    ),
}


@pytest.mark.parametrize(("side", "verdict"), UNPROVED.values(), ids=UNPROVED)
def test_a_side_that_is_not_proved_saves_nothing_and_replaces_nothing(side, verdict):
    save(attached("cpu"))
    before = everything()
    for folder in ("new/golden", "golden"):
        with pytest.raises(
            gate.NotSavedError, match=f"nothing was saved\nverdict: {verdict}"
        ) as it:
            save(side(), folder=folder, overwrite=True)
    assert pickle.loads(pickle.dumps(it.value)).report.verdict == verdict
    assert everything() == before


def test_several_prompts_are_kept_with_their_outputs():
    prompts = ["a cat", "", 'C:\\a/b "\u732b"\r\n\udcff']
    side = prompted(attached("cpu"))
    save(side, prompts=prompts)
    report = run(side)
    assert (report.verdict, report.prompts) == ("pass", tuple(prompts)), report
    assert [(it.prompt, it.source) for it in report.scores] == [
        (prompt, seed) for prompt in range(3) for seed in (4, 7)
    ]
    report = run(side, prompts=prompts[:0:-1], seeds=[7])
    assert [(it.label, it.ssim) for it in report.scores] == [
        ("prompt 1, seed 7", 1),
        ("prompt 2, seed 7", 1),
    ]
    assert report.not_compared == (
        "the baseline's seed 4 was not asked for",
        "the baseline's prompt 'a cat' was not asked for",
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(seeds=(0, 1, 2)), "has no seed 0, 1, 2: its seeds are 4, 7"),
        (dict(seeds=[4, 5]), "has no seed 5"),
        (dict(prompts="a dog"), "has no prompt 'a dog': its prompts are 'a cat'"),
        (dict(settings={"size": (16, 16), "steps": 3}), "with steps=2, and this run has steps=3"),
        (dict(settings={"size": (16, 16)}), "this run has no steps"),
        (dict(max_latent_error=0.1), "golden has no latents"),
        (dict(candidate=lambda seed: never()), "function of a seed and a prompt"),
    ],
)
def test_a_baseline_for_something_else_is_refused_before_anything_runs(options, words):
    save(prompted(attached("cpu")), prompts=["a cat"], settings={"steps": 2, "size": (16, 16)})
    with pytest.raises(hotshoe.InputError, match=words):
        run(**{"candidate": never, **options})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda it: it[..., :12], "the baseline's output for seed 4 is 16x16, .* is 12x16"),
        (lambda it: [it, it], "1 in the baseline's output for seed 4, 2 in the candidate's"),
    ],
)
def test_other_sizes_are_named(change, words):
    save(attached("cpu"))
    with pytest.raises(hotshoe.InputError, match=words):
        run(lambda seed: change(attached("cpu")(seed)))


def test_latents_alone_are_saved_if_they_repeat():
    side = with_latents(attached("cpu"), images=False)
    shaky = lambda seed: gate.Output(latents=side(seed).latents + 1e-4 * torch.randn(16))  # noqa: E731
    with pytest.raises(gate.NotSavedError, match="noisy"):
        save(shaky)
    save(shaky, folder="shaky", max_latent_error=0.01)
    save(side)
    assert not list(Path("golden").glob("*.png"))
    with pytest.raises(hotshoe.InputError, match="only latents, so set max_latent_error"):
        run(never)
    report = run(side, max_latent_error=0.01)
    assert (report.verdict, report.not_run) == ("pass", ("images",)), report


def test_two_baselines_can_be_compared():
    save(with_latents(attached("cpu")))
    save(with_latents(Toy()), folder="stock", expect="torch-flash")
    report = gate.compare("golden", "stock", max_latent_error=1e-4)
    assert (report.verdict, len(report.scores), len(report.latent_scores)) == ("pass", 2, 2)


def test_a_baseline_is_replaced_only_when_asked_and_keeps_the_teams_files():
    save(with_latents(attached("cpu")))
    Path("golden/notes").mkdir()
    for name in ("README.md", ".gitattributes", "notes/seed-4-image-000.png"):
        Path("golden", name).write_text("ours")
    Path("latest").symlink_to("golden")
    before = everything()
    with pytest.raises(hotshoe.InputError, match="already holds a baseline"):
        save(never)
    assert everything() == before
    save(attached("cpu"), folder="latest", seeds=[1], overwrite=True)
    files = {str(it): content for it, content in everything().items() if content}
    assert {name for name in files if files[name] == b"ours"} == {
        "golden/README.md",
        "golden/.gitattributes",
        "golden/notes/seed-4-image-000.png",
    }
    assert {name for name in files if files[name] != b"ours"} == {
        "golden/seed-1-image-000.png",
        str(MANIFEST),
    }
    assert Path("latest").is_symlink()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(folder="photos"), "holds cat.png and no baseline"),
        (dict(folder="photos/cat.png"), "is a file"),
        (dict(folder="photos/cat.png/golden"), "cannot be written"),
        (dict(folder="."), "holds the working folder"),
        (dict(folder=""), "the path of a file or folder"),
        (dict(expect=(None, "cpu")), "must prove its kernel"),
        (dict(overwrite="no"), "True or False"),
        (dict(settings={"dtype": torch.float32}), "only what JSON can"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_anything_runs(options, words):
    Path("photos").mkdir()
    Path("photos/cat.png").write_text("ours")
    before = everything()
    with pytest.raises(hotshoe.InputError, match=words):
        save(never, **{"overwrite": True, **options})
    assert everything() == before


def test_an_empty_folder_is_filled():
    Path("golden").mkdir()
    Path("golden/.gitkeep").touch()
    save(attached("cpu"))
    assert run(attached("cpu")).passed


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["write_bytes", "rename"])
@pytest.mark.parametrize("call", [1, 2])
def test_a_save_that_stops_halfway_leaves_the_old_baseline(monkeypatch, error, step, call):
    save(attached("cpu"))
    before, calls, original = everything(), [], getattr(Path, step)

    def failing(path, argument):
        calls.append(path)
        if len(calls) == call:
            raise error
        return original(path, argument)

    monkeypatch.setattr(Path, step, failing)
    with pytest.raises((hotshoe.InputError, KeyboardInterrupt)) as raised:
        save(attached("cpu"), seeds=[1], overwrite=True)
    assert raised.value is error or "No space left" in str(raised.value)
    assert everything() == before


def test_a_baseline_that_appears_during_the_runs_is_kept():
    def slow(seed):
        MANIFEST.parent.mkdir(exist_ok=True)
        MANIFEST.write_text("theirs")
        return attached("cpu")(seed)

    with pytest.raises(hotshoe.InputError, match="already holds a baseline"):
        save(slow)
    assert everything() == {MANIFEST.parent: False, MANIFEST: b"theirs"}
