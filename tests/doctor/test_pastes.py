import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotshoe
from hotshoe.core.causes import known_cause
from hotshoe.diagnosis import other_machine, paste
from mangling import MANGLINGS

PASTES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in (Path(__file__).parent.parent / "data/pastes").iterdir()
}
SO = "ImportError: /venv/flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so: undefined symbol: "
C10_ERROR = "_ZN3c105ErrorC2ENS_14SourceLocationE"
IN_A_CALL = '  File "/src/attention.py", line 97\n    x = flash_attn_varlen_func(q, k, v)[0]\n'
NO_BUILD = (
    "FileNotFoundError: Cannot find a build variant for this system in some/kernel (revision: 1)"
)
TORCH_LACKS_IT = "sm_120 is not compatible with the current PyTorch installation."
OUT_OF_RANGE = (
    "ImportError: `kernels` is either not installed or uses an incompatible version. Please "
    "install a compatible version (0.15.2 <= version < 0.16.0), e.g. `pip install kernels==0.15.2`"
)
UNVERSIONED = "ValueError: Either a revision or a version must be specified."
DEMANDED = "ImportError: packages that were not found in your environment: flash_attn."
# A message that says nothing of attention by itself, and the context in which it does.
GENERIC = [
    (
        "unflatten: Provided sizes [1, 512] don't multiply up to the size of dim 0 (40)",
        IN_A_CALL,
        "api-changed",
    ),
    ("not enough values to unpack (expected at least 2, got 1)", IN_A_CALL, "api-changed"),
    (
        "ValueError: too many values to unpack (expected 4)",
        "    q, indices, offsets, longest = unpad_input(q, mask)\n",
        "api-changed",
    ),
    (
        "ModuleNotFoundError: No module named 'torch'",
        "Collecting flash-attn\n  Getting requirements to build wheel ...\n",
        "build-isolation",
    ),
    ("CUDA error: an illegal memory access was encountered", IN_A_CALL, "bad-varlen-metadata"),
    (
        'torch_call_dispatcher( "aten::sum", "IntList_out", stack.data(), TORCH_ABI_VERSION) '
        "API call failed at /include/torch/csrc/stable/ops.h, line 900",
        "flash_attn_interface.py:291, in _flash_attn_backward\n",
        "hub-gqa-backward",
    ),
    ("undefined symbol: cuTensorMapEncodeTiled", SO.partition("undef")[0], "torch-abi-mismatch"),
]  # fmt: skip
ERRORS = [
    (SO + "_ZN3c104cuda9SetDeviceEi", "torch-abi-mismatch"),
    (SO + "_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_ib", "torch-abi-mismatch"),
    (SO + "_ZN2at4_ops5zeros4callEN3c108ArrayRef", "torch-abi-mismatch"),
    ("undefined symbol: _ZN3c10... #1234", "torch-abi-mismatch"),
    ("ImportError: DLL load failed while importing flash_attn_2_cuda: ...", "torch-abi-mismatch"),
    (SO + C10_ERROR + "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", "cxx11-abi-mismatch"),
    (SO + C10_ERROR + "Ss", "cxx11-abi-mismatch"),
    ("ImportError: libc10.so: cannot open shared object file", "torch-not-imported"),
    ("ImportError: libc10_cuda.so: cannot open shared object file", "torch-without-cuda"),
    ("ImportError: libcudart.so.11.0: cannot open shared object file", "cuda-runtime-missing"),
    ("ImportError: /lib/libc.so.6: version `GLIBC_2.32' not found (required by", "glibc-too-old"),
    ("CUDA error: no kernel image is available for execution", "gpu-arch-unsupported"),
    (TORCH_LACKS_IT, "gpu-arch-unsupported"),
    (
        "CUDA error (/third_party/flash-attention/hopper/flash_fwd_launch_template.h:188): "
        "invalid argument",
        "gpu-arch-unsupported",
    ),
    ("RuntimeError: FlashAttention only supports Ampere GPUs or newer.", "gpu-arch-unsupported"),
    ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "driver-too-old"),
    (NO_BUILD, "hub-variant-missing"),
    (
        "FileNotFoundError: Kernel `a/b` at revision main does not have build: "
        "torch29-cxx11-cu130-aarch64-linux",
        "hub-variant-missing",
    ),
    (
        f"{NO_BUILD}. Available variants: torch-stable-abi29-cu130-x86_64-linux",
        "hub-client-too-old",
    ),
    ("huggingface_hub.errors.OfflineModeIsEnabled: Cannot reach the endpoint", "hub-offline"),
    ("ValueError: Kernel repository 'a/b' could not verify publisher trust", "hub-unreachable"),
    ("ValueError: Kernel repository 'a/b' is not from a trusted publisher.", "hub-untrusted"),
    ("RuntimeError: the files do not match the digest in the metadata", "hub-build-damaged"),
    (UNVERSIONED, "client-pin-conflict"),
    (OUT_OF_RANGE, "client-pin-conflict"),
    ("Requires Flash-Attention version >=2.7.1,<=2.8.2 but got 2.8.3.", "client-pin-conflict"),
    ("module 'cutlass.cute.core' has no attribute 'ThrMma'", "cutlass-dsl-mismatch"),
    ("TypeError: fmax() takes 2 positional arguments but 3 were given", "cutlass-dsl-mismatch"),
    ("ModuleNotFoundError: No module named 'cutlass.utils.ampere_helpers'", "cutlass-dsl-mismatch"),
    ("ModuleNotFoundError: No module named 'flash_attn.ops'", "namespace-collision"),
    ("TypeError: forward() got an unexpected keyword argument 'window_size_left'", "api-changed"),
    ("ImportError: cannot import name 'flash_attn_unpadded_qkvpacked_func' from", "api-changed"),
    ("packages that were not found in your environment: einops, flash_attn. Run", "not-installed"),
    ("    assert FLASH_ATTN_2_AVAILABLE\nAssertionError", "not-installed"),
    ("ModuleNotFoundError: No module named 'dropout_layer_norm'", "not-installed"),
    ("ModuleNotFoundError: No module named 'rotary_emb'", "not-installed"),
    ("ModuleNotFoundError: No module named 'flash_attn_interface'", "not-installed"),
    ("ModuleNotFoundError: No module named 'flash_attn.cute'", "not-installed"),
    ("UserWarning: flash_attn was requested, but nvcc was not found.", "toolkit-missing"),
    ("OSError: CUDA_HOME environment variable is not set.", "toolkit-missing"),
    ("ValueError: Flash Attention 2 is not available on CPU.", "no-cuda-device"),
    *((context + message, code) for message, context, code in GENERIC),
]  # fmt: skip


