"""The real packages' Python layers under a watch. The launches below them are counted apart."""

import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import doubles
import hotshoe
import real_packages
from real_layers import fa3_ops
from watching import calls_by_kernel, seen, watched

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unimported_afterwards")]

Q, K, V = torch.randn(3, 2, 12, 4, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
OFFSETS = torch.tensor([0, 5, 24], dtype=torch.int32)
PACKED = [it.flatten(0, 1) for it in (Q, K, V)]
PACK = dict(cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS, max_seqlen_q=19, max_seqlen_k=19)


def assert_counted(provider, *calls, audited=True):
    """Each call alone must be one launch and one receipt, and keep its bits."""
    for call in calls:
        expected = call()
        with (
            mock.patch.object(doubles, "compute", wraps=doubles.compute) as launches,
            hotshoe.watch(provider, audit=0.02) as log,
        ):
            found = [call(), call()]
        assert seen(log) == [(provider, launches.call_count, None)] == [(provider, 2, None)]
        assert (log.receipts[0].error is not None) == audited
        torch.testing.assert_close(found[0], expected, rtol=0, atol=0)


def test_fa2(fa2):
    package = importlib.import_module("flash_attn")
    slopes, dense = torch.rand(4), package.flash_attn_func
    assert_counted(
        "fa2-standalone",
        lambda: dense(Q, K[:, :, :2], V[:, :, :2], causal=True, softcap=2.0, alibi_slopes=slopes),
        lambda: dense(Q[:, :5], K, V, window_size=(3, 1)),
        lambda: dense(Q[..., :12], K[..., :12], V[..., :12]),
        lambda: package.flash_attn_varlen_func(*PACKED, **PACK, causal=True),
        lambda: package.flash_attn_qkvpacked_func(torch.stack([Q, K, V], 2)),
        lambda: package.flash_attn_varlen_qkvpacked_func(torch.stack(PACKED, 1), OFFSETS, 19),
        lambda: package.flash_attn_with_kvcache(Q[:, :1], K, V, cache_seqlens=7),
        lambda: hotshoe.attention(Q, K, V, backend="fa2"),
    )


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_fa2_in_compiled_code(fa2, compiler):
    dense = importlib.import_module("flash_attn").flash_attn_func
    torch.compiler.reset()
    stock = torch.compile(lambda: dense(Q, K, V) + 1, backend=compiler, fullgraph=True)
    assert_counted("fa2-standalone", stock)
    torch.compiler.reset()


def test_fa3_from_the_source_release(monkeypatch):
    monkeypatch.syspath_prepend(real_packages.fa2_source() / "hopper")
    doubles.install(monkeypatch, "flash_attn_3._C", types.ModuleType("_C"))
    package = importlib.import_module("flash_attn_interface")
    package.flash_attn_3_cuda = fa3_ops()
    assert_counted(
        "fa3-standalone",
        lambda: package.flash_attn_func(Q, K, V, causal=True, softcap=2.0),
        lambda: package.flash_attn_varlen_func(*PACKED, **PACK, window_size=(3, 0)),
    )


@pytest.mark.parametrize("real_layer", ["fa3-standalone"], indirect=True)
def test_fa3_fwd(real_layer):
    package = sys.modules["fa3_fwd_interface"]
    assert_counted(
        "fa3-standalone",
        lambda: package.flash_attn_func(Q, K, V, causal=True),
        lambda: package.flash_attn_varlen_func(*PACKED, **PACK),
        lambda: hotshoe.attention(Q, K, V, backend="fa3"),
    )


@pytest.mark.parametrize("generation", [2, 3, 4])
def test_vllm(vllm, generation):
    attend = importlib.import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
    table, lengths = torch.tensor([[1], [0]]).int(), torch.tensor([9, 12]).int()
    paged = dict(PACK, cu_seqlens_k=None, block_table=table, seqused_k=lengths, max_seqlen_k=12)
    assert_counted(
        f"fa{generation}-vllm",
        lambda: attend(*PACKED, **PACK, causal=True, fa_version=generation),
        lambda: attend(PACKED[0], K, V, **paged, fa_version=generation),
        lambda: hotshoe.attention(Q, K, V, backend=f"fa{generation}-vllm"),
    )
    assert vllm == {generation}


def test_fa4():
    real_packages.run_on_a_fake_hopper(Path(__file__).with_name("watched_fa4.py"))


SAGE = """
import torch, sageattention
from triton.runtime.interpreter import GridExecutor
class OnCuda(torch.Tensor):
    is_cuda = True
torch.cuda.set_device = lambda device: None
launch, launches = GridExecutor.__call__, []
def counted(self, *args, **kwargs):
    launches.append(self.fn.__name__)
    return launch(self, *args, **kwargs)
GridExecutor.__call__ = counted
torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 2, 128, 64).half().as_subclass(OnCuda)
sageattention.sageattn(q, k, v)
sageattention.sageattn(q, k, v, is_causal=True)
sageattention.sageattn(*(it.transpose(1, 2) for it in (q, k, v)), tensor_layout="NHD")
offsets = torch.tensor([0, 64, 128]).int()
packed = (it[0].transpose(0, 1) for it in (q, k, v))
sageattention.sageattn_varlen(*packed, offsets, offsets, 64, 64)
print(launches.count("_attn_fwd"))
"""


def test_sageattention_in_tritons_interpreter(tmp_path):
    environment = real_packages.sage_in_the_interpreter()
    arguments = ["--expect", "sage", "--audit", "script.py"]
    found = watched(tmp_path, *arguments, code=SAGE, environment=environment)
    assert (found.status, found.stdout, calls_by_kernel(found.receipts)) == (0, "4\n", {"sage": 4})
    assert all(0 < it["error"] < 0.03 for it in found.receipts), found.stderr
    assert {it["approximate"] for it in found.receipts} == {True}
    assert "wrong answer" not in found.stderr
