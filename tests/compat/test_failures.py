"""A program that fails under `hotshoe run` is told the cause, and never a cause that it lacks."""

import json
import os
import runpy
import subprocess
import sys
import textwrap

import pytest
import torch

from hotshoe import compat
from hotshoe.compat._causes import cause_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:hotshoe. FlashAttention 3 returns"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="its programs must lack CUDA"),
]

START = """
import functools, torch
q = torch.randn(3, 8, 2, 16)
x, offsets = q.flatten(0, 1), torch.tensor([0, 8, 16, 24], dtype=torch.int32)
"""
IMPORTS = "import flash_attn as fa2, flash_attn_interface as fa3\n"
PACKED = "fa3.flash_attn_varlen_func(x, x, x, offsets, offsets, 8, 8)"
OLDER_RESULT = "api-changed", "older (out, lse)", "--only fa2"
OWN_CHECK = "no-cuda-device", "own check demands CUDA", "plain `python`"

KNOWN = {
    "unpacked": ("out, lse = fa3.flash_attn_func(q, q, q)", *OLDER_RESULT),
    "unpacked later": ("out = fa3.flash_attn_func(q, q, q)\nout, lse = out", *OLDER_RESULT),
    "unpacked from a wrapper": (
        "def f():\n    return fa3.flash_attn_func(q[:1], q[:1], q[:1])\nout, lse = f()",
        *OLDER_RESULT,
    ),
    "unpacked along a batch of two": (
        "out, _ = fa3.flash_attn_func(q[1:], q[1:], q[1:])\nout.reshape(2, 8, 32)",
        *OLDER_RESULT,
    ),
    "indexed": (f"out = {PACKED}[0].unflatten(0, (3, 8))", *OLDER_RESULT),
    "indexed later": (f"out = {PACKED}\nout = out[0]\nout.view(3, 8, 32)", *OLDER_RESULT),
    "indexed in a wrapper": (
        "def f(q):\n    return fa3.flash_attn_func(q, q, q)[0]\n"
        "with torch.inference_mode():\n    out = f(q[:1])\n    assert out.ndim == 4",
        *OLDER_RESULT,
    ),
    "an older keyword": (
        "f = functools.partial(fa3._flash_attn_forward, causal=1)\nf(q, q, q, window_size=(1, 0))",
        *("api-changed", "does not fit fa3-fwd", "--only fa2"),
    ),
    "an older order": (
        "fa3._flash_attn_forward(q, q, q, *[None] * 19, 0.25, False, (-1, -1))",
        *("api-changed", "order of another", "--only fa2"),
    ),
    "an older private call of FA2": (
        "fa2.flash_attn_interface._flash_attn_forward(q, q, q, 0.0, 1.0, False, (-1, -1), None)",
        *("api-changed", "does not fit flash-attn", "window_size_left"),
    ),
    "four results of unpad_input": (
        "from flash_attn.bert_padding import unpad_input as f\na, b, c, d = f(q, torch.ones(3, 8))",
        *("api-changed", "five values", "*_"),
    ),
    "a name of FA1": (
        "from flash_attn.flash_attn_interface import flash_attn_unpadded_func",
        *("api-changed", "renamed", "varlen"),
    ),
    "a removed helper": (
        "from transformers.modeling_flash_attention_utils import _flash_supports_window_size",
        *("api-changed", "transformers removed", "pip install transformers==4"),
    ),
    "all is_cuda": ("assert all(it.is_cuda for it in (q, q))", *OWN_CHECK),
    "is_cuda": ("assert q.is_cuda, 'no'", *OWN_CHECK),
    "a device's type": ("assert q.device.type == 'cuda' and q.size(-1) <= 256", *OWN_CHECK),
    "an if": ("if q.ndim and q.device.type != 'cuda':\n    raise ValueError", *OWN_CHECK),
    "an else": ("if torch.cuda.is_available():\n    pass\nelse:\n    raise OSError", *OWN_CHECK),
    "a move": ("q.cuda()", "no-cuda-device", "itself uses CUDA", "set its device"),
    "a submodule": (
        "from flash_attn.modules.mha import MHA",
        *("not-offered", "flash_attn.modules", "plain `python`"),
    ),
    "a submodule of FA1": (
        "import flash_attn.flash_attention",
        *("not-offered", "flash_attn.flash_attention", "plain `python`"),
    ),
    "a submodule, behind another error": (
        "try:\n    import flash_attn.models\nexcept ImportError:\n    raise OSError('get it')",
        *("not-offered", "flash_attn.models", "switch off"),
    ),
    "an extension": ("import flash_attn_3_cuda", "not-offered", "flash_attn_3_cuda", "--only fa2"),
    "FA4": ("import flash_attn.cute", "not-installed", "FlashAttention 4", "2 or 3"),
    "fp8": (
        "k = q.to(torch.float8_e4m3fn)\nfa3.flash_attn_func(q, k, k)",
        *("unsupported-fp8", "beside fp8 inputs", "bfloat16"),
    ),
}

