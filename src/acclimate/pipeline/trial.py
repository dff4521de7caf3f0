"""The steps of a trial: the source-only model against the adapted one, on one target.

`Trial` holds what the steps share, and `Outcome` is what they find. `fit` puts them in order.
`by_target_group` repeats them for each of the target's groups.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from acclimate.adapters.average import TRAINED_WEIGHT, Average, joined, weighted
from acclimate.adapters.base import Diagnosis
from acclimate.adapters.contrastive import Spaces
from acclimate.adapters.reweighting import stated_odds
from acclimate.console import counted, say, silenced, warn
from acclimate.data.domains import FROM_TARGET, Domains, Labelled
from acclimate.data.items import Pool
from acclimate.data.labels import natural_order
from acclimate.errors import CollapseError
from acclimate.models.feature_space import FEWEST
from acclimate.models.heads import Novelty, logarithm, softmax
from acclimate.models.learners.base import FeatureSet, HeldOut
from acclimate.models.learners.linear import cross_validated, fit_gate
from acclimate.models.learners.novelty import fit_novelty
from acclimate.models.model import Encoder, Model
from acclimate.models.priors import class_overlap, supported_priors
from acclimate.models.tasks.regression import as_regression
from acclimate.selection import delivery
from acclimate.selection import verdict as verdicts
from acclimate.selection.delivery import FEWEST_TARGET, Candidate, Delivery, Evidence
from acclimate.selection.groups import (
    ASSUMPTIONS,
    MOST_GROUPS,
    GroupValidation,
    HeldOutGroups,
    joint_name,
)
from acclimate.selection.regression import Errors, judge_numbers
from acclimate.selection.validation import is_shifted
from acclimate.selection.verdict import ROLES, SAMPLE_ITEMS, Comparison, ModelOutputs, Verdict
from acclimate.store.run import Record
from acclimate.store.summary import ContrastiveFindings, Estimate, Groups, Role, TargetGroup
from acclimate.training.recipe import Recipe, Runner
from acclimate.training.stage import PseudoLabels, State

CHANCES_WITH_TRAINING = {True: 0.8, False: 0.5}
"""The chance that training a network helped, by whether `auto` chose to train it.

benchmarks/restyled_digits.py supports the first figure. They are constants because a network is
confident of nearly every label, so its confidence is no evidence."""


@dataclass(frozen=True)
class Outcome:
    """Two models and the evidence about them.

    It has no field for the delivered model. That follows from the evidence, by the one policy.
    """

    baseline: Model
    adapted: Model
    """The baseline itself if nothing read the target, or if training collapsed."""
    evidence: Evidence
    verdict: Verdict
    held_out: HeldOut
    """The baseline's predictions for source items that it was not trained on."""
    choices: Mapping[Role, str]
    """What the user is told if each model is delivered. {reason} stands for the reason why."""
    groups: Groups | None
    records: list[Record]
    comparison: Comparison | None = None
    """None without a target."""
    pseudo_labels: PseudoLabels | None = None
    contrastive: ContrastiveFindings | None = None
    unknown_share: float | None = None
    """The share of the target's items that resemble no class of the source."""

    @cached_property
    def delivery(self) -> Delivery:
        return delivery.deliver(self.evidence)

    @property
    def delivered(self) -> Role:
        return self.delivery.role

    @property
    def model(self) -> Model:
        return self.adapted if self.delivered == "adapted" else self.baseline

    @property
    def estimate(self) -> Estimate:
        """The delivered model's estimated accuracy or error."""
        return self.verdict.estimates[self.delivered]

    @property
    def choice(self) -> str:
        """One sentence on which model is delivered, and why."""
        return self.choices[self.delivered].replace("{reason}", self.delivery.reason)


def with_reach(model: Model, verdict: Verdict, role: Role) -> Model:
    """Give a regression model the width of prediction interval that the verdict found for it."""
    if role not in verdict.reaches:
        return model
    return replace(model, task=replace(as_regression(model.task), reach=verdict.reaches[role]))


def with_fit_data(state: State, **changes: Any) -> State:
    """Give the source-only model's fit another `target`, or the `views` of its target."""
    fit = state.source_only
    return replace(state, source_only=fit and replace(fit, data=replace(fit.data, **changes)))


def fall_back(error: CollapseError, recipe: Recipe, baseline: str) -> str:
    """Warn that training collapsed and return how, or raise if the recipe allows no fallback."""
    if not recipe.fallback:
        raise error
    warn(f"{error} Falling back to {baseline}.")
    return str(error)


