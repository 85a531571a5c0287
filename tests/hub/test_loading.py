"""The real clients against a local Hub, each visit in a process of its own."""

import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from local_hub import (
    ANY_TORCH,
    INSTALLED,
    KERNEL,
    OLD_CLIENTS,
    OLDER_EXACT,
    STABLE_ABI,
    LocalHub,
)

FA3 = "kernels-community/flash-attn3"
CLIENTS = [
    *OLD_CLIENTS,
    INSTALLED,
    *(pytest.param(version, marks=pytest.mark.slow) for version in ("0.17.3", "0.18.3")),
]
# A repository's name, the requests of it that go wrong, and how.
FAULTS = {
    "forbidden": ("", 403),
    "failing": ("", 503),
    "failing-late": ("/resolve/.*__init__", 500),
    "cut": ("/resolve/.*__init__", "cut"),
    "silent": ("", "stall"),
    "silent-late": ("/tree/", "stall"),
    "portal": ("", "page"),
}


def named(name, revision="v1"):
    return f"hub:{name if '/' in name else f'kernels-community/{name}'}@{revision}"


@pytest.fixture(scope="module", params=CLIENTS)
def world(request, tmp_path_factory, visit):
    """The outcomes of one client's loads from a Hub, and then from its cache while offline."""
    with LocalHub(trusted=("kernels-community", "blocked")) as hub:

        def publish(name, builds=(ANY_TORCH,), branch="v1", **more):
            repository = name if "/" in name else f"kernels-community/{name}"
            return hub.publish(repository, branch, list(builds), **more)

        commits = {
            "incident": publish(FA3, [OLDER_EXACT, STABLE_ABI]),
            "superseded": publish("moving", files={"__init__.py": f"{KERNEL}\n# older"}),
            "moving": publish("moving"),
            "fallback": publish("flash-attn2", branch="v2"),
        }
        publish("flash-attn2", [OLDER_EXACT], "v3")
        publish("unfit", [OLDER_EXACT, "torch213-cxx11-cu130-riscv64-linux"])
        publish("elsewhere", [OLDER_EXACT])
        publish("elsewhere", branch="v2")
        publish(
            "unloadable", files={"__init__.py": "raise ImportError('undefined symbol: _ZN2at')"}
        )
        nested = "import kernels; kernels.get_kernel('kernels-community/unfit', version=1)"
        publish("flash-attn4", branch="v0", files={"__init__.py": nested})
        publish("flash-attn4", branch="v2")
        publish("needy", metadata={"python-depends": ["tvm-ffi"]})
        publish("shapeless", files={"__init__.py": "relu = abs"})
        redirect = 'kind = "redirect"\ndestination = "kernels-community/moving"\nrevision = "v1"'
        publish("redirecting", root={"kernel-status.toml": redirect})
        for name in ("stranger/attention", "friend/attention", "blocked/attention", *FAULTS):
            publish(name)
        hub.faults = {f"/{name}\\b(?!-){part}": fault for name, (part, fault) in FAULTS.items()}
        hub.faults["/organizations/blocked/"] = 403

        pinned = named("moving", commits["superseded"][:8])
        kept = ["FLASH_ATTN_3_HUB", "fa2-hub", named("moving"), pinned, named("friend/attention")]
        others = ["unfit", "elsewhere", "unloadable", "needy", "shapeless", "redirecting", "absent"]
        others += ["stranger/attention", "blocked/attention", *FAULTS]
        home = tmp_path_factory.mktemp("home")
        environment = hub.environment(home, request.param)
        online = visit(
            environment | {"HOTSHOE_HUB_TRUST": "friend/attention"},
            *(*kept, "fa4-hub", named("moving", "v7"), *map(named, others)),
        )
        requests = list(hub.requests)
        offline = visit(environment | {"HF_HUB_OFFLINE": "1"}, *kept, named("cut"), "fa3-hub-vllm")
        assert hub.requests == requests
        yield SimpleNamespace(
            client=request.param,
            commits=commits,
            pinned=pinned,
            online=online,
            offline=offline,
            requests=requests,
        )


