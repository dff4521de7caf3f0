"""The report's charts, as SVG. Each is narrow enough for a phone, and wide screens show several."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from acclimate.report.html import filled
from acclimate.selection.verdict import Comparison

MAP_POINTS = 120
"""How many items of each domain a map shows."""
PERPLEXITY = 12
TAIL = 0.005
"""This share of values at each end may lie off an axis, or one outlier would flatten the rest."""
GREY, ORANGE, BLUE = "#8a94a6", "#e8590c", "#364fc7"
_COLOURS = """1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf
aec7e8 ffbb78 98df8a ff9896 c5b0d5 c49c94 f7b6d2 c7c7c7 dbdb8d 9edae5"""
"""Tableau's twenty, the strong ones first."""
TRAINING_SHARES = {
    "source_accuracy": "Accuracy on the labelled items",
    "pseudo_label_use": "Share of pseudo-labels used",
}
Scores = dict[str, Any]


class Axis(NamedTuple):
    """By default it shows a share, from 0% to 100%. One without a title has no ticks."""

    title: str
    low: float = 0
    high: float = 1
    write: Callable[[float], str] = "{:.0%}".format

    @classmethod
    def around(cls, title: str, *values: ArrayLike, tail: float = TAIL) -> "Axis":
        """Return an axis of plain numbers that holds all but the most extreme values."""
        finite = np.ma.masked_invalid(
            np.concatenate([np.ravel(one) for one in values])
        ).compressed()
        low, high = np.quantile(finite if len(finite) else [0], [tail, 1 - tail], method="nearest")
        margin = 0.06 * (high - low) or 0.06 * abs(high) or 1
        return cls(title, low - margin, high + margin, _short)

    def place(self, values: ArrayLike) -> np.ndarray:
        """Return positions from 0 to 1. A value beyond the axis is put on its end."""
        return np.nan_to_num((np.array(values, float) - self.low) / (self.high - self.low)).clip(
            0, 1
        )

    def ticks(self) -> list[tuple[float, str]]:
        """Return the positions and texts of up to five round values."""
        least = (self.high - self.low) / 4
        steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(least))
        step = steps[steps >= least][0]
        values = step * np.arange(np.ceil(self.low / step), np.floor(self.high / step + 1e-9) + 1)
        return [(float(self.place(v)), self.write(v + 0.0)) for v in values if self.title]


class Marks(NamedTuple):
    shape: Literal["line", "dashes", "area", "circles", "triangles", "spot"]
    across: ArrayLike
    up: ArrayLike
    colour: str | Sequence[str] = BLUE
    """One for all the points, or one for each."""


def class_colour(number: int) -> str:
    """Return the colour of a class, which is the same throughout the page."""
    colours = _COLOURS.split()
    return f"#{colours[number % len(colours)]}"


def _short(value: float) -> str:
    """Write a tick, with k for thousands and M for millions where that is shorter."""
    spellings = f"{value:.10g}", f"{value / 1e3:.10g}k", f"{value / 1e6:.10g}M"
    return min(spellings, key=len) if abs(value) >= 1e4 else spellings[0]


def chart(title: str, across: Axis, up: Axis, *marks: Marks) -> Markup:
    placed = []
    for one in marks:
        x, y = across.place(one.across), up.place(one.up)
        colours = np.broadcast_to(one.colour, len(x))
        placed.append((one.shape, list(zip(x.tolist(), y.tolist(), colours, strict=True))))
    return Markup(filled("chart.html", title=title, across=across, up=up, marks=placed))


def tradeoff(title: str, across: str, up: str, points: ArrayLike, *more: Marks) -> Markup:
    """Draw one share against another."""
    x, y = np.transpose(points)
    top = max(np.ceil(10 * y.max()) / 10, 0.1)
    return chart(title, Axis(across), Axis(up, 0, top), Marks("line", x, y), *more)


# Where the model puts the source's items and the target's


def _in_two_dimensions(points: np.ndarray) -> np.ndarray:
    """Place (N, D) points on a plane, keeping near neighbours together."""
    from sklearn.manifold import TSNE

    points = (points - points.mean(0)) / (points.std(0) + 1e-9)
    if len(points) <= PERPLEXITY or points.shape[1] <= 2 or not np.ptp(points, axis=0).any():
        return np.pad(points, ((0, 0), (0, 1)))[:, :2]
    # These are the fewest and roughest steps allowed, since every run waits for two maps. All 250
    # are in the early phase, so any exaggeration would leave each cluster as one dot.
    quick = {"max_iter": 250, "early_exaggeration": 1, "angle": 0.9}
    metric = "cosine" if points.shape[1] > 8 else "euclidean"
    return TSNE(perplexity=PERPLEXITY, metric=metric, random_state=0, **quick).fit_transform(points)