def verdict_without_target(model: Model, held_out: HeldOut) -> Verdict:
    """Return the verdict of a run with no target: the score on held-out source items."""
    reasons = ["There is no target, so nothing was adapted."]
    if model.classes:
        accuracy = verdicts.held_out_accuracy(held_out, model.decision)
        return Verdict("unsure", reasons, dict.fromkeys(ROLES, accuracy))
    errors = Errors(as_regression(model.task), held_out)
    estimates = dict.fromkeys(ROLES, errors.estimate(held_out.probabilities))
    return Verdict("unsure", reasons, estimates, reaches={"baseline": errors.reach()})


@dataclass(frozen=True)
class Trial:
    """A fitted source-only model, and the target or part of it that is to be adapted to."""

    runner: Runner
    start: Model
    """The model before it has seen any label."""
    source_only: State
    domains: Domains
    baseline_name: str
    """What the verdict's reasons call the model to beat."""
    source: Labelled
    """The sample of the source on which models are compared."""
    held_out: HeldOut
    """The source-only model's predictions for the `held_items`, made without their labels."""
    held_out_groups: HeldOutGroups | None
    positions: np.ndarray
    """The positions of this trial's target items within the whole target."""
    _source_features: dict[Encoder, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls, runner: Runner, start: Model, source_only: State, domains: Domains, name: str
    ) -> Self:
        """Score the source-only model on source items that it was not trained on.

        `name` is the `baseline_name`.
        """
        source = domains.source.unweighted().sampled(SAMPLE_ITEMS, runner.recipe.seed)
        groups, positions = None, np.arange(len(domains.target))
        if fit := source_only.source_only:
            held_out = HeldOut(fit.held_out, fit.held_out_labels)
            if domains.has_sites and domains.grouping:
                groups = HeldOutGroups(fit, domains.grouping.names)
        elif len(validation := domains.validation.unweighted()) >= FEWEST:
            held_out = HeldOut(source_only.model.on_pool(validation.pool), validation.labels)
        else:
            # The trained encoder has seen these labels, so only the untrained one is a fair test.
            features, labels = start.encoder.embed(source.pool), source.labels
            held_out = HeldOut(cross_validated(features, labels, len(start.classes)), labels)
        return cls(runner, start, source_only, domains, name, source, held_out, groups, positions)

    def held_items(self) -> Labelled:
        """Return the items of `held_out`, in its order."""
        base, validation = self.source_only, self.domains.validation.unweighted()
        if fit := base.source_only:
            return base.solver_source(self.runner.recipe.seed).unweighted().select(fit.held)
        return validation if len(validation) >= FEWEST else self.source

    def within(self, positions: np.ndarray) -> Self:
        """Return the same trial for a part of the target."""
        domains, positions = self.domains.with_target(positions), self.positions[positions]
        part = replace(self, domains=domains, positions=positions)
        if not self.source_only.source_only:
            return part
        return replace(part, source_only=with_fit_data(self.source_only, target=part.before.target))

    # The models' features and predictions for a sample of each domain.

    @property
    def target(self) -> Pool:
        """A sample of the target. It is sorted by a hash, so its first items are a random one."""
        return self.domains.target.select(np.arange(min(SAMPLE_ITEMS, len(self.positions))))

    def outputs(self, model: Model) -> ModelOutputs:
        encoder, known = model.encoder, self._source_features
        if encoder not in known:
            known[encoder] = encoder.embed(self.source.pool, "Embedding the source")
        target = encoder.embed(self.target, "Embedding the target")
        return ModelOutputs(known[encoder], target, model.on_features(target))

    @cached_property
    def before(self) -> ModelOutputs:
        """The source-only model's outputs."""
        return self.outputs(self.source_only.model)

    @cached_property
    def novelty(self) -> Novelty:
        """The head that scores, from those features, how far an item is from every known class."""
        return fit_novelty(self.before.source, self.source.labels, self.before.target)

    def features(self, model: Model, seen: ModelOutputs) -> FeatureSet:
        source = seen.source, self.source.labels, self.source.sample_domain
        return FeatureSet(*source, seen.target, model.task, model.encoder.columns)

    def settled(self, model: Model, predictions: np.ndarray) -> Model:
        """Return the model with its decision rule, such as a threshold, set for such items."""
        return replace(model, task=model.task.settled(predictions, self.domains.source.labels))

    @cached_property
    def groups(self) -> GroupValidation | None:
        if self.held_out_groups is None:
            return None
        names = self.domains.target_groups
        is_one_group = names is not None and len(set(names)) == 1
        return GroupValidation.of(self.held_out_groups, self.before.target, is_one_group)

    # The steps.

    def adapt(self) -> tuple[State, str | None]:
        """Run the recipe's stages. In `auto`, a trained network then joins the other candidates.

        The second value is None, unless training collapsed. It then says how, and the first value
        is the source-only model.
        """
        recipe, base, domains = self.runner.recipe, self.source_only, self.domains
        if not recipe.baseline:
            return base, None
        others = None
        if recipe.trains:
            others, domains = self._before_training()

        def log(records: list[Record]) -> None:
            self.runner.on_records(self._all_records(records))

        fit = base.source_only if len(recipe.baseline) == 1 else None
        runner = replace(self.runner, on_records=log, source_only=fit, groups=self.groups)
        try:
            state = runner.run(self.start, recipe.stages, domains)
        except CollapseError as error:
            return base, fall_back(error, recipe, "the source-only model")
        if others is not None and recipe.fallback:
            data = self.features(state.model, self.outputs(state.model))
            state = state.with_head(joined(state.model.head, TRAINED_WEIGHT, data, others))
        return state, None

    def _before_training(self) -> tuple[np.ndarray, Domains]:
        """Return the average on the source-only model's features, and the domains to train on.

        Training balances towards the target's class priors. They come from that average, unless
        the user has stated some that it does not contradict.
        """
        base, domains, average = self.source_only.model, self.domains, Average()
        data = self.features(base, self.before)
        votes = average.votes(data, base.head, Spaces.of(data))
        others = weighted(votes, average.weights(data))
        agreement = np.mean([one.argmax(1) == others.argmax(1) for one in votes.values()])
        priors = supported_priors(others, domains.source_priors, float(agreement))
        if (stated := domains.target_shares) is not None:
            odds, trust = stated_odds(others, stated)
            others = softmax(logarithm(others) + trust * odds)
            stated = trust * stated + (1 - trust) * priors if trust else None
        return others, replace(domains, target_shares=stated, estimated_priors=priors)

    def gather_evidence(self, adapted: State, collapse: str | None) -> Outcome:
        """Compare the adapted model with the source-only one on the target, without its labels."""
        say("Comparing the models on the target.")
        recipe, base, before = self.runner.recipe, self.source_only, self.before
        after = before if adapted is base else self.outputs(adapted.model)
        old = self.settled(base.model, before.probabilities)
        new = self.settled(adapted.model, after.probabilities)
        seen = self.features(old, before)
        measured = seen.measured if seen.columns else None
        comparison = Comparison(before, after, self.source.labels, self.held_out, measured)
        candidates = [] if adapted is base else adapted.candidates or [self._trained(seen)]
        may_fall_back = recipe.fallback or bool(adapted.candidates)
        evidence = Evidence(candidates, collapse=collapse, fallback=may_fall_back)
        verdict = self.judge(comparison, old, new, evidence.best, self.groups).limited_by(evidence)
        verdict = verdict.with_chance_stated(self.baseline_name)
        if caveat := recipe.stages[-1].caveat:
            verdict = verdict.adding(caveat)
        return replace(
            self._outcome(old, None if adapted is base else new, evidence, verdict),
            comparison=comparison,
            records=self._all_records(adapted.records),
            pseudo_labels=adapted.pseudo_labels,
            contrastive=adapted.contrastive,
        )

    def _trained(self, seen: FeatureSet) -> Candidate:
        """Return a trained network as a candidate, with any reason not to adapt at all.

        It is too slow to validate on held-out groups. `diagnose_classes` does not apply either,
        since that needs a source-only model that was cross-validated on fixed features.
        """
        held_out = self.held_out
        diagnosis = Diagnosis(
            target_items=len(seen.target),
            is_shifted=is_shifted(seen, held_out, self.before.probabilities),
            overlap=class_overlap(held_out.probabilities, held_out.labels, seen.source_priors),
            priors_stated=self.domains.target_shares is not None,
        )
        obstacle = delivery.nothing_to_adapt(diagnosis) or Average().obstacle(diagnosis)
        return Candidate("trained", "training", obstacle)

    def without_target(self) -> Outcome:
        """Return the outcome of a run with no target, which has only the source-only model."""
        model = self.settled(self.source_only.model, self.held_out.probabilities)
        verdict = verdict_without_target(model, self.held_out)
        if self.groups:
            verdict = self.groups.revised(verdict, dict.fromkeys(ROLES, model.task), None, None)
        return self._outcome(model, None, Evidence(has_target=False), verdict)

    def judge(
        self,
        comparison: Comparison,
        old: Model,
        new: Model,
        best: Candidate | None = None,
        groups: GroupValidation | None = None,
    ) -> Verdict:
        """Judge `new` against `old` by the task's checks, and then by any held-out `groups`."""
        name, fit = self.baseline_name, self.source_only.source_only
        if old.classes:
            verdict = verdicts.judge(comparison, (old.decision, new.decision))
            if verdict.chance_helped and self.runner.recipe.trains:
                chance = CHANCES_WITH_TRAINING[self.runner.recipe.fallback]
                verdict = replace(verdict, chance_helped=chance)
        else:
            assert fit, "every stage that can fit a regression leaves its fit"
            verdict = judge_numbers(comparison, as_regression(old.task), fit, best, name)
        tasks = dict(zip(ROLES, (old.task, new.task), strict=True))
        return groups.revised(verdict, tasks, comparison, best) if groups else verdict

    def _all_records(self, later: list[Record]) -> list[Record]:
        """Put the source-only model's records first. A stage of both models is logged once."""
        first = self.source_only.records
        return first + [record for record in later if record not in first]

    def _outcome(
        self, old: Model, new: Model | None, evidence: Evidence, verdict: Verdict
    ) -> Outcome:
        old = with_reach(old, verdict, "baseline")
        new = with_reach(new, verdict, "adapted") if new else old
        fit, best = self.source_only.source_only, evidence.best
        kept = f"the source-only model, {fit.description}," if fit else "the source-only model"
        adapted = "the adapted model,"
        if best and best.adapter:
            adapted = f"the model adapted by {best.description},"
        choices = {
            role: f"You get {model} because {{reason}}. {fit.note if fit else ''}".rstrip()
            for role, model in zip(ROLES, (kept, adapted), strict=True)
        }
        groups = self.groups.findings(old.task, new.task, best) if self.groups else None
        records = self.source_only.records
        return Outcome(old, new, evidence, verdict, self.held_out, choices, groups, records)


