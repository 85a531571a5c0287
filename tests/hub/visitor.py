"""Selects backends and computes through them, in forks of a process that has loaded torch.

Each line of stdin lists visits to run at once: an environment, then backends. Each line of stdout
lists their outcomes. The clients read their settings at import, so only the forks import them.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch

import hotshoe

sys.path.append(str(Path(__file__).parent.parent))
import comparing


def compute(lse=True):
    q, k, v = comparing.tensors(dtype=torch.bfloat16)
    return comparing.assert_matches(None, q, k, v, lse=lse, causal=True)


def outcome(backend):
    limit = "0.3" if "silent" in backend else os.environ.get("VISIT_TIMEOUT", "60")
    os.environ["HOTSHOE_HUB_TIMEOUT"] = limit
    try:
        scope = hotshoe.use(backend)
    except hotshoe.UnavailableError as error:
        return {
            "codes": [reason.code for reason in error.reasons],
            "text": str(error),
            "chained": error.__cause__ is not None,
        }
    with scope:
        receipt = compute(lse="fa2" not in backend)
    return {"provider": receipt.provider, "build": receipt.build}


def visit(pipe, environment, *backends):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment["PYTHONPATH"].split(os.pathsep))
    try:
        raise ConnectionError("Callers load a kernel while they handle an error of their own.")
    except ConnectionError:
        pipe.send({backend: outcome(backend) for backend in backends})


def start(wanted):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=visit, args=(theirs, *wanted))
    child.start()
    theirs.close()
    return child, ours


def finish(child, pipe):
    try:
        return pipe.recv() if pipe.poll(300) else child.kill()
    except EOFError:
        return None
    finally:
        child.join()


time.sleep = lambda seconds: None  # huggingface_hub pauses 23 s in all between its retries
torch.set_num_threads(1)  # a thread pool does not survive a fork
with hotshoe.use("torch-sdpa"):
    compute(lse=False)
assert not {"kernels", "huggingface_hub"} & set(sys.modules)
for line in sys.stdin:
    started = [start(wanted) for wanted in json.loads(line)]
    print(json.dumps([finish(*child) for child in started]), flush=True)
