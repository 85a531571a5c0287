"""Why a kernel that a watched program had, asked for or was expected to run never ran."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from hotshoe.core.causes import known_cause
from hotshoe.core.errors import InputError
from hotshoe.observe.expectation import asked_in_vain
from hotshoe.observe.kernels import matches
from hotshoe.observe.receipts import Receipt, Remark

_SECONDS_FOR_A_PROVIDER = 120
_HOW_TO_SELECT = (
    "select it: attn_implementation=... in transformers, set_attention_backend(...) in diffusers, "
    "or hotshoe.attach(model, {!r})"
)


def unused_kernels(
    receipts: list[Receipt], remarks: list[Remark], expected: Sequence[str]
) -> Iterator[str]:
    """Yield the report's lines. They come one by one, since doctor takes seconds for each."""
    how: dict[str, str] = {}
    errors: dict[str, str] = {}
    for name, remark in asked_in_vain(receipts, remarks):
        how[name], errors[name] = "was asked for", remark.detail or errors.get(name, "")
    newest = max((_generation(it.provider) for it in receipts), default=0)
    for remark in remarks:
        is_named = remark.subject.partition("-")[0] in how and remark.subject not in how
        if remark.code == "installed" and _generation(remark.subject) > newest and not is_named:
            how[remark.subject] = "is installed"
    for name in expected:
        is_covered = any(f"{it}-".startswith(f"{name}-") for it in how)
        if _generation(name) and not is_covered and not any(matches(it, name) for it in receipts):
            how[name] = "was expected"
    is_same_python = all(it.subject == sys.prefix for it in remarks if it.code == "python")
    for name, verb in how.items():
        yield f"never ran: {name} {verb}"
        if error := errors.get(name, ""):
            yield f"    the program got: {error}"
        is_absent = error.startswith("ModuleNotFoundError") and name not in expected
        if is_absent and verb == "was asked for":  # many programs try each package in turn
            yield f"    for a way to install it here: hotshoe doctor --require {name}"
        elif is_same_python:
            yield from _doctors_cause(name, error, is_installed=verb == "is installed")
        else:
            yield f"    for the cause, in the program's Python: hotshoe doctor --require {name}"


def _doctors_cause(name: str, error: str, is_installed: bool) -> Iterator[str]:
    from hotshoe.diagnosis import live

    with suppress(InputError):  # doctor knows only hotshoe's providers
        report = live.diagnose([name], _SECONDS_FOR_A_PROVIDER, lambda name: None)
        if report.holds:
            fix = "mend that error" if error else _HOW_TO_SELECT.format(name)
            yield f"    doctor finds that it works here, so {fix}"
            return
        # Of a family's members, one that is there and broken says the most.
        findings = [it for it in report.findings if it.severity == "error"]
        present = [it for it in findings if it.code != "not-installed"]
        if not present and is_installed:  # beside the script, where doctor does not look
            findings = [it for it in [known_cause(error)] if it]  # type: ignore[misc]
        for finding in present[:2] or findings[-1:]:
            yield f"    cause: {finding.message} [{finding.code}]"
            yield f"    fix: {finding.fix}"


def _generation(name: str) -> int:
    """FlashAttention's, or 0 for another kernel."""
    return int(name[2]) if name[:3] in ("fa2", "fa3", "fa4") else 0
