"""The public names, reason codes and JSON fields.

data/surface.txt and data/json-fields.txt may gain lines and optional arguments, and lose none.
"""

import re
from importlib.resources import files

import pytest

import surface
from lanes import ROOT
from reports import REPORTS


def test_the_surface_is_the_listed_one():
    assert surface.listing() == (ROOT / "tests/data/surface.txt").read_text()


@pytest.mark.parametrize("report", REPORTS)
def test_a_report_keeps_its_json_fields(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    lines = (ROOT / "tests/data/json-fields.txt").read_text().splitlines()
    promised = {line.removeprefix(report) for line in lines if line.startswith(f"{report}.")}
    assert promised
    assert promised - surface.fields_of(REPORTS[report]()) == set()


def test_the_manual_names_all_of_it():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    code = " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))
    words = set(re.findall(r"-[\w-]+|\w+", code))
    assert [owner + name for owner, name, _ in surface.entries() if name not in words] == []


def test_type_checkers_may_read_the_annotations():
    assert files("hotshoe").joinpath("py.typed").is_file()
