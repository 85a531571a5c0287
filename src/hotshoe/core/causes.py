"""The table of known causes, which recognises other projects' errors, live or pasted into doctor.

To add a cause, add one entry to `CAUSES`. Nothing here needs torch.
"""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from hotshoe.core.errors import Reason

_NOISE = str.maketrans("", "", " \t\r\n_-*[]'\"`")
_CONTEXT_REACH = 4000  # characters: about one traceback


class Cause(NamedTuple):
    """One known error, what it means, and what fixes it.

    Every pattern is matched against text from `squeeze`. Begin each with a literal, so that `re`
    can search a long log quickly.
    """

    code: str
    patterns: tuple[str, ...]
    meaning: str
    fix: str
    context: str | None = None  # in a paste, the error counts only if this pattern is near it
    unless: str | None = None  # in a paste, the error does not count if this pattern is near it
    pastes_only: bool = False  # whether the error is too generic to explain a provider's failure
    # The kind of fix, where doctor can fit it to the machine that a paste describes.
    remedy: Literal["install-flash-attn", "name-kernel-version", "match-kernels"] | None = None


_INSTALL_A_WHEEL = "install a prebuilt wheel made for this torch"
_REPLACE_THE_PACKAGE = (
    "replace the package that holds the extension with a build made for this torch"
)
_C10_ERROR = r"zn3c105errorc2ens14sourcelocatione"
_TORCH_SYMBOL = r"(?:znk?(?:3c10|2at|5torch)|c10|aotitorch)"
_IN_A_PROVIDER = r"flashattn[^:/\\]{0,60}(?:\.so:undefinedsymbol|cuda:)"
_IN_A_CALL = r"flashattn\d?(?:func|varlen|interface)|flashattention"
_IN_A_BACKWARD = r"flashattn(?:varlen)?backward|flashattn\.(?:varlen)?bwd"
_TORCH_LACKS_THE_GPU = "isnotcompatiblewiththecurrentpytorchinstallation"

