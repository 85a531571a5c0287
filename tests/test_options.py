"""One table of options drives everything between the public signatures and the providers."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import hotshoe
import hotshoe.distributed
from hotshoe.core import call
from hotshoe.core.options import FEATURES, OPTIONS, features
from hotshoe.providers.registry import PROVIDERS

DENSE_ONLY = {"key_mask", "mask", "block_mask"}


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {it.name for it in parameters if it.kind is it.KEYWORD_ONLY}


def test_the_public_calls_offer_the_tables_options_and_no_others():
    lengths = {"max_seqlen_q", "max_seqlen_k"}
    assert keywords(hotshoe.attention) == {*OPTIONS, "backend"}
    assert keywords(hotshoe.explain) == {*OPTIONS, *lengths, "block_table", "seqlens_k", "backend"}
    for_pages = {*OPTIONS, *lengths, "cu_seqlens_q", "backend"} - {*DENSE_ONLY, "dropout_p"}
    assert keywords(hotshoe.paged_attention) == for_pages
    assert keywords(hotshoe.varlen_attention) == {*OPTIONS, *lengths, "backend"} - DENSE_ONLY


@pytest.mark.parametrize(
    ("function", "module", "receiver"),
    [
        (hotshoe.attention, "hotshoe.api", "dispatch.attend"),
        (hotshoe.varlen_attention, "hotshoe.api", "dispatch.attend"),
        (hotshoe.paged_attention, "hotshoe.api", "checked_call"),
        (hotshoe.explain, "hotshoe.api", "checked_call"),
        (hotshoe.distributed.ring_attention, "hotshoe.distributed.api", "functools.partial"),
        (hotshoe.distributed.ulysses_attention, "hotshoe.distributed.api", "functools.partial"),
    ],
)
def test_a_public_call_passes_on_every_option_under_its_own_name(function, module, receiver):
    given = {name: object() for name in keywords(function) & OPTIONS.keys()}
    inputs = [None] * {hotshoe.varlen_attention: 4, hotshoe.paged_attention: 5}.get(function, 3)
    with (
        mock.patch(f"{module}.{receiver}", side_effect=InterruptedError) as received,
        pytest.raises(InterruptedError),
    ):
        function(*inputs, **given)
    assert received.call_args.kwargs == given


def test_the_ops_keep_the_schemas_that_saved_programs_hold():
    released = (
        "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? mask, Tensor? key_mask, "
        "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
        "bool causal, float? scale, int left, int right, float softcap, bool deterministic, "
        "str kernel"
    )
    results = "Tensor out, Tensor lse, Tensor d_out, Tensor d_lse, bool for_mask, "
    for name, before in (("attention", ""), ("attention_backward", results)):
        schema = getattr(torch.ops.hotshoe, name).default._schema
        assert str(schema).startswith(f"hotshoe::{name}({before}{released}")
        later = schema.arguments[(before + released).count(",") + 1 :]
        assert all(argument.has_default_value() for argument in later)


def test_each_option_has_the_place_in_the_op_that_its_row_gives():
    arguments = torch.ops.hotshoe.attention.default._schema.arguments
    for option in OPTIONS.values():
        assert option.schema.split()[1].startswith(arguments[option.place].name)


def test_a_misspelt_feature_or_option_is_an_error():
    with pytest.raises(ValueError, match="no feature 'sink'"):
        features("sink")
    with pytest.raises(KeyError, match="sink"):
        call.checked_call(*torch.zeros(3, 1, 2, 1, 8), sink=None)
    assert all(it.capabilities.features <= FEATURES.keys() for it in PROVIDERS.values())


# What docs/architecture.md walks through: (file, before this text, add this text).
NEW_OPTION = [
    (
        "core/options.py",
        ")\n\n# What a call asks for",
        '    Option("gain", 1.0, "checked_number", 26, "float gain=1.0",\n'
        '           (Feature("gain", "gain={r.gain}"),), sample=2.0),\n',
    ),
    ("api.py", "    causal: bool = False,\n", "    gain: float = 1.0,\n"),
    ("api.py", "causal=causal,", "gain=gain, "),
    ("providers/reference.py", "packed gqa", "gain "),
    ("providers/reference.py", "call.scale()", "call.gain * "),
]
USE_OF_IT = """
import sys, types, torch, hotshoe, oracle
from hotshoe.providers.registry import PROVIDERS

q, k, v = (torch.randn(2, 5, 2, 8, requires_grad=True) for _ in "qkv")
expected = oracle.dense(q, k, v, softmax_scale=3 * 8**-0.5)[0].float()

class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return hotshoe.attention(q, k, v, gain=3, backend="reference")

compiled = torch.compile(Model(), fullgraph=True, backend="aot_eager")
for model in (Model(), compiled, torch.export.export(Model(), (q, k, v)).module()):
    with hotshoe.record() as log:
        out = model(q, k, v)
    torch.testing.assert_close(out, expected)
    gradients = (torch.autograd.grad(it.sum(), q, retain_graph=True) for it in (out, expected))
    torch.testing.assert_close(*gradients)
    assert [(it.provider, it.options["gain"]) for it in log.receipts] == [("reference", 3)]

request = hotshoe.explain(q, k, v, gain=3, backend="reference")._request
host = hotshoe.core.host.Host()
for name, provider in PROVIDERS.items():
    codes = [it.code for it in provider.capabilities.unsupported_reasons(request, host)]
    assert ("unsupported-gain" in codes) == (name != "reference"), name

sys.modules["takes_all"] = types.SimpleNamespace(flash_attn_func=lambda q, k, v, **any: q)
for name in ("cpu", "torch-sdpa", "import:takes_all"):
    (reason,) = hotshoe.explain(q, k, v, gain=3, backend=name).reasons
    assert (reason.code, "gain=3.0" in reason.message) == ("unsupported-gain", True)
"""


def test_a_new_option_takes_a_row_the_signatures_and_its_provider(tmp_path):
    package = tmp_path / "hotshoe"
    shutil.copytree(Path(hotshoe.__file__).parent, package)
    shutil.copy(hotshoe.providers.cpu._extension().__file__, package)
    for name, place, added in NEW_OPTION:
        source = (package / name).read_text()
        assert place in source
        (package / name).write_text(source.replace(place, added + place))
    # Without `site`, no editable install can put the real package first.
    path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    command = [sys.executable, "-S", "-c", USE_OF_IT]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)
