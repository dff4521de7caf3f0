"""Training the source-only and the adapted model, and judging one against the other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from acclimate.data.domains import Domains
from acclimate.engine import inference
from acclimate.engine.collapse import Record
from acclimate.errors import CollapseError
from acclimate.geometry.shares import supported_shares
from acclimate.geometry.space import common_space
from acclimate.models.model import Model
from acclimate.pipeline.stages import Runner
from acclimate.recipe.plan import VERDICT_ITEMS
from acclimate.recipe.schema import Recipe
from acclimate.runtime.progress import say, warn
from acclimate.stages.solved.committee import vote
from acclimate.stages.solved.logistic import cross_validated
from acclimate.stages.state import PseudoLabels, State, source_sample
from acclimate.verdict.evidence import Evidence, Sight
from acclimate.verdict.judge import Verdict, judge, without_target

FEWEST_HELD_OUT = 30


@dataclass(frozen=True)
class Outcome:
    baseline: Model
    adapted: Model | None
    """None after a collapse; the baseline itself if no stage reads the target."""
    delivered: str
    verdict: Verdict
    evidence: Evidence | None
    records: list[Record]
    pseudo_labels: PseudoLabels | None
    source_accuracy: float

    @property
    def model(self) -> Model:
        return self.adapted if self.adapted and self.delivered == "adapted" else self.baseline


class _Witness:
    """Looks at models through one fixed sample of each domain."""

    def __init__(self, domains: Domains, seed: int) -> None:
        self.domains = domains
        self.source = source_sample(domains.source, VERDICT_ITEMS, seed)
        self.target = domains.target.select(np.arange(min(VERDICT_ITEMS, len(domains.target))))

    def look(self, model: Model) -> Sight:
        source = inference.embed(model, self.source.pool, "Embedding the source")
        target = inference.embed(model, self.target, "Embedding the target")
        return Sight(source, target, inference.classify(model, target))

    def held_out(self, model: Model, sight: Sight) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities and labels for source items that the head did not learn from."""
        validation = self.domains.validation
        if len(validation) >= FEWEST_HELD_OUT:
            return inference.probabilities(model, validation.pool), validation.labels
        labels = self.source.labels
        return cross_validated(sight.source, labels, len(model.classes)), labels

    def second_opinion(self, sight: Sight) -> tuple[np.ndarray, float]:
        """It ignores any stated shares, so that it can speak against wrong ones."""
        labels, origins = self.source.labels, self.source.origins
        space = common_space(sight.source, labels, origins, sight.target)
        result = vote(space, None, lambda: sight.probabilities)
        return result.probabilities, result.agreement


def _joined(baseline: list[Record], adapted: list[Record]) -> list[Record]:
    """A stage that both models went through is logged once."""
    return baseline + [record for record in adapted if record not in baseline]


def fit(
    recipe: Recipe,
    start: Model,
    domains: Domains,
    store: Path | None = None,
    on_records: Callable[[list[Record]], None] = lambda _: None,
) -> Outcome:
    base = Runner(recipe, store, on_records).run(start, recipe.baseline or recipe.stages, domains)
    witness = _Witness(domains, recipe.seed)
    before = witness.look(base.model)
    held_out, held_out_labels = witness.held_out(base.model, before)
    source_accuracy = float(np.mean(held_out.argmax(1) == held_out_labels))
    if not len(domains.target):
        verdict = without_target(source_accuracy, len(held_out_labels))
        return Outcome(
            base.model, base.model, "baseline", verdict, None, base.records, None, source_accuracy
        )

    # A committee on the source-only features sets the shares to balance towards, and later
    # informs the verdict. A recipe that consists of that committee need not convene it twice.
    opinion = None
    is_the_committee = [stage.method for stage in recipe.stages] == ["propagate"]
    if not is_the_committee or domains.target_shares is not None:
        opinion = witness.second_opinion(before)
        shares = supported_shares(opinion[0], domains.source_shares, opinion[1])
        domains = replace(domains, estimated_shares=shares)
    adapted: State | None = base
    collapse = None
    if recipe.baseline:
        runner = Runner(recipe, store, lambda records: on_records(_joined(base.records, records)))
        try:
            adapted = runner.run(start, recipe.stages, domains)
        except CollapseError as error:
            if not recipe.fallback:
                raise
            warn(f"{error} Falling back to the source-only model.")
            adapted, collapse = None, str(error)

    say("Comparing with the source-only model.")
    after = witness.look(adapted.model) if adapted and adapted is not base else before
    if opinion is None:
        assert adapted and adapted.agreement is not None
        opinion = after.probabilities, adapted.agreement
    evidence = Evidence(
        before,
        after,
        witness.source.labels,
        held_out,
        held_out_labels,
        *opinion,
        domains.target_shares,
    )
    verdict = judge(evidence, adapted is not base, collapse)
    if caveat := recipe.stages[-1].caveat:
        verdict = replace(verdict, reasons=[*verdict.reasons, caveat])
    falls_back = adapted is None or adapted is base or (recipe.fallback and verdict.word == "hurt")
    return Outcome(
        base.model,
        adapted.model if adapted else None,
        "baseline" if falls_back else "adapted",
        verdict,
        evidence,
        _joined(base.records, adapted.records if adapted else []),
        adapted.pseudo_labels if adapted else None,
        source_accuracy,
    )
