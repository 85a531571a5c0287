import itertools
import json
import shlex
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import hotshoe
import lanes
from hotshoe.hub import compatibility
from hotshoe.hub.sources import GPUS
from hotshoe.providers.registry import PROVIDERS
from local_hub import OLDER_EXACT, STABLE_ABI, LocalHub

INCIDENT = dict(torch="2.13", cuda="13.0", kernels="0.14.1")
FA3 = "kernels-community/flash-attn3"


def pins(fix):
    pip, install, *requirements = shlex.split(fix, comments=True)
    assert (pip, install) == ("pip", "install")
    return requirements


def test_the_incident_gets_its_cause_and_versions_that_work_together(doctor):
    report = doctor(**INCIDENT)
    assert report["faults"] == {("hub-client-too-old", "error")}
    finding = report["findings"][0]
    assert "torch-stable-abi29-cu130-x86_64-linux" in finding["message"]
    assert "2026-07-15" in finding["message"]
    assert pins(finding["fix"]) == ["kernels==0.15.2", "transformers==5.14.1"]
    assert not doctor(**INCIDENT | dict(kernels="0.15.2", transformers="5.14.1"))["faults"]


@pytest.mark.parametrize(
    ("transformers", "severity", "fix"),
    [
        ("5.12", "error", "transformers==5.17.0"),
        ("5.13", "warning", "kernels==0.15.2"),
        ("5.14.1", "warning", "kernels==0.15.2"),
        ("5.27.1", "warning", "kernels==0.19.3"),
    ],
)
def test_a_client_outside_transformers_range(doctor, transformers, severity, fix):
    report = doctor(kernels="0.16.1", transformers=transformers)
    assert report["faults"] == {("client-pin-conflict", severity)}
    assert pins(report["findings"][0]["fix"]) == [fix]
    assert report["holds"] == (severity == "warning")


