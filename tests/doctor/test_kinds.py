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
