"""`hotshoe bench --json | python docs/chart.py` redraws speed.png, and prints its table.

It needs matplotlib.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

run = json.load(sys.stdin)
dtypes = list(dict.fromkeys(result["dtype"] for result in run["results"]))
shapes = {result["shape"]: result["description"] for result in run["results"]}
results = {(result["shape"], result["dtype"]): result for result in run["results"]}


def cell(result):
    own = result["providers"][0]["seconds"]
    peers = [peer["seconds"] for peer in result["peers"] if peer["seconds"]]
    return f"{peers[0] / own:.2f} / {min(peers) / own:.2f} / {result['limit_seconds'] / own:.0%}"


print(f"| Shape | Batch, heads, lengths, head size | {' | '.join(dtypes)} |")
print("|---" * (2 + len(dtypes)) + "|")
for shape, description in shapes.items():
    cells = " | ".join(cell(results[shape, dtype]) for dtype in dtypes)
    print(f"| `{shape}` | {description.replace(',', ', ')} | {cells} |")

drawn = [shape for shape in shapes if shape not in ("tiny", "one-query")]
figure, panels = plt.subplots(len(dtypes), sharex=True, figsize=(10, 7), layout="constrained")
for panel, dtype in zip(panels, dtypes, strict=True):
    rows = [results[shape, dtype] for shape in drawn]
    for number, name in enumerate(["hotshoe", *run["peers"]]):
        times = [[*row["providers"], *row["peers"]][number]["seconds"] for row in rows]
        pairs = zip(rows, times, strict=True)
        shares = [100 * row["limit_seconds"] / time if time else 0 for row, time in pairs]
        panel.bar([n + (number - 1.5) / 5 for n in range(len(rows))], shares, 0.2, label=name)
    panel.set(ylabel=f"{dtype}, % of limit", ylim=(0, 100), xticks=range(len(drawn)))
panels[-1].set_xticklabels(drawn, fontsize=9)
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
figure.suptitle("{processor}, {threads} threads".format(**run["machine"]))
figure.savefig(Path(__file__).with_name("speed.png"), dpi=90)
