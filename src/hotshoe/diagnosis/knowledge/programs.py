"""The programs that call attention, and the switches that their users have."""

from dataclasses import dataclass, field

from hotshoe.core.causes.cause import Ways


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    marks: str  # a pattern that shows it in a log
    source: str
    example: str
    off: Ways  # another kernel in place of the one that failed
    dtype: Ways = field(default_factory=dict)  # `{dtype_name}` is the one to take


_SDPA_OR_EAGER = {"of:SDPA": "eager", "of:torch_npu": "eager", "": "sdpa"}


def _switch(text: str, **spellings: str) -> Ways:
    """For a switch with transformers' two values, which `text` has a `{}` for."""
    return {when: text.format(spellings.get(it, it)) for when, it in _SDPA_OR_EAGER.items()}


# A program that runs others comes before them.
PROGRAMS = (
    Program(
        "hotshoe",
        r"hotshoe/(?:api|selection|providers|integrations)",
        "docs/contract.md",
        'File "/site-packages/hotshoe/api.py", line 1',
        {"": "name another provider, or backend='auto'"},
    ),
    Program(
        "sglang",
        r"sglang(?:/(?!\.?venv)|\.[a-z])|sglang_?(?:version|engine)"
        r"|sgl_kernel|Scheduler hit an exception",
        "SGLang, srt/server_args.py",
        "Scheduler hit an exception:",
        {
            "vision": "pass --mm-attention-backend sdpa",
            "npu": "pass --attention-backend torch_native",
            "mac": "pass --attention-backend torch_native",
            "no-gpu": "pass --attention-backend torch_native",
            "triton rocm": "pass --attention-backend aiter",
            "triton": "pass --attention-backend flashinfer",
            "of:FlashInfer": "pass --attention-backend triton --sampling-backend pytorch",
            "": "pass --attention-backend triton",
        },
        {"": "pass --dtype {dtype_name}"},
    ),
    Program(
        "vllm",
        r"vllm(?:/(?!\.?venv)|\.[a-z]|_?(?:worker|flash|serve|version|attention|fa[23]))"
        r"|EngineCore|VLLM_USE"
        r"|AttentionBackendEnum|FA version|Valid options are: FLASH_ATTN|Sinks are only supported"
        r"|does not support headdim not being",
        "vLLM, envs.py and engine/arg_utils.py",
        "(EngineCore_DP0 pid=1) EngineCore failed to start.",
        {
            "npu": "install the vllm-ascend release that has vLLM's own number, with the CANN "
            "that it names, and pass --enforce-eager",
            "mac": "unset VLLM_ATTENTION_BACKEND and drop --attention-backend",
            "of:xformers !vllm<0.11": "{vllm_backend}, and `{uninstall} xformers`",
            "vision vllm<0.11.1": "set VLLM_ATTENTION_BACKEND=XFORMERS",
            "vision": "pass --mm-encoder-attn-backend TORCH_SDPA",
            "of:FlashInfer": "set VLLM_USE_FLASHINFER_SAMPLER=0, and {vllm_backend}",
            "rocm aiter": "set VLLM_ROCM_USE_AITER=0",
            "": "{vllm_backend}",
        },
        {"": "pass --dtype {dtype_name}"},
    ),
    Program(
        "comfyui",
        r"comfyui|comfy/|using pytorch attention instead|Exception during processing"
        r"|failed, using default SDPA|Requested to load|KSampler|WanVideo",
        "ComfyUI, comfy/cli_args.py; KJNodes",
        "!!! Exception during processing !!!",
        {
            "of:xformers": "start ComfyUI with --disable-xformers",
            "of:SDPA": "start ComfyUI with --use-split-cross-attention, in place of any other "
            "--use-...-attention flag",
            "": "start ComfyUI with --use-pytorch-cross-attention, in place of any other "
            "--use-...-attention flag, and set any node's attention mode to sdpa or disabled",
        },
        {"": "start ComfyUI with --force-fp16, or set the loader node's precision to fp16"},
    ),
    Program(
        "forge",
        r"webui_forge|forge_(?:classic|neo)",
        "Forge, backend/args.py",
        "C:\\stable-diffusion-webui-forge\\launch.py",
        {
            "of:xformers": "put --disable-xformers in COMMANDLINE_ARGS, in place of --xformers",
            "of:SDPA": "add --attention-split to COMMANDLINE_ARGS",
            "": "put --attention-pytorch in COMMANDLINE_ARGS, in place of other attention flags",
        },
    ),
    Program(
        "webui",
        r"stable_diffusion_webui|sd_hijack|sd\.webui",
        "AUTOMATIC1111's web UI, modules/cmd_args.py",
        "C:\\stable-diffusion-webui\\modules\\sd_hijack.py",
        {
            "of:SDPA": "put --opt-sub-quad-attention in COMMANDLINE_ARGS",
            "": "put --opt-sdp-attention in COMMANDLINE_ARGS, in place of --xformers",
        },
    ),
    Program(
        "llamafactory",
        r"llama_?factory|llmtuner",
        "LLaMA-Factory, hparams/model_args.py",
        "llamafactory-cli train",
        _switch("set `flash_attn: {}` in the config", eager="disabled"),
    ),
    Program(
        "megatron",
        r"megatron/|megatron_lm",
        "Megatron, transformer/utils.py",
        "/src/megatron/core/transformer/attention.py",
        {
            "of:transformer-engine": "set Megatron's attention_backend to flash",
            "": "set Megatron's attention_backend to fused",
        },
    ),
    Program(
        "swift",
        r"/swift/|ms_swift",
        "ms-swift, arguments",
        "/site-packages/swift/cli/sft.py",
        _switch("pass --attn_impl {}, without packing or padding_free"),
        {"": "pass --torch_dtype {dtype_name}"},
    ),
    Program(
        "axolotl",
        r"axolotl",
        "axolotl, utils/schemas/config.py",
        "/src/axolotl/train.py",
        _switch("set `attn_implementation: {}` in the config, in place of flash_attention"),
    ),
    Program(
        "verl",
        r"/verl/",
        "verl, trainer/config",
        "/src/verl/workers/fsdp_workers.py",
        _switch("set attn_implementation={} in override_config, and use_remove_padding=False"),
    ),
    Program(
        "diffusers",
        r"diffusers/|set_attention_backend|is not usable because|attn_mask is not (?:yet )?supp"
        r"|does not define attribute path",
        "diffusers, models/attention_dispatch.py",
        "/site-packages/diffusers/models/attention_dispatch.py",
        {
            "of:xformers": "drop the call of enable_xformers_memory_efficient_attention()",
            "of:SDPA": "{only_math}",
            "": "call set_attention_backend('native') on the model, or drop that call",
        },
        {"": "pass torch_dtype=torch.{dtype_name} to from_pretrained"},
    ),
    Program(
        "transformers",
        r"transformers(?:/(?:models|modeling|integrations|utils|gen|train)|\.mod|_modules)|from_pretrained|attn_implementation"
        r"|has been toggled on|This modeling file",
        "transformers, modeling_utils.py",
        "/site-packages/transformers/modeling_utils.py",
        {
            "of:xformers": "turn xformers off in the model's config",
            "transformers<4.36": "drop use_flash_attention_2=True, or the model's own flag for it",
            **_switch("pass attn_implementation='{}' to from_pretrained"),
        },
        {"": "pass torch_dtype=torch.{dtype_name} to from_pretrained"},
    ),
)

