"""What each side is asked to generate: every prompt with every seed."""

import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hotshoe.core.errors import InputError
from hotshoe.core.validation import shown
from hotshoe.gate.report import label_of

# The default. It is told by identity from seeds that a caller chose, and gives way to a baseline's.
SEEDS = tuple(range(3))


class Case(NamedTuple):
    seed: int
    prompt: int | None = None  # its place in the list of prompts
    text: str | None = None

    @property
    def label(self) -> str:
        return label_of(self.seed, self.prompt)

    @property
    def arguments(self) -> tuple[object, ...]:
        """What a side is called with."""
        return (self.seed,) if self.prompt is None else (self.seed, self.text)


def cases_of(seeds: Sequence[int], prompts: Sequence[str]) -> list[Case]:
    if not prompts:
        return [Case(seed) for seed in seeds]
    return [Case(seed, number, text) for number, text in enumerate(prompts) for seed in seeds]


def checked_seeds(seeds: Any) -> list[int]:
    given = list(seeds) if isinstance(seeds, Iterable) else []
    if not given or not all(isinstance(it, numbers.Integral) for it in given):
        raise InputError(f"seeds must be one or more integers, got {shown(seeds)}")
    return list(dict.fromkeys(map(int, given)))


def checked_prompts(prompts: Any) -> list[str]:
    if prompts is None:
        return []
    is_several = isinstance(prompts, Iterable) and not isinstance(prompts, (str, Mapping))
    given = list(prompts) if is_several else [prompts]
    if not given or not all(isinstance(it, str) for it in given):
        raise InputError(f"prompts must be one or more strings, got {shown(prompts)}")
    return list(dict.fromkeys(map(str, given)))


def checked_fields(name: str, fields: Any) -> dict[str, Any]:
    """Return a mapping as it will read back from JSON, where a tuple is a list."""
    if fields is not None and not isinstance(fields, Mapping):
        raise InputError(f"{name} must be a mapping, got {shown(fields)}")
    try:
        return dict(json.loads(json.dumps(dict(fields or {}), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold only what JSON can: {error}") from error
