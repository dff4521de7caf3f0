"""The recipe, encoder and column format for a table, where the user leaves them open."""

import numpy as np
import pandas as pd

from acclimate.data.task import Task
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C, Choices
from acclimate.modalities.tables.columns import TableFormat, encode, learn_format, match_columns
from acclimate.models.backbones import VECTOR_ENCODERS
from acclimate.runtime.seeding import numpy_generator
from acclimate.runtime.settings import filled
from acclimate.stages.solved.logistic import cross_validated

TABLE_SAMPLE, WIDEST_TREE_TABLE, TREE_LEAD = 3000, 256, 0.03


def source_format(task: Task) -> TableFormat:
    first = task.sources[0]
    assert isinstance(first.content, pd.DataFrame)
    frames, wanted = [first.content], list(first.content.columns)
    for other in task.sources[1:]:
        assert isinstance(other.content, pd.DataFrame)
        names = match_columns(other.content, wanted, other.name)
        frames.append(other.content[list(names.values())].set_axis(wanted, axis=1))
    return learn_format(pd.concat(frames) if len(frames) > 1 else frames[0], first.name)


def _trees_lead(task: Task) -> tuple[float, float] | None:
    """Cross-validated accuracy of a linear model and of trees, if trees are clearly ahead."""
    source = task.sources[0]
    if (
        len(source) < 100
        or task.once(source_format).shape[0] > WIDEST_TREE_TABLE
        or len(task.classes) > 100
    ):
        return None
    from sklearn.ensemble import ExtraTreesClassifier

    sample = source.select(numpy_generator("trees").permutation(len(source))[:TABLE_SAMPLE])
    rows = encode(sample.content, task.once(source_format), sample.name)
    labels = pd.factorize(sample.known_labels)[0]
    linear = cross_validated(rows, labels, labels.max() + 1).argmax(1) == labels
    trees = np.empty(len(labels), bool)
    for fold in range(3):
        held = np.arange(len(labels)) % 3 == fold
        forest = ExtraTreesClassifier(40, random_state=0).fit(rows[~held], labels[~held])
        trees[held] = forest.predict(rows[held]) == labels[held]
    lead = trees.astype(float) - linear
    clear = lead.mean() > max(TREE_LEAD, 2 * lead.std() / np.sqrt(len(lead)))
    return (float(linear.mean()), float(trees.mean())) if clear else None


def choose_recipe(wishes: Choices, task: Task) -> tuple[str, str]:
    if wishes.backbone == "mlp":
        return "balanced-stoc", "mlp has no pretrained weights"
    if wishes.backbone is None and (scores := _trees_lead(task)):
        return "balanced-stoc", (
            f"the source's classes need a network: a linear model scores {scores[0]:.0%} "
            f"there and trees {scores[1]:.0%}"
        )
    return "frozen", "the columns can serve as features just as they are"


def choose_model(choices: C, trains: bool) -> C:
    if choices.backbone not in (None, *VECTOR_ENCODERS):
        raise AcclimateError(
            f"The backbone {choices.backbone!r} takes images. Tables use 'mlp' or 'none'."
        )
    if choices.image_size:
        raise AcclimateError("--image-size does not apply to tables.")
    choices = filled(choices, backbone="mlp" if trains else "none").model_copy(
        update={"pretrained": False}
    )
    return filled(choices, width=128, depth=2) if choices.backbone == "mlp" else choices
