"""Run by test_patches.py, in a process that has attached nothing and imported no integration."""

import copy
import functools
import gc
import importlib
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import QwenImagePipeline
from diffusers.models.transformers import transformer_flux, transformer_qwenimage
from torch import nn
from torch._dynamo.testing import CompileCounter
from transformers import AttentionInterface, AutoConfig, AutoModel, PreTrainedModel, masking_utils

import hotshoe
import models
from hotshoe.integrations import drift

REPLACED = {
    "selection": (PreTrainedModel, "get_correct_attn_implementation"),
    "mask arguments": (masking_utils, "_preprocess_mask_arguments"),
    "flux": (transformer_flux, "dispatch_attention_fn"),
    "qwen": (transformer_qwenimage, "dispatch_attention_fn"),
    "pipeline": (QwenImagePipeline, "__call__"),
}
TRANSFORMERS = {"selection", "mask arguments", "attention names", "mask names"}
NEEDS = {
    models.decoder: {"module hook", *TRANSFORMERS},
    models.flux: {"module hook", "flux"},
    models.qwen_image: {"module hook", "qwen", "pipeline"},
}
CLONES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


def hosts():
    return {
        **{patch: vars(owner)[name] for patch, (owner, name) in REPLACED.items()},
        "module hook": list(nn.modules.module._global_module_registration_hooks.values()),
        "attention names": dict(AttentionInterface()),
        "mask names": dict(masking_utils.AttentionMaskInterface()),
    }


STOCK = hosts()


def patched():
    return {patch for patch, value in hosts().items() if value != STOCK[patch]}


def providers(fixture, model=None):
    with hotshoe.record() as log:
        fixture.run(model)
    return [receipt.provider for receipt in log.receipts]


def detach_another():
    hotshoe.attach(nn.MultiheadAttention(8, 2), "cpu").detach()


@pytest.fixture(autouse=True)
def _drop_the_models_of_earlier_tests():
    if patched():
        gc.collect()
        detach_another()
    assert patched() == set()


@pytest.mark.parametrize("build", NEEDS)
def test_detach_undoes_them_and_attach_makes_them_again(build):
    fixture = build()
    for _ in range(2):
        with hotshoe.attach(fixture.model, "cpu"):
            assert patched() == NEEDS[build]
            assert providers(fixture) == ["cpu"] * fixture.layers
        assert patched() == set()
        assert providers(fixture) == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_attachments_are_detached_in_any_order(order):
    builds = [models.decoder, models.decoder, models.flux]
    fixtures = [build() for build in builds]
    attachments = {n: hotshoe.attach(fixture.model, "cpu") for n, fixture in enumerate(fixtures)}
    for n in order:
        attachments.pop(n).detach()
        assert patched() == set().union(*(NEEDS[builds[left]] for left in attachments))
        assert [providers(fixtures[left]) for left in attachments] == [["cpu"] * 2] * len(
            attachments
        )


@pytest.mark.parametrize("build", NEEDS)
def test_a_model_keeps_them_without_its_attachment_until_it_is_collected(build):
    fixture = build()
    hotshoe.attach(fixture.model, "cpu")
    gc.collect()
    hotshoe.attach(fixture.model, "reference").detach()
    assert patched() == NEEDS[build]
    assert providers(fixture) == ["cpu"] * fixture.layers
    del fixture
    gc.collect()
    detach_another()
    assert patched() == set()


