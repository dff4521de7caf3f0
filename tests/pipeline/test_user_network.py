"""`adapt --network`: it is the baseline, it is adapted, and it comes back as it was given."""

import copy
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from network_samples import CLASSES, QUICK, OwnNet, answers, as_tensor, hazy, trained
from samples import shape_images, write_folder
from text_samples import reviews, write_encoder
from torch import nn
from torchvision import transforms

import acclimate
from acclimate import AcclimateError
from acclimate.modalities.user_network import read_network

pytestmark = pytest.mark.slow
OWN = {"classes": CLASSES, "image_size": 16, "normalise": "none", "quiet": True}


@pytest.fixture(scope="module")
def own():
    return trained(OwnNet)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("hazy") / "target", *hazy())


@pytest.fixture(scope="module")
def own_run(own, target, tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "run"
    return acclimate.adapt(None, target, out, network=own, overrides=QUICK, **OWN).folder


@pytest.fixture(scope="module")
def timm_classifier(tmp_path_factory):
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.9, "mean": (0.1, 0.2, 0.3)}
    transform = timm.data.create_transform(**settings, std=(0.5,) * 3, interpolation="bicubic")
    module = trained(lambda: timm.create_model("test_resnet", num_classes=3), transform, 12)
    module.pretrained_cfg |= settings | {"std": (0.5,) * 3, "interpolation": "bicubic"}
    folder = tmp_path_factory.mktemp("timm") / "classifier"
    timm.models.save_for_hf(module, folder, {"label_names": CLASSES}, safe_serialization=True)
    return folder


def table(run, name="predictions"):
    return pd.read_csv(run / f"{name}.csv", dtype={"label": str})


def accuracy(rows):
    return np.mean(rows["label"] == rows["id"].str.partition("/")[0])


def assert_gives(rows, probabilities, classes=CLASSES):
    assert list(rows["label"]) == [classes[place] for place in probabilities.argmax(1)]
    np.testing.assert_allclose(rows["confidence"], probabilities.max(1), atol=2e-3)


def timm_answers(folder, files):
    module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return answers(module, transform, files)


def test_a_module_is_adapted_without_its_source_and_is_never_changed(own, own_run, target):
    torch.testing.assert_close(own.state_dict(), trained(OwnNet).state_dict(), rtol=0, atol=0)
    before, after = table(own_run, "baseline_predictions"), table(own_run)
    assert_gives(before, answers(own, transforms.ToTensor(), [target / f for f in before["id"]]))
    assert accuracy(before) < 0.7 and accuracy(after) > 0.9
    summary = acclimate.load(own_run).summary
    assert (summary["verdict"], summary["delivered"]) == ("unsure", "adapted")
    assert summary["counts"]["source"] == 0 and "source_accuracy" not in summary
    assert "There is no source" in summary["assumptions"]
    assert "no source" in (own_run / "report.html").read_text()


def test_a_module_opens_without_its_code_and_goes_back_into_it(own_run, target, tmp_path):
    predictor, rows = pickle.loads(pickle.dumps(acclimate.load(own_run))), table(own_run)
    assert b"network_samples" not in pickle.dumps(predictor)
    assert list(predictor.predict(target)["label"]) == list(rows["label"])
    assert predictor.predict(hazy()[0][:1])["label"][0] == "bar"
    assert predictor.export(tmp_path / "out", format="torch") < 1e-5
    module = OwnNet()
    module.load_state_dict(torch.load(tmp_path / "out" / "model.pt", weights_only=True))
    assert_gives(rows, answers(module, transforms.ToTensor(), [target / f for f in rows["id"]]))
    assert predictor.export(tmp_path / "model.onnx") < 1e-3
    assert "16 x 16 px" in (tmp_path / "model.card.md").read_text()


