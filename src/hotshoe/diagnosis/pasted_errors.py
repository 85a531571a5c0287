"""Finds the errors in a paste: first whose each is, then its cause, then the fix that suits."""

import re
import typing
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotshoe.core.causes import CAUSES, Cause, squeeze
from hotshoe.core.causes.cause import ANY, Kind, compiled
from hotshoe.diagnosis import ownership, pasted_builds
from hotshoe.diagnosis.advice import Advice, traits_in
from hotshoe.diagnosis.knowledge.owners import BY_NAME, Owner
from hotshoe.diagnosis.machine import Machine
from hotshoe.diagnosis.report import Finding

_MOST_PLACES = 200  # of one pattern, that differ in more than their numbers
_SAME_ERROR = 200  # characters
_NEAR = 4000
_MOST_FINDINGS = 4
_ENDS = 2**20  # a long log shows its program and platform at its start, its end or its errors
_KINDS = typing.get_args(Kind)
_ANY_MODEL = BY_NAME["a model's attention"]
_LIKELY = compiled("flash|att(?:n|ention)|xformers|sage_?att")
_NO_DIGITS = str.maketrans("", "", "0123456789")

UNRECOGNISED = Cause(
    "unrecognised",
    "symptom",
    (
        *("error[:(]", "exception:", "AssertionError", "Assertion.{0,120}?failed", "assert(?!ion)"),
        *("Segmentation fault", "core dumped", "fatal :", "Error running", "terminate called"),
    ),
    "doctor does not know this error",
    "{without}",
    "any",
    "",
    only_for=ANY,
)
# People also paste a bare message. These count only in the words of an owner.
_COMPLAINTS = ("not support", "unsupported", "only support", "failed", "cannot", "not available")
_NEVER_ATTENTIONS = compiled(
    r".{0,60}?(?:out of memory|size mismatch for|mat1 and mat2|Missing key|NCCL|Keyboard)"
)
NOT_ATTENTION = Finding(
    "not-attention",
    "info",
    "the paste holds an error, and neither its traceback nor its words point to attention",
    "take it to the package in the last frame of the traceback",
)


class _Error(NamedTuple):
    cause: Cause
    owner: Owner | None  # None if nothing shows whose it is


def error_findings(
    pasted: str, readings: Sequence[str], machine: Machine, earlier: Sequence[Finding]
) -> list[Finding]:
    """The deepest cause comes first. `earlier` holds the findings that the versions gave."""
    texts = list(dict.fromkeys(map(squeeze, readings)))
    surroundings: dict[_Error, str] = {}
    has_foreign = False
    for text in texts:
        found, is_foreign = _errors_in(text)
        has_foreign |= is_foreign
        for error, start in found:
            surroundings.setdefault(error, text[max(0, start - _NEAR) : start + _NEAR])
    # The readings have lost the prefixes of lines, which name programs.
    whole = "".join(squeeze(it[:_ENDS] + it[_ENDS:][-_ENDS:]) for it in (pasted, *texts[-1:]))
    findings: list[Finding] = []
    for error in _deepest(list(surroundings)):
        cause, owner = error
        advice = Advice(machine, traits_in(surroundings[error], whole), owner, cause)
        subject = f"{owner.name}: " if owner else ""
        general = Finding(cause.code, "error", subject + cause.meaning, advice.fix(cause.ways))
        if cause.remedy is None:
            findings.append(general)
        else:
            findings += pasted_builds.refined(general, cause, texts[-1], machine, earlier, advice)
    has_own = any(not it.cause.is_warning for it in surroundings)
    return [NOT_ATTENTION] if has_foreign and not has_own else findings


