"""What is known about a machine, and the parsing of doctor's `--set` options."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import Version

from hotshoe.core.errors import InputError
from hotshoe.hub.builds import Backend, MajorMinor, Target, canonical_arch
from hotshoe.hub.compatibility import Stack

Facts = dict[str, str]  # values are validated, so a report never prints free text from a paste
ABSENT = "none"

PACKAGES = (
    *("torch", "kernels", "transformers", "diffusers", "huggingface-hub"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "xformers", "vllm"),
)
ACCELERATORS = ("cuda", "rocm", "xpu")
# A local suffix is free text, so only the tags that name torch's backend are kept.
VERSION = (
    r"\d{1,4}(?:\.\d{1,4}){1,3}(?:(?:a|b|rc)\d{1,4})?(?:\.?post\d{1,4})?(?:\.dev\d{1,10})?"
    r"(?:\+(?:cu\d{3}|rocm\d{1,2}\.\d{1,2}|cpu|xpu))?"
)
_CAPABILITIES = {
    "6.0": r"p100",
    "6.1": r"p40|gtx ?10[5-8]0",
    "7.0": r"v100s?|titan v",
    "7.5": r"t4|rtx ?20[6-8]0|gtx ?16[56]0",
    "8.0": r"a[18]00|a30",
    "8.6": r"a10g?|a40|rtx ?30[5-9]0|rtx ?a[2-6]000",
    "8.7": r"orin",
    "8.9": r"l4|l20|l40s?|rtx ?40[5-9]0|rtx ?[4-6]000 ada",
    "9.0": r"g?h[128]00|h20",
    "10.0": r"g?b[12]00",
    "10.3": r"g?b300",
    "12.0": r"rtx ?50[5-9]0|rtx pro [4-6]000",
    "12.1": r"gb10",
}
GPU = rf"(?:{'|'.join(_CAPABILITIES.values())})(?![a-z0-9])"


@dataclass(frozen=True)
class Machine:
    """Facts under the keys of `--set`. A missing key is unknown; `ABSENT` means not installed."""

    facts: Mapping[str, str]

    def version(self, name: str) -> Version | None:
        value = self.facts.get(name, ABSENT)
        return None if value == ABSENT else Version(value)

    def major_minor(self, name: str) -> MajorMinor | None:
        version = self.version(name)
        return (version.major, version.minor) if version else None

    @property
    def stack(self) -> Stack:
        versions = {name: version for name in PACKAGES if (version := self.version(name))}
        return Stack(versions, complete="transformers" in self.facts)

    @property
    def backend(self) -> Backend | None:
        """What torch was built for, or None if that is unknown."""
        for family in ACCELERATORS:
            if version := self.major_minor(family):
                return Backend(family, version)
        if self.facts.get("cuda") != ABSENT:
            return None
        apple = self.facts.get("os") == "darwin" and self.facts.get("arch") != "x86_64"
        return Backend("metal" if apple else "cpu")

    @property
    def cxx11_abi(self) -> bool:
        """Whether torch uses the cxx11 ABI. The default is that of torch's own wheels."""
        if "cxx11-abi" in self.facts:
            return self.facts["cxx11-abi"] == "true"
        torch = self.major_minor("torch") or (2, 7)
        return torch >= (2, 7) or (torch == (2, 6) and self.major_minor("cuda") == (12, 6))

    @property
    def target(self) -> Target | None:
        torch, backend = self.major_minor("torch"), self.backend
        if torch is None or backend is None:
            return None
        system = self.facts.get("os", "linux")
        arch = self.facts.get("arch", "aarch64" if system == "darwin" else "x86_64")
        return Target(
            torch, backend, self.cxx11_abi, arch, system, self.major_minor("python") or (3, 11)
        )

    def amended(self, settings: Facts) -> "Machine":
        facts = dict(self.facts)
        if any(family in settings for family in ACCELERATORS):
            facts = {name: value for name, value in facts.items() if name not in ACCELERATORS}
        return Machine(facts | settings)


