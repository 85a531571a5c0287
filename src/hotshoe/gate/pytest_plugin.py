"""`@pytest.mark.hotshoe("fa3-hub")`: the test fails unless that provider really ran in it.

pytest loads this wherever hotshoe is installed, so torch is imported only for a marked test.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from hotshoe.core.errors import InputError

if TYPE_CHECKING:
    from hotshoe.gate.evidence import Evidence

__all__: list[str] = []

_MARKER = "hotshoe"
_EVIDENCE: "pytest.StashKey[Evidence]" = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(*providers, only=False): fail, and never skip, unless each provider ran in "
        f"the test; with only=True, fail if any other attention kernel ran",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    try:
        names, _ = _requirements(item)
    except InputError:  # `pytest_runtest_makereport` reports a wrong marker
        names = []
    if not names:
        yield
        return
    from hotshoe.gate.evidence import Evidence

    item.stash[_EVIDENCE] = Evidence()
    with item.stash[_EVIDENCE].collecting(names):
        yield


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # outermost, to overrule skip and xfail
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    is_decisive = report.when == "call" or (report.when == "setup" and report.skipped)
    if not is_decisive or report.failed or item.get_closest_marker(_MARKER) is None:
        return
    has_skipped = report.skipped and not hasattr(report, "wasxfail")
    fault = _fault(item) or ("a marked test must not skip" if has_skipped else None)
    if fault is None:
        return
    if report.skipped and isinstance(report.longrepr, tuple):
        fault += f"\nThe test tried to skip. {report.longrepr[2]}"
    elif report.longrepr:
        fault += f"\n{report.longrepr}"
    vars(report).pop("wasxfail", None)
    report.outcome, report.longrepr = "failed", f"hotshoe: {fault}"


def _requirements(item: pytest.Item) -> tuple[list[str], bool]:
    """Return the providers and `only`, added up over the markers of a test, class and module."""
    markers = list(item.iter_markers(_MARKER))
    if not markers:
        return [], False
    if any(not it.args or it.kwargs.keys() - {"only"} for it in markers):
        raise InputError(
            f"the marker is {_MARKER}(*providers, only=False), with at least one provider"
        )
    from hotshoe.observe.expectation import single_name

    names = dict.fromkeys(single_name(name) for it in markers for name in it.args)
    return list(names), any(it.kwargs.get("only") for it in markers)


def _fault(item: pytest.Item) -> str | None:
    """Say how the test falls short of its markers, or return None if it meets them."""
    try:
        names, only = _requirements(item)
    except InputError as error:
        return str(error)
    from hotshoe.observe.kernels import matches

    evidence = item.stash.get(_EVIDENCE, None)
    seen = [] if evidence is None else evidence.receipts
    if evidence is not None and (faults := evidence.remarked("fault")):
        return f"the observer failed, so nothing is proved: {faults[0]}"
    ran = ", ".join(dict.fromkeys(f"{it.provider} ({it.build})" for it in seen))
    if absent := [name for name in names if not any(matches(it, name) for it in seen)]:
        others = f"{ran} did" if ran else "no call was seen"
        return f"{' and '.join(absent)} did not run; {others}"
    if only and not all(any(matches(it, name) for name in names) for it in seen):
        return f"only {' and '.join(names)} may run, and these did: {ran}"
    return None
