"""Markdown that reads alike on the site, in a repository's browser and as text."""

import re


def plain(text):
    """Outside code spans, nothing in `text` is taken for a tag or for emphasis."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"<(?=[A-Za-z/])", "&lt;", p).replace("*", r"\*") for p in parts[::2]]
    return "".join(parts)


def table(columns, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(columns), "|" + "---|" * len(columns), *map(line, rows)])


def code(language, text):
    return f"```{language}\n{text}\n```"
