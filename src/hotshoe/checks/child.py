"""The process in which one job runs, since a bad launch can end it.

It appends one JSON object a line to a file, because providers print to stdout themselves.
"""

import ctypes
import json
import os
import pkgutil
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from hotshoe.checks.results import Finding, Result
from hotshoe.checks.workers import Job, Step
from hotshoe.core.errors import Reason, UnavailableError

_PR_SET_PDEATHSIG = 1


def main(report: Path, job: Job, parent: int) -> None:
    _end_with(parent)  # before torch is imported, which takes seconds
    from hotshoe.checks.devices import checked_device

    def say(**fields: object) -> None:
        with report.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    checked_device(job.device)
    try:
        build = _loaded(job)
    except UnavailableError as error:
        detail = "; ".join(reason.message for reason in error.reasons)
        finding = Finding("skipped", detail, {"unavailable": list(map(asdict, error.reasons))})
        say(result=Result(job.stage, job.provider, None, finding).as_json())
        return
    say(build=build)
    for case in job.cases:
        finding = _finding(job, case)
        # After a failed launch on an accelerator, every later one in this process fails too.
        is_spoilt = finding.status == "crashed" and job.device != "cpu"
        result = Result(job.stage, job.provider, case, finding, build)
        say(result=result.as_json(), is_last=is_spoilt)
        if is_spoilt:
            return


def _end_with(parent: int) -> None:
    """A child that outlived a killed run would hold the device while the next run is timed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            sys.exit(1)


def _loaded(job: Job) -> str | None:
    """The provider's build. Raises `UnavailableError` if it can serve no call on the device."""
    from hotshoe.core.host import detect_host
    from hotshoe.core.request import Request
    from hotshoe.selection import names

    if job.provider == names.AUTO:
        return None
    kernel, host = names.provider_named(job.provider).load(), detect_host(job.device)
    refusals = kernel.capabilities.unsupported_reasons(
        Request(job.device, "bfloat16", 4, 4, 64, 64), host
    )
    obstacles: tuple[Reason, ...] = kernel.capabilities.unavailable_reasons(host) or tuple(
        it for it in refusals if not it.is_about_the_call or it.code == "unsupported-device"
    )
    if obstacles:
        raise UnavailableError(f"{job.provider} cannot run on {job.device}", obstacles)
    return kernel.build


def _finding(job: Job, case: str) -> Finding:
    from hotshoe.checks.devices import synchronize
    from hotshoe.core.causes import described

    finding = Finding("passed")
    try:
        step: Step = pkgutil.resolve_name(job.step)
        finding = step(job.provider, job.device, case)
        synchronize(job.device)
    except Exception as error:
        return Finding("crashed", finding.detail if not finding.holds else described(error))
    return finding


if __name__ == "__main__":
    main(Path(sys.argv[1]), Job(*json.loads(sys.argv[2])), int(sys.argv[3]))
