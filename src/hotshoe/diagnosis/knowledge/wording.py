"""The words by which a log shows an error, a warning or a mere notice, whoever printed it."""

ERRORS = (
    *(
        r"DSL\w{0,8}Error",
        "error[:(]",
        "exception:",
        "AssertionError",
        "Assertion.{0,120}?failed",
        "assert(?!ion)",
    ),
    *("Segmentation fault", "core dumped", "fatal :", "Error running", "terminate called"),
    *(
        "Exception during processing",
        "Error while",
        "Error occurred",
        "Exception Message:",
        "Error(?= Traceback \\()",
        "size mismatch for",
    ),
    *(r"CUDA error \(", "Memory access fault", "Illegal instruction", r"error [CL]\w{4,6}:"),
)
# These show that something failed, without showing where its message is.
FAILURES = (
    r"Traceback \(most recent|\.py, line \d|failed to|has no attribute|incorrect|out of memory"
    r"|Killed|Watchdog caught"
)
# Beside a harmless warning, even these show that the report is about something else.
TROUBLES = f"{FAILURES}|error|exception|signal|exit code|timed? ?out|Aborted"
# These count only beside the words of an owner.
COMPLAINTS = (
    *("not support", "unsupported", "only support", "fail", "cannot", "can't", "could not"),
    *("not available", "not found", "no module", "not installed", "incompatible", "invalid"),
    *("must be", "must have", "error", "unable to", "requires", "mismatch", "not implemented"),
    "n't support",
)
# What follows the mark of an error that is never attention's, wherever it is raised.
NEVER_ATTENTIONS = (
    r".{0,60}?(?:out of memory|size mismatch for|mat1 and mat2|Missing key|NCCL|Keyboard"
    r"|loading state_dict|No space left|Address already in use|dependency resolver)"
)
# A GPU kernel or its compiler failed. With nothing to show whose it is, it may be attention's.
KERNEL_FAULTS = (
    r"(?:CUDA|HIP|ROCm) (?:driver )?error|AcceleratorError|illegal (?:memory|instruction)"
    r"|Memory access fault|misaligned address|triton\.(?:compiler|runtime)|Triton Error|ptxas"
    r"|PassManager::run|LLVM ERROR|CompilationError|DSL\w{0,8}Error|cutlass|undefined symbol"
    r"|triton/(?:backends|compiler|runtime)/"
)
# A message with these speaks of a model's weights, settings or inputs, and not of its kernel.
ABOUT_THE_MODEL = (
    r"KeyError|AttributeError|NameError|ImportError|ModuleNotFound|OSError|FileNotFound|keyword"
    r"|\.(?:weight|bias)|_proj|layers?\.\d|attention_mask|config|checkpoint|safetensors|lora"
    r"|max seq len|max_model_len|positional argument"
)
# Such a fault says by itself that it is another library's.
OTHER_KERNELS = (
    r"cublas|cusolver|cusparse|cufft|nccl|hipblas|rocblas|miopen|gemm|moe|marlin|bitsandbytes"
    r"|ggml|onnx|tensorflow|cupy|Indexing\.cu|IndexKernel|ScatterGather|Loss\.cu|probability tensor"
    r"|device side assert triggered|invalid device ordinal|busy or unavailable|initialization error"
    r"|driver version is insufficient|uncorrectable ECC"
    r"|scaled_(?:mm|nvfp4)|awq|gptq|conv[123]d|selective_scan"
)
# The last of these before a message says whether it is a warning.
LEVELS = r"(?P<warning>warn(?:ing)?|info(?=[:\d])|matching Triton is not)|error(?=[:(])|exception:"
# Shortly after a message, these show that the program went on.
WENT_ON = (
    r"fall(?:s|ing)? ?back|to get higher efficiency|for better performance|Proceeding without"
    r"|Defaulting to|Will use|continuing|is optional|(?<!error):? skipping"
)
# Beside a message, this shows that ComfyUI left out the node that raised it, and started.
SKIPPED = "module for custom nodes"
# A line that mentions attention is an aside if it is routine, or regrets that a kernel is absent.
ROUTINE = (
    r"^(?:Using(?! cached)|Applying|Launching|Setting up|making|Unsloth:|We shall now)"
    r"|Use \w{1,20} backend"
    r"|from_pretrained\(|warnings\.warn\(|Proce(?:ss|ed)ing without|consider installing"
)
REGRETS = r"not (?:available|installed|found)|install|disabl|only supports torch|support window"
# Neither counts in such a line, and a regret does not count in the line after one.
PARTS_OF_AN_ERROR = (
    r"error|exception|assert|raise|fail|\.py, line|^(?:Collecting|Building)"
    r"|^pip(?! install xformers\.)"
)
# These name an owner and show nothing against it. `{package}` is the name of any owner.
NOTICES = (
    r"(?<!when )(?<!error )Using (?:[\w.:]{1,40}?backend(?: out of potential backends:[\w,]{0,80})?"
    r"|(?:xformers|sage|flash)(?: cross)? attention\d?)",
    r"Patching comfy attention to use sageattn",
    r"impl_abstract\(xformers_flash::",
    r"is_(?:xformers|sageattention)_available",
    r"Current flash attention does not support window_size",
    r"Flash attention will be disabled because|not running the flash attention implementation",
    r"FA \(?Xformers = [\w.+]{1,30}",
    r"Cannot use FlashAttention\d? backend",
    r"(?:attention_backend|attn_implementation)[=:](?=\w{1,30}[,)}])",
    r"Torch was not compiled with flash attention",
    r"Applying (?:xformers )?(?:cross )?attention optimization(?:: xformers)?",
    r"No module xformers\. Proceeding",
    r"FlashInfer (?:is not available|for top p)",
    r"(?:import {package}\w{0,12} fail,)? please install \w{1,40} to get higher efficiency"
    r"(?: https://github\.com/Dao AILab/flash attention)?",
    r"{package}(?: version)?:? (?:not installed|N/A|None|True|False)",
    r"{package}(?:_python| version)?[=:]{0,2} v?\d\.\d{1,2}\.\d(?![\w.+]{0,90}(?:whl|gz|requires))",
    r"vllm(?:\.|::)unified_attention(?:_with_output)?,",
)
