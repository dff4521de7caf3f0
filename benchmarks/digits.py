"""The demo and the three digit shifts, trained from scratch with no settings."""

import json
import re

from saved import Table, save
from suites import acclimate, pairs, parser, timed_adapt

RECIPES = ["erm", "st", "cl", "stoc", "auto"]


def write(demo, shifts):
    tables = [
        Table("The demo", [*(f"`{name}`" for name in RECIPES), "Seconds", "Peak GB"], [demo]),
        Table("Three shifts", ["Pair", "Source only", "`auto`", "Seconds", "Peak GB"], shifts),
    ]
    save("digits", tables)


def demo():
    output, seconds, memory = acclimate("demo")
    scores = dict(re.findall(r"^\s*(\w+) .* ([\d.]+)%\s*$", output, re.M))
    return [*(float(scores[name]) for name in RECIPES), round(seconds), memory]


def shift(pair, run):
    seconds, memory, _ = timed_adapt(run, pair.source, pair.target)
    test = pair.target.with_name(pair.target.name.replace("train", "test"))
    scores = [
        json.loads(acclimate("evaluate", run, test, "--json", "--model", model)[0])["accuracy"]
        for model in ("baseline", "delivered")
    ]
    name = pair.name.replace("-", " to ")
    return [name, *(f"{100 * score:.2f}" for score in scores), round(seconds), memory]


def main():
    options = parser(__doc__).parse_args()
    out = options.out / "digits"
    write(demo(), [shift(pair, out / pair.name) for pair in pairs(options.data, "digits")])


if __name__ == "__main__":
    main()