# For a live error the first match wins, so a narrow pattern must come before a wider one.
CAUSES = (
    Cause(
        "cxx11-abi-mismatch",
        (_C10_ERROR + "ss",),
        "an extension was built with the old C++ ABI, and torch with the new one",
        f"{_INSTALL_A_WHEEL}, tagged cxx11abiTRUE",
    ),
    Cause(
        "cxx11-abi-mismatch",
        (_C10_ERROR + "(?!ss)",),
        "an extension was built with the new C++ ABI for a torch with the old one (most before "
        "2.7), or else for another torch release",
        f"{_INSTALL_A_WHEEL}, tagged cxx11abiFALSE if torch.compiled_with_cxx11_abi() is False; "
        "beside torch 2.6.0+cu124, flash-attn 2.7.4.post1 is reported to work",
    ),
    Cause(
        "torch-abi-mismatch",
        (
            rf"undefinedsymbol:?(?!{_C10_ERROR}){_TORCH_SYMBOL}",
            r"dllloadfailedwhileimportingflashattn",
        ),
        "an extension was built for another torch release; often torch was changed after it",
        _REPLACE_THE_PACKAGE,
    ),
    Cause(
        "torch-abi-mismatch",
        (rf"undefinedsymbol(?!:?{_TORCH_SYMBOL})", "dllloadfailed(?!whileimportingflashattn)"),
        "an extension was built for another torch release; often torch was changed after it",
        _REPLACE_THE_PACKAGE,
        context=_IN_A_PROVIDER,
    ),
    Cause(
        "torch-without-cuda",
        (r"lib(?:c10|torch)cuda\.so:cannotopen",),
        "a CUDA extension is installed beside a torch that was built without CUDA",
        "install a CUDA build of torch, or uninstall this provider",
    ),
    Cause(
        "torch-not-imported",
        (r"libc10\.so:cannotopen",),
        "an extension was imported before torch, whose libraries it needs",
        "import torch first",
    ),
    Cause(
        "cuda-runtime-missing",
        (r"libcudart\.so[.\d]{0,12}:cannotopen",),
        "an extension was built for another major version of CUDA, or that runtime is not on "
        "the loader's path",
        "install a build for torch's CUDA major version, or put that runtime on the loader's path",
    ),
    Cause(
        "glibc-too-old",
        (r"glibc2\.[\d.]{1,5}notfound",),
        "a wheel needs a newer glibc than the system has; flash-attn 2.8 needs 2.32",
        "use a newer system image (Ubuntu 22.04 has 2.35, 24.04 has 2.39), or build from source",
    ),
    Cause(
        "gpu-arch-unsupported",
        ("onlysupportsamperegpusornewer",),
        "FlashAttention needs compute capability 8.0, and this GPU is older",
        "use torch's own kernels: hotshoe's backend='auto', or attn_implementation='sdpa'",
    ),
    Cause(
        "gpu-arch-unsupported",
        (_TORCH_LACKS_THE_GPU,),
        "torch itself has no code for this GPU, so no provider can run on it",
        "install a build of torch for this GPU; Blackwell needs one for CUDA 12.8 or later",
    ),
    Cause(
        "gpu-arch-unsupported",
        (
            "nokernelimageisavailable",
            "doesnotsupportthecurrentdevice",
            "acceleratedsdpaonlysupports",  # torch's kernels on most of AMD's consumer GPUs
        ),
        "the build has no code for this GPU, as with FlashAttention 3 on Blackwell",
        "name another provider, or rebuild this one for this GPU",
        unless=_TORCH_LACKS_THE_GPU,
    ),
    Cause(
        "gpu-arch-unsupported",
        (r"hopper/flashfwdlaunchtemplate\.h.{0,40}invalidargument",),
        "FlashAttention 3 was probably launched on a Blackwell GPU, as xformers does by default",
        "turn xformers off, or pip uninstall xformers",
    ),
    Cause(
        "driver-too-old",
        ("ptxwascompiledwithanunsupportedtoolchain",),
        "the NVIDIA driver is older than the toolkit that built the kernel",
        "update the driver, or name another provider",
    ),
    Cause(
        "hub-variant-missing",
        ("cannotfindabuildvariant", "doesnothavebuild:"),
        "the kernels client found no Hub build for this torch, CUDA version or CPU type",
        "ask for a newer version of the kernel (flash-attn2 has stable-ABI builds from v3), "
        "with kernels 0.15 or later",
    ),
    Cause(
        "hub-offline",
        ("offlinemodeisenabled", "cannotfindalocalsnapshot", "notavailableinthelocalcache"),
        "HF_HUB_OFFLINE is set, and clients before kernels 0.18 cannot find their own downloads",
        "load the kernel once online through hotshoe, "
        "or set LOCAL_KERNELS=org/name=<snapshot folder>",
        unless=r"/api/(?:datasets|models)/(?!kernels)|/resolve/\w{1,40}/(?:config|tokenizer|model)",
    ),
    Cause(
        "hub-unreachable",
        ("couldnotverifypublisher",),
        "the kernels client could not look up the publisher, most often because the Hub is "
        "unreachable or blocked",
        "check the network, the proxy and HF_ENDPOINT; do not waive trust for this",
    ),
    Cause(
        "hub-untrusted",
        ("isnotfromatrustedpublisher",),
        "the Hub does not list the kernel's organisation as a trusted publisher",
        "only if you trust the kernel: pass trust_remote_code=True, or set HOTSHOE_HUB_TRUST",
    ),
    Cause(
        "hub-build-damaged",
        ("filesdonotmatchthedigest",),
        "the cached files of a Hub kernel differ from those that were published",
        "delete the kernel's kernels--org--name folder from the Hub cache",
    ),
    Cause(
        # The build sums dk and dv over each group of heads with the stable ABI's sum_out.
        "hub-gqa-backward",
        (r"torchcalldispatcher\(\\?aten::sum\\?,\\?intlistout",),
        "early stable-ABI builds of the Hub's flash-attn2 v3 fail in the backward pass when there "
        "are fewer key heads than query heads",
        "train on v2: name the backend hub:kernels-community/flash-attn2@v2, or in transformers "
        "attn_implementation='kernels-community/flash-attn2@v2'",
        context=_IN_A_BACKWARD,
    ),
    Cause(
        "client-pin-conflict",
        ("eitherarevisionoraversionmustbespecified", "kernelversionorrevisionmustbespecified"),
        "kernels 0.15 or later is called without a kernel version, as transformers does "
        "before 5.13",
        "pass version= to get_kernel; or, if the caller is transformers: "
        "pip install kernels==0.16.2 transformers==5.17.0",
        remedy="name-kernel-version",
    ),
    Cause(
        "client-pin-conflict",
        ("kernelsiseithernotinstalledorusesanincompatibleversion",),
        "kernels is absent, or outside the narrow range that this transformers accepts",
        "pip install 'transformers[kernels]'",
        remedy="match-kernels",
    ),
    Cause(
        "client-pin-conflict",
        ("requiresflashattentionversion",),
        "xformers sets an upper bound on flash-attn, and fails as it is imported",
        "pip uninstall xformers, or install a newer xformers that was built for this torch",
    ),
    Cause(
        "cutlass-dsl-mismatch",
        ("noattributethrmma", r"fmax\(\)takes2positional", r"namedcutlass\.utils\.ampere"),
        "flash-attn-4 or quack-kernels was written for another release of nvidia-cutlass-dsl",
        "install the nvidia-cutlass-dsl and quack-kernels that this flash-attn-4 asks for",
    ),
    Cause(
        "namespace-collision",
        (r"nomodulenamedflashattn\.ops(?!\.(?:triton|fused|rms|layer|activ))",),
        "only FlashAttention 4 is behind the name flash_attn, and the caller expects version 2",
        "guard the import of flash_attn.ops itself, or pip uninstall flash-attn-4",
    ),
    Cause(
        "api-changed",
        ("keywordargumentwindowsizeleft",),
        "the caller needs flash-attn 2.7 or later, which split the private window argument",
        "install flash-attn 2.7 or later, or call hotshoe.attention",
    ),
    Cause(
        "api-changed",
        ("cannotimportnameflashattnunpadded",),
        "flash-attn 2.0 renamed the flash_attn_unpadded functions",
        "replace unpadded with varlen in the caller",
    ),
    Cause(
        "api-changed",
        (r"unflatten:providedsizes", r"expectedatleast2,got1"),
        "FlashAttention 3 now returns a tensor, and the caller indexes or unpacks it as a tuple",
        "drop the index, and pass return_attn_probs=True for LSE; or call hotshoe.attention",
        context=_IN_A_CALL,
        pastes_only=True,
    ),
    Cause(
        "api-changed",
        (r"unpack\(expected4\)",),
        "unpad_input returns five values from flash-attn 2.7, and the caller takes four",
        "unpack the result as `a, b, c, d, *_ = unpad_input(...)`",
        context=rf"un?padinput|bertpadding|{_IN_A_CALL}",
        pastes_only=True,
    ),
    Cause(
        "not-installed",
        (
            r"notfoundinyourenvironment:(?:\w{1,40},){0,8}flashattn",
            "assertflashattn2available",
            "packageflashattnseemstobenotinstalled",
            r"nomodulenamedflashattn(?!\.ops|\.cute|interface|3)",
        ),
        "flash-attn is absent, or it is broken and a wrapper hides the error",
        'python -c "import flash_attn" tells which, and so does `hotshoe doctor` on that machine',
        unless=rf"{_IN_A_PROVIDER}|considerinstalling",
        remedy="install-flash-attn",
    ),
    Cause(
        "not-installed",
        (r"nomodulenamedflashattn(?:interface|3)",),
        "FlashAttention 3 is absent; it is not part of the package flash-attn",
        "use backend 'fa3-hub', or build it from hopper/ in flash-attn's repository",
    ),
    Cause(
        "not-installed",
        (r"nomodulenamedflashattn\.cute",),
        "FlashAttention 4 is absent",
        "pip install --pre flash-attn-4",
    ),
    Cause(
        "not-installed",
        ("nomodulenamed(?:dropoutlayernorm|rotaryemb(?!edding))",),
        "an old extension of flash-attn, which is built separately, is absent",
        "use its Triton successor in flash_attn.ops.triton, or build it from flash-attn's csrc/",
    ),
    Cause(
        "build-isolation",
        (r"nomodulenamedtorch(?!\.|vision|audio|ao|codec)",),
        "flash-attn's build runs in an isolated environment, which has no torch",
        f"{_INSTALL_A_WHEEL}, or build it (slow): pip install --no-build-isolation flash-attn",
        context=r"(?:collecting|install|build|building|downloading|cached|for)flashattn"
        r"|flashattn[\w.]{0,60}(?:\.tar\.gz|/setup\.py)",
        pastes_only=True,
        remedy="install-flash-attn",
    ),
    Cause(
        "toolkit-missing",
        ("nvccwasnotfound", "cudahomeenvironmentvariableisnotset"),
        "a build from source found no CUDA compiler; on a Mac there is none",
        f"{_INSTALL_A_WHEEL}, or the CUDA toolkit; "
        "without an NVIDIA GPU, use hotshoe's cpu provider",
    ),
    Cause(
        "no-cuda-device",
        ("flashattention2isnotavailableoncpu",),
        "FlashAttention 2 was chosen because it is installed, and the model is on the CPU",
        "move the model to a GPU, or use hotshoe's cpu provider",
    ),
    Cause(
        "bad-varlen-metadata",
        ("illegalmemoryaccess",),
        "cu_seqlens or max_seqlen of a varlen call probably do not match its tensors; 32-bit "
        "indexing of a huge tensor is the other suspect",
        "check the offsets: hotshoe.varlen_attention does, and names the one that is wrong",
        context=r"varlen(?:func|fwd|bwd|forward|backward|qkv|kv|call)|attnvarlen|cuseqlens",
        pastes_only=True,
    ),
)


