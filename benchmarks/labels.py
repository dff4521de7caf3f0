"""What labels buy: the updated model beside a refitted logistic head, and how soon they settle.

It runs on the features that `adapting` keeps under --out, and a simulated labeller answers.
"""

from functools import cache, partial

import numpy as np
import pandas as pd
from cached_features import Features
from draws import SUITES, cases, each_in_parallel, with_case_options
from saved import Table, save
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize
from suites import is_standard, kept, parser

from acclimate.console import silenced
from acclimate.labels.learning import LabelledItems, learn
from acclimate.labels.measurement import measure
from acclimate.labels.sampling import Plan, ordered, random_order
from acclimate.labels.scoring import Scorer

KINDS = ["photos", "pacs", "office", "text", "sound", "series", "sensor", "gas", "business"]
SIZES, MORE, LABEL_WEIGHT, FEWEST_LEFT = (10, 20, 50), 2.5, 5, 20
LOOKS, AUDITS, NEAR_TEN = range(20, 201, 5), 10, (8, 12)


def peer(data, given, truth):
    """Return the labels of a logistic head, refitted on the centred source and the `given`."""
    scaler = partial(StandardScaler, with_std=data.columns is not None or data.unlearnt)
    source, target = (normalize(scaler().fit_transform(one)) for one in (data.source, data.target))
    weights = np.repeat([1, LABEL_WEIGHT], [len(source), len(given)])
    head = LogisticRegression(C=10, class_weight="balanced", tol=1e-3)
    head.fit(np.vstack([source, target[given]]), np.append(data.labels, truth[given]), weights)
    return head.predict(target)


def plan_of(run, seed):
    ids, rows = np.arange(run.summary.counts.target), run.stored.target.features["baseline"]
    tables = {
        role: model.task.table(ids.astype(str), model.on_features(rows), None)
        for role, model in run.models.items()
    }
    return ordered(Plan(None, run.summary, tables), rows, np.random.default_rng(seed))


def updated(run, plan, count, names):
    """Return the labels of the model that `update` delivers after the plan's first items."""
    given, rows = plan.order[:count], run.stored.target.features["baseline"]
    features, fresh = dict.fromkeys(run.models, rows[given]), np.ones(len(given), bool)
    weights, typical = plan.measuring_weights(given), plan.is_typical[given]
    model = learn(run, LabelledItems(features, names[given], weights, fresh, typical))[0].model
    return model.task.labels(model.on_features(rows))


def learning(features, run, plan, names):
    """The accuracy of each model after each number of labels."""
    truth, found, predicted = features.truth, {}, plan.predicted()
    others = np.random.default_rng(0).permutation(len(truth))
    theirs = cache(lambda count: peer(features.data, others[:count], truth))

    def scored(count, peers_count, **labels):
        left = np.setdiff1d(np.arange(len(truth)), [*plan.order[:count], *others[:peers_count]])
        if len(left) < FEWEST_LEFT:
            return {}
        labels["peer"] = theirs(peers_count)
        return {name: 100 * np.mean((own == truth)[left]) for name, own in labels.items()}

    source = pd.Index(run.summary.classes).get_indexer(predicted["baseline"])
    for count in (size for size in SIZES if size + FEWEST_LEFT <= len(truth)):
        ours = updated(run, plan, count, names)
        found |= {
            f"{k} {count}": v for k, v in scored(count, count, ours=ours, source=source).items()
        }
        if count < SIZES[-1] and (both := scored(count, round(MORE * count), ours=ours)):
            found[f"lead {count}"] = both["ours"] - both["peer"]
    return found


