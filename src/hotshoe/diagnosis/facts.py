"""Extract facts about a machine from environment reports, package listings and logs.

The patterns run on the result of `paste.readings`. Each begins with a literal, so that `re`
can search a long log quickly.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from hotshoe.diagnosis.machine import ABSENT, GPU, PACKAGES, VERSION, Facts, with_implied_facts
from hotshoe.hub.builds import canonical_arch
from hotshoe.hub.compatibility import STABLE_ABI_CLIENT, known_releases

# A labelled version is trusted most, then one in a listing, then one that is only mentioned.
_STATED, _LISTED, _MENTIONED, _IN_A_PATH = 3, 2, 1, 0
_SPELLINGS = {name: (name,) for name in (*PACKAGES, "python")} | {"torch": ("torch", "pytorch")}
_LIKELY_MAJORS = {"torch": (1, 2, 3), "transformers": (3, 4, 5, 6), "python": (3,), "kernels": (0,)}
_TORCH_RELEASES = [Version(f"2.{minor}") for minor in range(50)]  # the last stands for "any 2.x"

_AFTER_NAME = (
    r"(?:\[[\w,-]{1,60}\])?(?P<label>\.-{0,2}version-{0,2}|(?: api server)?[, ] ?version)?"
    r"(?: ?\(\w{1,12}\?\))?"
    r"(?P<link> ?(?:={1,3}|:) ?| is |[ -]|)v?"
    r"(?!0\.1\.dev)"  # a build from a checkout without tags
    rf"(?P<version>{VERSION})(?!\.?\d)"
    r"(?! ?(?:(?:[mun]?s|sec|seconds|[kmg]i?b)(?![\w-])|%))"  # a measurement
    r"(?!-(?:cxx|cuda|rocm|xpu|cpu|metal))"  # the name of a Hub build
    r"(?! \(you have)"  # what xformers was built for
    r"(?![\w.]{0,12}\+hotshoe)"  # hotshoe's stand-in, as pip lists it
)
_NOT_INSTALLED = re.compile(
    r"(?:build|built for:?|requires|needs|uninstall(?:ing|ed)|existing installation:) $"
)
_IN_A_COMMAND = re.compile(r"(?:install|add)(?: -[\w-]+| [\w\[\],-]+[=<>~]\S+)* $")
_IN_ADVICE = re.compile(r"(?:fix:|e\.g\.|\btry\b|please)[^.$]{0,60}install")
_SATISFIED = (  # what pip says after "Requirement already satisfied: name"
    rf"(?![\w-])\S{{0,60}} in [^()]{{1,300}}(?:\(from [^()]{{1,300}}\) )?\(({VERSION})[\w.+]*\)"
)
_RANGE = r"(?:\[[\w,-]{1,60}\])? ?((?:[=<>~!]=? ?\d[\d.]{0,12},? ?){1,3})"

_PAIR = r"(\d{1,4}\.\d{1,2})"
_WANTED = r"does not have build: ?torch"  # a client before 0.14 names the build that it looks for
_ARCH = r"(x86-64|amd64|aarch64|arm64)"
# The patterns for each fact, from the most to the least reliable. nvcc's version and the driver's
# limit are also called "CUDA version", and say nothing about torch.
_SOURCES = {
    "cuda": (
        rf"cuda used to build pytorch ?: ?{_PAIR}",
        rf"torch\.version\.cuda ?[:=]? ?{_PAIR}",
        rf"system cuda version \({_PAIR}\)",
    ),
    "rocm": (rf"rocm used to build pytorch ?: ?{_PAIR}", r"rocm(?: version)?:? ([5-9]\.\d)"),
    "arch": (
        rf"platform ?: ?[a-z]{{5,7}}-\S{{0,80}}?{_ARCH}",
        rf"architecture ?: ?{_ARCH}",
        rf"os ?: ?[^:]{{0,60}}\({_ARCH}\)",
        rf"system cpu \({_ARCH}\)",
        rf"{_WANTED}\S{{1,30}}-{_ARCH}",
        rf"\.cpython-3\d\d-{_ARCH}",
        rf"torch-2\.\S{{1,60}}linux[\d-]{{1,8}}{_ARCH}\.whl",
    ),
    "os": (
        r"platform ?: ?(linux|windows|macos|darwin)",
        r"os(?<![a-z-]os) ?: ?(?:microsoft )?(nt|windows|macos|ubuntu|debian|linux)\b",
        r"\.cpython-3\d\d-[\w-]{1,8}-(linux)",
        r"\\lib\\site-packages\\()",
        r"youre on (windows)",
        r":(?<=[ (][c-g]:)(?:\\[a-z]|/users/)()",
        r"win-amd64\.whl()",
        r"windows(?<![\w-]windows) ?1[01]()",
        r"win(?<![\w-]win)1[01]\b()",
    ),
    "glibc": (r"libc version ?: ?glibc-(2\.\d\d)", r"with-glibc(2\.\d\d)"),
    "driver": (r"driver version ?: ?(\d{3}\.\d{1,3}(?:\.\d{1,3})?)",),
    "gpu": (
        *(rf"{maker} (?:geforce )?({GPU})" for maker in ("nvidia", "tesla", "geforce")),
        rf"gpus?:? (?:\d ?x ?)?({GPU})",
        rf"x(?<= \dx) ?({GPU})",
        r"(rtx ?[2-5]0[5-9]0)",
        r"((?:[ahbv]100|[hb]200|b300|a800|h800)(?<![\w+/.-]....))(?![\w+/.])(?! or)",
    ),
    "capability": (
        rf"compute capability ?: ?{_PAIR}",
        r"your gpu has capability \((\d\d?, \d)\)",
        r"compute capabilities: \{(\d\d?\.\d)\}",
        r"rtx (50) series",
    ),
    "cxx11-abi": (r"glibcxx-use-cxx11-abi ?[=:] ?(0|1|true|false)\b",),
}
# Weaker signs of torch's CUDA version, for when torch's own version has no tag.
_CUDA_HINTS = (
    rf"-cuda{_PAIR}-cudnn",
    rf"pytorch-cuda(?: |==?){_PAIR}",
    rf"nvidia-cuda-runtime(?:-cu1\d)?(?: ?==? ?|[ -]| version: ){_PAIR}",
    rf"{_WANTED}\S{{1,12}}-cu(\d{{3}})-",
    r"/whl/(?:nightly/)?cu(\d{3})\b",
    rf"torch ?2\.[\d.]{{1,6}} \(?(?:built )?(?:with|for) cuda {_PAIR}",
    r"torch[ =]{0,2}2\.[\d.]{1,6}[ (+/-]{1,3}cu(\d{3})\b",
)
_SYSTEMS = {"macos": "darwin", "nt": "windows", "": "windows", "ubuntu": "linux", "debian": "linux"}
_WHEEL = re.compile(
    r"flash-attn(?:==|[ -])\d[\w.]{1,20}\+cu(?P<cuda>1\d)\d?\.?\d?"
    r"torch(?P<torch>2\.\d\d?|2\d{2,3})(?:\.\d)?(?:\.?cxx11abi(?P<abi>true|false))?"
)


class Wheel(NamedTuple):
    """What a flash-attn wheel's name says that it was built for."""

    cuda_major: int
    torch: tuple[int, int]
    cxx11_abi: bool | None


