"""What an encoder that reads the class names adds on PACS, and what useless names cost."""

from dataclasses import replace

import numpy as np
from saved import save, with_mean
from suites import domain, pairs, parser, skip_pictures

import acclimate

ITEMS = 84
PLAIN, READER = "facebook/dinov2-small", "google/siglip-base-patch16-224"


def accuracy(source, target, backbone):
    run = acclimate.adapt(source, recipe="reference", backbone=backbone, quiet=True)
    return 100 * run.evaluate(target)["accuracy"]


def main():
    options, rows = parser(__doc__).parse_args(), []
    skip_pictures()
    for pair in pairs(options.data, "pacs"):
        named = [domain(path, ITEMS) for path in (pair.source, pair.target)]
        codes = {name: f"c{n}" for n, name in enumerate(np.unique([one.labels for one in named]))}
        coded = [
            replace(one, labels=np.array([codes[n] for n in one.labels], object)) for one in named
        ]
        scores = accuracy(*named, PLAIN), accuracy(*coded, READER), accuracy(*named, READER)
        rows.append([pair.title, *scores])
    columns = ["Pair", "DINOv2", "SigLIP, with codes", "SigLIP, with names"]
    save("class_names", [with_mean("", columns, rows)])


if __name__ == "__main__":
    main()
