"""What counts as proof that a side ran a kernel."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hotshoe
from gate_sides import Attention, Faint, Mixer, Toy, attached, detail, kernels, statuses, within
from hotshoe import gate
from lanes import ROOT

run = partial(gate.run, seeds=[0])

SERVER = """
import sys
import gate_sides
from hotshoe.observe import files
files._SECONDS_TO_SETTLE = 0.1
toy = gate_sides.attached(sys.argv[1])
for line in sys.stdin:
    print(toy(int(line)).flatten().tolist(), flush=True)
"""


def on(backend):
    """A side that calls hotshoe itself."""
    return Toy(Mixer(partial(hotshoe.scaled_dot_product_attention, backend=backend)))


@pytest.mark.parametrize("name", ["torch-flash", "torch-sdpa", "TORCH_SDPA", "native"])
def test_stock_and_attached_reach_one_build_of_torchs_kernel(name):
    report = run(Toy(), attached(name), expect=name)
    assert report.passed, report
    assert [it.evidence for (it,) in report.kernels.values()] == ["torch's dispatcher", "receipts"]
    assert kernels(report) == [[("torch-flash", 4)]] * 2
    assert "torch-sdpa" not in str(report)  # one kernel has one name


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_kernel_behind_sdpa_is_seen_in_every_grad_mode(mode):
    math = within(partial(sdpa_kernel, SDPBackend.MATH), Toy())
    with mode():
        assert run(Toy(), Toy(), expect="torch-flash").passed
        assert "math" in detail(run(Toy(), math, expect="torch-flash"), "kernels")
        assert "builds of torch-sdpa differ" in detail(run(Toy(), math, expect="sdpa"), "kernels")
        assert run(Toy(), math, expect=("sdpa", "sdpa")).passed


def test_two_builds_of_one_provider_differ(monkeypatch):
    def generic(seed):
        with monkeypatch.context() as patch:
            patch.setenv("HOTSHOE_CPU_ISA", "generic")
            return on("cpu")(seed)

    report = run(on("cpu"), generic, expect="cpu")
    builds = {it.build for (it,) in report.kernels.values()}
    assert report.verdict == ("wrong-kernel" if len(builds) == 2 else "pass")
    assert "generic" in builds


def test_a_side_without_attention_is_wrong_kernel():
    image = on("cpu")(0)
    report = run(on("cpu"), lambda seed: image, expect="cpu")
    assert report.verdict == "wrong-kernel"
    assert "the candidate made no attention call" in detail(report, "kernels")


def test_an_image_from_a_cache_is_wrong_kernel():
    cache = {1: on("cpu")(1)}
    cached = lambda seed: cache[seed] if seed in cache else on("cpu")(seed)  # noqa: E731
    report = run(on("cpu"), cached, expect="cpu", seeds=[0, 1])
    assert "seed 1 came without an attention call" in detail(report, "kernels")


def test_one_stray_call_is_enough():
    def mostly(seed):
        Attention()(torch.ones(1, 1, 2, 8))
        return on("cpu")(seed)

    report = run(on("cpu"), mostly, expect="cpu")
    assert report.verdict == "wrong-kernel"
    assert "ran torch-flash" in detail(report, "kernels")
    assert kernels(report) == [[("cpu", 2)], [("torch-flash", 1), ("cpu", 2)]]


def test_a_fallback_on_the_repeat_alone_is_caught():
    sides = iter([on("cpu"), on("reference")])
    report = run(on("cpu"), lambda seed: next(sides)(seed), expect="cpu")
    assert report.verdict == "wrong-kernel"
    assert kernels(report) == [[("cpu", 4)], [("cpu", 2), ("reference", 2)]]


def test_a_vae_on_another_kernel_must_be_declared():
    a, b = (attached("cpu", Toy(vae=Attention()), skip=["vae"]) for _ in range(2))
    assert "in vae.0, where cpu was expected" in detail(run(a, b, expect="cpu"), "kernels")
    assert "expect names no kernel" in detail(run(a, b, expect={"denoiser": "cpu"}), "kernels")
    report = run(a, b, expect={"": "cpu", "vae": "torch-sdpa"})
    assert report.passed, report
    found = [(it.component, it.provider, it.calls) for it in report.kernels["candidate"]]
    assert found == [("", "cpu", 4), ("vae", "torch-flash", 2)]


def test_a_declared_component_must_make_a_call():
    report = run(on("cpu"), on("cpu"), expect={"": "cpu", "vea": "cpu"})
    assert "made no attention call in vea" in detail(report, "kernels")


def test_components_hold_for_a_side_that_calls_hotshoe_itself():
    a = Toy(on("cpu").denoiser, on("reference").denoiser)
    report = run(a, a, expect={"denoiser": "cpu", "vae": "reference"})
    assert report.passed, report
    assert kernels(report) == [[("cpu", 4), ("reference", 2)]] * 2


def test_a_sensitive_vae_cannot_vouch_for_a_blind_denoiser():
    toy = Toy(Faint(), Attention())
    assert run(toy, toy, expect="torch-flash").verdict == "blind"


@pytest.mark.parametrize(
    "expect", [{"": "cpu", "vae": "torch-sdpa"}, {"": "torch-sdpa", "denoiser": "cpu"}]
)
def test_nor_can_one_that_is_left_to_torch_and_makes_more_calls(expect):
    tiled = nn.Sequential(*(Attention() for _ in range(3)))
    toy = attached("cpu", Toy(Faint(), tiled), skip=["vae"])
    report = run(toy, toy, expect=expect)
    assert report.verdict == "blind", report
    assert "in denoiser set to zero" in detail(report, "sensitivity")


def test_a_sampled_vae_cannot_vouch_for_a_denoiser_that_cannot_be_sampled():
    def dropping(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=1e-9)

    toy = Toy(Mixer(dropping), Attention())
    report = run(toy, toy, expect="torch-sdpa")
    assert (report.verdict, report.not_run) == ("pass", ("latents", "calls")), report


@pytest.mark.parametrize(
    ("provider", "module"), [("fa2-standalone", "flash_attn"), ("import:vendor", "vendor")]
)
def test_a_stock_flash_function_is_seen_and_sampled(monkeypatch, tmp_path, provider, module):
    (tmp_path / f"{module}.py").write_text((ROOT / "tests/hub_kernel.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)  # so that the import is undone
    del sys.modules[module]
    function = __import__(module).flash_attn_func

    def stock(**options):
        return Toy(
            Mixer(lambda *it: function(*(t.transpose(1, 2) for t in it), **options).transpose(1, 2))
        )

    report = run(on("cpu"), stock(), expect=("cpu", provider))
    assert (report.verdict, report.not_run) == ("pass", ("latents",)), report
    assert kernels(report) == [[("cpu", 4)], [(provider, 4)]]
    assert "the candidate's attention" in detail(report, "sensitivity")
    report = run(on("cpu"), stock(softmax_scale=0.26), expect=("cpu", provider))
    assert "another mask or scale" in detail(report, "calls")


def test_torchs_own_attention_layer_is_seen():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True).eval()

        def forward(self, x):
            return 8 * self.attention(x[0], x[0], x[0], need_weights=False)[0][None]

    toy = Toy(Layer())
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            ours = within(partial(hotshoe.attach, toy, "cpu"), toy)
            assert run(toy, ours, expect="cpu").verdict == "wrong-kernel"
            report = run(toy, ours, expect=("torch-sdpa", "cpu"))
            assert report.passed, report


def test_compiled_sides_prove_their_kernels_and_are_not_sampled():
    stock, ours = Toy(), attached("cpu")
    for toy in (stock, ours):
        toy.denoiser.compile(backend="aot_eager", fullgraph=True)
    report = run(stock, ours, expect=("torch-flash", "cpu"))
    assert (report.verdict, report.not_run) == ("pass", ("latents", "calls")), report
    assert kernels(report) == [[("torch-flash", 4)], [("cpu", 4)]]
    assert run(stock, ours, expect="cpu").verdict == "wrong-kernel"


def test_calls_on_another_thread_are_seen():
    with ThreadPoolExecutor(1) as pool:
        threaded = lambda backend: lambda seed: pool.submit(on(backend), seed).result()  # noqa: E731
        report = run(on("cpu"), threaded("cpu"), expect="cpu")
        assert (report.verdict, statuses(report)["calls"]) == ("pass", "passed"), report
        assert kernels(report) == [[("cpu", 4)]] * 2
        assert run(on("cpu"), threaded("reference"), expect="cpu").verdict == "wrong-kernel"


def test_a_running_server_is_judged_by_what_it_adds_to_its_folder(tmp_path):
    environment = os.environ | {
        "HOTSHOE_RECEIPTS": str(tmp_path),
        "PYTHONPATH": str(ROOT / "tests"),
    }
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(
        [sys.executable, "-c", SERVER, "cpu"], env=environment, **pipes
    ) as server:

        def served(seed):
            print(seed, file=server.stdin, flush=True)
            return np.fromstring(server.stdout.readline()[1:-2], sep=",").reshape(3, 16, 16)

        warm_up = served(0)
        # The warm-up's receipts vouch for nothing.
        stale = run(on("cpu"), lambda seed: warm_up, expect="cpu", receipts=tmp_path)
        assert stale.verdict == "wrong-kernel"

        report = run(on("cpu"), served, expect="cpu", receipts=(None, tmp_path))
        assert (report.verdict, report.not_run) == ("pass", ("latents", "calls")), report
        (kernel,) = report.kernels["candidate"]
        assert (kernel.evidence, kernel.calls) == ("receipts of another process", 4)

        both = run(served, served, expect="cpu", receipts=tmp_path)
        assert (both.verdict, both.not_run) == ("pass", ("latents", "calls", "sensitivity")), both
        assert run(served, served, expect="reference", receipts=tmp_path).verdict == "wrong-kernel"

        answers = iter([served, lambda seed: warm_up])
        replayed = run(on("cpu"), lambda seed: next(answers)(seed), expect="cpu", receipts=tmp_path)
        assert "came without an attention call" in detail(replayed, "kernels")


def test_watching_changes_no_result_and_leaves_nothing_behind():
    outputs = []
    for toy in (Toy(), attached("cpu")):
        state = torch.get_rng_state()
        run(toy, lambda seed, toy=toy: outputs.append(toy(seed)) or outputs[-1], expect="cpu")
        assert torch.equal(outputs[0], toy(0))
        assert torch.equal(state, torch.get_rng_state())
        outputs.clear()
    with pytest.raises(ZeroDivisionError):
        run(Toy(), lambda seed: 1 / 0, expect="cpu")
    assert "HOTSHOE_WATCH" not in os.environ


def test_a_kernel_that_will_not_load_is_an_error_and_no_skip():
    with pytest.raises(hotshoe.HotshoeError, match="fa3"):
        run(on("fa3"), on("fa3"), expect="fa3")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(expect="auto"), "allows a fallback"),
        (dict(expect="fa3,torch-sdpa"), "allows a fallback"),
        (dict(expect="cpuu"), "did you mean 'cpu'"),
        (dict(expect=None), "a name or a pair"),
        (dict(expect=("cpu",) * 3), "a name or a pair"),
        (dict(expect=("cpu", 3)), "must be a name"),
        (dict(expect={}), "must map"),
        (dict(seeds=[]), "seeds"),
        (dict(seeds=3), "seeds"),
        (dict(seeds=[0.5]), "seeds"),
        (dict(min_ssim=94), "min_ssim must be from 0 to 1"),
        (dict(min_ssim=float("nan")), "min_ssim"),
        (dict(min_psnr="27"), "min_psnr"),
        (dict(receipts=["a"]), "receipts"),
        (dict(candidate=None), "function of a seed"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(options, words):
    def side(seed):
        pytest.fail("it ran")

    with pytest.raises(hotshoe.InputError, match=words):
        gate.run(**{"reference": side, "candidate": side, "expect": "cpu", **options})
