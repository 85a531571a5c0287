"""What `hotshoe bench` computes and checks. Nothing here asserts a speed."""

import json
import sys

import pytest
import torch

import doubles
import hotshoe.cli
import oracle
from cases import assert_close, needs_int8
from hotshoe.bench import contest, growth, machine, measuring, stub
from hotshoe.bench.peers import PEERS, Peer, arrangements
from hotshoe.bench.shapes import SHORT_SHAPES, Shape, parse_shape
from hotshoe.selection import choice
from hotshoe.verify.results import read_runs
from machines import H100

SMALL = [
    Shape("plain", 2, 4, 2, 9, 13, 8),
    Shape("causal", 1, 4, 2, 13, 13, 8, causal=True),
    Shape("chunk", 2, 2, 2, 5, 13, 8, causal=True),
    Shape("step", 2, 4, 1, 1, 13, 8, causal=True),
    Shape("window", 1, 4, 2, 13, 13, 8, window=4),
    Shape("hole", 2, 2, 2, 13, 13, 8, hole=(2, 6)),
    Shape("packed", 3, 2, 2, 0, 0, 8, packed=(3, 9, 1)),
    Shape("padded", 2, 4, 2, 1, 13, 8, padding=5),
    Shape("alibi", 2, 4, 2, 5, 13, 8, causal=True, alibi=True),
    Shape("pages", 2, 4, 2, 1, 13, 8, page_size=4),
]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(measuring, "_SETTLE", 0)
    monkeypatch.setattr(measuring, "_SHORTEST_SAMPLE", 1e-6)
    monkeypatch.setattr(machine, "_BEYOND_CACHES", 2**20)
    monkeypatch.setattr(machine, "_ROUNDS", 100)


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotshoe", "bench", "--rounds", "1", *arguments])
        with pytest.raises(SystemExit) as exited:
            hotshoe.cli.main()
        return exited.value.code, *capsys.readouterr()

    return run


def by_oracle(inputs, q):
    options = dict(inputs.options)
    if offsets := options.pop("cu_seqlens_q", None):
        return oracle.packed(q, inputs.k, inputs.v, offsets.cu_seqlens, **options)
    return oracle.dense(q, inputs.k, inputs.v, **options)


@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_every_arrangement_computes_the_call_and_only_visible_pairs_count(shape):
    inputs = shape.inputs(torch.float32)
    for arrangement in arrangements(inputs):
        found = arrangement.restore([PEERS[0].prepare(call)() for call in arrangement.calls])
        assert_close(found, by_oracle(inputs, inputs.q)[0], label=arrangement.name)
    inputs.options.pop("alibi_slopes", None)
    pairs = by_oracle(inputs, inputs.q * 0)[1].exp().sum()  # with no scores, Z counts the keys
    assert shape.operations == 4 * shape.head_dim * round(pairs.item())


@pytest.mark.parametrize(
    "shape",
    [
        parse_shape("2,4/2,3x200,8,window=16"),
        parse_shape("1,2,40,8,window=16"),
        parse_shape("2,2,5x30,8,causal"),
        Shape("hole", 2, 2, 1, 5, 30, 8, hole=(3, 9)),
    ],
    ids=str,
)
def test_only_keys_that_a_query_sees_count_as_memory_read(shape):
    inputs = shape.inputs(torch.float32)
    inputs.v.requires_grad_()
    (d_v,) = torch.autograd.grad(by_oracle(inputs, inputs.q)[0].sum(), inputs.v)
    assert shape.elements_touched == 2 * inputs.q.numel() + 2 * d_v.count_nonzero()


def test_a_shape_of_ones_own():
    text = "2,8/2,16x300,72,causal,window=9"
    assert parse_shape(text.upper().replace(",", ", ")) == Shape(
        text, 2, 8, 2, 16, 300, 72, True, 9
    )
    assert parse_shape("1,4,100,64").description == "1,4/4,100x100,64"


