import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from manual_pages import run_example
from signal_samples import long_table, waves

import acclimate
from acclimate.data.options import Reading
from acclimate.modalities.reading import read
from acclimate.modalities.series.encoders import RandomFeatures, SeriesFormat, fill_gaps
from acclimate.modalities.series.modality import Series
from acclimate.models.formats import Architecture, Views
from acclimate.models.networks.network import Network

COLUMNS = {"id_column": "unit", "time_column": "t"}
SOURCE, TARGET = waves(45), waves(30, seed=1, gain=1.5, offset=0.3)
NAN = np.nan


def read_table(frame):
    return read(frame, labelled=True, reading=Reading(**COLUMNS))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """From long tables of unequal lengths."""
    root = tmp_path_factory.mktemp("series")
    for name, (series, labels) in {"source": SOURCE, "target": TARGET}.items():
        ragged = [one[:, : 48 - 4 * (number % 4)] for number, one in enumerate(series)]
        long_table(ragged, labels).to_csv(root / f"{name}.csv", index=False)
    return acclimate.adapt(root / "source.csv", root / "target.csv", root / "run", **COLUMNS)


@pytest.mark.slow
def test_a_run_remembers_its_columns_and_takes_arrays_too(model, cli, tmp_path):
    target = model.folder.parent / "target.csv"
    assert json.loads(cli("evaluate", model.folder, target, "--json").out)["accuracy"] > 0.9
    table = model.predict(long_table(*TARGET))
    assert table["id"].tolist() == [f"u{number}" for number in range(30)]
    np.savez(tmp_path / "target.npz", series=TARGET[0])
    for given in (TARGET[0], torch.from_numpy(TARGET[0]), tmp_path / "target.npz"):
        np.testing.assert_allclose(model.predict(given)["confidence"], table["confidence"])
    checked = cli("check", target, target, "--id-column", "unit", "--time-column", "t", "--json")
    assert json.loads(checked.out)["columns"]["x"] == "channel"


def test_the_order_of_rows_and_columns_and_the_form_of_times_do_not_matter(model):
    frame = long_table(*TARGET)
    expected = model.embed(frame)
    moments = pd.Timestamp("2024-03-01 23:59:50") + pd.to_timedelta(frame["t"], "s")
    for times in (frame["t"] + 1e9, moments, moments.dt.strftime("%Y-%m-%dT%H:%M:%S.%fZ")):
        changed = frame.assign(t=times).sort_values("t", ascending=False, kind="stable")
        np.testing.assert_allclose(model.embed(changed.iloc[:, ::-1]), expected, atol=1e-4)


def test_missing_rows_are_gaps_and_uneven_times_are_evened():
    frame = pd.DataFrame({"unit": 7, "t": [0, 1, 2, 4, 5], "x": [0, 2, None, 8, 10], "label": "a"})
    np.testing.assert_array_equal(read_table(frame).content[0], [[0, 2, NAN, NAN, 8, 10]])
    times = np.array([0, 1.4, 2, 2.7, 4, 5])
    uneven = read_table(pd.DataFrame({"unit": 7, "t": times, "x": times, "label": "a"}))
    np.testing.assert_allclose(uneven.content[0][0, :5], np.arange(5) * uneven.interval, atol=1e-6)


def test_gaps_are_bridged_and_ends_held():
    series = torch.tensor([[[NAN, 1, NAN, NAN, 4, NAN, NAN], [NAN] * 7, [2, 3, 4, 5, 6, 7, NAN]]])
    filled, lengths = fill_gaps(series, torch.full((3, 1), 9.0))
    expected = [[1, 1, 2, 3, 4, 4], [9] * 6, [2, 3, 4, 5, 6, 7]]
    np.testing.assert_allclose(filled[0, :, :6], expected)
    assert lengths.item() == 6


def test_another_sampling_rate_is_resampled(model, capsys):
    series, labels = waves(30, seed=2)
    doubled = torch.nn.functional.interpolate(
        torch.from_numpy(series), 95, mode="linear", align_corners=True
    )
    features = model.embed(long_table(doubled.numpy(), labels, interval=0.25))
    assert "Resampling to the source's rate" in capsys.readouterr().err
    np.testing.assert_allclose(features, model.embed(series), atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="t"), "no 't' column.*--time-column"),
        (lambda f: f.assign(t=f["t"] // 1), "'u0'.*several rows at the time 0"),
        (lambda f: f.assign(t="soon"), "must hold numbers, dates or times, but data row 1"),
        (lambda f: f.assign(unit=f["unit"].mask(f.index == 4)), "name of each.*data row 5"),
        (lambda f: f.assign(label=f["label"].mask(f.index == 4, "b")), "'u0'.*'low', 'b'"),
        (lambda f: f.assign(label=f["label"].mask(f["unit"] == "u1")), "no label: 'u1'"),
        (lambda f: f.assign(x=f["x"].astype(str).mask(f.index == 2, "err")), "row 3 is 'err'"),
        (lambda f: f.drop(columns="y"), "lacks the source's channels 'y'"),
    ],
)
def test_a_faulty_table_is_explained(model, change, message):
    with pytest.raises(acclimate.AcclimateError, match=message):
        model.evaluate(change(long_table(*waves(3))))


