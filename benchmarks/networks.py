"""Adapting the user's own network, beside batch-norm adaptation and SHOT."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import user_networks
from draws import each_in_parallel, files_in, kept_in_draw, labels_of, write_part
from left_out import HARM
from saved import Table, save
from suites import is_standard, kept, pairs, parser, skip_pictures, timed_adapt

import acclimate

PICTURES = (
    "traffic_signs-germany-belgium",
    "aerial_scenes-merced-rsscn",
    "blood_cells-bccd-tecom",
    "cracks-concrete-brick",
    "maize_leaves-plantvillage-plantdoc",
    "solar_cells-mono-poly",
    "waste-trashnet-web",
    "fruit-studio-shop",
    "hand_digits-ankara-massey",
    "chest_xrays-guangzhou-nih",
    "photo-art_painting",
    "amazon-webcam",
)
TEXTS = (
    *(f"intents_languages-english-{one}" for one in ("german", "italian", "turkish", "indonesian")),
    "amazon_reviews-books-kitchen",
    "spam-sms-youtube",
    "newsgroups-groups_a-groups_b",
    "review_sentences-amazon-imdb",
    "news_topics-ag-bbc",
    "intents_corpora-clinc-hwu",
)
SOURCE_ITEMS, TARGET_ITEMS, LATER_ITEMS, TIMED_ITEMS = 320, 300, 200, 2000
SHARES, TEXT_NETWORK = ("own", "uneven"), "MiniLM"
WAYS = {"alone": "acclimate, no source", "source": "acclimate, with the source"}
PEERS = {"norm": "Batch norm from the target", "shot": "SHOT"}


@dataclass(frozen=True)
class Case:
    family: str
    place: Path
    suffix: str
    network: str
    shares: str

    def input(self, name):
        return self.place / f"{name}{self.suffix}"


def write_inputs(pair, place):
    """The source, and for each kind of shares a target and later items that are not adapted to."""
    suffix = pair.source.suffix
    if (place / f"uneven-later{suffix}").exists():
        return
    order = np.random.default_rng(0).permutation(len(labels_of(pair.source)))
    write_part(pair.source, np.sort(order[:SOURCE_ITEMS]), place / f"source{suffix}")
    labels = labels_of(pair.target)
    order = np.random.default_rng(0).permutation(len(labels))
    seen = min(TARGET_ITEMS, len(order) * 3 // 4)
    for draw, shares in enumerate(SHARES):
        drawn = kept_in_draw(labels, pair.name, draw)
        for name, part in ((shares, order[:seen]), (f"{shares}-later", order[seen:][:LATER_ITEMS])):
            write_part(pair.target, np.intersect1d(part, drawn), place / f"{name}{suffix}")


def train(case):
    if not (folder := case.place / case.network).exists():
        if case.suffix:
            user_networks.train_on_texts(case.input("source"), folder)
        else:
            user_networks.train_on_pictures(case.network, case.input("source"), folder)


def trained_cases(data, out, names, workers):
    """The cases of those pairs, with their inputs written and the user's networks trained."""
    suites, cases = ("photos", "pacs", "office", "text"), []
    known = {pair.name: pair for suite in suites for pair in pairs(data, suite)}
    for pair in map(known.__getitem__, names):
        write_inputs(pair, place := out / pair.name)
        networks = [TEXT_NETWORK] if pair.source.suffix else user_networks.ARCHITECTURES
        cases += [
            Case(pair.family, place, pair.source.suffix, n, s) for n in networks for s in SHARES
        ]
    each_in_parallel(train, cases[:: len(SHARES)], workers)
    return cases


def scores(case, label):
    """The accuracy on the target and on later items, of a function that labels an input."""
    inputs = {"target": case.input(case.shares), "later": case.input(f"{case.shares}-later")}
    return {key: 100 * np.mean(label(path) == labels_of(path)) for key, path in inputs.items()}


def by_peer(case, name):
    adapting = (name, case.input(case.shares)) if name in PEERS else ()
    return scores(case, user_networks.labeller(case.place / case.network, *adapting))


def adapted_run(case, way, recipe="auto"):
    source, target = case.input("source") if way == "source" else None, case.input(case.shares)
    network = case.place / case.network
    return acclimate.adapt(source, target, network=network, recipe=recipe, quiet=True)


def by_acclimate(case, way, recipe):
    skip_pictures()
    network, target = case.place / case.network, case.input(case.shares)
    with tempfile.TemporaryDirectory() as scratch:
        run, out = adapted_run(case, way, recipe), Path(scratch, "exported")
        run.export(out, format="torch")
        label, summary, truth = user_networks.labeller(out), run.summary, labels_of(target)
        names = "predictions", "baseline_predictions", "adapted_predictions", "pseudo_labels"
        tables = [pd.read_csv(run.folder / f"{name}.csv", dtype=str) for name in names]
        given, own, adapted, refined = (one["label"].to_numpy() for one in tables)
        return scores(case, label) | {
            "target": 100 * np.mean(given == truth),
            "baseline": 100 * np.mean(own == truth),
            "adapted": 100 * np.mean(adapted == truth),
            "refined": 100 * np.mean(refined == truth),
            "exported_same": 100 * np.mean(label(target) == given),
            "baseline_same": 100 * np.mean(user_networks.labeller(network)(target) == own),
            **{key: summary[key] for key in ("delivered", "choice", "chance_helped", "estimates")},
            "stated_lead": 100 * summary["signals"].get("lead_of_encoder", 0),
        }