def test_the_incident_is_loud_on_the_old_client_and_absent_on_the_others(world):
    outcome = world.online["FLASH_ATTN_3_HUB"]
    if world.client == "0.14.1":
        assert outcome["codes"][0] == "hub-client-too-old"
        assert STABLE_ABI in outcome["text"]
        assert "the lowest client that can is 0.15.1" in outcome["text"]
    else:
        build = f"{FA3} v1, {STABLE_ABI}, commit {world.commits['incident']}"
        assert outcome == {"provider": "fa3-hub", "build": build}


def test_a_name_takes_its_first_version_that_has_a_build(world):
    assert (
        f"v2, {ANY_TORCH}, commit {world.commits['fallback']}" in world.online["fa2-hub"]["build"]
    )


def test_a_build_that_fails_on_a_dependency_does_not_fall_back_to_another_version(world):
    outcome = world.online["fa4-hub"]
    assert outcome["codes"][0] == "hub-variant-missing"
    assert "kernels-community/unfit" in outcome["text"]


def test_a_hub_build_is_never_to_be_replaced_with_pip(world):
    assert "fix: name another version" in world.online[named("unloadable")]["text"]


def test_a_commit_stays_put_when_its_version_moves(world):
    assert world.commits["moving"] in world.online[named("moving")]["build"]
    assert world.commits["superseded"] in world.online[world.pinned]["build"]


def test_a_missing_build_names_the_nearest_build_and_what_differs(world):
    outcome = world.online[named("unfit")]
    assert outcome["codes"] == ["hub-variant-missing"]
    assert f"nearest is {OLDER_EXACT} in v1: the build is for torch 2.8, and" in outcome["text"]


def test_a_missing_build_names_another_version_that_fits_and_does_not_load_it(world):
    outcome = world.online[named("elsewhere")]
    assert outcome["codes"] == ["hub-variant-missing"]
    assert f"name the backend {named('elsewhere', 'v2')}" in outcome["text"]


@pytest.mark.parametrize(
    ("backend", "code"),
    [
        (named("forbidden"), "hub-access-denied"),
        (named("blocked/attention"), "hub-access-denied"),
        *((named(name), "hub-unreachable") for name in FAULTS if name != "forbidden"),
        (named("absent"), "hub-not-found"),
        (named("stranger/attention"), "hub-untrusted"),
        (named("unloadable"), "torch-abi-mismatch"),
        (named("needy"), "not-installed"),
    ],
)
def test_each_failure_has_its_own_cause(world, backend, code):
    outcome = world.online[backend]
    assert outcome["codes"] == [code]
    assert outcome["chained"]
    assert ("trust" in outcome["text"]) == (code == "hub-untrusted")


def test_a_silent_hub_is_given_up_on_at_the_stated_limit(world):
    for name in ("silent", "silent-late"):
        assert (
            "no answer in time (HOTSHOE_HUB_TIMEOUT is 0.3 s)" in world.online[named(name)]["text"]
        )


def test_an_unknown_version_lists_those_that_exist(world):
    assert "its versions are v1" in world.online[named("moving", "v7")]["text"]


def test_a_kernel_of_another_kind_is_refused(world):
    assert world.online[named("shapeless")]["codes"] == ["api-changed"]


def test_a_redirect_never_serves_another_kernel(world):
    outcome = world.online[named("redirecting")]
    if world.client in OLD_CLIENTS:
        assert outcome["codes"] == ["hub-redirected"]
    else:
        assert outcome["build"].startswith("kernels-community/redirecting v1")


def test_untrusted_code_is_fetched_only_on_the_users_word(world):
    assert not [path for path in world.requests if "stranger/attention/resolve" in path]
    assert world.online[named("friend/attention")]["provider"] == named("friend/attention")
    assert world.offline[named("friend/attention")]["codes"] == ["hub-untrusted"]


def test_one_load_makes_offline_loads_work(world):
    loaded = ["fa2-hub", named("moving"), world.pinned]
    for backend in loaded if world.client == "0.14.1" else [*loaded, "FLASH_ATTN_3_HUB"]:
        assert "build" in world.online[backend]
        assert world.offline[backend] == world.online[backend]


def test_offline_with_a_cold_cache_or_a_cut_download_says_so(world):
    assert world.offline["fa3-hub-vllm"]["codes"][0] == "hub-offline"
    assert world.offline[named("cut")]["codes"] == ["hub-offline"]


