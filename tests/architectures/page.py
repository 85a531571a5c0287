"""docs/architectures.md, from a sweep. Run this to renew it:

PYTHONPATH=tests python -m architectures.page [the sweep's saved output]
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

TESTS = Path(__file__).parent.parent
PAGE = TESTS.parent / "docs/architectures.md"
NOT_ON_FLASH = {
    "": "On `cpu` and on FlashAttention",
    "unsupported-float-mask": "Not on FlashAttention: a position bias or selected keys",
    "unsupported-bool-mask": "Not on FlashAttention: chunks, or another pattern in a mask",
    "unsupported-sinks": "Not on FlashAttention 2: sinks, which 4 and vLLM's 3 have",
    "unsupported-head-dim": "Not on FlashAttention: a head size above 256",
}
REFUSALS = {
    "no module calls": "No attention was found",
    "another function": "Only linear, deformable or neighbourhood attention",
    "softmax itself|calls neither": "Some attention is written by hand",
    "itself|flex": "Some attention calls another kernel",
}
INTRODUCTION = """# Architectures

What [`attach`](hosts.md) does with a tiny model of each type in transformers {transformers},
and of each class in diffusers {diffusers}. Of {tried}, {built} could be built from their defaults.

A served model gave the stock result, to 0.001 of its norm in float32, in each of these passes that
the stock model can make: a padded batch, cached generation, and training with its gradients. It did
so on `cpu` and on a CPU double with FlashAttention 2's functions, and trained with dropout on
`cpu`. A text model with a vision tower got an image where one could be fitted. A refused model
stays unchanged, and `skip` serves the rest of it.

`pytest -m slow tests/architectures` repeats this, and `tests/architectures/page.py` writes this
page.
"""


def sweep():
    command = [sys.executable, "-m", "architectures.sweep"]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    return subprocess.run(command, env=environment, check=True, text=True, stdout=-1).stdout


def outcomes(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def _section(outcome):
    if outcome["state"] == "served":
        code = outcome["why_not_flash"]
        return "Served", NOT_ON_FLASH.get(code, f"Not on FlashAttention: `{code}`")
    if outcome["state"] == "refused":
        return "Refused", next(it for key, it in REFUSALS.items() if re.search(key, outcome["why"]))
    return "Not tried", "No tiny stock model ran"


def text(found):
    sections = defaultdict(lambda: defaultdict(list))
    for it in found:
        others = f" (its {' and '.join(it['other_attention'])} stays stock)"
        sections[_section(it)][it["host"]].append(it["name"] + others * bool(it["other_attention"]))
    versions = {host: version(host) for host in ("transformers", "diffusers")}
    built = sum(it["state"] != "not built" for it in found)
    parts = [INTRODUCTION.format(tried=len(found), built=built, **versions).rstrip()]
    order = [*NOT_ON_FLASH.values()][:1]
    for title in ("Served", "Refused", "Not tried"):
        parts.append(f"## {title}")
        for why in sorted(
            (why for it, why in sections if it == title), key=lambda w: (w not in order, w)
        ):
            parts.append(f"### {why}")
            for host, names in sections[title, why].items():
                parts.append(f"**{host}** ({len(names)}): {', '.join(names)}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(outcomes(Path(sys.argv[1]).read_text() if sys.argv[1:] else sweep())))
