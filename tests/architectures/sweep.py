"""Try every architecture, each in a process of its own, and print a line of JSON for each.

PYTHONPATH=tests python -m architectures.sweep [host or name]...
"""

import dataclasses
import json
import multiprocessing
import resource
import signal
import sys

import torch
import transformers

from architectures import trial

SECONDS, BYTES = 600, 8 * 2**30


def _report(host, name):
    signal.alarm(SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    _print(trial.examine(host, name))


def _print(outcome):
    print(json.dumps(dataclasses.asdict(outcome)), flush=True)


def main(wanted):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    transformers.logging.set_verbosity_error()
    trial.examine("transformers", "llama")  # the children inherit its imports and first-use checks
    for host, builder in trial.BUILDERS.items():
        for name in builder.names():
            if not wanted or name in wanted or host in wanted:
                child = multiprocessing.get_context("fork").Process(
                    target=_report, args=(host, name)
                )
                child.start()
                child.join()
                if child.exitcode:
                    _print(trial.Outcome(host, name, "fault", f"exit status {child.exitcode}"))


if __name__ == "__main__":
    main(sys.argv[1:])
