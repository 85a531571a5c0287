"""Says whose error it is, from the frames, files and words around it in a squeezed log."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hotshoe.core.causes.cause import compiled
from hotshoe.diagnosis.knowledge import wording
from hotshoe.diagnosis.knowledge.owners import OWNERS, Owner

_TRACEBACK, _MESSAGE, _PATH, _LINE = 4000, 180, 200, 260  # the most characters in each

_FILE = compiled(
    r"\.(?:py(?=,? line|[:(,]\d|:)|(?:so[.\d]{0,8}|pyd|cuh?|hip|h|hpp|cpp|cc|mm|node|dll)"
    r"(?=[:,()]|$)|cu(?=\.o|traceback)|whl|tar\.gz)"
)
_PATH_START = compiled(r".*(?:packages/|file(?=/|[a-z]:/|\.)|error[:(]|required by)")
_AFTER_A_VERSION = compiled(r"(?!.*\.(?:whl|gz)$)[^/]*\d\.\d")  # a listing that ran into the path
# Such a frame only passes an error on, so the one that called it is asked.
_NEUTRAL = compiled(
    r"^torch/(?!nn/modules/(?:linear|conv|norm|sparse)|optim|serialization|distributed/dist)"
    r"|triton/(?:runtime|compiler|backends|language|tools|common|windows|knobs|init)|^triton/"
    r"|cutlass|^cute/|^quack/|tvm_ffi|setuptools/|distutils/|pyproject_hooks|^pip/|^wheel/|importlib"
    r"|filesubprocess|^torchn/(?:modules/module|functional)"  # torch\nn has lost its "\n"
    r"|/(?:subprocess|ctypes/init|contextlib|runpy|functools|urllib/\w{1,9})\.py|/include/"
    r"|lib[\w+]{1,24}\.so[.\d]{0,8}$(?<!audio\.so)(?<!vision\.so)|utils/import_utils|torchinductor"
    r"|/lib/python3\.\d\d?/(?!site|dist)|^einops/|accelerate/hooks|^pkg_resources/"
    r"|cuda_utils\.|triton_launcher"
)
# These run all of a program. A traceback that ends in one was cut off before the frame that raised.
_RUNNERS = compiled(
    r"(?:execution|nodes|samplers?|sampling|threading|process|asyncio/\w{1,12})\.py|comfy/(?!ops|sd|util)"
    r"|vllm/(?:v1/)?(?:engine|executor|worker|entrypoints)|srt/(?:managers|model_executor)"
    r"|\.py, line \d{1,5}, in <module>(?!import|from)"
    r"|diffusers/models/attention(?:_processor)?\.py, line \d{1,5}, in <module>"
)
_CODE = compiled(r"\(|\..|^import|^from")
_NEXT_FRAME = compiled(r"file(?:/|[a-z]:/|\.)|warning:")
_START = compiled(r".*(?:traceback \(most recent call last\))")
_INSTALLING = (
    r"(?:collecting|building|wheels? for|failed to (?:download and )?build|downloading|cached"
    r"|copying|install(?: no build isolation)?|add|indicates that|pep517"
    r"|(?=flashinfer\.jit: Loading))"
)
_ADDRESS = r"(?:(?:git\+)?(?:https?|file):|\.{0,2}/)[\w./:]{0,120}?"
_LAST_PACKAGE = compiled(
    r".*(?:collecting|obtaining|building (?:wheel|editable) for|successfully installed"
    r"|failed to (?:download and )?build:?(?=[\w.]{1,60}(?:==|@)))"  # as uv says it
    rf"(?:{_ADDRESS}(?P<path>.{{0,160}}))?"
)
_ANY_NAME = "|".join(it.names for it in OWNERS)
_PATHS = [(it, compiled(it.paths)) for it in OWNERS]
_CALLS = [(it, compiled(it.calls)) for it in OWNERS]
_NAMES = [(it, compiled(it.names)) for it in OWNERS]
_SUBJECTS = [(it, compiled(rf"(?<!/)(?:{it.names})(?!\w{{0,12}}/)")) for it in OWNERS]
_HINTS = [(it, compiled(it.hints)) for it in OWNERS if it.hints]
_INSTALLED = [(it, compiled(f"{_INSTALLING}(?:{_ADDRESS})?(?:{it.names})")) for it in OWNERS]
_NOTICES = compiled("|".join(wording.NOTICES).replace("{package}", f"(?:{_ANY_NAME})"))
PACKAGE = f"(?P<package>{_ANY_NAME})"


class Evidence(NamedTuple):
    """The owner that each kind of sign points to, from the strongest to the weakest."""

    file: Owner | None  # by the path of the innermost file that is not neutral
    line: Owner | None  # by the line of that frame
    words: Owner | None  # in the message
    before: Owner | None  # in the text just before it
    called: Owner | None  # there too, and in code, which a line of a log is not
    installing: Owner | None  # the package that an installer was working on
    named: Owner | None  # a mere mention, as in a list of versions
    hinted: Owner | None  # by words that other kernels share, in the message or that frame
    is_foreign: bool  # that file is there, and is someone else's
    is_foreign_install: bool  # an installer was working on another package


class _File(NamedTuple):
    path: str
    end: int
    line: str  # the text after it, which in a frame is the function and the line

    @property
    def owners(self) -> tuple[Owner | None, Owner | None]:
        return _first(_PATHS, self.path), _first(_CALLS, self.line)

    @property
    def is_frame(self) -> bool:
        return self.path.endswith(".py") and self.line.startswith((",line", "line"))

    @property
    def counts(self) -> bool:
        return any(self.owners) or not _NEUTRAL.search(self.path)


def evidence_at(text: str, start: int, end: int) -> Evidence:
    """For the error whose words are `text[start:end]`."""
    log = before = text[max(0, start - _TRACEBACK) : start]
    if found := _START.match(before):
        before = before[found.end() :]
    message = text[start : end + _MESSAGE].partition("traceback")[0]
    every = list(_files(before + message, len(before)))
    files = [it for it in every if it.counts]
    frames = [it for it in files if it.end <= len(before)]
    # A loader or a compiler names its file in the message.
    telling = [it for it in files[len(frames) :] if not it.path.endswith((".py", ".whl", ".gz"))]
    telling += frames[-1:]
    if not telling and not any(it.is_frame and it.end <= len(before) for it in every):
        telling = _frames_after(text, start, end)
    file, line = next((it.owners for it in telling if any(it.owners)), (None, None))
    said, is_foreign = without_notices(message), bool(telling) and not (file or line)
    lead = without_notices(before[-2 * _LINE :])[-_LINE:]
    around = log + text[start : end + _TRACEBACK]
    installing, is_foreign_install = _installing(log, around)
    return Evidence(
        file,
        line,
        _first(_CALLS, said) or _first(_SUBJECTS, said[: _MESSAGE // 2]),
        _first(_CALLS, lead),
        _called_in(lead),
        installing,
        _first(_NAMES, around),
        _first(_HINTS, said + "".join(it.path[-30:] + it.line for it in telling[-1:])),
        is_foreign,
        is_foreign_install,
    )


def without_notices(text: str) -> str:
    """Blank the routine lines that name an owner. Places stay as they are."""
    return _NOTICES.sub(lambda found: ";" * len(found[0]), text)


def at_the_cut(text: str) -> Owner | None:
    """The owner of one of the last two frames, if the text ends among frames."""
    tail = text[-_TRACEBACK // 2 :]
    frames = [it for it in _files(tail, len(tail)) if it.is_frame]
    if not frames or frames[-1].end < len(tail) - _LINE - _PATH:
        return None
    telling = [it for it in frames if it.counts][-2:]
    return next((owner for it in reversed(telling) for owner in it.owners if owner), None)


def _frames_after(text: str, start: int, end: int) -> list[_File]:
    """The innermost frame of a traceback that follows its message, unless that was cut off."""
    after = text[end : end + 3 * _TRACEBACK]
    again = after.find(text[start : end + 30].partition("traceback")[0], _MESSAGE)
    files: list[_File] = []
    reach = _TRACEBACK // 4
    for file in _files(after[:again] if again > 0 else after, 0):
        if file.end > reach:
            break
        files += [file] if file.counts else []
        reach = file.end + 3 * _LINE
    return [
        it for it in files[-1:] if any(it.owners) or not _RUNNERS.search(it.path + it.line[:40])
    ]


def _installing(before: str, around: str) -> tuple[Owner | None, bool]:
    """The owner that an installer was working on, and whether it was another package instead."""
    if last := _LAST_PACKAGE.match(before):
        path = last["path"]
        owner = _first(_NAMES, path) if path else owner_named(around[last.end() :])
        is_done = last[0].endswith("installed")
        return None if is_done else owner, owner is None and not is_done
    return _first(_INSTALLED, around), False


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


def _called_in(text: str) -> Owner | None:
    for owner, calls in _CALLS:
        if any(_CODE.search(text[it.start() : it.end() + 1]) for it in calls.finditer(text)):
            return owner
    return None


def _first(table: list[tuple[Owner, re.Pattern[str]]], text: str) -> Owner | None:
    return next((owner for owner, pattern in table if pattern.search(text)), None)
