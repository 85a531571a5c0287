"""FlashAttention 3's fp8 inputs and descales, against the oracle on the values that they mean."""

import contextlib

import pytest
import torch

import doubles
import hotshoe
import oracle
from comparing import codes, tensors
from hotshoe.compat import flash_attn_interface as fa3
from machines import H100

E4M3 = torch.float8_e4m3fn
OFFSETS = [0, 2, 2, 7], [0, 6, 7, 12]


def in_fp8(queries=(3, 5), keys=(3, 9), dtype=E4M3):
    descales = {f"{name}_descale": (0.3 + torch.rand(3, 2)) / 50 for name in "qkv"}
    return [(it * 80).to(dtype) for it in tensors(queries, keys)], descales


def meant(inputs, descales, lengths=None):
    """The inputs times their descales. `lengths` are those of a pack's queries and keys."""
    found = []
    for name, tensor in zip("qkv", inputs, strict=True):
        factor = descales.get(f"{name}_descale", torch.ones(3, 2)).double()
        factor = factor.repeat_interleave(tensor.shape[-2] // 2, 1)[..., None]
        if lengths is None:
            found.append(tensor.double() * factor[:, None])
        else:
            found.append(tensor.double() * factor.repeat_interleave(lengths[name != "q"], 0))
    return found


def assert_rounded_once(out, expected):
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.double(), expected, rtol=2**-8, atol=1e-5)


@contextlib.contextmanager
def served_by(provider, dtype="float32"):
    with hotshoe.use(provider), hotshoe.record() as log:
        yield
    assert {(it.provider, it.dtype, it.approximate) for it in log.receipts} == {
        (provider, dtype, False)
    }


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("provider", ["cpu", "reference", "torch-flash"])
def test_a_dense_call_is_exact_but_for_the_rounding_of_its_output(provider, dtype):
    inputs, descales = in_fp8(dtype=dtype)
    with served_by(provider):
        out, lse = fa3.flash_attn_func(*inputs, causal=True, return_attn_probs=True, **descales)
    expected = oracle.dense(*meant(inputs, descales), causal=True)
    assert_rounded_once(out, expected[0])
    torch.testing.assert_close(lse.double(), expected[1], rtol=0, atol=1e-4)


def test_without_descales_it_runs_in_bfloat16():
    qkv = torch.randn(3, 5, 3, 2, 16).to(E4M3)
    with served_by("reference", "bfloat16"):
        out = fa3.flash_attn_qkvpacked_func(qkv)
    assert_rounded_once(out, oracle.dense(*qkv.double().unbind(2))[0])


def test_a_provider_without_float32(monkeypatch):
    doubles.install_as(monkeypatch, "fa2-standalone")
    doubles.pretend(monkeypatch, H100)
    inputs, descales = in_fp8()
    with served_by("fa2-standalone", "bfloat16"):
        out = fa3.flash_attn_func(*inputs, softcap=3.0, **descales)
    expected = oracle.dense(*meant(inputs, descales), softcap=3.0)[0]
    torch.testing.assert_close(out.double(), expected, rtol=2e-2, atol=2e-2)
    monkeypatch.undo()
    hotshoe.selection.choice.forget()


@pytest.mark.parametrize("way", ["public", "private", "compiled"])
def test_each_sequence_of_a_pack_has_its_own_descales(way):
    inputs, descales = in_fp8((7,), (12,))
    of_q, of_k = (torch.tensor(it, dtype=torch.int32) for it in OFFSETS)
    pack = dict(cu_seqlens_q=of_q, cu_seqlens_k=of_k, max_seqlen_q=5, max_seqlen_k=6)
    function = fa3._flash_attn_forward if way == "private" else fa3.flash_attn_varlen_func
    if way == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with served_by("cpu"):
        out = function(*inputs, softcap=3.0, **pack, **descales)
    wide = meant(inputs, descales, (of_q.diff(), of_k.diff()))
    expected = oracle.packed(*wide, *OFFSETS, softcap=3.0)[0]
    assert_rounded_once(out[0] if way == "private" else out, expected)
    torch.compiler.reset()


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_cache_stays_in_fp8_and_gains_its_new_tokens(is_paged):
    (q, k, v), descales = in_fp8((3, 1), (3, 8))
    lengths, rows = torch.tensor([7, 2, 4], dtype=torch.int32), torch.arange(3)
    new = {name: it.float()[rows, lengths][:, None].to(E4M3) for name, it in (("k", k), ("v", v))}
    is_unused = (torch.arange(8) >= lengths[:, None])[..., None, None]
    caches = [it.float().masked_fill(is_unused, torch.nan).to(E4M3) for it in (k, v)]
    table = torch.arange(6, dtype=torch.int32).view(3, 2) if is_paged else None
    given = [it.view(6, 4, 2, 16) for it in caches] if is_paged else caches
    with served_by("cpu"):
        out = fa3.flash_attn_with_kvcache(
            q, *given, **new, cache_seqlens=lengths, page_table=table, **descales
        )
    key_mask = torch.arange(8) <= lengths[:, None]
    assert_rounded_once(out, oracle.dense(*meant((q, k, v), descales), key_mask=key_mask)[0])
    assert torch.equal(caches[0].float()[key_mask], k.float()[key_mask])


def test_what_the_original_lacks_is_refused():
    (q, k, v), descales = in_fp8()
    wide, table = [it.bfloat16() for it in (q, k, v)], torch.ones(20, 4)
    rotary = dict(rotary_cos=table, rotary_sin=table, cache_seqlens=1)
    for message, call in {
        "q is torch.bfloat16 beside fp8": lambda: fa3.flash_attn_with_kvcache(wide[0], k, v),
        "k_descale without fp8": lambda: fa3.flash_attn_func(*wide, **descales),
        "qv with fp8": lambda: fa3.flash_attn_func(q, k, v, qv=q),
        "rotary_cos with": lambda: fa3.flash_attn_with_kvcache(
            q, k, v, k[:, :1], v[:, :1], **rotary
        ),
        "backward pass": lambda: fa3._flash_attn_backward(q, q, k, v, q, torch.zeros(3, 4, 5)),
    }.items():
        with pytest.raises(hotshoe.UnsupportedError, match=message) as caught:
            call()
        assert codes(caught) == {"unsupported-fp8"}


@pytest.mark.parametrize(
    ("descale", "message"),
    [
        (torch.ones(3, 4), r"q_descale must have shape \(3, 2\), got \(3, 4\)"),
        (torch.ones(3, 2).half(), "q_descale must be float32"),
        (torch.ones(3, 2, device="meta"), "q_descale"),
    ],
)
def test_a_malformed_descale(descale, message):
    with pytest.raises(hotshoe.InputError, match=message):
        fa3.flash_attn_func(*in_fp8()[0], q_descale=descale)
