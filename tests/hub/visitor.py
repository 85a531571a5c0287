"""Selects each backend on the command line, computes through it, and prints the outcomes."""

import json
import os
import sys
import time
from pathlib import Path

import torch

import hotshoe

sys.path.append(str(Path(__file__).parent.parent))
import comparing


def visit(backend):
    os.environ["HOTSHOE_HUB_TIMEOUT"] = "0.3" if "silent" in backend else "60"
    try:
        scope = hotshoe.use(backend)
    except hotshoe.UnavailableError as error:
        return {
            "codes": [reason.code for reason in error.reasons],
            "text": str(error),
            "chained": error.__cause__ is not None,
        }
    with scope:
        q, k, v = comparing.tensors(dtype=torch.bfloat16)
        receipt = comparing.assert_matches(None, q, k, v, lse="fa2" not in backend, causal=True)
    return {"provider": receipt.provider, "build": receipt.build}


time.sleep = lambda seconds: None  # huggingface_hub pauses 23 s in all between its retries
print(json.dumps([visit(backend) for backend in sys.argv[1:]]))