# A target with groups, such as several sites: each is adapted to and judged separately.
#
# The model then needs no group column to predict, since a classifier (the gate) predicts an item's
# group from its features. Groups that look alike share one model, and only get their own estimates.

LEAST_GATE_ACCURACY = 0.75
"""If the gate is less accurate than this, the groups are treated as one domain."""


def by_target_group(whole: Outcome, trial: Trial) -> Outcome:
    """Add models or figures for each of the target's groups to the outcome for the `whole`."""
    if trial.domains.target_groups is None:
        return whole
    groups = pd.Series(trial.domains.target_groups)
    sizes = groups.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    large = sorted(sizes.index[sizes >= FEWEST_TARGET][:MOST_GROUPS], key=natural_order)
    small = sorted(sizes.index.difference(large), key=natural_order)
    members = [[name] for name in large] + [small] * bool(small)
    parts = [trial.within(np.flatnonzero(groups.isin(names))) for names in members]

    has_several = sum(len(names) == 1 for names in members) > 1
    if has_several and _may_adapt_apart(trial) and (found := _adapted_apart(whole, trial, parts)):
        whole, each = found
    else:
        each = [_judged_apart(whole, trial, part) for part in parts] if parts[1:] else [whole]
    rows = []
    for names, part, one in zip(members, parts, each, strict=True):
        best = one.evidence.best if one.delivered == "adapted" else None
        facts = {"items": len(part.positions), "estimates": one.verdict.estimates}
        rows.append(TargetGroup(name=joint_name(names), adapter=best and best.description, **facts))
    return replace(whole, groups=(whole.groups or Groups()).changed(target=rows))


