"""Checks that each parser must pass on any bytes, and real inputs to mutate."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from hotshoe import InputError
from hotshoe.core.causes import CAUSES
from hotshoe.diagnosis import other_machine, paste
from hotshoe.hub import choose_build
from hotshoe.providers.registry import FAMILIES, PROVIDERS
from hotshoe.selection import names

DATA = Path(__file__).parent / "data"
CLIENTS = ("0.14.1", "0.15.2", "0.17.3", "0.19.1")


def build_names(data):
    """Each build is selected or has a reason against it, and no newer client sees less."""
    listed = data.decode(errors="surrogateescape").split()
    for backend in ("cu130", "cpu"):
        found = []
        for client in CLIENTS:
            choice = choose_build(listed, client=client, torch="2.13", backend=backend)
            assert {choice.selected, *choice.rejected} - {None} == set(listed)
            assert choice.selected not in choice.rejected
            assert all(choice.rejected.values())
            found.append(choice.selected is not None)
        assert found == sorted(found)


def backend_names(data):
    """A name is refused, or its canonical form reads back as itself and names providers."""
    try:
        parsed = names.parse(data.decode(errors="surrogateescape"))
    except InputError as error:
        str(error).encode()  # it can be printed
        return
    assert names.parse(",".join(parsed)) == parsed
    for name in set(parsed) - {names.AUTO, *FAMILIES}:
        assert names.provider_named(name).name == name


def pasted_reports(data):
    """A file is refused, or gets findings that each have a fix."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        try:
            text = paste.read(file.name)
        except InputError:
            return
    report = other_machine.diagnose(text, {})
    assert report.findings
    assert all(finding.message and finding.fix for finding in report.findings)
    json.dumps(asdict(report), ensure_ascii=False, allow_nan=False).encode()


def _listings():
    published = json.loads((DATA / "hub-listings.json").read_text())
    return [" ".join(listing["variants"]) for listing in published.values()]


_BACKENDS = ("fa3, fa2,auto", "import:pkg.module", "hub:org/name@v1", f"hub:org/name@{'a1' * 20}")
SAMPLES = {
    build_names: [listing.encode() for listing in _listings()],
    backend_names: [name.encode() for name in (*PROVIDERS, *names.ALIASES, *_BACKENDS)],
    pasted_reports: [path.read_bytes() for path in sorted((DATA / "pastes").iterdir())]
    + [it.example.encode() for it in CAUSES[::8]],
}
