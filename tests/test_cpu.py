"""What the `cpu` provider promises beyond the right answer."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import hotshoe
import oracle
from cases import (
    DTYPES,
    INSTRUCTION_SETS,
    Case,
    assert_accurate_gradients,
    assert_close,
    engine,
    gradients,
    random_case,
    threads,
)
from hotshoe.core.host import Host
from hotshoe.core.request import Hints, Request
from hotshoe.providers import cpu
from hotshoe.selection import names
from hotshoe.selection.resolver import resolve

every_set = pytest.mark.parametrize("isa", INSTRUCTION_SETS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def everything(case):
    return [*case.run(), *gradients(case, case.run)]


@on_linux
def test_the_kernel_was_built_for_every_set_that_this_processor_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = dict(
        avx512bf16="avx512_bf16", avx512="avx512vl", avx2="avx2", neonbf16="bf16", neon="asimd"
    )
    assert list(INSTRUCTION_SETS) == [
        *(isa for isa, flag in needs.items() if flag in flags),
        "generic",
    ]
    q = torch.randn(1, 2, 1, 4)
    assert hotshoe.explain(q, q, q, backend="cpu").build == INSTRUCTION_SETS[0]


@pytest.mark.parametrize("backend", ["cpu", "auto", "cpu,reference"])
def test_forcing_a_set_that_the_processor_lacks_raises(backend, monkeypatch):
    q = torch.randn(1, 2, 1, 4)
    hotshoe.attention(q, q, q, backend=backend)
    lacking = "avx2" if "neon" in INSTRUCTION_SETS else "neon"
    monkeypatch.setenv("HOTSHOE_CPU_ISA", lacking)
    with pytest.raises(hotshoe.UnavailableError, match=f"{lacking}.*generic") as caught:
        hotshoe.attention(q, q, q, backend=backend)
    assert caught.value.reasons[0].code == "cpu-isa-unsupported"


@pytest.mark.parametrize(
    ("isa", "amx", "dtype", "options", "expected"),
    [
        ("avx2", False, "bfloat16", {}, "cpu"),
        ("avx2", True, "bfloat16", {}, "torch-flash"),
        ("avx2", True, "bfloat16", dict(key_mask=True), "torch-flash"),
        ("avx2", True, "bfloat16", dict(mask="bool"), "torch-flash"),
        ("avx2", True, "bfloat16", dict(few_queries=True), "cpu"),
        ("avx2", True, "bfloat16", dict(return_lse=True, gradients=True), "cpu"),
        ("avx2", True, "float32", {}, "cpu"),
        ("avx2", True, "bfloat16", dict(window_size=(8, 0)), "cpu"),
        ("generic", False, "float32", {}, "torch-flash"),
        ("generic", False, "float32", dict(softcap=5.0, packed=True), "cpu"),
    ],
)
def test_auto_prefers_cpu_only_where_it_is_known_to_be_faster(
    isa, amx, dtype, options, expected, monkeypatch
):
    if isa not in INSTRUCTION_SETS:
        pytest.skip(f"this processor has no {isa}")
    monkeypatch.setattr(cpu, "instruction_sets", lambda: (isa,))
    options = dict(options)
    hints = Hints(few_queries=options.pop("few_queries", False))
    host, request = (
        Host(torch=torch.__version__, amx=amx),
        Request("cpu", dtype, 2, 2, 8, 8, **options),
    )
    plan, _ = resolve("auto", request, host, names.candidates("auto", host), hints=hints)
    assert plan.provider == expected


@every_set
@every_dtype
def test_same_bits_at_any_thread_count(isa, dtype):
    def sized(queries, keys, heads, kv_heads, **options):
        shapes = ((queries, heads), (keys, kv_heads), (keys, kv_heads))
        return Case(*(torch.randn(1, *shape, 48).to(dtype) for shape in shapes), options=options)

    cases = [random_case(seed, dtype) for seed in range(12)]
    cases += [sized(900, 900, 1, 1, causal=True), sized(600, 700, 3, 1, window_size=(150, 7))]
    cases += [sized(1, 5000, 12, 6), sized(9, 5000, 4, 1), sized(150, 150, 12, 12)]
    cases += [sized(700, 700, 3, 1, window_size=(60, 0))]  # rows enough for the largest chunks
    cases += [sized(5, 2000, 24, 6)]  # several batches of rows in decoding
    with engine(isa):
        for case in cases:
            with threads(1):
                expected = everything(case)
            for count in (2, 3, 16):
                with threads(count):
                    assert all(map(torch.equal, everything(case), expected)), (count, str(case))


@every_set
@every_dtype
@pytest.mark.parametrize(
    "options", [{}, dict(causal=True), dict(window_size=(100, 3), softcap=9.0)]
)
def test_same_bits_alone_or_packed(isa, dtype, options):
    queries, keys = (3, 0, 300, 1, 17, 65, 9), (40, 5, 300, 2000, 1700, 64, 0)
    offsets = [[0, *accumulate(lengths)] for lengths in (queries, keys)]
    shapes = ((sum(queries), 4), (sum(keys), 2), (sum(keys), 2))
    q, k, v = (torch.randn(*shape, 40).to(dtype).requires_grad_() for shape in shapes)

    def results(out, lse):
        return (
            out,
            lse.mT,
            *torch.autograd.grad((out, lse), (q, k, v), (out, lse.isfinite().float())),
        )

    with engine(isa):
        packed = results(*hotshoe.varlen_attention(q, k, v, *offsets, return_lse=True, **options))
        for (a, b), (c, d) in zip(*map(pairwise, offsets), strict=True):
            own = (q[None, a:b], k[None, c:d], v[None, c:d])
            out, lse, *d_inputs = results(*hotshoe.attention(*own, return_lse=True, **options))
            assert torch.equal(out[0], packed[0][a:b])
            assert torch.equal(lse[0], packed[1][a:b])
            for alone, together, span in zip(
                d_inputs, packed[2:], ((a, b), (c, d), (c, d)), strict=True
            ):
                assert torch.equal(alone[slice(*span)], together[slice(*span)])


@every_set
@every_dtype
@pytest.mark.parametrize("keys", [50, 500, 2000])
def test_same_bits_with_heads_or_tokens_outermost(isa, dtype, keys):
    inputs = [torch.randn(2, 6, length, 72).to(dtype).transpose(1, 2) for length in (3, keys, keys)]
    with engine(isa):
        found = hotshoe.attention(*inputs, causal=True)
        expected = hotshoe.attention(*(each.contiguous() for each in inputs), causal=True)
    assert torch.equal(found, expected)


@every_set
@pytest.mark.parametrize("queries", [1, 3, 8, 9, 19])
@pytest.mark.parametrize("with_holes", [False, True])
def test_decoding_takes_every_visible_key_once(isa, queries, with_holes):
    """With equal scores and a one-hot v, the output is each key's own weight."""
    for keys in (*range(19, 30), *range(93, 101), 191, 193, 386, 1023):
        q, k = torch.zeros(1, queries, 1, 4), torch.zeros(1, keys, 1, 4)
        v = torch.eye(keys)[None, :, None]
        options = dict(window_size=(keys * 3 // 4, 0))
        if with_holes:
            options["key_mask"] = (torch.arange(keys) % 7 != 2)[None]
        with engine(isa):
            found = hotshoe.attention(q, k, v, **options)
        assert_close(found, oracle.dense(q, k, v, **options)[0], 1e-6)


@every_set
@pytest.mark.parametrize("keys", [200, 1700])
def test_every_small_number_of_rows(isa, keys):
    k, v = torch.randn(2, 2, keys, 3, 24)
    for queries in range(1, 27):
        q, sinks = torch.randn(2, queries, 3, 24), torch.randn(3)
        for options in (dict(causal=True, sinks=sinks), dict(mask=torch.randn(queries, keys))):
            with engine(isa):
                found = hotshoe.attention(q, k, v, return_lse=True, **options)
            for each, expected in zip(found, oracle.dense(q, k, v, **options), strict=True):
                assert_close(each, expected)


@every_dtype
def test_gradients_from_the_largest_chunks_of_rows(dtype):
    q, k, v = (torch.randn(1, 520, heads, 40).to(dtype) for heads in (4, 1, 1))
    assert_accurate_gradients(Case(q, k, v, options=dict(causal=True)), INSTRUCTION_SETS)


def test_bits_and_the_callers_denormal_mode_leave_each_other_alone():
    q, k = torch.randn(1, 300, 2, 64), torch.randn(1, 300, 2, 64)
    expected = hotshoe.attention(q, k, k * 1e-38, backend="cpu")
    assert sys.float_info.min / 4 > 0
    v = k * 1e-38
    torch.set_flush_denormal(True)
    try:
        found = hotshoe.attention(q, k, v, backend="cpu")
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(found, expected)


def test_calls_from_several_threads_at_once():
    cases = [random_case(seed, torch.bfloat16) for seed in range(40)]
    for case in cases:
        case.options["backend"] = "cpu"
    expected = [case.run() for case in cases]
    with ThreadPoolExecutor(6) as pool:
        for found, wanted in zip(pool.map(Case.run, cases * 3), expected * 3, strict=True):
            assert all(map(torch.equal, found, wanted))


def test_ctrl_c_from_another_thread_ends_a_long_call(request):
    """The timer needs the GIL, and the call would take hours."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    q, k = (
        torch.ones(1, 1, 1, 8).expand(4096, 4096, 1, 8),
        torch.ones(1, 1, 1, 8).expand(4096, 10**6, 1, 8),
    )
    timer = threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        hotshoe.attention(q, k, k[..., :1], backend="cpu")
    timer.join()


def _compare_in_child(q, expected):
    found = hotshoe.attention(q, q, q, backend="cpu")
    os._exit(0 if (found.numpy() == expected).all() else 1)


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_computes_on_several_threads():
    q = torch.randn(1, 600, 2, 32)
    with threads(2):
        expected = hotshoe.attention(q, q, q, backend="cpu").numpy()
        child = multiprocessing.get_context("fork").Process(
            target=_compare_in_child, args=(q, expected)
        )
        child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@on_linux
def test_it_runs_on_torchs_own_pool_and_links_no_torch():
    report = python(
        """
import os, re, torch, hotshoe
def count(): return len(os.listdir("/proc/self/task"))
q = torch.ones(1, 2000, 1, 64)
torch.set_num_threads(3); torch.ones(10**6).sum()
before = count(); hotshoe.attention(q, q, q, backend="cpu"); same_pool = count() - before
torch.set_num_threads(7)
before = count(); hotshoe.attention(q, q, q, backend="cpu"); grown = count() - before
runtimes = set(re.findall(r"\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read()))
print(same_pool, grown, len(runtimes))
"""
    )
    assert report.split() == ["0", "4", "1"]  # one sequence of one head took all seven threads
    assert b"libtorch" not in Path(cpu._extension().__file__).read_bytes()


@pytest.mark.parametrize("queries", [1, 40])
def test_offsets_past_two_to_the_31(queries):
    """Only the pages that hold rows are ever touched."""
    step = 2**29 + 64
    k = torch.empty(4 * step + 32, dtype=torch.bfloat16).as_strided((1, 5, 1, 32), (0, step, 0, 1))
    k.copy_(torch.randn(k.shape))
    q = torch.randn(1, queries, 1, 32).bfloat16()
    assert_close(hotshoe.attention(q, k, k, backend="cpu"), oracle.dense(q, k, k)[0], 2e-2)
    assert_close(hotshoe.attention(k, q, q, backend="cpu"), oracle.dense(k, q, q)[0], 2e-2)


def test_transposed_views_are_read_in_place():
    q, k, v = (torch.randn(2, 4, 30, 16).transpose(1, 2) for _ in range(3))
    mask = torch.randn(30).expand(2, 4, 30, 30)
    with torch.profiler.profile() as profile:
        hotshoe.attention(q, k, v, mask=mask, backend="cpu")
    seen = {event.name for event in profile.events()}
    assert "hotshoe::attention" in seen
    assert not seen & {"aten::copy_", "aten::clone"}


@pytest.mark.parametrize("queries", [1, 64])
def test_wholly_hidden_blocks_are_not_visited(queries):
    """A visit would multiply their NaN values by a weight of zero."""
    q, k, v = (torch.randn(1, length, 1, 16) for length in (queries, 960, 960))
    spoiled = v.index_fill(1, torch.arange(480), torch.nan)
    for options in (dict(mask=torch.arange(960) >= 480), dict(window_size=(300, 0))):
        found = hotshoe.attention(q, k, spoiled, backend="cpu", **options)
        assert_close(found, oracle.dense(q, k, v, **options)[0])


@pytest.mark.parametrize("bytes_left", [0, 100])
@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_a_tensor_whose_storage_was_freed_is_refused(name, bytes_left):
    inputs = {each: torch.randn(3, 8, 2, 8)[1:] for each in "qkv"} | dict(mask=torch.randn(8, 8).T)
    inputs[name].untyped_storage().resize_(bytes_left)
    with pytest.raises(hotshoe.InputError, match=f"{name} needs .* bytes"):
        hotshoe.attention(**inputs, backend="cpu")


def test_a_zero_tensor_has_no_memory_and_reads_as_zeros():
    q, v = torch._efficientzerotensor(1, 4, 2, 8), torch.randn(1, 4, 2, 8)
    assert_close(hotshoe.attention(q, v, v, backend="cpu"), v.mean(1, keepdim=True).expand_as(v))


@pytest.mark.parametrize(
    "changed",
    [
        dict(k=torch.zeros(9, 2, 8)),
        dict(k=torch.zeros(10, 2, 8).half()),
        dict(v=torch.zeros(10, 3, 8)),
        dict(v=torch.zeros(10, 2, 16)[..., ::2]),
        dict(cu_seqlens_q=torch.tensor([0, 11], dtype=torch.int32)),
        dict(cu_seqlens_k=torch.tensor([0, 12, 10], dtype=torch.int32)),
        dict(cu_seqlens_k=torch.tensor([0, 10])),
        dict(sinks=torch.zeros(1)),
        dict(mask=torch.zeros(1, 1, 1, 1)),
        dict(alibi_slopes=torch.zeros(1, 1)),
        dict(alibi_slopes=torch.zeros(2, 2)),
        dict(seqlens_k=torch.tensor([10], dtype=torch.int32)),
    ],
    ids=lambda changed: next(iter(changed)),
)
def test_the_extension_checks_its_arrays_itself(changed):
    tokens, offsets = torch.zeros(10, 2, 8), torch.tensor([0, 10], dtype=torch.int32)
    arrays = (
        dict(q=tokens, k=tokens, v=tokens, cu_seqlens_q=offsets, cu_seqlens_k=offsets) | changed
    )
    capsules = {name: to_dlpack(tensor) for name, tensor in arrays.items()}
    absent = dict.fromkeys(
        ["key_mask", "mask", "sinks", "alibi_slopes", "block_table", "seqlens_k"]
    )
    numbers = dict(scale=1.0, left=-1, right=-1, softcap=0.0, dropout_p=0.0, seed=0)
    with pytest.raises(hotshoe.InputError):
        cpu._extension().Call(**absent | capsules, **numbers)
