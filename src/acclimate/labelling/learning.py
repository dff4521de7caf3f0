"""Teaching a run's models with the user's labels, and measuring the result without them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from acclimate.data.domains import class_numbers
from acclimate.data.inputs import natural_order
from acclimate.data.tables import listing
from acclimate.geometry.scaling import sample
from acclimate.heads.base import Head
from acclimate.heads.gaussian_process import GaussianProcessHead
from acclimate.labelling.audit import FEWEST_LABELS
from acclimate.labelling.by_metric import aim_of, described
from acclimate.labelling.intervals import Interval, Strata, gain_word
from acclimate.labelling.metric_intervals import Answers as Guesses
from acclimate.labelling.metric_intervals import metric_intervals
from acclimate.learners.gaussian_process import MOST_LABELS, EncoderFeatures, teach
from acclimate.models.model import Model
from acclimate.report.deciding import metric_title
from acclimate.runtime.progress import say, warn
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun, predicted
from acclimate.selection.delivery import Evidence, deliver
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.task import Classification
from acclimate.tasks.classification.thresholds import settled

ASSUMPTIONS = (
    "These are 95% intervals. Each label was scored by a model fitted without it. They assume "
    "that your labels are right"
)
NOT_AT_RANDOM = (
    ", and that the labelled items are typical of the target. An audit of this run needs no such "
    "assumption."
)


@dataclass(frozen=True)
class Answers:
    """The labelled target items."""

    features: dict[str, np.ndarray]
    """For each model, as in `Sample`."""
    labels: np.ndarray
    """Class names."""
    strata: Strata
    """Of the audit's random sample; the other items are in none."""

    def select(self, index: np.ndarray) -> "Answers":
        features = {name: rows[index] for name, rows in self.features.items()}
        return Answers(features, self.labels[index], self.strata.select(index))


def with_new_classes(classes: list[str], labels: np.ndarray) -> list[str]:
    """New classes come last, so that the others keep their place among the probabilities."""
    return [*classes, *sorted(set(labels) - set(classes), key=natural_order)]


def _by_encoder(loaded: LoadedRun, answers: Answers, again: bool) -> dict[str, EncoderFeatures]:
    """One for each encoder, under the name of a model that has it."""
    stored, heads = loaded.stored, dict[str, list[Head]]()
    features, owners = stored.source.features, stored.source.owners
    for name in sorted(loaded.models, key=lambda name: name != loaded.delivered):
        heads.setdefault(owners[name], []).append(loaded.models[name].head)
    for owner, own in heads.items():
        # A head taught on these very items would make them look easy. Its parts never saw them.
        if again and (taught := [head for head in own if isinstance(head, GaussianProcessHead)]):
            heads[owner] = list(taught[0].parts)
    return {
        name: EncoderFeatures(
            own, features[name], stored.labels, stored.target.features[name], answers.features[name]
        )
        for name, own in heads.items()
    }


def _metric_gain(
    aim: Decision, models: dict[str, Guesses], strata: Strata, truth: np.ndarray
) -> Interval | None:
    items, positions = strata.population()
    spread = {
        name: Guesses(one.probabilities[items], one.predicted[items])
        for name, one in models.items()
    }
    found = metric_intervals(aim, spread, strata.parts[items], positions, truth)
    return found["gain"] if found else None


