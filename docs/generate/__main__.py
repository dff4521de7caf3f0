"""Write the manual's generated pages, or with --check say which of them are out of date."""

import argparse
import sys
from pathlib import Path

import commands_page
import python_page
import results_page

DOCS = Path(__file__).resolve().parents[1]
PAGES = {
    "reference/commands.md": (commands_page, "the commands' help"),
    "reference/python.md": (python_page, "the docstrings"),
    "results.md": (results_page, "generate/results.md and benchmarks/results/"),
}


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--check", action="store_true")
    check, stale = arguments.parse_args().check, []
    for name, (page, origin) in PAGES.items():
        notice = f"<!-- Written by `make docs` from {origin}. Do not edit. -->"
        text, file = "\n\n".join([notice, *page.blocks()]) + "\n", DOCS / name
        if not check:
            file.write_text(text, "utf-8")
        elif not file.exists() or file.read_text("utf-8") != text:
            stale.append(f"docs/{name}")
    if stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run: make docs")


if __name__ == "__main__":
    main()