def audits(run, plan, names):
    """For each simulated audit: the labels that settle it, and whether it goes wrong."""
    predicted, scorer, found = plan.predicted(), Scorer.of(run), []
    accuracy = np.mean(predicted[run.summary.delivered] == names)
    gain = np.mean(predicted["adapted"] == names) - np.mean(predicted["baseline"] == names)
    typical, rest = (np.flatnonzero(mask) for mask in (plan.is_typical, ~plan.is_typical))
    is_near_ten = NEAR_TEN[0] <= 100 * abs(gain) <= NEAR_TEN[1]
    for seed in range(AUDITS if is_near_ten else 1):
        random = random_order(plan.weights[rest], plan.strata[rest], np.random.default_rng(seed))
        order = np.append(typical, rest[random]) if seed else plan.order
        looks = [order[:count] for count in LOOKS if count < len(order) + LOOKS.step]
        each = [measure(plan, scorer, asked, names[asked]) for asked in looks]
        last = next((one for one in each if one.settled), None)
        word = last.verdict if last else None
        is_wrong = {"helped": gain <= 0, "hurt": gain >= 0, "unsure": abs(gain) >= 0.1}
        found.append(
            {
                "gain": 100 * abs(gain),
                "labels": last.labelled if last else np.inf,
                "wrong": bool(is_wrong.get(word)),
                "accuracy": any(is_outside(accuracy, one.accuracy_interval) for one in each),
                "difference": any(is_outside(gain, one.gain_interval) for one in each),
            }
        )
    return found


def is_outside(value, interval):
    return not interval[0] <= value <= interval[1]


def with_draws(case, folder):
    whole, found = Features.of(case, folder), []
    for draw in (0, 1):
        features = whole.drawn(case, draw)
        run = features.run()
        plan, names = plan_of(run, 0), np.array(run.summary.classes, object)[features.truth]
        found.append(learning(features, run, plan, names) | {"audits": audits(run, plan, names)})
    return found


def measure_pair(out, case):
    with silenced():
        runs = kept(
            out / "labels" / f"{case.name}.json", partial(with_draws, case, out / "features")
        )
    return [
        run | {"suite": case.suite, "pair": case.pair, "draw": draw}
        for draw, run in enumerate(runs)
    ]


def learning_table(runs, caption):
    rows, main = [], runs[runs["suite"] != "business"]
    groups = [(SUITES[suite], own) for suite, own in main.groupby("suite", sort=False)]
    groups += [("**All of these**", main), (SUITES["business"], runs[runs["suite"] == "business"])]
    for title, own in (group for group in groups if len(group[1])):
        means = own[[f"{who} {count}" for count in SIZES for who in ("ours", "peer")]].mean()
        leads = [f"{own[f'lead {count}'].mean():+.1f}" for count in SIZES[:2]]
        worst = f"{(own['ours 20'] - own['source 20']).min():+.1f}"
        rows.append(
            [title, int(own["ours 10"].count()), own["source 10"].mean(), *means, *leads, worst]
        )
    columns = [one for count in SIZES for one in (f"**{count} labels**", f"Peer with {count}")]
    columns += [f"{count} labels minus the peer with {round(MORE * count)}" for count in SIZES[:2]]
    return Table(caption, ["Data", "Runs", "Source only", *columns, "Worst"], rows)


def settling_table(runs):
    each, rows = pd.DataFrame([audit for some in runs["audits"] for audit in some]), []
    low, high = NEAR_TEN
    ranges = {
        "Under 3 points": each["gain"] < 3,
        f"3 to {low}": each["gain"].between(3, low, "left"),
        f"{low} to {high}": each["gain"].between(low, high),
        f"Over {high}": each["gain"] > high,
    }
    for title, mask in ranges.items():
        shares = 100 * each[mask][["wrong", "accuracy", "difference"]].mean()
        rows.append([title, int(mask.sum()), f"{each[mask]['labels'].median():.0f}", *shares])
    columns = ["True gain or loss", "Audits", "Labels needed, median", "Wrong answer, %"]
    return Table(
        "How soon an audit gives an answer",
        [*columns, "Interval misses the accuracy, %", "Interval misses the gain, %"],
        rows,
    )


def main():
    arguments = with_case_options(parser(__doc__))
    arguments.set_defaults(only=KINDS)
    options = arguments.parse_args()
    firsts = [c for c in cases(options.data, options.out / "inputs", options.only) if not c.draw]
    with silenced():  # In this process, since a worker has one thread and so smaller encoders.
        for case in firsts:
            Features.of(case, options.out / "features")
    found = each_in_parallel(partial(measure_pair, options.out), firsts, options.workers)
    runs = pd.DataFrame([run for pair in found for run in pair])
    captions = "With each target's own class shares", "With uneven class shares"
    tables = [learning_table(own, captions[draw]) for draw, own in runs.groupby("draw")]
    keep = is_standard(arguments, options)
    save("labels", [*tables, settling_table(runs)], keep)


if __name__ == "__main__":
    main()
