"""The default on pictures, sound and series, with the paper's four methods and the peers."""

import warnings
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from saved import Table, save
from scipy import stats
from scoreboard import logistic, on_features
from sklearn.preprocessing import normalize
from suites import ENCODED, is_standard, kept, pairs, parser, skip_pictures

import acclimate
from acclimate.adapters.contrastive import ContrastiveMap, ContrastiveSelfTraining
from acclimate.adapters.registry import ADAPTERS
from acclimate.adapters.self_training import CentredLogistic, first_priors
from acclimate.data.domains import class_numbers
from acclimate.data.tables import read_predictions
from acclimate.modalities.reading import read
from acclimate.store.features import StoredFeatures
from acclimate.store.run import Run
from acclimate.training import solved_stages as propagate

SEEDS = 3
SAMPLED = {"office": 400, "pacs": 400}
TITLES = {
    "photos": "Natural pictures",
    "office": "Office",
    "pacs": "PACS",
    "sound": "Spoken digits",
    "series": "Time series",
}
PAPER = ("Source only", "Contrastive", "Self-training", "Both")
PEERS = ("Logistic", "Centred logistic", "CORAL", "Subspace")
METHOD = (
    f"`adapt` with no options, as the mean of {SEEDS} seeds, scored on the target itself. Pictures "
    "go through DINOv2-small, clips through Whisper and series through random kernels. Office and "
    f"PACS are cut to {SAMPLED['pacs']} random pictures a domain. *Contrastive* is a logistic head "
    "on the contrastive map, *self-training* has no map and no views, and both centre each domain. "
    "Intervals are 95%, over pairs. The peers are untuned and get the same features: logistic "
    "regression, the same on unit rows of centred domains, and SKADA's CORAL and subspace "
    "alignment. Regret is the best candidate's accuracy less the delivered one's. The rules that "
    "choose views were written with all these pairs in view, so no set was left out of that."
)


def domain(path, most):
    items = read(path, labelled=True)
    return items.select(np.sort(np.random.default_rng(0).permutation(len(items))[:most]))


def heads(fit):
    data = fit.data
    yield "Source only", fit.head
    yield "Contrastive", CentredLogistic(ContrastiveMap.of(data).space(), first_priors(data)).head()
    yield "Self-training", ContrastiveSelfTraining().fit(replace(data, views={}), fit.head)
    for name, adapter in ADAPTERS.items():
        yield name, adapter.fit(data, fit.head)


def peers(source, labels, target):
    yield from on_features(source, labels, target)
    known, unknown = (normalize(rows - rows.mean(0)) for rows in (source, target))
    yield "Centred logistic", logistic(C=10).fit(known, labels).predict(unknown)


def measure(pair, most, seed, out):
    source, target = domain(pair.source, most), domain(pair.target, most)
    unlabelled = replace(target, labels=None)
    with patch.object(propagate, "assess", wraps=propagate.assess) as spy:
        run = acclimate.adapt(source, unlabelled, out, seed=seed, quiet=True)
    fit, rows = spy.call_args[0][0], StoredFeatures.of(Run(run.folder)).target.features["baseline"]
    delivered = read_predictions(run.folder / "predictions.csv")["label"].to_numpy(object)
    guesses = {name: head.all_scores(rows).argmax(1) for name, head in heads(fit)}
    guesses |= {"acclimate": class_numbers(delivered, run.classes), "Both": guesses["contrastive"]}
    if not seed:  # They draw nothing at random.
        guesses |= dict(peers(fit.data.source, fit.data.labels, rows))
    truth = class_numbers(target.labels, run.classes)
    scores = {name: 100 * np.mean(own == truth) for name, own in guesses.items()}
    best = max(scores[name] for name in ("Source only", *ADAPTERS))
    return scores | {"Regret": best - scores["acclimate"], "verdict": run.summary["verdict"]}


def with_interval(values):
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():+.1f} ({values.mean() - reach:+.1f}, {values.mean() + reach:+.1f})"


def tables(runs):
    each = runs.groupby(["suite", "pair"], sort=False).mean(numeric_only=True)
    paper, default = [], []
    for suite, own in each.groupby("suite", sort=False):
        leads = (with_interval(own["Both"] - own[name]) for name in PAPER[1:3])
        paper.append([TITLES[suite], *own[list(PAPER)].mean(), *leads])
        means, worst = own.mean(), (own["acclimate"] - own["Source only"]).min()
        scores = means[["Source only", *PEERS, "acclimate"]]
        regret = means["Regret"], own["Regret"].max()
        default.append([TITLES[suite], len(own), *scores, f"{worst:+.1f}", *regret])
    verdicts = runs.groupby("pair")["verdict"].agg(lambda words: "/".join(dict.fromkeys(words)))
    shown = ["Source only", "Centred logistic", *PAPER[1:], "acclimate"]
    listed = [[pair, *scores[shown], verdicts[pair]] for (_, pair), scores in each.iterrows()]
    ending = "acclimate", "Worst pair", "Regret", "Worst regret"
    leads = "Both less contrastive", "Both less self-training"
    return [
        Table("The default", ["Suite", "Pairs", "Source only", *PEERS, *ending], default),
        Table("The paper's table", ["Suite", *PAPER, *leads], paper),
        Table("Each pair", ["Pair", *shown, "Verdict"], listed),
    ]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=ENCODED, default=list(ENCODED))
    arguments.add_argument("--seeds", type=int, default=SEEDS)
    options, runs = arguments.parse_args(), []
    warnings.simplefilter("ignore")
    skip_pictures()
    for suite in options.only:
        for pair in pairs(options.data, suite):
            for seed in range(options.seeds):
                folder = options.out / suite / pair.name
                run, most = None if seed else folder, SAMPLED.get(suite)
                found = kept(
                    folder.with_name(f"{pair.name}.{seed}.json"),
                    partial(measure, pair, most, seed, run),
                )
                runs.append(found | {"suite": suite, "pair": pair.title})
    title = "Pictures, sound and series"
    save("stoc", title, METHOD, tables(pd.DataFrame(runs)), is_standard(arguments, options))


if __name__ == "__main__":
    main()
