"""The shapes that a report can take. Each input is written for its shape."""

import pytest

from hotshoe.diagnosis import other_machine

HEADING = "Traceback (most recent call last):\n"
RUNNER = 'File "/ComfyUI/execution.py", line 9, in execute\n  run(node)\n'
OTHER = 'File "/app/vae.py", line 3, in decode\n  x = self.up(x)\n'
SAGE = 'File "/site-packages/sageattention/core.py", line 5, in sageattn\n  return run(q)\n'
LATER = f"{HEADING}{OTHER}KeyError: 1"
TOO_BIG = "OutOfResources: out of resource: shared memory, Required: 2, Hardware limit: 1\n"
NO_EXTENSION = "ModuleNotFoundError: No module named 'flash_attn_2_cuda'"
ABSENT = "ModuleNotFoundError: No module named 'flash_attn'\n"
IMPORTING = 'File "/app/model.py", line 2, in <module>\n  from flash_attn import flash_attn_func\n'
SKIPPED = f"{IMPORTING}{ABSENT}Cannot import /ComfyUI/custom_nodes/a module for custom nodes: x\n"
TOO_OLD = (
    'File "/site-packages/transformers/modeling_utils.py", line 1, in f\n'
    "RuntimeError: FlashAttention only supports Ampere GPUs or newer.\n"
)
UV_FAILS = "uv sync\nFailed to build `{}==1.0`\nModuleNotFoundError: No module named 'torch'\n"
VLLM_CORE = "ImportError: /site-packages/vllm/_C.abi3.so: undefined symbol: _ZN3c104cuda3Set\n"
IN_VLLM = 'File "/site-packages/vllm/attention/ops/triton_unified_attention.py", line 1, in f\n'


def first(text):
    return other_machine.diagnose(text, {}).findings[0]


@pytest.mark.parametrize(
    ("text", "code", "owner"),
    [
        (
            "Collecting git+https://host.test/a/flash-attention.git\nerror: x: Filename too long",
            "build-failed",
            "flash-attn",
        ),
        (f"Exception Message: odd\n## Stack Trace\n{RUNNER}{SAGE}", "unrecognised", "Sage"),
        (f"cannot import name 'new' from 'sageattention'\n{HEADING}{OTHER}", "api-changed", "Sage"),
        (f"{TOO_BIG}{HEADING}{RUNNER}", "out-of-shared-memory", "a kernel"),
        (f"{HEADING}{RUNNER}{SAGE}", "unrecognised", "Sage"),
        (f"{OTHER}TypeError: max_seqlen_q is a tensor", "unrecognised", "a model's"),
        ("RuntimeError: page_table has the wrong rank", "unrecognised", "a model's"),
        ("DSLRuntimeError: it did not compile", "unrecognised", "flash-attn-4"),
        ("RuntimeError: CUDA error: unspecified launch failure", "unrecognised", "doctor"),
        ('File "try_sdpa.py", line 2, in f\nRuntimeError: HIP error: odd', "unrecognised", "SDPA"),
        (f"{SAGE}AttributeError: 'NoneType' object has no attribute 'a'", "unrecognised", "Sage"),
        ("ValueError: bad file /snapshots/ab12/build/torch-cuda/a.json", "unrecognised", "a Hub"),
        (f"{OTHER}ImportError: a kernel is absent.\nPlease install xformers", "not-installed", "x"),
        (
            f'{SAGE}File "C:\\site-packages\\torch\\_ops.py", line 1, in __call__\nKeyError: 1',
            "unrecognised",
            "Sage",
        ),
        (
            f"flashinfer.jit: Loading JIT ops\n{HEADING}CalledProcessError: Command ['ninja']",
            "build-failed",
            "FlashInfer",
        ),
        ("xformers is not supported for this layer", "unrecognised", "xformers"),
        (SKIPPED, "not-installed", "flash-attn"),
        ("Building other==1.0\n" + UV_FAILS.format("flash-attn"), "build-isolation", "flash-attn"),
        (
            "python /src/SageAttention/try.py\nCUDA error (/src/hopper/launch.h:9): no kernel "
            "image is available for execution on the device",
            "gpu-arch-unsupported",
            "flash-attn-3",
        ),
        ("No module named 'flash_attn3_0123abcd4567.config'", "import-failed", "a Hub kernel"),
    ],
)
def test_attentions_error_is_an_error(text, code, owner):
    found = first(text)
    assert (found.severity, found.code) == ("error", code)
    assert found.message.startswith(owner)