def measure(job):
    case, recipe = job
    stem, found = f"{case.place}/results/{case.network}-{case.shares}", {}
    for name in ["network", *([] if case.suffix else PEERS)]:
        found[name] = kept(Path(f"{stem}-{name}.json"), partial(by_peer, case, name))
    for way in WAYS:
        path = Path(f"{stem}-{way}-{Path(recipe).stem}.json")
        found[way] = kept(path, partial(by_acclimate, case, way, recipe))
    return vars(case) | {"architecture": case.network} | found


def gains(runs, way, where="target"):
    return np.array([run[way][where] - run["network"][where] for run in runs])


def harmed(gains):
    return f"{np.sum(gains < -HARM)} of {len(gains)}"


def accuracy_table(caption, runs):
    rows = []
    for shares in SHARES:
        some = [run for run in runs if run["shares"] == shares]
        for way, title in ({"network": "The user's network"} | PEERS | WAYS).items():
            if way in some[0]:
                found, later = gains(some, way), gains(some, way, "later")
                means = (np.mean([run[way][key] for run in some]) for key in ("target", "later"))
                losing = map(harmed, (found, later))
                rows.append(
                    [title, shares, *map(float, (*means, found.mean(), found.min())), *losing]
                )
    columns = ["Model", "Class shares", "Accuracy on the target", "Accuracy on later items", "Gain"]
    return Table(caption, [*columns, "Worst", "Harmed", "Harmed on later items"], rows)


def by_set_table(runs):
    ways, rows = {"network": "Network"} | PEERS | WAYS, []
    for family in dict.fromkeys(run["family"] for run in runs):
        some = [run for run in runs if run["family"] == family]
        means = (
            float(np.mean([one[way]["target"] for one in some])) if way in some[0] else ""
            for way in ways
        )
        rows.append([family, *means])
    return Table(
        "Accuracy on the target by data set, over both kinds of class shares",
        ["Set", *ways.values()],
        rows,
    )


def claims_table(runs):
    rows = []
    for way, title in WAYS.items():
        each = [run[way] for run in runs]
        taught = [one for one in each if one["delivered"] == "adapted"]
        intervals = [
            (one["estimates"][r]["interval"], one[r] / 100)
            for one in each
            for r in one["estimates"]
        ]
        rows.append([
            title,
            f"{len(taught)} of {len(each)}",
            f"{np.mean([one['adapted'] > one['baseline'] for one in taught]):.0%}",
            f"{np.mean([one['chance_helped'] or 0 for one in taught]):.0%}",
            f"{np.mean([low <= true <= high for (low, high), true in intervals]):.0%}",
            float(np.mean([one["stated_lead"] for one in taught])),
            float(np.mean([one["refined"] - one["later"] for one in taught])),
            float(min(one["baseline_same"] for one in each)),
            float(min(one["exported_same"] for one in each)),
        ])  # fmt: skip
    columns = ["Run", "Adapted model delivered", "Of those, share that gained"]
    columns += ["Stated chance of a gain", "Range contains the truth"]
    columns += ["Stated loss on later items", "True loss on later items"]
    columns += ["Agreement before, %", "Agreement after, %"]
    return Table("What the reports say, beside the truth", columns, rows)


def cost_table(data, out):
    """Time the command on photos at 224 px, with empty caches."""
    place, rows = out / "timed", []
    if not place.exists():
        paintings = data / "pacs" / "art_painting"
        write_part(paintings, np.arange(len(files_in(paintings)))[:TIMED_ITEMS], place / "target")
        source = shutil.copytree(out / "photo-art_painting" / "source", place / "source")
        user_networks.with_fitted_head(source, place / "network")
    for way, title in WAYS.items():
        inputs, run = (
            [place / "source"] * (way == "source") + [place / "target"],
            place / f"{way}-run",
        )
        # The workers above were held to one thread each.
        environment = dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(os.cpu_count())
        )
        environment["ACCLIMATE_CACHE"] = str(place / f"cache-{way}")
        cost = timed_adapt(run, *inputs, "--network", place / "network", environment=environment)
        tables = (pd.read_csv(run / f"{name}predictions.csv") for name in ("baseline_", ""))
        right = (100 * np.mean(one["label"] == labels_of(place / "target")) for one in tables)
        rows.append([title, f"{cost[0]:.0f}", cost[1], *map(float, right)])
    caption = "The whole command, for ResNet-18 at 224 px and 2,000 paintings of PACS"
    return Table(caption, ["Run", "Seconds", "Peak GB", "Accuracy before", "Accuracy after"], rows)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", default=[*PICTURES, *TEXTS], help="some pairs")
    arguments.add_argument("--recipe", default="auto")
    arguments.add_argument("--workers", type=int, default=2)
    options = arguments.parse_args()
    out, is_whole = options.out / "networks", is_standard(arguments, options)
    cases = trained_cases(options.data, out, options.only, options.workers)
    runs = each_in_parallel(measure, [(case, options.recipe) for case in cases], options.workers)
    groups = {
        name: [run for run in runs if run["architecture"] == name]
        for name in user_networks.ARCHITECTURES
    }
    groups = {"Pictures, with both networks": [run for run in runs if not run["suffix"]]} | groups
    groups["Texts"] = [run for run in runs if run["suffix"]]
    tables = [accuracy_table(name, some) for name, some in groups.items() if some]
    tables += [by_set_table(runs), claims_table(runs)]
    if is_whole:
        tables.append(cost_table(options.data, out))
    save("networks", tables, is_whole)


if __name__ == "__main__":
    main()
