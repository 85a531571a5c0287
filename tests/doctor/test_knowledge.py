"""Every entry of doctor's tables is found by its own example, and gives a fix in any setting."""

import itertools
import json
import re

import pytest

import cause_table
from hotshoe.core.causes import CAUSES, known_cause, squeeze
from hotshoe.diagnosis import other_machine
from hotshoe.diagnosis.advice import Advice, traits_in
from hotshoe.diagnosis.knowledge.owners import BY_NAME, OWNERS
from hotshoe.diagnosis.knowledge.programs import PROGRAMS
from hotshoe.diagnosis.machine import Machine, parse_settings
from lanes import ROOT
from mangling import MANGLINGS

THREADS = [
    json.loads(line) for line in (ROOT / "tests/data/doctor-pastes.jsonl").read_text().splitlines()
]
MACHINES = [
    Machine(parse_settings(it.split()))
    for it in (
        "",
        "torch=2.6.0+cu124 python=3.11 gpu=A100 flash-attn=2.8.3",
        "torch=2.16.0+cu132 gpu=B200 vllm=0.36.0 os=linux",
        "torch=2.1.2+cu118 gpu=T4 os=windows vllm=0.6.3 transformers=4.31",
        "torch=2.8.0+rocm6.4",
        "torch=2.9.0 cuda=none os=darwin",
    )
]


def errors_of(text, **settings):
    facts = parse_settings(f"{name}={value}" for name, value in settings.items())
    return [it for it in other_machine.diagnose(text, facts).findings if it.severity == "error"]


@pytest.mark.parametrize("cause", CAUSES, ids=lambda it: it.example[-40:])
def test_a_cause_is_found_by_its_example_however_that_is_mangled(cause):
    assert cause.source
    for name in ("crlf", "one paragraph", "wrapped at 57", "worker", "box", "html", "json"):
        (found,) = errors_of(MANGLINGS[name](cause.example))
        assert (found.code, found.message.endswith(cause.meaning)) == (cause.code, True), name
    live = known_cause(cause.example)
    assert live is None or "{" not in live.fix


@pytest.mark.parametrize("cause", CAUSES, ids=lambda it: it.example[-40:])
def test_a_cause_has_a_whole_fix_for_every_owner_program_and_machine(cause):
    owners = [
        *OWNERS,
        *[None] * (not (cause.owner or cause.only_for or cause.fix == "{reinstall}")),
    ]
    programs = [[], *([f"in:{it.name}"] for it in PROGRAMS[::3])]
    for owner, shown, machine in itertools.product(owners, programs, MACHINES):
        if owner or all("{package}" not in it for it in cause.patterns):
            assert not re.search(r"[{}]", Advice(machine, shown, owner, cause).fix(cause.ways))


@pytest.mark.parametrize("owner", OWNERS, ids=lambda it: it.name)
def test_an_owners_unknown_error_is_an_error_with_its_way_round(owner):
    (found,) = errors_of(owner.example)
    assert (found.code, found.message.startswith(f"{owner.name}: ")) == ("unrecognised", True)
    assert owner.source


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda it: it.name)
def test_a_program_is_found_and_its_own_switch_is_the_fix(program):
    assert f"in:{program.name}" in traits_in(squeeze(program.example), "")
    (found,) = errors_of(f"{program.example}\nRuntimeError: FlashAttention does not like this")
    assert (
        found.fix == Advice(MACHINES[0], [f"in:{program.name}"], BY_NAME["flash-attn"], None)["off"]
    )
    assert program.source


