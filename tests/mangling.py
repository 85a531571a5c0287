"""The ways in which a report gets changed between a terminal and an issue tracker."""

import html
import json
import re


def _each_line(form):
    return lambda text: "\n".join(form.format(line) for line in text.splitlines())


def _wrapped(width, form="{}"):
    def wrap(text):
        lines = text.splitlines()
        pieces = (line[n : n + width] for line in lines for n in range(0, len(line) or 1, width))
        return "\n".join(map(form.format, pieces))

    return wrap


MANGLINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: f"Gr\xfc\xdfe\n{text}".encode("cp1252", errors="replace"),
    "one paragraph": lambda text: " ".join(text.split()),
    **{f"wrapped at {width}": _wrapped(width) for width in (40, 57, 80)},
    "wrapped, then quoted": _wrapped(60, "> {}"),
    "trailing spaces": _each_line("{:<150}"),
    "quoted": _each_line("> > {}"),
    "fenced": lambda text: f"<details><summary>env</summary>\n\n```text\n{text}\n```\n</details>",
    "no bullets or backticks": lambda text: re.sub(r"(?m)^- |`", "", text),
    "bold underscores": lambda text: text.replace("__", "**"),
    "escaped markdown": lambda text: text.replace("_", "\\_"),
    "links": lambda text: re.sub(r"(/[\w./-]+\.(py|so))", r"[\1](https://localhost:8080/#)", text),
    "curly quotes": lambda text: text.replace("'", "\u2019").replace('"', "\u201d"),
    "html": lambda text: html.escape(text).replace("\n", "<br>"),
    "json": lambda text: json.dumps({"body": text}),
    "full-width colons": lambda text: text.replace(": ", "\uff1a"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "colours": _each_line("\x1b[1;31m{}\x1b[0m"),
    "rank": _each_line("[rank3]: {}"),
    "worker": _each_line("(Worker_TP0 pid=4121) ERROR 07-15 10:02:11 [executor.py:585] {}"),
    "docker": _each_line("#14 12.45 {}"),
    "compose": _each_line("server-1  | {}"),
    "pytest": _each_line("E   {}"),
    "timestamps": _each_line("2026-07-15T10:02:11.1234567Z {}"),
    "box": _wrapped(74, "\u2502 {:<74} \u2502"),
    "chatter": lambda text: f"$ python run.py\nUserWarning: 3 kernels took 1.5 s\n{text}\n>>> ",
}
