"""Pictures, clips and series."""

from functools import partial

import numpy as np
import soundfile
from PIL import Image

from preparing.files import every, some

MOST_DIGITS, MOST_CLIPS, MOST_SERIES, TEST_PICTURES = 10_000, 600, 1200, 2000
SPEAKERS = {
    "american": ["jackson", "theo"],
    "european": ["nicolas", "yweweler"],
    "greek": ["george"],
}
LIMBS = {"right_arm": 9, "left_arm": 18, "right_leg": 27, "left_leg": 36}
"""The first of the three columns of each one's accelerometer."""
ACTIVITIES = (
    "sitting standing lying_back lying_side stairs_up stairs_down lift_still lift_moving walking "
    "treadmill_flat treadmill_slope running stepper cross_trainer cycling_flat cycling_upright "
    "rowing jumping basketball"
)


def from_torchvision(name, originals, part):
    from torchvision import datasets

    return getattr(datasets, name)(originals, train=part == "train", download=True)


def digits(originals, out):
    for name in ("MNIST", "USPS"):
        for part in ("train", "test"):
            found = from_torchvision(name, originals, part)
            images, labels = (np.asarray(one)[:MOST_DIGITS] for one in (found.data, found.targets))
            np.savez_compressed(out / f"{name.lower()}_{part}.npz", images=images, labels=labels)


def cifar(name, most, originals, out):
    for part, count in (("train", most), ("test", TEST_PICTURES)):
        found = from_torchvision(name, originals, part)
        for number in some(len(found.data), count):
            file = out / part / found.classes[found.targets[number]] / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(found.data[number]).save(file)


def spoken_digits(originals, out):
    for name, speakers in SPEAKERS.items():
        clips = [clip for one in speakers for clip in every(originals, f"?_{one}_*.wav")]
        for number, place in enumerate(some(len(clips), MOST_CLIPS)):
            file = out / name / clips[place].name[0] / f"{number:04}.flac"
            file.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(file, *soundfile.read(clips[place]))


def activity_positions(originals, out):
    """No two limbs get the same five seconds."""
    segments = every(originals, "a??/p?/s??.txt")
    order = some(len(segments), len(LIMBS) * MOST_SERIES)
    for turn, (limb, first) in enumerate(LIMBS.items()):
        own = [segments[place] for place in order[turn :: len(LIMBS)]]
        series = [np.loadtxt(file, np.float32, delimiter=",").T[first : first + 3] for file in own]
        labels = [ACTIVITIES.split()[int(file.parts[-3][1:]) - 1] for file in own]
        np.savez_compressed(out / f"{limb}.npz", series=series, labels=labels)


PREPARERS = {
    "digits": digits,
    "cifar10": partial(cifar, "CIFAR10", 20_000),
    "cifar100": partial(cifar, "CIFAR100", 4000),
    "wild/audio/spoken_digits": spoken_digits,
    "wild/signals/activity_positions": activity_positions,
}
