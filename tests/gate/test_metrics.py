"""The metrics, the forms that images come in, and the thresholds."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure

import hotshoe
from gate_sides import Toy, detail, statuses
from hotshoe import gate

_random = np.random.default_rng(0)
A = _random.integers(0, 256, (24, 40, 3), dtype=np.uint8)
B = (A + _random.normal(0, 40, A.shape)).clip(0, 255).astype(np.uint8)

run = partial(gate.run, expect="torch-flash", seeds=[0, 1])


def channels_first(image):
    return torch.from_numpy(image).permute(2, 0, 1)


def textbook_ssim(a, b):
    """An 11 x 11 Gaussian of sigma 1.5, reflected at the border, which is kept."""
    weights = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    window = np.outer(weights, weights) / weights.sum() ** 2

    def mean(x):
        padded = np.pad(x, ((5, 5), (5, 5), (0, 0)), "reflect")
        return (sliding_window_view(padded, (11, 11), (0, 1)) * window).sum((-1, -2))

    x, y, c1, c2 = a / 255, b / 255, 0.01**2, 0.03**2
    products, squares = mean(x) * mean(y), mean(x) ** 2 + mean(y) ** 2
    structure = (2 * (mean(x * y) - products) + c2) / (mean(x * x + y * y) - squares + c2)
    return ((2 * products + c1) / (squares + c1) * structure).mean()


def test_the_scores_are_the_textbooks_and_torchmetrics_own():
    assert gate.ssim(A, B) == pytest.approx(textbook_ssim(A, B), abs=1e-5)
    assert gate.psnr(A, B) == pytest.approx(-10 * math.log10(((A / 255 - B / 255) ** 2).mean()))
    pair = [channels_first(it)[None].contiguous() / 255 for it in (B, A)]
    assert gate.psnr(A, B) == pytest.approx(PeakSignalNoiseRatio(data_range=1.0)(*pair).item())
    assert (gate.ssim(A, A), gate.psnr(A, A)) == (1.0, math.inf)


@pytest.mark.parametrize(("height", "width"), [(6, 6), (9, 700), (513, 512), (40, 14000)])
def test_any_size_scores_as_torchmetrics_scores_it_whole(height, width):
    a, b = (np.resize(it, (height, width, 3)) for it in (A, B))
    b[: height // 2] = a[: height // 2]
    pair = [channels_first(it)[None] / 255 for it in (b, a)]
    whole = StructuralSimilarityIndexMeasure(data_range=1.0)(*pair).item()
    assert gate.ssim(a, b) == pytest.approx(whole, abs=1e-6)


FORMS = {
    "PIL": Image.fromarray,
    "PIL with alpha": lambda it: Image.fromarray(it).convert("RGBA"),
    "NumPy floats": lambda it: it / 255,
    "NumPy 16 bits, big-endian": lambda it: (it.astype(np.uint16) * 257).astype(">u2"),
    "NumPy with a negative stride": lambda it: it[::-1].copy()[::-1],
    "torch": channels_first,
    "torch halves": lambda it: (channels_first(it) / 255).half(),
    "torch with a gradient": lambda it: (channels_first(it) / 255).requires_grad_(),
    "a batch": lambda it: np.stack([it, it]),
    "a batch of three": lambda it: channels_first(it).expand(3, -1, -1, -1),
    "lists of frames": lambda it: [[Image.fromarray(it)] * 2] * 2,
    "a video": lambda it: np.stack([it] * 5)[None],
    "a video, channels first": lambda it: channels_first(it)[None, :, None].expand(1, 3, 5, -1, -1),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_scores_alike(form):
    assert gate.ssim(form(A), form(B)) == gate.ssim(A, B)


def test_the_worst_of_a_batch_counts_and_autocast_does_not():
    expected = gate.ssim(A, B)
    with torch.autocast("cpu"):
        assert gate.ssim([A, A, A], [A, B, A]) == expected


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_value_that_is_not_finite_gives_nan(value):
    broken = A / 255
    broken[3, 4, 1] = value
    assert math.isnan(gate.ssim([A, broken], [A, broken]))
    assert math.isnan(gate.psnr([A, A], [A, broken]))


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (A[:, :-1], "a is 40x24, b is 39x24"),
        ([A, A], "1 in a, 2 in b"),
        ([], "holds no image"),
        (A[:5], "needs 6 pixels"),
        (A.astype(float), r"lie in \[0, 1\]"),
        (A / 127.5 - 1, r"lie in \[0, 1\]"),
        (A.astype(int), "int64"),
        (torch.zeros(1, 16, 24, 40), "channels"),
        ("image.png", "must be PIL, NumPy or torch"),
        (torch.zeros(1).expand(3, 5000, 5000), "over the limit"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_no_such_image_is_refused(image, words):
    with pytest.raises(hotshoe.InputError, match=words):
        gate.ssim(A, image)


def test_the_latents_error_is_relative_and_of_the_worst_item():
    reference = torch.tensor([[3.0, 4.0], [30.0, 40.0], [0.0, 0.0]])
    candidate = reference + torch.tensor([[1.0, 0.0], [0.0, 2.0], [0.0, 0.0]])
    assert gate.latent_error(reference, candidate.numpy()) == pytest.approx(1 / 5)
    with pytest.raises(hotshoe.InputError, match="shapes differ"):
        gate.latent_error(reference, candidate[:2])


def test_latents_are_reported_and_held_to_a_limit_if_there_is_one():
    def side(factor):
        return lambda seed: gate.Output(Toy()(seed), torch.full((1, 8), factor))

    report = run(side(1.0), side(1.25))
    assert (report.verdict, report.latent_errors) == ("pass", {0: 0.25, 1: 0.25})
    assert run(side(1.0), side(1.25), max_latent_error=0.2).verdict == "drift"
    assert run(side(1.0), side(math.nan)).verdict == "drift"
    with pytest.raises(hotshoe.InputError, match="has no latents"):
        run(side(1.0), Toy(), max_latent_error=0.2)


def test_the_worst_seed_decides():
    report = run(Toy(), lambda seed: Toy()(seed).roll(seed, -1))
    assert (report.verdict, report.worst.source) == ("drift", 1)


def test_psnr_is_a_threshold_only_if_it_is_given():
    brighter = lambda seed: Toy()(seed) + 0.02  # noqa: E731
    assert run(Toy(), brighter).passed
    assert "under 40" in detail(run(Toy(), brighter, min_psnr=40), "images")


def test_two_sides_that_agree_on_nan_drift():
    broken = lambda seed: Toy()(seed) * math.nan  # noqa: E731
    report = run(broken, broken)
    assert (report.verdict, statuses(report)["noise"]) == ("drift", "not-run")
    assert report.to_dict()["scores"][0]["ssim"] is None


def test_a_side_that_reuses_its_buffer_is_not_compared_with_itself():
    buffer = torch.empty(1, 3, 16, 16, dtype=torch.uint8)
    sides = [lambda seed, n=n: buffer.copy_(255 * Toy()(seed).roll(n, -1)) for n in (0, 1)]
    assert run(*sides).verdict == "drift"