@pytest.mark.parametrize(("message", "code"), ERRORS)
def test_each_error_is_recognised_however_it_is_mangled(doctor, message, code):
    clean = doctor(message)
    assert clean["faults"] == {(code, "error")}
    assert all(finding["message"] and finding["fix"] for finding in clean["findings"])
    for name, mangle in MANGLINGS.items():
        if isinstance(mangled := mangle(message), str):
            found = other_machine.diagnose(mangled, {}).findings
            assert [it.code for it in found if it.severity == "error"] == [code], name


@pytest.mark.parametrize(("message", "context", "code"), GENERIC)
def test_a_generic_error_is_not_blamed_on_attention_without_context(doctor, message, context, code):
    frame = 'File "/app/io.py", line 3, in read\n' if "CUDA error" in message else ""
    assert not doctor(f"flash_attn 2.7.4\ntorch 2.5.1\n{frame}{message}")["faults"]
    far = doctor(f"{context}{'step 1 loss 0.5 ' * 1000}{frame}{message}")["faults"]
    assert far <= ({("unrecognised", "error")} if "Error" in context else set())


def test_a_live_error_is_read_by_the_same_table_but_never_by_a_guess():
    assert known_cause(SO + C10_ERROR + "Ss").code == "cxx11-abi-mismatch"
    assert known_cause("undefined symbol: anything").code == "torch-abi-mismatch"
    assert known_cause("No module named 'flash_attn_2_cuda'") is None  # broken, not absent
    assert known_cause("an illegal memory access was encountered") is None