UNRELATED = {
    "another unpacking": "out = fa3.flash_attn_func(q, q, q)\na, b = out.shape",
    "another unpacking of that shape": "out = fa3.flash_attn_func(q, q, q)\na, b = q",
    "unpacking FA2's result": "out, lse = fa2.flash_attn_func(q, q, q)",
    "the pair, misused": "a, b, c = fa3.flash_attn_func(q, q, q, return_attn_probs=True)",
    "a wrong shape": f"out = {PACKED}.unflatten(0, (5, 8))",
    "a wrong shape elsewhere": "out = fa3.flash_attn_func(q, q, q)[0]\nq[0].view(7)",
    "a wrong shape of an item": "out = fa3.flash_attn_func(q, q, q)\nfor it in out: it.view(7)",
    "not a shape": "out = fa3.flash_attn_func(q, q, q)[0]\nout.nothing",
    "a batch of one": "out = fa3.flash_attn_func(x[None], x[None], x[None])[0]\nout.view(7)",
    "a function of the same name": "def flash_attn_func(q): pass\nflash_attn_func(q, causal=True)",
    "its own unpad_input": "def unpad_input(): return range(5)\na, b, c, d = unpad_input()",
    "a check against CUDA": "assert not q.is_cuda and q.ndim == 3",
    "a check that allows the CPU": "assert q.device.type in ('cuda', 'cpu') and q.ndim == 3",
    "a raise on the CPU's path": "if not q.is_cuda:\n    if q.ndim:\n        raise OSError",
    "a bare assert": "assert q.ndim == 3, 'cuda'",
    "an error within the check": "assert q.nothing.is_cuda",
    "another module": "import flash_attention_of_my_own",
    "a fault in the fallback": "try:\n    import flash_attn.models\nexcept ImportError:\n    1 / 0",
    "a malformed call": "fa2.flash_attn_func(q, x, q)",
}


@pytest.fixture
def cause(own_imports, tmp_path):
    def cause(code, only=None):
        compat.install(only)
        (script := tmp_path / "script.py").write_text(START + ("" if only else IMPORTS) + code)
        with pytest.raises(Exception) as caught:  # noqa: PT011
            runpy.run_path(str(script))
        return cause_of(caught.value)

    return cause


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_cause_has_its_place_and_its_fix(cause, tmp_path, name):
    program, code, message, fix = KNOWN[name]
    reason = cause(program)
    assert reason.code == code
    assert reason.message.startswith(f"{tmp_path / 'script.py'}:")
    assert message in reason.message
    assert fix in reason.fix


@pytest.mark.parametrize("name", UNRELATED)
def test_an_unrelated_error_is_not_blamed(cause, name):
    assert cause(UNRELATED[name]) is None


@pytest.mark.parametrize(
    ("only", "program", "other"),
    [
        ("fa2", "import flash_attn_interface", "fa3"),
        ("fa3", "from flash_attn.bert_padding import pad_input", "fa2"),
        ("fa3", "import importlib.metadata as it\nit.version('flash-attn')", "fa2"),
    ],
)
def test_a_generation_that_was_left_out(cause, only, program, other):
    assert cause(program, only).fix == f"drop `--only`, or give `--only {other}`"


def test_the_flag_for_a_backend_is_given_only_if_it_chose_that_backend(cause, monkeypatch):
    monkeypatch.setenv("HOTSHOE_BACKEND", "fa2")
    assert "--backend auto" in cause("fa2.flash_attn_func(q, q, q)").fix
    chosen = "import hotshoe\nwith hotshoe.use('fa3'):\n    fa2.flash_attn_func(q, q, q)"
    assert "--backend" not in cause(chosen).fix


def test_transformers_own_check(cause):
    program = "import models\nmodels.decoder(implementation='flash_attention_2')"
    assert "hotshoe.attach" in cause(program).fix


def run(tmp_path, code, *options):
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "-m", "hotshoe", "run", *options, "script.py"]
    return subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)


def test_the_last_lines_give_a_flag_that_helps(tmp_path):
    code = f"""{START}
try:
    from flash_attn_interface import flash_attn_func
except ImportError:
    from flash_attn import flash_attn_func
    out = flash_attn_func(q, q, q)
else:
    out, lse = flash_attn_func(q, q, q)
"""
    failed = run(tmp_path, code, "--backend", "cpu")
    receipt, cause, fix = failed.stderr.splitlines()[-3:]
    assert failed.returncode == 1
    assert receipt.startswith("hotshoe: cpu (")
    assert cause.startswith(f"hotshoe: the program failed at {tmp_path / 'script.py'}:12: ")
    assert "`hotshoe run --only fa2`" in fix
    helped = run(tmp_path, code, "--backend", "cpu", "--only", "fa2")
    assert (helped.returncode, helped.stderr.splitlines()) == (0, [receipt])


# None of these imports torch, so they start at once.
WORK = """
import multiprocessing, subprocess, sys
def work():
    import flash_attn_2_cuda
def child():
    return subprocess.run([sys.executable, "-c", "import script; script.work()"])
def process(method):
    (worker := multiprocessing.get_context(method).Process(target=work)).start()
    worker.join()
    return worker.exitcode
def handled(status):
    try:
        work()
    except ImportError:
        sys.exit(status)
if __name__ == "__main__":
    """


@pytest.mark.parametrize(
    ("main", "status", "is_explained"),
    [
        ("sys.excepthook = lambda *error: None; work()", 1, True),
        ("handled(3)", 3, True),
        ("child(); child().check_returncode()", 1, True),
        ("sys.exit(process('spawn'))", 1, True),
        ("sys.exit(process(None))", 1, True),
        ("handled(0)", 0, False),
        ("child()", 0, False),
        ("child(); 1 / 0", 1, False),
        ("sys.exit(4)", 4, False),
    ],
)
def test_the_cause_comes_from_whichever_process_ended_the_run(tmp_path, main, status, is_explained):
    done = run(tmp_path, WORK + main, "--json")
    assert done.returncode == json.loads(done.stderr.splitlines()[-1])["status"] == status
    assert done.stderr.count("hotshoe: the program failed at") == is_explained
    assert done.stderr.count("[not-offered]") == is_explained
