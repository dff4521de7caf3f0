"""What each rule of the delivery policy is worth, by taking it out and deciding again.

The evidence for every adapter is gathered once and kept, and the policy is then replayed on it.
"""

import pickle
import warnings
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
from saved import Table, save
from stoc import domain
from suites import TABLES, pairs, parser

from acclimate.adapters import base
from acclimate.adapters import reweighting as class_priors
from acclimate.adapters import scaling as domain_scaling
from acclimate.adapters.registry import ADAPTERS as EVERY_ADAPTER
from acclimate.console import silenced
from acclimate.data.domains import class_numbers, training_order
from acclimate.modalities.reading import read_dataset
from acclimate.models.learners.base import HeldOut
from acclimate.models.learners.source_only import fit_source_only
from acclimate.pipeline.job import Job, resolve
from acclimate.selection import delivery
from acclimate.selection.delivery import Candidate, Evidence
from acclimate.selection.validation import class_scenarios, diagnose_classes, validate
from acclimate.selection.verdict import SAMPLE_ITEMS, Comparison, ModelOutputs, judge
from acclimate.training.stage import State

SUITES, ITEMS = TABLES, 1200
ADAPTERS = {name: EVERY_ADAPTER[name] for name in ("ensemble", "scaling", "priors")}
RULES = "collapse", "no candidate", "none earned", "hurt", "contradiction", "sweeping change"
THRESHOLDS = {
    "the fewest target items": (delivery, "FEWEST_TARGET", 0),
    "the tolerable loss in validation": (delivery, "TOLERABLE_LOSS", 0),
    "overlapping classes": (base, "MOST_OVERLAP", 1),
    "an untroubled model": (base, "NEGLIGIBLE", -1),
    "a negligible change of priors": (class_priors, "NEGLIGIBLE", -1),
    "scaling only outside the source": (domain_scaling, "MOSTLY_OUTSIDE", 0),
}


@dataclass
class Case:
    diagnosis: object
    validations: dict
    verdicts: dict
    accuracies: dict
    """In percent, of each adapter and of "source only"."""


def examine(fit, truth):
    data, scenarios = fit.data, class_scenarios(fit)
    some, held_out = data.sampled(SAMPLE_ITEMS), HeldOut(fit.held_out, fit.held_out_labels)
    heads = {name: adapter.fit(data, fit.head) for name, adapter in ADAPTERS.items()}
    target, measured = data.target[:SAMPLE_ITEMS], data.measured if data.columns else None

    def outputs(head):
        return ModelOutputs(some.source, target, head.probabilities(target))

    def accuracy(head):
        return 100 * float(np.mean(head.probabilities(data.target).argmax(1) == truth))

    before = outputs(fit.head)
    return Case(
        diagnose_classes(fit, scenarios),
        {name: scenarios and validate(one, fit, scenarios) for name, one in ADAPTERS.items()},
        {
            name: judge(Comparison(before, outputs(head), some.labels, held_out, None, measured))
            for name, head in heads.items()
        },
        {name: accuracy(head) for name, head in (heads | {"source only": fit.head}).items()},
    )


def cases_of(pair):
    """The pair as it is, and with every other class of its target thinned to a fifth."""
    source, target = domain(pair.source, ITEMS), domain(pair.target, ITEMS)
    recipe, _, loaded, model = resolve(Job(read_dataset(source, replace(target, labels=None))))
    fit = fit_source_only(State(model, loaded.domains).features(recipe.seed))
    labels = target.labels[training_order(loaded.target.pool)]
    truth = class_numbers(labels, model.classes)[: len(fit.data.target)]
    kept = (truth % 2 == 0) | (np.random.default_rng(0).random(len(truth)) < 0.2)
    thinned = replace(fit, data=replace(fit.data, target=fit.data.target[kept]))
    return examine(fit, truth), examine(thinned, truth[kept])


def gathered(data, out, suites):
    out.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        for pair in pairs(data, suite):
            if not (path := out / f"{suite}-{pair.name}.pickle").exists():
                with silenced(), warnings.catch_warnings(action="ignore"):
                    path.write_bytes(pickle.dumps(cases_of(pair)))
            yield suite, pickle.loads(path.read_bytes())


def gain(case, without=None, adapters=ADAPTERS, validates=True):
    candidates = [
        Candidate(
            name,
            name,
            delivery.nothing_to_adapt(case.diagnosis) or adapter.obstacle(case.diagnosis),
            case.validations[name] if validates else None,
        )
        for name, adapter in adapters.items()
    ]
    best = delivery.best_candidate(candidates).name
    role = delivery.deliver(Evidence(candidates, case.verdicts[best].checks), without).role
    return (case.accuracies[best] - case.accuracies["source only"]) * (role == "adapted")


def variants():
    """Each one's name, and the gain that it delivers in a case."""

    def without_threshold(module, name, value):
        def patched(case):
            with patch.object(module, name, value):
                return gain(case)

        return patched

    def diagnosed(**facts):
        return lambda case: gain(replace(case, diagnosis=replace(case.diagnosis, **facts)))

    yield "nothing", gain
    yield "validation", lambda case: gain(case, validates=False)
    yield "the test for any shift", diagnosed(is_shifted=True)
    yield "a shift that priors explain", diagnosed(explained_by_priors=0)
    for title, threshold in THRESHOLDS.items():
        yield title, without_threshold(*threshold)
    for name in RULES:
        yield f"the rule {name!r}", lambda case, name=name: gain(case, name)
    for name in ADAPTERS:
        others = {other: adapter for other, adapter in ADAPTERS.items() if other != name}
        yield f"the adapter {name!r}", lambda case, others=others: gain(case, adapters=others)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    arguments = arguments.parse_args()
    found = list(gathered(arguments.data, arguments.out / "rules", arguments.only))
    suites, rows = np.array([suite for suite, _ in found]), []
    for name, policy in variants():
        real, thinned = np.array([[policy(case) for case in cases] for _, cases in found]).T
        means = [real[suites == suite].mean() for suite in arguments.only]
        rows.append([name, *map(float, [*means, real.min(), thinned.mean(), thinned.min()])])
    columns = ["Taken out", *arguments.only, "Worst pair", "Thinned", "Worst thinned"]
    method = (
        f"Mean gain over the source-only model, in points, on {len(found)} pairs of tables, cut "
        f"to {ITEMS:,} rows a domain. "
        "Each row takes one part out of the policy. The last two columns repeat every pair with "
        "half of its target's classes thinned to a fifth. The rules were written with these pairs "
        "in view. Those that move nothing here guard cases that these pairs lack: no shift, a "
        "shift in unused columns or in the class shares alone, a tiny target, wrongly stated "
        "shares and collapsed training."
    )
    save("rules", "What each rule is worth", method, [Table("", columns, rows)])


if __name__ == "__main__":
    main()
