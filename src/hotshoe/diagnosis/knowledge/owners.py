"""The packages whose errors are attention's: how to tell each, install it, and do without it."""

from dataclasses import dataclass, field

from hotshoe.core.causes.cause import Ways


@dataclass(frozen=True, eq=False)
class Owner:
    """Patterns are written as a cause's are. `Ways` may name phrases of `releases.py`."""

    name: str
    paths: str  # its files, from the folder under site-packages on
    calls: str  # a line that calls it, or a message that only it prints
    names: str  # as a package or a module
    source: str
    example: str  # a traceback that must be found to be its own
    off: Ways  # turns it off, in a program that we know no switch of
    distribution: str = ""  # set if uninstalling it is safe, since programs then do without it
    pinned: Ways = field(default_factory=dict)  # a requirement
    install: Ways = field(default_factory=dict)  # right also over a broken install
    build: Ways = field(default_factory=dict)  # from source
    unfit: Ways = field(default_factory=dict)  # why no build of it runs on a machine
    hints: str = ""  # words that other kernels share, for a fault with no better sign
    program: str = ""  # the caller, if the package is a part of one


def _raised_in(path: str) -> str:
    return f'File "/venv/site-packages/{path}", line 7, in run\nRuntimeError: something new'


_NEEDS_CUDA = {
    "mac": "it has no build for a Mac",
    "npu": "it has no build for an NPU",
    "no-gpu": "this torch has no GPU support",
}
_NEEDS_NVIDIA = _NEEDS_CUDA | {"rocm": "it has no build for AMD GPUs"}
_NEEDS_AMPERE = {"capability<8": "it needs an Ampere GPU or a newer one"}
_FLASH_OFF = {
    "": "use torch's SDPA in its place: in transformers, pass attn_implementation='sdpa' to "
    "from_pretrained; if the program imports flash_attn itself, {no_import}"
}
_BACKEND_OFF = {"": "choose another backend: {in_servers}"}
_ANY_OFF = {"": "{any_off}"}
_WITH_ITS_TORCH = (
    "which brings the torch that the vllm release was built for; start Python outside any "
    "checkout of vLLM"
)
_FLASH_REPOSITORY = "git+https://github.com/Dao-AILab/flash-attention"
_FA4 = "'flash-attn-4{fa4_extra}==4.0.0b43' quack-kernels==0.6.5 nvidia-cutlass-dsl==4.9.1"

