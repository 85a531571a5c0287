"""A package is absent, or will not install or build."""

from hotshoe.core.causes.cause import ANY, Cause

_BUILDING = "Collecting flash-attn\n  Preparing metadata (setup.py) ... error\n"
_SETUP = "flash-attention, setup.py"
_PREBUILT = "skip the build: {prebuilt}"
_WITH_ITS_TOOLS = (
    "`{pip} install torch setuptools wheel packaging psutil ninja && "
    "{pip} install --no-build-isolation {pinned}`"
)
_DELETING = "delete that import from the model's file, and load it with attn_implementation='sdpa'"
_IN_CSRC = (
    "`{pip} install --no-build-isolation .` in its folder of flash-attention's csrc/ at tag v2.7.4"
)
_TOOLKIT = (
    "install {toolkit}, set CUDA_HOME to it, put its bin folder first on PATH, and install again"
)

CAUSES = (
    Cause(
        "wheel-mismatch",
        "wheel",
        (r"Wheel {package} located at .{0,300}? is invalid",),
        "the file is not a whole wheel: its download was cut, or gave a web page or a Git LFS stub",
        "download the wheel again from its release page, and check its size; {or_without}",
        "pip, exceptions.py",
        "ERROR: Wheel 'flash-attn' located at /tmp/flash_attn-2.8.3-py3-none-any.whl is invalid.",
    ),
    Cause(
        "client-pin-conflict",
        "wheel",
        (r"{package}=?=? \d[\w.+]{1,30}? (?:requires|depends on) torch[=<>]",),
        "this release of it demands another torch",
        {"of:xformers": "{reinstall}", "": "{without}"},
        "pip and uv",
        "xformers 0.0.20 requires torch==2.0.1, but you have torch 2.1.0 which is incompatible.",
        is_warning=True,
    ),
    Cause(
        "wheel-mismatch",
        "wheel",
        (
            "is not a supported wheel on this platform",
            "is incompatible with the current platform",
            "no wheels with a matching",
            "have a source distribution or wheel for the current platform",
            "(?:is not a valid|Invalid) wheel filename",
            "Wheel version does not match filename",
            "has inconsistent version",
        ),
        "the wheel's name is not for this Python, OS or CPU, or was changed",
        {"wheel-by-url": "{prebuilt}, in place of that wheel", "": "{reinstall}"},
        "pip and uv",
        "ERROR: flash_attn-2.8.3+cu12torch2.8cxx11abiTRUE-cp310-cp310-linux_x86_64.whl is not a "
        "supported wheel on this platform.",
        only_for=ANY,
    ),
    Cause(
        "not-on-index",
        "wheel",
        (
            "No matching distribution found for {package}",
            "satisfies the requirement {package}",
            "there is no version of {package}",
            "Unable to find installation candidates for {package}",
        ),
        "the index has no such release for this Python and OS",
        {
            "of:SageAttention !windows": "ask for sageattention==1.0.6, the last release on PyPI; "
            "for version 2, {build}",
            "": "{reinstall}",
        },
        "pip, uv and Poetry",
        "ERROR: No matching distribution found for sageattention==2.2.0",
    ),
    Cause(
        "build-isolation",
        "build",
        (
            r"No module named torch(?!\.|vision|audio|ao|codec|npu)",
            "No module named (?:packaging|wheel|psutil|setuptools|pkg_resources|ninja)",
            "doesn't declare it as a build dependency",
            "does not declare static metadata",
            "invalid command bdist_wheel",
        ),
        "its build imports torch and other packages that it does not declare, and cannot find them",
        {
            "of:flash-attn windows": "{reinstall}",
            "of:flash-attn uv-project": "in pyproject.toml, put no-build-isolation-package = "
            '["flash-attn"] under [tool.uv], in place of any extra-build-dependencies for it, and '
            "add torch, setuptools, wheel, packaging and psutil to the dependencies",
            "of:flash-attn nvidia": _WITH_ITS_TOOLS,
            "of:flash-attn": f"with an NVIDIA GPU and nvcc, {_WITH_ITS_TOOLS}; on any other "
            "machine, {without}",
            "": "{reinstall}",
        },
        f"{_SETUP}; uv",
        f"{_BUILDING}ModuleNotFoundError: No module named 'torch'",
        only_for=ANY,
    ),
    Cause(
        "toolkit-missing",
        "toolchain",
        (
            "(?:nv|hip)cc was not found",
            "CUDA_HOME environment variable is not set",
            "Cannot find CUDA_HOME",
            "Could not find nvcc",
            r"No such file or directory: ?[\w:/.]{0,80}nvcc",
            r"nvcc: (?:not found|command not found|No such file)",
            r"(?:cuda_runtime(?:_api)?|cuda|cusparse|cublas_v2|curand|nvrtc)\.h: No such file",
        ),
        "a build from source found no CUDA toolkit",
        {
            "of:flash-attn": _PREBUILT,
            "of:FlashInfer": f"{{off}}; to keep it, {_TOOLKIT}",
            "of:xformers": "{reinstall}",
            "of:any !nvidia": f"{{without}}; to keep it, with an NVIDIA GPU, {_TOOLKIT}",
            "of:any": f"{_TOOLKIT}; {{or_without}}",
            "": _TOOLKIT,
        },
        f"{_SETUP}; torch, utils/cpp_extension.py; FlashInfer, jit/cpp_ext.py",
        "UserWarning: flash_attn was requested, but nvcc was not found.",
    ),
    Cause(
        "toolkit-mismatch",
        "toolchain",
        (
            r"Unsupported gpu architecture compute_(?:10|11|12)\d",
            r"CUDA 12\.[89] or higher is required",
            r"requires CUDA >= 12\.[89]",
            r"only supported on CUDA 12\.8",
        ),
        "the build includes Blackwell GPUs, which nvcc knows only from CUDA 12.8",
        "install the CUDA toolkit 12.9, set CUDA_HOME to it, put its bin folder first on PATH, "
        "and build again",
        "nvcc; SageAttention, setup.py",
        "nvcc fatal : Unsupported gpu architecture 'compute_120'",
    ),
    Cause(
        "toolkit-mismatch",
        "toolchain",
        (
            r"only supported on CUDA 1\d\.\d and above",
            r"CUDA 1\d\.\d or higher is required",
            "mismatches the version that was used to compile",
            "Unsupported gpu architecture compute_[89]",
            "nvcc fatal : (?:Unknown option|Value)",
        ),
        "the nvcc on PATH is too old, or of another CUDA than torch's",
        {"of:flash-attn": _PREBUILT, "of:any": f"{_TOOLKIT}; {{or_without}}", "": _TOOLKIT},
        f"{_SETUP}; torch, utils/cpp_extension.py",
        "RuntimeError: FlashAttention is only supported on CUDA 11.7 and above.",
    ),
    Cause(
        "build-failed",
        "build",
        (
            r"fatal error: (?:cutlass|cute|ck_tile)/",
            "Cannot open include file: (?:cutlass|cute)/",
            "is missing, please use source distribution",
        ),
        "the source checkout lacks its submodules",
        "`git submodule update --init --recursive` in the checkout, and build again",
        _SETUP,
        "/csrc/flash_attn/src/kernel.h:7:10: fatal error: cutlass/cutlass.h: No such file",
        only_for=ANY,
    ),
    Cause(
        "build-failed",
        "build",
        ("Invalid cross device link",),
        "its installer cannot move the wheel that it downloaded into pip's cache",
        "`{pip} install --no-cache-dir --no-build-isolation {pinned}`, with TMPDIR on one disk",
        _SETUP,
        f"{_BUILDING}error: [Errno 18] Invalid cross-device link",
        only_for=ANY,
    ),
    Cause(
        "build-failed",
        "build",
        (
            "urlopen error",
            "Remote end closed connection",
            "Network is unreachable",
            "Failed to fetch:",
            "Connection (?:timed out|reset)",
        ),
        "its installer downloads a wheel from GitHub, and cannot reach it",
        "download that wheel by its address on another machine, and install the file; or {build}",
        _SETUP,
        f"{_BUILDING}error: <urlopen error [Errno 110] Connection timed out>",
        only_for=("flash-attn", "flash-attn-3"),
    ),
    Cause(
        "build-failed",
        "build",
        ("File ?name too long", "longer than 260", "Windows Long Path"),
        "its source has paths that are longer than Windows allows by default",
        "set LongPathsEnabled in Windows and `git config --global core.longpaths true`; "
        "{or_without}",
        "git and pip",
        f"{_BUILDING}error: unable to create file csrc/composable_kernel/x: Filename too long",
        only_for=ANY,
    ),
    Cause(
        "build-failed",
        "build",
        ("unsupported GNU version", "greater than the maximum required version", "GCC 9 or later"),
        "nvcc or torch does not accept this C++ compiler",
        {"of:flash-attn": _PREBUILT, "": "install g++-11, set CC=gcc-11 and CXX=g++-11, and build"},
        "CUDA, host_config.h; torch, utils/cpp_extension.py",
        f"{_BUILDING}error: #error -- unsupported GNU version! gcc versions later than 12",
        only_for=ANY,
    ),
    Cause(
        "build-out-of-memory",
        "build",
        (
            "Killed(?: signal|ninja|FAILED| \\(program)",
            "died due to signal 9",
            "cannot allocate memory",
            r"Using envvar MAX_JOBS \((?:\d\d|\d\d\d)\)",
        ),
        "the build ran out of memory; each job takes up to 9 GB",
        {"of:flash-attn": _PREBUILT, "": "set MAX_JOBS=2 in the environment, and build again"},
        "the compilers",
        f"{_BUILDING}g++: fatal error: Killed signal terminated program cc1plus",
        only_for=ANY,
    ),
    Cause(
        "build-failed",
        "symptom",
        (
            "Failed building wheel for {package}",
            "Failed to (?:download and )?(?:build|install) {package}",
            "Could not build wheels for {package}",
            "Building wheel for {package}[^;]{0,60}?(?:error|still running)",
            "Error compiling objects for extension",
            "ninja(?:: build stopped| build failed)",
            r"Command \(?ninja",
            "metadata generation failed",
            "subprocess exited with error",
            "(?:bdist_wheel|egg_info|to build wheel) did not run successfully",
        ),
        "its build from source failed, or does not end",
        {
            "of:flash-attn": _PREBUILT,
            "of:xformers": "{reinstall}",
            "of:removable": "{without}; to keep it, {build}",
            "": "{off}",
        },
        "pip, uv, Poetry and torch's builder",
        "ERROR: Failed building wheel for flash-attn",
        only_for=ANY,
    ),
    Cause(
        "not-installed",
        "missing",
        (r"not found in your environment: (?:\w{1,40},){0,8} flash_attn",),
        "the model's own code imports flash-attn, which is absent or broken, even if it never "
        "calls it",
        {
            "nvidia capability>=8 quick-install": "{install}; or {no_import}",
            "too-old-for-hotshoe": _DELETING,
            "": f"{{stand_in}}; or {_DELETING}",
        },
        "transformers, dynamic_module_utils.py",
        "ImportError: packages that were not found in your environment: einops, flash_attn. Run",
        owner="flash-attn",
    ),
    Cause(
        "not-installed",
        "missing",
        (
            "No module named (?:dropout_layer_norm|rotary_emb(?!edding))",
            "No module named (?:fused_dense_lib|xentropy_cuda)",
            "(?:dropout_layer_norm|fused_dense|xentropy_cuda) is not installed",
        ),
        "an old extension of flash-attn, which is built separately, is absent",
        {"too-old-for-hotshoe": _IN_CSRC, "": f"{{stand_in}}; or {_IN_CSRC}"},
        "flash-attention, csrc/",
        "ModuleNotFoundError: No module named 'dropout_layer_norm'",
        owner="flash-attn",
    ),
    Cause(
        "not-installed",
        "missing",
        ("No module named flash_attn_3_cuda",),
        "the extension of its early versions is absent; the flash-attn package does not hold it",
        "{off}; to keep it, with {toolkit}, `{pip} install --no-build-isolation .` in hopper/ of "
        "the flash-attention commit that the caller was written for",
        "flash-attention, hopper/setup.py",
        "ModuleNotFoundError: No module named 'flash_attn_3_cuda'",
        owner="flash-attn-3",
    ),
    Cause(
        "not-installed",
        "missing",
        (
            r"No module named {package}(?!\.ops(?!\.))",
            r"No package metadata was found for {package}",
            r"the package {package} seems to be not installed",
            r"the package for {package} doesn't seem to be installed",
            r"the {package} package must be installed",
            r"Can't import {package}",
            r"Please install {package}",
            r"how to install {package}",
            r"name {package}\w{0,20} is not defined",
            r"assert {package}\w{0,2} AVAILABLE",
            r"error: {package} (?:[234] )?is not (?:installed|available)",
            r"error: {package}(?: Attention)?(?: 3)? backend \w{1,30} is not usable",
        ),
        "it is absent, or it is broken and its caller hides the error",
        {
            "quick-install": "{install}; or {off}",
            "of:flash-attn !demanded !in:vllm !in:sglang !in:comfyui": "{stand_in}; to get the "
            "real package, {install}",
            "of:SageAttention !rocm": "{triton_first}`{pip} install {pinned}`; or {off}",
            "": "{off}; to keep it, {install}",
        },
        "Python; transformers, modeling_utils.py; diffusers; ComfyUI",
        "ModuleNotFoundError: No module named 'flash_attn'",
        unless="consider installing|Proceeding without it",
    ),
    Cause(
        "not-installed",
        "missing",
        ("NoneType object is not callable",),
        "it is absent or broken, and its caller hid the error and kept None in its place",
        {"quick-install": "{install}; or {off}", "": "{off}; to keep it, {install}"},
        "Python",
        "out = flash_attn_func(q, k, v)\nTypeError: 'NoneType' object is not callable",
        only_for=("flash-attn", "flash-attn-3", "SageAttention", "xformers"),
    ),
)
