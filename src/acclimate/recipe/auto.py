"""Which recipe and backbone `auto` uses, and why."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.profile import SMALL_SIDE, Profile
from acclimate.data.task import Task
from acclimate.modalities.tables.columns import encode
from acclimate.models import backbones
from acclimate.recipe.cost import Speed, forward_flops
from acclimate.runtime.seeding import numpy_generator
from acclimate.stages.solved.logistic import cross_validated

BEST_BACKBONE = "facebook/dinov2-small"
LIGHT_BACKBONE = "resnet18.a1_in1k"
SIMPLE_SHAPES = 0.8
EMBEDDING_SHARE_OF_BUDGET = 0.8
SMALLEST_SOURCE_SAMPLE, SMALLEST_CLASS_SAMPLE = 1000, 50
SIZE_LADDER = (1, 0.75, 0.57, 0.43, 0.29)
SMALLEST_GOOD_SCALE = 0.5
FINE_TUNING_PASSES = 2_000_000
"""About 3,000 steps in all. With fewer, frozen features are the better use of the time."""
TABLE_SAMPLE, WIDEST_TREE_TABLE, TREE_LEAD = 3000, 256, 0.03


@dataclass(frozen=True)
class Embedding:
    """A pretrained backbone and size with which all the images can be embedded in the budget."""

    backbone: str
    image_size: int
    source_limit: int | None
    flops: float
    reasons: list[str]


def choose_embedding(
    profile: Profile, backbone: str | None, image_size: int | None, speed: Speed, seconds: float
) -> Embedding:
    assert profile.images
    reasons, candidates = [], [backbone] if backbone else [BEST_BACKBONE, LIGHT_BACKBONE]
    if not backbone and not backbones.has_transformers():
        candidates = [LIGHT_BACKBONE]
        reasons.append(
            "DINOv2 is far more accurate on photos: install the 'dinov2' extra to use it."
        )
    least_source = min(
        profile.source_count, max(SMALLEST_SOURCE_SAMPLE, SMALLEST_CLASS_SAMPLE * profile.classes)
    )
    for name in candidates:
        description = backbones.describe(name)
        step, native = description.size_step, description.native_size
        # Enlarging helps, as the weights expect large objects, but only so far.
        useful = max(1.35 * profile.images.side, 0.57 * native)
        scales = [scale for scale in SIZE_LADDER if scale * native <= useful]
        if name != candidates[-1]:
            scales = [scale for scale in scales if scale >= SMALLEST_GOOD_SCALE]
        sizes = [max(1, round(scale * native / step)) * step for scale in scales]
        for size in [image_size] if image_size else sizes:
            flops = forward_flops(description.architecture, (size, size, 3))
            affordable = int(
                EMBEDDING_SHARE_OF_BUDGET * seconds / speed.inference_seconds(flops, 1)
            )
            room = affordable - profile.target_count
            if room >= least_source:
                break
        else:
            continue
        break
    limit = max(room, least_source) if room < profile.source_count else None
    if limit and limit < profile.source_count:
        reasons.append(f"To fit the time, {limit:,} of the source's images are used.")
    return Embedding(name, size, limit, flops, reasons)


def _trees_lead(task: Task) -> tuple[float, float] | None:
    """Cross-validated accuracy of a linear model and of trees, if trees are clearly ahead."""
    source = task.sources[0]
    if (
        len(source) < 100
        or task.table_format.shape[0] > WIDEST_TREE_TABLE
        or len(task.classes) > 100
    ):
        return None
    from sklearn.ensemble import ExtraTreesClassifier

    sample = source.select(numpy_generator("trees").permutation(len(source))[:TABLE_SAMPLE])
    rows = encode(sample.content, task.table_format, sample.name)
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


def choose_recipe(
    task: Task,
    backbone: str | None,
    pretrained: bool | None,
    image_size: int | None,
    speed: Speed,
    seconds: float,
) -> tuple[str, str]:
    """A named recipe, and the reason for it."""
    images = task.profile.images
    if pretrained is False:
        return "balanced-stoc", "training from scratch was asked for"
    if backbone and backbone != "none" and not backbones.describe(backbone).has_weights:
        return "balanced-stoc", f"{backbone} has no pretrained weights"
    if images is None:
        if backbone is None and (scores := _trees_lead(task)):
            return "balanced-stoc", (
                f"the source's classes need a network: a linear model scores {scores[0]:.0%} "
                f"there and trees {scores[1]:.0%}"
            )
        return "frozen", "the columns can serve as features just as they are"
    if backbone is None and not pretrained and images.side <= SMALL_SIDE:
        if images.pixel_accuracy >= SIMPLE_SHAPES:
            return "balanced-stoc", "the images are small, simple shapes, best learnt from scratch"
        if images.handed:
            return "balanced-stoc", "the images are small and look like characters, not photos"
    embedding = choose_embedding(task.profile, backbone, image_size, speed, seconds)
    if speed.inference_seconds(embedding.flops, FINE_TUNING_PASSES) <= seconds:
        return "fine-tuned", "there is time to fine-tune a pretrained backbone"
    return "frozen", "pretrained features suit these images, and fine-tuning would not fit the time"
