"""Plays the scenes named on the command line against the Hub in HF_ENDPOINT, and prints reports."""

import contextlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from diffusers.models.attention_dispatch import attention_backend

import hotshoe

sys.path.append(str(Path(__file__).parent.parent))
import models
from gate_sides import qwen_image, within
from hotshoe import gate

EXPECT = {"": "fa3-hub", "vae": "torch-sdpa"}

pipeline = models.qwen_image().model.to(torch.bfloat16)
generate = qwen_image(pipeline, masked=False)
stock_kernel = partial(attention_backend, "_flash_3_hub")


def attachment(backend="fa3-hub"):
    return hotshoe.attach(pipeline, backend, skip=["vae"])


@contextlib.contextmanager
def if_it_loads(kernel):
    """The guard that caused the incident."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(Exception):
            stack.enter_context(kernel())
        yield


def guarded():
    sides = (within(partial(if_it_loads, it), generate) for it in (stock_kernel, attachment))
    return gate.run(*sides, expect=EXPECT, seeds=[0])


def intended(backend="fa3-hub"):
    sides = (within(it, generate) for it in (stock_kernel, partial(attachment, backend)))
    return gate.run(*sides, expect=EXPECT, seeds=[0])


def other_commit():
    return intended("hub:kernels-community/flash-attn3@v2")


def in_a_subprocess():
    def candidate(seed):
        with tempfile.TemporaryDirectory() as folder:
            file = f"{folder}/image.npy"
            subprocess.run([sys.executable, __file__, "worker", str(seed), file], check=True)
            return np.load(file)

    return gate.run(within(stock_kernel, generate), candidate, expect=EXPECT, seeds=[0])


def command():
    """The sides of `hotshoe gate`, with a padded prompt."""
    from hotshoe.gate.pipelines import Sides

    prompts = models.qwen_image_prompts()
    prompts["prompt_embeds"] = prompts["prompt_embeds"].bfloat16()
    arguments = dict(prompts, height=32, width=32, num_inference_steps=4, true_cfg_scale=1)
    sides = Sides(pipeline, "fa3-hub", "_flash_3_varlen_hub", arguments, skip=["vae"])
    return gate.run(sides.stock, sides.attached, expect=sides.expect, seeds=[0])


if sys.argv[1] == "worker":
    with attachment():
        np.save(sys.argv[3], generate(int(sys.argv[2])).images[0])
else:
    print(json.dumps({name: globals()[name]().to_dict() for name in sys.argv[1:]}))