@pytest.mark.parametrize(
    "text",
    [
        f"Warning: please install flash_attn for speed\n{LATER}",
        f"No module named 'sageattention', falling back to sdpa\n{LATER}",
        "A matching Triton is not available\nError: No module named 'triton'\nKeyError: 1",
        "Cannot use FlashAttention-2 backend here.\nUsing XFormers backend.\nKeyError: 1",
        "Cannot use FA version 2 is not supported due to FA2 is only supported on devices\n"
        + LATER,
        'File "/home/me/flash_attention/util.py", line 4, in f\nKeyError: 1',
        f"Flash Attention 2.0 without specifying a torch dtype.\n{HEADING}{OTHER}",
        "WARNING 01-02 03:04:05 [a.py:6] No module named 'flash_attn'\nValueError: no data",
        "Please install flash_attn for speed\nModuleNotFoundError: No module named 'cv2'",
        "ValueError: no data\nLaunching Web UI with arguments: --xformers",
        "xFormers not available\nKilled",
        SKIPPED + LATER,
        "Building flash-attn==2.8.3\n" + UV_FAILS.format("other"),
        "Using Flash Attention backend.\nWatchdog caught collective operation timeout: WorkNCCL",
        'File "/site-packages/vllm/config.py", line 2, in check\nValueError: too long',
        "y = cutlass_scaled_mm(a, b)\nRuntimeError: Error Internal",
        f"{OTHER}NameError: name 'WanAttention' is not defined",
        "Flash Attention is on\nValueError: the dataset is empty",
        "KeyError: 'layers.0.self_attn.q_proj.weight'\nxformers 0.0.30\nflash_attn 2.8.3",
        f"{OTHER}RuntimeError: CUDA error: unspecified launch failure",
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED",
        f"CUDA error: no kernel image is available\n{HEADING}{RUNNER}{OTHER}",
        "Collecting xformers\nCollecting other\nerror: subprocess-exited-with-error",
        "size mismatch for post_attention_layernorm.weight: copying a param",
        f"!!! Exception during processing !!! bad header\n{HEADING}{RUNNER}",
    ],
)
def test_someone_elses_error_is_left_alone(text):
    assert first(text).code == "not-attention"