class Extracted(NamedTuple):
    facts: Facts
    doubts: dict[str, str]  # for each doubtful fact, why it may be wrong
    wheel: Wheel | None


def read_reports(texts: Sequence[str]) -> Extracted:
    facts: Facts = {}
    doubts: dict[str, str] = {}
    for package in _SPELLINGS:
        versions = _versions(package, texts)
        if versions:
            facts[package] = versions[-1]
        elif ranged := _from_a_range(package, texts):
            facts[package], which = ranged
            doubts[package] = f"{package} is given as a range, whose {which} is {ranged[0]}"
        if len({Version(version).public for version in versions}) > 1:
            listed = ", ".join(versions[-4:])
            doubts[package] = f"{package} appears as {listed}, and the last was taken"
    if facts.get("torch") == "2.10":
        doubts["torch"] = "a typed 'torch 2.10' sometimes means 2.1.0"
    for name, patterns in _SOURCES.items():
        if (value := _first(patterns, texts)) is not None:
            facts[name] = _canonical(name, value)
    facts = with_implied_facts(facts)
    if not {"cuda", "rocm"} & set(facts) and not facts.get("torch", "").endswith("+xpu"):
        if _first([r"cuda used to build pytorch ?: ?(none)"], texts) or (
            facts.get("os") == "darwin"
        ):
            facts["cuda"] = ABSENT
        elif hint := _first(_CUDA_HINTS, texts):
            facts["cuda"] = hint if "." in hint else f"{hint[:2]}.{hint[2]}"
    return Extracted(facts, doubts, _wheel(texts))


def _versions(package: str, texts: Sequence[str]) -> list[str]:
    """Return the most trusted versions of a package, in the order of their last appearance."""
    found: dict[int, dict[str, None]] = {}
    for text in texts:
        for trust, version in _mentions(package, text):
            seen = found.setdefault(trust, {})
            seen.pop(version, None)
            seen[version] = None
    best = list(found[max(found)])[-20:] if found else []
    every = [version for seen in found.values() for version in list(seen)[-20:]]
    # A shorter form of another is the same version: wrapped, abridged or without its tag.
    longest = (max((o for o in every if o.startswith(version)), key=len) for version in best)
    return list(dict.fromkeys(longest))


