"""What `install` changes, and that hotshoe itself is never fooled by it."""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

import doubles
import hotshoe
import oracle
from comparing import assert_matches, codes, tensors
from flash_oracle import assert_close
from hotshoe import compat
from hotshoe.core import stand_in
from hotshoe.diagnosis import facts, paste
from lanes import ROOT
from machines import H100, plan_on

pytestmark = pytest.mark.usefixtures("own_imports")


@pytest.fixture
def real(tmp_path, monkeypatch):
    """FlashAttention 2, 3 and 4 as installed packages."""
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    doubles.write(tmp_path / "flash_attn", "__init__")
    doubles.write(tmp_path / "flash_attn/cute", "__init__", doubles.FA4)
    doubles.write(tmp_path, "flash_attn_interface", doubles.FA3)
    versions = {"flash_attn": "2.7.4", "flash_attn_3": "3.0.0b1", "flash_attn_4": "4.0.0b43"}
    for name, version in versions.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (tmp_path, ROOT / "tests"))))


def test_nothing_is_shadowed_until_it_is_asked_for():
    assert compat.flash_attn.flash_attn_func is not compat.flash_attn_interface.flash_attn_func
    assert [importlib.util.find_spec(it) for it in ("flash_attn", "flash_attn_3")] == [None] * 2
    assert not list(importlib.metadata.distributions(name="flash-attn"))


def test_imports_and_metadata_lead_to_ours():
    compat.install()
    path = os.environ["PYTHONPATH"], list(sys.path)
    compat.install()
    assert (os.environ["PYTHONPATH"], sys.path) == path

    import flash_attn
    from flash_attn.bert_padding import unpad_input
    from flash_attn.flash_attn_interface import _flash_attn_backward
    from flash_attn.layers.rotary import apply_rotary
    from flash_attn.ops.triton import rotary
    from flash_attn_3 import flash_attn_interface as nested
    from flash_attn_interface import flash_attn_func

    assert flash_attn.flash_attn_func is compat.flash_attn.flash_attn_func
    assert nested.flash_attn_func is flash_attn_func is compat.flash_attn_interface.flash_attn_func
    assert rotary.apply_rotary is apply_rotary
    assert all(it.__module__.startswith("hotshoe.") for it in (unpad_input, _flash_attn_backward))
    assert flash_attn.__version__ == "2.8.3.post2"
    assert importlib.metadata.version("flash-attn") == "2.8.3.post2+hotshoe"
    assert importlib.metadata.version("flash_attn_3") == "3.0.0+hotshoe"
    assert not hasattr(flash_attn, "flash_attn_unpadded_func")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("from flash_attn.ops.triton import mlp", "no Triton MLP"),
        ("from flash_attn.bert_padding import IndexFirstAxis", "'IndexFirstAxis' .* not offer"),
        ("from flash_attn import flash_attn_unpadded_func", "stand-in here and does not offer"),
        ("from flash_attn.ops.fused_dense import fused_dense_cuda", "does not offer"),
        ("import flash_attn_2_cuda", "none of its compiled extensions"),
        ("import dropout_layer_norm", "none of its compiled extensions"),
        ("from flash_attn.modules.mlp import FusedMLP", "no model code"),
        ("import flash_attn.cute", "No module named 'flash_attn.cute'"),
    ],
)
def test_what_is_not_offered_says_so_and_import_guards_catch_it(statement, message):
    compat.install("fa2")
    with pytest.raises(ModuleNotFoundError, match=message):
        exec(statement, {})
    assert importlib.util.find_spec("flash_attn_interface") is None


