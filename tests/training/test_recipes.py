import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from samples import blobs, shape_images

from acclimate import AcclimateError
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline.plan import make_plan
from acclimate.research.demo import demo_data
from acclimate.training.recipe import build_recipe, parse_assignment, read_draft, recipe_names

CPU = torch.device("cpu")


def built(name, *assignments):
    return build_recipe(read_draft(name), dict(map(parse_assignment, assignments)))


def test_the_papers_recipes():
    methods = {
        name: [s.method for s in built(name).stages] for name in recipe_names() if name != "auto"
    }
    assert methods["erm"] == ["erm"] and methods["st"] == ["fixmatch"]
    assert methods["cl"] == ["swav", "erm"] and methods["stoc"] == ["swav", "fixmatch"]
    assert methods["pseudo-robust"] == ["erm", "pseudo-label", "adversarial"]


def test_overrides_reach_stages_by_name_method_position_or_key():
    recipe = built(
        "stoc", "0.steps=7", "steps=9", "pretrain.temperature=0.3", "pretrain.method=simclr",
        "fixmatch.threshold=0.5", "flip=false", "image_size=40",
    )  # fmt: skip
    first, second = recipe.stages
    assert (first.method, first.steps, first.temperature) == ("simclr", 7, 0.3)
    assert (second.steps, second.threshold, recipe.views.flip, recipe.image_size) == (
        9,
        0.5,
        False,
        40,
    )


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.treshold=1", "'train.treshold'. Did you mean 'threshold'"),
        ("stepz=1", "'stepz'.*Did you mean 'steps'"),
        ("threshold=2", "Bad value 2 for 'train.threshold'"),
        ("steps=many", "Bad value 'many' for 'pretrain.steps'"),
        ("views.flop=true", "'views.flop'. Did you mean 'flip'"),
        ("polish.steps=1", "Its stages are: pretrain, train"),
        ("pretrain.method=byol", "Unknown method 'byol'"),
        ("train.method=pseudo-label", "must end with a stage that learns"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_a_wrong_key_or_value_names_itself(assignment, message):
    with pytest.raises(AcclimateError, match=message):
        built("stoc", assignment)


def test_recipe_files_as_editors_save_them(tmp_path):
    path, text = tmp_path / "mine.toml", '[[stages]]\r\nmethod = "erm"\r\nsteps = 3\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    assert built(str(path)).stages[0].steps == 3
    for content, message in [
        (text.encode("utf-16"), "not UTF-8"),
        (b"steps = = 3", "not valid TOML.*line 1"),
        (b'[stages]\nmethod = "erm"', r"\[\[stages\]\]"),
        (b"format_version = 2", "Upgrade acclimate"),
    ]:
        path.write_bytes(content)
        with pytest.raises(AcclimateError, match=message):
            built(str(path))


def planned(source, target, name="auto", device=CPU, minutes=None, **options):
    return make_plan(name, options, read_dataset(source, target), device, minutes).with_lengths()


def text_images(count):
    generator, images = np.random.default_rng(0), []
    for _ in range(count):
        image = Image.new("L", (48, 48), 255)
        word = "".join(generator.choice(list("abcdefghkrstz2347"), 4))
        ImageDraw.Draw(image).text(
            tuple(generator.integers(0, [18, 34])), word, fill=0, font_size=14
        )
        images.append(np.asarray(image))
    return np.stack(images)


@pytest.mark.slow
def test_digits_and_text_are_never_mirrored_but_symmetric_shapes_are():
    assert planned(*demo_data()).recipe.views.flip is False
    assert (
        planned((text_images(200), np.arange(200) % 2), text_images(20), "erm").recipe.views.flip
        is False
    )
    assert planned(shape_images(200), shape_images(20)[0]).recipe.views.flip is True


def test_auto_trains_a_network_on_a_table_only_when_asked():
    rows, _ = blobs([150, 150])
    dataset = (rows[:, :3], np.sin(2 * rows[:, 0]) > 0), rows[:, :3]
    assert planned(*dataset).recipe.name == "frozen"
    assert planned(*dataset, backbone="mlp").recipe.name == "balanced-stoc"


@pytest.mark.slow
def test_auto_tunes_only_with_a_gpu_or_the_time_and_says_what_time_would_buy():
    data = shape_images(30, side=96), shape_images(30, side=96)[0]
    choices = [
        planned(*data, device=torch.device(kind), backbone="resnet18.a1_in1k")
        for kind in ("cpu", "cuda")
    ]
    assert [plan.recipe.name for plan in choices] == ["frozen", "tuned"]
    assert "With --minutes" in " ".join(choices[0].describe())
    for minutes, name in ((0.2, "frozen"), (600, "tuned")):
        assert planned(*data, minutes=minutes, backbone="resnet18.a1_in1k").recipe.name == name


def test_a_teacher_trains_for_longer_than_the_same_stage_alone():
    data = shape_images(300), shape_images(30)[0]
    teacher, alone = (planned(*data, name).recipe.stages[0] for name in ("pseudo", "erm"))
    assert teacher.steps > 2 * alone.steps


@pytest.mark.slow
def test_lengths_fill_a_measured_budget():
    plan = make_plan(
        "stoc", {}, read_dataset(shape_images(60), shape_images(60)[0]), CPU, minutes=2
    )
    recipe = plan.with_lengths(lambda stage: 0.01, spent=lambda: 15, fill=True).recipe
    steps = sum(stage.steps for stage in recipe.stages + recipe.baseline)
    assert 15 + 0.01 * steps + plan.closing_seconds() == pytest.approx(120, abs=1)