@pytest.mark.parametrize(
    ("text", "start", "never"),
    [
        (NO_EXTENSION, "`pip uninstall -y flash-attn`", "releases/download"),
        (f"{NO_EXTENSION}\ntorch 2.8.0+cu128", "`pip install", "FORCE_BUILD"),
        (f"/python3.8/site-packages/a\n{NO_EXTENSION}", "`pip uninstall", "==2.8"),
        (
            "Python 3.8.10\ncannot import name 'LlamaFlashAttention2' from 'transformers.models'",
            "`pip install transformers==4.46.3`",
            "4.47",
        ),
        ("Python 3.8.10\nNo module named 'torch.nn.attention'", "use Python 3.10", "2.5.1"),
        ("flash_attn was requested, but nvcc was not found.", "take flash-attn out", "uninstall"),
        ("Collecting flash-attn\nNo module named 'torch'", "with an NVIDIA GPU", "uninstall"),
        ("No module named 'flash_attn'", "start it as `hotshoe run", "uninstall"),
        ("FlashAttention only supports Ampere GPUs or newer.", "`pip uninstall", "FORCE_BUILD"),
        (f"{ABSENT}torch 2.8.0\nFile '/Users/me/a.py'", "it has no build for a Mac", "pip"),
        (f"{SAGE}No module named 'triton'\nDevice: mps", "it has no build for a Mac", "pip"),
        ("No module named 'triton'\nDevice: mps", "use Linux or Windows", "pip"),
        (UV_FAILS.format("flash-attn") + "OS: Windows 11", "take flash-attn out", "tool.uv"),
        (VLLM_CORE, "`pip install --force-reinstall vllm==", "backend"),
        (f"{VLLM_CORE}torch 2.8.0+rocm6.4", "use vLLM's ROCm image", "pip"),
        (
            f"vLLM API server version 0.11.0\n{IN_VLLM}{TOO_BIG}torch 2.8.0+rocm6.4",
            "set VLLM_ATTENTION_BACKEND=ROCM_ATTN",
            "FLEX",
        ),
        (f"vLLM API server version 0.1.dev7\n{IN_VLLM}{TOO_BIG}", "pass --attention-b", "=XF"),
        (SKIPPED, "start ComfyUI as `hotshoe run main.py`", "--use-"),
        (f"{SKIPPED}torch 2.16.0\nPython 3.9.2", "edit the code", "hotshoe"),
        (f"from_pretrained(a)\n{IMPORTING}{ABSENT}torch 2.8.0", "`pip install", "sdpa"),
        ("not found in your environment: flash_attn\ntorch 2.2.0", "delete that", "hotshoe"),
        (f"{RUNNER}AttributeError: 'A' has no attribute '_supports_sdpa'", "set the loader", "="),
        ("No module named 'flash_attn_3_cuda'", "choose another kernel", "uninstall"),
        ("EngineCore RuntimeError: PagedAttentionOperation failed", "install the vllm-a", "TRITON"),
        ("The 'fa3' backend is not supported on Blackwell GPUs", "pass --mm-att", "uninstall"),
        (
            "No valid attention backend found. Reasons: {FLASH_ATTN: [sparse not supported, "
            "compute capability not supported]}",
            "serve it on a Hopper",
            "sdpa",
        ),
    ],
)
def test_the_first_fix_needs_nothing_that_the_paste_does_not_show(text, start, never):
    fix = first(text).fix
    assert fix.startswith(start)
    assert never not in fix


@pytest.mark.parametrize(
    "name",
    [
        *("sgl-kernel 0.3.1", "vllm-flash-attn==2.6.1", "comfyui-frontend-package 1.2.3"),
        *("ms-swift 3.8.0", "llamafactory 0.9.3.dev0 /src/LLaMA-Factory", "(axolotl) $ python"),
        *("/conda/envs/verl/bin/python", "/opt/vllm/lib/python3.12", "conda activate comfyui"),
    ],
)
def test_a_listed_package_or_an_environments_name_is_not_the_program(name):
    assert first(TOO_OLD + name).fix == first(TOO_OLD).fix


@pytest.mark.parametrize(
    ("more", "is_npu"),
    [
        *(("commit 3f910b2", False), ("in ascending order", False), ("GPU: H100, npu:0", False)),
        *(("Ascend 910B", True), ("torch_npu 2.5.1", True)),
    ],
)
def test_an_npu_is_told_by_its_own_words_and_yields_to_an_nvidia_gpu(more, is_npu):
    assert ("NPU" in first(f"{NO_EXTENSION}\n{more}").fix) == is_npu


@pytest.mark.parametrize("machine", ["torch 2.8.0+cu128", "torch 2.8.0\nPython 3.12.1", ""])
def test_a_first_install_of_flash_attn_brings_einops(machine):
    assert " einops`" in first(ABSENT + machine).fix


def test_hotshoe_run_states_its_needs_unless_the_paste_meets_them():
    assert "Python 3.10 and torch 2.9" in first(ABSENT).fix
    assert "Python 3.10" not in first(f"{ABSENT}torch 2.12.0\nPython 3.12.1").fix
