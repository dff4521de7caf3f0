"""Pretrained encoders arrive whole or not at all, whichever release, hub or GPU is at hand."""

import errno
import json
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from samples import shape_images
from signal_samples import write_clips, write_whisper
from text_samples import TINY_BERT, reviews, write_encoder

import acclimate
from acclimate.errors import AcclimateError
from acclimate.modalities.sound import modality as sound_defaults
from acclimate.modalities.text import modality as text_defaults
from acclimate.modalities.text import sentences
from acclimate.models.networks import hardware, hub
from acclimate.models.networks import openvino as openvino_graph
from acclimate.models.networks.network import save_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = sorted(FIXTURES.glob("transformers-*/*"))
"""Saved by ac9d561 under those releases of transformers, and cut down to what predicting reads."""


@pytest.mark.parametrize("run", STORED, ids=lambda run: f"{run.parent.name}-{run.name}")
@pytest.mark.slow
def test_a_run_opens_under_another_release_of_transformers(run, tmp_path):
    target = reviews(12, 1)[["text"]] if run.name == "bert" else shape_images(12, 1)[0]
    predictions = acclimate.load(shutil.copytree(run, tmp_path / "run")).predict(target)
    saved = pd.read_csv(run / "predictions.csv")
    pd.testing.assert_frame_equal(predictions, saved, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("family", ["dinov2", "giant", "vit", "clip", "swin"])
def test_newer_names_are_taken_back_to_those_of_the_older_release(family):
    def stored(release):
        (folder,) = (FIXTURES / f"transformers-{release}" / family / "models").iterdir()
        weights = {
            key.removeprefix("encoder.network."): value
            for key, value in load_file(folder / "weights.safetensors").items()
            if key.startswith("encoder.") and not key.endswith("_index")
        }
        return weights, json.loads((folder / "model.json").read_text())["architecture"]["options"]

    newer, config = stored("5.27")
    published = hub._as_published(newer, config["model_type"])
    shapes = [{key: one[key].shape for key in one} for one in (published, stored("4.56")[0])]
    assert shapes[0] == shapes[1]


def test_a_stored_weight_under_an_unknown_name_is_not_left_random(tmp_path):
    run = shutil.copytree(FIXTURES / "transformers-4.56/dinov2", tmp_path / "run")
    (file,) = run.rglob("weights.safetensors")
    weights = {key.replace(".query.", ".quest."): value for key, value in load_file(file).items()}
    save_tensors(file, weights, {})
    with pytest.raises(AcclimateError, match=r"quest.*release of transformers"):
        acclimate.load(run)


def on_reviews(backbone, **overrides):
    overrides |= {"tfidf_width": 0}
    return acclimate.adapt(reviews(20), recipe="reference", backbone=backbone, overrides=overrides)


def test_a_text_encoder_whose_weights_have_other_names_is_refused(tmp_path):
    file = write_encoder(tmp_path) / "model.safetensors"
    weights = {f"_orig_mod.{key}": value.clone() for key, value in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(AcclimateError, match=r"left random.*'_orig_mod\."):
        on_reviews(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("file", "key"), sentences.STATED_LENGTHS.items())
def test_a_text_is_cut_at_the_stated_length_unless_more_is_asked_for(file, key, tmp_path):
    (write_encoder(tmp_path) / file).write_text(json.dumps({key: 5}))
    texts = ["a fine book", "a fine book was awful"]
    for asked, are_alike in (({}, True), ({"max_tokens": 20}, False)):
        short, long = on_reviews(tmp_path, **asked).embed(texts)
        assert (abs(short - long).max() < 1e-5) == are_alike


@torch.no_grad()
def test_an_encoder_that_scales_its_token_vectors_gives_its_own_features(tmp_path):
    write_encoder(tmp_path)
    sizes = TINY_BERT | {"head_dim": 8, "num_key_value_heads": 1, "initializer_range": 0.3}
    original = transformers.Gemma3TextModel(transformers.Gemma3TextConfig(vocab_size=60, **sizes))
    original.save_pretrained(tmp_path)
    described = sentences.describe(str(tmp_path)).model
    rebuilt = sentences.build(str(tmp_path), described).eval()
    rebuilt.load_state_dict(sentences.load_pretrained(str(tmp_path), described)[0].state_dict())
    states = original.eval()(torch.tensor([[2, 20, 30, 3]])).last_hidden_state
    expected = torch.nn.functional.normalize(states.mean(1))
    torch.testing.assert_close(rebuilt(torch.tensor([[21, 31]])), expected, atol=3e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "sound"])
def test_offline_with_only_the_small_files_cached_falls_back(kind, tmp_path, monkeypatch, capsys):
    name, write, fallback = {
        "text": (text_defaults.ENGLISH_ENCODER, write_encoder, "tf-idf"),
        "sound": (sound_defaults.BACKBONES[1], write_whisper, "log-mel"),
    }[kind]
    repository, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "a" * 40
    (repository / "snapshots").mkdir(parents=True)
    folder = write(repository / "snapshots" / commit)
    (folder / "model.safetensors").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    source = reviews(20) if kind == "text" else write_clips(tmp_path / "clips", 9)
    run = acclimate.adapt(source, recipe="reference")
    assert f'backbone = "{fallback}"' in (run.folder / "recipe.toml").read_text()
    assert "HF_HUB_OFFLINE forbids" in capsys.readouterr().err


def test_the_size_of_a_download_is_stated_before_it_starts(tmp_path, monkeypatch, capsys):
    def download(repository, file, revision):
        print("downloading", file, file=sys.stderr)
        return str(tmp_path / "commit" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda _: SimpleNamespace(size=8.1e8)
    )
    hub.snapshot("owner/model", ["config.json", hub.WEIGHTS])
    assert capsys.readouterr().err.splitlines() == [
        "downloading config.json",
        "Downloading owner/model (810 MB). This happens only once.",
        "downloading model.safetensors",
    ]


def refusal(kind, status):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    return getattr(huggingface_hub.errors, kind)("refused", response=response)


@pytest.mark.parametrize(
    ("error", "token", "advice"),
    [
        (refusal("GatedRepoError", 403), "", "accept its terms.*HF_TOKEN"),
        (refusal("HfHubHTTPError", 429), "", "limiting requests.*HF_TOKEN"),
        (refusal("HfHubHTTPError", 401), "hf_expired", "refused your token"),
        (refusal("RepositoryNotFoundError", 401), "", "Check the name. If the model is private"),
        (refusal("HfHubHTTPError", 403), "hf_narrow", "forbidden"),
        (PermissionError(errno.EACCES, "Permission denied", "hub"), "", "written .Permission"),
        (OSError(errno.ENOSPC, "No space left"), "", "written .No space left.*HF_HUB_CACHE"),
        (ConnectionRefusedError(errno.ECONNREFUSED, "refused"), "", "the network"),
    ],
)
def test_a_failed_download_names_its_cause(error, token, advice, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: token)
    with pytest.raises(AcclimateError, match=advice):
        hub.with_weights("owner/model")


@pytest.mark.parametrize("name", ["./encodr", "/no/such/encoder", "a/b/c", "models/encodr"])
def test_a_mistyped_folder_is_called_one(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(AcclimateError, match="There is no folder"):
        hub.with_weights(name)


def test_a_gpu_without_kernels_is_passed_over_unless_it_is_named(monkeypatch, capsys):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "ones", launch)
    monkeypatch.setattr(hardware, "_cuda_fault", hardware._cuda_fault.__wrapped__)
    monkeypatch.delenv("ACCLIMATE_DEVICE")
    assert hardware.pick_device().type == hardware.pick_device().type == "cpu"
    assert capsys.readouterr().err.count("no kernel image") == 1
    monkeypatch.setenv("ACCLIMATE_DEVICE", "cuda")
    with pytest.raises(AcclimateError, match=r"no kernel image.*ACCLIMATE_DEVICE=cpu"):
        hardware.pick_device()


def test_threads_hand_arrays_to_openvino_in_turn_and_compute_together():
    """benchmarks/first_call.py shows the hang itself, which takes many processes."""
    held = {}

    def step(name, result=None):
        return lambda *_: held.update({name: openvino_graph._ARRAYS_CROSSING.locked()}) or result

    output = step("read", SimpleNamespace(data=[1]))
    request = SimpleNamespace(
        start_async=step("start"), wait=step("wait"), get_output_tensor=output
    )
    compiled = object.__new__(openvino_graph.Compiled)
    compiled.network = SimpleNamespace(create_infer_request=lambda: request)
    compiled._each_thread = threading.local()
    compiled([torch.zeros(1)])
    assert held == {"start": True, "wait": False, "read": True}
