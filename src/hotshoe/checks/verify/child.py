"""The process in which one provider is judged, since a bad launch can end it.

It appends one JSON object a line to a file: providers print to stdout themselves.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from hotshoe.checks.verify.matrix import CASES, judge
from hotshoe.core.errors import UnavailableError
from hotshoe.core.host import detect_host
from hotshoe.selection.names import provider_named


def main(report: Path, name: str, device: str, first_case: int) -> None:
    def say(**fields: object) -> None:
        with report.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    provider, host = provider_named(name), detect_host(device)
    try:
        kernel = provider.load()
    except UnavailableError as error:
        say(unavailable=list(map(asdict, error.reasons)))
        return
    obstacles = kernel.capabilities.obstacles(host)
    if not obstacles:
        refusals = kernel.capabilities.refusals(CASES[0].request(device, "bfloat16"), host)
        elsewhere = ("unsupported-device",)
        obstacles = tuple(it for it in refusals if not it.is_about_the_call or it.code in elsewhere)
    if obstacles:
        say(unavailable=list(map(asdict, obstacles)))
        return
    say(build=kernel.build)
    for case in CASES[first_case:]:
        outcome = judge(provider, case, device)
        say(outcome=asdict(outcome))
        if outcome.status == "crashed" and host.device_type != "cpu":
            return  # after a failed launch, every later one in this process fails too


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