def _may_adapt_apart(trial: Trial) -> bool:
    """Return whether each group may get a model of its own.

    Stated priors and labelled items are the whole target's, and a network is too slow to repeat.
    """
    recipe, domains, groups = trial.runner.recipe, trial.domains, trial.held_out_groups
    is_quick = bool(recipe.baseline) and len(recipe.stages) == 1 and not recipe.trains
    is_informed = domains.target_shares is not None or FROM_TARGET in domains.source.sample_domain
    return is_quick and not is_informed and not (groups and groups.have_one_class)


def _judged_apart(whole: Outcome, trial: Trial, part: Trial) -> Outcome:
    """Return the outcome for the whole target, with its models judged on one group alone."""
    assert whole.comparison
    old, new = whole.baseline, whole.adapted
    seen = replace(whole.comparison, baseline=part.outputs(old), adapted=part.outputs(new))
    groups = trial.groups and replace(trial.groups, target=seen.baseline.target, count=1)
    return replace(whole, verdict=part.judge(seen, old, new, whole.evidence.best, groups))


def _adapted_apart(
    whole: Outcome, trial: Trial, parts: list[Trial]
) -> tuple[Outcome, list[Outcome]] | None:
    """Adapt to each part, and return the joint outcome and each part's.

    It is None if the parts look alike, or if the adapted model is delivered for none of them.
    """
    gate, placed = fit_gate([part.before.target for part in parts])
    if placed < LEAST_GATE_ACCURACY:
        return None
    say(f"Adapting to each of the target's {counted(len(parts), 'group')}.")
    with silenced():
        each = [part.gather_evidence(*part.adapt()) for part in parts]
    shares = np.array([len(part.positions) for part in parts]) / len(trial.positions)
    is_adapted = np.array([one.delivered == "adapted" for one in each])
    if not (count := is_adapted.sum()):
        return None

    words = pd.Series([one.verdict.word for one in each])[is_adapted]
    by_word = pd.Series(shares)[is_adapted].groupby(words).sum()
    reasons = [
        f"Each of the target's {len(parts)} groups was adapted to separately. An adapted model was "
        f"chosen for {count} of them, and clearly helped in {sum(words == 'helped')}.",
        f"The model predicts an item's group from its features, with {placed:.0%} accuracy.",
    ]
    # The evidence is that of the largest adapted group, so the joint model is delivered.
    largest = each[np.argmax(shares * is_adapted)]
    verdict = replace(
        _averaged(largest.verdict, each, shares, placed),
        word=by_word.idxmax() if by_word.max() > by_word.sum() / 2 else "unsure",
        reasons=reasons,
        signals=whole.verdict.signals | {"placed_in_own_group": placed},
    )
    head = replace(gate, parts=(*gate.parts, *(one.model.head for one in each)))
    after = trial.outputs(model := replace(whole.baseline, head=head))
    others = ", and the source-only model for the others" if count < len(parts) else ""
    choice = f"You get a model adapted to {count} of the target's {len(parts)} groups{others}."
    joint = replace(
        whole,
        baseline=with_reach(whole.baseline, verdict, "baseline"),
        adapted=with_reach(trial.settled(model, after.probabilities), verdict, "adapted"),
        evidence=largest.evidence,
        verdict=verdict,
        choices={**whole.choices, "adapted": choice},
        groups=largest.groups,
        comparison=whole.comparison and replace(whole.comparison, adapted=after),
    )
    return joint, each


