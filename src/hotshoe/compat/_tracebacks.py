"""Reads where an error was raised: the statement in each frame, and the values that it names."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, ModuleType


@dataclass(frozen=True)
class Step:
    """One frame of a traceback."""

    frame: FrameType
    line: int
    offset: int  # of the instruction that failed

    @property
    def module(self) -> str:
        return str(self.frame.f_globals.get("__name__"))

    @property
    def place(self) -> str:
        return f"{self.frame.f_code.co_filename}:{self.line}"

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        """The statements around the line, from the outermost in. Empty if the source is gone."""
        source = "".join(linecache.getlines(self.frame.f_code.co_filename, self.frame.f_globals))
        try:
            nodes = ast.walk(ast.parse(source))
        except (SyntaxError, ValueError):
            return []
        statements = (it for it in nodes if isinstance(it, ast.stmt))
        return [it for it in statements if it.lineno <= self.line <= (it.end_lineno or 0)]

    @property
    def statement(self) -> ast.stmt:
        return self.statements[-1] if self.statements else ast.Pass()

    def expressions(self) -> Iterator[ast.AST]:
        """Each node of the statement, without the statements in its body."""
        for child in ast.iter_child_nodes(self.statement):
            if not isinstance(child, (ast.stmt, ast.ExceptHandler)):
                yield from ast.walk(child)

    def value_of(self, node: ast.AST) -> object:
        """The value of a name such as `self.attend`, or None. None of the program's code runs."""
        if isinstance(node, ast.Name):
            return {**self.frame.f_globals, **self.frame.f_locals}.get(node.id)
        if not isinstance(node, ast.Attribute):
            return None
        owner = self.value_of(node.value)
        if type(owner) is ModuleType:
            return vars(owner).get(node.attr)
        return inspect.getattr_static(owner, node.attr, None)

    def values(self) -> list[object]:
        """The values that the statement reads."""
        nodes = (it for it in self.expressions() if isinstance(getattr(it, "ctx", None), ast.Load))
        return [self.value_of(it) for it in nodes]


def steps_of(error: BaseException) -> list[Step]:
    steps, traceback = [], error.__traceback__
    while traceback is not None:
        steps.append(Step(traceback.tb_frame, traceback.tb_lineno, traceback.tb_lasti))
        traceback = traceback.tb_next
    return steps


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, and those that it was raised in place of, from the last to the first.

    An error that merely happened while another was being handled has a cause of its own.
    """
    chain = [error]
    while (earlier := error.__cause__ or _replaced_by(error)) is not None and earlier not in chain:
        chain.append(error := earlier)
    return chain


def _replaced_by(error: BaseException) -> BaseException | None:
    earlier, steps = error.__context__, steps_of(error)
    if earlier is None or earlier.__traceback__ is None or not steps:
        return None
    is_in_handler = steps[-1].frame is earlier.__traceback__.tb_frame
    return earlier if is_in_handler and isinstance(steps[-1].statement, ast.Raise) else None
