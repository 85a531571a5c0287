"""Every verdict, reached by a real pipeline."""

from functools import partial

import pytest
import torch
from diffusers import DDIMPipeline

import hotshoe
import models
from gate_sides import detail, faulty_kernel, kernels, qwen_image, statuses, within
from hotshoe import gate

PAIR = ("torch-flash", "cpu")
WHERE = {
    "in the kernel": lambda bug: faulty_kernel(models.BUGS[bug]),
    "on the way to it": models.planted,
}


def stock_and_attached(pipeline, side, backend="cpu"):
    return side, within(partial(hotshoe.attach, pipeline, backend), side)


def qwen_sides(tuned=True, backend="cpu"):
    pipeline = models.qwen_image(tuned).model
    return stock_and_attached(pipeline, qwen_image(pipeline), backend)


@pytest.fixture(scope="module")
def ddpm_sides():
    pipeline = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    pipeline.set_progress_bar_config(disable=True)

    def side(seed):
        return pipeline(generator=torch.Generator().manual_seed(seed), num_inference_steps=2)

    return stock_and_attached(pipeline, side)


def test_the_tuned_qwen_image_passes():
    report = gate.run(*qwen_sides(), expect=PAIR)
    assert (report.verdict, report.passed, report.not_run) == ("pass", True, ("latents",)), report
    assert [(it.source, it.index) for it in report.scores] == [
        (seed, index) for seed in (0, 1, 2) for index in (0, 1)
    ]
    assert report.worst.ssim > 0.999
    (stock,), (ours,) = report.kernels.values()
    assert (stock.provider, ours.provider) == PAIR
    # Three seeds and a repeat; two layers in each of four steps, and the VAE.
    assert stock.calls == ours.calls == 4 * (2 * 4 + 1)
    assert stock.modules == ours.modules
    assert "in transformer set to zero" in detail(report, "sensitivity")


@pytest.mark.parametrize("where", WHERE)
def test_it_drifts_with_its_mask_dropped(where):
    stock, ours = qwen_sides()
    faulty = within(partial(WHERE[where], "key mask dropped"), ours)
    report = gate.run(stock, faulty, expect=PAIR, seeds=[0])
    assert report.verdict == "drift"
    assert statuses(report)["images"] == statuses(report)["calls"] == "failed"
    assert report.worst.index == 1  # the padded prompt
    assert "transformer.transformer_blocks." in detail(report, "calls")


def test_with_default_weights_it_is_blind():
    report = gate.run(*qwen_sides(tuned=False), expect=PAIR)
    assert (report.verdict, report.passed) == ("blind", False)


def test_a_kernel_that_scatters_is_noisy_whatever_it_promises():
    def scattered(call):
        return call._replace(v=call.v + torch.randn_like(call.v), deterministic=True)

    stock, ours = qwen_sides()
    faulty = within(partial(faulty_kernel, scattered), ours)
    report = gate.run(stock, faulty, expect=PAIR, seeds=[0])
    assert report.verdict == "noisy"
    assert "the candidate differs from itself" in detail(report, "noise")


def test_equal_images_from_another_kernel_are_wrong_kernel():
    report = gate.run(*qwen_sides(backend="torch-flash"), expect=PAIR, seeds=[0])
    assert report.verdict == "wrong-kernel"
    assert statuses(report)["images"] == "passed"
    assert "the candidate ran torch-flash" in detail(report, "kernels")
    assert kernels(report) == [[("torch-flash", 2 * 4 + 1)]] * 2


def test_ddpm_passes(ddpm_sides):
    report = gate.run(*ddpm_sides, expect=PAIR, seeds=[0])
    assert report.passed, report
    assert kernels(report) == [[(name, 2 * 2 * 6)] for name in PAIR]  # runs, steps, layers


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("bug", ["last key dropped", "scale x1.05"])
def test_on_ddpm_the_calls_show_bugs_that_the_images_pass(ddpm_sides, bug, where):
    stock, ours = ddpm_sides
    report = gate.run(stock, within(partial(WHERE[where], bug), ours), expect=PAIR, seeds=[0])
    assert report.verdict == "drift"
    assert (statuses(report)["images"], statuses(report)["calls"]) == ("passed", "failed")
    assert " of unet." in detail(report, "calls")
