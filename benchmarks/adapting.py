"""The default on every pair of every kind, with its own class shares and with uneven ones.

Each pair is embedded once, and all that follows takes minutes. The features and each pair's
results are kept under --out: after changing the code, delete its folder `adapting`.
"""

from functools import partial

import left_out
import numpy as np
import pandas as pd
from adapting_runs import adapt_and_embed, measure
from draws import MOST_ITEMS, SUITES, cases, each_in_parallel, with_case_options
from left_out import HARM
from saved import Table, save
from suites import is_standard, parser

from acclimate.adapters.average import CANDIDATES

METHOD = (
    "Every pair is run with the target's own class shares, and three times with *uneven* ones: its "
    "classes are thinned by a draw from Dirichlet(1), as in RLSbench (Garg et al. 2023). Accuracy "
    f"is on the target itself. PACS and Office are cut to {MOST_ITEMS['pacs']} pictures a domain, "
    f"and text to {MOST_ITEMS['text']:,}. *acclimate* is the default, on features that were "
    "embedded once. *Sets left out* is the same with the average's weights, and the limit on how "
    "far a table's classes may overlap, chosen on the other data sets alone. The candidates "
    "themselves were designed with all these sets in view, except those cut into thirds. A run is "
    f"*harmed* if it ends over {HARM} points below its source-only model. The untuned peers "
    "get acclimate's features: logistic regression, the same on centred domains, SKADA's CORAL and "
    "subspace alignment, and on tables LightGBM. *Best peer* has the best mean in its row. *The "
    "whole command* is `acclimate adapt` with no options, from the files. The encoders are those "
    "that it chooses for this machine."
)
VERDICT_METHOD = (
    "The runs of [the main benchmark](#every-kind-of-data), and three controls for each of its "
    "pairs. In the first, the target is an uneven draw from half of the source. In the others, an "
    "uneven target's class shares are stated with `--target-shares`: truly, or with each class "
    "given its neighbour's share. Each data set is scored with the chance and the estimate fitted "
    "to the other sets. A *claim* is a verdict of `helped` or `hurt`."
)
SHARES = {False: "With each target's own class shares", True: "With uneven class shares"}
PAPER = {
    "Source only": "source-only",
    "Centring": "centred without the map",
    "With the contrastive map": "centred",
    "With self-training": "self-trained without the map",
    "With both": "self-trained",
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
    return Table(caption, [*columns, "Sets left out", "Harmed", "Worst"], rows)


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
    columns = ["Candidate", "Own shares", "Harmed", "Worst", "Uneven", "Harmed", "Worst"]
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
    columns = ["Data", "Runs", "Gain", "Harmed", "Worst", "Claims"]
    columns += ["The estimate's error", "Its interval holds, %", "Its width"]
    ranges = main.groupby(pd.cut(main["chance"], [0, 0.6, 0.7, 0.8, 1]), observed=True)
    chances = [
        [
            len(own),
            f"{own['chance'].mean():.2f}",
            f"{np.mean(own['adapted'] > own['baseline']):.2f}",
        ]
        for _, own in ranges
    ]
    titles = ["Runs", "Mean `chance_helped`", "Share in which adapting gained"]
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
    save("adapting", "Every kind of data", METHOD, tables, keep)
    tables = verdict_tables(runs.join(left_out.judged(runs)))
    save("verdict", "The verdict and the estimate", VERDICT_METHOD, tables, keep)
    print("\nFitted to all the sets:", left_out.best_weights(plain))
    print(left_out.calibration(runs[~runs["control"].str.contains("stated")]))


if __name__ == "__main__":
    main()