LINUX = {"os": "linux", "arch": "x86_64"}
EXPECTED = {
    "incident": (
        LINUX | {
            "torch": "2.13.0+cu130", "cuda": "13.0", "kernels": "0.14.1", "transformers": "5.12.1",
            "diffusers": "0.40.0", "huggingface-hub": "1.23.0", "python": "3.12.11",
            "glibc": "2.39", "gpu": "H100", "capability": "9.0", "driver": "580.65.06",
        },
        {("hub-client-too-old", "error")},
    ),
    "diffusers-env": (
        {
            "torch": "2.12.1+cu126", "cuda": "12.6", "transformers": "5.19.0", "python": "3.10.14",
            "diffusers": "0.41.0", "huggingface-hub": "2.8.0", "os": "linux", "arch": "aarch64",
            "glibc": "2.31", "gpu": "GH200", "capability": "9.0",
        },
        {("client-pin-conflict", "error")},
    ),
    "transformers-env": (
        {
            "torch": "2.13.0", "cuda": "none", "transformers": "5.14.1", "kernels": "0.16.1",
            "huggingface-hub": "1.10.0", "python": "3.13.2", "os": "darwin", "arch": "aarch64",
        },
        {("client-pin-conflict", "warning")},
    ),
    "vllm-env": (
        LINUX | {
            "torch": "2.11.0+rocm7.2", "rocm": "7.2", "vllm": "0.35.0", "python": "3.12.3",
            "glibc": "2.39",
        },
        set(),
    ),
    "conda-list": (
        {
            "torch": "2.5.1", "cuda": "12.1", "transformers": "4.57.1", "python": "3.10.16",
            "huggingface-hub": "0.36.0", "flash-attn": "2.7.4.post1", "gpu": "T4",
            "capability": "7.5", "driver": "570.86.15",
        },
        {("gpu-arch-unsupported", "warning")},
    ),
    "requirements": (
        {
            "torch": "2.10.0", "cuda": "12.8", "kernels": "0.16.2", "transformers": "5.12.0",
            "flash-attn": "2.8.3",
        },
        {
            ("client-pin-conflict", "error"), ("torch-abi-mismatch", "error"),
            ("version-uncertain", "warning"),
        },
    ),
    "sglang-env": (
        {
            "torch": "2.13.0+cu130", "cuda": "13.0", "transformers": "5.17.0", "python": "3.12.11",
            "flash-attn-3": "3.0.0", "gpu": "B200", "capability": "10.0", "driver": "570.148.08",
        },
        {("gpu-arch-unsupported", "warning"), ("driver-too-old", "warning")},
    ),
    "comfyui": (
        {"torch": "2.9.1+cu128", "cuda": "12.8", "os": "windows", "gpu": "RTX 5090",
         "capability": "12.0"},
        {("torch-abi-mismatch", "error")},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PASTES)
def test_each_report_is_read_and_its_mangled_forms_read_the_same(doctor, name):
    clean = doctor(PASTES[name])
    assert (clean["host"], clean["faults"]) == EXPECTED[name]
    differing = {}
    for mangling, mangle in MANGLINGS.items():
        # Once its line has no end, a comment cannot be told from a pin.
        if (name, mangling) == ("requirements", "one paragraph"):
            continue
        if (report := doctor(mangle(PASTES[name]))) != clean:
            differing[mangling] = set(report["host"].items()) ^ set(clean["host"].items())
    assert not differing


COLOURED = "\x1b[1;31mtorch 2.13.0\x1b[0m\r\n" * 5


@pytest.mark.parametrize(
    "content",
    [
        f"{COLOURED}\u2502".encode()[:-1],  # cut within a character
        COLOURED.encode("utf-16")[:-1],
        COLOURED.encode("utf-16-le"),
        COLOURED.encode("utf-32"),
        *("\u2502 torch \u2502 2.13.0 \u2502\n".encode(it) for it in ("utf-16-le", "utf-16-be")),
        b"\xfe\xff" + "torch\uff1a2.13.0".encode("utf-16-be"),
        COLOURED.encode() + b"\xff\x81" + bytes(300),
        b"$ pip list\n" + COLOURED.encode("utf-16"),  # as PowerShell's >> appends
        *(
            f"{words}\n{COLOURED}".encode(page)
            for words, page in (
                ("\u041e\u0448\u0438\u0431\u043a\u0430", "cp1251"),
                ("\u627e\u4e0d\u5230", "gbk"),
                ("sp\xe9cifi\xe9", "cp850"),
            )
        ),
    ],
    ids=lambda content: f"{len(content)}-bytes",
)
def test_short_damaged_and_mixed_encodings_are_read(doctor, content):
    assert doctor(content)["host"] == {"torch": "2.13.0"}


def test_the_incidents_own_log_gives_one_fix_that_suits_its_neighbours(doctor):
    (finding,) = [it for it in doctor(PASTES["incident"])["findings"] if it["severity"] == "error"]
    assert "torch-stable-abi29-cu130-x86_64-linux" in finding["message"]
    assert finding["fix"] == "pip install kernels==0.15.2 transformers==5.14.1"


def test_a_newer_clients_reasons_describe_the_machine(doctor):
    log = (
        f"kernels 0.16.1\n{NO_BUILD}:\n\n"
        "torch212-cxx11-cu130-x86_64-linux: Torch version (2.12) does not match environment "
        "Torch version (2.13)\ntorch213-cxx11-cu132-x86_64-linux: CUDA version (13.2) is not "
        "compatible with system CUDA version (13.0)"
    )
    report = doctor(log)
    assert report["host"] == {"kernels": "0.16.1", "torch": "2.13", "cuda": "13.0"}
    assert "The nearest is torch21" in report["findings"][0]["message"]


def no_build_in(name, *builds):
    message = NO_BUILD.replace("some/kernel", f"kernels-community/{name}")
    return f"{message}. Available variants: {', '.join(builds)}" if builds else message


EXACT, STABLE = (f"torch{tag}-cu130-x86_64-linux" for tag in ("212-cxx11", "-stable-abi29"))
DOTTED = "torch-2.13-cuda-13.0-cpython-3.10-abi3-x86_64-linux"
QUOTED_SOURCE = 'f"Cannot find a build variant for this system in {repo_id} (revision: {revision})"'
EARLY_NO_BUILD = "Kernel `kernels-community/flash-attn3` at revision main does not have build: "


@pytest.mark.parametrize(
    ("lines", "client", "expected"),
    [
        (
            [no_build_in("flash-attn2", EXACT), no_build_in("flash-attn3", EXACT, STABLE)] * 2,
            "0.14.1",
            {"fa2-hub": ("variant-missing", "v2 has"), "fa3-hub": ("client-too-old", STABLE)},
        ),
        (
            [QUOTED_SOURCE, no_build_in("flash-attn3", STABLE)],
            "0.14.1",
            {"fa3-hub": ("client-too-old", STABLE)},
        ),
        (
            [no_build_in("flash-attn3").partition(" (")[0], "and so on"],
            "0.14.1",
            {"fa3-hub": ("client-too-old", "2026-07-15")},
        ),
        (
            [no_build_in("flash-attn3-fork", EXACT), "step 1 " * 300, STABLE],
            "0.16.1",
            {None: ("variant-missing", f"nearest is {EXACT}")},
        ),
        ([no_build_in("other", DOTTED)], "0.16.1", {None: ("client-too-old", DOTTED)}),
        (
            [no_build_in("flash-attn3")],
            "0.16.1",
            {"fa3-hub": ("variant-missing", "yet hotshoe would")},
        ),
    ],
)
def test_each_no_build_error_is_judged_by_its_own_list_of_builds(doctor, lines, client, expected):
    for name in ("crlf", "one paragraph", "wrapped at 57", "worker", "box"):
        text = MANGLINGS[name]("\n".join(lines))
        findings = doctor(text, torch="2.13.0+cu130", kernels=client)["findings"]
        errors = [it for it in findings if it["severity"] == "error"]
        assert [it["provider"] for it in errors] == list(expected), name
        for error, (code, words) in zip(errors, expected.values(), strict=True):
            assert error["code"] == f"hub-{code}"
            assert words in error["message"]


def test_an_early_client_names_the_machine_by_the_build_that_it_wants(doctor):
    report = doctor(f"{EARLY_NO_BUILD}torch213-cxx11-cu130-x86_64-linux", kernels="0.10.4")
    assert report["host"].items() >= {("torch", "2.13"), ("cuda", "13.0"), ("arch", "x86_64")}
    assert report["findings"][0]["code"] == "hub-client-too-old"
    assert STABLE in report["findings"][0]["message"]


def test_a_cpu_torch_beside_a_gpu_and_flash_attn_is_flagged(doctor):
    text = "PyTorch version: 2.13.0+cpu\nGPU 0: NVIDIA H100"
    assert not doctor(text)["faults"]
    assert doctor(f"{text}\nflash_attn 2.7.4")["faults"] == {("torch-without-cuda", "warning")}


def broken(extension):
    path = f"/envs/vllm/lib/python3.12/site-packages/{extension}.so"
    return f"flash_attn_2_cuda found\nImportError: {path}: undefined symbol: _ZN2at4_ops"


@pytest.mark.parametrize(
    ("text", "settings", "advice", "never"),
    [
        (broken("flash_attn_2_cuda"), {}, "--force-reinstall flash-attn", "vllm"),
        (
            broken("flash_attn_2_cuda"),
            {"torch": "2.7.0+cu126"},
            "cu12torch2.7cxx11abiTRUE-cp312",
            "fa2-hub",
        ),
        (broken("flash_attn_2_cuda"), {"torch": "2.13.0+cu130"}, "FORCE_BUILD=TRUE", "vllm"),
        (
            broken("flash_attn_2_cuda"),
            {"torch": "2.13.0+cu130", "gpu": "T4"},
            "needs an Ampere GPU",
            "fa2-hub",
        ),
        (PASTES["comfyui"], {}, "for Windows, torch 2.9 and CUDA 12", "fa2-hub"),
        (broken("flash_attn_3/_C.abi3"), {"torch": "2.13.0+cu130"}, "whl/cu130", "cu13torch"),
        (broken("vllm/_C.abi3"), {}, "the vllm release", "flash-attn"),
        (f"{broken('flash_attn_2_cuda')}\n{DEMANDED}", {}, "flash-attn", "tells which"),
        (DEMANDED, {"cuda": "none"}, "attn_implementation='sdpa'", "import flash_attn"),
        (f"{TORCH_LACKS_IT}\nno kernel image is available", {}, "build of torch", "provider"),
        (UNVERSIONED, {"transformers": "5.27.1"}, "pass version=", "pip install"),
        (
            UNVERSIONED,
            {"transformers": "5.12.1"},
            "pip install kernels==0.15.2 transformers==5.14.1",
            "version=",
        ),
        (OUT_OF_RANGE, {"transformers": "5.14.1"}, "pip install kernels==0.15.2", "transformers"),
        (
            f"{NO_BUILD}:\n".replace("some/kernel", "kernels-community/flash-attn2")
            + "torch213-cxx11-cu130-x86_64-linux: Torch version (2.13) does not match",
            {"torch": "2.14.0+cu130", "transformers": "5.15.1"},
            "flash-attn2@v3",
            "pip install",
        ),
    ],
)
def test_one_error_gets_one_fix_that_suits_the_machine(doctor, text, settings, advice, never):
    (fix,) = [it["fix"] for it in doctor(text, **settings)["findings"] if it["severity"] == "error"]
    assert advice in fix
    assert never not in fix
    assert "<package>" not in fix


@pytest.mark.parametrize(
    "text",
    [
        "OfflineModeIsEnabled: Cannot reach https://hub.test/api/datasets/imdb: offline mode",
        "OfflineModeIsEnabled: Cannot reach https://hub.test/gpt2/resolve/main/config.json",
        "Compiled kernels: 0.53 s, launched kernels 0.12ms.\ntransformers 5.14.1",
        "kernels==0.15.*\ntransformers==5.14.*",
        "`flash-attention` package not found, consider installing for better performance: "
        "No module named 'flash_attn'.",
        broken("torchaudio/lib/libtorchaudio"),
        "Tried flash_attn-2.8.3+cu12torch2.7cxx11abiTRUE-cp312-cp312-linux_x86_64.whl, then\n"
        "flash_attn-2.8.3+cu12torch2.8cxx11abiTRUE-cp312-cp312-linux_x86_64.whl\ntorch 2.8.0+cu128",
    ],
)  # fmt: skip
def test_a_lookalike_is_no_fault(doctor, text):
    assert not doctor(text)["faults"]


def test_requirements_that_cannot_work_together_are_an_error(doctor):
    faults = doctor('dependencies = ["transformers<5.13", "kernels>=0.16.1"]')["faults"]
    assert faults == {("client-pin-conflict", "error"), ("version-uncertain", "warning")}


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("torch 2.13.0\nCUDA runtime version: 12.4.1\nCUDA Version: 12.8", {"torch": "2.13.0"}),
        ("torch 2.13.0\nnvidia-cuda-runtime-cu12 12.8.90", {"torch": "2.13.0", "cuda": "12.8"}),
        ("torch.__version__ = '2.1.0a0+32f93b1'", {"torch": "2.1.0a0"}),
        ("torch==2.14.0.dev20260701+cu132", {"torch": "2.14.0.dev20260701+cu132", "cuda": "13.2"}),
        ("flash-attn 2.8.0post2", {"flash-attn": "2.8.0post2"}),
        ("pip install -U torch==2.13 kernels==0.14.1", {"torch": "2.13", "kernels": "0.14.1"}),
        ("kernels 0.14.1\nTry: pip install a==1 kernels==0.15.2", {"kernels": "0.14.1"}),
        ("vllm requires torch==2.9.0, but you have torch 2.13.0", {"torch": "2.13.0"}),
        ("Uninstalling kernels-0.14.1:\ninstalled kernels-0.16.1", {"kernels": "0.16.1"}),
        (" + kernels==0.16.1\n - kernels==0.14.1", {"kernels": "0.16.1"}),
        (
            "Requirement already satisfied: kernels>=0.14 in /lib (from a) (0.14.1)",
            {"kernels": "0.14.1"},
        ),
        ('[{"name": "kernels", "version": "0.14.1"}]', {"kernels": "0.14.1"}),
        ('[{"name":"kernels","version":"0.14.1"}]', {"kernels": "0.14.1"}),  # as uv prints it
        (f"{OUT_OF_RANGE}\ntransformers 5.14.1", {"transformers": "5.14.1"}),
        ("fix: pip install kernels==0.15.2 transformers==5.14.1", {}),
        (
            "PyTorch 2.13 with CUDA 13.0, kernels is 0.14.1",
            {"torch": "2.13", "cuda": "13.0", "kernels": "0.14.1"},
        ),
        (
            "torch 2.8.0 (cu128) on 8xA100",
            {"torch": "2.8.0", "cuda": "12.8", "gpu": "A100", "capability": "8.0"},
        ),
        (
            "torch-2.13.0-cp312-cp312-manylinux_2_28_aarch64.whl",
            {"torch": "2.13.0", "arch": "aarch64"},
        ),
        ("torch>=2.12,<2.14", {"torch": "2.13"}),
        ("torch>=2.12,<3", {}),
        ("kernels>=0.14\ntransformers\nsglang-kernels 0.4.1\ntorchaudio 2.1", {}),
        ("PyTorch version: N/A\n- Transformers version: not installed\nOS: <fill in>", {}),
    ],
)
def test_only_what_is_installed_counts(doctor, text, host):
    assert doctor(text)["host"] == host


