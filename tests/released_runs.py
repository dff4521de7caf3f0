"""The data and options behind the runs that earlier releases saved in fixtures/.

Their pages are left out, since they are only ever written.
"""

import numpy as np
import pandas as pd
from number_samples import houses
from samples import shape_images
from signal_samples import waves, write_clips
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from text_samples import reviews


def _patients(count, seed, shift):
    """Numbers with gaps and a category, in a pattern that calls for trees."""
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    dose = np.array([0, 4, 8])[labels] + generator.normal(size=count)
    pulse = (labels == 1) * generator.choice([-4, 4], count) + generator.normal(size=count)
    frame = pd.DataFrame({"dose": dose + shift, "pulse": pulse})
    frame.loc[::7, "pulse"] = np.nan
    frame["ward"] = np.where(generator.random(count) < 0.2 + 0.3 * labels, "north", "south")
    return frame, np.array(["low", "middle", "high"])[labels]


def _table(root):
    return _patients(150, 0, 0), *_patients(60, 1, 12)


def _images(root):
    return shape_images(36), *shape_images(24, 1, True)


def _text(root):
    target = reviews(30, 1)
    return reviews(40), target[["text"]], target["label"]


def _sound(root):
    source, target = (
        sorted(write_clips(root / name, count, gain=gain).glob("*/*.wav"))
        for name, count, gain in (("source", 18, 1), ("target", 15, 0.1))
    )
    labels = [[path.parent.name for path in paths] for paths in (source, target)]
    return (source, labels[0]), target, labels[1]


def _series(root):
    return waves(18), *waves(15, 1, gain=2)


def _trained(recipe):
    overrides = {"steps": 20, "batch_size": 8, "width": 4, "depth": 1}
    return {"recipe": recipe, "overrides": overrides}


RUNS = {
    "table": (_table, {}),
    "open-set": (_table, {"unknown": True, "metric": "f1", "positive": "high"}),
    "images": (_images, _trained("st")),
    "text": (_text, {"backbone": "tf-idf", "overrides": {"tfidf_width": 8}}),
    "sound": (_sound, _trained("st")),
    "series": (_series, _trained("st")),
}
"""Those in fixtures/ac9d561: audited, monitored twice and updated.

Each gives a labelled source, a target and the target's labels.
"""


def _predicted_by_the_user():
    (source, labels), (target, truth) = _patients(150, 0, 0), _patients(60, 1, 1)
    options = {"metric": "auc", "positive": "high", "baseline_predictions": np.roll(truth, 1)}
    return (source, labels), target, truth, options


def _numbers_from_a_broken_feed():
    source, target = (_patients(count, seed, 0)[0] for seed, count in enumerate((150, 60)))
    labels, truth = (frame.pop("dose") for frame in (source, target))
    return (source, labels), target.assign(pulse=1.0), truth.to_numpy(), {}


def _texts():
    source, target, truth = _text(None)
    return source, target, truth.to_numpy(), RUNS["text"][1]


LATER_RUNS = {
    "users-predictions": _predicted_by_the_user,
    "broken-feed": _numbers_from_a_broken_feed,
    "text": _texts,
}
"""Those in fixtures/61b32e5, audited with 14 labels and monitored once. Each gives options too."""


def _classes(shift=12):
    return _patients(150, 0, 0), *_patients(60, 1, shift)


def _sites():
    (source, labels), (target, truth) = _patients(240, 0, 0), _patients(120, 1, 0)
    for frame, names, gap in ((source, "abcd", 6), (target, "ef", 15)):
        site = np.arange(len(frame)) // 60
        frame[["dose", "pulse"]] += gap * (site[:, None] + (names == "ef"))
        frame["site"] = np.array(list(names))[site]
    return (source, labels), target, truth


def _prices():
    source, target = houses(120), houses(60, 1, larger=1)
    labels, truth = source.pop("label").to_numpy(), target.pop("label").to_numpy()
    return (source, labels), target, truth


def _amplitudes():
    gains = np.linspace(1, 3, 18, dtype=np.float32)
    source, target = (waves(18, seed, offset=seed)[0] * gains[:, None, None] for seed in (0, 1))
    return (source, gains), target, gains


def _new_task():
    target, truth = shape_images(24, 3)
    images, labels = shape_images(36, 2)
    return (images, np.where(labels == "box", "yes", "no")), target, truth


def _pipeline_of(last):
    first = make_column_transformer((OneHotEncoder(), ["ward"]), remainder=SimpleImputer())
    return make_pipeline(first, last)


ARCHIVED_RUNS = {
    "trees": (lambda _: _classes(), {"metric": "f1", "positive": "high"}),
    "groups": (lambda _: _sites(), {"group_column": "site"}),
    "users-estimator": (lambda _: _classes(0), {"estimator": _pipeline_of(LogisticRegression())}),
    "unknown-classes": (lambda _: _classes(1), {"unknown": True}),
    "table-numbers": (lambda _: _prices(), {"task": "regression"}),
    "frozen-images": (_images, {"recipe": "frozen", "backbone": "dinov2", "image_size": 28}),
    "trained-images": (_images, _trained("st")),
    "transfer": (lambda _: _new_task(), {}),
    "tf-idf": (_text, RUNS["text"][1]),
    "sound": (_sound, _trained("st")),
    "series": (_series, _trained("st")),
    "series-numbers": (lambda _: _amplitudes(), {"task": "regression"}),
}
"""Those in fixtures/61b32e5/NAME.tar.xz, with the options that they were made with.

An archive holds the `run`, which was audited with 14 labels and monitored with labels, and the run
that was `updated` from it. The transfer has no target, so it has only a `run`. `answers.csv` has
what the run predicted for the target. So does `predictor.pickle`, whose run's folder is gone.
`estimator.joblib` is a scikit-learn estimator of the same data, whose answers are `estimator.csv`.
"""
