"""Read a pasted log or report, and strip what terminals and issue trackers add to it.

Every step takes linear time, since a log may be tens of megabytes long.
"""

import html
import os
import re
import stat
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

import webencodings  # type: ignore[import-untyped]

from hotshoe.core.environment import expanded
from hotshoe.core.errors import InputError

LIMIT = 50_000_000
_CHUNK = 2**20

# The first bytes of images, archives and other files that people attach in place of a log.
_NOT_TEXT = (
    *(b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"%PDF", b"\x7fELF"),
    *(b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"),
)

# What launchers, loggers and mail put before every line.
_PREFIX = "|".join(
    (
        r">+",
        "\u2502",  # the edge of a box around a traceback
        r"\[(?:rank|default)?\d{1,5}(?:,\d{1,5})?\](?:<std\w{3}>)?:?",  # torchrun, mpirun
        r"\([\w.:-]{1,60} pid=\d{1,9}[^()\n]{0,40}\)",  # Ray, vLLM
        r"(?:debug|info|warning|error) [\d-]{5,10} [\d:.]{8,15}(?: \[?[\w./]{1,60}:\d{1,6}\])?",
        r"\[?\d{4}-\d\d-\d\d[t ][\d:]{8}(?:[.,]\d{1,9})?z?(?: [\w ]{1,20}(?=\]))?\]?",
        r"\[?\d\d:\d\d:\d\d(?:\.\d{1,9})?\]?",
        r"\[(?:debug|info|warning|error)\]",
        r"#\d{1,4} \d{1,6}\.\d{1,3}",  # docker build
        r"[\w.-]{1,60}[-_]\d{1,3} {1,40}\|",  # docker compose
        r"e(?=  )",  # pytest
        r"\d{1,4}:(?= )",  # srun
    )
)
_RUN_OF_PREFIXES = rf"(?:[ \t]{{0,8}}(?:{_PREFIX})){{1,6}}"
_PREFIXES = re.compile(rf"\n{_RUN_OF_PREFIXES}")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,20}[a-z]")
# In UTF-16 that has no byte order mark, a table's edge reads as one of these beside a "%".
_STRAY_CONTROLS = re.compile(r"%[\x01-\x03]|[\x01-\x03]%?")
_LINKS = re.compile(r"\]\((?:https?|file|vscode[\w-]{0,30}):[^()\s]{0,500}\)")
_TAGS = re.compile(r"</?(?:details|summary|pre|code|p|b|strong|td|tr|li) ?/?>")
_COMMENTS = re.compile(r"\n[ \t]{0,8}# ?[\w.-]{1,60} ?[=<>~]=[^\n]*")  # a commented-out pin
_BARE_UNDERSCORE = re.compile(r"_(?<!\\_)")
_WINDOWS_FOLDER = re.compile(r"(\\[a-z][\w.-]{0,60})\\(?=_)")  # as in \torch\_ops.py
_LONG_LINES = re.compile(r"\n([^\n]{40,})")
_MARKUP = str.maketrans(
    {
        **dict.fromkeys("`*\"'\u2018\u2019\u201c\u201d\u200b\ufeff"),
        **dict.fromkeys([*map(chr, range(0x2500, 0x2580)), "|"], " "),
        **dict.fromkeys("_\u2010\u2011\u2013", "-"),
    }
)


def read(source: str) -> str:
    """Return the text of a file, or of standard input for "-"."""
    name = "standard input" if source == "-" else source
    try:
        if source == "-":
            data = _read_within_limit(sys.stdin.buffer, name) if sys.stdin else b""
        else:
            with expanded(source).open("rb") as file:
                data = _read_within_limit(file, name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if data.startswith(_NOT_TEXT):
        raise InputError(f"{name} is an image or another binary file; doctor reads text")
    # doctor's patterns are ASCII, so it does no harm that other bytes of a code page are replaced.
    text: str = webencodings.decode(data, "utf-8", errors="replace")[0]
    if not text.strip("\0").strip():
        raise InputError(f"{name} is empty")
    return text


def readings(text: str) -> list[str]:
    """Return the text as one line in lower case, without markup, with hyphens for underscores.

    If a terminal may have wrapped the text, a second form follows, with those lines joined again.
    """
    lines = "".join(_unescape(chunk) for chunk in _chunks(text))
    plain = _flatten(lines)
    unwrapped = _unwrap(lines)
    return [plain] if len(unwrapped) == len(lines) else [plain, _flatten(unwrapped)]


def _read_within_limit(file: BinaryIO, name: str) -> bytes:
    status = os.fstat(file.fileno())
    known_too_long = stat.S_ISREG(status.st_mode) and status.st_size > LIMIT
    data = b"" if known_too_long else file.read(LIMIT + 1)
    if known_too_long or len(data) > LIMIT:
        raise InputError(f"{name} is over {LIMIT // 10**6} MB; keep the part around the error")
    return data


def _chunks(text: str) -> Iterator[str]:
    """Yield runs of whole lines, since a substitution over a large log would take gigabytes."""
    start = 0
    while start < len(text):
        ends = (text.find(mark, start + _CHUNK, start + 2 * _CHUNK) for mark in "\n ")
        end = next((end + 1 for end in ends if end >= 0), start + 2 * _CHUNK)
        yield text[start:end]
        start = end


def _unescape(chunk: str) -> str:
    chunk = chunk.replace("\0", "")  # a terminal shows nothing for NUL, so it splits no word
    chunk = _STRAY_CONTROLS.sub(" ", chunk)
    chunk = chunk.replace("\r\n", "\n").replace("\r", "\n").replace("\\n", "\n")
    chunk = chunk.replace('\\"', '"')
    chunk = re.sub(r"&#?\w{2,7};", lambda entity: html.unescape(entity[0]), chunk)
    chunk = _ESCAPES.sub("", unicodedata.normalize("NFKC", chunk).lower())
    return re.sub(r"<br ?/?>| \u2502\n", "\n", chunk)


def _unwrap(text: str) -> str:
    """Join each line of the commonest length, taken for the terminal's width, to the next."""
    widths = Counter(len(line[1]) for line in _LONG_LINES.finditer(f"\n{text}"))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    if not 0 < width <= 1000:
        return text
    after_a_full_line = rf"\n(?<=\n[^\n]{{{width - 1}}}\S\n)(?:{_RUN_OF_PREFIXES} ?)?"
    return re.sub(after_a_full_line, "", f"\n{text}")[1:]


def _flatten(text: str) -> str:
    def flatten(chunk: str) -> str:
        chunk = _COMMENTS.sub("\n", _PREFIXES.sub("\n", f"\n{chunk}"))
        if _BARE_UNDERSCORE.search(chunk):  # so this is not Markdown, which escapes them all
            chunk = _WINDOWS_FOLDER.sub(r"\1/", chunk)
        chunk = _TAGS.sub(" ", _LINKS.sub("]", chunk)).replace("\\_", "_").replace("%2b", "+")
        return " ".join(chunk.translate(_MARKUP).split())

    return " ".join(map(flatten, _chunks(text)))
