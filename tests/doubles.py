"""Stand-ins for FlashAttention packages: their real signatures and habits, computed on the CPU.

    name = doubles.install(monkeypatch, "vendor", doubles.build(dense=False))  # "import:vendor"

`build` takes the id of a release in data/provider-signatures.json, and `Habits` to override.
`write` puts the same module in a folder, for a child process.
"""

import functools
import json
import math
import sys
import types
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

import oracle
import quantising
from hotshoe.core.layout import PACK_ARGUMENTS
from hotshoe.core.request import Request
from hotshoe.providers import loading, sage
from hotshoe.providers.flash import kernel
from hotshoe.selection import choice, scope

FA2 = "fa2-2.8.3.post2"
FA3 = "fa3-3.0.0"
FA4 = "fa4-4.0.0b43"
DENSE, VARLEN = "flash_attn_func", "flash_attn_varlen_func"
RELEASES = {
    release["id"]: release
    for release in json.loads(
        (Path(__file__).parent / "data/provider-signatures.json").read_text(encoding="utf-8")
    )["providers"]
}
PACKAGES = {
    "fa2-standalone": ("flash_attn", "flash-attn", FA2),
    "fa3-standalone": ("flash_attn_interface", "flash_attn_3", FA3),
    "fa4-standalone": ("flash_attn.cute", "flash-attn-4", FA4),
    "vllm": ("vllm.vllm_flash_attn", "vllm", "vllm-0.35.0"),
    "aiter": ("aiter", "amd-aiter", "aiter-0.1.7"),
}
SINKS = ("sinks", "s_aux", "learnable_sink", "sink_ptr")


class BlockSparseTensorsTorch(NamedTuple):
    mask_block_cnt: torch.Tensor
    mask_block_idx: torch.Tensor
    full_block_cnt: torch.Tensor = None
    full_block_idx: torch.Tensor = None
    cu_total_m_blocks: torch.Tensor = None
    cu_block_idx_offsets: torch.Tensor = None
    block_size: tuple = None


@dataclass(frozen=True)
class Habits:
    dense: bool = True
    varlen: bool = True
    lse_flags: tuple = ("return_attn_probs",)  # none: `always_tuple` decides whether there is one
    always_tuple: bool = False
    extra_items: int = 0  # after out and lse
    empty_lse: float = -math.inf
    empty_out: float = 0.0
    lse_layout: str = "usual"  # or "padded", or "transposed"
    lse_base: float = math.e
    lse_gradient: bool = False
    backward: bool = True
    dense_backward: bool = True
    sink_gradient: bool = False
    ignores: tuple = ()  # "sinks", or parameters such as "softcap", "causal" and "block_table"
    backward_ignores: tuple = ()
    refuses: tuple = ()  # these raise NotImplementedError
    top_left: bool = False
    literal_minus_one: bool = False  # as a side of the window
    bounds_window_by_keys: bool = False
    reads_every_key: bool = False  # even those of a sequence with no queries
    one_query_each: bool = False  # assumed under GQA where max_seqlen_q is 1
    overwrites_k: bool = False
    causal_alibi_by_key: bool = False  # it adds `slope * j`, which shifts the LSE
    dropout_mask: str = "independent"  # or "same for all heads", or items, or calls


