"""The corrected labels for the user's own network, with weights chosen on the other data sets."""

from functools import partial
from itertools import chain

import left_out
import numpy as np
import pandas as pd
from draws import each_in_parallel, labels_of
from networks import PICTURES, SHARES, TEXTS, WAYS, adapted_run, harmed, trained_cases
from saved import Table, save
from suites import arguments_of, kept, parser

from acclimate.console import silenced
from acclimate.data.domains import class_numbers
from acclimate.training import teaching


def measure(case, way):
    """The run stops where it would correct the labels, so no network is trained on them."""
    adapting = partial(adapted_run, case, way)
    with silenced():
        stage, state, runner = arguments_of(teaching.RefineConfig, "run", adapting)
        own, adapted, second = arguments_of(teaching, "refined", partial(stage.run, state, runner))
    numbers = class_numbers(labels_of(case.input(case.shares)), state.model.classes)
    truth = numbers[state.domains.target.originals.row_of]
    return {
        "baseline": 100 * np.mean(own.argmax(1) == truth),
        "weightings": left_out.by_refinement_weights(own, adapted, second, truth),
    }


def measure_once(case):
    facts, runs = {"set": case.family, "draw": SHARES.index(case.shares)}, []
    for way, title in WAYS.items():
        path = case.place / "results" / f"{case.network}-{case.shares}-{way}-weightings.json"
        runs.append(facts | {"way": title} | kept(path, partial(measure, case, way)))
    return runs


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--workers", type=int, default=2)
    options = arguments.parse_args()
    cases = trained_cases(options.data, options.out / "networks", PICTURES + TEXTS, options.workers)
    runs = pd.DataFrame(chain(*each_in_parallel(measure_once, cases, options.workers)))
    choices = {
        "The defaults": [one[len(one) // 2] for one in runs["weightings"]],
        "Sets left out": left_out.refined_accuracy(runs),
    }
    rows = [
        [title, choice, gains.mean(), gains.min(), harmed(gains)]
        for choice, accuracy in choices.items()
        for title, gains in (accuracy - runs["baseline"]).groupby(runs["way"])
    ]
    save("corrected_labels", [Table("", ["Run", "Weights", "Gain", "Worst", "Harmed"], rows)])


if __name__ == "__main__":
    main()
