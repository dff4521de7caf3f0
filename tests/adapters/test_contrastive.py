"""STOC on a frozen encoder: the choice of views, the two stages, and tuning."""

import numpy as np
import pytest
from samples import shape_images

import acclimate
from acclimate.adapters.average import Average
from acclimate.adapters.contrastive import Spaces
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.source_only import fit_source_only
from acclimate.models.tasks.classification import Classification
from acclimate.models.view_embedding import ViewPairs
from acclimate.training import tuning as stage

INVARIANT, SPURIOUS = slice(0, 4), slice(4, 12)


def domain(seed, is_source):
    """Garg et al.'s setting: spurious features tell the class in the source, and only there."""
    generator = np.random.default_rng(seed)
    labels, rows = np.arange(300) % 2, generator.normal(size=(300, 24))
    rows[:, INVARIANT] += 1.6 * labels[:, None]
    rows[:, SPURIOUS] += (3 * labels if is_source else generator.normal(4, 1.5, 300))[:, None]
    return rows.astype(np.float32), labels


def family(rows, columns):
    viewed = rows.copy()
    viewed[:, columns] += np.random.default_rng(2).normal(0, 3, (len(rows), 1))
    return ViewPairs(rows, viewed, np.arange(len(rows)) % 2 == 0)


def test_views_that_keep_the_class_are_kept_and_the_map_frees_self_training():
    (source, labels), (target, truth) = domain(0, True), domain(1, False)
    views = {"style": family(target, SPURIOUS), "content": family(target, INVARIANT)}
    data = FeatureSet(source, labels, 0 * labels, target, Classification(("a", "b")), views=views)
    head = fit_source_only(data).head

    spaces = Spaces.of(data)
    assert [one.name for one in spaces.families if one.kept] == ["style"]

    def accuracies(own):
        votes = Average().votes(data, head, own)
        return {name: np.mean(one.argmax(1) == truth) for name, one in votes.items()}

    mapped, plain = (accuracies(Spaces(one, one, [])) for one in (spaces.mapped, spaces.plain))
    assert mapped["self-trained"] > max(plain["centred"], plain["self-trained"]) + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("is_joined", [False, True])
def test_the_tuned_model_joins_the_average(is_joined, dinov2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "failure", lambda _: None)
    monkeypatch.setattr("acclimate.adapters.contrastive._is_useful", lambda *_: True)
    monkeypatch.setattr("acclimate.selection.delivery.failure", lambda _: None)
    backbone = f"{dinov2_folder}+{dinov2_folder}" if is_joined else dinov2_folder
    target, _ = shape_images(45, 1, shifted=True)
    keys = {"contrastive_steps": 2, "self_training_steps": 2, "learning_rate": 0.01}
    options = {"backbone": backbone, "image_size": 28, "overrides": keys, "quiet": True}
    run = acclimate.adapt(shape_images(60), target, tmp_path / "run", recipe="tuned", **options)
    frozen, adapted = (acclimate.load(run.folder, role) for role in ("baseline", "adapted"))
    is_same = np.isclose(frozen.embed(target), adapted.embed(target), atol=1e-5).all(0)
    assert is_same[:-16].all() and not is_same[-16:].any()
    np.testing.assert_allclose(adapted._model.head.weights, [0.3, 0.7])
    written = (run.folder / "adapted_predictions.csv").read_text().splitlines()[1:]
    assert adapted.predict(target)["label"].tolist() == [line.split(",")[1] for line in written]
    page = (run.folder / "report.html").read_text()
    assert "A target item: rotation" in page and "tune-self-training" in str(
        run.folder.joinpath("metrics.jsonl").read_text()
    )
