"""Preparing the benchmarks' data, from made-up files in the originals' formats."""

import gzip
import io
import json
import sys
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from preparing import folder, media, regression, tables, texts


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def lines(*rows):
    return "\n".join(rows) + "\n"


def written(write):
    write(content := io.BytesIO())
    return content.getvalue()


def cover_row(area):
    marks = np.eye(44, dtype=int)
    return ",".join(map(str, [*range(10), *(marks[area] + marks[4 + 28]), 5]))


def downloads():
    """By a part of each file's name."""
    mice = pd.DataFrame(
        [["m1", 0.5, "Control", "Saline", "C/S"], ["m2", 0.7, "Ts65Dn", "Memantine", "S/C"]],
        columns=["MouseID", "BDNF_N", "Genotype", "Treatment", "Behavior"],
    )
    station = lines(
        "No,year,month,day,hour,PM2.5,PM10,SO2,wd,WSPM,station",
        *(
            "1,2015,2,28,0,12,20,3,NE,1,x",
            "2,2015,3,1,0,80,90,4,N,2,x",
            "3,2015,3,1,1,NA,9,4,N,2,x",
        ),
    )
    stations = ("Dingling", "Dongsi", "Gucheng", "Huairou")
    clip = written(lambda file: soundfile.write(file, np.ones(80) / 4, 8000, format="WAV"))
    speakers = [name for names in media.SPEAKERS.values() for name in names]
    segment = lines(*[",".join(map(str, range(45)))] * 5)
    mail = {"ham/1.ham.txt": b"Subject: lunch\nat noon", "spam/2.spam.txt": b"Subject: caf\xe9"}
    return {
        "heart": zipped(
            {
                f"processed.{name}.data": "50.0,1.0,4.0,120,0,?,2,150,0,1.5,2,?,7.0,3\n"
                for name in tables.HOSPITALS.values()
            }
        ),
        "adult": zipped(
            {
                "adult.data": lines(
                    *(f"40, ?, 1, x, {n}, a, b, c, d, e, 0, 0, 40, f, >50K" for n in (9, 10, 13))
                )
            }
        ),
        "weather": lines(
            "Date,Location,MinTemp,RainToday,RISK_MM,RainTomorrow",
            "2020-01-02,Darwin,9,No,NA,NA",
            *(f"2020-01-01,{name.title()},9,No,4,Yes" for name in tables.STATIONS.split()),
        ).encode(),
        "diabetes": zipped(
            {
                "diabetic_data.csv": lines(
                    "encounter_id,patient_nbr,race,admission_type_id,discharge_disposition_id,"
                    "admission_source_id,max_glu_serum,A1Cresult,examide,citoglipton,diabetesMed,"
                    "readmitted",
                    *(
                        f"{visit},{patient},?,1,{left},{came},None,>7,No,No,Yes,{back}"
                        for visit, patient, left, came, back in [
                            (9, 1, 1, 7, "NO"),
                            (1, 1, 3, 7, "<30"),
                            (2, 2, 11, 7, "NO"),
                            (3, 3, 1, 1, ">30"),
                            (4, 4, 1, 4, "NO"),
                        ]
                    ),
                )
            }
        ),
        "covertype": zipped(
            {"covtype.data.gz": gzip.compress(lines(*map(cover_row, range(4))).encode())}
        ),
        "occupancy": zipped(
            {
                f"{name}.txt": lines('"date","Light","Occupancy"', '"1","2015-02-04",426,1')
                for name in tables.OFFICE_DAYS.values()
            }
        ),
        "mice": zipped({"Data_Cortex_Nuclear.xlsx": written(mice.to_excel)}),
        "gas": zipped({f"Dataset/batch{n}.dat": "2 1:0.5 128:-3 \n" for n in range(1, 11)}),
        "bike": zipped(
            {
                "hour.csv": lines(
                    "instant,season,yr,weekday,weathersit,windspeed,casual,cnt",
                    *("1,1,0,6,1,0.1,3,16", "2,3,1,0,2,0.2,8,40"),
                )
            }
        ),
        "abalone": zipped({"abalone.data": lines(*(f"{x},1,2,3,4,5,6,7,15" for x in "MFI"))}),
        "air+quality.zip": zipped(
            {
                "AirQualityUCI.csv": lines(
                    "Date;Time;CO(GT);PT08.S1(CO);NOx(GT);T;;",
                    *(
                        f"10/{own[0]};18.00.00;2,6;1360;-200;13,6;;"
                        for own in regression.SEASONS.values()
                    ),
                    *("11/03/2004;18.00.00;-200;1360;5;13,6;;", ";;;;;;;"),
                )
            }
        ),
        "beijing": zipped(
            {"PRSA2017_Data_1.zip": zipped({f"x/PRSA_Data_{n}_1.csv": station for n in stations})}
        ),
        "parkinsons": zipped(
            {
                "parkinsons_updrs.data": lines(
                    "subject#,age,sex,motor_UPDRS,total_UPDRS,Jitter(%),PPE",
                    *("1,65,0,20,30,0.1,0.2", "2,64,1,10,15,0.3,0.4"),
                )
            }
        ),
        "sms": zipped({"SMSSpamCollection": lines('ham\t"Back at six', "spam\tAsk a@b.example")}),
        "youtube": zipped({"Youtube01.csv": lines("CONTENT,CLASS", "buy,1", "buy,1", "nice,0")}),
        **{box: tarred({f"{box}/{n}": x for n, x in mail.items()}) for box in ("enron1", "enron5")},
        "v1.0.10": tarred({f"x/recordings/7_{name}_0.wav": clip for name in speakers}),
        "activities": zipped({f"data/a12/p1/s0{n}.txt": segment for n in range(1, 5)}),
    }


