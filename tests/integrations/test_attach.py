"""`attach` itself, on plain torch models."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import doubles
import hotshoe
import models
from comparing import codes
from machines import H100

KERNELS = {"torch": functional.scaled_dot_product_attention}


def helper(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    def __init__(self, head_dim=8):
        super().__init__()
        self.head_dim = head_dim
        self.qkv = nn.Linear(16, 6 * head_dim)
        self.out = nn.Linear(2 * head_dim, 16)

    def heads(self, x):
        return self.qkv(x).view(*x.shape[:2], 3, 2, self.head_dim).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return x + self.out(self.attend(*self.heads(x)).transpose(1, 2).flatten(2))


class Direct(Block):
    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(query=q, key=k, value=v, scale=2.0)


class ThroughHelper(Block):
    def attend(self, q, k, v):
        return helper(q, k, v)


class ThroughAttribute(Block):
    def __init__(self):
        super().__init__()
        self.attend = functools.partial(functional.scaled_dot_product_attention, scale=2.0)


class ThroughTable(Block):
    def attend(self, q, k, v):
        return KERNELS["torch"](q, k, v)


class ThroughOperator(Block):
    def attend(self, q, k, v):
        return torch.ops.aten.scaled_dot_product_attention(q, k, v)


class ThroughHotshoe(Block):
    def attend(self, q, k, v):
        return hotshoe.scaled_dot_product_attention(q, k, v)


class Unreadable(Block):
    def attend(self, q, k, v):
        return getattr(functional, "_".join(["scaled", "dot", "product", "attention"]))(q, k, v)


class ByHand(Block):
    def attend(self, q, k, v):
        return (q @ k.mT).softmax(-1) @ v


class Switchable(Block):
    fused = True

    def attend(self, q, k, v):
        return helper(q, k, v) if self.fused else (q @ k.mT).softmax(-1) @ v


class Router(nn.Module):
    """A softmax and a product that are no attention."""

    def forward(self, x):
        return x.softmax(-1) @ torch.eye(16)


X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


def ran(model, *inputs, **options):
    """The output, and the provider of each module."""
    with hotshoe.record() as log:
        out = model(*(inputs or [X]), **options)
    return out, {receipt.module: receipt.provider for receipt in log.receipts}


def state(model):
    return [
        {name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(module).items()}
        for module in model.modules()
    ]


def test_sdpa_calls_are_routed_however_the_module_reaches_them():
    ways = [Direct, ThroughHelper, ThroughAttribute, ThroughTable, ThroughOperator, ThroughHotshoe]
    model = nn.Sequential(*(way() for way in ways), Unreadable(), Router())
    stock = model(X)
    with hotshoe.attach(model, "reference") as attachment, hotshoe.record() as log:
        out, providers = ran(model)
    torch.testing.assert_close(out, stock)
    assert providers == dict.fromkeys([*"012345", ""], "reference")
    assert sum(receipt.calls for receipt in log.receipts) == 7
    assert attachment.function_mode == tuple("012345")


def test_an_exported_model_is_routed_and_a_scripted_one_refused():
    model = nn.Sequential(Direct())
    exported = torch.export.export(model, (X,)).module()
    with hotshoe.attach(exported, "cpu"):
        out, providers = ran(exported)
    torch.testing.assert_close(out, model(X))
    assert providers == {"": "cpu"}
    with pytest.raises(hotshoe.UnsupportedError, match="is TorchScript"):
        hotshoe.attach(nn.Sequential(Direct(), torch.jit.trace(model, X)), "cpu")


def test_a_module_that_takes_another_kernel_at_run_time_raises():
    class TwoKernels(Block):
        fused = False

        def attend(self, q, k, v):
            if self.fused:
                return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]
            return helper(q, k, v)

    model = TwoKernels()
    with hotshoe.attach(model, "cpu"):
        assert ran(model)[1] == {"": "cpu"}
        model.fused = True
        with pytest.raises(hotshoe.UnsupportedError, match="ran without calling torch's SDPA"):
            model(X)


def test_attention_by_hand_on_another_modules_projections_is_out_of_reach():
    class Borrower(nn.Module):
        def forward(self, x, block):
            q, k, v = block.qkv(x).chunk(3, -1)
            return (q @ k.mT).softmax(-1) @ v

    with pytest.raises(hotshoe.UnsupportedError, match="Borrower computes its softmax itself"):
        hotshoe.attach(nn.ModuleList([Direct(), Borrower()]), "cpu")


def test_a_providers_own_call_of_sdpa_is_not_routed_again():
    class Explicit(Block):
        def attend(self, q, k, v):
            return hotshoe.scaled_dot_product_attention(q, k, v, backend="torch-sdpa")

    model = nn.Sequential(Direct(), Explicit())
    with hotshoe.attach(model, {"": "cpu", "0": "torch-sdpa"}), hotshoe.record() as log:
        model(X)
    assert [(r.module, r.provider, r.calls) for r in log.receipts] == [
        ("0", "torch-sdpa", 1),
        (None, "torch-sdpa", 1),
    ]


def test_a_method_that_is_called_directly_is_routed_too():
    model = Direct()
    with hotshoe.attach(model, "cpu"):
        assert ran(model.attend, *model.heads(X))[1] == ran(model.forward)[1] == {"": "cpu"}
        assert list(inspect.signature(model.forward).parameters) == ["x"]


def test_detach_restores_everything_and_may_be_repeated():
    model = nn.Sequential(Direct(), nn.TransformerEncoderLayer(16, 2, 16, 0.0))
    before = state(model)
    attachment = hotshoe.attach(model, "cpu")
    assert repr(attachment) == "<Attachment: 2 attention modules on cpu>"
    attachment.detach()
    attachment.detach()
    assert state(model) == before


def test_the_backend_in_force_is_captured_and_another_model_stays_stock():
    model, other = Direct(), Direct()
    with hotshoe.use("reference"):
        hotshoe.attach(model)
    with hotshoe.use("cpu"):
        assert ran(model)[1] == {"": "reference"}
        assert ran(other)[1] == {}


def test_another_thread_is_served_too():
    model, found = Direct(), []
    with hotshoe.attach(model, "cpu"):
        thread = threading.Thread(target=lambda: found.append(ran(model)[1]))
        thread.start()
        thread.join()
    assert found == [{"": "cpu"}]


def test_an_error_inside_the_model_leaves_no_mode_behind():
    model = Direct()
    with hotshoe.attach(model, "cpu"):
        with pytest.raises(RuntimeError):
            model(torch.zeros(2, 5, 3))
        assert ran(Direct())[1] == {}


def test_the_provider_loads_at_once():
    model = Direct()
    before = state(model)
    with pytest.raises(hotshoe.UnavailableError):
        hotshoe.attach(model, "import:a_package_that_is_not_installed")
    assert state(model) == before


def test_the_longest_path_decides_between_backends_and_skip():
    model = nn.Sequential(Direct(), nn.Sequential(Direct(), Direct(), Direct()), Unreadable())
    stock = model(X)
    backends = {"": "cpu", "1.0": ["reference", "cpu"]}
    with hotshoe.attach(model, backends, skip=["1", "2"]) as attachment:
        out, providers = ran(model)
    torch.testing.assert_close(out, stock)
    assert providers == {"0": "cpu", "1.0": "reference"}
    assert attachment.backends == {"0": "cpu", "1.0": "reference,cpu"}
    assert attachment.skipped == ("1.1", "1.2")


def test_a_module_out_of_reach_stops_everything_and_the_printed_fix_works():
    model = nn.Sequential(Direct(), nn.Sequential(ByHand(), ByHand()))
    before = state(model)
    with pytest.raises(hotshoe.UnsupportedError, match=r"1\.0 and 1 more: ByHand") as caught:
        hotshoe.attach(model, "cpu")
    assert "skip=['1']" in caught.value.reasons[0].fix
    assert state(model) == before
    with hotshoe.attach(model, "cpu", skip=["1"]):
        assert ran(model)[1] == {"0": "cpu"}


def test_a_head_size_past_the_limit_stops_everything():
    model = nn.Sequential(Direct(), Direct(head_dim=1032))
    with pytest.raises(hotshoe.UnsupportedError, match="head size 1032") as caught:
        hotshoe.attach(model, "cpu")
    assert codes(caught) == {"unsupported-head-dim"}
    assert "backend={'': 'cpu', '1': 'auto'}, or skip=['1']" in str(caught.value)
    with hotshoe.attach(model, "cpu,reference"):
        assert ran(model)[1] == {"0": "cpu", "1": "reference"}


def test_a_module_that_takes_its_own_path_at_run_time_raises():
    model = nn.Sequential(Switchable())
    with hotshoe.attach(model, "cpu"):
        model(X)
        model[0].fused = False
        with pytest.raises(hotshoe.UnsupportedError, match="ran without calling torch's SDPA"):
            model(X)


def test_a_model_without_attention_is_refused():
    with pytest.raises(hotshoe.UnsupportedError, match="found no attention in Sequential"):
        hotshoe.attach(nn.Sequential(nn.Linear(2, 2), Router()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(model="a model's name"), "torch.nn.Module or a pipeline"),
        (dict(backend="cpuu"), "unknown backend 'cpuu'"),
        (dict(backend=3), "backend must be a name"),
        (dict(backend={"encodr": "cpu"}), r"'encodr'.*\['encoder'"),
        (dict(backend={1: "cpu"}), "by their paths"),
        (dict(skip=["decodr"]), r"skip names 'decodr'.*\['decoder'"),
        (dict(skip=None), "skip must be a list"),
        (dict(skip=["encoder", "decoder"]), "leaves no attention module"),
        (dict(backend={"encoder": "cpu"}, skip="encoder"), "both backend and skip"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    model = nn.ModuleDict(dict(encoder=Direct(), decoder=Direct()))
    with pytest.raises(hotshoe.InputError, match=message):
        hotshoe.attach(**{"model": model, **arguments})


def test_attachments_nest():
    model = nn.Sequential(Direct())
    before = state(model)
    outer = hotshoe.attach(model, "cpu")
    with hotshoe.attach(model, "reference"):
        assert ran(model)[1] == {"0": "reference"}
        with pytest.raises(hotshoe.InputError, match="detach that one first"):
            outer.detach()
    assert ran(model)[1] == {"0": "cpu"}
    outer.detach()
    assert state(model) == before


def test_a_wrapper_that_another_library_adds_outlives_the_attachment():
    model, entered = Direct(), []
    with hotshoe.attach(model, "cpu"):
        inner = model.forward
        model.forward = lambda x: entered.append(1) or inner(x)
        assert ran(model)[1] == {"": "cpu"}
    assert ran(model)[1] == {}
    assert len(entered) == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_attached_and_uses_its_own_weights(clone):
    model = nn.Sequential(Direct())
    with hotshoe.attach(model, "cpu"):
        twin = clone(model)
    nn.init.zeros_(twin[0].out.weight)
    out, providers = ran(twin)
    torch.testing.assert_close(out, X + twin[0].out.bias)
    assert providers == {"0": "cpu"}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both"])
def test_multi_head_attention(need_weights, batch_first, masks):
    model = nn.MultiheadAttention(16, 2, batch_first=batch_first).eval()
    x = X if batch_first else X.transpose(0, 1)
    options = dict(need_weights=need_weights)
    if masks in ("padding", "both"):
        options["key_padding_mask"] = torch.arange(5) >= torch.tensor([[5], [2]])
    if masks in ("causal", "both"):
        options.update(attn_mask=torch.ones(5, 5, dtype=torch.bool).triu(1), is_causal=True)
    with torch.no_grad():  # where torch would take its fused path
        stock = model(x, x, x, **options)
        with hotshoe.attach(model, "cpu"):
            out, providers = ran(model, x, x, x, **options)
    torch.testing.assert_close(out, stock)
    assert providers == {"": "cpu"}


def test_multi_head_attentions_padding_reaches_a_flash_attention_shaped_provider(monkeypatch):
    backend = doubles.install(monkeypatch, "flash", doubles.build())
    model = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    stock = model(X, src_key_padding_mask=padding)
    with hotshoe.attach(model, backend):
        out, providers = ran(model, src_key_padding_mask=padding)
    torch.testing.assert_close(out, stock)
    assert providers == {"self_attn": backend}


@pytest.mark.parametrize("training", [False, True])
def test_torchs_transformer_does_not_slip_onto_its_fused_path(training):
    model = nn.Transformer(16, 2, 2, 1, 16, dropout=0.0, batch_first=True).train(training)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    options = dict(src_key_padding_mask=padding, memory_key_padding_mask=padding)
    stock = model(X, X, **options)
    with torch.set_grad_enabled(training), hotshoe.attach(model, "cpu"):
        out, providers = ran(model, X, X, **options)
        assert len(ran(model.encoder, src_key_padding_mask=padding)[1]) == 2
    torch.testing.assert_close(out, stock)
    assert list(providers.values()) == ["cpu"] * 4
    if training:
        weight, d_out = model.encoder.layers[0].self_attn.in_proj_weight, torch.randn_like(out)
        torch.testing.assert_close(*(torch.autograd.grad(y, weight, d_out) for y in (out, stock)))


def test_attaching_a_plain_model_imports_no_host():
    script = (
        "import sys, torch, hotshoe; hotshoe.attach(torch.nn.MultiheadAttention(8, 2), 'cpu');"
        "assert not {'transformers', 'diffusers', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_refusal_in_a_model_has_a_fix_for_the_models_user(monkeypatch, is_compiled):
    decoder = models.decoder()
    doubles.install_as(monkeypatch, "fa2-vllm")
    doubles.pretend(monkeypatch, H100)
    hotshoe.attach(decoder.model, "fa2-vllm")
    if is_compiled:
        decoder.model.compile(backend="eager")
    with pytest.raises(hotshoe.UnsupportedError, match="unsupported-dtype") as caught:
        decoder.run()
    assert caught.value.reasons[0].fix.startswith("load the model in bfloat16")
    assert caught.value.summary.startswith("in model.layers.0.self_attn, ") != is_compiled
