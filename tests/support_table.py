"""The tables of docs/providers.md, from the registry and the results of `make gpu`.

Run this file to write them there.
"""

import re
from pathlib import Path

import machines
from hotshoe.providers.registry import PROVIDERS, auto_order
from hotshoe.selection.names import ALIASES
from hotshoe.verify.results import read_runs

PAGE = Path(__file__).parent.parent / "docs/providers.md"
RESULTS = Path(__file__).parent.parent / "gpu/results"
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
COLUMNS = {
    "window": dict(window_size=(8, 0)),
    "softcap": dict(softcap=30.0),
    "sinks": dict(sinks="bfloat16"),
    "`mask`": dict(mask="bool"),
    "blocks": dict(block_mask=(256, 128)),
    "dropout": dict(dropout_p=0.125),
    "ALiBi": dict(alibi_slopes=True),
    "pages": dict(paged=True, page_size=256),
    "Dv ≠ D": dict(head_dim=192, value_dim=128),
    "LSE": dict(return_lse=True),
    "gradients": dict(gradients=True),
    "backward from LSE": dict(external_backward=True),
}


def admits(provider, host, **fields):
    request = machines.request_on(host, **fields)
    return not any(provider.capabilities.unsupported_reasons(request, host))


def evidence(folder):
    """By provider and device's name: the newest setup that checked it, and what that found."""
    newest = {}
    files = [runs for runs in map(read_runs, folder.glob("*.jsonl")) if runs]
    for runs in sorted(files, key=lambda runs: runs[-1].started):
        setup, findings = runs[-1].setup, {}
        for result in (it for run in runs if run.setup == setup for it in run.results):
            if not result.stage.startswith("bench") and result.finding.status != "skipped":
                by_case = findings.setdefault(result.provider, {})
                by_case[result.stage, result.case] = result.finding
        device = "CPU" if setup["device"] == "cpu" else setup["name"]
        newest |= {(name, device): (setup, [*it.values()]) for name, it in findings.items()}
    return newest


def stands_for(host, setup):
    """The tables have one machine for each generation."""
    if host.device_type != setup["device"] or bool(host.rocm) != bool(setup["rocm"]):
        return False
    if host.capability is None:
        return True
    major = setup["capability"][0]
    return host.capability[0] == (10 if major == 11 else major)


def real_hardware(provider, hosts, known):
    cells = []
    for (name, device), (setup, findings) in sorted(known.items()):
        applies = len(hosts) == len(machines.ALL) or any(stands_for(it, setup) for it in hosts)
        passed = sum(finding.status == "passed" for finding in findings)
        failed = sum(not finding.holds for finding in findings)
        if name == provider and applies and passed + failed:
            cells.append(f"{device}: {passed} passed" + f", {failed} failed" * bool(failed))
    return "; ".join(cells) or "no"


def support(results=RESULTS):
    rows, known = [], evidence(results)
    for name, provider in PROVIDERS.items():
        alike = {}
        for host in machines.ALL:
            dtypes = [
                short for dtype, short in DTYPES.items() if admits(provider, host, dtype=dtype)
            ]
            cells = ["yes" if admits(provider, host, **it) else "" for it in COLUMNS.values()]
            # A Hub kernel's other builds are known only once they are loaded.
            if dtypes and (host.device_type == "cuda" or not provider.remote):
                alike.setdefault((" ".join(dtypes), *cells), []).append(host)
        for cells, hosts in alike.items():
            names = ", ".join(host.device_name for host in hosts)
            listed = "any" if len(hosts) == len(machines.ALL) else names
            rows.append([f"`{name}`", listed, *cells, real_hardware(name, hosts, known)])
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
