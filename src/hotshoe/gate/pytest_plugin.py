"""`@pytest.mark.hotshoe("fa3-hub")`: the test fails unless that provider really ran in it.

pytest loads this wherever hotshoe is installed, so torch is imported only for a marked test.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from hotshoe.core.errors import InputError

if TYPE_CHECKING:
    from hotshoe.gate.kernels import Sightings

__all__: list[str] = []

_MARKER = "hotshoe"
_SEEN: "pytest.StashKey[Sightings]" = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(*providers, only=False): fail, and never skip, unless each provider ran in "
        f"the test; with only=True, fail if any other attention kernel ran",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    try:
        names, only = _demands(item)
    except InputError:  # the report says so
        names, only = [], False
    if not names:
        yield
        return
    from hotshoe.gate.watch import Watch

    with Watch(profile=_profiles(names, only)) as watch:
        item.stash[_SEEN] = watch.seen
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


def _demands(item: pytest.Item) -> tuple[list[str], bool]:
    """Markers add up: a test's own does not lift that of its class or module."""
    markers = list(item.iter_markers(_MARKER))
    if not markers:
        return [], False
    if any(not it.args or it.kwargs.keys() - {"only"} for it in markers):
        raise InputError(
            f"the marker is {_MARKER}(*providers, only=False), with a provider or more"
        )
    from hotshoe.gate.kernels import one_name

    names = dict.fromkeys(one_name(name) for it in markers for name in it.args)
    return list(names), any(it.kwargs.get("only") for it in markers)


def _profiles(names: list[str], only: bool) -> bool:
    """Where it can, it leaves torch's profiler to the test."""
    return only or any(name.startswith("torch-") for name in names)


def _fault(item: pytest.Item) -> str | None:
    try:
        names, only = _demands(item)
    except InputError as error:
        return str(error)
    seen = item.stash.get(_SEEN, None) or ()
    ran = ", ".join(dict.fromkeys(f"{it.provider} ({it.build})" for it in seen))
    if absent := [name for name in names if not any(it.answers_to(name) for it in seen)]:
        others = f"{ran} did" if ran else "no call was seen"
        unseen = "" if _profiles(names, only) else " (stock SDPA is seen only with only=True)"
        return f"{' and '.join(absent)} did not run; {others}{unseen}"
    if only and not all(any(map(it.answers_to, names)) for it in seen):
        return f"only {' and '.join(names)} may run, and these did: {ran}"
    return None
