import json
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from local_hub import LocalHub


@pytest.fixture(scope="session")
def visits():
    """Runs visits at the same time. Each is an environment, then the backends to try in it."""
    command = [sys.executable, Path(__file__).with_name("visitor.py")]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as server:

        def run(*wanted):
            print(json.dumps(wanted), file=server.stdin, flush=True)
            outcomes = json.loads(server.stdout.readline())
            assert None not in outcomes
            return outcomes

        yield run


@pytest.fixture(scope="session")
def visit(visits):
    return lambda environment, *backends: visits((environment, *backends))[0]


@pytest.fixture
def hub():
    with LocalHub() as hub:
        yield hub
