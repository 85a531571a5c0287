"""A damaged cache and a failing network, with the real clients."""

import json
import py_compile
import shutil
import subprocess
import sys

import pytest

from local_hub import ANY_TORCH, INSTALLED, KERNEL

CLIENTS = [
    "0.16.1",
    INSTALLED,
    *(pytest.param(it, marks=pytest.mark.slow) for it in ("0.14.1", "0.15.2", "0.17.3", "0.18.3")),
]
# Importing a build leaves a file behind, so that a test can tell whether any of its code ran.
WITNESS = "import os, pathlib; pathlib.Path(os.environ['HF_HOME'], 'ran' + __name__).touch()\n"
FILES = {"__init__.py": KERNEL + WITNESS, "ops/library.so": "machine code"}


def backend(name):
    return f"hub:kernels-community/{name}@v1"


def publish(hub, name, **more):
    files = {path: f"{text}\n# {name}" for path, text in FILES.items()}
    return hub.publish(f"kernels-community/{name}", "v1", [ANY_TORCH], files, **more)


def cache(home, name):
    return home / "hub" / f"kernels--kernels-community--{name}"


def build(home, name):
    return next(cache(home, name).glob("snapshots/*/build/*"))


def imported(home):
    """The builds whose code has run since the last look."""
    witnesses = list(home.glob("ran_*"))
    for witness in witnesses:
        witness.unlink()
    return {witness.name.split("_")[1] for witness in witnesses}


def rewrite(file, change):
    content = change(file.read_bytes())
    file.resolve().chmod(0o644)
    file.write_bytes(content)


def replace_link(file):
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(content + b"\n")


DAMAGE = {
    "changed": lambda it: rewrite(it / "__init__.py", lambda old: old + b"\n"),
    "truncated": lambda it: rewrite(it / "__init__.py", lambda old: old[:99]),
    "library": lambda it: rewrite(it / "ops/library.so", bytes.upper),
    "metadata": lambda it: rewrite(it / "metadata.json", lambda old: old[:20]),
    "unlinked": lambda it: replace_link(it / "__init__.py"),
    "added": lambda it: (it / "ops/__init__.py").touch(),
    "linked": lambda it: (it / "more").symlink_to(it / "ops"),
}
LOSSES = {
    "deleted": lambda it: (it / "ops/library.so").unlink(),
    "blobless": lambda it: (it / "ops/library.so").resolve().unlink(),
}


def without_hashes(home):
    """Rewrites each record with only the fields of the first release."""
    fields = ("repository", "version", "commit", "build", "files", "machine", "trust_waived")
    for file in home.glob("hub/*/hotshoe-loads/*.json"):
        record = json.loads(file.read_text())
        file.write_text(json.dumps({field: record[field] for field in fields}))


def without_records(home):
    for folder in home.glob("hub/*/hotshoe-loads"):
        shutil.rmtree(folder)


@pytest.fixture(params=CLIENTS)
def load(request, hub, visit, tmp_path):
    """For each name, "loaded" or the first code. `load.texts` keeps the errors."""

    def load(*names, **settings):
        outcomes = visit(hub.environment(tmp_path, request.param, **settings), *map(backend, names))
        found = dict(zip(names, outcomes.values(), strict=True))
        load.texts = {name: it.get("text") for name, it in found.items()}
        return {name: it.get("codes", ["loaded"])[0] for name, it in found.items()}

    load.client = request.param
    return load


def test_damage_is_noticed_before_any_code_runs(hub, load, tmp_path):
    names = ["whole", *DAMAGE, *LOSSES]
    for name in names:
        publish(hub, name)
    assert load(*names) == dict.fromkeys(names, "loaded")
    assert imported(tmp_path) == set(names)
    for name, damage in (DAMAGE | LOSSES).items():
        damage(build(tmp_path, name))
    refused = {"whole": "loaded", **dict.fromkeys(DAMAGE, "hub-build-damaged")}

    hub.faults[""] = 503
    assert load(*names) == refused | dict.fromkeys(LOSSES, "hub-unreachable")
    assert "missing: ops/library.so" in load.texts["deleted"]
    hub.faults.clear()
    for _ in ("with hashes", "without"):
        assert load(*names, HF_HUB_OFFLINE="1") == refused | dict.fromkeys(
            LOSSES, "hub-build-damaged"
        )
        without_hashes(tmp_path)
    assert imported(tmp_path) == {"whole"}

    without_records(tmp_path)  # as if another library had filled the cache
    assert load(*names) == refused | dict.fromkeys(LOSSES, "loaded")
    assert imported(tmp_path) == {"whole", *LOSSES}
    assert (build(tmp_path, "blobless") / "ops/library.so").read_text().startswith("machine code")
    assert "changed: ops/library.so" in load.texts["library"]
    assert f"delete {cache(tmp_path, 'changed')}" in load.texts["changed"]

    shutil.rmtree(cache(tmp_path, "changed"))
    assert load("changed") == {"changed": "loaded"}