def _mentions(package: str, text: str) -> Iterator[tuple[int, str]]:
    """Yield each version of a package in the text, with how far it can be trusted."""
    for name in _SPELLINGS[package]:
        for found in re.finditer(_name(name) + _AFTER_NAME, text, re.ASCII):
            before = text[max(0, found.start() - 120) : found.start()]
            version = found["version"]
            in_a_command = "=" in found["link"] and _IN_A_COMMAND.search(before)
            if _NOT_INSTALLED.search(before[-24:]) or (in_a_command and _IN_ADVICE.search(before)):
                continue
            added_by_uv = found["link"] == "==" and f" {before}".endswith(" + ")
            if found["label"] or added_by_uv:
                yield _STATED, version
            elif (major := int(version.partition(".")[0])) in _LIKELY_MAJORS.get(package, [major]):
                yield _LISTED if found["link"] and not in_a_command else _MENTIONED, version
    for found in re.finditer(f"satisfied: {package}{_SATISFIED}", text, re.ASCII):
        yield _MENTIONED, found[1]  # pip may go on to replace it
    if package == "python":
        for pattern in (r"cpython-3(\d\d?)-", r"/python3\.(\d\d?)/(?:site|dist)-packages"):
            for found in re.finditer(pattern, text, re.ASCII):
                yield _IN_A_PATH, f"3.{found[1]}"
    if package == "torch":  # from the reasons that a `kernels` client gives
        for found in re.finditer(rf"environment torch version \({_PAIR}\)", text, re.ASCII):
            yield _STATED, found[1]
        for found in re.finditer(rf"with cuda \w{{1,5}} \(you have ({VERSION})", text, re.ASCII):
            yield _STATED, found[1]  # as xformers says it
        for found in re.finditer(rf"{_WANTED}2(\d\d?)-", text, re.ASCII):
            yield _STATED, f"2.{found[1]}"


def _from_a_range(package: str, texts: Sequence[str]) -> tuple[str, str] | None:
    """Return a release in the range of a requirements file, and which end of the range it is.

    A range that is open at the top says little, unless it demands a client that names versions.
    """
    releases = _TORCH_RELEASES if package == "torch" else known_releases(package)
    for found in re.finditer(_name(package) + _RANGE, texts[0], re.ASCII) if releases else ():
        before = texts[0][max(0, found.start() - 120) : found.start()]
        advised = _IN_A_COMMAND.search(before) and _IN_ADVICE.search(before)
        if advised or _NOT_INSTALLED.search(before[-24:]):
            continue
        try:
            accepted = SpecifierSet(found[1].strip(", "))
        except InvalidSpecifier:
            continue
        fitting = list(accepted.filter(releases))
        if fitting and "999" not in accepted and fitting[-1] != _TORCH_RELEASES[-1]:
            return str(fitting[-1]), "newest"
        if fitting and package == "kernels" and fitting[0] >= STABLE_ABI_CLIENT:
            return str(fitting[0]), "oldest known release"
        return None
    return None


def _name(name: str) -> str:
    """Match a whole name, and so neither `sentence-transformers` nor `torch` in a wheel's tag."""
    return rf"{name}(?<![a-z0-9.+]{name})(?<![a-z0-9]-{name})"


def _first(patterns: Sequence[str], texts: Sequence[str]) -> str | None:
    for pattern in patterns:
        found = (re.search(pattern, text, re.ASCII) for text in texts)
        if values := [match[1] for match in found if match]:
            return max(values, key=len)
    return None


def _canonical(name: str, value: str) -> str:
    if name == "arch":
        return canonical_arch(value.replace("-", "_"))
    if name == "capability":
        return "12.0" if value == "50" else value.replace(", ", ".")
    if name == "cxx11-abi":
        return "true" if value in ("1", "true") else "false"
    return value.upper() if name == "gpu" else _SYSTEMS.get(value, value)


def _wheel(texts: Sequence[str]) -> Wheel | None:
    """Return the last flash-attn wheel that is named. Earlier ones were tried and replaced."""
    last = deque((found for text in texts for found in _WHEEL.finditer(text)), maxlen=1)
    if not last:
        return None
    found = last[0]
    torch = found["torch"]  # "2.8", or with a patch level and no dots: "280", "2100"
    minor = torch[2:] if "." in torch else torch[1:-1]
    if re.fullmatch(r"21\d", torch):  # this could be 2.1.x or 2.1x
        return None
    abi = found["abi"] == "true" if found["abi"] else None
    return Wheel(int(found["cuda"]), (2, int(minor)), abi)