@pytest.mark.parametrize("text", ["pytorch 2.1.0 conda\ntorch 2.4.0 pypi", "I am on torch2.10"])
def test_a_doubtful_version_is_flagged_until_it_is_set(doctor, text):
    assert doctor(text)["faults"] == {("version-uncertain", "warning")}
    assert not doctor(text, torch="2.4")["faults"]


def test_it_says_what_it_could_not_tell(doctor):
    (finding,) = doctor("It does not work.")["findings"]
    assert finding["code"] == "cannot-tell"
    assert "torch's version" in finding["message"]


def test_nothing_of_the_paste_is_echoed(doctor):
    text = PASTES["incident"].replace("2.13.0+cu130", "2.13.0+secret")
    text = text.replace("kernels-community/flash-attn3", "secret/secret").replace("80GB", "secret")
    printed = json.dumps(doctor(text), default=list)
    assert "hub-client-too-old" in printed
    assert not any(word in printed for word in ("secret", "someone", "not-a-real-token"))


PIECES = [word for text in PASTES.values() for word in text.split()]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES) | st.text("0123456789.+=<>:*\n\u0663"), max_size=60))
def test_any_shuffle_of_real_words_is_diagnosed(words):
    for glue in (" ", ""):
        assert other_machine.diagnose(glue.join(words), {}).findings