_FA2 = Habits(
    extra_items=1,
    empty_lse=math.inf,
    bounds_window_by_keys=True,
    one_query_each=True,
    causal_alibi_by_key=True,
)
_TUPLE = Habits(lse_flags=(), always_tuple=True)
_FA4 = Habits(lse_flags=("return_lse",), always_tuple=True, lse_gradient=True, sink_gradient=True)
_VLLM = Habits(lse_flags=("return_softmax_lse",), backward=False, ignores=("dropout_p",))
_AITER = Habits(lse_flags=("return_lse",), backward_ignores=("softcap",))
_EARLY_FA4 = replace(
    _FA4, literal_minus_one=True, sink_gradient=False, backward_ignores=("softcap",)
)
HABITS = {
    FA2: _FA2,
    "fa2-2.6.0": replace(_FA2, backward_ignores=("softcap",)),
    "fa2-2.5.9.post1": replace(_FA2, lse_layout="padded"),
    FA3: Habits(),
    "fa3-beta-output-only": Habits(lse_flags=()),
    "fa3-beta-always-tuple": _TUPLE,
    "fa3-beta-2025-01": _TUPLE,
    "fa3-beta-2024": replace(_TUPLE, empty_lse=math.inf),
    "fa3-fwd-0.0.3": Habits(backward=False),
    "mate-0.2.2": Habits(
        lse_flags=("return_attn_probs", "return_softmax_lse"),
        dense_backward=False,
        backward_ignores=("window_size",),
    ),
    FA4: _FA4,
    "fa4-4.0.0b27": replace(_FA4, literal_minus_one=True),
    "fa4-4.0.0b8": _EARLY_FA4,
    "cute-inside-fa2-2.8.3": replace(_EARLY_FA4, lse_flags=("return_lse",)),
    "vllm-0.35.0": _VLLM,
    "vllm-0.17.0": _VLLM,
    "hub-flash-attn2": _FA2,
    "hub-flash-attn3": Habits(),
    "hub-flash-attn3-2025": _TUPLE,
    "hub-vllm-flash-attn3": _TUPLE,
    "hub-flash-attn4": _EARLY_FA4,
    "hub-metal-flash-sdpa": Habits(
        backward=False, refuses=("window_size", "return_attn_probs"), lse_flags=()
    ),
    "aiter-0.1.7": _AITER,
    "aiter-main": _AITER,
    "sglang-kernel-0.4.10": replace(_VLLM, extra_items=2),
}


def build(release=FA2, **habits):
    """A module with that release's functions. `module.calls` lists each eager call's arguments."""
    habits = replace(HABITS[release], **habits)
    module = types.ModuleType("double")
    module.__version__ = RELEASES[release]["version"]
    module.calls = []
    module.DEFAULT_FA_VERSION = 2
    module.BlockSparseTensorsTorch = BlockSparseTensorsTorch
    module._attend = functools.partial(_attend, habits, module.calls)
    for function in RELEASES[release]["functions"]:
        name, parameters = function["function"], function["params"]
        if name in [DENSE] * habits.dense + [VARLEN] * habits.varlen:
            given = ", ".join(f"{n}={n}" for n in (p.partition("=")[0] for p in parameters))
            body = f"return _attend({name!r}, dict({given}))"
            exec(f"def {name}({', '.join(parameters)}): {body}", vars(module))
    return module


def module_of(**functions):
    """For a signature that no release has."""
    module = types.ModuleType("double")
    vars(module).update(functions)
    return module


def install(monkeypatch, name, module):
    """Make `module` importable as `name` for one test, and return its backend name."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        parent = ".".join(parts[:depth])
        if parent not in sys.modules:
            package = types.ModuleType(parent)
            package.__path__ = []
            monkeypatch.setitem(sys.modules, parent, package)
    module.__name__ = name
    monkeypatch.setitem(sys.modules, name, module)
    choice.forget()
    return f"import:{name}"


def install_as(monkeypatch, provider, release=None, version=None, **habits):
    """Put a release where the provider of that name looks for it, and return the module."""
    name, distribution, usual = PACKAGES["vllm" if provider.endswith("-vllm") else provider]
    module = build(release or usual, **habits)
    module.__version__ = version = version or module.__version__
    if distribution == "vllm":
        module.is_fa_version_supported = lambda generation: True
    known = loading.installed_version
    monkeypatch.setattr(
        loading,
        "installed_version",
        lambda asked: version if asked == distribution else known(asked),
    )
    install(monkeypatch, name, module)
    return module


def write(folder, name, release=FA2, **habits):
    """The module as a file. A child needs `folder` and this file's folder on its PYTHONPATH."""
    Path(folder, f"{name}.py").write_text(
        "from math import inf, nan\nimport doubles\n"
        f"double = vars(doubles.build({release!r}, **{habits!r}))\n"
        "globals().update({k: v for k, v in double.items() if k.startswith('flash_attn')})\n"
    )
    return f"import:{name}"


def pretend(monkeypatch, host):
    """Let CPU tensors count as being on `host`, so that the doubles of GPU providers can run."""
    monkeypatch.setattr(Request, "device_type", property(lambda request: host.device_type))
    for module in (choice, scope, kernel, sage):
        monkeypatch.setattr(module, "detect_host", lambda device: host)
    choice.forget()


