"""Two packages disagree about a name, an argument or a result."""

from hotshoe.core.causes.cause import ANY, Cause

_FLASH = ("flash-attn", "flash-attn-3", "a Hub kernel")
_CALLING = 'File "/src/model.py", line 97, in forward\n  x = flash_attn_varlen_func(q, k, v)[0]\n'
_IN_FA4 = 'File "/venv/site-packages/flash_attn/cute/utils.py", line 9, in <module>\n'
_EAGER_NODE = "set the loader node's attention to eager; if it has no such choice, update the node"
_OTHER_RELEASE = {
    "of:flash-attn-3": "{without}; to keep it, build the commit that the caller names",
    "of:SageAttention": "{off}; or get SageAttention 2, which PyPI lacks: {install}",
    "of:removable": "{without}; to keep it, install the release that the caller's requirements "
    "name",
    "": "{off}",
}


def _removed(names: str, last: str, example: str) -> Cause:
    """Code that came with a model imports one of `names`, which transformers `last` still had."""
    return Cause(
        "api-changed",
        "api",
        (f"cannot import name (?:{names})(?:from transformers|$)", f"has no attribute (?:{names})"),
        f"the model's own code uses a name that transformers removed after {last}",
        {
            "": f"`{{pip}} install transformers=={last}`",
            "python<3.9": "`{pip} install transformers==4.46.3`",
        },
        f"transformers {last}, and the release after it",
        f"ImportError: cannot import name '{example}' from 'transformers.models'",
        owner="a model's attention",
    )


