"""The real packages' Python layers, over kernels that a CPU can run."""

import importlib
import sys
import types

import pytest
import torch

import doubles
import lanes
import quantising
import real_packages
from hotshoe.conformance import matrix
from hotshoe.core import modes
from hotshoe.core.layout import PACK_ARGUMENTS
from machines import H100

PACKAGES = ("flash_attn", "fa3_fwd", "vllm.")


@pytest.fixture
def unimported_afterwards():
    yield
    for name in [name for name in sys.modules if name.startswith(PACKAGES)]:
        del sys.modules[name]


def on_the_cpu_too(module):
    for op in vars(module).values():
        if isinstance(op, torch.library.CustomOpDef) and "cpu" not in op._backend_fns:
            op.register_kernel("cpu")(op._init_fn)


def options_of(scale, causal, left, right, softcap):
    return dict(softmax_scale=scale, causal=causal, window_size=(left, right), softcap=softcap)


def fa2_extension():
    """`flash_attn_2_cuda`, with its arguments in the order of its C++."""

    def compute(inputs, packing, options, seed, **more):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return doubles.compute(doubles.FA2, *inputs, *packing, **options_of(*options), **more)

    def forward(inputs, packing, options, **more):
        state = torch.randint(2**62, (2,)) if more["dropout_p"] else torch.zeros(2).long()
        out, lse = compute(inputs, packing, options, state[0], **more)
        return out.contiguous(), lse.contiguous(), out.new_empty(0), state

    def backward(given, packing, options, state, **more):
        if more["dropout_p"] or more["alibi_slopes"] is not None:
            with modes.with_autograd():
                inputs = [it.detach().requires_grad_() for it in given[1:4]]
                out = compute(inputs, packing, options, state[0], **more)[0]
                found = torch.autograd.grad(out, inputs, given[0])
            for target, gradient in zip(given[6:], found, strict=True):
                target.copy_(gradient)
        else:
            named = options_of(*options)
            doubles.differentiate(doubles.FA2, *given[:6], given[6:], *packing, **named)
        *batch, heads, length = given[5].shape
        padded = length + 128 * (len(packing[0]) - 1) if packing else -(-length // 128) * 128
        return *given[6:], given[5].new_empty(*batch, heads, padded)

    extension = types.ModuleType("flash_attn_2_cuda")
    extension.fwd = lambda *a: forward(a[:3], (), a[6:11], alibi_slopes=a[4], dropout_p=a[5])
    extension.varlen_fwd = lambda *a: forward(
        a[:3], a[4:6] + a[10:12], (a[13], *a[15:19]),
        block_table=a[8], alibi_slopes=a[9], dropout_p=a[12],
    )  # fmt: skip
    extension.fwd_kvcache = lambda *a: doubles.compute(
        doubles.FA2, a[0], a[1][:, : a[5][0]], a[2][:, : a[5][0]], **options_of(*a[13:18])
    )
    extension.bwd = lambda *a: backward(
        a[:9], (), a[11:16], a[-1], alibi_slopes=a[9], dropout_p=a[10]
    )
    extension.varlen_bwd = lambda *a: backward(
        a[:9], a[9:11] + a[12:14], (a[15], *a[17:21]), a[-1], alibi_slopes=a[11], dropout_p=a[14]
    )
    return extension


def fa3_ops():
    """`torch.ops.flash_attn_3`, likewise."""

    def forward(*a):
        if a[0].dtype == quantising.E4M3:
            assert a[11] is a[14] is None
            options = options_of(*a[23:27], a[28])
            return *quantising.fa3_in_fp8(*a[:3], a[20:23], *a[7:9], **options), None, None
        options = dict(options_of(*a[23:27], a[28]), seqused_k=a[11], block_table=a[14])
        out, lse = doubles.compute(doubles.FA3, *a[:3], *a[7:9], *a[12:14], **options)
        return out.contiguous(), lse.contiguous(), None, None

    def backward(*a):
        packing, options = a[9:11] + a[13:15], options_of(*a[15:20])
        doubles.differentiate(doubles.FA3, *a[:6], a[6:9], *packing, **options)
        return *a[6:9], None

    return types.SimpleNamespace(fwd=forward, bwd=backward)


@pytest.fixture
def fa2(monkeypatch):
    monkeypatch.syspath_prepend(real_packages.fa2_source())
    doubles.install(monkeypatch, "flash_attn_2_cuda", fa2_extension())
    on_the_cpu_too(importlib.import_module("flash_attn.flash_attn_interface"))
    doubles.pretend(monkeypatch, H100)
    monkeypatch.setattr(matrix, "detect_host", lambda device: H100)


@pytest.fixture
def fa3_fwd(monkeypatch):
    monkeypatch.syspath_prepend(lanes.overlay("fa3-fwd", "fa3-fwd==0.0.3"))


@pytest.fixture
def vllm(monkeypatch):
    """Its real Python layer. Returns the generations whose kernels were launched."""
    launched = set()

    def launch(generation, tensors, packing, options, **more):
        launched.add(generation)
        release = {2: doubles.FA2, 3: doubles.FA3, 4: doubles.FA4}[generation]
        return doubles.compute(release, *tensors, *packing, **more, **options_of(*options))

    def fa2(*a):
        more = dict(seqused_k=a[6], block_table=a[8], alibi_slopes=a[9])
        return launch(2, a[:3], a[4:6] + a[10:12], (a[13], *a[15:19]), **more)

    def fa3(*a):
        more = dict(seqused_k=a[11], block_table=a[14], s_aux=a[33])
        return *launch(3, a[:3], a[7:9] + a[12:14], a[23:28], **more), None, None

    def fa4(*tensors, **given):
        packing = [given[name] for name in PACK_ARGUMENTS]
        names = ("softmax_scale", "causal", "window_size_left", "window_size_right", "softcap")
        options = [given[name] for name in names]
        more = {name: given[name] for name in ("learnable_sink", "seqused_k", "page_table")}
        return *launch(4, tensors, packing, options, **more), None, None, None

    hopper = types.SimpleNamespace(
        has_device_capability=lambda least: least <= 90,
        is_device_capability_family=lambda family: family == 90,
    )
    for name, members in {
        "vllm": dict(__path__=[str(real_packages.vllm_source())]),
        "vllm.platforms": dict(current_platform=hopper),
    }.items():
        doubles.install(monkeypatch, name, doubles.module_of(**members))
    for name, members in {
        "_vllm_fa2_C": {},
        "_vllm_fa3_C": {},
        "cute.interface": dict(_flash_attn_fwd=fa4),
    }.items():
        sys.modules[f"vllm.vllm_flash_attn.{name}"] = doubles.module_of(**members)
    monkeypatch.setattr(torch.ops._vllm_fa2_C, "varlen_fwd", fa2, raising=False)
    monkeypatch.setattr(torch.ops._vllm_fa3_C, "fwd", fa3, raising=False)
    doubles.pretend(monkeypatch, H100)
    monkeypatch.setattr(matrix, "detect_host", lambda device: H100)
    return launched


@pytest.fixture(params=["fa2-standalone", "fa3-standalone", "fa2-vllm", "fa3-vllm", "fa4-vllm"])
def real_layer(request, monkeypatch):
    if request.param == "fa3-standalone":
        request.getfixturevalue("fa3_fwd")
        doubles.install(monkeypatch, "fa3_fwd._C", types.ModuleType("_C"))
        interface = importlib.import_module("fa3_fwd_interface")
        interface.fa3_fwd_cuda = fa3_ops()
        on_the_cpu_too(interface)
        doubles.pretend(monkeypatch, H100)
    else:
        request.getfixturevalue("vllm" if request.param.endswith("vllm") else "fa2")
    return request.param
