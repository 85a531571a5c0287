"""The phrases that fixes are made of, and the releases that fit each torch.

The pins are from each package's metadata, and flash-attn's wheels from its release workflow.
"""

from hotshoe.core.causes.cause import Ways

_XFORMERS = {
    "2.0.0": "0.0.19",
    "2.0.1": "0.0.22",
    "2.1.0": "0.0.22.post7",
    "2.1.1": "0.0.23",
    "2.1.2": "0.0.23.post1",
    "2.2.0": "0.0.24",
    "2.2.1": "0.0.25",
    "2.2.2": "0.0.25.post1",
    "2.3.0": "0.0.26.post1",
    "2.3.1": "0.0.27",
    "2.4.0": "0.0.27.post2",
    "2.4.1": "0.0.28.post1",
    "2.5.0": "0.0.28.post2",
    "2.5.1": "0.0.28.post3",
    "2.6.0": "0.0.29.post3",
    "2.7.0": "0.0.30",
    "2.7.1": "0.0.31.post1",
    "2.8.0": "0.0.32.post2",
    "2.9.0": "0.0.33.post1",
    "2.9.1": "0.0.33.post2",
}
_TRITON = {
    "2.4": "3.0",
    "2.5": "3.1",
    "2.6": "3.2",
    "2.7": "3.3",
    "2.8": "3.4",
    "2.9": "3.5",
    "2.10": "3.6",
    "2.11": "3.6",
    "2.12": "3.7",
    "2.13": "3.7",
    "2.14": "3.8",
}
_FLASH_WHEEL = (
    "https://github.com/Dao-AILab/flash-attention/releases/download/v{flash_release}/flash_attn-"
    "{flash_release}+{flash_cuda}torch{torch_series}cxx11abi{abi}-{cp}-{cp}-linux_x86_64.whl"
)
_INDEX = "https://download.pytorch.org/whl"
_LINUX = "!windows !mac !npu !rocm !no-gpu-torch !arm !custom-torch !cuda>=13 !python>=3.14"

# The pins that each Python is too old for. A fix that holds one is passed over there.
TOO_NEW = {
    "python<3.9": r"transformers==4\.(?:4[7-9]|5)|torch==2\.[5-8]|@v2\.[28]\.|flash-attn==2\.[78]",
    "python<3.10": r"transformers==5|torch==2\.(?:9|1\d)|flash-attn-4\S*==",
}

# Conditions that stand for any one of several others.
DERIVED = {
    "npu": ("ascend !nvidia", "of:torch_npu"),
    "too-old-for-hotshoe": ("python<3.10", "torch<2.9"),
    "has-wheel": (
        f"{_LINUX} torch>=2.7 torch<2.9 !cuda<12 !python<3.9 !glibc<2.32 !code:glibc-too-old",
        f"{_LINUX} torch>=2.5 torch<2.7 !cuda<12 !python<3.9",
        f"{_LINUX} torch>=2.1 torch<2.5 !python<3.9 !python>=3.13",
    ),
    "fits-fa2-v3": (
        "fa2-from-hub torch>=2.10 !kernels<0.15 !windows !mac !rocm !in:diffusers !in:hotshoe",
    ),
    "wheel-by-url": ("has-wheel python>0",),
    # One command, which is done in a minute and needs no compiler.
    "quick-install": (
        *("of:flash-attn has-wheel", "of:xformers torch>=2", "of:flash-attn-4 !python<3.10"),
        *("of:flash-attn-3 torch>=2.9 cuda>=12.6", "of:vllm", "of:sglang", "of:FlashInfer"),
        "of:SageAttention windows torch>0",
    ),
    "installing": (
        *("kind:wheel", "kind:build", "code:build-failed", "building code:unrecognised"),
        *("code:toolkit-missing", "code:toolkit-mismatch"),
    ),
    "unknown-at-import": ("code:unrecognised importing !building",),
    "needs-a-build": (
        *("installing", "kind:loader", "kind:missing !remote-code"),
        "mac code:triton-broken kind:toolchain",
    ),
}

