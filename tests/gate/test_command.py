"""`hotshoe gate`."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DDPMPipeline,
    StableDiffusionPipeline,
    UNet2DModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import hotshoe
import lanes
import models
from gate_sides import command, faulty_kernel
from hotshoe import gate
from hotshoe.gate.pipelines import Sides

ON_A_CPU = "--device cpu --backend cpu --against torch-flash"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=16, block_out_channels=(16,), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
    )  # fmt: skip
    models.scale_weights(unet, {"to_q.weight": 5, "to_out.0.weight": 10, "conv_out.weight": 3})
    folder = tmp_path_factory.mktemp("a pipeline")
    DDPMPipeline(unet, DDIMScheduler()).save_pretrained(folder)
    return folder


@pytest.fixture
def run(capsys, folder):
    return lambda options, *more: command(capsys, "gate", folder, *options.split(), *more)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_folder_passes_with_json_progress_and_a_page(run, tmp_path, dtype):
    options = f"{ON_A_CPU} --steps 3 --seeds 7,5 --dtype {dtype} --arg batch_size=2 --json"
    status, out, progress = run(options, "--report", tmp_path / "page.html")
    report = json.loads(out)
    assert (status, report["verdict"]) == (0, "pass"), out
    assert [(it["source"], it["index"]) for it in report["scores"]] == [
        (7, 0),
        (7, 1),
        (5, 0),
        (5, 1),
    ]
    found = [(it["provider"], it["calls"]) for (it,) in report["kernels"].values()]
    assert found == [("torch-flash", 3 * 3), ("cpu", 3 * 3)]  # steps, runs
    assert report["about"]["dtype"] == dtype
    assert "candidate, seed 5" in progress
    assert (tmp_path / "page.html").read_text().count("<img") == 2 * 3


def test_against_defaults_to_the_backend(run):
    status, out, _ = run("--device cpu --backend torch-flash --steps 2 --seeds 0")
    assert status == 0
    assert "both sides ran one build of torch-flash" in out


def test_a_failure_exits_with_1_and_names_the_call(run):
    with faulty_kernel(models.BUGS["scale x1.05"]):
        status, out, _ = run(f"{ON_A_CPU} --steps 2 --seeds 0")
    assert status == 1
    assert "verdict: drift" in out
    assert "unet.mid_block.attentions.0" in out


def test_a_baseline_passes_and_fails_on_a_bug_and_on_another_kernel(run, tmp_path):
    line, golden = "--device cpu --backend cpu --steps 2", tmp_path / "golden"
    status, out, _ = run(f"{line} --seeds 7,5 --save-baseline", golden)
    assert (status, "the baseline was saved to" in out) == (0, True), out
    status, out, _ = run(f"{line} --json --baseline", golden)
    report = json.loads(out)
    assert (status, report["changes"], report["baseline"]) == (0, [], str(golden))
    found = [(it["provider"], it["calls"]) for (it,) in report["kernels"].values()]
    assert found == [("cpu", 2 * 4), ("cpu", 2 * 3)]  # steps, runs
    with models.planted("scale x1.05"):
        status, out, _ = run(f"{line} --baseline", golden)
    assert (status, "verdict: drift" in out) == (1, True)
    status, out, _ = run(f"{line} --backend torch-flash --baseline", golden)
    assert (status, "verdict: wrong-kernel" in out) == (1, True)
    assert run(f"{line} --backend torch-flash --against cpu --baseline", golden)[0] == 0
    for options, words in [
        ("--seeds 0 --baseline", "has no seed 0"),
        ("--prompt cat --baseline", "has no prompt 'cat': it was saved without any"),
        ("--steps 3 --baseline", "num_inference_steps=2, and this run has num_inference_steps=3"),
        ("--size 8 --baseline", "no width, no height, and this run has width=8, height=8"),
        ("--save-baseline", "--overwrite"),
    ]:
        status, _, error = run(f"{line} {options}", golden)
        assert (status, words in error, "loading" in error) == (2, True, False), error


def test_with_against_the_stock_side_is_saved(run, tmp_path):
    line = f"{ON_A_CPU} --steps 2 --seeds 0"
    status, out, _ = run(f"{line} --json --save-baseline", tmp_path)
    assert [it["evidence"] for it in json.loads(out)["kernels"]["reference"]] == [
        "torch's dispatcher"
    ]
    status, out, _ = run(f"{line} --baseline", tmp_path)
    assert (status, "the reference ran torch-flash and the candidate cpu" in out) == (0, True)


def test_a_side_that_is_not_proved_exits_with_1_and_saves_nothing(run, tmp_path):
    line = "--device cpu --backend cpu --steps 2 --seeds 0 --save-baseline"
    with faulty_kernel(models.BUGS["scale x1.05"]):
        status, out, _ = run(line, tmp_path / "golden", "--report", tmp_path / "page.html")
    assert (status, "nothing was saved" in out) == (1, True)
    assert [it.name for it in tmp_path.iterdir()] == ["page.html"]


def test_against_none_leaves_the_stock_side_unproved(run):
    status, out, _ = run("--device cpu --backend cpu --against none --steps 2 --seeds 0 --json")
    report = json.loads(out)
    assert (status, report["one_sided"]) == (0, True)
    assert [it["provider"] for (it,) in report["kernels"].values()] == ["torch-flash", "cpu"]


def test_a_backend_that_cannot_run_exits_with_1(run):
    status, out, error = run("--device cpu --backend fa3 --against torch-flash")
    assert (status, out) == (1, "")
    assert "fix:" in error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--backend cpu", "diffusers has no kernel cpu, so name the stock side's with --against"),
        ("--backend auto --against torch-flash", "allows a fallback"),
        ("--backend cpu --against fa2", "leaves unet on torch's SDPA"),
        (f"{ON_A_CPU} --prompt cat", "DDPMPipeline cannot be given prompt"),
        (f"{ON_A_CPU} --size 64", "cannot be given width"),
        (f"{ON_A_CPU} --size big", "--size takes"),
        (f"{ON_A_CPU} --size 8192", "over the limit"),
        (f"{ON_A_CPU} --seeds 1-3", "--seeds takes"),
        (f"{ON_A_CPU} --arg eta", "name=value"),
        (f"{ON_A_CPU} --steps 5000", "the stock pipeline raised ValueError"),
        (f"{ON_A_CPU} --skip vae", "vae"),
        (f"{ON_A_CPU} --baseline a --save-baseline b", "not both"),
        (f"{ON_A_CPU} --overwrite", "goes with --save-baseline"),
        ("--backend cpu --against none --save-baseline a", "must prove its kernel"),
        (f"{ON_A_CPU} --baseline nowhere", "there is no folder nowhere"),
        (f"{ON_A_CPU} --latents-only", "give --max-latent-error"),
        (f"{ON_A_CPU} --arg output_type=latent", "use --latents-only"),
    ],
)
def test_wrong_usage(run, options, words):
    status, _, error = run(options)
    assert status == 2
    assert words in error


def test_a_folder_without_a_pipeline_is_named(capsys, tmp_path):
    status, _, error = command(capsys, "gate", tmp_path, *ON_A_CPU.split())
    assert status == 2
    assert "model_index.json" in error


def test_a_text_encoder_without_transformers_names_the_extra(capsys, monkeypatch, tmp_path):
    index = {"_class_name": "FluxPipeline", "text_encoder": ["transformers", "CLIPTextModel"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, error = command(capsys, "gate", tmp_path, *ON_A_CPU.split())
    assert status == 1
    assert "pip install 'hotshoe[gate,transformers]'" in error


def test_a_text_to_image_pipeline_has_its_latents_compared():
    sides_of = partial(Sides, models.qwen_image().model, "cpu", "torch-flash")
    with pytest.raises(hotshoe.InputError, match="needs --prompt"):
        sides_of({})
    arguments = dict(height=32, width=32, num_inference_steps=2, true_cfg_scale=1)
    sides = sides_of(models.qwen_image_prompts() | arguments, skip=["vae"])
    report = gate.run(sides.stock, sides.attached, expect=sides.expect, seeds=[0])
    assert (report.verdict, report.not_run) == ("pass", ()), report
    assert 0 < report.latent_errors[0] < 1e-3


@pytest.fixture(scope="module")
def text_to_image(tmp_path_factory):
    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>", "a</w>", "b</w>"]
    tokenizer = CLIPTokenizer({word: n for n, word in enumerate(words)}, [], model_max_length=8)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    encoder = CLIPTextModel(CLIPTextConfig(vocab_size=4, bos_token_id=0, eos_token_id=1, **sizes))
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    unet = models.scale_weights(models.conditional_unet().model, {"conv_out.weight": 10})
    parts = (vae, encoder, tokenizer, unet, scheduler, None, None)
    folder = tmp_path_factory.mktemp("text to image")
    StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("latents", [[], ["--latents-only", "--max-latent-error=0.01"]])
def test_a_baseline_of_several_prompts(capsys, tmp_path, text_to_image, latents):
    line = ["gate", text_to_image, "--device=cpu", "--backend=cpu", "--steps=2", "--size=16"]
    saving = ["--seeds=0", "--prompt=a", "--prompt=b a", "--save-baseline", tmp_path]
    assert command(capsys, *line, *latents, *saving)[0] == 0
    first, second = (it.read_bytes() for it in tmp_path.glob("*.npy"))
    assert first != second
    assert len(list(tmp_path.glob("*.png"))) == (0 if latents else 2)
    status, out, error = command(capsys, *line, *latents, "--baseline", tmp_path, "--json")
    report = json.loads(out)
    assert (status, report["prompts"]) == (0, ["a", "b a"]), out + error
    assert [(it["prompt"], it["error"]) for it in report["latent_scores"]] == [(0, 0), (1, 0)]
    parts = {it.partition(".")[0] for it in report["kernels"]["candidate"][0]["modules"]}
    assert parts == {"text_encoder", "unet"} | (set() if latents else {"vae"})


def test_a_prompt_and_a_size_reach_a_pipeline_with_a_text_encoder(capsys, text_to_image):
    options = [*ON_A_CPU.split(), "--steps=2", "--seeds=0", "--size=24x16", "--json"]
    status, out, error = command(capsys, "gate", text_to_image, "--prompt", "a <b>", *options)
    assert status == 0, out + error
    report = json.loads(out)
    assert {check["status"] for check in report["checks"]} == {"passed"}
    assert [report["about"][it] for it in ("prompt", "width", "height")] == ["a <b>", "24", "16"]
    for (kernel,) in report["kernels"].values():
        assert {it.partition(".")[0] for it in kernel["modules"]} == {"text_encoder", "unet", "vae"}


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['PIL'] = None; import hotshoe.cli; hotshoe.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "compare", "a", "b"], capture_output=True)
    assert b"pip install 'hotshoe[gate]'" in done.stderr
    assert b"Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["none", "last key dropped", "scale x1.05"])
def test_ddpm_at_full_length(capsys, tmp_path, bug):
    """With -rP, this prints the figures in docs/gate.md."""
    line = f"gate google/ddpm-cifar10-32 {ON_A_CPU} --report".split()
    with faulty_kernel(models.BUGS.get(bug, lambda call: call)):
        _, out, _ = command(capsys, *line, tmp_path / "page.html")
    print(out)
    assert f"verdict: {'pass' if bug == 'none' else 'drift'}" in out


@pytest.mark.slow
def test_a_baseline_of_ddpm(capsys, tmp_path):
    def verdict(options):
        line = f"gate google/ddpm-cifar10-32 --device cpu --seeds 0 --json {options}".split()
        return json.loads(command(capsys, *line, tmp_path)[1])["verdict"]

    assert verdict("--backend cpu --save-baseline") == "pass"
    assert verdict("--backend cpu --baseline") == "pass"
    with models.planted("scale x1.05"):
        assert verdict("--backend cpu --baseline") == "drift"
    assert verdict("--backend torch-flash --baseline") == "wrong-kernel"


@pytest.mark.slow
def test_in_a_fresh_environment_with_the_documented_extras():
    def build(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)

    python = lanes.built_once("gate", sys.version, build) / "bin" / "python"
    pins = lanes.ROOT / "constraints.txt"
    lanes.pip("install", "-c", pins, f"{lanes.ROOT}[gate,diffusers]", python=python)
    line = "gate google/ddpm-cifar10-32 --backend cpu --against torch-flash"
    out = subprocess.check_output([python.with_name("hotshoe"), *line.split()], text=True)
    assert "verdict: pass" in out
