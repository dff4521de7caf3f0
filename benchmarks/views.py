"""What embedding more views, or none, does to the default's accuracy on pictures and sound."""

from dataclasses import replace
from functools import partial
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
from acclimate.models.view_embedding import ViewPairs

KINDS = ["photos", "sound"]
"""On PACS and Office almost every answer is right already, so they would hide a difference."""
METHOD = (
    "The [contrastive map](guides/pictures.md) learns from a sample of "
    "[views](glossary.md#view), and embedding them is most of the time that `adapt` adds to one "
    "pass. These are the pairs of [the main benchmark](#every-kind-of-data), with their own class "
    "shares and with its three uneven draws. *The default* is the mean accuracy with two separate "
    "samples of the usual size, and *twice as many* uses both at once. The other columns are gains "
    "over the default. The standard error is over pairs."
)


def with_second_sample(case, folder):
    """The pair's features, and as many views again, of the items that come next in turn."""
    features, sample = Features.of(case, folder), view_embedding._sample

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
        default = np.mean([accuracy(first, draw), accuracy(second, draw)])
        gains = {"twice": accuracy(both, draw) - default, "none": accuracy({}, draw) - default}
        return gains | {"default": default, "suite": case.suite, "pair": case.pair}

    return list(map(run, DRAWS))


def row(title, runs):
    by_pair = runs.groupby("pair")[["twice", "none"]].mean()
    twice, none = (f"{by_pair[name].mean():+.2f} ({by_pair[name].sem():.2f})" for name in by_pair)
    span = f"{runs['twice'].min():+.1f} to {runs['twice'].max():+.1f}"
    return [title, len(by_pair), runs["default"].mean(), twice, span, none]


def main():
    arguments = with_case_options(parser(__doc__))
    arguments.set_defaults(only=KINDS)
    options = arguments.parse_args()
    firsts = [c for c in cases(options.data, options.out / "inputs", options.only) if not c.draw]
    with silenced():
        embedded = list(map(partial(with_second_sample, folder=options.out / "features"), firsts))
    found = each_in_parallel(measure, embedded, options.workers)
    runs = pd.DataFrame([run for pair in found for run in pair])
    rows = [row(SUITES[suite], own) for suite, own in runs.groupby("suite", sort=False)]
    columns = ["Data", "Pairs", "The default", "Twice as many (standard error)"]
    table = Table("", [*columns, "In single runs", "No views"], [*rows, row("**All**", runs)])
    save("views", "The number of views", METHOD, [table], is_standard(arguments, options))


if __name__ == "__main__":
    main()
