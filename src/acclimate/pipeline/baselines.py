"""The model to beat: the source-only model, a run's earlier model, or a model of the user's.

Candidates are validated against a source-only model that acclimate can refit on folds. If the
baseline is another model, the winner is then compared with that too, in `contest`. The exception is
in `user_network`, since that baseline may have no source.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from acclimate.adapters.base import NEGLIGIBLE, ONLY_PRIORS
from acclimate.adapters.reweighting import ClassPriors, with_stated_priors
from acclimate.console import warning_only_if
from acclimate.data.dataset import Dataset
from acclimate.data.domains import Domains, repeat_by_nature
from acclimate.data.items import Pool
from acclimate.data.splitters import BY_ROW, as_strata
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import modality_of
from acclimate.models.heads import EstimatorScores, Mixture
from acclimate.models.learners.base import HeldOut, best_sharpness
from acclimate.models.model import Model
from acclimate.models.user_estimator import estimator as estimators
from acclimate.models.user_estimator.estimator import FittedEstimator, Fold, Usage
from acclimate.pipeline.trial import Outcome, Trial, verdict_without_target, with_reach
from acclimate.selection import user_model
from acclimate.selection.delivery import Candidate, failure
from acclimate.selection.verdict import Comparison, Verdict
from acclimate.store.summary import DataFault, Estimate, Role, Summary
from acclimate.training.recipe import Runner
from acclimate.training.stage import State


class Baseline:
    """acclimate's source-only model. Each other kind of baseline overrides what it changes."""

    name: ClassVar[str] = "source-only"
    """What the verdict's reasons call it."""
    allows_groups: ClassVar[bool] = True
    """Whether the target's groups may get models and estimates of their own."""

    def adapt_directly(self, runner: Runner, start: Model, domains: Domains) -> Outcome | None:
        """Adapt this model itself, or return None if a source-only model is to be fitted first."""
        return None

    def start(self, source_only: State) -> State:
        """Return the model that the candidates start from, given the one that was just fitted."""
        return source_only

    def contest(self, outcome: Outcome, trial: Trial) -> Outcome:
        """Return the outcome with this baseline in the source-only model's place."""
        return outcome

    def describe(self, summary: Summary) -> Summary:
        """Return the summary with what it must say about this baseline."""
        return summary


SOURCE_ONLY = Baseline()


@dataclass(frozen=True)
class StoredModel(Baseline):
    """A finished run's source-only model, which need not be fitted again."""

    model: Model

    def start(self, source_only: State) -> State:
        fit, head = source_only.source_only, self.model.head
        if not fit or self.model.classes != source_only.model.classes:
            return source_only
        return replace(source_only.with_head(head), source_only=replace(fit, head=head))


@dataclass(frozen=True)
class EarlierModel(StoredModel):
    """The model that a run delivered, now that the run moves on to a new target.

    The run's old target stands in for the source, with the labels that this model gave it.
    """

    name: ClassVar[str] = "earlier"
    summary: Summary
    """The run's, before it moved on."""

    def contest(self, outcome: Outcome, trial: Trial) -> Outcome:
        if self.model.classes and self.model.classes == outcome.baseline.classes:
            outcome = replace(outcome, baseline=self.model)
        estimates = outcome.verdict.estimates
        if self.model.classes:  # A regression's pseudo-labels already include its known errors.
            held_out = outcome.held_out.accuracy
            estimates = {role: self._anchored(one, held_out) for role, one in estimates.items()}
        choices = {**outcome.choices, "baseline": "You keep the earlier model, because {reason}."}
        note = " In this update, the earlier target served as the source, with predicted labels."
        choices = {role: choice + note for role, choice in choices.items()}
        verdict = replace(outcome.verdict, estimates=estimates)
        return replace(outcome, verdict=verdict, choices=choices)

    def _anchored(self, estimate: Estimate, held_out: float) -> Estimate:
        """Shift an estimate so that it starts from the old run's own estimate.

        An accuracy on the model's own pseudo-labels shows only how much it has lost since then.
        """
        accuracy, (low, high) = self.summary.estimated_accuracy, self.summary.estimated_interval
        moved = float(np.clip(estimate.accuracy + accuracy - held_out, 0, 1))
        below = float(np.hypot(estimate.accuracy - estimate.interval[0], accuracy - low))
        above = float(np.hypot(estimate.interval[1] - estimate.accuracy, high - accuracy))
        return Estimate(accuracy=moved, interval=(max(0, moved - below), min(1, moved + above)))

    def describe(self, summary: Summary) -> Summary:
        """Keep the real source's figures, since scores on pseudo-labels are too high."""
        before = self.summary
        shares = dict(zip(before.classes, before.source_shares, strict=False))
        return summary.changed(
            baseline_is_earlier=True,
            source_accuracy=before.source_accuracy,
            source_error=before.source_error,
            source_shares=[shares.get(name, 0.0) for name in summary.classes],
            decision=summary.decision.changed(held_out=None),
        )


