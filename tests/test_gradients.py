import pytest
import torch

import hotshoe
import oracle
from cases import (
    DTYPES,
    ENGINES,
    Case,
    assert_accurate_gradients,
    assert_close,
    assert_weights_sum_to_one,
    engine,
    gradients,
    random_case,
    widened,
    with_large_scores,
)
from hotshoe.core.call import checked_call
from hotshoe.selection.dispatch import run_backward

every_engine = pytest.mark.parametrize("name", ENGINES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_calls_over_all_options(dtype):
    first = 5000 + 1000 * DTYPES.index(dtype)
    for seed in range(first, first + 120):
        assert_accurate_gradients(random_case(seed, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_head_size_and_many_chunks(dtype):
    for length, size in ((140, 1024), (900, 24)):
        tensors = [torch.randn(1, length, heads, size).to(dtype) for heads in (2, 1, 1)]
        assert_accurate_gradients(Case(*tensors, options=dict(window_size=(500, 30))))


@every_engine
def test_hidden_keys_and_empty_rows_get_zero_gradients_even_beside_nan(name):
    q, k, v = (torch.randn(2, 70, 2, 16) for _ in range(3))
    key_mask = torch.arange(70) >= torch.tensor([[0], [30]])
    options = dict(key_mask=key_mask, causal=True, softcap=4.0)
    padding = ~key_mask[:, :, None, None]
    clean = Case(q, k, v, options=options)
    dirty = Case(*(t.masked_fill(padding, torch.nan) for t in (q, k, v)), options=options)
    with engine(name):
        expected, found = (gradients(case, case.run) for case in (clean, dirty))
    assert all(map(torch.equal, found, expected))
    assert not any(gradient[1, :30].any() for gradient in found)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sinks", [None, torch.tensor([-1.0, 0.0, 1.0, 3.0])])
@pytest.mark.parametrize("shape", [(13, 11), (2, 1, 1, 11), (1, 4, 13, 11), (2, 4, 13, 1), (1, 1)])
def test_a_float_mask_gets_its_gradient_however_it_broadcasts(shape, sinks, dtype):
    q, k, v = (torch.randn(2, *it, 64).to(dtype) for it in ((13, 4), (11, 2), (11, 2)))
    options = dict(mask=torch.randn(shape).to(dtype), sinks=sinks, causal=True, softcap=2.0)
    assert_accurate_gradients(Case(q, k, v, options=options))


@pytest.mark.parametrize("provider", ["cpu", "reference"])
def test_backward_from_a_merged_result_gives_each_part_its_share(provider):
    """What ring attention does: every block of keys sees the `out` and `lse` of all keys."""
    q, k, v = (torch.randn(2, 50, 2, 16, requires_grad=True) for _ in range(3))
    out, lse = oracle.dense(q, k, v)
    d_out = torch.randn(out.shape)
    expected = torch.autograd.grad(out, (q, k, v), d_out.double())
    with hotshoe.record() as log:
        parts = [
            run_backward(
                checked_call(q, k[:, keys], v[:, keys]), provider, out.float(), lse.float(), d_out
            )
            for keys in (slice(20), slice(20, None))
        ]
    (receipt,) = log.receipts
    assert (receipt.provider, receipt.calls) == (provider, 2)
    assert receipt.options == {"gradients": True, "external_backward": True}
    dk, dv = (torch.cat([part[n] for part in parts], 1) for n in (1, 2))
    assert_close((parts[0].q + parts[1].q, dk, dv), expected)


def test_backward_from_a_result_is_refused_by_a_provider_without_one():
    q = torch.randn(1, 5, 2, 8)
    out, lse = hotshoe.attention(q, q, q, return_lse=True)
    refusal = pytest.raises(hotshoe.UnsupportedError, match="unsupported-external-backward")
    with hotshoe.use("torch-sdpa"), refusal:
        run_backward(checked_call(q, q, q), None, out, lse, q)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights_sum_to_one_in_random_calls_with_large_scores(dtype):
    for seed in range(9000, 9060):
        assert_weights_sum_to_one(with_large_scores(random_case(seed, dtype), seed))


def test_random_calls_with_large_scores_that_float32_holds_exactly():
    """Small integers and powers of two make every score exact, so the oracle's bounds hold."""
    for seed in range(9100, 9160):
        case = random_case(seed, torch.float32)
        case.options.pop("softcap", None)
        case.options |= dict(softmax_scale=0.25)
        if "mask" in case.options and case.options["mask"].is_floating_point():
            case.options["mask"] = case.options["mask"].round()
        if "alibi_slopes" in case.options:
            case.options["alibi_slopes"] = case.options["alibi_slopes"].mul(8).round() / 8
        case.q, case.k = case.q.round(), case.k.round()
        case.q[..., 0] = case.k[..., 0] = 1024
        twin = widened(case)
        _, _, exact_dv, *_ = gradients(twin, twin.expected)
        for name in ENGINES:
            with engine(name):
                _, _, dv, *_ = gradients(case, case.run)
            assert_close(dv, exact_dv, 2e-5, f"{name}, {case}")


@pytest.mark.parametrize("isa", ENGINES[1:])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (5, 2000), (13, 300), (40, 2000)])
def test_backward_has_the_very_weights_of_the_forward_pass(isa, dtype, queries, keys):
    """Two large channels cancel, so LSE is small while a score's rounding depends on its order."""
    q, k = torch.randn(1, queries, 1, 72), torch.randn(1, keys, 1, 72)
    q[..., 3] = q[..., 70] = 3000.0
    k[..., 3] = 3000 + 100 * torch.randn(1, keys, 1)
    k[..., 70] = -k[..., 3]
    v = torch.eye(keys)[None, :, None, -32:].to(dtype).requires_grad_()  # `out` holds the weights
    with engine(isa):
        out = hotshoe.attention(q.to(dtype), k.to(dtype), v)
        (dv,) = torch.autograd.grad(out.sum(), v)
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(
        dv[0, -32:, 0, 0].float(), out[0, :, 0].float().sum(0), rtol=tolerance, atol=1e-6
    )


@every_engine
def test_a_row_that_a_huge_finite_mask_hides_wholly_has_even_weights(name):
    q, k, v = (torch.randn(1, 40, 2, 16, requires_grad=True) for _ in range(3))
    with engine(name):
        out = hotshoe.attention(q, k, v, mask=torch.full((40, 1), torch.finfo().min))
        (dv,) = torch.autograd.grad(out.sum(), v)
    assert_close(dv, torch.ones_like(v))


def sdpa(q, k, v, causal):
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=causal
    ).transpose(1, 2)


def loss_curve(attend, autocast):
    """A one-layer model learns to repeat the token before the last, which takes attention."""
    torch.manual_seed(0)
    words, places = torch.nn.Embedding(16, 32), torch.nn.Embedding(24, 32)
    project, read = torch.nn.Linear(32, 96), torch.nn.Linear(32, 16)
    optimizer = torch.optim.Adam(
        torch.nn.ModuleList([words, places, project, read]).parameters(), 1e-2
    )
    losses = []
    for tokens in torch.randint(16, (80, 16, 24)):
        with torch.autocast("cpu", enabled=autocast):
            q, k, v = project(words(tokens) + places.weight).unflatten(-1, (3, 2, 16)).unbind(2)
            logits = read(attend(q, k, v, causal=True).flatten(2))
        loss = torch.nn.functional.cross_entropy(logits[:, 1:].float().mT, tokens[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-4), (True, 2e-2)])
def test_a_small_model_trains_to_the_same_curve_as_with_sdpa(autocast, tolerance):
    with hotshoe.use("cpu"):
        found = loss_curve(hotshoe.attention, autocast)
    assert found[-1] < found[0] / 10
    assert_close(found, loss_curve(sdpa, autocast), tolerance)
