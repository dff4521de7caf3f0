"""What a network that is trained from scratch gains, alone and in the average.

Trained stages are kept under --out, so a second run only averages them again.
"""

from unittest.mock import patch

import numpy as np
from PIL import Image
from saved import save, with_mean
from scipy import ndimage
from suites import parser

from acclimate.console import silenced
from acclimate.data.domains import class_numbers, training_order
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline import trial
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import Job, resolve

ITEMS = 1500
STEPS = {"pretrain.steps": 150, "train.steps": 300}


def resized(image, side):
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR))


def binarised(image):
    return (resized(image, 16) > 70).astype(np.uint8) * 255


def thickened(image):
    return ndimage.grey_dilation(image, size=(4, 4))


def filling(image):
    rows, columns = (np.flatnonzero(image.max(axis) > 60) for axis in (1, 0))
    return resized(image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 28)


def outlined(image):
    return ndimage.morphological_gradient(ndimage.grey_dilation(image, size=(2, 2)), size=(3, 3))


def turned(image):
    return ndimage.rotate(image, 55, reshape=False, order=1)


EVEN, HALF = np.ones(10), np.array([1, 0] * 5)
SKEWED = 0.6 ** np.array([3, 0, 6, 9, 1, 4, 8, 2, 7, 5])
CASES = {
    "binarised, thickened and filling the frame": ((thickened, filling, binarised), EVEN),
    "thickened, half of the classes": ((thickened,), HALF),
    "binarised and filling the frame": ((filling, binarised), EVEN),
    "filling the frame, skewed classes": ((filling,), SKEWED),
    "thickened and binarised": ((thickened, binarised), EVEN),
    "turned by 55 degrees": ((turned,), EVEN),
    "binarised, skewed classes": ((binarised,), SKEWED),
    "outlined": ((outlined,), EVEN),
    "binarised and filling the frame, half of the classes": ((filling, binarised), 1 - HALF),
}


def restyled(data, styles, shares):
    with np.load(data / "digits/mnist_test.npz") as file:
        images, labels = file["images"], file["labels"]
    chances = shares[labels] / shares[labels].sum()
    chosen = np.random.default_rng(0).choice(len(labels), ITEMS, replace=False, p=chances)
    images = images[chosen]
    for style in styles:
        images = np.stack([style(image) for image in images])
    return images, labels[chosen]


def outcome_of(data, store, case):
    """With the target's true labels, in its order."""
    with np.load(data / "digits/mnist_train.npz") as file:
        source = file["images"][:ITEMS], file["labels"][:ITEMS]
    images, labels = restyled(data, *CASES[case])
    recipe, _, loaded, model = resolve(Job(read_dataset(source, images), overrides=STEPS))
    truth = class_numbers(labels.astype(str), model.classes)[training_order(loaded.target.pool)]
    return fit(recipe, model, loaded.domains, store), truth


def main():
    arguments, rows = parser(__doc__).parse_args(), []
    for case in CASES:
        with silenced(), patch.object(trial, "joined", wraps=trial.joined) as spy:
            outcome, truth = outcome_of(arguments.data, arguments.out / "restyled", case)
        network, _, data, others = spy.call_args[0]
        before, after = (
            getattr(outcome.comparison, role) for role in ("baseline", outcome.delivered)
        )
        each = before.probabilities, others, network.probabilities(data.target), after.probabilities
        rows.append([case, *(100 * float(np.mean(one.argmax(1) == truth)) for one in each)])
        print(*rows[-1], flush=True)
    columns = [
        "Target",
        "Source only",
        "Adapted, without the network",
        "Network alone",
        "Delivered",
    ]
    save(
        "restyled_digits",
        [with_mean("", columns, rows)],
    )


if __name__ == "__main__":
    main()