def _deepest(errors: list[_Error]) -> list[_Error]:
    """Keep one cause for each owner. The later kinds are how the earlier ones look from above."""

    def depth(error: _Error) -> tuple[bool, bool, bool, int]:
        is_apart = error.cause.is_warning and error.owner not in stopped
        is_unknown = error.cause is UNRECOGNISED
        return is_apart, is_unknown, error.owner is None, _KINDS.index(error.cause.kind)

    stopped = {it.owner for it in errors if not it.cause.is_warning}
    kept: dict[Owner | None, _Error] = {}
    for error in sorted(errors, key=depth):
        is_vague = error.cause.kind in ("missing", "symptom") or error.cause.is_warning
        is_vague |= error.owner is None or error.owner is _ANY_MODEL
        if not (kept and is_vague):
            kept.setdefault(error.owner, error)
    return list(kept.values())[:_MOST_FINDINGS]


def _errors_in(text: str) -> tuple[list[tuple[_Error, int]], bool]:
    """The errors that are attention's or may be, with their places; and whether any is not."""
    errors: list[tuple[_Error, int]] = []
    taken = bytearray(len(text))  # the places where an earlier cause has matched
    has_foreign = False
    for cause in (*CAUSES, UNRECOGNISED):
        reach = _SAME_ERROR if cause.only_for else 0
        for found in _places(_expressions(cause), text):
            start, end = found.span()
            if 1 in taken[max(0, start - reach) : end + reach]:
                continue
            if cause.context and not compiled(cause.context).search(text, start - _NEAR, end):
                continue
            nearby = text[max(0, start - 2 * _SAME_ERROR) : end + 2 * _SAME_ERROR]
            if cause.unless and compiled(cause.unless).search(nearby):
                taken[start:end] = b"\1" * (end - start)
                continue
            is_ours, owner = _owner(cause, text, found)
            has_foreign |= not is_ours
            if is_ours:
                errors.append((_Error(cause, owner), start))
                taken[start:end] = b"\1" * (end - start)
    if not errors and not has_foreign:
        for found in _places([compiled(it) for it in _COMPLAINTS], text):
            signs = ownership.evidence_at(text, *found.span())
            if owner := signs.words or signs.before:
                errors.append((_Error(UNRECOGNISED, owner), found.start()))
    return errors, has_foreign


def _owner(cause: Cause, text: str, found: re.Match[str]) -> tuple[bool, Owner | None]:
    """Whether the error may be attention's, and its owner if something shows one."""
    if name := found.groupdict().get("package"):
        return True, ownership.owner_named(name)
    if cause is UNRECOGNISED and _NEVER_ATTENTIONS.match(text, found.end()):
        return False, None
    signs = ownership.evidence_at(text, *found.span())
    is_installers = cause.kind in ("wheel", "build", "toolchain") or cause.code == "build-failed"
    is_a_guess = signs.is_foreign or bool(cause.only_for) or cause.kind == "toolchain"
    candidates = (
        signs.file,
        BY_NAME[cause.owner] if cause.owner else None,
        signs.line,
        signs.installing if is_installers else None,
        signs.words if not signs.is_foreign or cause is UNRECOGNISED else None,
        None if signs.is_foreign else signs.before,
        None if is_a_guess else signs.named,
    )
    owner = next(filter(None, candidates), None)
    if cause.only_for:
        return bool(owner and (cause.only_for == ANY or owner.name in cause.only_for)), owner
    return bool(owner) or not signs.is_foreign, owner


def _places(expressions: Sequence[re.Pattern[str]], text: str) -> Iterator[re.Match[str]]:
    """Ranks repeat an error, and it is judged once. Among very many, only the likely ones are."""
    for expression in expressions:
        seen: set[str] = set()
        for found in expression.finditer(text):
            key = text[max(0, found.start() - 200) : found.end() + 60].translate(_NO_DIGITS)
            if key not in seen and (len(seen) < _MOST_PLACES or _LIKELY.search(key)):
                seen.add(key)
                yield found
            if len(seen) == 2 * _MOST_PLACES:
                break


def _expressions(cause: Cause) -> list[re.Pattern[str]]:
    return [compiled(it.replace("{package}", ownership.PACKAGE)) for it in cause.patterns]
