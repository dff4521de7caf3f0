"""Small tables whose truth is known, for the tests of the defaults."""

import numpy as np
import pandas as pd

import acclimate


def clouds(seed, count=300, gap=2.0, columns=4, share=0.5):
    """Two Gaussian classes, `gap` deviations apart in the column `x0`."""
    draw = np.random.default_rng(seed)
    is_late = draw.random(count) < share
    rows = draw.normal(size=(count, columns))
    rows[:, 0] += gap * is_late
    return pd.DataFrame(rows).add_prefix("x").assign(label=np.where(is_late, "late", "prompt"))


def rents(seed, count=240):
    """A rent that follows the area and the age, give or take 20."""
    draw = np.random.default_rng(seed)
    area, age = draw.uniform((300, 0), (1200, 60), (count, 2)).round(1).T
    rent = 200 + 0.8 * area - 2 * age + draw.normal(0, 20, count)
    return pd.DataFrame({"area": area, "age": age, "label": rent.round(2)})


def unlabelled(frame):
    return frame.drop(columns="label")


def adapted(source, target, out=None, **options):
    """`target` comes with its labels, which are removed here."""
    return acclimate.adapt(source, unlabelled(target), out, quiet=True, **options)


def accuracy(model, frame):
    return np.mean(model.predict(unlabelled(frame))["label"].to_numpy() == frame["label"])


def audited(run, truth, size):
    acclimate.audit(run, size=size)
    ids = pd.read_csv(run / "audit.csv")["id"]
    sheet = pd.DataFrame({"id": ids, "label": truth["label"].to_numpy()[ids]})
    return acclimate.audit(run, labels=sheet)
