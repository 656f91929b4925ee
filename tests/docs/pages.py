"""Run a page of the manual as a reader would."""

import contextlib
import io
import re
import runpy
from pathlib import Path
from typing import NamedTuple

import matplotlib
import matplotlib.pyplot

from tests.support import ROOT, command

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
_DURATION_OR_ERROR = re.compile(r"(?<= )[\d.]+ s$|(?<=relative error )[\d.e+-]+", re.MULTILINE)


class Step(NamedTuple):
    printed: str
    shown: str | None
    """What the page says that it prints, in a `text` block right after it."""
    place: tuple[int, int]
    """Of that text in the page."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands_in(block):
    return [line.removeprefix("propagate ") for line in block.replace("\\\n", "").splitlines()]


def run_page(page, variables):
    """Run its samples, commands and Python in order, in the current folder."""
    matplotlib.use("agg")
    steps = []
    for found in _BLOCK.finditer(page.read_text(encoding="utf-8")):
        language, code, shown = found.groups()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if language == "console":
                print("".join(map(command, commands_in(code))), end="")
            elif language == "python":
                exec(code, variables)
            elif saved := re.match(r"# (\w+\.toml)\n", code):
                Path(saved[1]).write_text(code, encoding="utf-8")
            elif code.startswith("make demo"):
                command("demo .")
            elif shown_file := re.fullmatch(r"head (\S+)\n", code):
                print(*Path(shown_file[1]).read_text().splitlines()[:10], sep="\n")
            elif sample := re.search(r"(?:\$SAMPLES|examples/samples)/(\w+\.py)", code):
                runpy.run_path(str(ROOT / "examples/samples" / sample[1]), run_name="__main__")
        steps.append(Step(printed.getvalue(), shown, found.span(3)))
    matplotlib.pyplot.close("all")
    return steps


def assert_prints_what_it_shows(steps):
    for step in steps:
        assert comparable(step.printed) == comparable(step.shown or "")


def comparable(text):
    """Without what depends on the machine."""
    return [line.rstrip() for line in _DURATION_OR_ERROR.sub("", text).splitlines()]