def test_an_extension_is_explained_only_if_it_is_absent_and_stood_in_for(tmp_path, monkeypatch):
    compat.install("fa3")
    for name in ("flash_attn_3._C", "flash_attn_3_cuda"):
        assert importlib.util.find_spec(name) is None
        with pytest.raises(hotshoe.HotshoeError, match="compiled extensions") as caught:
            importlib.import_module(name)
        assert caught.value.name == name
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'flash_attn_2_cuda'$"):
        importlib.import_module("flash_attn_2_cuda")
    with stand_in.bypassed(), pytest.raises(ModuleNotFoundError, match=r"_cuda'$"):
        importlib.import_module("flash_attn_3_cuda")
    (tmp_path / "flash_attn_3_cuda.py").write_text("is_real = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("flash_attn_3_cuda").is_real


def test_the_block_size_imports_and_is_refused():
    compat.install()
    from flash_attn.flash_attn_interface import _get_block_size_n

    with pytest.raises(hotshoe.UnsupportedError, match="they are normalised"):
        _get_block_size_n(torch.device("cpu"), 64, True, False)


@pytest.mark.parametrize("imported", [False, True])
def test_the_resolver_does_not_take_it_for_a_provider(imported):
    compat.install()
    for name in stand_in.MODULES["fa2"] | stand_in.MODULES["fa3"] if imported else ():
        importlib.import_module(name)
    for backend in ("fa2-standalone", "fa3-standalone", "fa4-standalone", "import:flash_attn"):
        assert {reason.code for reason in plan_on(H100, backend).reasons} == {"not-installed"}
    with hotshoe.use("fa2"), pytest.raises(hotshoe.UnavailableError):
        importlib.import_module("flash_attn").flash_attn_func(*tensors())


def test_nor_under_another_name(monkeypatch):
    wrapper = type(sys)("wrapper")
    wrapper.flash_attn_func = lambda q, k, v, causal=False, softmax_scale=None: (
        compat.flash_attn.flash_attn_func(q, k, v, 0.0, softmax_scale, causal)
    )
    for backend in ("import:hotshoe.compat.flash_attn", doubles.install(monkeypatch, "w", wrapper)):
        with hotshoe.record() as log, pytest.raises(hotshoe.UnavailableError) as caught:
            hotshoe.attention(*tensors(), backend=backend)
        assert (codes(caught), log.receipts) == ({"stand-in"}, [])


@pytest.mark.parametrize(
    ("provider", "build"),
    [
        ("fa2-standalone", "flash-attn 2.7.4, flash_attn"),
        ("fa3-standalone", "flash_attn_3 3.0.0b1, flash_attn_interface"),
        ("fa4-standalone", "flash-attn-4 4.0.0b43, flash_attn.cute"),
    ],
)
@pytest.mark.parametrize("loaded_first", [False, True])
def test_the_real_one_behind_it_serves_its_calls(real, monkeypatch, provider, build, loaded_first):
    compat.install()
    doubles.pretend(monkeypatch, H100)
    inputs = tensors(dtype=torch.bfloat16)
    if loaded_first:
        assert_matches(provider, *inputs)
    ours = [importlib.import_module(name) for name in ("flash_attn", "flash_attn_interface")]
    with hotshoe.use(provider), hotshoe.record() as log:
        for module in ours:
            out = module.flash_attn_func(*inputs, causal=True)
            assert_close(out, oracle.dense(*inputs, causal=True)[0])
    assert [(it.provider, it.build, it.calls) for it in log.receipts] == [(provider, build, 2)]
    assert [importlib.import_module(it.__name__) for it in ours] == ours
    assert importlib.import_module("flash_attn.cute").__file__.endswith("cute/__init__.py")


def test_installing_too_late_warns_and_serves_later_imports(real, monkeypatch):
    early = importlib.import_module("flash_attn")
    with pytest.warns(UserWarning, match="the real flash_attn was imported before"):
        compat.install()
    assert importlib.import_module("flash_attn").flash_attn_func is not early.flash_attn_func
    assert plan_on(H100, "fa2-standalone").build == "flash-attn 2.7.4, flash_attn"


def test_the_gate_sees_the_kernel_behind_it():
    compat.install()
    from flash_attn import flash_attn_func

    def images(seed):
        x = torch.randn(1, 32, 3, 32, generator=torch.Generator().manual_seed(seed))
        with hotshoe.use("cpu"):
            return flash_attn_func(x, x, x).transpose(1, 2).sigmoid()

    verdicts = [hotshoe.gate.run(images, images, expect=it).verdict for it in ("fa2", "cpu")]
    assert verdicts == ["wrong-kernel", "pass"]


def test_the_doctor_reports_what_is_behind_it(real):
    compat.install()
    asked = ["--require", "import:flash_attn", "--require", "import:flash_attn_3"]
    command = [sys.executable, "-m", "hotshoe", "doctor", "--json", *asked]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert [it["state"] for it in report["providers"]] == ["ready", "absent"]
    assert (report["host"]["flash-attn"], report["host"]["flash-attn-3"]) == ("2.7.4", "3.0.0b1")
    assert [it["severity"] for it in report["findings"] if it["code"] == "stand-in"] == ["info"] * 2


@pytest.mark.parametrize("link", ["==", "     "])
def test_a_pasted_listing_of_it_is_no_install(link):
    listing = (
        f"flash_attn{link}2.8.3.post2+hotshoe\nflash_attn_3{link}3.0.0+hotshoe\ntorch{link}2.9.0"
    )
    found = facts.read_reports(paste.readings(listing)).facts
    assert found.keys() & {"flash-attn", "flash-attn-3", "torch"} == {"torch"}
