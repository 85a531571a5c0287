"""The examples that need nothing but a CPU run as they are written."""

import re
import runpy
import subprocess
from itertools import product

import pytest

from hotshoe.conformance import matrix
from lanes import ROOT
from watching import COMMAND

RUNNABLE_PAGES = (
    "README.md",
    "docs/approximate.md",
    *(f"docs/{page}.md" for page in ("contract", "gate", "receipts", "stand-in", "watch")),
)
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def run_blocks(page):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert blocks
    defined = {}
    exec(compile("\n".join(blocks), page, "exec"), defined)
    return defined


@pytest.mark.parametrize("page", RUNNABLE_PAGES)
def test_python_blocks_run(page):
    run_blocks(page)


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
def test_the_gates_example_for_ci():
    run_blocks("docs/gate.md")["test_images_match_stock"]()


def test_the_example_provider_passes_what_it_claims():
    provider = run_blocks("docs/architecture.md")["PROVIDER"]
    found = {case.feature: matrix.judge(provider, case, "cpu").status for case in matrix.CASES}
    assert set(found.values()) == {"passed", "refused"}
    assert (found["head size 128"], found["causal"]) == ("passed", "refused")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_the_readme_shows_what_watch_prints():
    def words(text):
        return re.sub(r"torch \d\S+|─+", "", text).split()

    script, shown = re.search(r"\$ hotshoe watch (\S+)([^`]*)", PAGES[0].read_text()).groups()
    done = subprocess.run([*COMMAND, script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert words(done.stderr) == words(shown)


def test_the_sliding_tiles_are_a_window_in_three_dimensions(capsys):
    example = runpy.run_path(ROOT / "examples" / "sliding_tiles.py")
    grid, tile, window = (6, 8, 10), (2, 2, 2), (1, 3, 3)
    order, blocks = example["tile_order"](grid, tile), example["sliding_tiles"](grid, tile, window)
    places = [(t // 2, y // 2, x // 2) for t, y, x in product(*map(range, grid))]
    seen = blocks.visible[0, 0].repeat_interleave(8, 0).repeat_interleave(8, 1)
    for query, wanted in {
        (1, 2, 2): product([1], [1, 2, 3], [1, 2, 3]),
        (0, 0, 4): product([0], [0, 1, 2], [2, 3, 4]),  # at an edge the window moves inwards
    }.items():
        row = order.tolist().index(places.index(query))
        assert {places[n] for n in order[seen[row]]} == set(wanted)
    example["main"](grid=(8, 8, 16), window=(1, 1, 3))
    shown = capsys.readouterr().out
    assert re.search(r"cpu \(\w+\): 1 call;.*block_mask=\(64, 64\)", shown)
    assert "19% of the blocks" in shown


def test_the_demo_shows_a_receipt_an_error_and_a_speed(capsys):
    runpy.run_path(ROOT / "examples" / "demo.py")
    shown = capsys.readouterr().out
    assert re.search(
        r"receipt: +cpu \(\w+\): 1 call; bfloat16 on cpu, 8/2 heads of 128, packed", shown
    )
    out_error, lse_error = map(float, re.search(r"out (\S+e\S+), lse (\S+)", shown).groups())
    assert out_error < 2e-2
    assert lse_error < 3e-3
    assert "times as fast" in shown
