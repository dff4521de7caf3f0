"""The manual's examples, and whether an output has the shape that a page shows."""

import re
import shlex
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
BLOCKS = re.compile(
    r"```console\n\$ (.*?)\n(.*?)```|```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S
)
NUMBER = re.compile(r"\d+(?:[.,]\d+)*(?:e-\d+)?")


def _shape(text):
    """Its lines, without what differs between machines: figures, column widths and slashes."""
    masked = re.sub("─+", "─", NUMBER.sub("#", text)).replace("\\", "/")
    return [" ".join(line.split()) + "\n" for line in masked.splitlines() if line.strip()]


@dataclass(frozen=True)
class Step:
    arguments: list[str]
    """Of the acclimate command. A step in Python has none."""
    code: str
    shown: str

    def check(self, output):
        """On the page, a line of three dots stands for any lines."""
        lines = (
            r"(?:.*\n)*" if line == "...\n" else re.escape(line) for line in _shape(self.shown)
        )
        assert re.fullmatch("".join(lines), "".join(_shape(output))), (
            f"The manual shows\n{self.shown}\nbut the output is\n{output}"
        )


def steps(page):
    return [
        Step(shlex.split(command)[1:], code, output or printed)
        for command, output, code, printed in BLOCKS.findall((DOCS / page).read_text("utf-8"))
    ]


def run_example(page, folder, containing="", **names):
    """Runs the page's first Python block that has these words, and returns its variables."""
    with chdir(folder):
        exec(next(one.code for one in steps(page) if one.code and containing in one.code), names)
    return names
