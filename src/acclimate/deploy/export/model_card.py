"""The model card of an export: what the model is, how well it does, and how to call it."""

import json
import re
from collections.abc import Iterable
from typing import Any

from acclimate.console import counted
from acclimate.deploy.endpoint import Endpoint
from acclimate.labels.measurement import advice
from acclimate.report.headline import headline
from acclimate.store.run import Run, Which

CARD_TITLE = "# Model card:"
NAMES_LISTED = 30
_MARKUP = re.compile(r"[\\`*<>\[\]|&]|(?<![^\W_])_|_(?![^\W_])")


def as_text(text: str) -> str:
    """Escape Markdown, because the text can contain the user's column and class names."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def listed(given: Iterable[str]) -> str:
    """Return the first few names as Markdown, and how many more there are."""
    names = list(given)
    more = f", and {len(names) - NAMES_LISTED:,} more" if len(names) > NAMES_LISTED else ""
    return ", ".join(map(as_text, names[:NAMES_LISTED])) + more


def json_text(content: Any) -> str:
    return json.dumps(content, allow_nan=False) + "\n"


def _performance(run: Run, which: Which) -> list[str]:
    summary = run.summary()
    top, lines = headline(run, summary), []
    if run.model_folder(which) != run.model_folder("delivered"):
        name = "source-only" if which == "baseline" and summary.own_model else which
        lines.append(f"This is the run's {name} model. The figures are for its delivered model.")
    elif top.choice:
        lines.append(top.choice)
    if summary.counts.target:
        to_the_labeller = summary.audit and advice(summary.audit)
        reasons = " ".join(reason for reason in summary.reasons if reason != to_the_labeller)
        lines.append(f"Did adapting help? The verdict is {summary.verdict!r}. {reasons}")
    return [*lines, *map(str, top.figures), *top.notes]


def model_card(endpoint: Endpoint, run: Run, which: Which, use: str) -> str:
    """Return the card. `use` is Markdown about the export's inputs and outputs."""
    summary, classes = run.summary(), endpoint.model.classes
    answer = f"one of these classes: {listed(classes)}" if classes else "a number"
    data = counted(summary.counts.source, "labelled source item")
    if summary.own_network:
        data = f"your {as_text(summary.own_network)}" + f", {data}" * bool(summary.counts.source)
    if summary.counts.target:
        data += f" and {counted(summary.counts.target, 'unlabelled target item')}"
    rule = endpoint.point.notes
    if endpoint.point.flagging:
        rule = [*rule, "The figures under Performance do not use this rule for flagging."]
    drift = "The figures hold only for data like the run's. Check new data with acclimate monitor."

    def points(lines: list[str]) -> str:
        return "\n".join(f"- {as_text(line)}" for line in lines if line)

    parts = [
        f"{CARD_TITLE} {as_text(run.folder.resolve().name)}",
        f"This model predicts {answer}.",
        f"It was made by acclimate {summary.versions.get('acclimate', '')} from {data}.",
        *(["## Decision rule", points(rule)] if rule else []),
        "## Performance",
        points(_performance(run, which)),
        "## Limits",
        points([summary.assumptions, drift]),
        "## Use",
        use,
    ]
    return "\n\n".join(parts) + "\n"