@pytest.mark.parametrize("extra", [[], ["--backward"]])
def test_json_has_the_provider_the_peers_and_the_limits(bench, extra):
    status, out, progress = bench(
        "--shape", "1,4/2,40,16,causal", "--dtype", "bf16", "--json", *extra
    )
    report = json.loads(out)
    (result,) = report["results"]
    assert (status, report["version"], report["backward"]) == (0, 1, bool(extra))
    assert [entry["name"] for entry in result["providers"]] == ["cpu"]
    assert all(entry["seconds"] > 0 for entry in result["providers"] + result["peers"])
    assert result["limit_seconds"] >= result["operations"] / result["peak_flops"]
    assert "timing bfloat16" in progress


def test_the_limit_of_a_window_leaves_out_the_rest_of_the_cache(bench, monkeypatch):
    monkeypatch.setattr(contest, "PEERS", PEERS[:1])
    _, out, _ = bench("--shape", "1,1,1x5000,8,window=10", "--dtype", "fp32", "--json")
    (result,) = json.loads(out)["results"]
    rows = 1 + 10 + 10 + 1  # of q, k, v and the output
    floors = (result["operations"] / result["peak_flops"], rows * 8 * 4 / result["bandwidth"])
    assert result["limit_seconds"] == pytest.approx(max(floors), abs=0, rel=1e-9)


def test_a_missing_or_wrong_peer_is_named_and_not_timed(bench, monkeypatch):
    absent = Peer("absent", "no_such_package", PEERS[0].prepare)
    wrong = Peer("liar", "torch", lambda call: lambda: call.q)
    monkeypatch.setattr(contest, "PEERS", (PEERS[0], absent, wrong))
    status, out, _ = bench("--shape", "tiny", "--dtype", "fp32")
    assert status == 0
    assert "absent is missing" in out
    assert "liar, tiny, float32: wrong output" in out


def test_on_a_gpu_every_installed_provider_is_timed_beside_its_bare_self(monkeypatch, request):
    def short_of_memory(function, given):
        if given["q"].shape[1] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return attend(function, given)

    request.addfinalizer(choice.forget)
    doubles.install_as(monkeypatch, "fa3-vllm")
    fa2 = doubles.install_as(monkeypatch, "fa2-standalone")
    attend, fa2._attend = fa2._attend, short_of_memory
    doubles.pretend(monkeypatch, H100)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", lambda size, device: torch.ones(size))
        found = machine.checked_backends(None, "cuda")
    packages = ["fa2-vllm", "fa3-vllm", "fa4-vllm", "fa2-standalone"]
    assert found == ["auto", *packages, *(name for name in found if name.startswith("torch-"))]
    assert len(found) == 1 + len(packages) + 5
    *timed, failed = (
        contest.Bench(packages).contest(parse_shape("2,4/2,30,16"), "float16").providers
    )
    assert all(entry.seconds > 0 and entry.bare_seconds > 0 for entry in timed)
    assert (failed.seconds, failed.problem) == (
        None,
        "failed: OutOfMemoryError: CUDA out of memory",
    )


def test_a_provider_that_refuses_every_shape_fails_the_run(bench):
    status, out, _ = bench("--shape", "1,1,4,2000", "--dtype", "fp32")
    assert status == 1
    assert "head size 2000" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "huge"], "neither one of dit"),
        (["--shape", "1,3/2,8,8"], "no multiple"),
        (["--shape", "9999,64,999999,128"], "the limit is 2**31"),
        (["--dtype", "int8"], "--dtype must be"),
        (["--device", "toaster"], "--device 'toaster'"),
        (["--backend", "cpuu"], "did you mean 'cpu'"),
        (["--case", "huge"], "matches none of the cases: dit; unet"),
        (["--models", "--case", "huge"], "matches none of the cases: flux-4096"),
        (["--output", "no/such/folder/file"], "results cannot be written"),
        (["--growth", "--shape", "dit"], "--growth"),
        (["--overhead", "--backend", "cpu"], "--overhead"),
    ],
)
def test_wrong_usage_exits_2_without_a_traceback(bench, arguments, message):
    status, _, error = bench(*arguments)
    assert status == 2
    assert message in error