def test_another_librarys_download_is_checked_offline(hub, load, tmp_path):
    if load.client == "0.14.1":
        pytest.skip("this client cannot search its cache")
    names = ["whole", *DAMAGE]
    for name in names:
        publish(hub, name)
    code = """
import sys
from huggingface_hub import snapshot_download
for name in sys.argv[1:]:
    snapshot_download(f"kernels-community/{name}", repo_type="kernel", revision="v1")
"""
    subprocess.run([sys.executable, "-c", code, *names], env=hub.environment(tmp_path), check=True)
    for name, damage in DAMAGE.items():
        damage(build(tmp_path, name))
    refused = dict.fromkeys(DAMAGE, "hub-build-damaged")
    assert load(*names, HF_HUB_OFFLINE="1") == {"whole": "loaded", **refused}
    assert imported(tmp_path) == {"whole"}


def test_a_copy_without_links_or_a_digest_is_checked_by_the_record(hub, visit, tmp_path):
    for name in ("whole", "changed"):
        publish(hub, name, metadata={"digest": None})
    backends = [backend("whole"), backend("changed")]
    visit(hub.environment(tmp_path / "first"), *backends)
    home = shutil.copytree(tmp_path / "first", tmp_path / "copy", symlinks=False)
    DAMAGE["changed"](build(home, "changed"))
    whole, changed = visit(hub.environment(home, HF_HUB_OFFLINE="1"), *backends).values()
    assert (whole["provider"], changed["codes"]) == (backends[0], ["hub-build-damaged"])


def test_cached_bytecode_cannot_stand_in_for_the_source(hub, load, tmp_path):
    publish(hub, "whole")
    load("whole")
    (tmp_path / "other.py").write_text("raise ImportError('this is not the published code')")
    name = f"__pycache__/__init__.{sys.implementation.cache_tag}.pyc"
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(
        tmp_path / "other.py", build(tmp_path, "whole") / name, invalidation_mode=unchecked
    )
    assert load("whole") == {"whole": "loaded"}


def test_a_kernel_that_the_build_depends_on_is_checked_too(hub, visit, tmp_path):
    def needing(repository):
        return {"kernel-depends": [{"repo-id": repository, "version": 1}]}

    publish(hub, "base")
    publish(hub, "top", metadata=needing("kernels-community/base"))
    hub.publish("stranger/base", "v1", [ANY_TORCH])
    publish(hub, "risky", metadata=needing("stranger/base"))
    environment = hub.environment(tmp_path)
    top, risky = visit(environment, backend("top"), backend("risky")).values()
    assert (top["provider"], risky["codes"]) == (backend("top"), ["hub-untrusted"])
    assert "does not list stranger" in risky["text"]
    assert imported(tmp_path) == {"top", "base"}
    DAMAGE["changed"](build(tmp_path, "base"))
    assert visit(environment, backend("top"))[backend("top")]["codes"] == ["hub-build-damaged"]
    assert not imported(tmp_path)


STEPS = {
    "refs": "/{}/refs",
    "publisher": "/organizations/{}/",
    "listing": "/{}/tree/",
    "metadata": "/{}/resolve/.*metadata",
    "library": "/{}/resolve/.*library",
}
ANSWERS = {
    "page": "page",
    "reset": "reset",
    "cut": "cut",
    "garble": "garble",
    "empty": b"",
    "json": b'{"error": "sign in first"}',
    "null": b"null",
    "400": 400,
    "404": 404,
    "407": 407,
    "429": 429,
    "502": 502,
}


def faulty(hub, faults):
    """Publishes a kernel for each (step, fault), under a publisher of its own."""
    backends = {}
    for name, (step, fault) in faults.items():
        hub.trusted.add(name)
        hub.publish(f"{name}/{name}", "v1", [ANY_TORCH], FILES)
        hub.faults[step.format(name)] = fault
        backends[name] = f"hub:{name}/{name}@v1"
    return backends