@pytest.mark.parametrize(
    "client",
    [
        "0.14.1",
        INSTALLED,
        *(pytest.param(version, marks=pytest.mark.slow) for version in OLD_CLIENTS[1:]),
    ],
)
def test_two_processes_load_at_once_and_the_cache_outlives_the_hub(
    hub, tmp_path, client, visit, visits
):
    names = [f"kernel{number}" for number in range(4)]
    for name in names:
        hub.publish(f"kernels-community/{name}", "v1", [ANY_TORCH])
    backends = list(map(named, names))
    environment = hub.environment(tmp_path / "first", client)
    hub.faults["/kernel1/resolve/.*__init__"] = "cut"  # which must leave the cache usable
    assert visit(environment, backends[1])[backends[1]]["codes"] == ["hub-unreachable"]
    hub.faults.clear()
    first, second = visits((environment, *backends), (environment, *backends))
    assert first == second
    assert [outcome["provider"] for outcome in first.values()] == backends

    shutil.move(tmp_path / "first", tmp_path / "moved")
    next((tmp_path / "moved").glob("hub/*kernel0/snapshots/*/build/*/__init__.py")).unlink()
    with socket.socket() as closed:  # bound, so that nothing else can answer there
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://name:secret@127.0.0.1:{closed.getsockname()[1]}"
        away = hub.environment(tmp_path / "moved", client, HF_ENDPOINT=endpoint)
        damaged, *whole = visit(away, *backends).values()
    assert whole == list(first.values())[1:]
    assert damaged["codes"] == ["hub-unreachable"]
    assert "secret" not in damaged["text"]


def test_a_client_too_old_for_the_cached_build_is_named_without_the_hub(hub, tmp_path, visit):
    hub.publish(FA3, "v1", [STABLE_ABI])
    backend = named(FA3)
    assert STABLE_ABI in visit(hub.environment(tmp_path), backend)[backend]["build"]
    hub.faults[""] = 503
    for offline, outage in (("1", "hub-offline"), ("0", "hub-unreachable")):
        downgraded = hub.environment(tmp_path, "0.14.1", HF_HUB_OFFLINE=offline)
        outcome = visit(downgraded, backend)[backend]
        assert outcome["codes"][:2] == ["hub-client-too-old", outage]
        assert STABLE_ABI in outcome["text"]


def test_local_kernels_needs_no_hub_and_shows_in_the_receipt(hub, tmp_path, visit):
    commit = hub.publish(FA3, "v1", [STABLE_ABI])
    for path, content in hub.trees[FA3, commit].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    (tmp_path / "empty").mkdir()
    overrides = f"{FA3}={tmp_path}:a/empty={tmp_path}/empty:a/typo={tmp_path}/typo"
    environment = hub.environment(tmp_path / "home", LOCAL_KERNELS=overrides)
    local, empty, typo = visit(
        environment, "_flash_3_hub", *map(named, ("a/empty", "a/typo"))
    ).values()
    assert (empty["codes"], typo["codes"]) == (["hub-variant-missing"], ["hub-not-found"])
    assert all("fix: correct LOCAL_KERNELS" in outcome["text"] for outcome in (empty, typo))
    build = local["build"]
    assert build == f"{FA3} from LOCAL_KERNELS, {tmp_path / 'build' / STABLE_ABI}"
    assert not hub.requests


def test_a_cache_that_cannot_be_written_is_no_fault_of_the_kernel(hub, tmp_path, visit):
    hub.publish(FA3, "v1", [STABLE_ABI])
    (tmp_path / "file").touch()
    environment = hub.environment(tmp_path, KERNELS_CACHE=str(tmp_path / "file"))
    assert visit(environment, "fa3-hub")["fa3-hub"]["codes"][0] == "hub-cache-unwritable"


@pytest.mark.slow
def test_the_local_hub_serves_stock_diffusers_the_same_kernel(hub, tmp_path):
    code = """
import torch, hotshoe
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
q, k, v = torch.randn(3, 1, 6, 2, 16, dtype=torch.bfloat16)
with attention_backend("_flash_3_hub"):
    stock = dispatch_attention_fn(q, k, v)
with hotshoe.record() as log:
    assert torch.equal(stock, hotshoe.attention(q, k, v, backend="fa3-hub"))
assert [receipt.provider for receipt in log.receipts] == ["fa3-hub"]
"""
    hub.publish(FA3, "v1", [STABLE_ABI])
    subprocess.run([sys.executable, "-c", code], env=hub.environment(tmp_path), check=True)
