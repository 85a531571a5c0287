"""`hotshoe._torch` owns torch's private names, and the loss of one stops only what needs it."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hotshoe
import oracle
from comparing import assert_matches, codes, tensors
from hotshoe import _torch
from hotshoe.selection import choice, recomputation

PACKAGE = Path(hotshoe.__file__).parent
# Private attributes of torch's modules, tensors, nodes and ops, which no `torch.` announces.
ATTRIBUTES = {
    *("_modules", "_forward_pre_hooks", "_forward_hooks", "_parameters", "_buffers", "_orig_mod"),
    *("_is_zerotensor", "_sequence_nr", "_opoverload", "_init_fn", "_dynamo_marked_constant"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        (alias.asname or alias.name.partition(".")[0]): f"{prefix}{alias.name}"
        for node in nodes
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for prefix in [f"{node.module}." if isinstance(node, ast.ImportFrom) else ""]
        for alias in node.names
        if f"{prefix}{alias.name}".partition(".")[0] == "torch"
    }
    yield from (path for path in imported.values() if any(map(is_private, path.split("."))))
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            is_of_torch = node.attr in ATTRIBUTES and not path.startswith("self.")
            if is_of_torch or path.partition(".")[0] in imported:
                yield path


def test_no_other_module_names_one():
    others = (path for path in PACKAGE.rglob("*.py") if path.name != "_torch.py")
    found = {path.name: list(private_names(path.read_text())) for path in others}
    assert {name: names for name, names in found.items() if names} == {}
    assert list(private_names("import torch\ntorch._C.x; m._modules")) == ["m._modules", "torch._C"]


@pytest.mark.parametrize("name", _torch._NAMES)
def test_this_torch_has_each(name):
    if name.startswith("cuda_") and not torch.backends.cuda.is_built():
        pytest.skip("this build of torch has no CUDA")
    assert pkgutil.resolve_name(_torch._NAMES[name].path) is not None


@pytest.fixture
def drop(monkeypatch):
    def dropped(name):
        getattr(_torch, name)  # so that the real one comes back afterwards
        monkeypatch.delattr(_torch, name)
        monkeypatch.setitem(_torch._NAMES, name, _torch._NAMES[name]._replace(path="torch:_gone"))

    monkeypatch.setattr(recomputation, "_timelines", {})
    choice.forget()
    yield dropped
    choice.forget()


@pytest.mark.parametrize("name", _torch._NAMES)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_plain_call_needs_none(drop, name, backend):
    drop(name)
    q, k, v = tensors()
    with hotshoe.record() as log:
        out = hotshoe.attention(q, k, v, causal=True, backend=backend)
    torch.testing.assert_close(out, oracle.dense(q, k, v, causal=True)[0].float())
    assert [(it.provider, it.calls) for it in log.receipts] == [(backend, 1)]


def test_a_zero_tensor_is_found_without_its_private_test(drop):
    drop("is_zero_tensor")
    q, k, v = tensors()
    assert not hotshoe.attention(q, k, torch._efficientzerotensor(v.shape), backend="cpu").any()


def use():
    with hotshoe.use("cpu"):
        pass


@pytest.mark.parametrize(
    ("name", "feature", "said"),
    [
        ("current_backward_pass", use, "hotshoe.use"),
        ("cpu_flash_attention", lambda: hotshoe.attention(*tensors(), backend="torch-flash"), ""),
        ("jit_trace", lambda: hotshoe.attention(*tensors(), backend="torch-sdpa"), "first-use"),
        (
            "set_forward_grad_enabled",
            lambda: hotshoe.attention(*(it.requires_grad_() for it in tensors()), backend="cpu"),
            "gradients",
        ),
    ],
)
def test_the_feature_that_needs_one_says_so(drop, name, feature, said):
    drop(name)
    with pytest.raises(hotshoe.UnavailableError, match=rf"no torch\._gone.*{said}") as caught:
        feature()
    assert codes(caught) == {"torch-interface-changed"}


def test_importing_hotshoes_calls_needs_none():
    code = """
from hotshoe import _torch
_torch._NAMES.update({name: it._replace(path="torch:_gone") for name, it in _torch._NAMES.items()})
from hotshoe import attention, compat, distributed, merge, scaled_dot_product_attention, use
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", _torch._NAMES)
def test_a_checked_provider_fails_only_for_a_name_that_says_so(drop, name):
    needed_for = _torch._NAMES[name].needed_for
    is_needed = "first-use check" in needed_for or name == "cpu_flash_attention"
    drop(name)
    try:
        assert_matches("torch-flash", *tensors())
    except hotshoe.UnavailableError:
        assert is_needed