@pytest.mark.parametrize("client", CLIENTS)
def test_no_network_fault_is_blamed_on_trust_or_spoils_the_cache(hub, visit, tmp_path, client):
    faults = {f"{a}-{b}": (STEPS[a], ANSWERS[b]) for a in STEPS for b in ANSWERS}
    # The client repeats these two questions, and may get another answer than hotshoe did.
    repeated = ["listing"] if client and client < "0.17" else ["listing", "publisher"]
    faults |= {f"{a}-late-{b}": (STEPS[a], [None, ANSWERS[b]]) for a in repeated for b in ANSWERS}
    backends = faulty(hub, faults)
    environment = hub.environment(tmp_path, client)
    outcomes = dict(zip(backends, visit(environment, *backends.values()).values(), strict=True))
    assert {name: it.get("codes") for name, it in outcomes.items()} == {
        name: ["hub-access-denied" if name.endswith("407") else "hub-unreachable"]
        for name in backends
    }
    assert not [name for name, it in outcomes.items() if "trust" in it["text"].lower()]
    assert not imported(tmp_path)
    hub.faults.clear()
    retried = [backends[name] for name in ("library-garble", "metadata-garble", "library-page")]
    assert [it["provider"] for it in visit(environment, *retried).values()] == retried


def test_a_persons_account_is_untrusted_and_an_outage_never_asks_for_a_waiver(hub, visit, tmp_path):
    hub.users.add("someone")
    hub.publish("someone/kernel", "v1", [ANY_TORCH])
    name, environment = "hub:someone/kernel@v1", hub.environment(tmp_path)
    assert visit(environment, name)[name]["codes"] == ["hub-untrusted"]
    trusting = environment | {"HOTSHOE_HUB_TRUST": "someone/kernel"}
    assert visit(trusting, name)[name]["provider"] == name
    hub.faults[""] = 503
    assert visit(environment, name)[name]["codes"] == ["hub-unreachable"]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("fault", ["stall", pytest.param("trickle", marks=pytest.mark.slow)])
def test_one_deadline_ends_a_load_at_any_step(hub, visits, tmp_path, client, fault):
    faults = {name: (step, fault) for name, step in STEPS.items()}
    faults["late"] = (STEPS["listing"], [None, fault])
    environment = hub.environment(tmp_path, client, VISIT_TIMEOUT="2")
    for visited in visits(*((environment, it) for it in faulty(hub, faults).values())):
        (outcome,) = visited.values()
        assert outcome["codes"] == ["hub-unreachable"]
        assert "in time (HOTSHOE_HUB_TIMEOUT is 2 s)" in outcome["text"]
        assert "on a slow link, raise HOTSHOE_HUB_TIMEOUT" in outcome["text"]


def test_a_process_can_retry_and_exit_after_a_download_ran_out_of_time(hub, tmp_path):
    """The first download would trickle on for an hour, and hold its lock in the cache."""
    code = """
import os
from hotshoe import UnavailableError
from hotshoe.hub import loading, sources
for name, seconds in (("retried", "3"), ("retried", "60"), ("left", "3")):
    os.environ["HOTSHOE_HUB_TIMEOUT"] = seconds
    try:
        print(loading.load(sources.Source(f"kernels-community/{name}", ("v1",))).version)
    except UnavailableError as error:
        print(error.reasons[0].code, "did not deliver" in str(error))
"""
    for name in ("retried", "left"):
        hub.publish(f"kernels-community/{name}", "v1", [ANY_TORCH], {"__init__.py": "#" * 20_000})
    hub.faults["/retried/resolve/.*__init__"] = [None, "trickle", None]  # HEAD, then GET
    hub.faults["/left/resolve/.*__init__"] = "stall"
    command, environment = [sys.executable, "-c", code], hub.environment(tmp_path)
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert ran.stdout.splitlines() == ["hub-unreachable True", "v1", "hub-unreachable True"]
    assert ran.returncode == 0


def test_a_build_without_metadata_is_no_fault_of_the_network(hub, load):
    commit = publish(hub, "bare")
    del hub.trees["kernels-community/bare", commit][f"build/{ANY_TORCH}/metadata.json"]
    assert load("bare") == {"bare": "import-failed"}


def test_a_cache_named_like_an_unknown_users_home_gets_a_fix(hub, visit, tmp_path):
    environment = hub.environment(tmp_path, KERNELS_CACHE="~no-such-user")
    assert "KERNELS_CACHE=./~no-such-user" in visit(environment, "fa3-hub")["fa3-hub"]["text"]
