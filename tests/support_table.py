"""The tables of docs/providers.md, from the registry. Run this file to write them there."""

import re
from pathlib import Path

import machines
from hotshoe.providers.registry import PROVIDERS, auto_order
from hotshoe.selection.names import ALIASES

PAGE = Path(__file__).parent.parent / "docs/providers.md"
# Add a machine only after `hotshoe verify` has passed on it.
REAL_HARDWARE = {"CPU"}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
COLUMNS = {
    "window": dict(window_size=(8, 0)),
    "softcap": dict(softcap=30.0),
    "sinks": dict(sinks="bfloat16"),
    "`mask`": dict(mask="bool"),
    "Dv ≠ D": dict(head_dim=192, value_dim=128),
    "LSE": dict(return_lse=True),
    "gradients": dict(gradients=True),
    "backward from LSE": dict(external_backward=True),
}


def admits(provider, host, **fields):
    request = machines.request_on(host, **fields)
    return not any(provider.capabilities.refusals(request, host))


def support():
    rows = []
    for name, provider in PROVIDERS.items():
        alike = {}
        for host in machines.ALL:
            dtypes = [
                short for dtype, short in DTYPES.items() if admits(provider, host, dtype=dtype)
            ]
            cells = ["yes" if admits(provider, host, **it) else "" for it in COLUMNS.values()]
            # A Hub kernel's other builds are known only once they are loaded.
            if dtypes and (host.device_type == "cuda" or not provider.remote):
                alike.setdefault((" ".join(dtypes), *cells), []).append(host.device_name)
        for cells, hosts in alike.items():
            real = [host for host in hosts if host in REAL_HARDWARE]
            listed = "any" if len(hosts) == len(machines.ALL) else ", ".join(hosts)
            rows.append([f"`{name}`", listed, *cells, ", ".join(real) or "no"])
    return table(["Provider", "Devices", "Dtypes", *COLUMNS, "Run on real hardware"], rows)


def orders():
    rows = [[host.device_name, quoted(auto_order(host))] for host in machines.ALL]
    return table(["Device", "Order"], rows)


def aliases():
    meanings = {}
    for alias, meaning in ALIASES.items():
        meanings.setdefault(meaning, []).append(alias.replace("-", "_"))
    return table(["Aliases", "Meaning"], [[quoted(v), f"`{k}`"] for k, v in meanings.items()])


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def table(columns, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *rows])


def current_page():
    text = PAGE.read_text(encoding="utf-8")
    for make in (support, orders, aliases):
        start, end = f"<!-- {make.__name__} -->\n", f"<!-- /{make.__name__} -->"
        text, count = re.subn(f"(?s){start}.*?{end}", start + make() + end, text)
        assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
