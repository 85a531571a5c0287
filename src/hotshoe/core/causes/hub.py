"""Errors of the `kernels` client, which loads kernels from the Hugging Face Hub."""

from hotshoe.core.causes.cause import ANY, Cause

_HUB = "a Hub kernel"
_CLIENT = "kernels, utils.py"

CAUSES = (
    Cause(
        "import-failed",
        "api",
        (r"No module named \w{1,30}?[\da-f]{7,16}\.",),
        "this build of the kernel lacks a module that it imports",
        "{off}",
        "kernels, utils.py, which puts a hash in the name of each module",
        "ModuleNotFoundError: No module named 'flash_attn3_0123456789abcdef.flash_attn_config'",
        owner=_HUB,
        context=r"(?:att(?:n|ention)|sdpa)\d?[\da-f]{7,16}\.$",
    ),
    Cause(
        "hub-variant-missing",
        "hub",
        (
            "Cannot find a build variant",
            "does not have (?:one of )?build(?: variants)?:",
            r"does not match environment Torch version \(",
            r"is not compatible with system CUDA version \(",
        ),
        "the kernels client found no Hub build for this torch, CUDA version or CPU type",
        {
            "fits-fa2-v3": "load version 3, which has stable-ABI builds: in transformers, "
            "attn_implementation='kernels-community/flash-attn2@v3'",
            "": "{off}; or ask for a newer version of the kernel, with kernels 0.15 or later",
        },
        _CLIENT,
        "FileNotFoundError: Cannot find a build variant for this system in some/kernel",
        owner=_HUB,
        remedy="find-a-build",
    ),
    Cause(
        "hub-offline",
        "hub",
        (
            "OfflineModeIsEnabled",
            "Cannot find a local snapshot",
            "not available in the local cache",
        ),
        "HF_HUB_OFFLINE is set, and clients before kernels 0.18 cannot find their own downloads",
        "download the kernel once online, and set LOCAL_KERNELS=org/name=<its snapshot folder>",
        _CLIENT,
        "huggingface_hub.errors.OfflineModeIsEnabled: Cannot reach the endpoint",
        owner=_HUB,
        unless=r"/api/(?:datasets|models)/(?!kernels)|/resolve/\w{1,40}/(?:config|tokenizer|model)",
    ),
    Cause(
        "hub-unreachable",
        "hub",
        ("could not verify publisher",),
        "the kernels client could not look up the publisher, most often because the Hub is "
        "unreachable or blocked",
        "check the network, the proxy and HF_ENDPOINT; do not waive trust for this",
        _CLIENT,
        "ValueError: Kernel repository 'a/b' could not verify publisher trust",
        owner=_HUB,
    ),
    Cause(
        "hub-untrusted",
        "hub",
        ("is not from a trusted publisher",),
        "the Hub does not list the kernel's organisation as a trusted publisher",
        "only if you trust the kernel: pass trust_remote_code=True, or set HOTSHOE_HUB_TRUST",
        _CLIENT,
        "ValueError: Kernel repository 'a/b' is not from a trusted publisher.",
        owner=_HUB,
    ),
    Cause(
        "hub-build-damaged",
        "hub",
        ("files do not match the digest",),
        "the cached files of a Hub kernel differ from those that were published",
        "delete the kernel's kernels--org--name folder from the Hub cache",
        _CLIENT,
        "RuntimeError: the files do not match the digest in the metadata",
        owner=_HUB,
    ),
    Cause(
        # The build sums dk and dv over each group of heads with the stable ABI's sum_out.
        "hub-gqa-backward",
        "hub",
        (r"torch_call_dispatcher\( /?aten::sum/?, /?IntList_out",),
        "early stable-ABI builds of the Hub's flash-attn2 v3 fail in the backward pass when there "
        "are fewer key heads than query heads",
        "train on v2: name the backend hub:kernels-community/flash-attn2@v2, or in transformers "
        "attn_implementation='kernels-community/flash-attn2@v2'",
        "torch, csrc/stable/ops.h",
        'File "/flash_attn2/flash_attn_interface.py", line 291, in _flash_attn_backward\n'
        'RuntimeError: torch_call_dispatcher( "aten::sum", "IntList_out", stack.data()) failed',
        only_for=ANY,
    ),
    Cause(
        "client-pin-conflict",
        "versions",
        (
            "Either a revision or a version must be specified",
            "kernel version or revision must be specified",
        ),
        "kernels 0.15 or later is called without a kernel version, as transformers does "
        "before 5.13",
        "`{pip} install kernels==0.14.1`; in your own code, pass version= to get_kernel instead",
        "kernels, layer/layer.py",
        "ValueError: Either a revision or a version must be specified.",
        owner=_HUB,
        remedy="name-kernel-version",
    ),
    Cause(
        "client-pin-conflict",
        "versions",
        (
            "kernels is either not installed or uses an incompatible version",
            "needs to be used with a kernels version of",
            "because the kernels package isn't available",
        ),
        "kernels is absent, or outside the narrow range that its caller accepts",
        "`{pip} install 'transformers[kernels]'`, which takes the release that fits",
        "transformers, integrations/hub_kernels.py; diffusers, attention_dispatch.py",
        "ImportError: `kernels` is either not installed or uses an incompatible version.",
        owner=_HUB,
        remedy="match-kernels",
    ),
    Cause(
        "api-changed",
        "api",
        (
            "does not define attribute path",
            "Could not find the currently requested flash attention",
        ),
        "the Hub kernel lacks a function that its caller looks for",
        "{off}",
        "diffusers, attention_dispatch.py; transformers, modeling_flash_attention_utils.py",
        "AttributeError: Kernel module does not define attribute path 'flash_attn_func'",
        owner=_HUB,
    ),
)
