"""Says whose error it is, from the frames, files and words around it in a squeezed log."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hotshoe.core.causes.cause import compiled
from hotshoe.diagnosis.knowledge.owners import OWNERS, Owner

_TRACEBACK, _MESSAGE, _PATH, _LINE = 4000, 180, 200, 260  # the most characters in each

_FILE = compiled(
    r"\.(?:py(?=,? line|[:(,]\d|:)|(?:so[.\d]{0,8}|pyd|cuh?|h|hpp|cpp|cc|mm|node|dll)(?=[:,()]|$)"
    r"|cu(?=\.o|traceback)|whl|tar\.gz)"
)
_PATH_START = compiled(r".*(?:packages/|file(?=/|[a-z]:/|\.)|error:|required by)")
_AFTER_A_VERSION = compiled(r"(?!.*\.(?:whl|gz)$)[^/]*\d\.\d")  # a listing that ran into the path
# Such a frame only passes an error on, so the one that called it is asked.
_NEUTRAL = compiled(
    r"^torch/(?!nn/modules/(?:linear|conv|norm|sparse)|optim|serialization|distributed/dist)"
    r"|triton/(?:runtime|compiler|backends|language|tools|common|windows|knobs|init)|^triton/"
    r"|cutlass|^cute/|^quack/|tvm_ffi|setuptools/|distutils/|pyproject_hooks|^pip/|^wheel/|importlib"
    r"|/(?:subprocess|ctypes/init|contextlib|runpy|functools|urllib/\w{1,9})\.py|/include/"
    r"|lib[\w+]{1,24}\.so[.\d]{0,8}$(?<!audio\.so)(?<!vision\.so)|utils/import_utils|torchinductor"
)
_NEXT_FRAME = compiled(r"file(?:/|[a-z]:/|\.)|warning:")
_START = compiled(r".*(?:traceback \(most recent call last\))")
_INSTALLING = (
    r"(?:collecting|building|wheels? for|failed to (?:download and )?build|downloading|cached"
    r"|install(?: no build isolation)?|add|indicates that|pep517)"
)
_PATHS = [(it, compiled(it.paths)) for it in OWNERS]
_CALLS = [(it, compiled(it.calls)) for it in OWNERS]
_NAMES = [(it, compiled(it.names)) for it in OWNERS]
_INSTALLED = [(it, compiled(f"{_INSTALLING}(?:{it.names})")) for it in OWNERS]
PACKAGE = f"(?P<package>{'|'.join(it.names for it in OWNERS)})"


class Evidence(NamedTuple):
    """The owner that each kind of sign points to, from the strongest to the weakest."""

    file: Owner | None  # by the path of the innermost file that is not neutral
    line: Owner | None  # by the line of that frame
    words: Owner | None  # in the message
    before: Owner | None  # in the text just before it
    installing: Owner | None  # the package that an installer was working on
    named: Owner | None  # a mere mention, as in a list of versions
    is_foreign: bool  # that file is there, and is someone else's


class _File(NamedTuple):
    path: str
    end: int
    line: str  # the text after it, which in a frame is the function and the line

    @property
    def owners(self) -> tuple[Owner | None, Owner | None]:
        return _first(_PATHS, self.path), _first(_CALLS, self.line)

    @property
    def counts(self) -> bool:
        return any(self.owners) or not _NEUTRAL.search(self.path)


def evidence_at(text: str, start: int, end: int) -> Evidence:
    """For the error whose words are `text[start:end]`."""
    before = text[max(0, start - _TRACEBACK) : start]
    around = before + text[start : end + _TRACEBACK]
    if found := _START.match(before):
        before = before[found.end() :]
    message = text[start : end + _MESSAGE].partition("traceback")[0]
    files = [it for it in _files(before + message, len(before)) if it.counts]
    frames = [it for it in files if it.end <= len(before)]
    # A loader or a compiler names its file in the message. People also paste the frames last.
    telling = [it for it in files[len(frames) :] if not it.path.endswith((".py", ".whl", ".gz"))]
    telling += frames[-1:]
    if not telling:
        telling = [it for it in _files(text[end : end + _TRACEBACK // 2], 0) if it.counts][-1:]
    file, line = next((it.owners for it in telling if any(it.owners)), (None, None))
    return Evidence(
        file,
        line,
        _first(_CALLS, message),
        _first(_CALLS, before[-_LINE:]),
        _first(_INSTALLED, around),
        _first(_NAMES, around),
        bool(telling) and not (file or line),
    )


def owner_named(name: str) -> Owner | None:
    return next((owner for owner, names in _NAMES if names.match(name)), None)


def _files(text: str, message: int) -> Iterator[_File]:
    """A frame's line ends where the next frame or the `message` starts."""
    ends = [it.end() for it in _FILE.finditer(text)]
    for previous, end in zip([0, *ends], ends, strict=False):
        path = text[max(previous, end - _PATH) : end]
        start = _PATH_START.match(path) or _AFTER_A_VERSION.match(path)
        line = text[end : min(end + _LINE, message if end <= message else len(text))]
        yield _File(path[start.end() if start else 0 :], end, _NEXT_FRAME.split(line, 1)[0])


def _first(table: list[tuple[Owner, re.Pattern[str]]], text: str) -> Owner | None:
    return next((owner for owner, pattern in table if pattern.search(text)), None)