def test_a_stored_module_may_not_touch_files(own_run, tmp_path):
    run = shutil.copytree(own_run, tmp_path / "run")
    saved = json.loads((path := run / "models" / "adapted" / "model.json").read_text())
    step = ["x", "aten.save.default", [1, str(tmp_path / "written")], {}]
    saved["architecture"]["options"]["steps"].insert(0, step)
    path.write_text(json.dumps(saved))
    with pytest.raises(AcclimateError, match="not supported"):
        acclimate.load(run)
    assert not (tmp_path / "written").exists()


def test_it_stays_the_baseline_through_audit_monitor_and_update(own, own_run, target, tmp_path):
    run, theirs = shutil.copytree(own_run, tmp_path / "run"), table(own_run, "baseline_predictions")
    acclimate.audit(run, size=45)
    labels = pd.DataFrame({"id": theirs["id"], "label": theirs["id"].str.partition("/")[0]})
    audit = acclimate.audit(run, labels=labels)
    assert audit["verdict"] == "helped"
    assert audit["accuracies"]["baseline"]["accuracy"] == pytest.approx(accuracy(theirs))
    images, truth = shape_images(45, seed=2)
    assert acclimate.monitor(run, images, quiet=True)["own_model"]["disagreement"] >= 0

    taught = acclimate.update(run, tmp_path / "taught", quiet=True)
    assert table(taught.folder, "baseline_predictions").equals(theirs)
    moved = acclimate.update(taught, tmp_path / "moved", target=images, quiet=True)
    assert moved.summary["own_network"] == "OwnNet"
    assert np.mean(table(moved.folder)["label"] == truth) > 0.9
    with torch.no_grad():
        assert_gives(
            table(moved.folder, "baseline_predictions"), own(as_tensor(images)).exp().numpy()
        )
    for predictor in (taught, moved):
        assert predictor.export(tmp_path / f"{predictor.folder.name}-out", format="torch") < 1e-5


def test_a_timm_folder_comes_back_as_one(
    timm_classifier, timm_folder, folders, target, cli, tmp_path
):
    run, out = tmp_path / "run", tmp_path / "out"
    options = "--network", timm_classifier, f"--set=teacher={timm_folder}", "--set=steps=3"
    cli("adapt", folders[0], target, *options, "--out", run, ok=True)
    cli("export", run, "--format", "torch", "--model", "adapted", "--out", out, ok=True)
    files = [target / name for name in table(run)["id"]]
    assert_gives(table(run, "baseline_predictions"), timm_answers(timm_classifier, files))
    assert_gives(table(run, "adapted_predictions"), timm_answers(out, files))
    assert "already holds this run" in cli("adapt", folders[0], target, *options, "--out", run).err
    cli("export", run, "--format", "torch", "--out", out).refused("not a new or empty folder")


@pytest.mark.parametrize("recipe", ["batch-norm", "shot", "tent"])
def test_the_published_methods_run_alone_and_keep_the_head(recipe, own, target, tmp_path):
    predictor = acclimate.adapt(target, network=own, recipe=recipe, **OWN)
    assert accuracy(table(predictor.folder)) > 0.8
    predictor.export(tmp_path / "out", format="torch")
    weights = torch.load(tmp_path / "out" / "model.pt", weights_only=True)
    is_same = {name: torch.equal(one, own.state_dict()[name]) for name, one in weights.items()}
    assert is_same["out.weight"] and not is_same["body.1.running_mean"]
    assert is_same["body.0.weight"] == (recipe != "shot")
    assert is_same["body.1.weight"] == (recipe == "batch-norm")