# For each thread, by the end of its address: words of a fix that has what solved it there.
FIXES = {
    "flash-attention/issues/709": "FORCE_BUILD=TRUE",
    "flash-attention/issues/928": "FORCE_BUILD=TRUE",
    "MeshAnything/issues/20": "libstdcxx-ng",
    "flash-attention/issues/825": "CUDA toolkit 12.1",
    "FlashMLA/issues/79": "CUDA toolkit 12.9",
    "nano-aha-moment/issues/3": "cu12torch2.5cxx11abiFALSE-cp312",
    "llm-jp-sft/pull/41": "setuptools wheel",
    "flash-attention/issues/1481": "subdirectory=hopper",
    "forge-classic/issues/411": "uninstall -y xformers",
    "tabbyAPI/issues/5": "uninstall -y flash-attn",
    "vllm/pull/43684": "SDPA in its place",
    "pytorch/pull/189297": "quack-kernels==",
    "sglang/issues/23985": "--attention-backend triton",
    "transformers/pull/41542": "attn_implementation='sdpa'",
    "OmniParser/issues/224": "hotshoe run",
    "pytorch/issues/149132": "as many heads as q",
    "SageAttention/issues/173": "SageAttention@v2.2.0",
    "DepthAnythingV2/issues/27": "uninstall -y xformers",
    "xformers/issues/1251": "uninstall -y xformers",
    "sam2/issues/65": "allow the math",
    "Qwen3/issues/710": "torch.float16",
    "Qwen3/issues/406": "torch.bfloat16",
    "AutoCompressors/issues/15": "cast q, k and v",
    "MochiWrapper/issues/91": "triton-windows",
    "flash-attention/issues/2427": "attn_implementation='sdpa'",
    "DeepSeek-OCR/issues/7": "transformers==4.47.1",
    "diffusers/pull/14016": "set_attention_backend('native')",
    "transformers/pull/47863": "flash-attn2@v3",
    "transformers/issues/46291": "kernels==0.15.2 transformers==5.14.1",
    "ms-swift/issues/6617": "TORCH_SDPA",
}


@pytest.mark.parametrize("thread", THREADS, ids=lambda it: it["source"].split("/", 4)[-1])
def test_a_public_report_gets_its_fix_or_is_left_alone(doctor, thread):
    report = doctor(thread["paste"])
    first = report["findings"][0]
    if thread["family"] == "unrelated":
        assert (report["holds"], first["code"]) == (True, "not-attention")
    else:
        (words,) = [it for end, it in FIXES.items() if thread["source"].endswith(end)]
        assert (report["holds"], words in first["fix"]) == (False, True), first


BROKEN = "ImportError: /site-packages/flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9Set\n"


@pytest.mark.parametrize(
    ("more", "settings", "words"),
    [
        ("uv pip install x", dict(torch="2.8.0+cu128", python="3.12"), "`uv pip install --no-deps"),
        (
            "",
            dict(torch="2.6.0+cu126", python="3.10"),
            "2.7.4.post1+cu12torch2.6cxx11abiTRUE-cp310",
        ),
        ("", dict(torch="2.8.0+cu128", python="3.12", glibc="2.31"), "FORCE_BUILD=TRUE"),
        ("", dict(torch="2.8.0+cu128", python="3.12", arch="aarch64"), "FORCE_BUILD=TRUE"),
        ("GPU: MI300X", dict(torch="2.8.0+rocm6.4"), "flash-attn==2.8.3`, which takes an hour"),
        ("GPU: Radeon 7900", dict(torch="2.8.0+rocm6.4"), "no AMD GPU but the Instinct"),
        ("C:\\ComfyUI\\python_embeded", {}, "python_embeded\\python.exe -m pip uninstall"),
        ('File "/site-packages/vllm/entrypoints/llm.py"', {}, "vLLM brings its own"),
    ],
)
def test_the_fix_follows_the_platform_the_installer_and_the_program(more, settings, words):
    assert words in errors_of(BROKEN + more, **settings)[0].fix


def test_the_deepest_cause_comes_first_and_alone():
    shallow = "ImportError: the package flash_attn seems to be not installed.\n"
    for text in (shallow + BROKEN, BROKEN + shallow):
        assert [it.code for it in errors_of(text)] == ["torch-abi-mismatch"]


def test_a_warning_of_attentions_does_not_take_the_blame_for_another_error(doctor):
    warning = "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions.\n" + "loading\n" * 60
    error = 'Traceback (most recent call last):\n File "/app/io.py", line 3, in read\nKeyError: 1'
    assert doctor(warning)["faults"] == {("torch-abi-mismatch", "error")}
    assert doctor(warning + error)["findings"][0]["code"] == "not-attention"


def test_attentions_error_is_found_among_thousands_of_others():
    names = ("".join(it) for it in itertools.permutations("abcdefg"))
    others = "".join(f'File "/app/{it}.py", line 1\nKeyError: 1\n' for it in names)
    (found,) = errors_of(others + BY_NAME["xformers"].example + others)
    assert found.code == "unrecognised"


def test_the_docs_table_is_current():
    assert cause_table.PAGE.read_text(encoding="utf-8") == cause_table.current_page()
