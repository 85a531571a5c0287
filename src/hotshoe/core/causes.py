"""From the text of a provider's failure to its cause, live or pasted. Nothing here needs torch."""

import re
from collections.abc import Callable
from typing import NamedTuple

from hotshoe.core.errors import Reason

_NOISE = str.maketrans("", "", " \t\r\n_-*[]'\"`")
_CONTEXT_REACH = 4000  # characters: about one traceback


class Signature(NamedTuple):
    """Patterns are for `squeezed` text, and begin with a literal so that searches are quick."""

    code: str
    patterns: tuple[str, ...]
    meaning: str
    fix: str
    context: str | None = None  # for a generic error: what must stand near it
    unless: str | None = None  # what, standing near it, shows that the cause is another
    needs_flash_attn: bool = False  # whether the fix is to get flash-attn installed


_A_BUILD = "install a prebuilt wheel made for this torch"
_MATCHING_BUILD = "replace the package that holds the extension with a build made for this torch"
_C10_ERROR = r"zn3c105errorc2ens14sourcelocatione"
_TORCHS_SYMBOL = r"(?:znk?(?:3c10|2at|5torch)|c10|aotitorch)"
_IN_A_PROVIDER = r"flashattn[^:/\\]{0,60}(?:\.so:undefinedsymbol|cuda:)"
_IN_A_CALL = r"flashattn\d?(?:func|varlen|interface)|flashattention"
_IN_A_BACKWARD = r"flashattn(?:varlen)?backward|flashattn\.(?:varlen)?bwd"
_TORCH_LACKS_IT = "isnotcompatiblewiththecurrentpytorchinstallation"
_TORCHS_OWN = "use torch's own kernels: hotshoe's backend='auto', or attn_implementation='sdpa'"

