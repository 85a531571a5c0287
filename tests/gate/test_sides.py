"""Several prompts, latents alone, a reference without evidence, and advice for a blind gate."""

import math
from functools import partial

import pytest
import torch

import hotshoe
import models
from gate_sides import (
    Attention,
    Faint,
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

run = partial(gate.run, seeds=[0, 1], expect=("torch-flash", "cpu"))
ALONE = (None, "cpu")


def test_the_worst_prompt_decides_and_is_the_one_repeated():
    stock, ours, lines = prompted(with_latents(Toy())), prompted(with_latents(attached("cpu"))), []
    assert run(stock, ours, prompts="a cat").prompts == ("a cat",)

    def candidate(seed, prompt):
        return ours(seed, "other things" if (seed, prompt) == (1, "a horse") else prompt)

    report = run(stock, candidate, prompts=["a cat", "a horse", "an ox"], progress=lines.append)
    assert (report.verdict, report.worst.label) == ("drift", "prompt 1, seed 1")
    assert lines[-1] == "candidate, prompt 1, seed 1, again"
    assert kernels(report) == [[(name, (3 * 2 + 1) * 2)] for name in ("torch-flash", "cpu")]
    a, b = (side(1, "a horse").latents for side in (stock, candidate))
    assert report.latent_errors[1] == pytest.approx(float((b - a).norm() / a.norm()))
    assert report.latent_errors[0] < 1e-5
    assert [it["prompt"] for it in report.to_dict()["latent_scores"]] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("prompts", [[], [1], {"a": "b"}, b"a cat", [["a"]]])
def test_prompts_are_strings(prompts):
    with pytest.raises(hotshoe.InputError, match="prompts must be one or more strings"):
        run(Toy(), Toy(), prompts=prompts)


def test_latents_alone_get_every_other_check(tmp_path):
    stock, ours = with_latents(Toy(), images=False), with_latents(attached("cpu"), images=False)
    with pytest.raises(hotshoe.InputError, match="only latents to compare, so set max_latent_e"):
        run(stock, ours)
    limited = partial(run, stock, max_latent_error=0.01)
    report = limited(lambda seed: {"latents": ours(seed).latents.numpy()})
    assert (report.verdict, report.not_run, report.scores) == ("pass", ("images",), ()), report
    assert "the latents' error is" in detail(report, "sensitivity")
    report.save_html(tmp_path / "page.html")
    with pytest.raises(hotshoe.InputError, match="no images"):
        _ = report.worst

    def changed(change):
        return limited(lambda seed: gate.Output(latents=change(ours(seed).latents)))

    assert changed(lambda it: it * 1.02).latent_errors[0] == pytest.approx(0.02, rel=1e-3)
    assert changed(lambda it: it * 1.02).verdict == "drift"
    assert changed(lambda it: it * math.nan).verdict == "drift"
    assert changed(lambda it: it + torch.randn_like(it)).verdict == "noisy"
    with pytest.raises(hotshoe.InputError, match="numbers of images differ"):
        limited(with_latents(attached("cpu")))


def test_latents_that_are_returned_as_images_are_refused_with_the_fix():
    with pytest.raises(hotshoe.InputError, match=r"Output\(latents=\.\.\.\)"):
        run(*[lambda seed: {"images": torch.randn(1, 4, 8, 8)}] * 2)


def test_images_without_evidence_prove_the_candidate_alone(tmp_path):
    golden = {seed: Toy()(seed) for seed in (0, 1)}.get
    assert run(golden, attached("cpu"), expect="cpu").verdict == "wrong-kernel"
    report = run(golden, attached("cpu"), expect=ALONE)
    assert (report.verdict, report.not_run, report.one_sided) == ("pass", ("latents",), True)
    assert kernels(report) == [[], [("cpu", 6)]]
    assert "the reference's kernel is not proved" in detail(report, "kernels")
    assert str(report).startswith("verdict: pass (only the candidate's kernel was checked)")
    report.save_html(tmp_path / "page.html")
    assert "Only the candidate's kernel was checked" in (tmp_path / "page.html").read_text()

    assert run(golden, Toy(), expect=ALONE).verdict == "wrong-kernel"
    assert run(golden, golden, expect=ALONE).verdict == "wrong-kernel"
    faulty = within(partial(faulty_kernel, models.BUGS["scale x1.05"]), attached("cpu"))
    assert statuses(run(golden, faulty, expect=ALONE))["calls"] == "failed"


def test_only_the_components_that_name_none_go_unproved():
    ours = attached("cpu", Toy(vae=Attention()), skip=["vae"])
    assert run(Toy(vae=Attention()), ours, expect={"": ALONE, "vae": "torch-sdpa"}).passed
    report = run(attached("cpu", Toy(vae=Attention())), ours, expect={"": ALONE, "vae": "sdpa"})
    assert "the reference ran cpu" in detail(report, "kernels")


@pytest.mark.parametrize("expect", [("cpu", None), (None, None)])
def test_the_candidate_is_always_proved(expect):
    with pytest.raises(hotshoe.InputError, match="only the reference may be None"):
        run(Toy(), Toy(), expect=expect)


def test_each_threshold_that_a_blind_report_names_sees_the_bug():
    sides = with_latents(Toy(Faint(0.03))), with_latents(attached("cpu", Toy(Faint(0.03))))
    report = run(*sides)
    assert report.verdict == "blind"
    assert list(report.to_dict()["would_see"]) == ["min_ssim", "min_psnr", "max_latent_error"]
    for name, limit in report.would_see.items():
        assert f"{name}={limit}" in detail(report, "sensitivity")
        assert run(*sides, **{name: limit}).verdict == "pass"


@pytest.mark.parametrize(("share", "offset"), [(0.0, 0.0), (1e-5, 0.02)])
def test_it_names_none_if_the_bug_is_no_worse_than_the_real_outputs(share, offset):
    ours = attached("cpu", Toy(Faint(share)))
    report = run(Toy(Faint(share)), lambda seed: ours(seed) + offset)
    assert (report.verdict, report.would_see) == ("blind", {})
    assert "no threshold" in detail(report, "sensitivity")
