"""What tuning the encoder's last blocks adds, alone and in the average."""

from functools import partial
from unittest.mock import patch

import numpy as np
from draws import cases, each_in_parallel
from saved import save, with_mean
from suites import kept, parser

from acclimate.console import silenced
from acclimate.data.domains import class_numbers, training_order
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import Job, resolve
from acclimate.training import tuning

KEYS = {"backbone": "google/siglip-base-patch16-224+facebook/dinov2-small", "image_size": 168}
METHOD = (
    "`--recipe tuned` on the natural pictures, with both default encoders at 168 px, of which "
    "DINOv2-small is tuned. The tuned model's weight in the average was chosen from five, with "
    "these pairs in view. Its other settings were not searched."
)


def measure(case):
    with silenced(), patch.object(tuning, "joined", wraps=tuning.joined) as spy:
        recipe, _, loaded, model = resolve(
            Job(read_dataset(case.source, case.target), "tuned", KEYS)
        )
        seen = fit(recipe, model, loaded.domains).comparison
    names = [one.split("/")[0] for one in loaded.target.ids]
    truth = class_numbers(names, model.classes)[training_order(loaded.target.pool)]
    frozen = alone = seen.adapted.probabilities  # They stay so if tuning collapses.
    if spy.called:
        head, _, data, frozen = spy.call_args[0]
        alone = head.probabilities(data.target)
    each = seen.baseline.probabilities, frozen, alone, seen.adapted.probabilities
    return [case.pair, *(100 * np.mean(one.argmax(1) == truth) for one in each)]


def measure_once(folder, case):
    return kept(folder / f"{case.pair}.json", partial(measure, case))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--workers", type=int, default=1)
    options = arguments.parse_args()
    found = [one for one in cases(options.data, options.out / "inputs", ["photos"]) if not one.draw]
    rows = each_in_parallel(partial(measure_once, options.out / "tuning"), found, options.workers)
    columns = ["Pair", "Source only", "Frozen", "Tuned alone", "Delivered"]
    save("tuning", "Tuning the last blocks", METHOD, [with_mean("", columns, rows)])


if __name__ == "__main__":
    main()
