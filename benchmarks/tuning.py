"""What tuning the encoder's last blocks adds, alone and in the average."""

from functools import partial
from unittest.mock import patch

import numpy as np
from draws import cases, each_in_parallel
from saved import save, with_mean
from suites import arguments_of, kept, parser

from acclimate.console import silenced
from acclimate.data.domains import class_numbers, training_order
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import Job, resolve
from acclimate.pipeline.trial import Trial
from acclimate.training import tuning

ENCODERS = "google/siglip-base-patch16-224+facebook/dinov2-small"
KEYS = {"backbone": ENCODERS, "image_size": 168, "bfloat16": True}


def measure(case):
    with silenced(), patch.object(tuning, "joined", wraps=tuning.joined) as spy:
        job = Job(read_dataset(case.source, case.target), "tuned", KEYS)
        recipe, _, loaded, model = resolve(job)
        # The verdict would embed every item again, and is not measured here.
        work = partial(fit, recipe, model, loaded.domains)
        trial, adapted, _ = arguments_of(Trial, "gather_evidence", work)
        if spy.called:
            head, _, data, frozen = spy.call_args.args
            alone, both = head.probabilities(data.target), adapted.model.on_features(data.target)
        else:  # Tuning was skipped, or it collapsed.
            frozen = alone = both = trial.outputs(adapted.model).probabilities
        each = trial.before.probabilities, frozen, alone, both
    names = [one.split("/")[0] for one in loaded.target.ids]
    truth = class_numbers(names, model.classes)[training_order(loaded.target.pool)]
    return [case.pair, *(100 * np.mean(one.argmax(1) == truth) for one in each)]


def measure_once(folder, case):
    return kept(folder / f"{case.pair}.json", partial(measure, case))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--workers", type=int, default=2)
    options = arguments.parse_args()
    found = [one for one in cases(options.data, options.out / "inputs", ["photos"]) if not one.draw]
    rows = each_in_parallel(partial(measure_once, options.out / "tuning"), found, options.workers)
    columns = ["Pair", "Source only", "Adapted, without tuning", "Tuned model alone", "Delivered"]
    save("tuning", [with_mean("", columns, rows)])


if __name__ == "__main__":
    main()