def with_implied_facts(facts: Facts) -> Facts:
    """Add what torch's version tag and the GPU's name imply, without overriding any fact."""
    more: Facts = {}
    tag = facts.get("torch", "").partition("+")[2]
    if not any(facts.get(family, ABSENT) != ABSENT for family in ACCELERATORS):
        if tag.startswith("cu"):
            more["cuda"] = f"{tag[2:4]}.{tag[4:]}"
        elif tag.startswith("rocm"):
            more["rocm"] = tag[4:]
        elif tag == "cpu":
            more["cuda"] = ABSENT
    for capability, names in _CAPABILITIES.items():
        if re.fullmatch(names, facts.get("gpu", "").lower()):
            more["capability"] = capability
    return facts | {name: value for name, value in more.items() if name not in facts}


def parse_settings(settings: Iterable[str]) -> Facts:
    """Parse and validate the `KEY=VALUE` of each `--set`."""
    facts: Facts = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        key, value = canonicalize_name(key.strip()), value.strip("= ").lower()
        key = "torch" if key == "pytorch" else key
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as torch=2.13, got {setting!r:.60}")
        if key not in _SETTINGS:
            close = difflib.get_close_matches(key[:60], _SETTINGS, n=1)
            hint = f"did you mean {close[0]}? " if close else ""
            raise InputError(
                f"--set has no key {key!r:.60}; {hint}the keys are {', '.join(_SETTINGS)}"
            )
        read, example = _SETTINGS[key]
        if (checked := read(value)) is None:
            raise InputError(f"--set {key} takes {example}, got {value!r:.60}")
        facts[key] = checked
    if sum(facts.get(family, ABSENT) != ABSENT for family in ACCELERATORS) > 1:
        raise InputError(f"a torch is built for only one of {', '.join(ACCELERATORS)}")
    return with_implied_facts(facts)


def _version(value: str) -> str | None:
    found = re.fullmatch(rf"v?({VERSION})(?:\+[\w.]+)?", value, re.ASCII)
    return found[1] if found else None


def _version_or_absent(value: str) -> str | None:
    return ABSENT if value == ABSENT else _version(value)


def _cuda(value: str) -> str | None:
    tag = re.fullmatch(r"cu(\d\d)(\d)", value, re.ASCII)
    return f"{tag[1]}.{tag[2]}" if tag else _version_or_absent(value)


def _number(value: str) -> str | None:
    return value if re.fullmatch(r"\d{3,4}(\.\d{1,4}){0,2}", value, re.ASCII) else None


def _gpu(value: str) -> str | None:
    found = re.search(rf"(?<![a-z0-9]){GPU}", value)
    return found[0].upper() if found else None


def _one_of(*choices: str, **aliases: str) -> Callable[[str], str | None]:
    return lambda value: value if value in choices else aliases.get(value)


# Each key has a parser that returns None for a bad value, and a description of a good one.
_SETTINGS: dict[str, tuple[Callable[[str], str | None], str]] = {
    **dict.fromkeys(PACKAGES, (_version_or_absent, "a version such as 2.13.0, or none")),
    "cuda": (_cuda, "what torch was built for, such as 13.0, or none"),
    "rocm": (_version, "a version such as 7.2"),
    "xpu": (_version, "a version such as 2025.3"),
    "python": (_version, "a version such as 3.12"),
    "glibc": (_version, "a version such as 2.35"),
    "arch": (
        lambda value: _one_of("x86_64", "aarch64")(canonical_arch(value)),
        "x86_64 or aarch64",
    ),
    "os": (_one_of("linux", "darwin", "windows", macos="darwin"), "linux, darwin or windows"),
    "cxx11-abi": (_one_of("true", "false", **{"1": "true", "0": "false"}), "true or false"),
    "gpu": (_gpu, "an NVIDIA model such as H100; for others, set capability"),
    "capability": (_version, "a compute capability such as 9.0"),
    "driver": (_number, "NVIDIA's driver version, such as 580.65"),
}
