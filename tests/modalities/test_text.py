"""Text: its input forms, its encoders, free text beside other columns, and export."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from manual_pages import run_example
from samples import TINY, blob_tables
from sklearn.feature_extraction.text import TfidfVectorizer
from text_samples import reviews, write_encoder, write_reviews

import acclimate
from acclimate.modalities.reading import read, read_dataset
from acclimate.modalities.text import modality as defaults
from acclimate.modalities.text import reader as languages
from acclimate.modalities.text import sentences
from acclimate.modalities.text.encoders import TfIdf, make_view
from acclimate.modalities.text.reader import free_text_columns
from acclimate.models.formats import Views
from acclimate.pipeline.job import Job
from acclimate.report.html import cards

SOURCE, TARGET = reviews(), reviews(topic=1)
NARROW = {"tfidf_width": 32}
OFFLINE = NARROW | {"backbone": "tf-idf"}
GERMAN = [
    f"{start} {end}"
    for start in ("Wie wird das Wetter", "Bitte weck mich nicht", "Spiel etwas ruhige Musik")
    for end in ("morgen früh zu Hause", "heute nach dem Essen", "vor der langen Reise")
]


def adapt(source=SOURCE, target=TARGET, **options):
    return acclimate.adapt(source, target, **{"overrides": OFFLINE, "quiet": True} | options)


def plan(source=SOURCE, target=TARGET, minutes=None, **keys):
    return Job(read_dataset(source, target), overrides=keys, minutes=minutes).plan()


def write_files(folder, frame):
    for number, (text, label) in enumerate(frame.to_numpy()):
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"{number:03}.txt").write_text(text + "\r\n", "utf-8-sig")
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoders") / "e5-tiny")


@pytest.fixture(scope="module")
def offline_run():
    return adapt()


@pytest.fixture(scope="module")
def encoder_run(encoder, tmp_path_factory):
    """Its encoder's folder is gone, as on the machine that a run is shipped to."""
    root = tmp_path_factory.mktemp("text")
    copy = shutil.copytree(encoder, root / encoder.name)
    adapt(*write_reviews(root), out=root / "run", backbone=copy, overrides=NARROW)
    shutil.rmtree(copy)
    return acclimate.load(root / "run")


@pytest.fixture
def default_encoders(encoder, monkeypatch):
    monkeypatch.setattr(defaults, "ENGLISH_ENCODER", str(encoder))
    monkeypatch.setattr(defaults, "MULTILINGUAL_ENCODER", f"{encoder}/")


@pytest.mark.slow
def test_a_table_of_text_and_label_needs_no_flag(offline_run, encoder_run):
    for run in (offline_run, encoder_run):
        assert run.evaluate(TARGET)["accuracy"] > 0.9


def test_every_form_of_a_text_gives_the_same_prediction(offline_run, tmp_path):
    frame = TARGET.sort_values("label", kind="stable")
    expected, texts = offline_run.predict_proba(frame), frame["text"].tolist()
    folder = write_files(tmp_path / "files", frame)
    paths = sorted(str(path.relative_to(tmp_path)) for path in folder.glob("*/*"))
    pd.DataFrame({"path": paths}).to_csv(tmp_path / "list.csv", index=False)
    renamed, wider = frame.rename(columns={"text": "review"}), frame.assign(stars=3)
    for form in (texts, np.array(texts), folder, tmp_path / "list.csv", renamed, wider):
        np.testing.assert_allclose(offline_run.predict_proba(form), expected, atol=1e-5)


@pytest.mark.slow
def test_folders_adapt_to_a_table_and_bad_files_are_named(tmp_path, capsys):
    folder = write_files(tmp_path, SOURCE)
    (folder / "bad" / "blank.txt").write_text(" \n")
    (folder / "bad" / "binary.txt").write_bytes(bytes(range(256)))
    run = adapt(folder, TARGET.assign(stars=3))
    assert run.evaluate(TARGET)["accuracy"] > 0.9
    assert "blank.txt (it is empty)" in capsys.readouterr().err
    assert run.summary["skipped"][str(folder)]["bad/binary.txt"] == "it is not text"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_files_are_read_in_the_encodings_that_editors_save(encoding, tmp_path, capsys):
    text = "Le café était très bon, et la crème brûlée aussi."
    (tmp_path / "note.txt").write_text(text, encoding)
    assert cards(read(tmp_path, labelled=False), [0]) == [{"text": text}]
    assert ("a guess" in capsys.readouterr().err) == (encoding == "cp1252")


def test_an_empty_text_is_named_and_keeps_its_row(encoder_run, capsys):
    texts = ["great", " ", None, "half a pair \ud83d", "awful " * 100_000]
    predictions = encoder_run.predict(texts)
    assert predictions["label"][[0, 4]].tolist() == ["good", "bad"]
    assert re.search(r"2 of 5 texts .* empty: ids '1', '2'", capsys.readouterr().err)
    with pytest.raises(acclimate.AcclimateError, match=r"Every text .* is empty"):
        encoder_run.predict(["", ""])


