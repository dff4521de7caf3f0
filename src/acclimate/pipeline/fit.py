"""The algorithm, from two domains to the delivered model. Every command that learns calls `fit`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from acclimate.data.domains import Domains
from acclimate.data.label_files import OTHER
from acclimate.models.heads import OpenSet, padded
from acclimate.models.learners.novelty import fit_novelty, is_unknown
from acclimate.models.model import Model
from acclimate.models.tasks.classification import Classification
from acclimate.models.view_embedding import Families
from acclimate.pipeline.baselines import SOURCE_ONLY, Baseline
from acclimate.pipeline.trial import Outcome, Trial, by_target_group, with_fit_data
from acclimate.selection.delivery import FEWEST_TARGET
from acclimate.selection.verdict import ROLES
from acclimate.store.run import Record
from acclimate.store.summary import Estimate
from acclimate.training.recipe import Recipe, Runner, Watch


def fit(
    recipe: Recipe,
    start: Model,
    domains: Domains,
    store: Path | None = None,
    on_records: Callable[[list[Record]], None] = lambda _: None,
    baseline: Baseline = SOURCE_ONLY,
    views: Families | None = None,
    watch: Watch = lambda _: {},
) -> Outcome:
    """Adapt to the target, and deliver the adapted model only if it beats the `baseline`.

    `domains` are the inputs as they were read, and the encoder of `start` turns them into features.
    Stages that train keep their checkpoints in `store`, and report to `on_records`. Give
    `views` if the domains are already features, since no views can be made from those.
    """
    task = start.task.aimed(recipe.metric, recipe.positive, domains.source.labels, recipe.level)
    start, runner = replace(start, task=task), Runner(recipe, store, on_records, watch=watch)
    if outcome := baseline.adapt_directly(runner, start, domains):
        return outcome

    # Baseline: fit the source-only model, and score it on held-out source items.
    source_only = runner.run(start, recipe.baseline or recipe.stages, domains)
    source_only = with_fit_data(source_only, views=views) if views else source_only
    whole = trial = Trial.of(runner, start, baseline.start(source_only), domains, baseline.name)

    if not len(domains.target):
        outcome = trial.without_target()
    else:
        if recipe.unknown:
            trial = whole.within(_known_items(whole))

        # Candidates: try each way to adapt where the answers are known, and keep the best.
        adapted, collapse = trial.adapt()

        # Evidence: check it against the source-only model on the target, without labels.
        outcome = trial.gather_evidence(adapted, collapse)
        if baseline.allows_groups:
            outcome = by_target_group(outcome, trial)
        if task.classes:
            share = is_unknown(whole.novelty, whole.before.target).mean()
            outcome = replace(outcome, unknown_share=float(share))

    # If the model to beat is another one, the adapted model must beat that one too.
    outcome = baseline.contest(outcome, trial)

    # Deliver: `Outcome.model` is the one that `selection.delivery.deliver` picks by the evidence.
    return _with_unknown_class(outcome, whole, trial.positions) if recipe.unknown else outcome


# `--unknown`: adapting without the items of unknown classes, then giving them a label of their own.


def _known_items(trial: Trial) -> np.ndarray:
    """Return the positions of target items of known classes, or all if too few would be left."""
    target, features = trial.domains.target, trial.before.target
    if len(features) < len(target):
        features = trial.source_only.model.encoder.embed(target, "Looking for unknown classes")
    kept = np.flatnonzero(~is_unknown(trial.novelty, features))
    return kept if len(kept) >= FEWEST_TARGET else np.arange(len(target))


def _with_other(model: Model, trial: Trial) -> Model:
    """Add the class "(other)", for items that the model's features show to be unlike the rest."""
    novelty = trial.novelty
    if model.encoder is not trial.source_only.model.encoder:
        seen = trial.outputs(model)
        novelty = fit_novelty(seen.source, trial.source.labels, seen.target)
    classes, decision = tuple(dict.fromkeys([*model.classes, OTHER])), model.decision
    if weights := decision.weights:
        usual = float(f"{1 / np.mean(np.reciprocal(weights)):.3g}")
        weights += (usual,) * (len(classes) - len(weights))
        decision = decision.model_copy(update={"weights": weights})
    head = OpenSet([float(name == OTHER) for name in classes], parts=(model.head, novelty))
    return Model(model.encoder, head, Classification(classes, decision))


def _with_unknown_items(on_known: Estimate, share: float) -> Estimate:
    """Extend an estimate from the known items to a target of which `share` is marked unknown.

    The interval allows for as many unknown items again that were missed, and for half of the marked
    items being of known classes.
    """
    low, high = on_known.interval
    interval = max(0, 1 - 2 * share) * low + share / 2, (1 - share) * high + share
    return Estimate(accuracy=(1 - share) * on_known.accuracy + 0.75 * share, interval=interval)


def _with_unknown_class(outcome: Outcome, whole: Trial, known: np.ndarray) -> Outcome:
    """Turn models that were fitted on the `known` items into models for the `whole` target."""
    old = new = _with_other(outcome.baseline, whole)
    if outcome.adapted is not outcome.baseline:
        new = _with_other(outcome.adapted, whole)
    verdict, share = outcome.verdict, outcome.unknown_share or 0
    estimates = {role: _with_unknown_items(verdict.estimates[role], share) for role in ROLES}
    verdict, held_out = replace(verdict, estimates=estimates, assumptions=None), outcome.held_out
    held_out = replace(held_out, probabilities=padded(held_out.probabilities, len(old.classes)))
    if chosen := outcome.pseudo_labels:
        outcome = replace(outcome, pseudo_labels=replace(chosen, positions=known[chosen.positions]))
    return replace(outcome, baseline=old, adapted=new, verdict=verdict, held_out=held_out)
