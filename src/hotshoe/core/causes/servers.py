"""vLLM or SGLang refuses an attention backend."""

from hotshoe.core.causes.cause import Cause

CAUSES = (
    Cause(
        "no-kernel",
        "refusal",
        ("No valid attention backend found",),
        "none of its attention backends can serve this model with these settings on this GPU",
        {
            "sparse": "serve it on a Hopper or a data-centre Blackwell GPU, or take a model "
            "without sparse attention; no flag helps on other GPUs",
            "fp8-cache": "pass --kv-cache-dtype auto",
            "mla": "set VLLM_MLA_DISABLE=1, and drop any --block-size",
            "": "drop any --block-size and --kv-cache-dtype, and pass --dtype half",
        },
        "vLLM, platforms/cuda.py",
        "ValueError: No valid attention backend found for cuda. Reasons: {FLASH_ATTN: [compute "
        "capability not supported]}",
        owner="vllm",
        quotes=1200,
    ),
    Cause(
        "no-kernel",
        "refusal",
        ("is not valid for this configuration",),
        "the attention backend cannot serve this model with these settings on this GPU",
        "drop --attention-backend and unset VLLM_ATTENTION_BACKEND, so that vLLM chooses",
        "vLLM, platforms/cuda.py",
        "ValueError: Selected backend FLASH_ATTN is not valid for this configuration. Reason:",
        owner="vllm",
        quotes=200,
    ),
    Cause(
        "no-kernel",
        "refusal",
        (
            r"Only [\w{},]{1,80} backends? (?:are|is) supported",
            "v3 Backend requires SM",
            "fa3 backend is not supported on Blackwell",
            "TRTLLM M[HL]A backend is only supported",
            "flash_attn at sgl kernel is only supported",
            r"GptOssForCausalLM requires",
        ),
        "it cannot use that attention backend for this model on this GPU",
        "{off}",
        "SGLang, server_args.py, attention_registry.py and layers/attention/vision.py",
        "AssertionError: Only {'triton', 'fa4'} backends are supported for these models.",
        owner="sglang",
    ),
    Cause(
        "no-kernel",
        "symptom",
        (
            "Cannot use FlashAttention(?: 2)? (?:backend|because)",
            r"Cannot use FA version \d is not supported due to FA2 is only supported on devices",
        ),
        "it cannot use FlashAttention here, and takes another backend; results are right",
        "ignore the notice; on a GPU older than Ampere, pass --dtype half",
        "vLLM, selector.py and fa_utils.py",
        "Cannot use FlashAttention-2 backend for Volta and Turing GPUs.",
        owner="vllm",
        is_warning=True,
    ),
)