def map_points(comparison: Comparison) -> dict[str, dict[str, list[Any]]]:
    """Return x, y and the class of some items of each domain, "before" and "after" adapting."""
    source = np.random.default_rng(0).permutation(len(comparison.source_labels))[:MAP_POINTS]
    # If adapting left the encoder alone, it removed each domain's own mean instead.
    has_same_encoder = np.array_equal(comparison.baseline.target, comparison.adapted.target)
    found = {}
    for when, outputs in (("before", comparison.baseline), ("after", comparison.adapted)):
        parts = [outputs.source[source], outputs.target[:MAP_POINTS]]
        is_centred = has_same_encoder and when == "after"
        places = _in_two_dimensions(np.vstack([one - is_centred * one.mean(0) for one in parts]))
        classes = [comparison.source_labels[source], outputs.probabilities[:MAP_POINTS].argmax(1)]
        rows = np.column_stack([places, np.concatenate(classes)]).round(3).tolist()
        found[when] = {"source": rows[: len(source)], "target": rows[len(source) :]}
    return found


def maps(points: dict[str, dict[str, list[Any]]]) -> Iterator[Markup]:
    for colouring in ("domain", "class"):
        for when, domains in points.items():
            source, target = np.transpose(domains["source"]), np.transpose(domains["target"])
            by_class = [[class_colour(int(n)) for n in one[2]] for one in (source, target)]
            colours = [GREY, ORANGE] if colouring == "domain" else by_class
            yield chart(
                f"{when.capitalize()} adapting, coloured by {colouring}",
                Axis.around("", source[0], target[0]),
                Axis.around("", source[1], target[1]),
                Marks("circles", source[0], source[1], colours[0]),
                Marks("triangles", target[0], target[1], colours[1]),
            )


# Training, and scores on labelled items


def training_curves(records: Sequence[dict[str, Any]]) -> Iterator[tuple[str, list[Markup]]]:
    """Yield the name and the charts of each stage that took steps."""
    for (stage, method), group in groupby(records, lambda one: (one["stage"], one["method"])):
        history = list(group)
        steps, charts = [record["step"] for record in history], []
        for key, title in {"loss": "Loss", **TRAINING_SHARES}.items():
            if key in history[0]:
                values = np.array([record[key] for record in history], float)
                up = Axis.around("loss", values, tail=0) if key == "loss" else Axis("share")
                marks = Marks("line", steps, values), Marks("spot", steps[-1:], values[-1:])
                charts.append(chart(title, Axis("step", 0, max(*steps, 4), _short), up, *marks))
        yield f"{stage} ({method})", charts


def finding_charts(scores: Scores) -> Iterator[Markup]:
    """Draw the positive class's precision against its recall, and its calibration."""
    curves = scores["curves"]
    recall, precision = (
        [p[k] for p in curves["precision_recall"]] for k in ("recall", "precision")
    )
    marks = [
        Marks("line", np.repeat([0, *recall], 2)[1:-1], np.repeat(precision, 2)),
        Marks("dashes", [0, 1], [curves["share"]] * 2, GREY),
    ]
    if scores["precision"] is not None:
        marks.append(Marks("spot", [scores["recall"]], [scores["precision"]], ORANGE))
    yield chart("Precision against recall", Axis("recall"), Axis("precision"), *marks)
    stated, real = ([one[key] for one in curves["calibration"]] for key in ("probability", "share"))
    top = float(np.clip(1.15 * max(*stated, *real), 0.04, 1))
    yield chart(
        "Calibration",
        Axis("predicted probability", 0, top),
        Axis("true share of the class", 0, top),
        Marks("dashes", [0, top], [0, top], GREY),
        Marks("line", stated, real),
        Marks("circles", stated, real),
    )


def error_charts(scores: Scores) -> Iterator[Markup]:
    """Draw a regressor's predictions, its errors, and how often its intervals hold the truth."""
    sample = scores["sample"]
    label, low, high, truth = (np.array(sample[key]) for key in ("label", "low", "high", "truth"))
    inside, order = (low <= truth) & (truth <= high), np.argsort(label)

    def scattered(x: np.ndarray, y: np.ndarray) -> tuple[Marks, Marks]:
        outside = Marks("triangles", x[~inside], y[~inside], ORANGE)
        return Marks("circles", x[inside], y[inside]), outside

    true = Axis.around("true value", label, truth)
    diagonal = Marks("dashes", [true.low, true.high], [true.low, true.high], GREY)
    predicted = true._replace(title="predicted value")
    yield chart("Predicted against true", true, predicted, diagonal, *scattered(truth, label))

    errors, below, above = truth - label, (low - label)[order], (high - label)[order]
    yield chart(
        "Errors, with the intervals in grey",
        predicted := Axis.around("predicted value", label),
        Axis.around("true minus predicted", errors, below, above),
        Marks("area", [*label[order], *label[order][::-1]], [*below, *above[::-1]], "#e9ecef"),
        Marks("dashes", [predicted.low, predicted.high], [0, 0], GREY),
        *scattered(label, errors),
    )

    shares = [band["coverage"] for band in scores["bands"]]
    edges = np.array([0.1, 0.1, 0.9, 0.9])
    yield chart(
        "True values inside their interval",
        Axis("predictions, from lowest to highest", 0, len(shares), lambda _: ""),
        Axis("share inside"),
        *(Marks("area", n + edges, [0, share, share, 0]) for n, share in enumerate(shares)),
        Marks("dashes", [0, len(shares)], [scores["level"]] * 2, ORANGE),
    )
