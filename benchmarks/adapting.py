"""The default on every pair of every kind, with its own class shares and with uneven ones.

Each pair is embedded once, and all that follows takes minutes. The features and each pair's
results are kept under --out: after changing the code, delete its folder `adapting`.
"""

from functools import partial

import left_out
import numpy as np
import pandas as pd
from adapting_runs import adapt_and_embed, measure
from draws import SUITES, cases, each_in_parallel, with_case_options
from left_out import HARM
from saved import Table, save
from suites import is_standard, parser

from acclimate.adapters.average import CANDIDATES

SHARES = {False: "With each target's own class shares", True: "With uneven class shares"}
PAPER = {
    "Source only": "source-only",
    "Centred": "centred without the map",
    "Centred, with contrastive learning": "centred",
    "Centred, with self-training": "self-trained without the map",
    "Centred, with both": "self-trained",
    "The average": "adapted",
}


def harm(accuracy, baseline):
    """The share of runs that are harmed, and the worst."""
    gains = accuracy - baseline
    return f"{np.mean(gains < -HARM):.0%}", f"{gains.min():+.1f}"


def by_suite(runs):
    return [(SUITES[suite], own) for suite, own in runs.groupby("suite", sort=False)]


def gains_table(runs, caption):
    rows = []
    for title, own in [*by_suite(runs), ("**All**", runs)]:
        peers = pd.DataFrame(own["peers"].dropna().tolist()).dropna(axis=1).mean()
        means = own["baseline"].mean(), peers.max() if len(peers) else ""
        ours = own["accuracy"].mean(), *harm(own["accuracy"], own["baseline"])
        fair = own["left out"].mean(), *harm(own["left out"], own["baseline"])
        rows.append([title, len(own), *means, *ours, *fair])
    columns = ["Data", "Runs", "Source only", "Best peer", "acclimate", "Harmed", "Worst"]
    return Table(caption, [*columns, "acclimate, sets left out", "Harmed", "Worst"], rows)


def commands_table(runs):
    rows = []
    for title, own in [*by_suite(runs), ("**All**", runs)]:
        before, after = own["baseline"], own["accuracy"]
        rows.append([title, before.mean(), after.mean(), *harm(after, before)])
    columns = ["Data", "Source only", "acclimate", "Harmed", "Worst"]
    return Table(f"{SHARES[False]}: the whole command", columns, rows)


def candidates_table(runs):
    averaged, rows = runs[runs["adapter"] == "average"].dropna(subset="weightings"), []
    for name in (*CANDIDATES, "adapted"):
        rows.append(["**The average**" if name == "adapted" else name.capitalize()])
        for _, own in averaged.groupby(averaged["draw"] > 0):
            rows[-1] += own[name].mean(), *harm(own[name], own["baseline"])
    columns = [
        "Candidate",
        "Accuracy, own shares",
        "Harmed",
        "Worst",
        "Accuracy, uneven shares",
        "Harmed",
        "Worst",
    ]
    return Table(f"Each candidate, in the {len(averaged)} runs that get the average", columns, rows)


def paper_table(runs):
    viewed = runs[runs["draw"] == 0].dropna(subset=list(PAPER.values()))
    rows = [[title, *own[list(PAPER.values())].mean()] for title, own in by_suite(viewed)]
    caption = "The two stages of Garg et al., with each target's own class shares"
    return Table(caption, ["Data", *PAPER], rows)


def verdict_tables(runs):
    rows, main = [], runs[runs["control"] == ""]
    controls = runs[runs["control"] != ""].groupby("control", sort=False)
    for title, own in [*by_suite(main), *controls]:
        gains, claims = own["accuracy"] - own["baseline"], (own["verdict"] != "unsure").sum()
        effect = f"{gains.mean():+.1f}", *harm(own["accuracy"], own["baseline"])
        rows.append(
            [title, len(own), *effect, int(claims), *own[["error", "covered", "width"]].mean()]
        )
    columns = ["Data", "Runs", "Gain", "Harmed", "Worst", "Verdict is not `unsure`"]
    columns += ["Error of the estimate", "Range contains the truth, %", "Width of the range"]
    ranges = main.groupby(pd.cut(main["chance"], [0, 0.6, 0.7, 0.8, 1]), observed=True)
    chances = [
        [
            f"{limits.left:g} to {limits.right:g}",
            len(own),
            f"{own['chance'].mean():.2f}",
            f"{np.mean(own['adapted'] > own['baseline']):.2f}",
        ]
        for limits, own in ranges
    ]
    titles = ["Stated chance", "Runs", "Mean stated chance", "Share in which adapting gained"]
    return [Table("", columns, rows), Table("The chance that adapting helped", titles, chances)]


def main():
    arguments = with_case_options(parser(__doc__))
    arguments.add_argument("--backbone", help="in place of the default, with --only its kind")
    arguments.add_argument("--no-peers", action="store_true")
    options = arguments.parse_args()
    firsts = [c for c in cases(options.data, options.out / "inputs", options.only) if not c.draw]
    # In this process, since a worker has one thread and so would choose smaller encoders.
    commands = pd.DataFrame(map(partial(adapt_and_embed, options), firsts))
    found = each_in_parallel(partial(measure, options), firsts, options.workers)
    runs = pd.DataFrame([run for pair in found for run in pair])
    runs = runs.reindex(columns=runs.columns.union(["peers", *PAPER.values()]))
    runs["accuracy"] = runs["adapted"].where(runs["delivered"] == "adapted", runs["baseline"])
    plain = runs[runs["control"] == ""].copy()
    plain["left out"] = left_out.accuracy(plain)

    own, uneven = (gains_table(one, SHARES[key]) for key, one in plain.groupby(plain["draw"] > 0))
    tables = [own, commands_table(commands), uneven, candidates_table(plain), paper_table(plain)]
    keep = is_standard(arguments, options)
    save("adapting", tables, keep)
    tables = verdict_tables(runs.join(left_out.judged(runs)))
    save("verdict", tables, keep)
    print("\nFitted to all the sets:", left_out.best_weights(plain))
    print(left_out.calibration(runs[~runs["control"].str.contains("stated")]))


if __name__ == "__main__":
    main()
