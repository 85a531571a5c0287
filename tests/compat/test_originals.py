"""The stand-in against the real FlashAttention sources, and under the packages built on them."""

import ast
import importlib
import importlib.util
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lanes
import real_packages
from hotshoe import compat
from hotshoe.core import stand_in

pytestmark = pytest.mark.slow

# The original binds these to an autograd function's `apply`.
APPLIED = {
    "index_first_axis": "IndexFirstAxis",
    "index_first_axis_residual": "IndexFirstAxisResidual",
    "index_put_first_axis": "IndexPutFirstAxis",
}


def written_in(file):
    """The parameters of each function and method, as text. Nothing is imported."""
    found = {}
    for node in ast.parse(file.read_text(encoding="utf-8")).body:
        is_class = isinstance(node, ast.ClassDef)
        for function in node.body if is_class else [node]:
            if isinstance(function, ast.FunctionDef):
                for parameter in function.args.args:
                    parameter.annotation = None
                name = f"{node.name}.{function.name}" if is_class else function.name
                found[name] = ast.unparse(function.args)
    for name, function in APPLIED.items():
        if f"{function}.forward" in found:
            found[name] = found[f"{function}.forward"].removeprefix("ctx, ")
    if "SwiGLUFunction.forward" in found:  # Its kernels are C++ in strings.
        found |= dict(swiglu_fwd="x, y", swiglu_bwd="x, y, g")
    return found


def offered_by(module):
    private = [it for it in vars(module) if it.startswith(("_flash_", "_wrapped_", "_get_"))]
    for name in (*module.__all__, *private):
        item = getattr(module, name)
        if inspect.isclass(item):
            yield from (it for it in vars(item).values() if inspect.isfunction(it))
        else:
            yield item


def test_every_signature_equals_the_originals():
    source = real_packages.fa2_source() / "flash_attn"
    fa2 = written_in(source / "flash_attn_interface.py")
    fa3 = written_in(lanes.overlay("fa3-fwd", "fa3-fwd==0.0.3") / "fa3_fwd_interface.py")
    compared = set()
    for generation, names in stand_in.MODULES.items():
        for source_name in filter(None, names.values()):
            module = importlib.import_module(f"hotshoe.compat.{source_name}")
            for function in offered_by(module) if hasattr(module, "__all__") else ():
                file = function.__module__.removeprefix("hotshoe.compat.").replace(".", "/")
                originals = fa3 if generation == "fa3" else written_in(source.parent / f"{file}.py")
                parameters = inspect.signature(function).parameters.values()
                ours = ", ".join(str(it.replace(annotation=it.empty)) for it in parameters)
                assert ours == originals[function.__qualname__], function
                compared.add(function)
    assert len(compared) == 83
    public = {name for name in (*fa2, *fa3) if name.startswith("flash_attn_")}
    assert public <= {function.__name__ for function in compared}


@pytest.fixture
def both(own_imports, monkeypatch):
    """One of the real modules, and ours. Its rotary layer gets our kernel for its Triton one."""
    monkeypatch.syspath_prepend(lanes.overlay("einops", "einops"))
    compat.install()

    def load(name):
        file = real_packages.fa2_source() / f"{name.replace('.', '/')}.py"
        spec = importlib.util.spec_from_file_location("original", file)
        spec.loader.exec_module(original := importlib.util.module_from_spec(spec))
        return original, importlib.import_module(name)

    return load


def test_padding_equals_the_originals(both):
    states, mask = torch.randn(4, 9, 2, 3), (torch.rand(4, 9) > 0.4).int()
    lengths = torch.nn.functional.pad(torch.randint(1, 4, (4, 3)), (0, 6))

    def results(module):
        unpadded = module.unpad_input(states, mask, (1 - mask) * mask.flip(0))
        return (
            unpadded,
            module.pad_input(*unpadded[:2], 4, 9),
            module.unpad_input_for_concatenated_sequences(states, lengths),
            module.index_first_axis_residual(states, torch.tensor([2, 0])),
            module.rearrange(states, "b s ... -> (b s) ..."),
        )

    torch.testing.assert_close(*map(results, both("flash_attn.bert_padding")), atol=0, rtol=0)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("scale_base", [None, 64])
def test_rotary_layers_equal_the_originals(both, interleaved, scale_base):
    qkv = torch.randn(2, 7, 3, 4, 16)

    def results(module):
        layer = module.RotaryEmbedding(12, 500, interleaved, scale_base)
        return (
            layer(qkv.clone(), seqlen_offset=3),
            layer(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), seqlen_offset=20),
            layer(qkv.flatten(2, 3).clone(), num_heads_q=8) if scale_base is None else None,
            module.apply_rotary_emb_torch(
                qkv[:, :, 0], layer._cos_cached[:7], layer._sin_cached[:7], interleaved
            ),
            dict(layer.named_buffers()),
        )

    torch.testing.assert_close(*map(results, both("flash_attn.layers.rotary")))


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has no wheel for it")
def test_the_norm_and_the_loss_equal_the_originals_kernels():
    # That interpreter needs a NumPy that still takes an array of one value for an integer.
    triton = lanes.overlay("triton-interpreter", "triton==3.5.1", "numpy==2.2.6")
    script = Path(__file__).with_name("triton_kernels.py")
    environment = os.environ | dict(PYTHONPATH=str(triton), TRITON_INTERPRET="1")
    subprocess.run(
        [sys.executable, script, real_packages.fa2_source()], env=environment, check=True
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.parametrize(("package", "ranks"), [("ring_flash_attn", 2), ("yunchang", 4)])
def test_ring_attention_packages_run_on_the_cpu(package, ranks):
    packages = lanes.overlay("ring-attention", "ring-flash-attn==0.1.8", "yunchang==0.6.4")
    path = os.pathsep.join(map(str, (packages, lanes.ROOT / "tests")))
    script = Path(__file__).with_name("ring_ranks.py")
    command = ["-m", "hotshoe", "run", "--json", "--backend", "cpu", script, package, str(ranks)]
    done = subprocess.run(
        [sys.executable, *command],
        env=os.environ | dict(PYTHONPATH=path, GLOO_SOCKET_IFNAME="lo"),
        stderr=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    receipts = json.loads(done.stderr.splitlines()[-1])["receipts"]
    assert {it["provider"] for it in receipts} == {"cpu"}
    assert any(it["options"].get("external_backward") for it in receipts)
