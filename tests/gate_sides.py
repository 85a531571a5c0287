"""Sides for the gate's tests: functions from a seed to images."""

import contextlib
import sys
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import hotshoe
import hotshoe.cli
import models
from hotshoe.selection import dispatch, names


class Mixer(nn.Module):
    def __init__(self, attend=functional.scaled_dot_product_attention):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(2 * x, x.flip(2), x)


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(2 * x, x.flip(2), x)


class Faint(nn.Module):
    """Attention makes only this share of its output."""

    def __init__(self, share=1e-4):
        super().__init__()
        self.attention, self.share = Attention(), share

    def forward(self, x):
        return x + self.share * self.attention(x)


class Toy:
    """A pipeline of two components, whose 16 x 16 image is made of attention's output."""

    def __init__(self, denoiser=None, vae=None, dtype=torch.float32):
        self.denoiser = nn.Sequential(denoiser or Attention())
        self.vae = nn.Sequential(vae or nn.Identity())
        self.dtype = dtype

    @property
    def components(self):
        return {"denoiser": self.denoiser, "vae": self.vae}

    def __call__(self, seed):
        x = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(seed)).to(self.dtype)
        for _ in range(2):
            x = self.denoiser(x)
        return (x + self.vae(x)).sigmoid()


def attached(backend, toy=None, **options):
    toy = toy or Toy()
    hotshoe.attach(toy, backend, **options)
    return toy


def with_latents(toy, images=True):
    """The committed baselines depend on this, on `prompted` and on `Toy`."""

    def side(seed):
        made = toy(seed)
        return hotshoe.gate.Output(made if images else None, made[..., :4, :].logit(0.01))

    return side


def prompted(side):
    return lambda seed, prompt: side(seed + 100 * len(prompt))


def qwen_image(pipeline, masked=True):
    prompts = models.qwen_image_prompts()
    if not masked:  # diffusers' dense FlashAttention backends take no mask
        prompts = {name: both[:1] for name, both in prompts.items()}

    def side(seed):
        inputs = {**prompts, "prompt_embeds": prompts["prompt_embeds"].to(pipeline.dtype)}
        return pipeline(
            **inputs, height=32, width=32, num_inference_steps=4, true_cfg_scale=1,
            generator=torch.Generator().manual_seed(seed),
        )  # fmt: skip

    return side


def within(context, side):
    """`side`, with a new `context()` around each run."""

    def wrapped(seed):
        with context():
            return side(seed)

    return wrapped


@contextlib.contextmanager
def faulty_kernel(change):
    """The `cpu` kernel computes `change(call)`. `models.planted` changes a call on its way."""
    kernel = names.provider_named("cpu").load()
    forward = type(kernel).forward
    with (
        mock.patch.object(dispatch, "signature", return_value=None),  # so each comes to `forward`
        mock.patch.object(type(kernel), "forward", lambda it, call: forward(it, change(call))),
    ):
        yield


def command(capsys, *arguments):
    """The exit status, stdout and stderr of `hotshoe ...`."""
    with mock.patch.object(sys, "argv", ["hotshoe", *map(str, arguments)]):
        try:
            hotshoe.cli.main()
        except SystemExit as end:
            return end.code, *capsys.readouterr()


def kernels(report):
    """The provider and number of calls of each kernel, for the reference and the candidate."""
    return [[(it.provider, it.calls) for it in side] for side in report.kernels.values()]


def statuses(report):
    return {check.name: check.status for check in report.checks}


def detail(report, name):
    return next(check.detail for check in report.checks if check.name == name)