def test_auto_names_the_provider_that_ran_beside_the_stock_call(bench, monkeypatch):
    monkeypatch.setattr(contest, "PEERS", PEERS[:1])
    _, out, _ = bench("--shape", "1,4/2,1x40,16", "--dtype", "fp32", "--backend", "auto", "--json")
    (result,) = json.loads(out)["results"]
    plan = hotshoe.explain(torch.ones(1, 1, 4, 16), *torch.ones(2, 1, 40, 2, 16), backend="auto")
    assert [(it["name"], it["provider"]) for it in result["providers"]] == [("auto", plan.provider)]
    assert result["stock_seconds"] >= result["peers"][0]["seconds"]  # the best of its arrangements


def test_each_result_is_written_before_the_next_shape_is_timed(bench, monkeypatch, tmp_path):
    def watched(self, shape, dtype):
        written.append([result.case for result in read_runs(output)[0].results])
        return measure(self, shape, dtype)

    output, written, measure = tmp_path / "results.jsonl", [], contest.Bench.contest
    monkeypatch.setattr(contest.Bench, "contest", watched)
    monkeypatch.setattr(contest, "PEERS", PEERS[:1])
    shapes = ["--shape", "tiny", "--shape", "dit", "--shape", "1,1,4,2000"]
    cases = ["--case", "TINY", "--case", "1,*,2000"]
    _, _, progress = bench(*shapes, *cases, "--dtype", "fp32", "--output", str(output))
    assert written == [[], ["tiny, float32"]]
    timed, refused = (result.finding for result in read_runs(output)[0].results)
    assert (timed.status, refused.status) == ("passed", "refused")
    assert timed.data["seconds"] > 0
    assert "bench, cpu, tiny, float32: passed" in progress


def test_growth_reports_time_and_memory(bench, monkeypatch):
    monkeypatch.setattr(growth, "_LENGTHS", (20, 200))
    monkeypatch.setattr(growth, "SHAPES", growth.SHAPES[:1])
    status, out, _ = bench("--growth", "--dtype", "bf16", "--json")
    (found,) = json.loads(out)["growth"]
    assert (status, found["kv_bytes"]) == (0, [20 * 1024, 200 * 1024])
    assert found["time_over_work"] == pytest.approx(found["seconds"][1] / found["seconds"][0] / 100)


@pytest.mark.parametrize("name", SHORT_SHAPES)
def test_a_short_shape_agrees_with_stock(bench, monkeypatch, name):
    monkeypatch.setattr(contest, "PEERS", PEERS[:1])
    status, out, _ = bench("--shape", name, "--dtype", "fp32", "--json")
    (result,) = json.loads(out)["results"]
    assert status == 0
    assert all(it["seconds"] > 0 for it in (*result["providers"], *result["peers"]))


def test_overhead_is_timed_around_the_stub(bench):
    with hotshoe.record() as log:
        status, out, _ = bench("--overhead", "--dtype", "fp32", "--json")
    found = json.loads(out)["overhead"]
    assert (status, [it["shape"] for it in found]) == (0, ["short", "short-lse", "short-pack"])
    assert "import:hotshoe.bench.stub" in {it.provider for it in log.receipts}
    assert stub.answer is None