def test_facts_at_the_end_of_a_long_log_count(doctor):
    log = "[rank0]: step 1, loss 0.5, using torch\n" * 60_000
    assert doctor(log + PASTES["incident"]) == doctor(PASTES["incident"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\xef\xbb\xbf\r\n", "is empty"), (b"\x89PNG\r\n", "is an image"), (b"\x7fELF", "binary")],
)
def test_unreadable_input_names_the_cause(doctor, content, cause):
    with pytest.raises(hotshoe.InputError, match=cause):
        doctor(content)


def test_a_source_that_cannot_be_opened_names_the_cause(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)  # as where it is closed
    for source, cause in (("-", "is empty"), ("~nobody-at-all/log", "cannot read")):
        with pytest.raises(hotshoe.InputError, match=cause):
            paste.read(source)


def test_input_past_the_limit_is_refused_from_a_file_and_from_a_pipe(tmp_path):
    huge = tmp_path / "huge.log"
    with huge.open("wb") as file:
        file.truncate(paste.LIMIT + 1)
    for source, piped in ((huge, b""), ("-", bytes(paste.LIMIT + 1)), (tmp_path / "no", b"")):
        command = [sys.executable, "-m", "hotshoe", "doctor", "--from", source]
        done = subprocess.run(command, input=piped, capture_output=True)
        assert done.returncode == 2
        assert (b"cannot read" if source == tmp_path / "no" else b"over 50 MB") in done.stderr