# The first match wins, so the narrower signature comes first.
SIGNATURES = (
    Signature(
        "cxx11-abi-mismatch",
        (_C10_ERROR + "ss",),
        "an extension was built with the old C++ ABI, and torch with the new one",
        f"{_A_BUILD}, tagged cxx11abiTRUE",
    ),
    Signature(
        "cxx11-abi-mismatch",
        (_C10_ERROR + "(?!ss)",),
        "an extension was built with the new C++ ABI for a torch with the old one (most before "
        "2.7), or else for another torch release",
        f"{_A_BUILD}, tagged cxx11abiFALSE if torch.compiled_with_cxx11_abi() is False; "
        "beside torch 2.6.0+cu124, flash-attn 2.7.4.post1 is reported to work",
    ),
    Signature(
        "torch-abi-mismatch",
        (
            rf"undefinedsymbol:?(?!{_C10_ERROR}){_TORCHS_SYMBOL}",
            r"dllloadfailedwhileimportingflashattn",
        ),
        "an extension was built for another torch release; often torch was changed after it",
        _MATCHING_BUILD,
    ),
    Signature(
        "torch-abi-mismatch",
        (rf"undefinedsymbol(?!:?{_TORCHS_SYMBOL})", "dllloadfailed(?!whileimportingflashattn)"),
        "an extension was built for another torch release; often torch was changed after it",
        _MATCHING_BUILD,
        context=_IN_A_PROVIDER,
    ),
    Signature(
        "torch-without-cuda",
        (r"lib(?:c10|torch)cuda\.so:cannotopen",),
        "a CUDA extension is installed beside a torch that was built without CUDA",
        "install a CUDA build of torch, or uninstall this provider",
    ),
    Signature(
        "torch-not-imported",
        (r"libc10\.so:cannotopen",),
        "an extension was imported before torch, whose libraries it needs",
        "import torch first",
    ),
    Signature(
        "cuda-runtime-missing",
        (r"libcudart\.so[.\d]{0,12}:cannotopen",),
        "an extension was built for another major version of CUDA, or that runtime is not on "
        "the loader's path",
        "install a build for torch's CUDA major version, or put that runtime on the loader's path",
    ),
    Signature(
        "glibc-too-old",
        (r"glibc2\.[\d.]{1,5}notfound",),
        "a wheel needs a newer glibc than the system has; flash-attn 2.8 needs 2.32",
        "use a newer system image (Ubuntu 22.04 has 2.35, 24.04 has 2.39), or build from source",
    ),
    Signature(
        "gpu-arch-unsupported",
        ("onlysupportsamperegpusornewer",),
        "FlashAttention needs compute capability 8.0, and this GPU is older",
        _TORCHS_OWN,
    ),
    Signature(
        "gpu-arch-unsupported",
        (_TORCH_LACKS_IT,),
        "torch itself has no code for this GPU, so no provider can run on it",
        "install a build of torch for this GPU; Blackwell needs one for CUDA 12.8 or later",
    ),
    Signature(
        "gpu-arch-unsupported",
        (
            "nokernelimageisavailable",
            "doesnotsupportthecurrentdevice",
            "acceleratedsdpaonlysupports",  # torch's kernels on most of AMD's consumer GPUs
        ),
        "the build has no code for this GPU, as with FlashAttention 3 on Blackwell",
        "name another provider, or rebuild this one for this GPU",
        unless=_TORCH_LACKS_IT,
    ),
    Signature(
        "gpu-arch-unsupported",
        (r"hopper/flashfwdlaunchtemplate\.h.{0,40}invalidargument",),
        "FlashAttention 3 was probably launched on a Blackwell GPU; xformers picks it unasked",
        "turn xformers off, or pip uninstall xformers",
    ),
    Signature(
        "driver-too-old",
        ("ptxwascompiledwithanunsupportedtoolchain",),
        "the NVIDIA driver is older than the toolkit that built the kernel",
        "update the driver, or name another provider",
    ),
    Signature(
        "hub-variant-missing",
        ("cannotfindabuildvariant", "doesnothavebuild:"),
        "the kernels client found no Hub build for this torch, CUDA version or CPU type",
        "ask for a newer version of the kernel (flash-attn2 has stable-ABI builds from v3), "
        "with kernels 0.15 or later",
    ),
    Signature(
        "hub-offline",
        ("offlinemodeisenabled", "cannotfindalocalsnapshot", "notavailableinthelocalcache"),
        "HF_HUB_OFFLINE is set, and clients before kernels 0.18 cannot find their own downloads",
        "load it once online through hotshoe, or set LOCAL_KERNELS=org/name=<snapshot folder>",
        unless=r"/api/(?:datasets|models)/(?!kernels)|/resolve/\w{1,40}/(?:config|tokenizer|model)",
    ),
    Signature(
        "hub-unreachable",
        ("couldnotverifypublisher",),
        "the kernels client could not look up the publisher, most often because the Hub is "
        "unreachable or blocked",
        "check the network, the proxy and HF_ENDPOINT; do not waive trust for this",
    ),
    Signature(
        "hub-untrusted",
        ("isnotfromatrustedpublisher",),
        "the Hub does not list the kernel's organisation as a trusted publisher",
        "only if you trust its code: pass trust_remote_code=True, or set HOTSHOE_HUB_TRUST",
    ),
    Signature(
        "hub-build-damaged",
        ("filesdonotmatchthedigest",),
        "the cached files of a Hub kernel differ from those that were published",
        "delete its kernels--org--name folder from the Hub cache",
    ),
    Signature(
        # The build sums dk and dv over each group of heads with the stable ABI's sum_out.
        "hub-gqa-backward",
        (r"torchcalldispatcher\(\\?aten::sum\\?,\\?intlistout",),
        "early stable-ABI builds of the Hub's flash-attn2 v3 fail in the backward pass when there "
        "are fewer key heads than query heads",
        "train on v2: name the backend hub:kernels-community/flash-attn2@v2, or in transformers "
        "attn_implementation='kernels-community/flash-attn2@v2'",
        context=_IN_A_BACKWARD,
    ),
    Signature(
        "client-pin-conflict",
        ("eitherarevisionoraversionmustbespecified", "kernelversionorrevisionmustbespecified"),
        "kernels 0.15 or later is called without a kernel version, as transformers does "
        "before 5.13",
        "pass version= to get_kernel; or, if the caller is transformers: "
        "pip install kernels==0.16.2 transformers==5.17.0",
    ),
    Signature(
        "client-pin-conflict",
        ("kernelsiseithernotinstalledorusesanincompatibleversion",),
        "kernels is absent, or outside the narrow range that this transformers accepts",
        "pip install 'transformers[kernels]'",
    ),
    Signature(
        "client-pin-conflict",
        ("requiresflashattentionversion",),
        "xformers sets an upper bound on flash-attn, and fails as it is imported",
        "pip uninstall xformers, or install a newer xformers that was built for this torch",
    ),
    Signature(
        "cutlass-dsl-mismatch",
        ("noattributethrmma", r"fmax\(\)takes2positional", r"namedcutlass\.utils\.ampere"),
        "flash-attn-4 or quack-kernels was written for another release of nvidia-cutlass-dsl",
        "install the nvidia-cutlass-dsl and quack-kernels that this flash-attn-4 asks for",
    ),
    Signature(
        "namespace-collision",
        (r"nomodulenamedflashattn\.ops(?!\.(?:triton|fused|rms|layer|activ))",),
        "only FlashAttention 4 is behind the name flash_attn, and the caller took it for 2",
        "guard the import of that very submodule, or pip uninstall flash-attn-4",
    ),
    Signature(
        "api-changed",
        ("keywordargumentwindowsizeleft",),
        "the caller needs flash-attn 2.7 or later, which split the private window argument",
        "install flash-attn 2.7 or later, or call hotshoe.attention",
    ),
    Signature(
        "api-changed",
        ("cannotimportnameflashattnunpadded",),
        "flash-attn 2.0 renamed the flash_attn_unpadded functions",
        "write varlen for unpadded in the caller",
    ),
    Signature(
        "api-changed",
        (r"unflatten:providedsizes", r"expectedatleast2,got1"),
        "FlashAttention 3 now returns a tensor, and the caller indexes or unpacks it as a tuple",
        "drop the index, and pass return_attn_probs=True for LSE; or call hotshoe.attention",
        context=_IN_A_CALL,
    ),
    Signature(
        "api-changed",
        (r"unpack\(expected4\)",),
        "unpad_input returns five values from flash-attn 2.7, and the caller takes four",
        "unpack it as `a, b, c, d, *_ = unpad_input(...)`",
        context=rf"un?padinput|bertpadding|{_IN_A_CALL}",
    ),
    Signature(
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
        needs_flash_attn=True,
    ),
    Signature(
        "not-installed",
        (r"nomodulenamedflashattn(?:interface|3)",),
        "FlashAttention 3 is absent; it is no part of the package flash-attn",
        "use backend 'fa3-hub', or build it from hopper/ in flash-attn's repository",
    ),
    Signature(
        "not-installed",
        (r"nomodulenamedflashattn\.cute",),
        "FlashAttention 4 is absent",
        "pip install --pre flash-attn-4",
    ),
    Signature(
        "not-installed",
        ("nomodulenamed(?:dropoutlayernorm|rotaryemb(?!edding))",),
        "an old extension of flash-attn, which is built separately, is absent",
        "use its Triton successor in flash_attn.ops.triton, or build it from flash-attn's csrc/",
    ),
    Signature(
        "build-isolation",
        (r"nomodulenamedtorch(?!\.|vision|audio|ao|codec)",),
        "flash-attn's build runs in an isolated environment, which has no torch",
        f"{_A_BUILD}, or build it (slow): pip install --no-build-isolation flash-attn",
        context=r"(?:collecting|install|build|building|downloading|cached|for)flashattn"
        r"|flashattn[\w.]{0,60}(?:\.tar\.gz|/setup\.py)",
        needs_flash_attn=True,
    ),
    Signature(
        "toolkit-missing",
        ("nvccwasnotfound", "cudahomeenvironmentvariableisnotset"),
        "a build from source found no CUDA compiler; on a Mac there is none",
        f"{_A_BUILD}, or the CUDA toolkit; without an NVIDIA GPU, use hotshoe's cpu provider",
    ),
    Signature(
        "no-cuda-device",
        ("flashattention2isnotavailableoncpu",),
        "FlashAttention 2 was chosen because it is installed, and the model is on the CPU",
        "move the model to a GPU, or use hotshoe's cpu provider",
    ),
    Signature(
        "bad-varlen-metadata",
        ("illegalmemoryaccess",),
        "cu_seqlens or max_seqlen of a varlen call probably do not match its tensors; 32-bit "
        "indexing of a huge tensor is the other suspect",
        "check the offsets: hotshoe.varlen_attention does, and names the one that is wrong",
        context=r"varlen(?:func|fwd|bwd|forward|backward|qkv|kv|call)|attnvarlen|cuseqlens",
    ),
)


