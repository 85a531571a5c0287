"""Other packages' kernels under a watch. tests/providers has the real Python layers."""

import functools
import inspect
import pickle

import pytest
import torch

import doubles
import hotshoe
from hotshoe.selection import names
from watching import KERNEL, imported, seen

Q, K, V = torch.randn(3, 2, 12, 4, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
OFFSETS = torch.tensor([0, 5, 24], dtype=torch.int32)
PACK = dict(cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS, max_seqlen_q=19, max_seqlen_k=19)


@pytest.mark.parametrize(
    "provider", ["fa2-standalone", "fa3-standalone", "fa4-standalone", "aiter", "fa3-vllm"]
)
def test_a_stock_call_gets_the_name_and_build_of_hotshoes_provider(monkeypatch, provider):
    module = doubles.install_as(monkeypatch, provider)
    monkeypatch.setattr("hotshoe.core.stand_in.real_version", lambda name: module.__version__)
    options = dict(PACK, causal=True, **{"fa_version": 3} if "vllm" in provider else {})
    with hotshoe.watch(provider, audit=0.02) as log:
        module.flash_attn_varlen_func(*(it.flatten(0, 1) for it in (Q, K, V)), **options)
    (receipt,) = log.receipts
    assert (receipt.build, receipt.calls) == (names.provider_named(provider).load().build, 1)
    assert (receipt.options, receipt.error > 0) == ({"packed": True, "causal": True}, True)


def test_every_reference_to_a_function_is_seen_and_the_function_stays_itself(monkeypatch, tmp_path):
    function = imported(monkeypatch, tmp_path, "flash_attn").flash_attn_func
    bound, function.cache = functools.partial(function, causal=True), {}

    def facts():
        identity = pickle.loads(pickle.dumps(function))
        return (
            identity,
            inspect.getfullargspec(function),
            inspect.getsource(function),
            vars(function),
        )

    before, code, expected = facts(), function.__code__, bound(Q, K, V)
    with hotshoe.watch() as log:
        assert facts() == before
        assert torch.equal(bound(Q, K, v=V), expected)
        with pytest.raises(TypeError, match=r"flash_attn_func\(\) missing 1 required"):
            function(Q, K)
    assert (seen(log), function.__code__) == ([("fa2-standalone", 1, None)], code)


def test_a_package_that_is_imported_inside_the_block_is_seen(monkeypatch, tmp_path):
    with hotshoe.watch("fa3") as log:
        module = imported(monkeypatch, tmp_path, "flash_attn_interface")
        module.flash_attn_func(Q, K, V)
    assert seen(log) == [("fa3-standalone", 1, None)]
    assert vars(module.__loader__).keys() == {"name", "path"}


def test_a_module_of_any_name_is_seen_if_it_is_expected(monkeypatch, tmp_path):
    with hotshoe.watch("import:vendor") as log:
        imported(monkeypatch, tmp_path, "vendor").flash_attn_func(Q, K, V)
    assert seen(log) == [("import:vendor", 1, None)]


SHIM = """
import torch
def flash_attn_func(q, k, v, *more, causal=False, **ignored):
    inputs = (it.transpose(1, 2) for it in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)
"""


def test_a_shim_with_flash_attentions_name_is_the_kernel_that_it_calls(monkeypatch, tmp_path):
    module = imported(monkeypatch, tmp_path, "flash_attn", SHIM)
    with pytest.raises(hotshoe.UnexpectedKernelError), hotshoe.watch("fa2") as log:
        module.flash_attn_func(Q, K, V, 0.0, causal=True, other=1)
    assert seen(log) == [("torch-flash", 1, None)]


def test_the_stand_in_is_hotshoes_kernel(own_imports):
    hotshoe.compat.install()
    with hotshoe.watch() as log, hotshoe.use("cpu"):
        __import__("flash_attn").flash_attn_func(Q, K, V)
    assert seen(log) == [("cpu", 1, None)]


WITH_AN_OP = f"""{KERNEL}
@torch.library.custom_op("watched_fa3::_flash_attn_forward", mutates_args=())
def _flash_attn_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> torch.Tensor:
    return _attend(q, k, v, None, causal, (-1, -1), 0.0)[0].contiguous()
_flash_attn_forward.register_fake(lambda q, *others: torch.empty_like(q))
def flash_attn_func(q, k, v, causal=False):
    return _flash_attn_forward(q, k, v, causal)
"""


def test_a_kernel_that_is_an_op_counts_in_code_that_was_compiled_before(monkeypatch, tmp_path):
    function = imported(monkeypatch, tmp_path, "flash_attn_interface", WITH_AN_OP).flash_attn_func
    run = torch.compile(lambda *it: function(*it, causal=True), backend="aot_eager", fullgraph=True)
    run(Q, K, V)
    with torch.compiler.set_stance("fail_on_recompile"), hotshoe.watch(audit=0.02) as log:
        run(Q, K, V)
        run(Q, K, V)
        function(Q, K, V, causal=True)
    assert seen(log) == [("fa3-standalone", 3, None)]
    assert log.receipts[0].error > 0


XFORMERS = """
import dataclasses, torch
@dataclasses.dataclass
class Inputs:
    query: object; key: object; value: object; attn_bias: object = None; p: float = 0.0
class FwOp:
    NAME = "cutlassF-pt"
    @classmethod
    def apply(cls, inp, needs_gradient):
        inputs = (it.transpose(1, 2) for it in (inp.query, inp.key, inp.value))
        return torch.nn.functional.scaled_dot_product_attention(*inputs).transpose(1, 2), None
"""
FLASHINFER = """
class Base:
    def run(self, q, paged_kv_cache, *args, out=None): return q
class BatchDecodeWithPagedKVCacheWrapper(Base):
    def run(self, q, paged_kv_cache, *args, out=None): return super().run(q, paged_kv_cache)
"""


def installed(monkeypatch, name, code):
    module = doubles.module_of()
    doubles.install(monkeypatch, name, module)
    exec(code, vars(module))
    return module


def test_xformers_and_flashinfer_name_their_kernels(monkeypatch):
    xformers = installed(monkeypatch, "xformers.ops.fmha.cutlass", XFORMERS)
    flashinfer = installed(monkeypatch, "flashinfer.decode", FLASHINFER)
    with hotshoe.watch(["xformers", "flashinfer"], audit=0.02) as log:
        xformers.FwOp.apply(xformers.Inputs(Q, K, V), needs_gradient=False)
        flashinfer.BatchDecodeWithPagedKVCacheWrapper().run(Q[0], (K, V))
    assert seen(log) == [("xformers", 1, None), ("flashinfer", 1, None)]
    assert [(it.build.rpartition(", ")[2], it.heads, it.error is None) for it in log.receipts] == [
        ("cutlassF-pt", 4, False),
        ("BatchDecodeWithPagedKVCacheWrapper", 4, True),
    ]


WRONG_IN_A_LONG_CACHE = f"""{KERNEL}
def flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens):
    used = min(int(cache_seqlens), 1500)
    return _attend(q, k_cache[:, :used], v_cache[:, :used], None, False, (-1, -1), 0.0)[0]
"""


@pytest.mark.parametrize("length", [int, lambda it: torch.tensor([it])])
def test_the_audit_follows_the_keys_that_a_cache_holds(monkeypatch, tmp_path, length):
    module = imported(monkeypatch, tmp_path, "flash_attn_interface", WRONG_IN_A_LONG_CACHE)
    q, (k, v) = torch.randn(1, 1, 2, 16), torch.randn(2, 1, 4096, 2, 16)
    with hotshoe.watch(audit=True) as log:
        for used in (100, 100, 100, 100, 100, 4000):
            module.flash_attn_with_kvcache(q, k, v, cache_seqlens=length(used))
    assert log.receipts[0].error > 0.5
