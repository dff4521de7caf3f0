"""How the default's accuracy on pictures and sound depends on the number of views."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from adapting_runs import scored
from cached_features import Features
from draws import DRAWS, SUITES, cases, each_in_parallel, with_case_options
from saved import Table, save
from suites import is_standard, parser

from acclimate.console import silenced
from acclimate.models import view_embedding
from acclimate.models.formats import InputFormat
from acclimate.models.view_embedding import ViewPairs

KINDS = ["photos", "sound"]
"""On PACS and Office almost every answer is right already, so they would hide a difference."""
ITEMS = 16


@patch.object(InputFormat, "viewed_items", ITEMS)
def with_second_sample(case):
    """The pair's features, and as many views again, of the items that come next in turn."""
    features, sample = Features.embedded(case, None), view_embedding._sample

    def later(domain, turn, count):
        return sample(domain, turn + len(features.data.views), count)

    with patch.object(view_embedding, "_sample", later):
        return case, features, Features.embedded(case, None).data.views


def measure(embedded):
    case, whole, second = embedded
    first = whole.data.views
    both = {name: ViewPairs.join([first[name], second[name]]) for name in first}

    def accuracy(views, draw):
        features = replace(whole, data=replace(whole.data, views=views)).drawn(case, draw)
        with silenced():
            run = scored(features, features.outcome())
        return run[run["delivered"]]

    def run(draw):
        alone = {"first": accuracy(first, draw), "second": accuracy(second, draw)}
        single = np.mean([*alone.values()])
        gains = {"twice": accuracy(both, draw) - single, "none": accuracy({}, draw) - single}
        return alone | gains | {"suite": case.suite, "pair": case.pair}

    return list(map(run, DRAWS))


def row(title, runs):
    by_pair = runs.groupby("pair")[["twice", "none"]].mean()
    twice, none = (f"{by_pair[name].mean():+.2f} ({by_pair[name].sem():.2f})" for name in by_pair)
    span = f"{runs['twice'].min():+.1f} to {runs['twice'].max():+.1f}"
    return [title, len(by_pair), runs["first"].mean(), runs["second"].mean(), twice, span, none]


def main():
    arguments = with_case_options(parser(__doc__))
    arguments.set_defaults(only=KINDS)
    options = arguments.parse_args()
    firsts = [c for c in cases(options.data, options.out / "inputs", options.only) if not c.draw]
    with silenced():
        embedded = list(map(with_second_sample, firsts))
    found = each_in_parallel(measure, embedded, options.workers)
    runs = pd.DataFrame([run for pair in found for run in pair])
    rows = [row(SUITES[suite], own) for suite, own in runs.groupby("suite", sort=False)]
    columns = [
        "Data",
        "Pairs",
        "Accuracy with the first sample",
        "With the second",
        "Gain with both samples (standard error)",
    ]
    table = Table("", [*columns, "Its range over single runs", "Gain with no views"], rows)
    save("views", [table], is_standard(arguments, options))


if __name__ == "__main__":
    main()
