"""An extension is installed, and will not load."""

from hotshoe.core.causes.cause import ANY, Cause

_C10_ERROR = "_ZN3c105ErrorC2ENS_14SourceLocationE"
_TORCH_SYMBOL = r"(?:_ZNK?(?:3c10|2at|5torch)|c10|aoti_torch)"
_CANNOT_OPEN = r"\.so[.\d]{0,12}: cannot open"
_EXTENSION = "ImportError: /venv/site-packages/flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so"
_IMPORTING = 'File "/venv/site-packages/flash_attn/flash_attn_interface.py", line 15, in <module>\n'
_FOR_ANOTHER_TORCH = (
    "an extension was built for another torch release; often torch changed after it"
)

CAUSES = (
    Cause(
        "cxx11-abi-mismatch",
        "loader",
        (f"{_C10_ERROR}Ss",),
        "an extension was built with the old C++ ABI, and torch with the new one",
        "{reinstall}",
        "the dynamic loader",
        f"{_EXTENSION}: undefined symbol: {_C10_ERROR}Ss",
    ),
    Cause(
        "cxx11-abi-mismatch",
        "loader",
        (f"{_C10_ERROR}(?!Ss)",),
        "an extension was built with the new C++ ABI for a torch with the old one (most before "
        "2.7), or else for another torch release",
        {
            "of:flash-attn !torch>0": "if torch is 2.6 or older, as is usual with this symbol: "
            "`{pip} install {over_it} flash-attn==2.7.4.post1`; {or_without}",
            "": "{reinstall}",
        },
        "the dynamic loader",
        f"{_EXTENSION}: undefined symbol: {_C10_ERROR}NSt7__cxx1112basic_string",
    ),
    Cause(
        "torch-abi-mismatch",
        "loader",
        (
            "DLL load failed while importing _C_flashattention",
            "No such operator aten::_(?:efficient|flash)_attention",
        ),
        _FOR_ANOTHER_TORCH,
        "{reinstall}",
        "xformers, ops/fmha/flash.py",
        "ImportError: DLL load failed while importing _C_flashattention",
        owner="xformers",
    ),
    Cause(
        "torch-abi-mismatch",
        "loader",
        (
            f"undefined symbol:? {_TORCH_SYMBOL}",
            "DLL load failed while importing {package}",
            "DLL load failed while importing _C: The specified procedure",
        ),
        _FOR_ANOTHER_TORCH,
        "{reinstall}",
        "the dynamic loader",
        f"{_EXTENSION}: undefined symbol: _ZN3c104cuda9SetDeviceEi",
    ),
    Cause(
        "triton-broken",
        "toolchain",
        (
            "DLL load failed while importing (?:libtriton|cuda_utils|triton_launcher)",
            "PY_SSIZE_T_CLEAN macro must be defined",
        ),
        "Triton's own library, or a launcher in its cache, will not load",
        {
            "windows": "install the newest Visual C++ runtime, and delete the folders "
            "%USERPROFILE%\\.triton\\cache and %TEMP%\\torchinductor_*; {or_without}",
            "": "delete ~/.triton/cache and /tmp/torchinductor_*; {or_without}",
        },
        "triton-windows, README.md",
        'File "C:\\Lib\\site-packages\\sageattention\\quant_per_block.py", line 2, in <module>\n'
        "ImportError: DLL load failed while importing libtriton",
        only_for=ANY,
    ),
    Cause(
        "torch-abi-mismatch",
        "loader",
        ("undefined symbol", "DLL load failed", "symbol not found in", "WinError 12[67]"),
        _FOR_ANOTHER_TORCH,
        "{reinstall}",
        "the dynamic loader",
        f"{_EXTENSION}: undefined symbol: cuTensorMapEncodeTiled",
        only_for=ANY,
    ),
    Cause(
        "torch-without-cuda",
        "loader",
        (f"libc10_cuda{_CANNOT_OPEN}", f"libtorch_cuda{_CANNOT_OPEN}"),
        "a CUDA extension is installed beside a torch that was built without CUDA",
        {
            "nvidia": "{cuda_torch}",
            "of:any": "{without}; with an NVIDIA GPU, {cuda_torch} instead",
            "": "install a CUDA build of torch, or uninstall the extension",
        },
        "the dynamic loader",
        f"{_IMPORTING}ImportError: libc10_cuda.so: cannot open shared object file",
    ),
    Cause(
        "torch-not-imported",
        "loader",
        (f"libc10{_CANNOT_OPEN}", f"libtorch(?:_cpu|_python)?{_CANNOT_OPEN}"),
        "an extension was imported before torch, whose libraries it needs",
        "import torch first",
        "the dynamic loader",
        "import flash_attn_2_cuda\nImportError: libc10.so: cannot open shared object file",
    ),
    Cause(
        "cuda-runtime-missing",
        "loader",
        (f"libcudart{_CANNOT_OPEN}",),
        "an extension was built for another major version of CUDA than torch's",
        "{reinstall}",
        "the dynamic loader",
        f"{_IMPORTING}ImportError: libcudart.so.11.0: cannot open shared object file",
    ),
    Cause(
        "cudnn-failed",
        "refusal",
        (
            "No execution plans support the graph",
            "No valid execution plans built",
            "No valid engine configs",
            "cuDNN Frontend error",
            r"mha_graph(?:>|\.)",
        ),
        "cuDNN's attention has no plan for this call, or lacks its runtime compiler",
        {
            "of:transformer-engine": "{off}",
            "": "call torch.backends.cuda.enable_cudnn_sdp(False) at the start, and take "
            "CUDNN_ATTENTION out of any sdpa_kernel(...)",
        },
        "torch, aten/src/ATen/native/cudnn/MHA.cpp",
        "RuntimeError: cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support",
        owner="SDPA",
        unless="onnxruntime|conv(?:olution|[123]d)",
    ),
    Cause(
        "cuda-runtime-missing",
        "loader",
        (rf"lib(?:cu|nv|torch_cuda_|amdhip|c10_hip|torch_hip)\w{{0,16}}{_CANNOT_OPEN}",),
        "an extension needs a GPU library that this torch does not bring, so it was built for "
        "another",
        "{reinstall}",
        "the dynamic loader",
        f"{_IMPORTING}ImportError: libtorch_cuda_cu.so: cannot open shared object file",
        only_for=ANY,
    ),
    Cause(
        "glibc-too-old",
        "loader",
        (r"GLIBC_2\.[\d.]{1,5} not found",),
        "a wheel needs a newer glibc than the system has; flash-attn 2.8 needs 2.32",
        {
            "of:flash-attn torch>=2.2 torch<2.7": "{reinstall}",
            "of:flash-attn !torch>0": "beside torch 2.6 or older, `{pip} install {over_it} "
            "flash-attn==2.7.4.post1`; beside a newer one, {without}",
            "of:installable": "{without}; to keep it, {build}",
            "": "use a newer system image: Ubuntu 22.04 has glibc 2.35, and 24.04 has 2.39",
        },
        "the dynamic loader",
        f"libc.so.6: version `GLIBC_2.32' not found (required by {_EXTENSION[13:]})",
    ),
    Cause(
        "libstdcxx-too-old",
        "loader",
        (r"GLIBCXX_3\.[\d.]{1,6} not found", r"CXXABI_1\.[\d.]{1,6} not found"),
        "a wheel needs a newer libstdc++ than the one that is loaded",
        {
            "conda": "`conda install -c conda-forge 'libstdcxx-ng>=13'`, and put "
            "$CONDA_PREFIX/lib first on LD_LIBRARY_PATH",
            "of:any": "{without}; to keep it, {build}",
            "": "install a newer libstdc++, or use a newer system image",
        },
        "the dynamic loader",
        f"libstdc++.so.6: version `GLIBCXX_3.4.32' not found (required by {_EXTENSION[13:]})",
    ),
    Cause(
        "torch-abi-mismatch",
        "loader",
        (
            r"xFormers can't load C\+\+/CUDA extensions",
            "xFormers was built for",
            r"Need to compile C\+\+ extensions to use all xFormers",
            "mslk's native library could not be loaded",
        ),
        "it was built for another torch, CUDA or Python, so it has no kernels",
        {"nvidia no-gpu-torch": "{cuda_torch}", "": "{reinstall}"},
        "xformers, _cpp_lib.py",
        "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions. xFormers was built for:",
        owner="xformers",
        is_warning=True,
    ),
    Cause(
        "import-failed",
        "loader",
        (
            "xFormers wasn't buil[dt] with CUDA support",
            "operator xformers::",
            "xformers object has no attribute",
            "mslk could not be imported",
            r"SM\d{2,3} kernel is not available",
            "requires the CUDA flash attention extensions",
            r"No module named (?:flash_attn_2_cuda|flash_attn_cuda|flash_attn_3\._C)",
            r"No module named vllm\.vllm_flash_attn",
            r"No module named (?:sageattention\._|xformers\._C)",
            "cannot import name (?:_fused|_qattn|flash_attn_[23]_cuda|_vllm_fa)",
            r"_vllm_fa[23]_C object has no attribute",
        ),
        "its compiled part is absent, or was built for another torch",
        {
            "checkout": "start Python outside the source checkout, whose folder hides the "
            "installed package; if the error stays, {reinstall}",
            "": "{reinstall}",
        },
        "each package's import of its extension",
        f"{_IMPORTING}ModuleNotFoundError: No module named 'flash_attn_2_cuda'",
        only_for=ANY,
        pastes_only=True,
    ),
)