class FileOfPredictions(Baseline):
    """A model that lives elsewhere, of which there are only its predictions for the target.

    It cannot be run, so the run keeps acclimate's best model, and the verdict is about that one.
    `results.write_run` gives the predictions the baseline's place in the run's files.
    """

    def contest(self, outcome: Outcome, trial: Trial) -> Outcome:
        assert outcome.comparison
        seen = replace(outcome.comparison, adapted=getattr(outcome.comparison, outcome.delivered))
        verdict = replace(outcome.verdict, word="unsure", reasons=[user_model.UNKNOWN])
        return replace(outcome, verdict=verdict, comparison=seen)


PRIORS = "priors"
"""The one adapter that needs nothing of a model but its probabilities."""
OURS_IS_BETTER = (
    "On held-out source items, acclimate's own model scores better than yours. Label some target "
    "items to find out whether it is also better on the target."
)


@dataclass(frozen=True)
class UserEstimator(Baseline):
    """The user's scikit-learn model, whose held-out scores the source's items must carry.

    Its rivals are acclimate's adapted model, and itself with corrected class priors.
    """

    allows_groups: ClassVar[bool] = False
    estimator: FittedEstimator
    faults: Sequence[DataFault] = ()
    """The target's data faults."""

    def contest(self, outcome: Outcome, trial: Trial) -> Outcome:
        ours, theirs = outcome, self._model(outcome.baseline, trial)
        held_out = HeldOut(theirs.on_pool(trial.held_items().pool), ours.held_out.labels)
        kept = f"You get your own model, {self.estimator.name}, because {{reason}}."
        outcome = replace(ours, held_out=held_out, choices={"baseline": kept}, groups=None)
        if (seen := ours.comparison) is None:
            verdict = verdict_without_target(theirs, held_out)
            theirs = with_reach(theirs, verdict, "baseline")
            return replace(outcome, baseline=theirs, adapted=theirs, verdict=verdict)

        on_source = (theirs.task, held_out), (ours.baseline.task, ours.held_out)
        lead, allowance = user_model.source_lead(*on_source)
        before = replace(seen.baseline, probabilities=theirs.on_pool(trial.target))
        labels = theirs.task.labels(before.probabilities)
        evidence = replace(ours.evidence, candidates=_rivals(ours, labels, lead - allowance))
        best, rival, after = evidence.best, ours.model, getattr(seen, ours.delivered)
        title = f"acclimate's model, adapted by {best.description if best else 'its recipe'},"
        if best and best.name == PRIORS and not failure(best):
            if corrected := _with_new_priors(theirs, held_out, trial):
                rival, title = (
                    corrected,
                    "an adapted copy of your model, with corrected class shares,",
                )
                after = replace(before, probabilities=rival.on_pool(trial.target))
            else:
                candidates = [*evidence.candidates[:-1], replace(best, obstacle=ONLY_PRIORS)]
                evidence = replace(evidence, candidates=candidates)
        seen = replace(seen, baseline=before, adapted=after, held_out=held_out)
        verdict = _judged(seen, theirs, rival, ours, trial).limited_by(evidence)

        leaks = [fault.column for fault in self.faults if fault.gives_label_away and fault.left_out]
        if leaks and lead > allowance:
            evidence, rival = replace(evidence, leak=listing(leaks)), ours.model
            estimates: dict[Role, Estimate] = {**verdict.estimates, "adapted": ours.estimate}
            verdict, title = replace(verdict, estimates=estimates), "acclimate's model,"
        replaced = f"You get {title} because {{reason}}."
        choices: dict[Role, str] = {"baseline": kept, "adapted": replaced}
        outcome = replace(outcome, evidence=evidence, comparison=seen, choices=choices)
        if outcome.delivered == "baseline" and lead < -allowance:
            verdict = verdict.adding(OURS_IS_BETTER)
        theirs = with_reach(theirs, verdict, "baseline")
        return replace(outcome, baseline=theirs, adapted=rival, verdict=verdict)

    def describe(self, summary: Summary) -> Summary:
        return summary.changed(own_estimator=self.estimator.name)

    def _model(self, ours: Model, trial: Trial) -> Model:
        """Wrap the estimator. One that came fitted keeps its own decisions, whatever the metric."""
        estimator, task = self.estimator, self.estimator.adopt(trial.start.task)
        encoder = estimators.WithEstimatorScores(ours.encoder, estimator)
        model = Model(encoder, EstimatorScores(estimator.outputs), task)
        if estimator.usage.was_fitted or estimator.threshold:
            return model
        seen = model.on_pool(trial.target if len(trial.target) else trial.source.pool)
        return replace(model, task=task.settled(seen, trial.source.labels))