def compute(release, q, k, v, *packing, **given):
    """`(out, lse)` from that release's kernel. `packing` is as in its varlen function, or None."""
    given = _unpaged(given | dict(zip(PACK_ARGUMENTS, packing, strict=False), q=q, k=k, v=v), ())
    packed = given.get("cu_seqlens_q") is not None
    _check_arguments(HABITS[release], packed, given)
    out, lse = _compute(HABITS[release], packed, given, ())
    return out.to(q.dtype), lse.float()


def differentiate(release, d_out, q, k, v, out, lse, targets, *packing, **given):
    """That release's backward kernel. Like the real one it trusts `out` and `lse`."""
    given |= dict(zip(PACK_ARGUMENTS, packing, strict=False), q=q, k=k, v=v)
    packed = given.get("cu_seqlens_q") is not None
    _check_arguments(HABITS[release], packed, given)
    assert lse.is_contiguous()
    tensors = (t.double()[None] if packed else t.double() for t in (d_out, q, k, v, out, lse))
    d_out, q, k, v, out, lse = tensors
    lse = lse.masked_fill(lse == HABITS[release].empty_lse, math.inf)
    kv_heads = k.shape[2]
    k, v = (t.repeat_interleave(q.shape[2] // kv_heads, 2) for t in (k, v))
    slope, cap = given["softmax_scale"], given.get("softcap")
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * slope
    if cap:
        scores, slope = cap * (scores / cap).tanh(), slope / (scores / cap).cosh().square()
    visible = _visible(HABITS[release], packed, given, q.shape[1], k.shape[1])
    weights = (scores.masked_fill(~visible, -math.inf) - lse[..., None]).exp()
    delta = torch.einsum("bihd,bihd->bhi", out, d_out)[..., None]
    d_scores = weights * (torch.einsum("bihd,bjhd->bhij", d_out, v) - delta) * slope
    dq = torch.einsum("bhij,bjhd->bihd", d_scores, k)
    dk, dv = (
        torch.einsum("bhij,bihd->bjhd", *pair).unflatten(2, (kv_heads, -1)).sum(3)
        for pair in ((d_scores, q), (weights, d_out))
    )
    for target, gradient in zip(targets, (dq, dk, dv), strict=True):
        target.copy_(gradient.reshape(target.shape))


def _attend(habits, calls, function, given):
    packed = function == VARLEN
    if not torch.compiler.is_compiling():
        calls.append({"function": function, **given})
    given = _unpaged(given, habits.ignores)
    q, k, v = given["q"], given["k"], given["v"]
    if q.dtype == quantising.E4M3:
        return _attend_in_fp8(given, habits.ignores)
    if not torch.compiler.is_compiling():
        _check_arguments(habits, packed, given)
    out, lse = _compute(habits, packed, given, habits.ignores)
    has_lists = given.get("block_sparse_tensors") is not None
    if out.requires_grad and (habits.backward_ignores or has_lists):
        ignored = (*habits.ignores, *habits.backward_ignores)
        careless, other = _compute(habits, packed, given, ignored, "block_sparse_tensors_bwd")
        out = out.detach() + (careless - careless.detach())
        if has_lists:
            other = other.nan_to_num(0, 0, 0)
            lse = lse.detach() + (other - other.detach())
    if not habits.backward or not (packed or habits.dense_backward):
        out, lse = out.detach(), lse.detach()
    elif not habits.lse_gradient:  # it says that it requires a gradient, and drops it
        lse = lse.detach() + 0 * out.sum()
    if habits.overwrites_k:
        k.sub_(k.mean(-3, keepdim=True))
    asked = any(given.get(flag) for flag in habits.lse_flags)
    if not asked and not habits.always_tuple:
        return out.to(q.dtype)
    if not asked and habits.lse_flags:
        return out.to(q.dtype), None
    lse = lse.to(torch.promote_types(q.dtype, torch.float32)) / math.log(habits.lse_base)
    if habits.lse_layout == "transposed":
        lse = lse.mT
    if habits.lse_layout == "padded" and packed:
        starts = given["cu_seqlens_q"][:-1, None] + torch.arange(given["max_seqlen_q"])
        lse = lse[:, starts.clamp(max=len(q) - 1)].transpose(0, 1)
    return (out.to(q.dtype), lse, *[v.new_empty(0)] * habits.extra_items)


def _attend_in_fp8(given, ignored):
    given = {name: it for name, it in given.items() if name not in ignored}
    descales = [given.get(f"{name}_descale") for name in "qkv"]
    offsets = given.get("cu_seqlens_q"), given.get("cu_seqlens_k")
    names = given.keys() & {"softmax_scale", "causal", "window_size", "softcap"}
    options = {name: given[name] for name in names}
    result = quantising.fa3_in_fp8(*(given[it] for it in "qkv"), descales, *offsets, **options)
    return result if given["return_attn_probs"] else result[0]


def _unpaged(given, ignored):
    """A paged call as a pack."""
    name = "page_table" if "page_table" in given else "block_table"
    if (table := given.get(name)) is None:
        return given
    assert (table.dtype, table.is_contiguous()) == (torch.int32, True)
    if name in ignored:
        table = torch.arange(table.numel()).view(table.shape)
    lengths = given.get("seqused_k")
    lengths = (given["cu_seqlens_k"].diff() if lengths is None else lengths).tolist()
    k, v = (oracle.unpaged(given[it], table.tolist(), lengths) for it in "kv")
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    longest = given.get("max_seqlen_k") or max(lengths)
    return given | dict(k=k, v=v, cu_seqlens_k=offsets, seqused_k=None, max_seqlen_k=longest)


def _check_arguments(habits, packed, given):
    """What crashes a real kernel, or makes it read the wrong memory."""
    q, k, v = given["q"], given["k"], given["v"]
    assert q.ndim == (3 if packed else 4)
    assert q.numel()
    assert k.numel()
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    for name in habits.refuses:
        if given[name] not in (False, 0.0, None, (-1, -1)):
            raise NotImplementedError(f"{name} is not supported")
    for side, tokens in (("q", len(q)), ("k", len(k))) if packed else ():
        offsets = given[f"cu_seqlens_{side}"]
        assert offsets.dtype == torch.int32
        assert offsets.is_contiguous()
        lengths = given.get(f"seqused_{side}")
        if lengths is None:
            assert (offsets[0], offsets[-1]) == (0, tokens)
            lengths = offsets.diff()
        else:
            assert (lengths.dtype, lengths.is_contiguous()) == (torch.int32, True)
            assert offsets[0] >= 0
            assert (offsets[:-1] + lengths <= offsets[1:].clamp(max=tokens)).all()
        assert 0 <= lengths.min() <= lengths.max() <= given.get(f"max_seqlen_{side}", tokens)
    if packed and habits.one_query_each and given["max_seqlen_q"] == 1 and len(q[0]) > len(k[0]):
        assert len(q) == len(given["cu_seqlens_q"]) - 1


def _compute(habits, packed, given, ignored, lists="block_sparse_tensors"):
    given = {name: value for name, value in given.items() if name not in ignored}
    q, k, v = (given[name][None] if packed else given[name] for name in "qkv")
    sinks = next((given[name] for name in SINKS if given.get(name) is not None), None)
    if sinks is not None:
        sinks = None if "sinks" in ignored else sinks if habits.sink_gradient else sinks.detach()
    visible = _visible(habits, packed, given, q.shape[1], k.shape[1])
    if given.get("seqused_k") is not None:  # the keys between the sequences are never read
        k, v = (torch.where(visible.any(0)[:, None, None], it, 0.0) for it in (k, v))
    elif packed and not habits.reads_every_key:  # nor are those of a sequence with no queries
        sequence = (torch.arange(k.shape[1])[:, None] >= given["cu_seqlens_k"][1:]).sum(1)
        is_read = given["cu_seqlens_q"].diff()[sequence] > 0
        k, v = (torch.where(is_read[:, None, None], it, 0.0) for it in (k, v))
    if given.get(lists) is not None:
        visible = _in_listed_blocks(given[lists], visible, lists.endswith("_bwd"))
    mask, kept = visible, None
    if (slopes := given.get("alibi_slopes")) is not None:
        bias = _alibi(habits, packed, given, slopes, q.shape[1], k.shape[1])
        mask = bias.masked_fill(~visible, -math.inf)
    if dropout_p := given.get("dropout_p", 0.0):
        batch = 1 if habits.dropout_mask == "same for all items" else len(q)
        heads = 1 if habits.dropout_mask == "same for all heads" else q.shape[2]
        is_fixed = habits.dropout_mask == "same for all calls"
        generator = dict(generator=torch.Generator().manual_seed(0)) if is_fixed else {}
        kept = torch.rand(batch, heads, *visible.shape, **generator) >= dropout_p
    out, lse = oracle.dense(
        *(q, k, v),
        mask=mask,
        dropout_p=dropout_p,
        kept=kept,
        softmax_scale=given.get("softmax_scale"),
        softcap=None
        if "softcap" in ignored
        else given.get("softcap", given.get("logits_soft_cap")),
        sinks=sinks,
    )
    empty = ~visible.any(-1)
    out = out.masked_fill(empty.expand(lse.shape).mT[..., None], habits.empty_out)
    lse = lse.masked_fill(empty, habits.empty_lse)
    return (out[0], lse[0]) if packed else (out, lse)


def _in_listed_blocks(lists, in_band, is_transposed):
    """As in FlashAttention 4, a full block is not masked at all."""
    (rows, columns), (queries, keys) = lists.block_size, in_band.shape
    found = []
    for counts, indices in (lists[:2], lists[2:4]):
        assert (counts.dtype, indices.dtype) == (torch.int32, torch.int32)
        assert counts.stride(-1) == indices.stride(-1) == 1 or 1 in indices.shape[2:]
        is_used = torch.arange(indices.shape[-1]) < counts[..., None]
        assert (indices.diff() > 0)[is_used[..., 1:]].all()  # only the last may be short
        listed = torch.zeros_like(is_used).scatter(-1, indices.long(), is_used)
        listed = listed.mT if is_transposed else listed
        assert listed.shape[2:] == (math.ceil(queries / rows), math.ceil(keys / columns))
        tokens = listed.repeat_interleave(rows, 2).repeat_interleave(columns, 3)
        found.append(tokens[..., :queries, :keys])
    assert not (found[0] & found[1]).any()
    return (found[0] & in_band) | found[1]


def _alibi(habits, packed, given, slopes, queries, keys):
    assert (slopes.dtype, slopes.is_contiguous()) == (torch.float32, True)
    sequence, start, _, p = _places(habits, packed, given, queries, keys)
    if slopes.ndim == 2:
        assert len(slopes) == (len(given["cu_seqlens_q"]) - 1 if packed else len(given["q"]))
    by_query = slopes.ndim == 2 and packed
    slopes = slopes[sequence].T[..., None] if by_query else slopes[..., None, None]
    j = torch.arange(keys)
    if habits.causal_alibi_by_key and given.get("causal"):
        return slopes.double() * (j - start[:, None])
    return -slopes.double() * (p[:, None] - j).abs()


def _places(habits, packed, given, queries, keys):
    """For each query: its sequence, that one's first key and end, and the key that it meets."""
    cu_q = given["cu_seqlens_q"].long() if packed else torch.arange(2) * queries
    cu_k = given["cu_seqlens_k"].long() if packed else torch.arange(2) * keys
    i = torch.arange(queries)
    sequence = (i[:, None] >= cu_q[1:]).sum(1)
    start, end = cu_k[sequence], cu_k[sequence + 1]
    if given.get("seqused_k") is not None:
        end = start + given["seqused_k"][sequence]
    p = i - cu_q[sequence] + start if habits.top_left else i - cu_q[sequence + 1] + end
    return sequence, start, end, p


def _visible(habits, packed, given, queries, keys):
    """(queries, keys). For a pack, one mask over all tokens, which torch.compile can trace."""
    (_, start, end, p), j = _places(habits, packed, given, queries, keys), torch.arange(keys)
    left, right = (given.get("window_size") or (None, None))[:2]
    if not habits.literal_minus_one or (left, right) == (-1, -1):
        left, right = (None if side == -1 else side for side in (left, right))
    if habits.bounds_window_by_keys:
        longest = given["max_seqlen_k"] if packed else keys
        left, right = (None if side is None or side >= longest else side for side in (left, right))
        right = longest if right is None and left is not None else right
    right = 0 if given.get("causal") else right
    visible = (j >= start[:, None]) & (j < end[:, None])
    if left is not None:
        visible = visible & (j >= p[:, None] - left)
    if right is not None:
        visible = visible & (j <= p[:, None] + right)
    return visible
