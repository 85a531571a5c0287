import faulthandler
import resource
import sys

import pytest

MOST_BYTES, MOST_SECONDS = 12 * 2**30, 1800


@pytest.fixture(autouse=True)
def _capped():
    """A leak fails its test, and a hang ends the run with every thread's stack."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, before[1]))
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    resource.setrlimit(resource.RLIMIT_DATA, before)