@pytest.mark.parametrize(
    ("extra", "option"),
    [("dropout=0.25", "dropout_p"), ("alibi", "alibi_slopes"), ("pages=3", "page_size")],
)
def test_a_feature_is_timed_beside_the_same_call_without_it(bench, extra, option):
    with hotshoe.record() as log:
        code, out, _ = bench("--shape", f"2,4/2,5x13,8,causal,{extra}", "--dtype", "fp32", "--json")
    (result,) = json.loads(out)["results"]
    assert (code, result["peers"][0]["problem"]) == (0, None)
    assert min(result["providers"][0][it] for it in ("seconds", "plain_seconds")) > 0
    assert {option in it.options for it in log.receipts if it.provider == "cpu"} == {False, True}


def test_an_eighth_of_the_blocks_is_visible_and_counts_as_work():
    shape = parse_shape("2,4/2,64x128,8,blocks=8")
    inputs = shape.inputs(torch.float32)
    visible = inputs.options["block_mask"].visible
    assert (visible.shape, visible.sum(-1).unique().tolist()) == ((2, 4, 8, 16), [2])
    assert len(visible.flatten(0, 2).unique(dim=0)) > 32
    pairs = by_oracle(inputs, inputs.q * 0)[1].exp().sum()
    assert shape.operations == 4 * 8 * round(pairs.item()) == shape.plain.operations / 8
    assert parse_shape("blocks-128-32k").description == "1,2/2,32768x32768,128,blocks=128"


@pytest.mark.parametrize("extra", [pytest.param([], marks=pytest.mark.slow), ["--backward"]])
def test_blocks_are_timed_beside_the_dense_call_and_flex(bench, monkeypatch, extra):
    monkeypatch.setattr(contest, "PEERS", PEERS[:1])
    monkeypatch.setattr(contest, "_CHECKED_QUERIES", 40)
    with hotshoe.record() as log:
        code, out, _ = bench("--shape", "1,4/2,300,16,blocks=32", "--dtype=fp32", "--json", *extra)
    (result,) = json.loads(out)["results"]
    assert (code, result["peers"][0]["problem"]) == (0, None)
    assert min(result["providers"][0][it] for it in ("seconds", "plain_seconds")) > 0
    assert result["flex"] is None if extra else result["flex"]["seconds"] > 0
    ran = {it.options.get("block_mask") for it in log.receipts if it.provider == "cpu"}
    assert ran == {None, (32, 32)}


@pytest.mark.parametrize("shape", ["prefill,blocks=64", "packed,blocks=8", "1,1,99999,8,blocks=1"])
def test_blocks_are_refused_where_they_cannot_be_timed(bench, shape):
    code, _, error = bench("--shape", shape)
    assert (code, "blocks" in error) == (2, True)


@pytest.mark.parametrize(
    "arguments",
    [
        ("--shape", "holes,pages=16"),
        ("--shape", "tiny,dropout=0.1,pages=16"),
        ("--shape", "tiny,pages=16", "--backward"),
        ("--shape", "tiny,pages=16", "--distributed"),
    ],
)
def test_pages_are_refused_where_they_cannot_be_timed(bench, arguments):
    code, _, error = bench(*arguments)
    assert (code, "page" in error) == (2, True)


@needs_int8
def test_an_approximate_provider_has_its_error_beside_its_speed(bench, monkeypatch):
    both = ("--backend", "cpu", "--backend", "cpu-int8", "--dtype", "fp32")
    status, out, _ = bench(*both, "--shape", "1,2,256,64", "--shape", "1,2,1x256,64", "--json")
    prefill, decoding = (it["providers"] for it in json.loads(out)["results"])
    assert [it["approximate"] for it in prefill + decoding] == [False, True, False, False]
    assert (status, prefill[0]["error"] < 1e-5 < 1e-3 < prefill[1]["error"] < 0.025) == (0, True)
    assert {"error", "exact"} <= {*bench(*both, "--shape", "1,2,256,64")[1].split()}
    monkeypatch.setattr(contest, "_error", lambda found, expected: 0.2)
    status, out, _ = bench(*both, "--shape", "1,2,256,64")
    assert (status, "wrong output: its error is 20.0%" in out) == (1, True)