def _rivals(ours: Outcome, their_labels: np.ndarray, clear_lead: float) -> list[Candidate]:
    """Return the estimator's rivals: acclimate's adapted model, and then new class priors.

    `clear_lead` is the estimator's lead on the source, minus what chance could explain.
    """
    best, seen = ours.evidence.best, ours.comparison
    rivals = [one for one in ours.evidence.candidates if one.name == PRIORS]
    if best and seen and best.name != PRIORS:
        old = ours.baseline.task.labels(seen.baseline.probabilities)
        new = ours.model.task.labels(seen.adapted.probabilities)
        has_flaw = user_model.shares_the_flaw(their_labels, old, new)
        found, (before, after) = best.on_groups or best.validation, ours.verdict.estimates.values()
        gain = found.mean if found else after.accuracy - before.accuracy
        obstacle = user_model.estimator_obstacle(gain, clear_lead, has_flaw)
        rivals.insert(0, replace(best, obstacle=ours.evidence.objection or obstacle))
    return rivals


def _with_new_priors(theirs: Model, held_out: HeldOut, trial: Trial) -> Model | None:
    """Correct the estimator's class priors, or return None if that would change next to nothing.

    The correction relies on the probabilities, so any class weights in them are undone first.
    """
    data = trial.features(theirs, trial.outputs(theirs))
    even, counts = np.ones(data.classes), np.bincount(data.labels)
    sharpness = best_sharpness(held_out.probabilities, held_out.labels, even, counts)
    calibrated = Mixture(parts=(theirs.head,), sharpness=sharpness)
    odds = data.source_priors.clip(1e-9) / calibrated.probabilities(data.source).mean(0).clip(1e-9)
    calibrated = replace(calibrated, log_odds=np.log(odds))
    head = ClassPriors().fit(data, calibrated)
    head = with_stated_priors(head, data.target, trial.domains.target_shares)
    old, new = (one.all_scores(data.target).argmax(1) for one in (calibrated, head))
    if np.mean(old != new) < NEGLIGIBLE:
        return None
    task = theirs.task.settled(data.predict(head, data.target), data.labels)
    return Model(theirs.encoder, head, task)


def _judged(seen: Comparison, theirs: Model, rival: Model, ours: Outcome, trial: Trial) -> Verdict:
    """Return the verdict on the `rival` against the user's estimator."""
    if theirs.classes:
        verdict = trial.judge(seen, theirs, rival).adding(user_model.UNKNOWN)
        return replace(verdict, chance_helped=ours.verdict.chance_helped)
    # Each regression model has its own scale, so theirs is judged separately.
    alone = trial.judge(replace(seen, adapted=seen.baseline), theirs, theirs)
    estimates: dict[Role, Estimate] = {**alone.estimates, "adapted": ours.estimate}
    return replace(ours.verdict, word="unsure", estimates=estimates, reaches=alone.reaches)


# Testing the user's estimator on the source, before the run begins.


def with_estimator(dataset: Dataset, given: Any) -> tuple[Dataset, FittedEstimator]:
    """Return the estimator, fitted if it was not, and the dataset with its held-out scores."""
    if dataset.user_predictions:
        raise AcclimateError("Give your model as --estimator or --baseline-predictions, not both.")
    return estimators.fit_user_estimator(given, dataset, _folds(dataset, 0))


def scored(
    dataset: Dataset, estimator: Any, usage: Usage, X: Any, seed: int = 0
) -> tuple[Dataset, FittedEstimator]:
    """Do as `with_estimator` does, given `X`: the source's items as the estimator takes them."""
    return estimators.with_held_out_scores(dataset, estimator, usage, X, _folds(dataset, seed))


def _folds(dataset: Dataset, seed: int) -> list[Fold]:
    """Split the source so that neither a group nor the copies of an item are on both sides."""
    together = copies = _copies(dataset)
    splitter = dataset.grouping.splitter if dataset.grouping else BY_ROW
    if dataset.grouping:
        together = np.concatenate(list(map(dataset.grouping.numbers, dataset.sources)))
    folds = []
    for held in splitter.split(as_strata(dataset.labels), together, seed):
        rest = splitter.rest(together, held)
        is_new = ~np.isin(copies[rest], copies[held])  # Another group may have a copy.
        folds.append((rest[is_new] if dataset.grouping and is_new.any() else rest, held))
    return folds


def _copies(dataset: Dataset) -> np.ndarray:
    """Return keys that are equal for copies of an item, whatever ids the copies were given."""
    if not isinstance(dataset.sources[0].content, pd.DataFrame):
        return np.concatenate([items.keys for items in dataset.sources])
    # The run itself reads these columns later, and must warn then. So this reads a copy, silently.
    modality, apart, target = modality_of(dataset.kind), replace(dataset), dataset.target
    with warning_only_if(lambda _: False):
        source = Pool.join([modality.sketch(apart, items)[0] for items in dataset.sources])
        target_keys = modality.sketch(apart, target)[0].keys if target else source.keys[:0]
        layout = modality.named_columns.layout(apart)
    blocks = columns.categories if layout and (columns := layout.native_columns) else None
    are_distinct = repeat_by_nature(source, dataset.labels, target_keys, blocks)
    return np.arange(len(source)) if are_distinct else source.keys