def squeeze(text: str) -> str:
    """Lower the case, and drop every character that wrapping, quoting or Markdown can change."""
    return text.lower().translate(_NOISE)


def causes_in(text: str) -> list[Cause]:
    """Return every cause that a squeezed log shows. This takes linear time."""
    return [cause for cause in CAUSES if _occurs(cause, text)]


def known_cause(text: str) -> Reason | None:
    """Return the reason for a provider's own error message, or None if the table has none."""
    message = squeeze(text)
    for cause in CAUSES:
        # A provider that raised an error is installed, whatever else it fails to import.
        applies = not cause.pastes_only and cause.code != "not-installed"
        if applies and any(re.search(pattern, message) for pattern in cause.patterns):
            return Reason(cause.code, text, cause.fix)
    return None


def error_line(error: BaseException) -> str:
    """Return an error's type and message on one line of at most 500 characters."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]


def _occurs(cause: Cause, text: str) -> bool:
    for pattern in cause.patterns:
        supported = _nearness(cause.context, text) if cause.context else lambda _: True
        refuted = _nearness(cause.unless, text) if cause.unless else lambda _: False
        places = (found.start() for found in re.finditer(pattern, text))
        if any(supported(place) and not refuted(place) for place in places):
            return True
    return False


def _nearness(pattern: str, text: str) -> Callable[[int], bool]:
    """Return a test of whether the pattern occurs near a position. Positions must increase."""
    matches = (found.start() for found in re.finditer(pattern, text))
    match = -_CONTEXT_REACH - 1

    def is_near(place: int) -> bool:
        nonlocal match
        while match < place - _CONTEXT_REACH:
            match = next(matches, len(text) + _CONTEXT_REACH + 1)
        return match <= place + _CONTEXT_REACH

    return is_near
