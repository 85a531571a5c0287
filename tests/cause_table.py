"""Renews the tables in docs/doctor.md from doctor's own: `python tests/cause_table.py`."""

import re

from hotshoe.core.causes import CAUSES
from hotshoe.diagnosis.knowledge.owners import OWNERS
from hotshoe.diagnosis.knowledge.programs import PROGRAMS
from lanes import ROOT
from support_table import quoted, table

PAGE = ROOT / "docs/doctor.md"


def causes():
    rows = [
        [f"`{it.code}`", f"`{_message(it.example)}`", it.meaning]
        for it in sorted(CAUSES, key=lambda it: it.code)
    ]
    return table(["Code", "For example", "Means"], rows)


def known():
    owners, programs = ", ".join(it.name for it in OWNERS), quoted(it.name for it in PROGRAMS)
    return f"- **Owners:** {owners}.\n- **Programs:** {programs}.\n"


def _message(example):
    """The last line, without the error's type or a long path."""
    line = re.sub(r"^[\w.]+: |\S*site-packages/\S+ ?|`", "", example.splitlines()[-1]).strip()
    return line if len(line) <= 72 else f"{line[:69].rstrip()}..."


def current_page():
    text = PAGE.read_text(encoding="utf-8")
    for make in (causes, known):
        start, end = f"<!-- {make.__name__} -->\n", f"<!-- /{make.__name__} -->"
        text = text[: text.index(start) + len(start)] + make() + text[text.index(end) :]
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