def _mean(estimates: list[Estimate], shares: np.ndarray, narrowing: float) -> Estimate:
    """Return the weighted mean of the estimates, with its interval scaled by `narrowing`."""
    name = "accuracy" if np.isnan(estimates[0].error) else "error"
    middle = shares @ [getattr(one, name) for one in estimates]
    ends = middle + narrowing * (shares @ [one.interval for one in estimates] - middle)
    return Estimate(**{name: middle}, interval=tuple(ends))


def _averaged(verdict: Verdict, each: list[Outcome], shares: np.ndarray, placed: float) -> Verdict:
    """Return the verdict with the groups' mean estimates, and for regression their mean reaches.

    An item that the gate puts in the wrong group counts as not adapted to. The interval narrows,
    because the errors of the groups' estimates partly cancel. They do so only in part, since all
    groups may share a shift that no held-out group showed.
    """
    narrowing = 1.0
    if all(one.verdict.assumptions == ASSUMPTIONS for one in each):
        shared = 1 / len(each[0].groups.held_out) if each[0].groups else 1
        narrowing = np.sqrt((shares @ shares + shared) / (1 + shared))
    before = [one.verdict.estimates["baseline"] for one in each]
    after = [one.estimate for one in each]
    mixed = np.concatenate([placed * shares, (1 - placed) * shares])
    means = _mean(before, shares, narrowing), _mean(after + before, mixed, narrowing)
    reaches: dict[Role, float] = {}
    if verdict.reaches:
        reaches["baseline"] = float(shares @ [one.verdict.reaches["baseline"] for one in each])
        reaches["adapted"] = float(shares @ [one.verdict.reaches[one.delivered] for one in each])
    return replace(verdict, estimates=dict(zip(ROLES, means, strict=True)), reaches=reaches)