# Where two match, the earlier counts: a package that bundles a kernel comes before that kernel.
OWNERS = (
    Owner(
        "a Hub kernel",
        r"/snapshots/\w{1,64}/build/|^kernels/|/build/source/flash_attn|integrations/hub_kernels",
        r"get_kernel\(|kernels community/\w{0,12}(?:att|sdpa)"
        r"|/snapshots/[\w.]{1,64}/build/torch",
        "kernels community/",
        "kernels",
        _raised_in("kernels/utils.py"),
        {"": "use torch's kernels: attn_implementation='sdpa' in transformers"},
    ),
    Owner(
        "xformers",
        r"(?:^|/)xformers/|xformers[\da-f]{32}/|^mslk/",
        r"memory_efficient_attention(?:_forward)?\(|(?:import|from) xformers|xformers\.ops"
        r"|xFormers wasn't|No operator found for|xformers(?:_flash\d?)?::"
        r"|memory_efficient_attention_xformers\(|xformers_memory_efficient_attention\("
        r"|shapes? for attention (?:bias|inputs)|Attention bias and Query|attn_bias\.stride"
        r"|(?:cutlass|flshatt|fa[23]|smallk|decoder)[FB][\w@.+]{0,16} is not supported"
        r"|during memory_efficient_attention",
        "xformers|mslk",
        "xformers, README.md",
        _raised_in("xformers/ops/fmha/flash.py"),
        {"": "turn xformers off in the program, so that it uses torch's SDPA"},
        "xformers",
        {"": "xformers=={xformers_release}"},
        {
            "torch>0": "`{pip} install --no-deps --force-reinstall {pinned}{torch_index}`",
            "": "run doctor with --set torch=<version>, for the release that fits your torch",
        },
        unfit=_NEEDS_CUDA | {"rocm": "its usual wheels are for NVIDIA GPUs"},
    ),
    Owner(
        "vllm",
        r"vllm_flash_attn|vllm/(?:_C\.|.{0,60}(?:attention|attn|mla))|vllm_fa[23]",
        r"_vllm_fa[23]_C|vllm_flash_attn|Cannot use FA version|unified_attention"
        r"|(?:FlashAttention|FlashInfer|XFormers|TritonAttention)(?:Impl|Metadata|Backend)",
        r"vllm\.vllm_flash_attn|vllm_flash_attn",
        "vLLM, docs/getting_started/installation",
        _raised_in("vllm/v1/attention/backends/flash_attn.py"),
        _BACKEND_OFF,
        pinned={"vllm>0": "vllm=={vllm_version}"},
        install={
            "rocm": "use vLLM's ROCm image, or build your release of vLLM from source against this "
            "torch; PyPI's wheel is for NVIDIA GPUs, and would replace ROCm's torch",
            "vllm>0": f"`{{pip}} install --force-reinstall {{pinned}}`, {_WITH_ITS_TORCH}",
            "": "`{pip} install --force-reinstall vllm==VERSION`, with the version that you have, "
            + _WITH_ITS_TORCH,
        },
        program="vllm",
    ),
    Owner(
        "sglang",
        r"sgl_kernel/.{0,20}(?:flash|att)|sglang/.{0,60}(?:attention|attn)|repo_flash_attention_src",
        r"at sgl kernel|sgl_kernel\.flash",
        r"sgl_kernel\.flash",
        "SGLang, server_args.py",
        _raised_in("sglang/srt/layers/attention/flashattention_backend.py"),
        _BACKEND_OFF,
        install={"": "reinstall your release of sglang with --force-reinstall, for its own torch"},
        program="sglang",
    ),
    Owner(
        "FlashInfer",
        r"(?:^|/)flashinfer/(?!.{0,30}(?:moe|gemm|comm|quant))",
        r"FlashInfer (?:Internal )?error|Batch(?:Prefill|Decode)With|FlashInfer requires",
        "flashinfer",
        "FlashInfer, README.md",
        _raised_in("flashinfer/prefill.py"),
        _BACKEND_OFF,
        pinned={"": "flashinfer-python"},
        install={
            "": "`{pip} install --force-reinstall --no-deps` the flashinfer-python that the "
            "server's requirements pin, and delete ~/.cache/flashinfer"
        },
        unfit=_NEEDS_NVIDIA | {"capability<7.5": "it needs a Turing GPU or a newer one"},
    ),
    Owner(
        "SageAttention",
        r"sage_?att(?:n|ention)",
        r"sageattn\w{0,30}\(|(?:from|import) sageatt|running sage ?attention|SM\d\d kernel is not"
        r"|sageattn_(?:qk|varlen)|qk_int8_|_attn_fwd\(%arg0: !tt\.ptr<i8>|per_(?:block|warp)_int8"
        r"|All tensors must have the same dtype\.|Last dim of qkv|qk_quant_gran",
        r"sage_?attention|sageattn3?",
        "SageAttention, README.md and setup.py",
        _raised_in("sageattention/core.py"),
        {"": "choose sdpa in place of SageAttention in the program"},
        "sageattention",
        {"": "sageattention==1.0.6"},
        {
            "windows": "{triton}, and install the wheel for {this_torch} from "
            "https://github.com/woct0rdho/SageAttention/releases",
            "": "{build}",
        },
        {
            "": "with {toolkit}, `{pip} install {over_it} "
            "git+https://github.com/thu-ml/SageAttention@v2.2.0`"
        },
        _NEEDS_NVIDIA | _NEEDS_AMPERE,
    ),
    Owner(
        "flash-attn-4",
        r"flash_attn/cute/|flash_attn_4(?![\da-f]{8})",
        r"flash_attn\.cute|FlashAttention_?4"
        r"|FA4 (?:flash|requires|does|is|CuTe|backend|forward|backward)",
        r"flash_attn\.cute|flash_attn_4(?![\da-f]{8})|FlashAttention4",
        "flash-attn-4's metadata",
        _raised_in("flash_attn/cute/interface.py"),
        _ANY_OFF,
        "flash-attn-4",
        {"": _FA4},
        {"": "`{pip} install {pinned}`"},
        unfit=_NEEDS_NVIDIA | _NEEDS_AMPERE | {"windows": "CuTe DSL has no build for Windows"},
        hints=r"DSL\w{0,8}Error|cutlass\.(?:base_dsl|cute)|cpasync|tma_(?:partition|get)",
    ),
    Owner(
        "flash-attn-3",
        r"flash_attn_3(?![\da-f]{8})|^flash_attn_interface|/hopper/|fa3_fwd",
        r"flash_attn_3_cuda|(?:import|from) flash_attn_interface|FlashAttention_?3|fa3_fwd",
        r"flash_attn_3(?![\da-f]{8})|(?<![/.])flash_attn_interface|FlashAttention3|fa3_fwd|flashattn_hopper",
        "flash-attention, README.md; xformers, CHANGELOG.md",
        _raised_in("flash_attn_interface.py"),
        _ANY_OFF,
        "flash-attn-3",
        {"": "flash-attn-3==3.0.0"},
        {
            "torch>=2.9 cuda>=12.6": "`{pip} install --no-deps --force-reinstall "
            "{pinned}{torch_index}`",
            "": "{build}",
        },
        {
            "": f"with {{toolkit}}, build hopper/ of its repository: `{{forced}}{{pip}} install "
            f"{{over_it}} '{_FLASH_REPOSITORY}@v2.8.3#subdirectory=hopper'`"
        },
        _NEEDS_NVIDIA | _NEEDS_AMPERE | {"capability>=10": "it does not run on Blackwell GPUs"},
    ),
    Owner(
        "transformer-engine",
        r"transformer_engine/.{0,60}(?:attention|attn)",
        r"fused_attn_(?:fwd|bwd)",
        "DotProductAttention",
        "Transformer Engine, dot_product_attention.py",
        _raised_in("transformer_engine/pytorch/attention/backends.py"),
        {"": "set NVTE_FUSED_ATTN=0, so that FlashAttention runs in place of cuDNN"},
    ),
    Owner(
        "torch_npu",
        r"op_plugin/.{0,60}attention|npu_flash_attention|vllm_ascend/attention",
        r"aclnn\w{0,20}Attention|npu_\w{0,12}attention|PagedAttentionOperation",
        r"npu_fusion_attention",
        "Ascend's op-plugin",
        "RuntimeError: call aclnnFlashAttentionScore failed",
        {"": "use plain attention: in transformers, pass attn_implementation='eager'"},
    ),
    Owner(
        "flash-attn",
        r"flash_attn|flash_attention(?:\w{0,40}\.py|[\w.]{0,8}/(?:setup|csrc|build|test|bench))",
        r"flash_attn(?:[a-z]\w{0,30}\(|\.[a-z])|(?:import|from) flash_attn|(?:un)?pad_input\("
        r"|(?<!using )Flash Attention(?![\d=:]{0,3}\d\.\d\.\d)|in _flash_att"
        r"|flash_attn was req|flash_attn_2_cuda|CK only supports|flash_attn_(?:gpu|cuda)\."
        r"|must have contiguous last dimension"
        r"|heads in key/value must divide|mha_(?:varlen_)?[fb]wd"
        r"|must have shape \((?:total_[qk]|batch_size|num_blocks),|seqlen of the KV cache"
        r"|varlen_[fb]wd\(|Only rotary dimensions",
        r"flash_att(?:n|ention)(?:_?2)?",
        "flash-attention, setup.py and .github/workflows/publish.yml",
        _raised_in("flash_attn/flash_attn_interface.py"),
        _FLASH_OFF,
        "flash-attn",
        {"": "flash-attn=={flash_release}"},
        {
            "windows": "install a third party's wheel for Windows, {this_torch}, since "
            "flash-attn publishes none",
            "wheel-by-url": "{prebuilt}",
            "has-wheel": "`{pip} install {over_it} {pinned}{einops}`",
            "": "{build}",
        },
        {
            "rocm": "`{forced}{pip} install {over_it} {pinned}{einops}`, which takes an hour or "
            "more",
            "": "with {toolkit}, `{forced}{pip} install {over_it} {pinned}{einops}`, which can "
            "take hours",
        },
        _NEEDS_CUDA
        | _NEEDS_AMPERE
        | {"rocm !instinct": "its releases run on no AMD GPU but the Instinct series"},
    ),
    Owner(
        "flex_attention",
        r"flex_attention|kernel/flex/",
        r"flex_attention[(\d]|FlexAttention|create_block_mask\(|block_mask was created",
        r"torch\.nn\.attention\.flex",
        "torch, nn/attention/flex_attention.py",
        _raised_in("torch/nn/attention/flex_attention.py"),
        {"": "call scaled_dot_product_attention with a mask in place of flex_attention"},
    ),
    Owner(
        "SDPA",
        r"sdp_utils|sdpa_attention|native/transformers/|cudnn/MHA",
        r"scaled_dot_product_\w{0,12}attention(?!_forward)|sdpa?_kernel\("
        r"|(?:attn_bias(?:_ptr)?|LSE|query|key|value) is not correctly aligned"
        r"|aten::_?\w{0,12}attention"
        r"|bias\): last dimension must be contiguous|Efficient attention cannot|attn_bias: wrong",
        "scaled_dot_product_attention",
        "torch, sdp_utils.cpp",
        "out = F.scaled_dot_product_attention(q, k, v)\nRuntimeError: something new",
        {
            "mac": "`{pip} install -U torch torchvision`, since SDPA on Metal has had many fixes; "
            "or use eager attention: attn_implementation='eager' in transformers",
            "": "{only_math}",
        },
        hints="sdpa(?!th)|aotriton",
    ),
    Owner(
        "a model's attention",
        r"attention_dispatch|flash_mla|^aiter/.{0,40}(?:mha|att|mla)|(?:triton|fused)_att(?:n|ention)",
        r"attention backend|attn_implementation"
        r"|fmha|paged_attention|flash_mla|_attn_(?:fwd|bwd)|attention kernel"
        r"|(?:max_seqlen|cu_seqlens)_[qk](?![=,])|softmax_lse|optimized_attention[\w)]{0,9}\("
        r"|headDim(?:Qk|V|Per)|numTokensPerPage|reshape_and_cache|attention sinks"
        r"|attention (?:is|are|does) (?:not|only) support",
        r"flash_mla|aiter(?<![wt]aiter)(?!at)|natten(?!tion)",
        "each program's own switch",
        "RuntimeError: the attention backend failed",
        _ANY_OFF,
        hints=r"attention|attn|seqlen|head_dim|batch_size_k|(?:page|block)_table|kv_ind|qo_ind"
        r"|query(?:\.size|, key| and key)|q, k,? (?:and )?v|[qk]_descale|scheduler_metadata",
    ),
)
BY_NAME = {it.name: it for it in OWNERS}
