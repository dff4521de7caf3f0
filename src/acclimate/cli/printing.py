"""What the commands print on stdout. Heavy modules are imported late, to keep --help fast."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from acclimate.console import amount, command

if TYPE_CHECKING:
    from acclimate.report.steps import Step

MOST_ROWS = 8
"""Of a monitored batch's classes or columns."""
MOST_COLUMNS = 50
"""If more columns than this have one role, `check` only counts them."""
WIDEST_CONFUSION = 15
"""The most classes for which `evaluate` prints the whole confusion matrix."""
HARM = {
    "confirmed": "The model does clearly worse on this batch.",
    "ruled_out": "The model does not do much worse on this batch.",
    "unknown": "Only labels can show whether the model does worse on this batch.",
}
DUPLICATES = {
    "source": "repeated within the source",
    "conflicting": "of those, with conflicting labels",
    "between_groups": "of those, repeated in another group",
    "target": "repeated within the target",
    "across": "target items that are also in the source",
}


def print_table(
    headers: Iterable[str], rows: Iterable[Iterable[object]], text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` are aligned left. Cells are never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, header in enumerate(headers):
        table.add_column(header, justify="left" if place < text_columns else "right")
    for row in rows:
        table.add_row(*map(str, row))
    width = None if Console().is_terminal else 200
    Console(width=width, markup=False, emoji=False, highlight=False).print(table)


def _print_list(heading: str, entries: Iterable[str]) -> None:
    print(heading, *entries, sep="\n  - ")


def _print_steps(steps: Sequence["Step"]) -> None:
    if steps:
        print("Next:", *(f"  {step.purpose}:\n    {step.command}" for step in steps), sep="\n")


def _print_faults(faults: Sequence[Any]) -> None:
    from acclimate.data.faults import described

    _print_list("\nThe target's data looks faulty:", described(faults))


def print_closing_summary(folder: Path) -> None:
    """Print what `adapt`, `update` and `transfer` end with."""
    from acclimate.report import headline, steps
    from acclimate.store.run import Run

    if os.environ.get("RANK", "0") != "0":
        return
    run = Run(folder)
    summary = run.summary()
    top, has_target = headline.headline(run, summary), summary.counts.target > 0
    if summary.data_faults:
        _print_faults(summary.data_faults)
    print("", *filter(None, [top.choice, *top.figures, *top.notes]), sep="\n")
    if has_target:
        _print_list(f"\nVerdict: {summary.verdict}", summary.reasons)
        print(summary.assumptions)
    print(*(summary.notices or ()), f"\nWrote {folder}:", sep="\n")
    if has_target:
        answer = "a label" if summary.classes else "a number and its interval"
        print(f"  predictions.csv  {answer} for every target item")
    print("  report.html      the results, to open in a browser")
    if not summary.update:
        print("  recipe.toml      the settings, which reproduce the run")
    print("  models/          the trained weights")
    first = steps.fixing_steps(run, summary) or steps.using_steps(run)
    _print_steps([*first, *steps.labelling_steps(run, summary)])


def print_check(findings: dict[str, Any]) -> None:
    """Print what `check` found."""
    from acclimate.store.summary import DataFault

    counts = findings["counts"]
    print(f"Source: {counts['source']:,} items. Target: {counts['target']:,} items.\n")
    if spread := findings.get("labels"):
        headers = [key.replace("_", " ").capitalize() for key in spread]
        print_table(["", *headers], [["The label", *map(amount, spread.values())]])
    else:
        classes, total = findings["classes"].items(), max(1, counts["source"])
        print_table(["Class", "Items", "Share"], [(k, n, f"{n / total:.0%}") for k, n in classes])
    if roles := list(findings["columns"].items()):
        usual, count = Counter(role for _, role in roles).most_common(1)[0]
        if count > MOST_COLUMNS:
            roles = [*(row for row in roles if row[1] != usual), (f"(the other {count:,})", usual)]
        print()
        print_table(["Column", "Role"], roles, text_columns=2)
        print("To change a role, use --id-column, --drop, --categorical or --text-column.")
    print(f"\nUnusable items: {sum(map(len, findings['unreadable'].values()))}")
    for side, files in findings["unreadable"].items():
        for name, reason in files.items():
            print(f"  {side}: {name} ({reason})")
    if columns := findings["group_like_columns"]:
        print(f"These columns may name a site or subject (--group-column): {', '.join(columns)}")
    print("Duplicates:")
    for key, place in DUPLICATES.items():
        print(f"  {place}: {findings['duplicates'][key]['count']}")
        for first, second in findings["duplicates"][key]["examples"]:
            print(f"    {first} = {second}")
    if faults := findings["data_faults"]:
        _print_faults([DataFault(**fault) for fault in faults])
    else:
        print(f"\n{_separability(findings['separability'])}")
    print("", *findings["plan"], sep="\n")


def _separability(accuracy: float | None) -> str:
    if accuracy is None:
        return "There are too few items to compare the source with the target."
    found = (
        f"A classifier can tell source items from target items {accuracy:.0%} of the time, where "
        "guessing would get 50%."
    )
    if accuracy < 0.6:
        return f"{found} They look alike, so expect little from adapting."
    if accuracy < 0.85:
        return f"{found} They differ somewhat."
    return f"{found} They clearly differ, so adapting is worth trying."


def print_evaluation(scores: dict[str, Any]) -> None:
    """Print what `evaluate` measured."""
    from acclimate.report.headline import subgroup_table

    if scores.get("task") == "regression":
        _print_errors(scores)
    else:
        _print_accuracy(scores)
        _print_classes(scores)
    if "by" in scores:
        print()
        print_table(*subgroup_table(scores["by"]))


def _print_accuracy(scores: dict[str, Any]) -> None:
    from acclimate.report.headline import SCORE_TITLES, written

    print(f"Accuracy: {scores['accuracy']:.2%} on {scores['count']:,} items")
    print(f"Always predicting {scores['commonest_class']!r}: {scores['commonest_accuracy']:.2%}")
    if "robust_accuracy" in scores:
        attack = f"{scores['attack']} attack, epsilon {scores['epsilon']:g}"
        print(f"Robust accuracy: {scores['robust_accuracy']:.2%} ({attack})")
    print(f"Balanced accuracy (the mean over classes): {scores['balanced_accuracy']:.2%}")
    if "metric" in scores:
        name, threshold = scores["positive"], scores["threshold"]
        about = "Averaged over the classes" if name is None else f"For {name!r}"
        about += "" if threshold is None else f", at a threshold of {threshold:g}"
        values = (f"{title} {written(scores, key)}" for key, title in SCORE_TITLES.items())
        print(f"{about}: {', '.join(values)}")
    if scores.get("novelty_auroc") is not None:
        print(
            f"{scores['unknown_share']:.1%} of the items are of no known class, and the model "
            f"labels {scores['unknown_recall']:.1%} of those (other). The AUC of its novelty score "
            f"is {scores['novelty_auroc']:.3f}. Its accuracy on the items of known classes is "
            f"{scores['known_accuracy']:.2%}."
        )


def _print_classes(scores: dict[str, Any]) -> None:
    """Print each class's accuracy and confusions, then the calibration."""
    classes, rows = scores["classes"], []
    is_whole = len(classes) <= WIDEST_CONFUSION
    for number, (name, counts) in enumerate(zip(classes, scores["confusion"], strict=False)):
        if name in scores["per_class_accuracy"]:
            count, other = max((n, classes[o]) for o, n in enumerate(counts) if o != number)
            confusions = counts if is_whole else [f"{other} ({count})" if count else ""]
            title = f"{number}: {name}" if is_whole and name != str(number) else name
            rows.append([title, f"{scores['per_class_accuracy'][name]:.1%}", *confusions])
    headers = [f"as {n}" for n in range(len(classes))] if is_whole else ["Most often confused with"]
    print()
    print_table(["Class", "Accuracy", *headers], rows)
    gap, bins = 100 * scores["calibration_error"], scores["calibration"]
    print(f"\nConfidence and accuracy differ by {gap:.1f} percentage points on average:\n")
    rows = [[f"{one['confidence']:.0%}", f"{one['accuracy']:.0%}", one["count"]] for one in bins]
    print_table(["Confidence", "Accuracy", "Items"], rows, text_columns=0)


def _print_errors(scores: dict[str, Any]) -> None:
    from acclimate.report.headline import written

    print(f"Mean absolute error: {amount(scores['mae'])} on {scores['count']:,} items")
    print(f"Always predicting their median: {amount(scores['median_mae'])}")
    print(f"Root mean squared error: {amount(scores['rmse'])}. R²: {written(scores, 'r2')}")
    print(f"Bias (predicted minus true): {amount(scores['bias'])}")
    print(
        f"The {scores['level']:.0%} intervals contain {scores['coverage']:.1%} of the true values, "
        f"and are {amount(scores['width'])} wide on average.\n"
    )
    rows = []
    for band in scores["bands"]:
        low, high, error, bias = (amount(band[key]) for key in ("from", "to", "mae", "bias"))
        count, coverage = f"{band['count']:,}", f"{band['coverage']:.0%}"
        rows.append([f"{low} to {high}", count, error, bias, coverage])
    print_table(
        ["Predicted value", "Items", "Mean absolute error", "Bias", "Inside interval"], rows
    )


def print_sample(run: Path, result: dict[str, Any]) -> None:
    """Print how to label the items that `audit` drew."""
    file, done = Path(result["sheet"]), result["size"] - result["remaining"]
    left = f" {done} have a label already, so {result['remaining']} are left to do." if done else ""
    print(f"Chose {result['size']} items for you to label.{left}")
    if (count := result["expected_positives"]) is not None:
        print(f"The models predict that about {count:.0f} of them are of the positive class.")
    if "tasks" in result:
        print(f"In Label Studio, paste {result['config']} as a project's labelling interface,")
        print(f"import {result['tasks']}, and give the project's JSON export to --labels.")
    if result["page"]:
        print(f"To label them in your browser, open {result['page']}. When you press Save there,")
        print("it shows the command that scores those labels.")
    print(f"If you fill in the label column of {file}{' instead' * bool(result['page'])}, run:")
    print(f"    {command('audit', run, '--labels', file)}")


def print_measurement(folder: Path, result: dict[str, Any]) -> None:
    """Print what the labels given to `audit` show."""
    from acclimate.report import headline, steps
    from acclimate.store.run import Run

    run = Run(folder)
    summary = run.summary()
    if not (result["labelled"] and (audit := summary.audit)):
        print("None of the audit's items has a label yet, so nothing can be measured.")
    elif audit.too_few:
        print(*audit.reasons)
    else:
        _print_list(f"Verdict: {audit.verdict}", audit.reasons)
        print(*headline.audit_lines(run, summary, audit), sep="\n")
        print(f"Saved in {run / 'summary.json'}. The run's report is {run / 'report.html'}.")
    print(f"Labels stored in the run: {result['stored']}.")
    _print_steps(steps.labelling_steps(run, summary))


def print_labelling(folder: Path, batch: str | None) -> None:
    """Print where the labelling page has left things."""
    from acclimate.store.history import History
    from acclimate.store.run import Run

    print()
    if batch is not None:
        entry = History(Run(folder)).by_name[batch]
        print_batch(folder, Path(entry["path"]), entry | {"in_history": True})
    elif audit := Run(folder).summary().audit:
        print_measurement(folder, audit.as_dict())


def print_batch(folder: Path, batch: Path, result: dict[str, Any]) -> None:
    """Print what `monitor` found."""
    from acclimate.report import headline, steps
    from acclimate.store.run import Run

    run = Run(folder)
    _print_list(f"Status: {result['status']}", result["reasons"])
    print(f"Harm: {result['harm'].replace('_', ' ')}. {HARM[result['harm']]}")
    print(*headline.batch_figures(run.summary(), result), sep="\n")
    metric = None if result["labelled"] else result["estimated_metric"]
    if metric and metric["score"] is not None:
        title = headline.metric_title(metric["name"], metric["positive"])
        print(
            f"If its probabilities are still right, the model's {title} is {metric['score']:.2f}."
        )
    print(f"Items that resemble none that the run has seen: {result['unknown_share']:.0%}.\n")
    _print_changes(result)
    if result["in_history"]:
        print(f"\nThe history is in {run / 'report.html'}.")
    _print_steps(steps.monitoring_steps(run, result, batch))


def _print_changes(result: dict[str, Any]) -> None:
    shares, usual = result["class_shares"], result["usual_shares"]
    shown = dict(Counter(shares).most_common(MOST_ROWS)) if len(shares) > MOST_ROWS else shares
    rows = [[name, f"{usual[name]:.0%}", f"{share:.0%}"] for name, share in shown.items()]
    print_table(["Predicted", "Before", "In the batch"], rows)
    if len(shown) < len(shares):
        print(f"These are the commonest {MOST_ROWS} of {len(shares):,} classes.")
    if columns := result["moved_columns"][:MOST_ROWS]:
        rows = [[c["name"], c["before"], c["after"], f"{c['distance']:.0%}"] for c in columns]
        print()
        print_table(["Column", "Before", "In the batch", "Shift"], rows, text_columns=3)
        print("A column of numbers is shown as its median, with its quartiles in brackets.")
        print("The shift runs from 0% (the same distribution) to 100% (no overlap).")
    elif clusters := result["moved_clusters"]:
        rows = [
            [c["label"], ", ".join(c["examples"]), f"{c['before']:.0%}", f"{c['after']:.0%}"]
            for c in clusters
        ]
        print()
        print_table(
            ["Cluster, by its main label", "Typical ids", "Before", "In the batch"], rows, 2
        )
