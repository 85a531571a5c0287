"""The fused norms, MLPs, activations and loss, against their formulas in float64."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import hotshoe
from hotshoe.compat.flash_attn.losses.cross_entropy import CrossEntropyLoss
from hotshoe.compat.flash_attn.ops import activations, fused_dense, layer_norm, rms_norm
from hotshoe.compat.flash_attn.ops.triton import layer_norm as triton
from hotshoe.compat.flash_attn.ops.triton.cross_entropy import cross_entropy_loss

SHAPE, EPS = (3, 5, 16), 0.3  # So large an epsilon shows if it is dropped.
KINDS = pytest.mark.parametrize(("module", "kind"), [(layer_norm, "layer"), (rms_norm, "rms")])


def leaves(*shapes):
    return [torch.randn(it, dtype=torch.float64, requires_grad=True) for it in shapes]


def norm(x, weight, bias, kind):
    if kind == "layer":
        x = x - x.sum(-1, keepdim=True) / x.shape[-1]
    x = x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + EPS) ** 0.5 * weight
    return x if bias is None else x + bias


def gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = dict(gelu_approx=gelu, relu=lambda x: x * (x > 0), sqrelu=lambda x: x * x * (x > 0))


def assert_same(results, expected, inputs):
    """Compare values, and the gradients of one random projection of them all."""
    torch.testing.assert_close(list(results), list(expected))
    directions = [torch.randn_like(it) for it in expected]
    gradients = (
        torch.autograd.grad(it, inputs, directions, retain_graph=True) for it in (results, expected)
    )
    torch.testing.assert_close(*gradients)


@KINDS
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_dropout_add_norm(module, kind, p):
    inputs = x, residual, weight, bias, rows, columns = leaves(SHAPE, SHAPE, 16, 16, (3, 5), 16)
    function = getattr(module, f"dropout_add_{kind}_norm")
    *results, kept = function(x, residual, weight, bias, p, EPS, rows, columns, True, False, True)
    assert kept.dtype == torch.uint8
    assert abs(kept.double().mean() - (1 - p)) <= p / 2
    total = x * rows[..., None] * kept / (1 - p) * columns + residual
    assert_same(results, (norm(total, weight, bias, kind), total), inputs)


@KINDS
def test_a_subset_of_rows(module, kind):
    inputs = x, residual, weight, bias, columns = leaves((2, 5, 16), SHAPE, 16, 16, 16)
    numbers, none = torch.arange(1, 11, dtype=torch.int32).view(2, 5), torch.zeros(1, 5).int()
    subsets = torch.cat([numbers[:1], none, numbers[1:]]), torch.cat([none, numbers.flip(0)])
    function = getattr(module, f"dropout_add_{kind}_norm_subset")
    *results, kept = function(
        x, residual, weight, bias, 0.25, EPS, columns, *subsets, 1.5, 10, True, False, True
    )
    first, last = x * 1.5 * kept / 0.75 * columns
    total = residual + torch.stack([first, 0 * first, last])
    assert_same(results, (norm(total, weight, bias, kind)[[2, 1]], total), inputs)
    whole = function(residual, None, weight, bias, 0.0, EPS)
    torch.testing.assert_close(whole, norm(residual, weight, bias, kind))


@KINDS
def test_a_parallel_residual(module, kind):
    inputs = x0, x1, residual, *affine = leaves(SHAPE, SHAPE, SHAPE, 16, 16, 16, 16)
    function = getattr(module, f"dropout_add_{kind}_norm_parallel_residual")
    *results, kept0, kept1 = function(*inputs, 0.25, EPS, True, False, True)
    assert not torch.equal(kept0, kept1)
    total = (x0 * kept0 + x1 * kept1) / 0.75 + residual
    assert_same(
        results, (norm(total, *affine[:2], kind), norm(total, *affine[2:], kind), total), inputs
    )
    alone = function(x0, None, None, *affine[:2], None, None, 0.0, EPS)
    torch.testing.assert_close(alone, (norm(x0, *affine[:2], kind), None))


def test_a_weight_may_span_dimensions():
    x, weight = leaves(SHAPE, (5, 16))
    expected = norm(x.flatten(1), weight.flatten(), None, "rms").view(SHAPE)
    torch.testing.assert_close(rms_norm.rms_norm(x, weight, EPS), expected)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("centered", [False, True])
def test_the_triton_norms(kind, centered):
    inputs = x, weight, bias, residual, x1, weight1, bias1 = leaves(
        SHAPE, 16, 16, SHAPE, SHAPE, 16, 16
    )
    function = getattr(triton, f"{kind}_norm_fn")
    options = dict(eps=EPS, prenorm=True, zero_centered_weight=centered, return_dropout_mask=True)
    *results, kept, kept1 = function(*inputs, dropout_p=0.25, **options)
    total = (x * kept + x1 * kept1) / 0.75 + residual
    norms = norm(total, weight + centered, bias, kind), norm(total, weight1 + centered, bias1, kind)
    assert_same(results, (*norms, total), inputs)

    (rows,) = leaves((3, 5))
    *results, kept, kept1 = function(x, weight, None, rowscale=rows, **options)
    assert kept is kept1 is None
    total = x * rows[..., None]
    assert_same(results, (norm(total, weight + centered, None, kind), total), [x, weight, rows])


def test_results_may_overwrite_the_inputs():
    inputs = x, weight, residual = leaves(SHAPE, 16, SHAPE)
    for given in (residual, None):
        out, total = x.clone(), residual.clone()
        results = triton.rms_norm_fn(
            out, weight, None, None if given is None else total, eps=EPS, prenorm=True,
            out=out, residual_out=total,
        )  # fmt: skip
        assert [id(it) for it in results] == [id(out), id(total)]
        expected = x + (0 * residual if given is None else residual)
        assert_same(results, (norm(expected, weight, None, "rms"), expected), inputs)


def test_a_norm_and_a_linear_layer():
    inputs = x, weight, bias, matrix, offset, residual = leaves(SHAPE, 16, 16, (7, 16), 7, SHAPE)
    results = triton.layer_norm_linear_fn(*inputs, EPS, prenorm=True, is_rms_norm=True)
    total = x + residual
    assert_same(results, (norm(total, weight, bias, "rms") @ matrix.T + offset, total), inputs)
    with torch.autocast("cpu"):
        assert triton.layer_norm_linear_fn(*(it.float() for it in inputs)).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_rounded_once_and_keeps_its_dtypes(dtype, autocast):
    x, weight = (torch.randn(SHAPE) * 300).to(dtype), torch.randn(16)  # Its squares overflow.
    cases = [(None, False, dtype), (None, True, torch.float32), (x.flip(0), True, dtype)]
    for residual, in_fp32, sum_dtype in [*cases, (x.float(), False, torch.float32)]:
        total = x.double() + (0 if residual is None else residual.double())
        expected = norm(total, weight, None, "rms").to(dtype), total.to(sum_dtype)
        options = dict(prenorm=True, residual_in_fp32=in_fp32)
        with torch.autocast("cpu", enabled=autocast):
            both = (
                triton.rms_norm_fn(x, weight, None, residual, eps=EPS, **options),
                rms_norm.dropout_add_rms_norm(x, residual, weight, None, 0.0, EPS, **options),
            )
        torch.testing.assert_close(both, (expected, expected), atol=0, rtol=torch.finfo(dtype).eps)
    assert triton.rms_norm_fn(x, weight, None, out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize(
    ("make", "kind", "keys"),
    [
        (lambda: layer_norm.DropoutAddLayerNorm(16, p=0.5, eps=EPS), "layer", ["weight", "bias"]),
        (lambda: rms_norm.DropoutAddRMSNorm(16, p=0.5, eps=EPS), "rms", ["weight"]),
        (lambda: triton.RMSNorm(16, EPS, 0.5, zero_centered_weight=True), "rms", ["weight"]),
    ],
)
def test_norm_modules_start_as_plain_norms_and_drop_only_in_training(make, kind, keys):
    layer, (x, residual) = make(), torch.randn(2, *SHAPE)
    assert list(layer.state_dict()) == keys
    assert not torch.equal(layer(x), layer(x))
    torch.testing.assert_close(layer.eval()(x, residual), norm(x + residual, 1, None, kind))
    torch.testing.assert_close(rms_norm.RMSNorm(16, EPS)(x), norm(x, 1, None, "rms"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", [lambda it: it, torch.jit.script])
def test_activations_and_their_derivatives(wrap):
    x, y, bias, g = leaves((5, 16), (5, 16), 16, (5, 16))
    for forward, backward, formula, inputs in [
        ("fast_gelu_impl", "gelu_bwd", gelu, [x]),
        ("bias_gelu_impl", "bias_gelu_back", lambda y, bias: gelu(y + bias), [y, bias]),
        ("sqrelu_fwd", "sqrelu_bwd", ACTIVATIONS["sqrelu"], [x]),
        ("swiglu", "swiglu_bwd", lambda x, y: x * y / (1 + (-x).exp()), [x, y]),
    ]:
        expected = formula(*inputs)
        assert_same([wrap(getattr(activations, forward))(*inputs)], [expected], inputs)
        arguments = (*inputs, g) if forward == "swiglu" else (g, *inputs)
        found, gradients = (
            wrap(getattr(activations, backward))(*arguments),
            torch.autograd.grad(expected, inputs, g),
        )
        torch.testing.assert_close(found, gradients if len(inputs) > 1 else gradients[0])
    assert activations.relu_bwd(torch.ones(3), torch.tensor([-1.0, 0, 1])).tolist() == [0, 1, 1]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_mlp_is_the_same_at_each_level_and_saves_less(activation):
    inputs = x, weight1, weight2, bias1, bias2 = leaves(SHAPE, (24, 16), (7, 24), 24, 7)
    expected = ACTIVATIONS[activation](x @ weight1.T + bias1) @ weight2.T + bias2
    saved = []
    for options in (*(dict(checkpoint_lvl=n) for n in range(3)), dict(save_pre_act=False)):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it, sizes=sizes: sizes.append(it.numel()) or it, lambda it: it
        ):
            results = fused_dense.fused_mlp_func(
                *inputs, activation, return_residual=True, **options
            )
        assert_same(results, (expected, x), inputs)
        saved.append(sum(sizes))
    assert saved[0] > saved[1] > saved[2] == saved[3]


def test_dense_modules_have_the_parameters_of_linear_layers():
    x, mlp = torch.randn(SHAPE), fused_dense.FusedMLP(16, bias1=False)
    shapes = {name: tuple(it.shape) for name, it in mlp.state_dict().items()}
    assert shapes == {"fc1.weight": (64, 16), "fc2.weight": (16, 64), "fc2.bias": (16,)}
    torch.testing.assert_close(mlp(x), mlp.fc2(gelu(mlp.fc1(x))))
    dense = fused_dense.FusedDense(16, 7, return_residual=True)
    torch.testing.assert_close(dense(x), (x @ dense.weight.T + dense.bias, x))


def losses(logits, labels, smoothing, scale, z_scale):
    z_losses = z_scale * (logits * scale).exp().sum(1).log() ** 2 * (labels != 3)
    options = dict(ignore_index=3, reduction="none", label_smoothing=smoothing)
    return functional.cross_entropy(logits * scale, labels, **options) + z_losses, z_losses


LABELS = torch.tensor([0, 3, 11, 5, 6, 3])


@pytest.mark.parametrize("settings", list(itertools.product([0.0, 0.2], [1.0, 0.7], [0.0, 0.1])))
@pytest.mark.parametrize("has_lse", [False, True])
def test_cross_entropy(settings, has_lse):
    (logits,) = leaves((6, 12))
    before, lse = logits.detach().clone(), logits.logsumexp(1) if has_lse else None
    expected = losses(logits, LABELS, *settings)
    for reduction, reduce in dict(none=lambda it: it, sum=sum, mean=lambda it: sum(it) / 4).items():
        layer = CrossEntropyLoss(3, reduction, *settings, inplace_backward=True, return_z_loss=True)
        loss, z_loss = layer(logits, LABELS, lse)
        assert_same([loss], [reduce(expected[0])], [logits])
        torch.testing.assert_close(z_loss, reduce(expected[1]))
        assert not z_loss.requires_grad
    assert torch.equal(logits, before)


def test_a_loss_is_float32_and_takes_masked_logits_and_a_given_lse():
    logits = torch.randn(6, 12).bfloat16().index_fill(1, torch.tensor(1), -torch.inf)
    expected = functional.cross_entropy(logits.double(), LABELS).float()
    torch.testing.assert_close(CrossEntropyLoss()(logits, LABELS.int()), expected)
    lse = logits.float().logsumexp(1) + 2
    torch.testing.assert_close(CrossEntropyLoss()(logits, LABELS, lse), expected + 2)


def test_they_compile_whole():
    layers = triton.RMSNorm(16), fused_dense.FusedMLP(16, checkpoint_lvl=1), rms_norm.RMSNorm(16)
    model, x = torch.nn.Sequential(*layers), torch.randn(6, 16, requires_grad=True)

    def loss(x):
        return CrossEntropyLoss(label_smoothing=0.1)(activations.swiglu(model(x), x), LABELS)

    assert_same([torch.compile(loss, fullgraph=True, backend="aot_eager")(x)], [loss(x)], [x])


X, W, ROWS = torch.ones(6, 16), torch.ones(16), torch.arange(6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rms_norm.rms_norm(X, torch.ones(32), EPS), "weight has 32 values"),
        (lambda: rms_norm.rms_norm(X.int(), W, EPS), "x0 must be a float tensor"),
        (lambda: rms_norm.rms_norm(X, W, None), "epsilon must be a number"),
        (lambda: layer_norm.layer_norm(X, W, W[:1], EPS), r"bias must have shape \(16,\)"),
        (lambda: rms_norm.dropout_add_rms_norm(X, W, W, None, 0, EPS), "residual must have"),
        (lambda: rms_norm.dropout_add_rms_norm(X, X, W, None, 1, EPS), "dropout_p must be"),
        (lambda: rms_norm.dropout_add_rms_norm(X, X, W, None, 0, EPS, W), "each of 6 rows"),
        (lambda: rms_norm.dropout_add_rms_norm_subset(X, X, W, W, 0, EPS, W, ROWS), "go together"),
        (
            lambda: rms_norm.dropout_add_rms_norm_subset(X, X, W, W, 0, EPS, W, ROWS, ROWS, 1, 4),
            "out_subset must hold numbers from 0 to 4",
        ),
        (lambda: triton.layer_norm_fn(X, W, W, bias1=W), "needs weight1"),
        (lambda: triton.layer_norm_fn(X, W, W, x1=X, rowscale=ROWS), "cannot be combined"),
        (
            lambda: triton.layer_norm_fn(X, W, W, out=X, out_dtype=torch.half),
            "out is torch.float32",
        ),
        (lambda: triton.layer_norm_fn(X, None, None), "weight must be a torch.Tensor"),
        (lambda: fused_dense.FusedMLP(16, activation="gelu"), "activation must be one of"),
        (lambda: fused_dense.fused_mlp_func(X, X, X, checkpoint_lvl=3), "checkpoint_lvl must"),
        (lambda: fused_dense.ParallelFusedMLP(16), "needs a process_group"),
        (lambda: CrossEntropyLoss(reduction="batchmean"), "reduction must be"),
        (lambda: cross_entropy_loss(X, ROWS - 1), "each label must be"),
        (lambda: cross_entropy_loss(X, ROWS + 11), "each label must be"),
        (lambda: cross_entropy_loss(X, ROWS.float()), "labels must be integers"),
        (lambda: cross_entropy_loss(X[None], ROWS), r"logits must be \(rows, classes\)"),
        (lambda: cross_entropy_loss(X, ROWS, logit_scale=0), "logit_scale above 0"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(hotshoe.InputError, match=message):
        call()


def parallel_layers(group, sequence_parallel):
    """Every rank has the same seed, so each works out the whole answer too."""
    rank = dist.get_rank(group)
    inputs = x, weight1, bias1, weight2, bias2, direction = leaves(
        (6, 8), (7, 8), 7, (8, 7), 8, (6, 8)
    )
    expected = gelu(x @ weight1.T + bias1) @ weight2.T + bias2
    dx, d_weight1, d_bias1, d_weight2, d_bias2 = torch.autograd.grad(
        expected, inputs[:5], direction
    )
    own = (slice(0, 3), slice(3, 5), slice(5, 7))[rank]
    rows = slice(2 * rank, 2 * rank + 2) if sequence_parallel else slice(None)
    mlp = fused_dense.ParallelFusedMLP(
        8, 7, process_group=group, sequence_parallel=sequence_parallel, dtype=torch.float64
    )
    count = 4 if rank == 0 else 3  # Only the first rank has the last bias.
    values = [weight1[own], bias1[own], weight2[:, own], bias2][:count]
    mlp.load_state_dict(dict(zip(mlp.state_dict(), values, strict=True)))
    part = x[rows]
    for out in (mlp(part), mlp.fc2(gelu(mlp.fc1(part)))):
        torch.testing.assert_close(out, expected[rows])
        found = torch.autograd.grad(out, [part, *mlp.parameters()], direction[rows])
        wanted = [dx[rows], d_weight1[own], d_bias1[own], d_weight2[:, own], d_bias2]
        torch.testing.assert_close(list(found), wanted[: count + 1])


def parallel_loss(group):
    rank, (logits, direction) = dist.get_rank(group), leaves((6, 12), 6)
    own = slice(4 * rank, 4 * rank + 4)
    for settings in ((0.2, 0.7, 0.1), (0.0, 1.0, 0.0)):
        part, expected = logits[:, own], losses(logits, LABELS, *settings)
        found = cross_entropy_loss(part, LABELS, part.logsumexp(1), *settings, 3, False, group)
        torch.testing.assert_close(found, expected)
        (gradient,) = torch.autograd.grad(expected[0], logits, direction)
        torch.testing.assert_close(
            torch.autograd.grad(found[0], part, direction)[0], gradient[:, own]
        )
    with pytest.raises(hotshoe.InputError, match="equally many classes"):
        cross_entropy_loss(logits[:, : 4 + rank], LABELS, process_group=group)


def test_tensor_parallelism_equals_one_process(processes):
    processes.run(3, parallel_layers, True)
    processes.run(3, parallel_layers, False)
    processes.run(3, parallel_loss)
