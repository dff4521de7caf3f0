import bz2
import gzip
import lzma
from datetime import datetime

import openpyxl
import pandas as pd
import pytest

from acclimate import AcclimateError
from acclimate.data import archives
from acclimate.data.tables import read_parts, read_table

ROWS = {"code": ["007", "NA"], "size": ["1.5", "2"]}
CSV = b"code,size\n007,1.5\nNA,2\n"


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["rosé", "rouge"]),
        ("cp1252", ["año", "niño"]),
        ("cp1252", ["São Paulo", "ação"]),
        ("cp1252", ["Müller", "Straße"]),
        ("cp1252", ["£12", "3 €"]),
        ("cp1252", ["crème", "château"]),
        ("cp1251", ["красный", "белый"]),
        ("gbk", ["北京", "上海市"]),
        ("euc_kr", ["서울", "부산"]),
        ("utf-16", ["rosé", "東京"]),
        ("utf-8", ["告恳", "\x1b[31mred"]),
    ],
)
@pytest.mark.parametrize("rows", [2, 60])
def test_encodings(tmp_path, capsys, encoding, words, rows):
    lines = [f"{n % 2},{words[n % 2]},{n * 0.377 % 3:.3f}\n" for n in range(rows)]
    (tmp_path / "a.csv").write_bytes("".join(["clue,label,noise\n", *lines]).encode(encoding))
    assert read_table(tmp_path / "a.csv")["label"].tolist() == words * (rows // 2)
    assert ("not UTF-8" in capsys.readouterr().err) != encoding.startswith("utf")


def test_an_accent_far_down_decides_the_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"a,b\n" + b"1,red\n" * 60_000 + b"2,ros\xe9\n")
    assert read_table(tmp_path / "a.csv")["b"].iloc[-1] == "rosé"


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", [["text", "label"], ["Weight, kg", "a; b", "label"], ["text"]])
def test_cells_and_names_that_hold_delimiters(tmp_path, delimiter, header):
    cells = ['He said "no, thanks"; left', "one,\ntwo|three", "1,5", "it's 'a';'b'"]
    frame = pd.DataFrame(dict.fromkeys(header, cells))
    frame.to_csv(tmp_path / "a.csv", sep=delimiter if header[1:] else ",", index=False)
    assert read_table(tmp_path / "a.csv").to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed_files(tmp_path, monkeypatch, suffix, module):
    path = tmp_path / f"a.csv.{suffix}"
    path.write_bytes(module.compress(CSV))
    assert read_table(path).to_dict("list") == ROWS
    path.write_bytes(module.compress(CSV)[:-9])
    with pytest.raises(AcclimateError, match="Cannot unpack"):
        read_table(path)
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 0)
    path.write_bytes(module.compress(b"0" * 10**6))
    with pytest.raises(AcclimateError, match="over the limit"):
        read_table(path)


def test_json(tmp_path):
    records = ['{"code": "007", "created_at": 1.5}', '{"code": "010", "created_at": 1700000000}']
    (tmp_path / "a.jsonl").write_text("\r\n\r\n".join(records), "utf-8-sig")
    (tmp_path / "a.json").write_text(f"[{','.join(records)}]")
    for name in ("a.jsonl", "a.json"):
        read = read_table(tmp_path / name).to_dict("list")
        assert read == {"code": ["007", "010"], "created_at": [1.5, 1700000000]}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.xlsx", "a.parquet", "a.feather"])
@pytest.mark.parametrize("content", [CSV, b'{"a": 1}\n3\n', b"PK\x03\x04"])
def test_files_of_another_kind_are_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AcclimateError, match="Cannot read"):
        read_table(tmp_path / name)


def test_a_workbook_gives_its_largest_sheet_as_typed(tmp_path, capsys):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("rows")
    day = datetime(2024, 1, 25)
    for row in ([], [None, "code", "size", 2024], [None, "007", 1.5, day], [], [None, "NA", 2.0]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    read = read_table(tmp_path / "a.xlsx").to_dict("list")
    assert read == ROWS | {"2024": ["2024-01-25 00:00:00", ""]}
    assert "'rows'" in capsys.readouterr().err


def test_parts_with_keys_in_their_folders(tmp_path):
    names = ["code=007/part-0.parquet", "code=a%2Fb/part-0.parquet"]
    for name, size in zip(names, (1.5, 2.0), strict=True):
        (tmp_path / name).parent.mkdir()
        pd.DataFrame({"size": [size]}).to_parquet(tmp_path / name)
    assert read_parts(tmp_path, names).to_dict("list") == {"size": [1.5, 2], "code": ["007", "a/b"]}
    pd.DataFrame({"other": [1]}).to_parquet(tmp_path / names[1])
    with pytest.raises(AcclimateError, match="not parts of one table"):
        read_parts(tmp_path, names)