def test_the_embedding_is_the_librarys_own_with_prompt_and_cut(encoder, encoder_run):
    from tokenizers import Tokenizer
    from transformers import AutoModel

    tokenizer = Tokenizer.from_file(str(encoder / "tokenizer.json"))
    tokenizer.enable_truncation(38)
    network, texts = AutoModel.from_pretrained(encoder), ["fine", "a dull book " * 30]
    for text, features in zip(texts, encoder_run.embed(texts), strict=True):
        states = network(torch.tensor([tokenizer.encode(f"query: {text}").ids]))[0].detach()
        expected = 4 * torch.nn.functional.normalize(states.mean(1))[0]
        np.testing.assert_allclose(features[:16], expected, atol=2e-3)


@pytest.mark.slow
def test_a_new_target_does_not_embed_the_source_again(encoder, encoder_run, monkeypatch):
    widths, forward = [], sentences.SentenceEncoder.forward

    def counted(self, tokens):
        widths.append(tokens.shape[1])
        return forward(self, tokens)

    monkeypatch.setattr(sentences.SentenceEncoder, "forward", counted)
    adapt(SOURCE, TARGET[:30], backbone=encoder, overrides={"tfidf_width": 8})
    assert set(widths) == {1}  # Only the blank row that tells a new model its width.


def test_tfidf_keeps_the_angles_of_scikit_learns():
    texts = [np.random.default_rng(n).integers(1, 9, 5 + n) for n in range(12)]
    module = TfIdf(16)
    module.fit(texts)
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, texts)), True)
    ours = module(padded).numpy()
    peer = TfidfVectorizer(token_pattern=r"\d", ngram_range=(1, 2), binary=True, min_df=2)
    theirs = peer.fit_transform([" ".join(map(str, text)) for text in texts]).toarray()
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=1e-4)


@pytest.mark.parametrize("view", ["weak", "strong", "contrastive", "local"])
def test_views_keep_some_words_in_order_and_close_the_gaps(view):
    tokens = torch.arange(1.0, 21).repeat(40, 1) * (torch.arange(20) <= torch.arange(40)[:, None])
    torch.manual_seed(0)
    made = make_view(tokens, view, Views(swap=0))
    assert (made[:, 0] > 0).all() and (made != tokens).any()
    assert ((made[:, 1:] == 0) | ((made[:, :-1] > 0) & (made.diff() > 0))).all()


def test_however_short_the_time_two_thousand_source_texts_are_embedded(encoder):
    source = SOURCE.sample(2500, replace=True, random_state=0).reset_index(drop=True)
    source["text"] += " " + source.index.astype(str)
    assert plan(source, minutes=1e-6, backbone=str(encoder)).recipe.source_limit == 2000


def test_languages_are_told_apart_and_topics_are_not():
    assert languages.is_english(SOURCE["text"]) and not languages.is_english(GERMAN)
    assert not languages.is_english([*SOURCE["text"][:18], *GERMAN])
    assert languages.share_words(SOURCE["text"], TARGET["text"])
    assert not languages.share_words(SOURCE["text"], GERMAN)


def test_auto_chooses_the_encoder_by_language(default_encoders):
    german = (GERMAN, np.arange(9) // 3)
    chosen = [plan(*pair).recipe for pair in ((SOURCE, TARGET), (SOURCE, GERMAN), (german, GERMAN))]
    assert [(recipe.backbone, bool(recipe.tfidf_width)) for recipe in chosen] == [
        (defaults.ENGLISH_ENCODER, True),
        (defaults.MULTILINGUAL_ENCODER, False),
        (defaults.MULTILINGUAL_ENCODER, True),
    ]


def test_the_larger_encoder_is_used_only_where_it_fits(default_encoders, encoder, monkeypatch):
    monkeypatch.setattr(defaults, "LARGER_ENCODER", f"{encoder}/.")
    assert plan().recipe.backbone == defaults.LARGER_ENCODER
    monkeypatch.setattr(defaults, "LENGTH_SHARE_OF_BUDGET", 0)
    assert plan().recipe.backbone == defaults.ENGLISH_ENCODER


def test_the_plan_says_that_long_texts_are_cut(default_encoders):
    long = TARGET.assign(text=(TARGET["text"] + " ") * 200)
    said = " ".join(plan(target=long).reasons)
    assert "first 34 tokens, and about 50%" in said and "first 1,024 tokens" in said
    assert "cut" not in " ".join(plan().reasons)


def test_without_the_extra_tfidf_serves_and_the_command_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sentences, "has", lambda extra: False)
    assert plan().recipe.backbone == "tf-idf"
    assert 'pip install "acclimate[text]"' in capsys.readouterr().err
    with pytest.raises(acclimate.AcclimateError, match=r"acclimate\[text\]"):
        plan(backbone="owner/encoder")
    plan(target=GERMAN)
    assert "TF-IDF then gives poor results" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sentence_encoder_can_be_fine_tuned(encoder, encoder_run):
    keys = NARROW | {"batch_size": 8, "steps": 3}
    tuned = adapt(recipe="st", backbone=encoder, overrides=keys)
    before, after = (run.embed(["great"])[0, :16] for run in (encoder_run, tuned))
    assert 0 < np.abs(after - before).max() < 0.5