def test_a_fix_leaves_no_conflict_and_never_names_torch():
    for versions in itertools.product(
        ["0.12.3", "0.14.1", "0.15.1", "0.16.1", "0.19.3"],
        ["4.57.6", "5.5.4", "5.13.0", "5.20.2", "5.27.1"],
        ["0.36.0", "0.41.0", "0.43.0"],
        ["0.36.0", "1.10.0", "2.8.0"],
    ):
        packages = ("kernels", "transformers", "diffusers", compatibility.HUB)
        before = dict(zip(packages, map(Version, versions), strict=True))
        after = dict(before)
        lowest = Version("0.15.1")
        for pin in map(
            Requirement, pins(compatibility.install_command(compatibility.Stack(before), lowest))
        ):
            assert pin.name in packages
            after[pin.name] = max(Version(it.version) for it in pin.specifier if it.operator != "<")
        assert not list(compatibility.conflicts(compatibility.Stack(after))), before
        assert after["kernels"] >= lowest
        assert after["transformers"] >= before["transformers"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package's metadata ahead of the real ones."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, version, *requirements):
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        lines = (f"Name: {name}", f"Version: {version}")
        lines += tuple(f"Requires-Dist: {requirement}" for requirement in requirements)
        (folder / "METADATA").write_text("\n".join(lines))

    return install


@pytest.mark.parametrize(
    ("accepted", "pin"),
    [(">=0.16,<0.17", "kernels==0.16.2"), (">=0.30", "transformers[kernels]>=9.0")],
)
def test_an_installed_transformers_is_judged_by_its_own_metadata(install, accepted, pin):
    install("transformers", "9.0", f'kernels{accepted}; extra == "kernels"', "kernels (?)")
    stack = compatibility.installed_stack()
    assert stack.accepted("transformers", "kernels") == SpecifierSet(accepted)
    assert pins(compatibility.install_command(stack))[0] == pin


@pytest.mark.parametrize(
    ("demand", "fix"),
    [
        ("transformers>=5.15", "pip install kernels==0.16.2 transformers==5.17.0"),
        ('transformers<5.13; extra == "old"', "pip install kernels==0.15.2 transformers==5.14.1"),
        (
            "transformers>=5,<5.13",
            "pip install kernels==0.15.2 transformers==5.14.1  "
            "# only with a newer vllm: this vllm asks for transformers>=5,<5.13",
        ),
    ],
)
def test_a_fix_suits_what_other_installed_packages_ask_for_or_says_so(install, demand, fix):
    install("vllm", "0.30.0", demand)
    versions = {"kernels": Version("0.14.1"), "transformers": Version("5.12.1")}
    assert (
        compatibility.install_command(
            compatibility.Stack(versions, complete=True, installed=True), Version("0.15")
        )
        == fix
    )


def test_a_transformers_of_unknown_range_chooses_its_own_client(doctor):
    fix = doctor(**INCIDENT, transformers="6.1")["findings"][0]["fix"]
    assert pins(fix) == ["kernels>=0.15.1", "transformers[kernels]>=6.1"]


def test_one_command_fixes_an_old_client_and_a_conflict(doctor):
    findings = doctor(**INCIDENT, transformers="4.57.6")["findings"]
    errors = {it["code"]: it["fix"] for it in findings if it["severity"] == "error"}
    assert errors["hub-client-too-old"] == errors["client-pin-conflict"]


def test_the_command_for_a_newer_client_replaces_only_pip_commands(doctor):
    paste = "Requires Flash-Attention version >=2.7.1; Either a revision or a version must be "
    findings = doctor(f"{paste}specified", **INCIDENT)["findings"]
    fixes = [it["fix"] for it in findings if it["code"] == "client-pin-conflict"]
    assert [fix.split()[:2] for fix in fixes] == [["`pip", "install"], ["`pip", "uninstall"]]


def test_a_client_without_stable_abi_is_flagged_even_where_cuda_is_unknown(doctor):
    assert doctor(torch="2.13", kernels="0.14.1")["faults"] == {("hub-client-too-old", "warning")}
    assert not doctor(torch="2.12", kernels="0.14.1")["faults"]


def test_what_an_interrupted_pip_leaves_counts_as_absent(tmp_path, monkeypatch):
    (tmp_path / "diffusers-0.40.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "diffusers" not in compatibility.installed_stack().versions


def test_the_table_of_ranges_agrees_with_the_installed_packages():
    installed = compatibility.installed_stack()
    tabled = compatibility.Stack(installed.versions)
    assert installed.declared
    for (package, neighbour), declared in installed.declared.items():
        assert tabled.accepted(package, neighbour) in (declared, SpecifierSet())


def test_releases_beyond_what_is_known_are_flagged(doctor):
    report = doctor(kernels="0.25.0", transformers="6.1")
    assert report["faults"] == {("hub-client-unknown", "warning")}
    assert any("transformers 6.1 is newer" in it["message"] for it in report["findings"])


def test_a_gpu_that_the_kernel_does_not_serve_is_no_fault_of_the_client(doctor):
    report = doctor(**INCIDENT, gpu="NVIDIA B200")
    assert not report["faults"]
    assert {it["name"]: it["state"] for it in report["providers"]}["fa3-hub"] == "wrong-device"
    assert {name: PROVIDERS[name].capabilities.nvidia for name in GPUS} == GPUS


def test_require_offline_uses_the_bundled_listings_and_says_so(doctor):
    report = doctor(None, "--require=FLASH_ATTN_3_HUB", **INCIDENT | dict(kernels="0.16.1"))
    assert report["required"] == {"FLASH_ATTN_3_HUB": "fa3-hub"}
    assert {"hub-offline", "hub-listing-dated"} <= {it["code"] for it in report["findings"]}
    assert not doctor(None, "--require=fa3-hub", **INCIDENT)["holds"]
    assert not doctor(None, "--require=hub:a/b@v1", **INCIDENT)["holds"]
    assert doctor(None, "--require=fa3-hub,fa2-hub", **INCIDENT)["holds"]


def test_a_partial_listing_never_proves_that_no_build_fits(doctor):
    report = doctor(torch="2.14", cuda="12.8", kernels="0.16.1", arch="aarch64")
    fa2, fa3, *_ = report["providers"]
    assert (fa2["state"], fa2["code"]) == ("not-checked", "cannot-tell")
    assert fa3["code"] == "hub-variant-missing"
    assert fa3["detail"].startswith(f"{FA3}@v1 has no build")
    assert fa3["detail"].endswith("no complete listing of v2")


def test_a_setting_overrides_the_paste(doctor):
    report = doctor("torch==2.12.0+cu126\nkernels==0.14.1", torch="2.13.0+rocm7.2")
    assert report["host"] == {"torch": "2.13.0+rocm7.2", "kernels": "0.14.1", "rocm": "7.2"}
    assert "rocm" not in doctor("torch==2.13.0+rocm7.2", cuda="none")["host"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--set=torch", "KEY=VALUE"),
        ("--set=kernel=0.14", "did you mean kernels"),
        ("--set=torch=latest", "--set torch takes a version"),
        ("--set=rocm=7.2", "only one of"),
        ("--set=gpu=abacus", "set capability"),
        ("--require=fa2", "only Hub providers"),
        ("--require=hub:a/b", "hub:org/name@v1"),
        ("--timeout=0", "--timeout"),
    ],
)
def test_wrong_usage_names_the_cause(doctor, option, cause):
    with pytest.raises(hotshoe.InputError, match=cause):
        doctor(None, option, cuda="13.0")


def test_it_needs_no_torch_and_asks_the_hub_only_for_a_named_provider(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    with LocalHub() as hub:
        hub.publish(FA3, "v1", ["torch213-cxx11-cu130-x86_64-linux"])

        def run(*options):
            return subprocess.run(
                [sys.executable, "-m", "hotshoe", "doctor", "--from", "-", *options],
                input="torch==2.13.0+cu130\nkernels==0.14.1",
                env=hub.environment(tmp_path, PYTHONPATH=str(tmp_path)),
                capture_output=True,
                text=True,
            )

        unnamed = run()
        assert (unnamed.returncode, hub.requests) == (1, [])
        assert "error [hub-client-too-old]" in unnamed.stdout
        named = run("--require", "fa3-hub")
        assert named.returncode == 0
        assert "would load torch213-cxx11-cu130-x86_64-linux" in named.stdout
        assert not any("/resolve/" in path for path in hub.requests)


BOTH_LOAD = f"""
import json, torch, hotshoe
found = {{"hotshoe": hotshoe.require("fa3-hub")}}
q = torch.randn(1, 4, 2, 16)
hotshoe.attention(q, q, q, backend="fa3-hub")
try:
    from transformers import LlamaForCausalLM
    from transformers.integrations.hub_kernels import get_kernel
    from transformers.utils import is_kernels_available
    loaded = is_kernels_available() and get_kernel("{FA3}", version=1).__file__
    found["transformers"] = "loads" if loaded and "{STABLE_ABI}" in loaded else "off"
except Exception as error:
    found["transformers"] = "fails" if "Either a revision" in str(error) else repr(error)
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "transformers", "outcome"),
    [
        ("0.15.2", "5.14.1", "loads"),
        ("0.16.2", "5.17.0", "loads"),
        ("0.16.1", "5.13.0", "off"),
        ("0.16.1", "5.14.1", "off"),
        ("0.16.1", "5.12.1", "fails"),
    ],
)
def test_real_pairs_behave_as_the_doctor_says(doctor, tmp_path, kernels, transformers, outcome):
    severity = {"loads": [], "off": ["warning"], "fails": ["error"]}[outcome]
    faults = doctor(kernels=kernels, transformers=transformers)["faults"]
    assert faults == {("client-pin-conflict", it) for it in severity}

    tokenizers = "tokenizers==0.22.2" if transformers < "5.16" else "tokenizers==0.23.1"
    packages = (f"transformers=={transformers}", tokenizers, "huggingface-hub==1.10.0")
    overlay = lanes.overlay(f"transformers-{transformers}", *packages, "httpx<1", "httpcore<2")
    with LocalHub() as hub:
        hub.publish(FA3, "v1", [OLDER_EXACT, STABLE_ABI])
        environment = hub.environment(tmp_path, kernels)
        if outcome == "loads":  # or these releases send a malformed header, which hotshoe mends
            del environment["HF_HUB_DISABLE_TELEMETRY"]
        environment["PYTHONPATH"] += f":{overlay}"
        output = subprocess.check_output([sys.executable, "-c", BOTH_LOAD], env=environment)
    assert json.loads(output) == {"hotshoe": "fa3-hub", "transformers": outcome}