def _measured(
    loaded: LoadedRun, answers: Answers, classes: list[str], updated: Guesses, again: bool
) -> dict[str, Any]:
    """The summary's judgement. `updated` has the taught model's cross-fitted guesses."""
    baseline, features = loaded.models["baseline"], answers.features["baseline"]
    before = baseline.on_features(features)
    padded = np.pad(before, ((0, 0), (0, len(classes) - before.shape[1])))
    models = {"baseline": Guesses(padded, baseline.decision.choose(before)), "adapted": updated}
    strata, truth = answers.strata, class_numbers(answers.labels, classes)
    right = {name: one.predicted == truth for name, one in models.items()}
    found = {name: strata.share(hits) for name, hits in right.items()}
    gain, title = strata.gain(right["adapted"].astype(int) - right["baseline"]), "accuracy"
    aim = aim_of(loaded.summary)
    if aim.metric != "accuracy" and (own := _metric_gain(aim, models, strata, truth)):
        gain, title = own, metric_title(aim.metric, loaded.summary.decision.positive)

    word = gain_word(gain)
    reasons = [
        f"Cross-validated on {len(truth):,} labels, the updated model's {title} differs from the "
        f"source-only model's by {100 * gain.estimate:+.1f} points (95% interval "
        f"{100 * gain.low:+.1f} to {100 * gain.high:+.1f})."
    ]
    if "adapted" in loaded.models and not again:
        earlier = predicted(loaded.models["adapted"], answers.features["adapted"])
        accuracy = strata.share(earlier == answers.labels).estimate
        reasons.append(
            f"By the same labels, the earlier adapted model's accuracy is {accuracy:.0%}."
        )
    delivered = deliver(Evidence(by_labels=word)).role
    return {
        "verdict": word,
        "reasons": reasons,
        "delivered": delivered,
        "estimates": {name: one.as_accuracy() for name, one in found.items()},
        "estimated_accuracy": found[delivered].estimate,
        "estimated_interval": found[delivered].range,
        "cross_validated": len(truth),
    }


def _on(sample: Sample, owner: str) -> Sample:
    features = {"baseline": sample.features["baseline"], "adapted": sample.features[owner]}
    return replace(sample, features=features)


def taught(loaded: LoadedRun, answers: Answers, again: bool) -> tuple[LoadedRun, str]:
    """Also names the earlier model whose encoder the taught one has.

    With `again`, the run was itself taught with some of these labels.
    """
    if len(answers.labels) > MOST_LABELS:
        warn(
            f"Learning from {MOST_LABELS:,} of the {len(answers.labels):,} labels. To use them "
            "all, give them to acclimate adapt as --labelled-target."
        )
        answers = answers.select(sample(np.arange(len(answers.labels)), MOST_LABELS))
    summary, count = loaded.summary, len(answers.labels)
    classes = with_new_classes(summary.classes, answers.labels)
    if added := classes[len(summary.classes) :]:
        say(f"Learning new classes: {listing(added)}.")
    at_random = len(answers.strata.members) >= FEWEST_LABELS
    if not at_random:
        answers = replace(answers, strata=Strata.single(count))
    numbers, by_encoder = (
        class_numbers(answers.labels, classes),
        _by_encoder(loaded, answers, again),
    )
    measuring = answers.strata.members if count >= FEWEST_LABELS else np.arange(0)
    result = teach(list(by_encoder.values()), numbers, len(classes), measuring)
    owner = list(by_encoder)[result.encoder]

    summary = summary.changed(
        classes=classes,
        source_shares=summary.source_shares + [0.0] * len(added),
        models={"baseline": "baseline", "adapted": "adapted"},
    )
    on_target = result.head.probabilities(sample(by_encoder[owner].target))
    decision = settled(aim_of(summary), on_target, np.array(summary.source_shares))
    yours = f"your {count:,} label{'s' * (count != 1)}"
    choice = f"You get the updated model: the run's models, weighed and corrected by {yours}."
    if len(result.tested):
        updated = Guesses(result.guesses, decision.choose(result.guesses))
        judgement = _measured(loaded, answers.select(result.tested), classes, updated, again)
        judgement["assumptions"] = ASSUMPTIONS + ("." if at_random else NOT_AT_RANDOM)
    else:
        before = summary.estimates
        judgement = {
            "verdict": "unsure",
            "reasons": [f"The figures are the earlier run's: {yours} are too few to measure by."],
            "delivered": "adapted",
            "estimates": before | {"adapted": before[summary.delivered]},
        }
    if judgement["delivered"] == "baseline":
        choice = f"You get the source-only model, which {yours} show to be the better one."
    models = {
        "baseline": loaded.models["baseline"],
        "adapted": Model(
            loaded.models[owner].encoder, result.head, Classification(tuple(classes), decision)
        ),
    }
    stored = loaded.stored
    stored = replace(stored, source=_on(stored.source, owner), target=_on(stored.target, owner))
    held_out = summary.decision.held_out
    said = described(models[judgement["delivered"]].decision, classes, held_out)
    summary = summary.changed(**judgement, choice=choice, decision=said)
    return replace(loaded, models=models, stored=stored, summary=summary), owner
