import json

import pytest
from typer.testing import CliRunner

from hotshoe.cli import app
from hotshoe.hub import network


@pytest.fixture
def doctor(monkeypatch, tmp_path):
    """Runs `hotshoe doctor --json` offline in this process, on a paste and on settings."""
    monkeypatch.setattr(network, "is_offline", lambda: True)

    def run(paste=None, *options, **settings):
        arguments = [*options, *(f"--set={key}={value}" for key, value in settings.items())]
        if paste is not None:
            file = tmp_path / "paste.txt"
            file.write_bytes(paste if isinstance(paste, bytes) else paste.encode())
            arguments += ["--from", str(file)]
        result = CliRunner().invoke(app, ["doctor", "--json", *arguments], catch_exceptions=False)
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["holds"] else 1)
        report["faults"] = {
            (finding["code"], finding["severity"])
            for finding in report["findings"]
            if finding["severity"] != "info"
        }
        return report

    return run