@pytest.mark.slow
def test_compare_runs_on_text(tmp_path):
    results = acclimate.compare(
        SOURCE, TARGET, TARGET, tmp_path, seeds=1, overrides=TINY | NARROW, quiet=True
    )
    assert len(results) == 4


def test_only_free_text_is_taken_for_it():
    frame = SOURCE.rename(columns={"text": "body"}).assign(
        status=np.resize(["married with two children", "never married at all"], 60),
        name=[f"Ann Lee{n}" for n in range(60)],
        link=[f"https://example.org/a/b/{n}" for n in range(60)],
        day=[f"{n % 28 + 1} March {2000 + n}" for n in range(60)],
        chinese=[f"这个产品的质量很好{n}" for n in range(60)],
    )
    assert free_text_columns(frame) == ["body", "chinese"]


def test_remarks_that_say_nothing_leave_a_table_a_table(capsys):
    table = blob_tables()[0]
    table["remark"] = reviews(len(table))["text"]
    assert read(table, labelled=True).kind == "table"
    assert "say nothing about the class: 'remark'" in capsys.readouterr().err


def with_prices(frame):
    """Half of the class is in the text, and half in a number."""
    dear = np.arange(len(frame)) // 2 % 2
    prices = 1000 + 50.0 * dear + np.random.default_rng(0).normal(0, 5, len(frame))
    labels = frame["label"] + np.where(dear, " dear", " cheap")
    return pd.DataFrame({"review": frame["text"], "price": prices, "label": labels})


@pytest.fixture(scope="module")
def joined_run():
    return adapt(with_prices(SOURCE), with_prices(TARGET))


@pytest.mark.slow
def test_text_is_joined_to_the_other_columns(joined_run):
    target = with_prices(TARGET)
    assert joined_run.evaluate(target)["accuracy"] > 0.8  # Either alone gives a half.
    with pytest.raises(acclimate.AcclimateError, match="needs the columns 'price'"):
        joined_run.predict(["great"])
    (shown,) = cards(read(target, labelled=True), [0])
    assert shown["prose"] == [("review", target["review"][0])] and shown["cells"][0][0] == "price"


@pytest.mark.slow
def test_text_column_names_a_column_that_looks_like_categories(cli, tmp_path):
    words = SOURCE.assign(id=range(60), word=SOURCE["label"] + "ish").drop(columns="text")
    words.to_csv(path := tmp_path / "words.csv", index=False)
    arguments = ("adapt", path, path, "--out", tmp_path / "run", "--backbone", "tf-idf")
    cli(*arguments, "--text-column", "words").refused("'words'", "'word'")
    cli(*arguments, "--text-column", "Word", "--set", "tfidf_width=4", ok=True)
    assert acclimate.load(tmp_path / "run").predict(["goodish"])["label"][0] == "good"


@pytest.mark.slow
def test_the_estimator_takes_strings_and_frames():
    both = pd.concat([SOURCE, TARGET])
    for frame, X in ((both, both["text"].tolist()), (with_prices(both), None)):
        X = X or frame.drop(columns="label")
        y = frame["label"].to_numpy(object)
        model = acclimate.AdaptiveClassifier(overrides=OFFLINE).fit(X, [*y[:60], *[None] * 60])
        assert model.score(X[60:], y[60:]) > 0.8


def test_a_text_stays_text_in_the_report(tmp_path):
    adapt(target=TARGET.assign(text=TARGET["text"] + " <script>x</script>"), out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;x" in page and "<script>x" not in page


@pytest.mark.slow
def test_the_documented_example_runs_the_exported_files(encoder_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder_run.export("model.onnx")
    names = run_example("guides/text.md", tmp_path, "InferenceSession")
    expected = encoder_run.predict_proba(names["texts"])
    np.testing.assert_allclose(names["probabilities"], expected, atol=1e-4)
    assert names["labels"] == encoder_run.predict(names["texts"])["label"].tolist()
    texts = ["great", "a dull book " * 500]
    np.testing.assert_allclose(names["predict"](texts), encoder_run.predict_proba(texts), atol=1e-4)
    assert json.loads(Path("model.tokenizer.json").read_text())["padding"]