def squeezed(text: str) -> str:
    """Without all that wrapping, quoting and Markdown can add or take away."""
    return text.lower().translate(_NOISE)


def signatures_in(text: str) -> list[Signature]:
    """Every signature that a squeezed log bears, in linear time."""
    return [signature for signature in SIGNATURES if _occurs(signature, text)]


def known_cause(text: str) -> Reason | None:
    """The cause behind a provider's own error message, if it bears a known signature."""
    message = squeezed(text)
    for signature in SIGNATURES:
        # A provider that got as far as failing is there: it is broken, whatever else it misses.
        in_context = signature.context in (None, _IN_A_PROVIDER, _IN_A_BACKWARD)
        applies = in_context and signature.code != "not-installed"
        if applies and any(re.search(pattern, message) for pattern in signature.patterns):
            return Reason(signature.code, text, signature.fix)
    return None


def described(error: BaseException) -> str:
    """One line, however much the error has to say."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]


def _occurs(signature: Signature, text: str) -> bool:
    for pattern in signature.patterns:
        supported = _nearness(signature.context, text) if signature.context else lambda _: True
        refuted = _nearness(signature.unless, text) if signature.unless else lambda _: False
        places = (found.start() for found in re.finditer(pattern, text))
        if any(supported(place) and not refuted(place) for place in places):
            return True
    return False


def _nearness(pattern: str, text: str) -> Callable[[int], bool]:
    """Whether the pattern stands near a place. For rising places, so that one pass serves all."""
    matches = (found.start() for found in re.finditer(pattern, text))
    match = -_CONTEXT_REACH - 1

    def is_near(place: int) -> bool:
        nonlocal match
        while match < place - _CONTEXT_REACH:
            match = next(matches, len(text) + _CONTEXT_REACH + 1)
        return match <= place + _CONTEXT_REACH

    return is_near
