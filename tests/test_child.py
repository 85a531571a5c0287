"""The child process behind `verify`, `doctor` and `bench`."""

import contextlib
import os
import select
import sys

import pytest

from hotshoe.child import Child, ChildDiedError, ChildTimeoutError

# The fork holds the child's pipes open, and its process id goes to a file.
FORK = """
import os, time
if not (pid := os.fork()):
    time.sleep(600)
open({path!r}, "w").write(str(pid))
{then}
"""


def test_noise_at_start_up_and_in_a_call_does_not_reach_the_answer(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('no end of line', end='', flush=True)")
    with Child(environment=os.environ | {"PYTHONPATH": str(tmp_path)}) as child:
        assert child.call(60, os.write, 1, b"noise") == 5
        assert child.call(60, "math:sqrt", 4) == 2


def test_only_the_named_errors_come_back_and_any_other_ends_the_child():
    with Child(reraises=(ValueError,)) as child:
        with pytest.raises(ValueError, match="invalid literal"):
            child.call(60, int, "x")
        with pytest.raises(ChildDiedError, match="status 1: ZeroDivisionError"):
            child.call(60, divmod, 1, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it waits for a process through a pidfd")
@pytest.mark.parametrize(
    ("then", "seconds", "error"),
    [("os._exit(3)", 60, ChildDiedError), ("time.sleep(600)", 2, ChildTimeoutError)],
)
def test_a_crash_or_a_hang_ends_the_childs_own_children(tmp_path, then, seconds, error):
    with Child() as child:
        child.call(60, int)
        with pytest.raises(error):
            child.call(seconds, exec, FORK.format(path=str(tmp_path / "pid"), then=then), {})
    with contextlib.suppress(ProcessLookupError):
        process = os.pidfd_open(int((tmp_path / "pid").read_text()))
        assert select.select([process], [], [], 30)[0] == [process]
        os.close(process)