_NAME = r"(?:sgl|vllm|comfy|llama_?factory|megatron|ms_swift|axolotl|verl|diffusers|transformers)"
# These name a program and do not show that it ran: a row in a list of packages, with the folder
# of an editable one, and the name of an environment.
MERE_NAMES = (
    rf"{_NAME}(?![a-z]{{0,12}}version)[a-z]{{0,24}}[=:]{{0,2}}\d{{1,3}}\.\d{{1,3}}\.\d"
    r"(?:[\w.+]{0,16}/(?!lib/)[\w./]{0,80})?",
    rf"egg={_NAME}",
    r"envs/[\w.]{1,40}",
    r"/[\w.]{1,40}(?=/(?:lib/(?:python|site)|bin/python))",
    rf"\({_NAME}\w{{0,12}}\)",
    rf"activate {_NAME}",
)

# What else a log can show. Each is a condition of `Ways`.
TRAITS = {
    "uv": r"uv (?:pip|sync|add|run)|/uv/(?:builds|sdists|python)|The build backend returned an"
    r"|Resolved \d{1,4} packages? in|tool\.uv",
    "uv-project": r"uv (?:sync|add|run|lock)|was included because|match runtime",
    "poetry": r"poetry (?:add|install)|pypoetry|not a problem with poetry|pip wheel no cache dir",
    "portable": r"python_embedd?ed|ComfyUI_windows_portable",
    "importing": r"ImportError|in <module> (?:import|from) (?:flash|sage|xformers|\.)",
    "imports-diffusers": r"diffusers[/.]models",
    "gcc-ran": r"/usr/bin/g?cc,",
    "building": r"/setup\.py|/build/temp\.|TORCH_EXTENSION_NAME",
    "conda": r"(?:conda|miniforge|mamba(?:forge)?)\d?/",
    "checkout": r"flash_attention(?:_main)?/flash_attn/",
    "custom-torch": r"nvcr\.io|torch\w{0,12}[=:]{0,2}2\.\d\d?\.\d(?:a0|\.dev)",
    "new-abi": r"14SourceLocationESs",
    "instinct": r"MI[23]\d\d|gfx9(?:0a|4|5)",
    "ascend": r"(?:vllm|Huawei|/) Ascend(?!ing)|Ascend(?: NPU| toolkit| [39]10|_RT|_HOME)|torch_npu"
    r"|aclnn|cann\d|NPU function|AttentionOperation|npu:\d|(?:on|NPU:?) 910B(?![\da-f]{3})",
    "sparse": r"use_sparse=True|sparse not supported",
    "rotary": r"cos/sin must have",
    "amd": r"rocm\d|rocm_attn|\(HIP\)|HIP error|/hip/|hipError|gfx\d{3}|GPU:? AMD|radeon"
    r"|MI[23]\d\dx|backends/amd|Error HIP|AMD GPU|CK only",
    "apple": r"macos|macbook|Mac M\d|Apple (?:M\d|silicon)|/private/var/folders|/opt/homebrew"
    r"|MPS (?:backend|device)|mps_matmul|Device: mps|Mac Version|File /Users/|darwin\.so",
    "vision": r"visual\(|vision_(?:tower|model|attention)|VisionAttention|vit_attn|attention/vision"
    r"|mm_encoder|does not support headdim not being|fa3 backend is not supported on",
    "mla": r"[/_ ]mla[/.]|flash_mla|mla_attention|MLACommon|use_mla(?:=|: )true",
    "triton": r"triton_(?:ops|attn|backend|unified)|out of resource",
    "aiter": r"aiter[/.]|rocm_aiter",
    "fp8-cache": r"kv_cache_dtype not supported",
    "dll": r"DLL load failed|\.pyd|win_amd64",
    "old-gpu": r"bf16 is only supported on A100|Bfloat16 is only supported on GPUs",
    "fa2-from-hub": r"kernels community/flash_attn2",
    # Code outside site-packages demands flash_attn, so no switch of a library's avoids it.
    "own-import": r"File(?:(?!packages/|file[^s])[^,]){1,200}, line \d{1,5}, in [\w<>]{1,60}?"
    r"(?:from|import) flash_attn|assert flash_attn\d? AVAILABLE"
    r"|custom nodes: No module named flash_attn",
    "vllm-core": r"vllm/_C\.",
    "remote-code": r"This modeling file|not found in your environment",
    "demanded": r"has been toggled on|is not usable because|must be installed first",
}
