"""Drops the lines of a log that only mention attention in passing, to show what failed besides."""

import re

from hotshoe.core.causes.cause import compiled, squeeze
from hotshoe.diagnosis.knowledge import wording

_LONGEST = 600  # a longer line may be a whole log that has lost its line breaks
_MENTION = re.compile(r"att(?:n|ention)|xformers|flashinfer")


def without_asides(pasted: str) -> str:
    lines = pasted.lower().split("\n")
    dropped: set[int] = set()
    for number, line in enumerate(lines):
        if len(line) > _LONGEST or not _MENTION.search(line):
            continue
        previous = lines[number - 1][-_LONGEST:] if number else ""
        if _is_an_aside(squeeze(line), squeeze(previous)):
            dropped.add(number)
            if "warning:" in line and "".join(lines[number + 1 : number + 2]).startswith("  "):
                dropped.add(number + 1)  # Python prints the line that warned
    if not dropped:
        return pasted
    return "\n".join(line for number, line in enumerate(lines) if number not in dropped)


def _is_an_aside(line: str, previous: str) -> bool:
    if line.startswith("file"):  # a frame, whatever its path says
        return False
    if level := compiled(wording.LEVELS).search(line):
        return bool(level["warning"])
    if compiled(wording.PARTS_OF_AN_ERROR).search(line):
        return False
    if compiled(wording.ROUTINE).search(line):
        return True
    goes_on = compiled(wording.PARTS_OF_AN_ERROR).search(previous)
    return not goes_on and bool(compiled(wording.REGRETS).search(line))