def test_a_wrapped_state_dict_comes_back_in_its_wrapping(timm_classifier, target, tmp_path):
    weights = safetensors.torch.load_file(timm_classifier / "model.safetensors")
    wrapped = {"epoch": 3, "state_dict": {f"module.{name}": weights[name] for name in weights}}
    torch.save(wrapped, file := tmp_path / "best.pth")
    options = OWN | {"backbone": "test_resnet", "recipe": "batch-norm"}
    acclimate.adapt(target, network=file, **options).export(tmp_path / "out", format="torch")
    back = torch.load(tmp_path / "out" / "best.pth", weights_only=True)
    assert back["state_dict"].keys() == wrapped["state_dict"].keys()


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_network_without_a_last_linear_layer_or_with_one_logit(outputs, target, tmp_path):
    torch.manual_seed(0)
    ending = [nn.Flatten(), nn.Linear(4, 1)] if outputs == 1 else [nn.Conv2d(4, 2, 1), nn.Flatten()]
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), *ending)
    options = OWN | {"classes": "no,yes", "overrides": QUICK}
    predictor = acclimate.adapt(target, network=module, **options)
    acclimate.load(predictor, "adapted").export(tmp_path / "out", format="torch")
    module.load_state_dict(torch.load(tmp_path / "out" / "model.pt", weights_only=True))
    logits = module(as_tensor(hazy()[0])).detach()
    chances = logits[:, 0].sigmoid() if outputs == 1 else logits.softmax(1)[:, 1]
    found = acclimate.load(predictor, "adapted").predict_proba(hazy()[0])[:, 1]
    np.testing.assert_allclose(found, chances, atol=1e-4)