def test_each_odd_series_is_named(model, capsys):
    series = list(waves(6)[0])
    series[1][:] = series[2][0] = NAN
    series[3][1, 5], series[4], series[5] = np.inf, np.tile(series[4], 9), series[5][:, :1]
    table = model.predict(series)
    assert table["id"].tolist() == [0, 2, 3, 4, 5] and table["confidence"].notna().all()
    said = capsys.readouterr().err
    for message in (
        "1 (all its values are missing)",
        "empty channel: 2 (channel 'x')",
        "infinite values: 3 (1 of 144)",
        "4 (432 steps). Using their first 192 steps",
    ):
        assert message in said
    with pytest.raises(acclimate.AcclimateError, match="48 channels, and the source's have 3"):
        model.predict(TARGET[0].transpose(0, 2, 1))
    assert "array.transpose(0, 2, 1)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["random-features", "small-cnn"])
@torch.no_grad()
def test_features_do_not_depend_on_the_rest_of_the_batch(name):
    torch.manual_seed(0)
    layout = SeriesFormat(channels=3, length=900, span=600, vectors=True)
    options = {"width": 4, "depth": 2} if name == "small-cnn" else {}
    architecture = Architecture(library="acclimate", name=name, options=options)
    encoder = Series.encoders.build(architecture, layout)
    network = Network(layout, architecture, encoder, ("a", "b")).eval()
    long, short = waves(2, steps=900)[0]
    inputs = network.to_inputs(layout.padded([short[:, :333], long]))
    torch.testing.assert_close(
        network.embed(inputs)[:1], network.embed(inputs[:1]), atol=1e-3, rtol=0
    )


@torch.no_grad()
def test_a_gain_moves_each_feature_but_the_means_by_a_constant():
    torch.manual_seed(0)
    encoder = RandomFeatures(SeriesFormat(channels=3, length=48, span=48))
    series, mask = torch.from_numpy(SOURCE[0]), torch.ones(45, 1, 48)
    before, after = (encoder(torch.cat([x, mask], 1)) for x in (series, 7 * series + 3))
    assert (after - before)[:, 3:].std(0).max() < 1e-3


def test_only_the_channels_count_as_read_if_they_are_found_by_name():
    layout = SeriesFormat(channels=2, length=8, span=8, names=("x", "y"))
    assert layout.columns_read(["patient", "Y", "x"]) == ["Y", "x"]
    assert layout.columns_read(["series"]) == ["series"]


def test_views_keep_each_series_within_its_own_length():
    layout = SeriesFormat(channels=3, length=48, span=48, vectors=True)
    inputs = torch.from_numpy(layout.padded([one[:, :20] for one in SOURCE[0]]))
    views = Views(zoom=1.1, crop_area=0.6, shift=0.1, levels=0.2, cutout=0.2, flip=True)
    torch.manual_seed(0)
    for view in layout.make_views(inputs, ["weak", "strong", "contrastive"], views):
        assert view[..., :10].isfinite().all() and view[..., 23:].isnan().all()


@pytest.mark.slow
def test_the_estimator_takes_arrays_and_lists_of_any_length():
    series = np.concatenate([SOURCE[0], TARGET[0]])
    labels = [*SOURCE[1], *[None] * 30]
    estimator = acclimate.AdaptiveClassifier().fit(series, labels)
    assert estimator.score(*TARGET) > 0.9
    ragged = [one[:, : 40 + number % 5] for number, one in enumerate(TARGET[0])]
    assert estimator.score(ragged, TARGET[1]) > 0.9
    ragged[3] = ragged[3] * NAN
    with pytest.raises(acclimate.AcclimateError, match="cannot be read: '3'"):
        estimator.predict(ragged)


@pytest.mark.slow
def test_the_exported_file_takes_any_length_and_gaps(model, tmp_path):
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["channels"]) == ["x", "y", "z"]
    for steps in (1, 31, 250):
        series = waves(2, steps=steps)[0]
        series[0, 1, 4:9] = series[1, 2] = NAN
        example = run_example("guides/series.md", tmp_path, "InferenceSession", series=series)
        np.testing.assert_allclose(example["probabilities"], model.predict_proba(series), atol=1e-3)


def test_a_channel_is_not_mistaken_for_one_in_another_case(model):
    frame = long_table(*TARGET)
    np.testing.assert_allclose(model.embed(frame.assign(X=7.0)), model.embed(frame))
    with pytest.raises(acclimate.AcclimateError, match=r"'x', 'X' of .* differ only in case"):
        acclimate.adapt(frame.assign(X=7.0), frame, **COLUMNS)