def refuse(address, **_):
    raise OSError("no network in tests")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    data, files = tmp_path_factory.mktemp("data"), downloads()
    (data / "downloads").mkdir()
    for address in {one for facts in folder.SETS.values() for one in facts.get("downloads", [])}:
        name = address.rpartition("/")[2]
        (content,) = (content for part, content in files.items() if part in name)
        (data / "downloads" / name).write_bytes(content)

    prices = pd.DataFrame({"date": 0, "period": [1, 2, 3], "transfer": 0.5, "class": "UP"})
    pictures = {"data": np.zeros((2, 8, 8, 3), np.uint8), "targets": [1, 0], "classes": ["a", "b"]}

    def posts(categories, **_):
        return SimpleNamespace(data=["one", " "], target=[2, 0], target_names=categories)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder.urllib.request, "urlopen", refuse)
        patch.setattr(tables.datasets, "fetch_openml", lambda **_: SimpleNamespace(frame=prices))
        patch.setattr(texts.datasets, "fetch_20newsgroups", posts)
        patch.setattr(media, "from_torchvision", lambda *_: SimpleNamespace(**pictures))
        assert folder.prepare_all(data, [])
    return data


@pytest.mark.slow
def test_every_pair_of_every_index_is_there(data):
    listed = set()
    for index in data.glob("wild/*/index.json"):
        for entry in json.loads(index.read_text()):
            place = index.parent / entry["set"]
            assert {file.stem for file in place.iterdir()} == set().union(*entry["pairs"])
            listed.add(place.relative_to(data).as_posix())
    assert listed == {name for name in folder.PREPARERS if name.startswith("wild")}


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        (
            "tables/heart/hungary",
            ["50.0,male,asymptomatic,120,,,hypertrophy,150,0,1.5,flat,,reversible,disease"],
        ),
        ("tables/adult/degree", ["40,,a,b,c,d,e,0,0,40,f,over_50k"]),
        ("tables/rain/darwin", ["9,No,rain"]),
        ("tables/readmission/emergency", [",code_3,not tested,>7,Yes,within_30_days"]),
        ("tables/electricity/late", ["3,0.5,up"]),
        ("tables/covertype/neota", ["0,1,2,3,4,5,6,7,8,9,soil_29,aspen"]),
        ("tables/occupancy/feb_04_10", ["426,occupied"]),
        ("tables/mice/shock_context", ["0.7,trisomic"]),
        ("sites/rain/hobart", ["hobart,9,No,rain"]),
        ("sites/gas/batch_2", ["batch_2,0.5," + "0.0," * 126 + "-3.0,gas_2"]),
        ("regression/bikes/year_2011", ["winter,sat,clear,0.1,16"]),
        ("regression/abalone/infant", ["1,2,3,4,5,6,7,15"]),
        ("regression/air_sensors/spring_2004", ["1360.0,13.6,2.6"]),
        ("regression/beijing/dongsi_late", ["3,0,4,N,2,80.0"]),
        ("regression/parkinsons/under_65", ["0.3,0.4,15"]),
        ("text/spam/sms", ['"""Back at six",ham', "Ask [email],spam"]),
        ("text/spam/youtube", ["buy,spam", "nice,ham"]),
        ("text/spam/email", ["café,spam", "lunch at noon,ham"]),
        ("text/newsgroups/groups_a", ["one,rec"]),
    ],
)
def test_a_domain_has_its_own_rows_and_nothing_that_gives_the_label_away(data, name, rows):
    header, *found = (data / f"wild/{name}.csv").read_text("utf-8").splitlines()
    assert header.endswith(",label") and sorted(found) == rows


def test_a_pooled_source_lacks_only_its_target_site(data):
    for name, site, others in (("rain", "darwin", 9), ("gas", "batch_6", 7)):
        sites = set(pd.read_csv(data / f"wild/sites/{name}/without_{site}.csv")["site"])
        assert len(sites) == others and site not in sites


def test_pictures_clips_and_series_keep_their_labels(data):
    assert np.load(data / "digits/usps_test.npz")["labels"].tolist() == [1, 0]
    assert (data / "cifar100/train/b/0.png").exists()
    assert len(list(data.glob("wild/audio/spoken_digits/european/7/*.flac"))) == 2
    arrays = np.load(data / "wild/signals/activity_positions/left_arm.npz")
    assert arrays["series"][:, :, 0].tolist() == [[18, 19, 20]]
    assert arrays["labels"].tolist() == ["running"]


def test_a_download_is_kept(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "set.zip").write_bytes(b"content")
    address = (home / "set.zip").as_uri()
    folder.download(address, tmp_path)
    (home / "set.zip").unlink()
    assert folder.download(address, tmp_path).read_bytes() == b"content"


def test_a_failure_leaves_nothing_and_stops_no_other_set(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(folder.urllib.request, "urlopen", refuse)
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads/abalone.zip").write_bytes(downloads()["abalone"])
    (tmp_path / "downloads/adult.zip").write_bytes(zipped({"other.data": "1"}))
    names = ["wild/tables/heart", "wild/tables/adult", "wild/regression/abalone", "pacs"]
    assert not folder.prepare_all(tmp_path, names)
    told = capsys.readouterr().out
    assert "Fetch it yourself" in told and "no adult.data" in told and "pacs: make it" in told
    assert [one.name for one in (tmp_path / "wild").iterdir()] == ["regression"]
    assert {one.name for one in (tmp_path / "downloads").iterdir()} == {"abalone.zip", "adult.zip"}
