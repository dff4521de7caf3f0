"""A predictor inside another program: a dict in, many threads, and pickle."""

import gc
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest

import acclimate


@pytest.mark.slow
def test_dicts_from_many_threads_get_what_their_table_gets(clinic, rows):
    records = rows[:60].to_dict("records")
    with ThreadPoolExecutor(8) as threads:
        each = list(threads.map(lambda row: clinic.predict(row, max_error=0.1), records))
    together = clinic.predict(rows[:60], max_error=0.1)
    pd.testing.assert_frame_equal(pd.concat(each, ignore_index=True), together, check_dtype=False)
    np.testing.assert_allclose(clinic.predict_proba(records[0]), clinic.predict_proba(records[:1]))
    with pytest.raises(acclimate.AcclimateError, match="missing from the dict: 'dose'"):
        clinic.predict({"age": 70, "ward": "north"})


def test_a_pickle_predicts_without_its_folder(clinic, rows, tmp_path):
    classifier = acclimate.load(shutil.copytree(clinic.folder, tmp_path / "run"))
    expected = classifier.predict(rows, flag_share=0.1)
    joblib.dump(classifier, tmp_path / "saved")
    shutil.rmtree(classifier.folder)
    again = joblib.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(again.predict(rows, flag_share=0.1), expected)
    assert again.summary == clinic.summary


def test_a_pickle_takes_a_temporary_run_along(doses, rows):
    again = pickle.loads(pickle.dumps(doses))
    pd.testing.assert_frame_equal(again.predict(rows), doses.predict(rows))
    assert (folder := again.folder) != doses.folder and (folder / "report.html").exists()
    del again
    gc.collect(1)
    assert not folder.exists() and doses.folder.exists()


def test_a_number_is_still_predicted_when_classes_take_its_folder(doses, clinic, rows, tmp_path):
    predictor = acclimate.load(run := shutil.copytree(doses.folder, tmp_path / "run"))
    expected = predictor.predict(rows)
    shutil.rmtree(run)
    shutil.copytree(clinic.folder, run)
    pd.testing.assert_frame_equal(predictor.predict(rows), expected)


def test_a_pickle_keeps_its_scale_when_another_run_takes_its_folder(doses, target, rows, tmp_path):
    predictor = acclimate.load(run := shutil.copytree(doses.folder, tmp_path / "run"))
    expected, saved = predictor.predict(rows), pickle.dumps(predictor)
    shutil.rmtree(run)
    source = target[:40].assign(label=lambda rows: 1000.5 * rows["age"])
    acclimate.adapt(source, out=run, id_column="patient", task="regression", quiet=True)
    pd.testing.assert_frame_equal(pickle.loads(saved).predict(rows), expected)