def test_a_text_classifier_of_transformers_comes_back_as_one(tmp_path):
    base, folder = write_encoder(tmp_path / "base"), tmp_path / "classifier"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(base / "tokenizer.json"), pad_token="[PAD]"
    )
    classes, texts = ["sad", "glad"], reviews(topic=1).drop(columns="label").assign(stars=3)
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(base, id2label=dict(enumerate(classes))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    overrides = {"teacher": str(base), "steps": 3}
    run = acclimate.adapt(texts, out=tmp_path / "run", network=folder, overrides=overrides).folder
    acclimate.load(run, "adapted").export(tmp_path / "out", format="torch")
    for name, saved in (("baseline", folder), ("adapted", tmp_path / "out")):
        read = transformers.AutoTokenizer.from_pretrained(saved)
        inputs = read(list(texts["text"]), padding=True, return_tensors="pt")
        chances = kind.from_pretrained(saved)(**inputs).logits.softmax(1).detach().numpy()
        found = acclimate.load(run, name).predict_proba(texts)
        np.testing.assert_allclose(found, chances, atol=1e-4)
        assert_gives(table(run, f"{name}_predictions"), found, classes)
    assert acclimate.load(run).export(tmp_path / "text.onnx") < 1e-3


def test_an_image_classifier_of_transformers_comes_back_as_one(target, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
    config = transformers.ViTConfig(image_size=16, id2label=dict(enumerate(CLASSES)), **sizes)
    torch.manual_seed(0)
    module = transformers.ViTForImageClassification(config)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    options = {"transform": processor, "overrides": QUICK, "quiet": True}
    run = acclimate.adapt(target, out=tmp_path / "run", network=module, **options).folder
    acclimate.load(run, "adapted").export(out := tmp_path / "out", format="torch")
    again = acclimate.adapt(target, network=out, recipe="batch-norm", quiet=True)
    rows, files = table(run, "adapted_predictions"), [target / f for f in table(run)["id"]]
    assert_gives(table(again.folder), acclimate.load(run, "adapted").predict_proba(target))
    again = acclimate.adapt(
        target, network=out, recipe="batch-norm", classes="a,b,c", normalise="none"
    )
    assert "nothing in it to change" in again.summary["choice"]
    again.export(renamed := tmp_path / "renamed", format="torch")
    best = [
        one[0]
        for one in transformers.pipeline("image-classification", str(renamed))(
            list(map(str, files))
        )
    ]
    assert [one["label"] for one in best] == list(table(again.folder)["label"])
    np.testing.assert_allclose(
        [one["score"] for one in best], table(again.folder)["confidence"], atol=1e-4
    )
    back = transformers.AutoModelForImageClassification.from_pretrained(out)
    assert_gives(rows, answers(back, lambda one: processor(one)["pixel_values"][0], files))


def test_too_few_items_leave_the_network_as_it_is(own):
    predictor = acclimate.adapt(hazy(9)[0], network=own, overrides=QUICK, **OWN)
    assert predictor.summary["delivered"] == "baseline"
    assert "too few items" in predictor.summary["choice"]


def test_without_a_pretrained_encoder_it_warns_and_goes_on(own, target, capsys):
    predictor = acclimate.adapt(target, network=own, overrides={"steps": 3}, **OWN)
    assert "without a pretrained encoder" in capsys.readouterr().err
    assert accuracy(table(predictor.folder)) > 0.9


class Returning(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.inner, self.finish = OwnNet(), finish

    def forward(self, images):
        return self.finish(self.inner(images))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": None}, "does not name its classes"),
        ({"classes": "a,b"}, "has 3 outputs, but 2 classes"),
        ({"classes": "a,b,a"}, "a name of its own"),
        ({"normalise": None}, "Give --normalise"),
        ({"image_size": None}, "Give --image-size"),
        ({"normalise": "1,2/3"}, "--normalise takes"),
        ({"image_size": 32}, "cannot take a batch of shape"),
        ({"backbone": "resnet18"}, "leave --backbone out"),
        ({"recipe": "frozen"}, "a head that your network does not have"),
        ({"recipe": "st"}, "needs a labelled SOURCE"),
        ({"unknown": True}, "--unknown cannot be used with --network"),
        ({"network": None}, "--classes describes a --network"),
        ({"network": 3}, "takes a path"),
        ({"network": ""}, "There is no folder ''"),
        ({"network": "gone.pt"}, "gone.pt does not exist"),
        ({"network": Returning(lambda x: (x, x))}, "returns a tuple"),
        ({"network": Returning(lambda x: x.argmax(1))}, r"returns a tensor of shape \(3,\)"),
        ({"network": Returning(torch.exp)}, "returns probabilities"),
        (
            {"network": nn.Sequential(nn.Conv2d(3, 3, 16), nn.Flatten(), nn.Softmax(1))},
            "returns probabilities",
        ),
        ({"network": Returning(lambda x: x if x.sum() > 0 else -x)}, "cannot follow it"),
    ],
)
def test_a_mistake_is_refused_before_any_work(changes, message, own, target, tmp_path):
    with pytest.raises(AcclimateError, match=message):
        acclimate.adapt(target, out=tmp_path / "run", **{"network": own} | OWN | changes)
    assert not (tmp_path / "run").exists()


def test_a_network_that_fails_on_its_source_is_stopped(own, folders, target, tmp_path):
    def refused(message, **changes):
        with pytest.raises(AcclimateError, match=message):
            options = {"network": own, "overrides": QUICK} | OWN | changes
            acclimate.adapt(folders[0], target, tmp_path / "run", **options)
        assert not (tmp_path / "run").exists()

    refused("100% with --classes pillar,bar,box", classes=sorted(CLASSES))
    refused("where guessing gives 33%.*--normalise", normalise="40/1")
    refused("the source has the 3 classes", classes="a,b,c")


def test_a_file_that_is_not_its_architectures_weights_is_refused(
    own, timm_classifier, target, cli, tmp_path
):
    def adapt(file, *options, classes="a,b,c"):
        described = "--classes", classes, "--image-size", 32, "--normalise", "half"
        return cli(
            "adapt", target, "--network", file, *described, *options, "--out", tmp_path / "r"
        )

    file = timm_classifier / "model.safetensors"
    adapt(file).refused("--backbone resnet18")
    adapt(file, "--backbone", "test_vit").refused("does not fit the architecture test_vit")
    adapt(file, "--backbone", "test_resnet", classes="a,b").refused("3 outputs, but 2 classes")
    torch.save(copy.deepcopy(own), whole := tmp_path / "whole.pt")
    adapt(whole, "--backbone", "test_resnet").refused("never loaded", "state_dict()")
    cli("adapt", target, target, "--recipe=network", "--out", tmp_path / "r").refused("--network")


def test_only_a_users_network_is_exported_for_torch(table_run, cli, tmp_path):
    cli("export", table_run, "--format", "torch", "--out", tmp_path / "out").refused("--network")


def test_options_that_override_a_config_go_into_the_exported_one(timm_classifier, target, tmp_path):
    options = {"classes": "a,b,c", "image_size": 16, "normalise": "imagenet", "quiet": True}
    options |= {"network": timm_classifier, "recipe": "batch-norm", "out": tmp_path / "run"}
    predictor = acclimate.adapt(target, **options)
    predictor.export(out := tmp_path / "out", format="torch")
    rows = table(predictor.folder)
    names = json.loads((out / "config.json").read_text())["label_names"]
    assert_gives(rows, timm_answers(out, [target / name for name in rows["id"]]), names)
    with pytest.raises(AcclimateError, match="other settings"):
        acclimate.adapt(target, **options | {"normalise": "half"})


def test_a_wrapped_module_whose_head_has_two_names_comes_back_whole(own, target, tmp_path):
    module = copy.deepcopy(own)
    module.classifier = module.out
    predictor = acclimate.adapt(target, network=nn.DataParallel(module), overrides=QUICK, **OWN)
    predictor.export(tmp_path / "out", format="torch")
    weights = torch.load(tmp_path / "out" / "model.pt", weights_only=True)
    nn.DataParallel(module).load_state_dict(weights)
    rows = table(predictor.folder)
    assert_gives(rows, answers(module, transforms.ToTensor(), [target / f for f in rows["id"]]))


def test_the_head_does_not_share_the_modules_memory(own):
    """Starting several processes moves that memory."""
    model = read_network(own, None, CLASSES, 16, "none").model
    model.encoder.network.encoder.network.out.weight.zero_()
    assert model.head.weight.any()


def test_a_data_sets_own_transform_is_applied_once(own):
    class Photos(torch.utils.data.Dataset):
        transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

        def __len__(self):
            return 9

        def __getitem__(self, place):
            return self.transform(transforms.ToPILImage()(hazy(9)[0][place])), 0

    options = {"classes": CLASSES, "image_size": 16, "overrides": QUICK, "quiet": True}
    predictor = acclimate.adapt(Photos(), network=own, transform=Photos.transform, **options)
    wanted = own(torch.stack([Photos()[place][0] for place in range(9)])).exp().detach().numpy()
    assert_gives(table(predictor.folder), wanted)


def test_stated_shares_are_a_reason_to_adapt_without_a_visible_shift(own, timm_folder):
    def choice(**options):
        keys = QUICK | {"teacher": str(timm_folder), "steps": 3}
        inputs = shape_images(90), shape_images(60, 1)[0]
        return acclimate.adapt(*inputs, network=own, overrides=keys, **OWN | options).summary[
            "choice"
        ]

    assert "no shift to adapt to" in choice()
    assert "no shift to adapt to" not in choice(target_shares=dict.fromkeys(CLASSES, 1))


def test_a_state_dict_of_torchvision_goes_back_into_its_architecture(target, tmp_path):
    torch.manual_seed(0)
    module = torchvision.models.squeezenet1_1(num_classes=3)
    torch.save(module.state_dict(), file := tmp_path / "best.pt")
    options = OWN | {"backbone": "torchvision/squeezenet1_1", "image_size": 32}
    predictor = acclimate.adapt(target, network=file, overrides=QUICK, **options)
    predictor.export(tmp_path / "out", format="torch")
    module.load_state_dict(torch.load(tmp_path / "out" / "best.pt", weights_only=True))
    rows, resized = table(predictor.folder), transforms.Resize(32)
    transform = transforms.Compose([resized, transforms.ToTensor()])
    chances = answers(module, transform, [target / file for file in rows["id"]])
    np.testing.assert_allclose(rows["confidence"], chances.max(1), atol=2e-3)


def test_numbered_labels_are_the_places_of_the_networks_classes(own, target):
    images, labels = shape_images(48)
    source = images, [CLASSES.index(label) for label in labels]
    predictor = acclimate.adapt(source, target, network=own, overrides=QUICK, **OWN)
    assert list(predictor.classes) == CLASSES and accuracy(table(predictor.folder)) > 0.9
