"""The examples that need nothing but a CPU run as they are written."""

import re
import runpy
import subprocess

import pytest

from hotshoe.conformance import matrix
from lanes import ROOT
from watching import COMMAND

RUNNABLE_PAGES = (
    "README.md",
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