@pytest.mark.parametrize("build", NEEDS)
def test_an_attach_that_fails_half_way_leaves_none(build, monkeypatch):
    fixture, watch = build(), drift.watch_modules

    def interrupted(*arguments):
        watch(*arguments)
        assert patched() == NEEDS[build]
        raise KeyboardInterrupt

    monkeypatch.setattr(drift, "watch_modules", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hotshoe.attach(fixture.model, "cpu")
    assert patched() == set()
    assert providers(fixture) == []


@pytest.mark.parametrize("build", NEEDS)
@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_keeps_them(build, clone):
    fixture = build()
    with hotshoe.attach(fixture.model, "reference"):
        twin = clone(fixture.model)
    assert patched() == NEEDS[build]
    assert providers(fixture, twin) == ["reference"] * fixture.layers


@pytest.mark.parametrize("build", NEEDS)
def test_unpickling_makes_them_again(build):
    fixture = build()
    with hotshoe.attach(fixture.model, "reference"):
        pickled = pickle.dumps(fixture.model)
    assert patched() == set()
    twin = pickle.loads(pickled)
    assert patched() == NEEDS[build]
    assert providers(fixture, twin) == ["reference"] * fixture.layers


def test_a_copy_of_one_layer_keeps_what_it_needs():
    fixture = models.decoder()
    with hotshoe.attach(fixture.model, "cpu"):
        layer = copy.deepcopy(fixture.model.model.layers[0])
    fixture.model.model.layers[0] = layer
    assert providers(fixture) == ["cpu"]


def test_a_model_that_selected_the_name_in_the_meantime_keeps_it():
    with hotshoe.attach(models.decoder().model, "cpu"):
        fixture = models.decoder(implementation="hotshoe")
    with hotshoe.use("reference"), hotshoe.record() as log:
        fixture.run()
    assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == [("reference", 2)]


@pytest.mark.parametrize(
    ("build", "patch"),
    [
        (models.decoder, "selection"),
        (models.decoder, "mask arguments"),
        (models.flux, "flux"),
        (models.qwen_image, "pipeline"),
    ],
)
def test_someone_elses_patch_over_ours_stays(build, patch):
    fixture, (owner, name) = build(), REPLACED[patch]
    stock = fixture.run()
    with hotshoe.attach(fixture.model, "cpu"):
        ours = vars(owner)[name]
        theirs = functools.wraps(ours)(lambda *args, **kwargs: ours(*args, **kwargs))
        setattr(owner, name, theirs)
        assert providers(fixture) == ["cpu"] * fixture.layers
    assert vars(owner)[name] is theirs
    assert patched() == {patch}
    assert torch.equal(build().run(), stock)
    if patch == "flux":  # another dispatcher might not pass the call on
        with pytest.raises(hotshoe.UnavailableError, match="has replaced dispatch_attention_fn"):
            hotshoe.attach(fixture.model, "cpu")
    else:
        with hotshoe.attach(fixture.model, "cpu"):
            assert providers(fixture) == ["cpu"] * fixture.layers
    assert vars(owner)[name] is theirs
    setattr(owner, name, ours)  # they put back what they found
    hotshoe.attach(fixture.model, "cpu").detach()
    assert patched() == set()


def test_a_pipeline_is_still_checked_after_one_of_its_base_class_is_detached():
    class Base:
        def __init__(self):
            self.part = nn.MultiheadAttention(8, 2)

        def __call__(self):
            pass

    class Derived(Base):
        pass

    stock, derived = Base.__call__, Derived()
    first = hotshoe.attach(Base(), "cpu")
    with hotshoe.attach(derived, "cpu"):
        first.detach()
        derived.part = nn.MultiheadAttention(8, 2)
        with pytest.raises(hotshoe.UnsupportedError, match="added or replaced"):
            derived()
    assert Derived.__call__ is Base.__call__ is stock


def test_threads_attach_and_detach_at_once():
    def cycle(fixture):
        found = []
        for _ in range(4):
            with hotshoe.attach(fixture.model, "reference"):
                found.append(providers(fixture))
        return found

    fixtures = [build() for build in (models.decoder, models.flux) * 2]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cycle, fixtures)) == [[["reference"] * 2] * 4] * 4
    assert patched() == set()


@pytest.mark.parametrize("build", [models.decoder, models.flux])
def test_other_attachments_do_not_recompile_an_attached_model(build):
    fixture, other, counter = build(), build(), CompileCounter()
    model = torch.compile(fixture.model, backend=counter, fullgraph=True)
    with hotshoe.attach(model, "cpu"):
        for _ in range(2):
            assert providers(fixture, model) == ["cpu"] * 2
            hotshoe.attach(other.model, "cpu").detach()
    assert counter.frame_count == 1


def test_names_that_a_program_imported_outlive_every_detach():
    """This test comes last, because its imports cannot be undone."""
    decoder, flux = models.decoder(), models.flux()
    with hotshoe.attach(decoder.model, "cpu"), hotshoe.attach(flux.model, "cpu"):
        for host in ("diffusers", "transformers"):
            importlib.import_module(f"hotshoe.integrations.{host}")
    assert patched() == TRANSFORMERS
    flux.model.set_attention_backend("hotshoe")
    for fixture in (models.decoder(implementation="hotshoe"), flux):
        with hotshoe.use("reference"), hotshoe.record() as log:
            fixture.run()
        assert [(receipt.provider, receipt.calls) for receipt in log.receipts] == [("reference", 2)]
    config = AutoConfig.for_model("bloom", vocab_size=64, hidden_size=32)
    with pytest.raises(hotshoe.UnsupportedError, match="attention interface"):
        AutoModel.from_config(config, attn_implementation="hotshoe")