CAUSES = (
    Cause(
        "client-pin-conflict",
        "versions",
        ("Requires Flash Attention version",),
        "xformers accepts only a narrow range of flash-attn, and fails as it is imported",
        {
            "in:vllm": "`{uninstall} flash-attn`, since vLLM brings its own",
            "": "`{uninstall} xformers`; or, to keep it, `{uninstall} flash-attn`",
        },
        "xformers, ops/fmha/flash.py",
        "ImportError: Requires Flash-Attention version >=2.7.1,<=2.8.2 but got 2.8.3.",
        owner="xformers",
    ),
    Cause(
        "client-pin-conflict",
        "versions",
        (r"version \([\w.+]{1,30}\) does not match flashinfer",),
        "its optional packages of compiled kernels are of another release",
        "`{uninstall} flashinfer-cubin flashinfer-jit-cache`; it then fetches what it needs",
        "FlashInfer, jit/env.py",
        "RuntimeError: flashinfer-cubin version (0.5.3) does not match flashinfer version (0.6.0).",
        owner="FlashInfer",
    ),
    Cause(
        "cutlass-dsl-mismatch",
        "versions",
        (
            "no attribute ThrMma",
            r"fmax\(\) takes 2 positional",
            r"No (?:module named|such module) (?:cutlass|quack)\.",
            r"module (?:cutlass|quack)[\w.]{0,40} has no attribute",
            r"cannot import name \w{1,60} from (?:cutlass|quack)",
        ),
        "it, or quack-kernels, was written for another release of nvidia-cutlass-dsl",
        {
            "of:FlashInfer": "`{pip} install --force-reinstall {pinned}`, which takes the "
            "nvidia-cutlass-dsl that it asks for; {or_without}",
            "in:vllm": "{off}",
            "in:sglang": "{off}",
            "of:flash-attn-4": "{reinstall}",
            "": "install the nvidia-cutlass-dsl and quack-kernels that this flash-attn-4 asks for",
        },
        "flash-attn-4 and quack-kernels, on another nvidia-cutlass-dsl",
        f"{_IN_FA4}AttributeError: module 'cutlass.cute.core' has no attribute 'ThrMma'",
        owner="flash-attn-4",
    ),
    Cause(
        "namespace-collision",
        "versions",
        (
            r"No module named flash_attn\.ops(?!\.(?:triton|fused|rms|layer|activ))",
            r"No module named flash_attn\.(?:flash_attn_interface|bert_padding|layers)",
            r"cannot import name \w{1,60} from flash_attn \(unknown location",
            "module flash_attn has no attribute (?:__version__|flash_attn_(?:varlen_)?func)",
        ),
        "only FlashAttention 4, or what an uninstall left, is behind the name flash_attn, and the "
        "caller expects version 2",
        "`{uninstall} flash-attn-4 flash-attn`, and delete any flash_attn folder that stays in "
        "site-packages; callers then do without it",
        "Python's import of a namespace package",
        "ModuleNotFoundError: No module named 'flash_attn.ops'",
        owner="flash-attn",
    ),
    _removed(r"is_flash_attn_available", "4.38.2", "is_flash_attn_available"),
    _removed(r"_get_unpad_data", "4.42.4", "_get_unpad_data"),
    _removed(r"Siglip(?:FlashAttention2|SdpaAttention)", "4.50.3", "SiglipFlashAttention2"),
    _removed(r"CLIP(?:FlashAttention2|SdpaAttention)", "4.51.3", "CLIPFlashAttention2"),
    _removed(
        r"(?:Whisper|Qwen2(?:_5_)?VL)(?:Vision)?(?:FlashAttention2|SdpaAttention|ATTENTION_CLASSES)"
        r"|apply_rotary_pos_emb_flashatt|index_first_axis",
        "4.52.4",
        "Qwen2VLFlashAttention2",
    ),
    _removed(r"BertSdpaSelfAttention|is_torch_sdpa_available", "4.57.6", "is_torch_sdpa_available"),
    _removed(
        r"\w{1,20}(?:FlashAttention2|SdpaAttention|ATTENTION_CLASSES)|_flash_attention_forward",
        "4.47.1",
        "LlamaFlashAttention2",
    ),
    _removed(
        r"flash_attn_(?:varlen_)?func|_flash_supports_window_size|prepare_fa2_from_position_ids"
        r"|(?:un)?pad_input|flash_241|apply_rotary_emb(?=from transformers\.modeling_flash)",
        "4.53.3",
        "flash_attn_varlen_func",
    ),
    Cause(
        "api-changed",
        "api",
        ("cannot import name is_flash_attn_(?:greater|[234]_available)",),
        "this transformers lacks a check for FlashAttention that the model's code imports",
        {
            "transformers<4.43": "`{pip} install transformers==4.47.1`",
            "transformers<5": "`{pip} install transformers==4.57.6`",
            "transformers>=5": "`{pip} install transformers==5.5.0`",
            "": "`{pip} install transformers==4.57.6`",
        },
        "transformers, utils/import_utils.py",
        "ImportError: cannot import name 'is_flash_attn_greater_or_equal_2_10' from 'transformers'",
        owner="a model's attention",
    ),
    Cause(
        "api-changed",
        "api",
        (r"No module named diffusers\.models\.cross_attention",),
        "diffusers renamed CrossAttention after 0.19.3",
        "write `from diffusers.models.attention_processor import Attention as CrossAttention`",
        "diffusers 0.20",
        "ModuleNotFoundError: No module named 'diffusers.models.cross_attention'",
        owner="a model's attention",
    ),
    Cause(
        "model-lacks-kernel",
        "refusal",
        (
            r"does not support an attention implementation through torch\.nn",
            "has no attribute _supports_(?:sdpa|flash_attn)",
            "output_attentions attribute is not supported when using",
        ),
        "this model, or this use of it, has no path but the eager one",
        {"in:comfyui": _EAGER_NODE, "": "pass attn_implementation='eager' to from_pretrained"},
        "transformers, modeling_utils.py and configuration_utils.py",
        "AttributeError: 'Florence2ForConditionalGeneration' object has no attribute "
        "'_supports_sdpa'",
        owner="a model's attention",
    ),
    Cause(
        "model-lacks-kernel",
        "refusal",
        (r"does not support Flash Attention(?: [234](?:\.0)?)? yet",),
        "this model has no FlashAttention path",
        {
            "in:comfyui": _EAGER_NODE,
            "": "take attn_implementation out of from_pretrained and the config, so that the model "
            "chooses; or pass 'eager'",
        },
        "transformers, modeling_utils.py",
        "ValueError: T5Model does not support Flash Attention 2.0 yet.",
        owner="a model's attention",
    ),
    Cause(
        "unknown-backend",
        "api",
        (
            "(?:Unknown|Invalid) attention backend",
            "Attention backend XFORMERS has been removed",
            "is not a valid attention implementation",
            r"Specified attn_implementation=[\w/]{1,60} is not supported",
            r"does not support [\w.]{1,40} backend now",
        ),
        "this release of the program has no attention backend of that name for this model",
        {
            "in:vllm": "unset VLLM_ATTENTION_BACKEND and drop --attention-backend, so that vLLM "
            "chooses",
            "": "{off}",
        },
        "vLLM, selector.py and registry.py; transformers, modeling_utils.py",
        "ValueError: Unknown attention backend: 'XFORMERS'. Valid options are: FLASH_ATTN",
        owner="a model's attention",
    ),
    Cause(
        "torch-too-old",
        "api",
        ("unexpected keyword argument enable_gqa", r"No module named torch\.nn\.attention"),
        "the caller uses a part of torch's attention that came with torch 2.5",
        "`{pip} install torch==2.5.1 torchvision==0.20.1`",
        "torch 2.5",
        "TypeError: scaled_dot_product_attention() got an unexpected keyword argument 'enable_gqa'",
        owner="SDPA",
    ),
    Cause(
        "torch-too-old",
        "api",
        (
            "has no attribute scaled_dot_product_attention",
            r"scaled_dot_product_attention\(\) got an unexpected keyword argument scale",
            "PyTorch SDPA requirements in Transformers are not met",
        ),
        "this torch is older than the SDPA that the caller uses",
        "`{pip} install torch==2.1.2 torchvision==0.16.2`",
        "torch 2.1",
        "AttributeError: module 'torch.nn.functional' has no attribute "
        "'scaled_dot_product_attention'",
        owner="SDPA",
    ),
    Cause(
        "api-changed",
        "api",
        (
            "keyword argument window_size_left",
            r"not enough values to unpack \(expected 5, got 4",
            "you need flash_attn package version to be greater",
            r"FlashAttention2 requires at least version",
        ),
        "the caller needs a newer flash-attn",
        "{reinstall}",
        "flash-attn 2.7; transformers, modeling_utils.py",
        f"{_CALLING}TypeError: forward() got an unexpected keyword argument 'window_size_left'",
        owner="flash-attn",
    ),
    Cause(
        "api-changed",
        "api",
        ("cannot import name flash_attn_unpadded", "has no attribute flash_attn_unpadded"),
        "flash-attn 2.0 renamed the flash_attn_unpadded functions",
        "replace unpadded with varlen in the caller",
        "flash-attention, README.md",
        "ImportError: cannot import name 'flash_attn_unpadded_qkvpacked_func' from 'flash_attn'",
        owner="flash-attn",
    ),
    Cause(
        "api-changed",
        "api",
        (r"No module named flash_attn\.flash_attention", "name FlashMHA is not defined"),
        "the caller needs flash-attn 1, whose flash_attention module version 2 removed",
        "turn the program's FlashAttention option off, and delete that import; to keep it, with "
        "{toolkit}, `{pip} install {over_it} flash-attn==1.0.9`",
        "flash-attention 1.0.9, flash_attention.py",
        "ModuleNotFoundError: No module named 'flash_attn.flash_attention'",
        owner="flash-attn",
    ),
    Cause(
        "api-changed",
        "api",
        ("unflatten: Provided sizes", "expected at least 2, got 1"),
        "FlashAttention 3 now returns a tensor, and the caller indexes or unpacks it as a tuple",
        "drop the index after the call, or pass return_attn_probs=True to get a tuple",
        "flash-attention, hopper/flash_attn_interface.py",
        f"{_CALLING}RuntimeError: unflatten: Provided sizes [1, 512] don't multiply up",
        only_for=_FLASH,
    ),
    Cause(
        "api-changed",
        "api",
        (r"too many values to unpack \(expected 4\)",),
        "unpad_input returns five values from flash-attn 2.7, and the caller takes four",
        "unpack the result as `a, b, c, d, *_ = unpad_input(...)`",
        "flash-attention, bert_padding.py",
        "q, indices, offsets, longest = unpad_input(q, mask)\n"
        "ValueError: too many values to unpack (expected 4)",
        only_for=_FLASH,
    ),
    Cause(
        "api-changed",
        "api",
        ("unexpected keyword argument trans_[ab]",),
        "this Triton kernel was written for Triton 2.0's previews",
        "in its file, replace each `tl.dot(a, b, trans_b=True)` with `tl.dot(a, tl.trans(b))`, "
        "and likewise trans_a",
        "flash-attention, flash_attn_triton.py",
        "TypeError: dot() got an unexpected keyword argument 'trans_b'",
        owner="flash-attn",
    ),
    Cause(
        "api-changed",
        "api",
        (
            r"cannot import name \w{1,60} from {package}",
            r"module {package}[\w.]{0,40} has no attribute",
            r"No module named (?!flash_attn\.cute){package}\.(?=[a-z]{3})(?!proceed|please|fall)",
        ),
        "its caller was written for another release of it",
        _OTHER_RELEASE,
        "Python's import",
        "ImportError: cannot import name 'sageattn_new' from 'sageattention'",
    ),
    Cause(
        "api-changed",
        "api",
        (
            "unexpected keyword argument",
            "required positional argument",
            r"takes (?:from )?\d{1,2} (?:to \d{1,2} )?positional argument",
            "incompatible function arguments",
            r"expected at most \d{1,2} argument",
            "is missing value for argument",
            "values to unpack",
            "cannot import name",
            "has no attribute(?<!NoneType object has no attribute)",
        ),
        "its caller was written for another release of it",
        _OTHER_RELEASE,
        "Python",
        f"{_CALLING}TypeError: flash_attn_func() got an unexpected keyword argument 'descale_q'",
        only_for=ANY,
    ),
)
