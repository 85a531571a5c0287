"""Finds the errors in a paste: first whose each is, then its cause, then the fix that suits."""

import re
import typing
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotshoe.core.causes import CAUSES, Cause, squeeze
from hotshoe.core.causes.cause import ANY, Kind, compiled
from hotshoe.diagnosis import ownership, paste, pasted_builds
from hotshoe.diagnosis.advice import Advice, traits_in
from hotshoe.diagnosis.asides import without_asides
from hotshoe.diagnosis.knowledge import wording
from hotshoe.diagnosis.knowledge.owners import BY_NAME, Owner
from hotshoe.diagnosis.machine import Machine
from hotshoe.diagnosis.report import Finding

_MOST_PLACES = 200  # of one pattern, that differ in more than their numbers
_SAME_ERROR = 200  # characters
_NEAR = 4000
_MOST_FINDINGS = 4
_ENDS = 2**20  # a long log shows its program and platform at its start, its end or its errors
_BY_AN_ERROR, _BY_A_WARNING = b"\1", b"\2"
_KINDS = typing.get_args(Kind)
_ANY_MODEL = BY_NAME["a model's attention"]
_LIKELY = compiled("flash|att(?:n|ention)|xformers|sage_?att")
_NO_DIGITS = str.maketrans("", "", "0123456789")

