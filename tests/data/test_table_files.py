import bz2
import gzip
import json
import lzma
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from acclimate import AcclimateError
from acclimate.data import archives, table_files
from acclimate.data.in_memory import as_plain
from acclimate.data.options import Reading
from acclimate.data.tables import read_folder, read_in_parts, read_table

ROWS = {"code": ["007", "NA"], "size": ["1.5", "2"]}
CSV = b"code,size\n007,1.5\nNA,2\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["rosé", "rouge"]),
        ("cp1252", ["año", "niño"]),
        ("cp1252", ["São Paulo", "ação"]),
        ("cp1252", ["Müller", "Straße"]),
        ("cp1252", ["£12", "3 €"]),
        ("cp1252", ["crème", "château"]),
        ("cp1250", ["Łódź", "Kraków"]),
        ("cp1250", ["červené", "bílé"]),
        ("cp1254", ["kırmızı", "yeşil"]),
        ("cp1253", ["κόκκινο", "λευκό"]),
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


@pytest.mark.slow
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
    (frame,) = read_folder(tmp_path, names, Reading())
    assert frame.to_dict("list") == {"size": [1.5, 2], "code": ["007", "a/b"]}
    pd.DataFrame({"other": [1]}).to_parquet(tmp_path / names[1])
    with pytest.raises(AcclimateError, match="not parts of one table"):
        list(read_folder(tmp_path, names, Reading()))


@pytest.fixture(params=["whole", "in parts"])
def rows_of(request, monkeypatch):
    """A file's columns, which must not depend on how much of it is read at once."""
    if request.param == "whole":
        return lambda path: read_table(path).to_dict("list")
    monkeypatch.setattr(table_files, "CELLS_AT_ONCE", 4)
    monkeypatch.setattr(table_files, "LONGEST_ROW", 256)
    return lambda path: pd.concat(read_in_parts(path)).to_dict("list")


@pytest.mark.parametrize("encoding", ["iso8859_2", "utf-8", "utf-8-sig", "utf-16"])
def test_a_stated_encoding_decides_unless_the_file_is_unicode(tmp_path, capsys, encoding):
    (tmp_path / "a.csv").write_text("label\nświetny\n", encoding)
    assert read_table(tmp_path / "a.csv", Reading(encoding="iso8859_2"))["label"][0] == "świetny"
    assert not capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", ",\t;|")
@pytest.mark.parametrize("header", [["text", "label"], ["label", "text"], ["text"]])
@pytest.mark.parametrize(
    "odd",
    [
        {3: '"so she said'},
        {3: '"so she said', 30: '"and left'},
        {3: '"so she said', 30: 'a 5" nail'},
        {3: '"Great" it is not'},
        {39: '"so she said'},
    ],
)
def test_a_file_with_no_quoting_keeps_every_row(tmp_path, rows_of, delimiter, header, odd):
    columns = {"text": [odd.get(n, f"text {n}") for n in range(40)], "label": ["a", "b"] * 20}
    columns = {name: columns[name] for name in header}
    lines = [delimiter.join(row) + "\n" for row in [header, *zip(*columns.values(), strict=True)]]
    (tmp_path / "a.csv").write_text("".join(lines))
    assert rows_of(tmp_path / "a.csv") == columns


