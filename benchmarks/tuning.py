"""What tuning the encoder's last blocks adds to the frozen result, and whether it is kept."""

import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from saved import Table, save
from stoc import domain
from suites import pairs, parser, skip_pictures

import acclimate
from acclimate.data.domains import class_numbers
from acclimate.training import tuning as stage


def measure(pair, size):
    source, target = domain(pair.source, None), domain(pair.target, None)
    began = time.process_time()
    with patch.object(stage, "judge", wraps=stage.judge) as spy:
        run = acclimate.adapt(
            source, replace(target, labels=None), recipe="tuned", image_size=size, quiet=True
        )
    seconds, comparison = time.process_time() - began, spy.call_args[0][0]
    # The stage has the target in an order of its own, which the frozen features give away.
    rows = acclimate.load(run.folder, "baseline").embed(target)
    places = (np.square(rows).sum(1) - 2 * comparison.baseline.target @ rows.T).argmin(1)
    truth = class_numbers(target.labels, run.classes)[places]
    outputs = comparison.baseline, comparison.adapted
    scores = [100 * np.mean(one.probabilities.argmax(1) == truth) for one in outputs]
    return [pair.title, *scores, 100 * run.evaluate(target)["accuracy"], round(seconds)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument(
        "--pair", nargs="+", help="such as cracks-brick-concrete; all by default"
    )
    arguments.add_argument("--image-size", type=int, default=112)
    options = arguments.parse_args()
    skip_pictures()
    known = pairs(options.data, "photos")
    chosen = [pair for pair in known if pair.name in (options.pair or [pair.name])]
    rows = [measure(pair, options.image_size) for pair in chosen]
    method = (
        f"`--recipe tuned` with DINOv2-small at {options.image_size} px, on {len(rows)} of the "
        f"{len(known)} natural pairs. Its settings were not searched. Where the delivered "
        "figure is neither of the others, the checks kept the source-only model."
    )
    columns = ["Pair", "Frozen", "Tuned", "Delivered", "CPU seconds"]
    save("tuning", "Tuning the last blocks", method, [Table("", columns, rows)])


if __name__ == "__main__":
    main()