UNRECOGNISED = Cause(
    "unrecognised",
    "symptom",
    wording.ERRORS,
    "doctor does not know this error",
    {
        "of:any": "{without}",
        "in:any": "{off}; {find_the_kernel}",
        "": "{any_off}; {find_the_kernel}",
    },
    "any",
    "",
    only_for=ANY,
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
    is_warning: bool = False  # the program went on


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
        cause, owner, _ = error
        advice = Advice(machine, traits_in(surroundings[error], whole), owner, cause)
        subject = f"{owner.name}: " if owner else ""
        general = Finding(cause.code, "error", subject + cause.meaning, advice.fix(cause.ways))
        if cause.remedy is None:
            findings.append(general)
        else:
            findings += pasted_builds.refined(general, cause, texts[-1], machine, earlier, advice)
    has_own = any(not it.is_warning for it in surroundings)
    if (has_foreign and not has_own) or (findings and _fails_elsewhere(pasted)):
        return [NOT_ATTENTION]
    return findings


def _fails_elsewhere(pasted: str) -> bool:
    """Whether only someone else's error is left once the asides about attention are gone."""
    rest = without_asides(pasted)
    if rest is pasted:
        return False
    found = [_errors_in(squeeze(it)) for it in paste.readings(rest)]
    has_own = any(not error.is_warning for errors, _ in found for error, _ in errors)
    return not has_own and any(has_foreign for _, has_foreign in found)


def _deepest(errors: list[_Error]) -> list[_Error]:
    """Keep one cause for each owner. The later kinds are how the earlier ones look from above."""

    def depth(error: _Error) -> tuple[bool, bool, bool, int]:
        is_apart = error.is_warning and error.owner not in stopped
        is_unknown = error.cause is UNRECOGNISED
        return is_apart, is_unknown, error.owner is None, _KINDS.index(error.cause.kind)

    stopped = {it.owner for it in errors if not it.is_warning}
    kept: dict[Owner | None, _Error] = {}
    for error in sorted(errors, key=depth):
        is_vague = error.cause.kind in ("missing", "symptom") or error.is_warning
        is_vague |= error.owner is None or error.owner is _ANY_MODEL
        if not (kept and is_vague):
            kept.setdefault(error.owner, error)
    return list(kept.values())[:_MOST_FINDINGS]


def _errors_in(text: str) -> tuple[list[tuple[_Error, int]], bool]:
    """The errors that are attention's or may be, with their places; and whether any is not."""
    errors: list[tuple[_Error, int]] = []
    taken = bytearray(len(text))  # the places where an earlier cause has matched
    has_foreign = has_marked = False
    for cause in (*CAUSES, UNRECOGNISED):
        reach = _SAME_ERROR if cause.only_for else 0
        for found in _places(_expressions(cause), text):
            start, end = found.span()
            if taken[start] or _BY_AN_ERROR in taken[max(0, start - reach) : end + reach]:
                continue
            if cause.context and not compiled(cause.context).search(text, start - _NEAR, end):
                continue
            nearby = text[max(0, start - 2 * _SAME_ERROR) : end + 2 * _SAME_ERROR]
            if cause.unless and compiled(cause.unless).search(nearby):
                taken[start:end] = _BY_AN_ERROR * (end - start)
                continue
            is_ours, owner = _owner(cause, text, found)
            is_warning = cause.is_warning or _is_a_warning(cause, text, start, end)
            has_foreign |= not is_ours and not is_warning
            has_marked |= cause is UNRECOGNISED and not is_warning
            if is_ours:
                errors.append((_Error(cause, owner, is_warning), start))
                end = min(end + cause.quotes, len(text))
                taken[start:end] = (_BY_A_WARNING if is_warning else _BY_AN_ERROR) * (end - start)
    if all(error.is_warning for error, _ in errors):
        errors += _cut_traceback(text)
    if not errors and not has_marked:
        errors += _bare_complaints(ownership.without_notices(text), taken)
    if all(error.is_warning and error.cause.kind == "symptom" for error, _ in errors):
        failures = compiled(wording.TROUBLES if errors else wording.FAILURES).finditer(text)
        has_foreign |= any(not taken[it.start()] for it in failures)
    return errors, has_foreign


def _cut_traceback(text: str) -> list[tuple[_Error, int]]:
    """A paste that ends among an owner's frames has lost its message, and is still an error."""
    owner, tail = ownership.at_the_cut(text), text[-_NEAR:]
    if owner is None or compiled(wording.LEVELS).search(tail.rpartition(".py,line")[2]):
        return []
    if compiled(wording.NEVER_ATTENTIONS).search(tail) or "assertionerror" in tail:
        return []
    return [(_Error(UNRECOGNISED, owner), len(text))]


def _bare_complaints(text: str, taken: bytearray) -> Iterator[tuple[_Error, int]]:
    """People also paste a message without its type. It counts only beside an owner's words."""
    for found in _places([compiled(it) for it in wording.COMPLAINTS], text):
        start, end = found.span()
        if any(taken[max(0, start - _SAME_ERROR) : end + _SAME_ERROR]):
            continue
        signs = ownership.evidence_at(text, max(0, start - 70), end)
        owner = signs.file or (None if signs.is_foreign else signs.words or signs.before)
        if owner and not _is_a_warning(UNRECOGNISED, text, start, end):
            yield _Error(UNRECOGNISED, owner), start


def _is_a_warning(cause: Cause, text: str, start: int, end: int) -> bool:
    """Whether the program printed this message and went on."""
    if cause.kind in ("wheel", "build", "toolchain"):  # a build warns of what then stops it
        return False
    lead = text[max(0, start - _SAME_ERROR) : end].rpartition("error")[2]
    rest = text[end : end + 2 * _SAME_ERROR].partition("traceback")[0]
    if compiled(wording.SKIPPED).search(lead + rest):
        return True
    levels = list(compiled(wording.LEVELS).finditer(text, start - _SAME_ERROR // 2, end))
    if levels and levels[-1]["warning"]:
        return True
    sequel = text[end : end + _SAME_ERROR // 2].partition("traceback")[0]
    return not levels and bool(compiled(wording.WENT_ON).search(sequel))


def _owner(cause: Cause, text: str, found: re.Match[str]) -> tuple[bool, Owner | None]:
    """Whether the error may be attention's, and its owner if something shows one."""
    if name := found.groupdict().get("package"):
        return True, ownership.owner_named(name)
    is_unknown = cause is UNRECOGNISED
    if is_unknown and compiled(wording.NEVER_ATTENTIONS).match(text, found.start()):
        return False, None
    signs = ownership.evidence_at(text, *found.span())
    message = text[max(0, found.start() - 30) : found.end() + _SAME_ERROR // 2]
    frame = text[max(0, found.start() - 2 * _SAME_ERROR) : found.start()].rpartition("error")[2]
    is_kernels = cause.kind in ("device", "resources") and not cause.only_for
    if is_unknown and compiled(wording.KERNEL_FAULTS).search(message + frame):
        is_kernels = not compiled(wording.OTHER_KERNELS).search(frame + message)
    is_bare = is_unknown and not compiled(wording.ABOUT_THE_MODEL).search(message)
    is_installers = cause.kind in ("wheel", "build", "toolchain") or cause.code == "build-failed"
    is_foreign = signs.is_foreign or (is_installers and signs.is_foreign_install)
    is_a_guess = is_foreign or bool(cause.only_for) or cause.kind == "toolchain"
    candidates = (
        signs.file,
        BY_NAME[cause.owner] if cause.owner else None,
        signs.line,
        signs.installing if is_installers or (is_unknown and not is_foreign) else None,
        signs.words if not is_foreign or is_unknown else None,
        None if is_foreign else signs.before if is_kernels or not is_unknown else signs.called,
        None if is_a_guess else signs.named,
        signs.hinted if is_kernels or (is_bare and not is_foreign) else None,
    )
    owner = next(filter(None, candidates), None)
    if cause.only_for and not (is_unknown and is_kernels):
        return bool(owner and (cause.only_for == ANY or owner.name in cause.only_for)), owner
    return bool(owner) or not is_foreign, owner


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
