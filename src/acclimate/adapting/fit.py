"""Training the source-only and the adapted model, choosing between them, and judging."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from acclimate.adapters.registry import Committee
from acclimate.adapting.runner import Runner
from acclimate.adapting.sampling import Witness
from acclimate.adapting.unknowns import Screen, on_known_items, widened
from acclimate.data.domains import Domains
from acclimate.deep.network import Network
from acclimate.deep.training.collapse import Record
from acclimate.errors import CollapseError
from acclimate.geometry.priors import supported_priors
from acclimate.geometry.shift import measure_shift
from acclimate.learners.feature_set import FeatureSet
from acclimate.recipe.schema import Recipe
from acclimate.runtime.progress import say, warn
from acclimate.selection.outputs import Comparison, HeldOut
from acclimate.selection.validation import NO_SHIFT, OVERLAP, Choice, overlaps, unshifted
from acclimate.selection.verdict import Verdict, judge, without_target
from acclimate.stages.state import PseudoLabels, State
from acclimate.tasks.classification.aim import aim
from acclimate.tasks.classification.thresholds import rehearsal_score, settled


@dataclass(frozen=True)
class Outcome:
    baseline: Network
    adapted: Network | None
    """None after a collapse; the baseline itself if no stage reads the target."""
    delivered: str
    explanation: str
    """One sentence on which model is delivered, and why."""
    verdict: Verdict
    held_out: HeldOut
    records: list[Record]
    comparison: Comparison | None = None
    pseudo_labels: PseudoLabels | None = None
    choice: Choice | None = None
    unknown_share: float | None = None
    """Of the target: the items that resemble no class of the source."""
    learnt_from: np.ndarray | slice = field(default_factory=lambda: slice(None))
    """The part of `Domains.target` that the models and the evidence have seen."""

    @property
    def model(self) -> Network:
        return self.adapted if self.adapted and self.delivered == "adapted" else self.baseline


def _joined(baseline: list[Record], adapted: list[Record]) -> list[Record]:
    """A stage that both models went through is logged once."""
    return baseline + [record for record in adapted if record not in baseline]


def _with_estimated_shares(domains: Domains, seen: FeatureSet) -> Domains:
    """The shares that training balances towards, from a committee on source-only features."""
    _, opinion = Committee().convene(seen)
    priors = supported_priors(opinion.probabilities, domains.source_priors, opinion.agreement)
    return replace(domains, estimated_priors=priors)


def _network_refusal(comparison: Comparison, seen: FeatureSet) -> str | None:
    """A network costs too much to rehearse, so it faces only the checks that come before that."""
    held_out, shift = comparison.held_out, measure_shift(seen.source, seen.target, seen.measured)
    if unshifted(shift, held_out.probabilities, comparison.baseline.probabilities):
        return NO_SHIFT
    return (
        OVERLAP if overlaps(held_out.probabilities, held_out.labels, seen.source_priors) else None
    )


def _explain(base: State, choice: Choice | None, refusal: str | None, recipe: Recipe) -> str:
    if refusal:
        kind = f", {base.reference.description}," if base.reference else ""
        return f"You get the source-only model{kind} because {refusal}."
    if choice:
        return (
            f"You get the model adapted by {choice.candidate}, because that held its own in a "
            "rehearsal on the source."
        )
    why = "nothing speaks against it" if recipe.fallback else "the recipe asks for it"
    return f"You get the adapted model, because {why}."


def _with_other(outcome: Outcome, screen: Screen, trains: bool) -> Outcome:
    """From models fitted on the known items to models for the whole target."""
    baseline = screen.opened(outcome.baseline, same_features=True)
    adapted = baseline if outcome.adapted is outcome.baseline else None
    if outcome.adapted and not adapted:
        adapted = screen.opened(outcome.adapted, same_features=not trains)
    estimates = {name: screen.estimate(one) for name, one in outcome.verdict.estimates.items()}
    classes, chosen = len(baseline.classes), outcome.pseudo_labels
    held_out, comparison = widened(outcome.held_out, classes), outcome.comparison
    if comparison:
        before, after = (widened(one, classes) for one in (comparison.baseline, comparison.adapted))
        comparison = replace(comparison, baseline=before, adapted=after, held_out=held_out)
    return replace(
        outcome,
        baseline=baseline,
        adapted=adapted,
        verdict=replace(outcome.verdict, estimates=estimates),
        held_out=held_out,
        comparison=comparison,
        learnt_from=screen.known,
        pseudo_labels=chosen and replace(chosen, positions=screen.known[chosen.positions]),
    )


def fit(
    recipe: Recipe,
    start: Network,
    domains: Domains,
    store: Path | None = None,
    on_records: Callable[[list[Record]], None] = lambda _: None,
    as_baseline: Callable[[State], State] = lambda base: base,
) -> Outcome:
    """`as_baseline` may put another model in the place of the source-only one."""
    priors = domains.source_priors
    wanted = aim(recipe.metric, recipe.positive, domains.classes, priors)
    if wanted.metric != "accuracy":
        domains = replace(domains, score=partial(rehearsal_score, wanted, priors))
    base = Runner(recipe, store, on_records).run(start, recipe.baseline or recipe.stages, domains)
    base = as_baseline(base)
    witness = Witness(domains, recipe.seed)
    held_out = witness.held_out(start, base)
    if not len(domains.target):
        explanation = _explain(base, None, "there is no target", recipe)
        base.model.decision = settled(wanted, held_out.probabilities, priors)
        verdict = without_target(held_out, base.model.decision)
        outcome = Outcome(
            base.model, base.model, "baseline", explanation, verdict, held_out, base.records
        )
        if recipe.unknown:
            return _with_other(outcome, Screen(witness, base.model), recipe.trains)
        return outcome

    screen = Screen(witness, base.model)
    before, source = screen.outputs, witness.source
    if recipe.unknown:
        domains = replace(domains, target=domains.target.select(screen.known))
        witness = Witness(domains, recipe.seed)
        before = witness.look(base.model)
        base = on_known_items(base, domains, before)
    classes, columns = len(domains.classes), base.model.columns
    seen = FeatureSet(
        before.source, source.labels, source.sample_domain, before.target, classes, columns
    )
    adapted: State | None = base
    collapse = None
    if recipe.baseline:
        if recipe.trains and domains.target_shares is None:
            domains = _with_estimated_shares(domains, seen)
        runner = Runner(
            recipe,
            store,
            lambda records: on_records(_joined(base.records, records)),
            base.reference if len(recipe.baseline) == 1 else None,
        )
        try:
            adapted = runner.run(start, recipe.stages, domains)
        except CollapseError as error:
            if not recipe.fallback:
                raise
            warn(f"{error} Falling back to the source-only model.")
            adapted, collapse = None, str(error)

    say("Comparing with the source-only model.")
    after = witness.look(adapted.model) if adapted and adapted is not base else before
    measured = seen.measured if columns else None
    comparison = Comparison(before, after, source.labels, held_out, domains.target_shares, measured)
    choice = adapted.choice if adapted else None
    if adapted is None or adapted is base:
        refusal: str | None = "adapting collapsed" if collapse else "the recipe adapts nothing"
    elif choice:
        refusal = choice.refusal
    else:
        refusal = _network_refusal(comparison, seen) if recipe.fallback else None

    old, new = (settled(wanted, outputs.probabilities, priors) for outputs in (before, after))
    base.model.decision, (adapted or base).model.decision = old, new
    verdict = judge(comparison, adapted is not base, collapse, refusal is not None, (old, new))
    if caveat := recipe.stages[-1].caveat:
        verdict = replace(verdict, reasons=[*verdict.reasons, caveat])
    if recipe.fallback and verdict.word == "hurt":
        refusal = refusal or "the checks on the target say that adapting hurt"
    if recipe.fallback or choice:
        refusal = refusal or verdict.objection
    outcome = Outcome(
        base.model,
        adapted.model if adapted else None,
        "baseline" if refusal else "adapted",
        _explain(base, choice, refusal, recipe),
        verdict,
        held_out,
        _joined(base.records, adapted.records if adapted else []),
        comparison,
        adapted.pseudo_labels if adapted else None,
        choice,
        screen.share,
    )
    return _with_other(outcome, screen, recipe.trains) if recipe.unknown else outcome
