"""The public names. data/surface.txt may gain lines and optional arguments, and lose none."""

import re
from importlib.resources import files

import surface
from lanes import ROOT


def test_the_surface_is_the_listed_one():
    assert surface.listing() == (ROOT / "tests/data/surface.txt").read_text()


def test_the_manual_names_all_of_it():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    code = " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))
    words = set(re.findall(r"-[\w-]+|\w+", code))
    assert [owner + name for owner, name, _ in surface.entries() if name not in words] == []


def test_type_checkers_may_read_the_annotations():
    assert files("hotshoe").joinpath("py.typed").is_file()
