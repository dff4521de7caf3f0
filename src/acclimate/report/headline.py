"""What the closing summary and the top of the report say, so that the two always agree."""

from dataclasses import dataclass, replace
from typing import Any

from acclimate.labelling.intervals import widest_margins
from acclimate.report.deciding import decision_notes, metric_title
from acclimate.runs.files import read_json
from acclimate.runs.run import Run
from acclimate.selection.own_model import OWN_MODEL

WIDEST_USEFUL = 0.3
AUDIT_SIZE = 50
MODELS = {"baseline": "source-only", "adapted": "adapted"}


@dataclass(frozen=True)
class Figure:
    title: str
    value: str
    """Empty where no figure can be given."""
    detail: str

    def __str__(self) -> str:
        return " ".join(filter(None, (self.title, self.value, self.detail)))


@dataclass(frozen=True)
class Headline:
    choice: str
    figures: list[Figure]
    """The delivered model's accuracy, from the best evidence that there is."""
    notes: list[str]
    settles: str
    """What an audit would add to an unsure verdict."""


def _range(interval: list[float]) -> str:
    return f"{interval[0]:.0%} to {interval[1]:.0%}"


def is_vague(interval: list[float]) -> bool:
    return interval[1] - interval[0] > WIDEST_USEFUL


def estimate(accuracy: float, interval: list[float], where: str = "the target") -> Figure:
    if is_vague(interval):
        title = f"Accuracy on {where} cannot be told without labels:"
        return Figure(title, "", f"it could be anywhere from {_range(interval)}.")
    return Figure(
        f"Estimated accuracy on {where}:", f"{accuracy:.0%}", f"(likely {_range(interval)})."
    )


def measurement(audit: dict[str, Any]) -> Figure:
    return Figure(
        f"Measured accuracy on the target, by your {audit['labelled']:,} labels:",
        f"{audit['accuracy']:.0%}",
        f"(95% interval {_range(audit['accuracy_interval'])}).",
    )


def _metric_figure(said: dict[str, Any], metric: str, where: str, detail: str) -> list[Figure]:
    if metric == "accuracy" or said["score"] is None:
        return []
    title = metric_title(metric, said["positive"])
    return [Figure(f"{title[0].upper()}{title[1:]} {where}:", f"{said['score']:.3f}", detail)]


def metric_measurement(audit: dict[str, Any]) -> list[Figure]:
    if not (metric := audit.get("metric")) or metric["score"] is None:
        return []
    low, high = metric["interval"]
    where = f"on the target, by your {audit['labelled']:,} labels"
    return _metric_figure(metric, metric["name"], where, f"(95% interval {low:.2f} to {high:.2f}).")


def _metric_figures(run: Run, summary: dict[str, Any]) -> list[Figure]:
    figures = metric_measurement(summary.get("audit", {}))
    if (run / "evaluation.json").exists() and "metric" in (
        said := read_json(run / "evaluation.json")
    ):
        where, detail = f"on {said['data']}", f"over {said['count']:,} items."
        figures += _metric_figure(said, said["metric"], where, detail)
    if figures or not (said := summary.get("decision", {}).get("held_out")):
        return figures
    detail = "(the source-only model; only labels can tell the target's)."
    return _metric_figure(
        said, said["metric"], "on held-out source items", detail * bool(summary["counts"]["target"])
    )


def _other_model(summary: dict[str, Any], accuracies: dict[str, Any], measured: bool) -> list[str]:
    other = "baseline" if summary["delivered"] == "adapted" else "adapted"
    is_own = OWN_MODEL in summary  # Only labels tell its accuracy.
    is_known = measured if is_own else len(set(summary["models"].values())) > 1
    if not is_known or other not in accuracies:
        return []
    accuracy, interval = accuracies[other]["accuracy"], accuracies[other]["interval"]
    found = f"{'measures' if measured else 'is estimated at'} {accuracy:.0%} ({_range(interval)})"
    if is_vague(interval) and not measured:
        found = f"could be anywhere from {_range(interval)}"
    return [f"{'Your' if is_own else f'The {MODELS[other]}'} model {found}."]


def audit_notes(summary: dict[str, Any], audit: dict[str, Any]) -> list[str]:
    notes = _other_model(summary, audit.get("accuracies", {}), measured=True)
    if audit.get("other_share"):
        notes.append(
            f"About {audit['other_share']:.0%} of the target ({_range(audit['other_interval'])}) "
            "is (other), of no class."
        )
    return notes


def _settles(run: Run, total: int) -> str:
    changed = read_json(run / "report.json")["target"]["changed_count"]
    if total <= AUDIT_SIZE:
        return f"Labelling all {total} items would settle it."
    gain, accuracy = widest_margins(AUDIT_SIZE, changed, total)
    ahead = f", and show if either model is more than {max(1, 100 * gain):.0f} points ahead"
    return (
        f"{AUDIT_SIZE} labels would measure the accuracy to within {100 * accuracy:.0f} points or "
        f"better{ahead if changed else ''}."
    )


def headline(run: Run, summary: dict[str, Any]) -> Headline:
    top = _by_accuracy(run, summary)
    if summary.get("decision", {}).get("metric", "accuracy") != "accuracy":
        top = replace(top, settles="")  # Its margins are those of accuracy.
    figures = [*_metric_figures(run, summary), *top.figures]
    return replace(top, figures=figures, notes=[*top.notes, *decision_notes(summary)])


def _by_accuracy(run: Run, summary: dict[str, Any]) -> Headline:
    accuracy, interval = summary["estimated_accuracy"], summary["estimated_interval"]
    figures, total = [], summary["counts"]["target"]
    if (run / "evaluation.json").exists():
        scores = read_json(run / "evaluation.json")
        title, count = f"Measured accuracy on {scores['data']}:", scores["count"]
        figures.append(Figure(title, f"{scores['accuracy']:.0%}", f"of {count:,} items."))
    if not total:
        title = "Accuracy on held-out labelled data:"
        figures.append(Figure(title, f"{accuracy:.0%}", f"({_range(interval)})."))
        return Headline("", figures, [], "")

    choice = summary.get("choice") or f"You get the {MODELS[summary['delivered']]} model."
    audit = summary.get("audit")
    if audit and not audit.get("too_few"):
        return Headline(choice, [measurement(audit), *figures], audit_notes(summary, audit), "")
    notes = _other_model(summary, summary["estimates"], measured=False)
    if count := summary.get("cross_validated"):
        title = f"Accuracy on the target, cross-validated on your {count:,} labels:"
        found = Figure(title, f"{accuracy:.0%}", f"(95% interval {_range(interval)}).")
        notes = _other_model(summary, summary["estimates"], measured=True)
        return Headline(choice, [found, *figures], notes + (audit["reasons"] if audit else []), "")
    if figures:  # The labelled file may come from elsewhere than the target.
        notes.insert(0, f"Without labels, the target's was put at {_range(interval)}.")
    notes += audit["reasons"] if audit else []
    settles = _settles(run, total) if summary["verdict"] == "unsure" else ""
    return Headline(choice, figures or [estimate(accuracy, interval)], notes, settles)
