"""Every composition of torch's transforms is right, or is refused in hotshoe's own words."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import doubles
import hotshoe
import oracle
from cases import assert_close
from comparing import codes, tensors
from hotshoe.selection import choice

PROVIDERS = ("cpu", "reference", "torch-flash", "torch-sdpa", "import:vendor")


@pytest.fixture(autouse=True)
def _vendor(monkeypatch):
    doubles.install(monkeypatch, "vendor", doubles.build())
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def loss(f):
    return lambda x: f(x).square().sum()


def stacked(x):
    return torch.stack([x, x.sin(), 2 * x])


def backward_of_vmap(f, x):
    x = stacked(x).requires_grad_()
    return torch.autograd.grad(f(x).square().sum(), x)


def dual_input(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def dual_gradient(f, x):
    out = f(x := x.clone().requires_grad_())
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(out, x, forward_ad.make_dual(out.detach(), out.cos()))
        return forward_ad.unpack_dual(gradient).tangent


def double_backward(f, x):
    (first,) = torch.autograd.grad(loss(f)(x := x.clone().requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(first.square().sum() + x.sum(), x)


def backward_of_grad(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(grad(loss(f))(x).square().sum() + x.sum(), x)


FIRST_ORDER = {
    "grad": lambda f, x: grad(loss(f))(x),
    "vjp": lambda f, x: vjp(f, x)[1](x.cos()),
    "jacrev": lambda f, x: jacrev(f)(x),
    "vmap": lambda f, x: vmap(f, in_dims=2)(stacked(x).movedim(0, 2)),
    "vmap(vmap)": lambda f, x: vmap(vmap(f))(stacked(stacked(x))),
    "vmap(grad)": lambda f, x: vmap(grad(loss(f)))(stacked(x)),
    "grad(vmap)": lambda f, x: grad(loss(vmap(f)))(stacked(x)),
    "backward(vmap)": lambda f, x: backward_of_vmap(vmap(f), x),
    "grad(functionalize)": lambda f, x: grad(loss(functionalize(f)))(x),
    "jvp beside it": lambda f, x: jvp(lambda scale: f(x) * scale, (x,), (x.cos(),)),
    "compile(grad)": lambda f, x: compiled(grad(loss(f)))(x),
    "compile(vmap)": lambda f, x: compiled(vmap(f))(stacked(x)),
    "backward(compile(vmap))": lambda f, x: backward_of_vmap(compiled(vmap(f)), x),
}
HIGHER = {
    "dual input": (dual_input, "forward"),
    "dual gradient": (dual_gradient, "forward"),
    "jvp": (lambda f, x: jvp(f, (x,), (x.cos(),)), "forward"),
    "jacfwd": (lambda f, x: jacfwd(f)(x), "forward"),
    "jvp(vmap)": (lambda f, x: jvp(vmap(f), (stacked(x),), (stacked(x).cos(),)), "forward"),
    "jvp(functionalize)": (lambda f, x: jvp(functionalize(f), (x,), (x.cos(),)), "forward"),
    "outer jvp(jvp)": (
        lambda f, x: jvp(lambda a: jvp(lambda s: f(a) * s, (x,), (x,))[1], (x,), (x.cos(),)),
        "forward",
    ),
    "outer jvp(grad)": (
        lambda f, x: jvp(lambda a: grad(lambda s: (f(a) * s).sum())(x), (x,), (x.cos(),)),
        "forward",
    ),
    "grad(jvp)": (lambda f, x: grad(loss(lambda a: jvp(f, (a,), (x,))[1]))(x), "forward"),
    "hessian": (lambda f, x: hessian(loss(f))(x), "forward"),
    "compile(jvp)": (lambda f, x: compiled(lambda a: jvp(f, (a,), (a.cos(),)))(x), "forward"),
    "compile(jacfwd)": (lambda f, x: compiled(jacfwd(f))(x), "forward"),
    "double backward": (double_backward, "second"),
    "grad(grad)": (lambda f, x: grad(loss(grad(loss(f))))(x), "second"),
    "backward(grad)": (backward_of_grad, "second"),
    "compile(grad(grad))": (lambda f, x: compiled(grad(loss(grad(loss(f)))))(x), "second"),
}


def self_attention(backend):
    """hotshoe's, the oracle's, and an input. The first query of the last item sees no key."""
    options = dict(causal=True, key_mask=torch.tensor([[True] * 3, [False, True, True]]))

    def ours(x):
        return hotshoe.attention(x, x[:, :, :1].sin(), x[:, :, 1:], backend=backend, **options)

    def exact(x):
        return oracle.dense(x, x[:, :, :1].sin(), x[:, :, 1:], **options)[0].to(x.dtype)

    return ours, exact, torch.randn(2, 3, 2, 4)


def assert_right(transform, backend):
    ours, exact, x = self_attention(backend)
    with hotshoe.record() as log:
        found = transform(ours, x)
    assert {receipt.provider for receipt in log.receipts} == {backend}
    with torch.compiler.set_stance("force_eager"):
        assert_close(found, transform(exact, x), 1e-4)


@pytest.mark.parametrize("backend", PROVIDERS)
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_reverse_mode_and_vmap_work_on_every_provider(name, backend):
    assert_right(FIRST_ORDER[name], backend)


@pytest.mark.parametrize("name", HIGHER)
def test_reference_has_forward_mode_and_second_derivatives(name):
    assert_right(HIGHER[name][0], "reference")


@pytest.mark.parametrize("name", ["jvp", "hessian", "double backward", "grad(grad)"])
def test_so_has_the_math_kernel_of_sdpa(name):
    with sdpa_kernel(SDPBackend.MATH):
        assert_right(HIGHER[name][0], "torch-sdpa")


@pytest.mark.parametrize("backend", [name for name in PROVIDERS if name != "reference"])
@pytest.mark.parametrize("name", HIGHER)
def test_the_others_refuse_them(name, backend):
    transform, kind = HIGHER[name]
    ours, _, x = self_attention(backend)
    with pytest.raises(hotshoe.UnsupportedError, match="backend='reference'") as caught:
        transform(ours, x)
    assert codes(caught) == {f"unsupported-{kind}-gradients"}


@pytest.mark.parametrize("packed", [False, True])
def test_references_derivatives_match_finite_differences_over_every_option(packed):
    shapes = ((5,), (4,)) if packed else ((2, 4), (2, 3))
    inputs = [*tensors(*shapes, heads=2, kv_heads=1, size=2), torch.randn(2), torch.randn(4, 3)]
    inputs = [tensor.double().requires_grad_() for tensor in inputs[: 4 if packed else 5]]
    options = dict(causal=True, softcap=2.0, return_lse=True, backend="reference")

    def f(q, k, v, sinks, mask=None):
        if packed:
            return hotshoe.varlen_attention(
                q, k, v, [0, 3, 3, 5], [0, 2, 3, 4], sinks=sinks, **options
            )
        return hotshoe.attention(q, k, v, sinks=sinks, mask=mask, **options)

    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("backend", PROVIDERS)
def test_per_sample_gradients_of_a_pack(backend):
    x = torch.randn(3, 7, 2, 4)

    def per_sample(attend):
        return vmap(grad(lambda x: attend(x, x.sin(), x, [0, 2, 7], causal=True)[0].sum()))(x)

    with hotshoe.use(backend), hotshoe.record() as log:
        found = per_sample(lambda *given, **options: [hotshoe.varlen_attention(*given, **options)])
    assert [receipt.provider for receipt in log.receipts] == [backend]
    assert_close(found, per_sample(oracle.packed))


@pytest.mark.parametrize("name", ["mask", "sinks"])
def test_a_mapped_input_that_needs_a_gradient_gets_it(name):
    inputs = tensors()
    values = torch.randn((3, 5, 9) if name == "mask" else (3, 4), requires_grad=True)
    with hotshoe.record() as log:
        found = vmap(lambda it: hotshoe.attention(*inputs, **{name: it}))(values)
    expected = torch.stack([oracle.dense(*inputs, **{name: it})[0] for it in values])
    assert_close(*(torch.autograd.grad(out.square().sum(), values) for out in (found, expected)))
    assert [it.provider for it in log.receipts] == ["cpu"]


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_or_is_refused_by_a_provider_without_one(wrap):
    inputs, masks = tensors(), torch.zeros(3, 5, 9, requires_grad=True)
    mapped = wrap(vmap(lambda mask: hotshoe.attention(*inputs, mask=mask, backend="torch-flash")))
    with pytest.raises(hotshoe.UnsupportedError) as caught:
        mapped(masks).sum().backward()
    assert codes(caught) == {"unsupported-mask-gradients"}


@pytest.mark.parametrize("backend", ["torch-flash", "import:vendor"])
def test_a_dropped_lse_gradient_is_refused_under_transforms_too(backend):
    q, k, v = tensors()

    def f(q):
        return hotshoe.attention(q, k, v, return_lse=True, backend=backend)

    assert_close(
        *(grad(lambda q, g=g: g(q)[0].sum())(q) for g in (f, lambda q: oracle.dense(q, k, v)))
    )
    for run in (
        grad(lambda q: f(q)[1].sum()),
        lambda q: backward_of_vmap(vmap(lambda q: f(q)[1]), q),
    ):
        with pytest.raises(hotshoe.UnsupportedError, match="unsupported-lse-gradients"):
            run(q)


@pytest.mark.parametrize("backend", ["torch-flash", "import:vendor"])
@pytest.mark.parametrize("wrap", [compiled, lambda f: f], ids=["compiled", "eager"])
def test_a_first_use_check_that_runs_inside_the_op(backend, wrap):
    choice.forget()
    x = torch.randn(2, 1, 3, 2, 4)
    found = wrap(grad(loss(vmap(lambda x: hotshoe.attention(x, x, x, backend=backend)))))(x)
    assert_close(found, grad(loss(vmap(lambda x: oracle.dense(x, x, x)[0])))(x))


def test_a_pack_can_be_functionalized():
    x, offsets = torch.randn(5, 2, 4), torch.tensor([0, 2, 5])
    found = functionalize(lambda x, offsets: hotshoe.varlen_attention(x, x, x, offsets))(x, offsets)
    assert_close(found, oracle.packed(x, x, x, offsets)[0])


def test_compiled_gradients_of_trainable_weights_are_not_refused_until_differentiated():
    ours, exact, x = self_attention("cpu")
    found = compiled(grad(loss(ours)))(x.requires_grad_())
    assert_close(found, grad(loss(exact))(x))
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-second-gradients"):
        found.sum().backward()


@pytest.mark.parametrize("name", ["softmax_scale", "softcap"])
def test_a_number_that_a_transform_varies_is_refused(name):
    inputs, number = tensors(), torch.tensor(0.5)

    def f(number):
        return hotshoe.attention(*inputs, backend="reference", **{name: number})

    def inner_jvp(outer):
        return jvp(lambda scale: f(outer) * scale, (number,), (number,))[1]

    for run in (
        lambda: dual_input(f, number),
        lambda: jvp(f, (number,), (number,)),
        lambda: jvp(inner_jvp, (number,), (number,)),
        lambda: grad(loss(f))(number),
        lambda: vmap(f)(stacked(number)),
    ):
        with pytest.raises(hotshoe.InputError, match=name):
            run()
    assert_close(inner_jvp(number), oracle.dense(*inputs, **{name: 0.5})[0] * 0.5)


@pytest.mark.parametrize("backend", PROVIDERS)
def test_offsets_and_key_masks_can_be_mapped_too(backend, capfd):
    x, offsets = torch.randn(2, 5, 2, 4), torch.tensor([[0, 2, 5], [0, 4, 5]])
    key_masks = torch.tensor([[[0, 1, 1, 1, 1]] * 2, [[1, 1, 0, 1, 0]] * 2])
    with hotshoe.use(backend):
        packs = vmap(lambda x, offsets: hotshoe.varlen_attention(x, x, x, offsets))(x, offsets)
        masked = vmap(lambda key_mask: hotshoe.attention(x, x, x, key_mask=key_mask))(key_masks)
        none = vmap(lambda x: hotshoe.varlen_attention(x, x, x, [0, 5]))(x[:0])
    assert_close(list(packs), [oracle.packed(*[x[n]] * 3, offsets[n])[0] for n in range(2)])
    assert_close(list(masked), [oracle.dense(x, x, x, key_mask=it)[0] for it in key_masks])
    assert (none.shape, capfd.readouterr().err) == ((0, 5, 2, 4), "")
