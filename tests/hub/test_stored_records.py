"""A load record that release 0.1.0 wrote still opens, and still names its build."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from packaging.version import Version

from hotshoe.hub import cache
from hotshoe.hub.builds import Backend, Target
from hotshoe.hub.sources import Source

(STORED,) = (Path(__file__).parent.parent / "data/hub-loads-0.1.0").iterdir()
SOURCE = Source("kernels-community/stored", ("v1",))
# The client and the machine that wrote the record.
CLIENT, TARGET = Version("0.19.3"), Target((2, 13), Backend("cpu"), macos=(0, 0))


def test_a_record_of_the_first_release_opens_whole(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path))
    stored = json.loads(STORED.read_text())
    repository = tmp_path / "kernels--kernels-community--stored"
    shutil.copytree(STORED.parent, repository / "hotshoe-loads")
    build = repository / "snapshots" / stored["commit"] / "build" / stored["build"]
    (build / "ops").mkdir(parents=True)
    for name in stored["files"]:
        (build / name).touch()

    record = cache.find_record(SOURCE, CLIENT, TARGET)
    assert asdict(record) == stored | {"hashes": None}
    assert record.machine == cache.machine_key(CLIENT, TARGET)
    assert record.folder == build.resolve()
    assert not record.damage()
    (build / "ops/library.so").unlink()
    assert record.damage().missing == ["ops/library.so"]

    cache.save_record(record)  # a new load replaces the old record, and adds no second one
    assert [file.name for file in (repository / "hotshoe-loads").iterdir()] == [STORED.name]