PHRASES: dict[str, Ways] = {
    "pip": {
        "portable": "python_embeded\\python.exe -m pip",
        "uv": "uv pip",
        "poetry": "poetry run pip",
        "": "pip",
    },
    "uninstall": {"uv !portable": "uv pip uninstall", "": "{pip} uninstall -y"},
    "over_it": {"": "--no-build-isolation --no-cache-dir --no-deps --force-reinstall"},
    # Without the first variable, setup.py downloads a release's wheel in place of building.
    "forced": {"windows": "", "": "FLASH_ATTENTION_FORCE_BUILD=TRUE MAX_JOBS=4 "},
    # flash-attn imports it, and --no-deps leaves it out of a first install.
    "einops": {"kind:loader": "", "kind:api": "", "": " einops"},
    "reinstall": {
        "of:vllm vllm-core": "{install}",  # every backend needs this extension
        "quick-install": "{install}; {or_without}",
        "of:installable in:hotshoe": "{install}; {or_without}",
        "of:installable": "{without}; to keep it, {install}",
        "of:any": "{without}",
        "imports-diffusers": "if xformers or flash-attn is installed, `{uninstall} xformers "
        "flash-attn`, since diffusers then imports them; if not, paste the whole traceback",
        "in:transformers": "if flash-attn is installed, `{uninstall} flash-attn`, since "
        "transformers then imports it; if not, paste the whole traceback, which names the package",
        "": "uninstall the package that holds the extension, and install it again with "
        "--no-cache-dir, for this torch; the whole traceback names it",
    },
    "without": {
        # Programs import what is installed, and fail on it, even if they are told not to use it.
        "of:removable kind:loader in:vllm": "`{uninstall} {distribution}`; vLLM brings its own",
        "of:flash-attn kind:loader remote-code": "`{uninstall} flash-attn`, and {no_import}",
        "of:removable kind:loader": "`{uninstall} {distribution}`, and {off}",
        "of:removable unknown-at-import": "`{uninstall} {distribution}`, and {off}",
        "of:removable installing": "take {distribution} out of the requirements, and {off}",
        "of:xformers !in:any !kind:missing": "`{uninstall} xformers`, and {off}",
        "of:flash-attn-3 !in:any !kind:missing": "`{uninstall} flash-attn-3`, and {off}",
        "": "{off}",
    },
    "off": {"of:flash-attn kind:missing own-import !in:vllm !in:sglang !demanded": "{no_import}"},
    "no_import": {
        "too-old-for-hotshoe": "edit the code that needs flash_attn, so that it calls torch's "
        "scaled_dot_product_attention instead",
        "": "{stand_in}",
    },
    "stand_in": {
        "in:comfyui": "start ComfyUI as `hotshoe run main.py`, which stands in for "
        "flash_attn{needs}",
        "": "start it as `hotshoe run script.py`, which stands in for flash_attn{needs}",
    },
    # On an older machine this cannot be said, so a text that names it is passed over.
    "needs": {
        "python>=3.10 torch>=2.9": "",
        "!too-old-for-hotshoe": " (it needs Python 3.10 and torch 2.9, or later)",
    },
    "in_servers": {
        "npu": "--attention-backend torch_native in SGLang, or --enforce-eager in vLLM",
        "triton rocm": "--attention-backend ROCM_ATTN in vLLM, or aiter in SGLang",
        "triton": "--attention-backend FLEX_ATTENTION in vLLM, or flashinfer in SGLang",
        "": "--attention-backend TRITON_ATTN in vLLM, or --attention-backend triton in SGLang",
    },
    "any_off": {
        "npu": "choose plain attention: attn_implementation='eager' in transformers, {in_servers}",
        "windows": "choose sdpa as the program's attention: attn_implementation='sdpa' in "
        "transformers, or --use-pytorch-cross-attention in ComfyUI",
        "": "choose another kernel: attn_implementation='sdpa' in transformers, {in_servers}",
    },
    "find_the_kernel": {
        "": "nothing shows whose kernel failed, so if the error stays, run with "
        "CUDA_LAUNCH_BLOCKING=1 and paste the whole traceback"
    },
    "with_a_gpu": {"no-gpu !mac !npu": "; with an NVIDIA GPU, {cuda_torch} instead", "": ""},
    "triton_first": {"windows": "{triton}, then ", "": ""},
    "or_without": {"": "or, to go on without it, {without}"},
    "prebuilt": {
        "wheel-by-url": f"`{{pip}} install --no-deps --force-reinstall {_FLASH_WHEEL}{{einops}}`"
    },
    "only_math": {
        "": "call torch.backends.cuda.enable_flash_sdp(False), enable_mem_efficient_sdp(False) and "
        "enable_cudnn_sdp(False) at the start, which leaves SDPA its math kernel"
    },
    "fit_mask": {
        "": "give the mask a shape that broadcasts to (batch, heads, queries, keys), and pass "
        "enable_gqa=True if k has fewer heads than q"
    },
    "half": {"": "{dtype}; in your own call, cast q, k and v to it"},
    "float16": {"": "{dtype}"},
    "dtype_name": {
        "capability<8": "float16",
        "code:no-kernel": "float16",
        "old-gpu": "float16",
        "": "bfloat16",
    },
    "toolkit": {
        "rocm": "ROCm's hipcc",
        "cuda>0": "the CUDA toolkit {cuda_version} that torch was built for",
        "": "the CUDA toolkit whose version torch.version.cuda shows",
    },
    "this_torch": {
        "torch>0 cuda>0": "torch {torch_series} and CUDA {cuda_major}",
        "torch>0": "torch {torch_series}",
        "": "your torch and your CUDA",
    },
    "torch_index": {"cuda>0": f" --index-url {_INDEX}/{{cu}}", "": ""},
    "cuda_torch": {
        f"torch>={since}": f"`{{pip}} install --force-reinstall torch=={{torch_version}} "
        f"--index-url {_INDEX}/{tag}`"
        for since, tag in {"2.9": "cu130", "2.7": "cu128", "2.4": "cu124", "2.1": "cu121"}.items()
    }
    | {"": f"`{{pip}} install --force-reinstall torch==2.8.0 --index-url {_INDEX}/cu128`"},
    "triton": {
        "mac": "use Linux or Windows, since Triton has no build for a Mac",
        "windows capability<8": '`{pip} install "triton-windows==3.2.*"`',
        "windows torch<2.6": '`{pip} install "triton-windows==3.2.*"`, with torch 2.6',
        "windows torch>0": '`{pip} install "triton-windows=={triton_series}.*"`',
        "windows": "`{pip} install -U triton-windows`",
        "torch>0": "`{pip} install 'triton=={triton_series}.*'`",
        "linux": "reinstall your release of torch, which brings its own Triton",
        "": "on Windows, `{pip} install -U triton-windows`; on Linux, reinstall your release of "
        "torch, which brings its own Triton",
    },
    "triton_series": {f"torch_series=={torch}": it for torch, it in _TRITON.items()},
    "xformers_release": {f"torch=={torch}": it for torch, it in _XFORMERS.items()}
    | {"torch>=2.10": "0.0.35"},
    "fa4_extra": {"cuda>=13": "[cu13]", "": ""},
    "flash_release": {
        "!torch>0 flash-attn>=2 flash-attn<3 !kind:api": "{flash-attn_version}",
        "custom-torch flash-attn>=2 flash-attn<3 !kind:api": "{flash-attn_version}",
        "torch<2.0": "2.5.9.post1",
        "torch<2.2": "2.6.3",
        "python<3.9": "2.6.3",
        "torch<2.5 cuda<12": "2.6.3",
        "torch<2.7 !capability>=10": "2.7.4.post1",  # the wheels of 2.8 fail on most of these
        "torch<2.9": "2.8.3",
        "": "2.8.3.post2",
    },
    "flash_cuda": {"cuda<12": "cu118", "torch<2.2": "cu123", "": "cu12"},
    "abi": {"new-abi": "TRUE", "": "{torch_abi}"},
    "vllm_backend": {
        "vllm<0.8.5": "set VLLM_ATTENTION_BACKEND=XFORMERS",
        "vllm<0.11 capability<8": "set VLLM_USE_V1=0 and VLLM_ATTENTION_BACKEND=XFORMERS",
        "vllm<0.11 !mla": "set VLLM_ATTENTION_BACKEND=TRITON_ATTN_VLLM_V1",
        "vllm<0.13": "set VLLM_ATTENTION_BACKEND={vllm_kernel}",
        "vllm>0": "pass --attention-backend {vllm_kernel}",
        "": "pass --attention-backend {vllm_kernel} (before vLLM 0.13, set VLLM_ATTENTION_BACKEND "
        "to it; before 0.11, to XFORMERS)",
    },
    "vllm_kernel": {
        "mla": "TRITON_MLA",
        "triton rocm": "ROCM_ATTN",
        "triton": "FLEX_ATTENTION",
        "": "TRITON_ATTN",
    },
}