@pytest.mark.parametrize(
    ("content", "texts", "said"),
    [
        ('"one\ta\ntwo\tb\nthree"\ta\n', ['"one', "two", 'three"'], "as 3 rows"),
        ('"one\t""and""\ntwo"\ta\n', ['one\t"and"\ntwo'], "should have 2"),
        ('"one\n\ntwo"\ta\n"three"\tb\n', ["one\n\ntwo", "three"], ""),
        ('"a \\"big\\"\tone"\ta\n', ['a "big"\tone'], ""),
        ("one\ta\n\t\ntwo\tb\n\t\n", ["one", "two"], "1 of the 4 rows"),
    ],
)
def test_lines_that_are_not_rows_are_accounted_for(tmp_path, capsys, content, texts, said):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + content)
    assert read_table(tmp_path / "a.tsv")["text"].tolist() == texts
    warned = capsys.readouterr().err
    assert said in warned if said else not warned


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('a\n"ends in \\"\nand goes on"\nb\n', [['ends in "\nand goes on'], ["b"]]),
        ('a\n"5\\""\nb\n", 6\\""\n', [['5"'], ["b"], [', 6"']]),
        ('a,b\n"5\\", wide",x\n', [['5", wide', "x"]]),
        ('a\nC:\\\n"D:\\"\n"E, F"\n', [["C:\\"], ["D:\\"], ["E, F"]]),
        ('a,b\n"{""k"": ""\\""""}","x\ny"\n', [['{"k": "\\""}', "x\ny"]]),
        ('a,b\n"Big" Bob,"x, y"\n', [["Big Bob", "x, y"]]),
        ('a,b\n"one,two"\n"x,y\nu,v"\n', [['"one', 'two"'], ['"x', "y"], ["u", 'v"']]),
    ],
)
def test_each_way_of_quoting_gives_its_rows(tmp_path, content, rows):
    (tmp_path / "a.csv").write_text(content)
    assert read_table(tmp_path / "a.csv").to_numpy().tolist() == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'label,text\na,"one, two"\nb,"three\na,four\nb,"five"\n', "on line 3"),
        ("a.csv", 'label,text\na,"one, two"\nb,"cut\nshort', "on line 3"),
        ("a.csv", f"label,text\na,{'x' * 20_000_000}\nb,y\n", "longer than 2 MB"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "nested over 100 deep"),
        ("a.jsonl", '{"a":' * 100_000 + "1" + "}" * 100_000, "nested over 100 deep"),
        ("a.jsonl", '{"a":' * 500 + "1" + "}" * 500, "nested over 100 deep"),
    ],
    ids=range(6),
)
def test_the_cause_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(AcclimateError, match=cause):
        read_table(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    ["x\n1\n\n3\n", "\n\nx\r\n1\r\n\r\n3\r\n\r\n\r\n", 'x\r\r\n1\r\r\n""\r\r\n3\r\r\n'],
)
def test_a_blank_line_in_a_lone_column_is_an_empty_cell(tmp_path, rows_of, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert rows_of(tmp_path / "a.csv") == {"x": ["1", "", "3"]}


def test_a_hidden_sheet_is_not_the_data(tmp_path, capsys):
    book = openpyxl.Workbook()
    for row in (["x"], [1], [], [3]):
        book.active.append(row)
    for state in ("hidden", "veryHidden"):
        book.create_sheet(state).append(list(range(99)))
        book[state].sheet_state = state
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").to_dict("list") == {"x": ["1", "", "3"]}
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("form", ["lines", "records", "columns", "split", "table"])
def test_json_is_read_in_any_layout_under_either_name(tmp_path, rows_of, name, form):
    options = {"orient": "records", "lines": True} if form == "lines" else {"orient": form}
    options |= {"index": False} if form == "table" else {}
    indent = 0 if name == "a.json" or form == "lines" else 2
    pd.DataFrame(ROWS).to_json(tmp_path / name, indent=indent, **options)
    assert rows_of(tmp_path / name) == ROWS


def test_one_json_record_is_one_row(tmp_path):
    (tmp_path / "a.json").write_text('{"text": "cut \\ud83d", "size": 2}')
    assert read_table(tmp_path / "a.json").to_dict("list") == {"text": ["cut \ufffd"], "size": [2]}


def test_sparks_last_date_stays_in_the_year_9999(tmp_path, rows_of):
    days = [datetime(2024, 1, 25), datetime(9999, 12, 31)]
    table = pa.table({"until": days})
    parquet.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert rows_of(tmp_path / "a.parquet") == {"until": days}


def test_long_whole_numbers_stay_apart_beside_a_gap(tmp_path):
    ids = [2**53, 2**53 + 1, None]
    records, table = [{"id": one} for one in ids], pa.table({"id": ids})
    parquet.write_table(table, tmp_path / "a.parquet")
    feather.write_feather(table, tmp_path / "a.feather")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "a.json").write_text(json.dumps({"id": ids}))
    frames = [*map(read_table, tmp_path.iterdir()), *map(as_plain, [records, table, {"id": ids}])]
    assert [frame["id"].tolist() for frame in frames] == [ids] * 7


def test_hugging_faces_classes_have_their_names(tmp_path, rows_of):
    classes = {"_type": "ClassLabel", "names": ["good", "bad"]}
    kinds = {"text": {"_type": "Value"}, "label": classes}
    kinds |= {"old": [classes], "new": {"_type": "List", "feature": classes}}
    lists = [[1], [0], []]
    table = pa.table({"text": list("abc"), "label": [1, 0, -1], "old": lists, "new": lists})
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": kinds}})}
    )
    parquet.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as stream:
        stream.write(table)
    for read in (*map(rows_of, tmp_path.iterdir()), as_plain(table).to_dict("list")):
        assert read["label"][:2] == ["bad", "good"]
        assert pd.isna(read["label"][2])
        assert read["old"] == read["new"] == [["bad"], ["good"], []]
    older_run = Reading(names_classes=False)
    assert read_table(tmp_path / "a.parquet", older_run)["label"].tolist() == [1, 0, -1]


@pytest.mark.parametrize("cells", [[{"a": 1}, None], [[{"a": 1}], None], [[1.5], None]])
def test_nested_columns_that_pandas_saved_in_arrows_types(tmp_path, rows_of, cells):
    frame = pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(pa.array(cells))})
    frame.to_parquet(tmp_path / "a.parquet")
    first, second = rows_of(tmp_path / "a.parquet")["x"]
    assert (list(first), second) == (list(cells[0]), None)
