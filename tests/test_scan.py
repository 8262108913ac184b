"""Finding and reading Parquet and CSV files, in the dialects that common programs write."""

import bz2
import datetime
import gzip
import os
import tempfile
import threading
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import csv

from fastlr import LogisticRegression, scan
from fastlr.io import chunks, delimited, scans

CLEAN = "x,city,n,y\n1.5,Köln,2,0\n-0.25,Bonn,30,1\n2.0,Köln,7,1\n"
ROWS = {"x": [1.5, -0.25, 2], "city": ["Köln", "Bonn", "Köln"], "n": [2, 30, 7], "y": [0, 1, 1]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 256)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 128)


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), Path(name).absolute())
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read_columns(files, y="y", **options):
    """Return the columns of the second pass, which reads text from the spill file."""
    with scan(files, **options).open(y) as stream:
        list(stream)
        chunk_list = [chunk.X.to_pydict() | {"y": chunk.y.tolist()} for chunk in stream]
    return {name: [value for part in chunk_list for value in part[name]] for name in chunk_list[0]}


DIALECTS = {
    "semicolons and decimal commas": GERMAN,
    "semicolons and decimal points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "title": "Sales, 2024\n\n" + GERMAN,
    "padded title": "Sales,,,\n,,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("0\n", "0\n\n,,,\n  \n") + ",,,\n\n",
    "quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "empty last column": CLEAN.replace("\n", ",\n"),
    "row names": pd.DataFrame(ROWS).to_csv(),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_give_the_same_rows(dialect):
    assert read_columns(write_file("a.csv", DIALECTS[dialect])) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("A.TSV.GZ", gzip.compress(DIALECTS["tabs"].encode(), mtime=0), {}),
        ("a.csv.bz2", bz2.compress(CLEAN.encode()), {}),
        ("it's [1];--.csv", CLEAN, {}),
        ("a.txt", CLEAN.replace(",", " "), {"format": "csv", "delimiter": " "}),
        ("a.csv", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", ("Title\n" + GERMAN).encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", "a,b,c,d\n" + CLEAN, {"skip_rows": 1}),
        ("a.Parquet", ROWS, {}),
        ("a.pq", ROWS | {"x": list(map(Decimal, ["1.5", "-0.25", "2"]))}, {}),
        ("a.pq", ROWS | {"id": [b"", b"", b""]}, {"exclude": "id"}),
    ],
)
def test_names_and_options(name, content, options):
    assert read_columns(write_file(name, content), **options) == ROWS


def test_without_a_header_no_row_is_lost():
    rows = read_columns(write_file("a.csv", CLEAN.partition("\n")[2]), "x3", header=False)
    assert list(rows.values()) == list(ROWS.values())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-0.25", "oops"), "a.csv, column 'x', row 2: 'oops' is not a number"),
        (CLEAN.replace("1.5", "oops"), "column 'x', row 1: 'oops' is not a number"),
        (CLEAN.replace(",0\n", ",O\n"), "column 'y', row 1: 'O' is not a number"),
        ("x,y\n5%,0\n7%,1\n", "'5%' is not a number"),
        ("x;y\n1,250;0\n2,500;1\n", "'1,250' is not a number.*`decimal`"),
        (GERMAN.replace("30", "1.300"), "'1.300' is not a number.*thousands"),
        (CLEAN + "Total\n", "a.csv, line 5: expected 4 fields, got 1: 'Total'"),
        (CLEAN + "1,a,2,0,9\n", "line 5: expected 4 fields, got 5.*set `skip_rows`"),
        ('y,x\n1,a\n0,"b\n1,c\n', "quote .* is not closed"),
        ("x,x,y\n1,2,0\n", "2 columns named 'x'"),
        ("1,2,0\n3,4,1\n", "numbers in place of column names.*header=False"),
        ("x,late\n1,0\n", "no column 'y'; it has 'x', 'late'"),
        (CLEAN.encode("cp1252"), "Set `encoding`"),
        (CLEAN.encode("utf-16"), "Set `encoding`"),
        ("y\n0\n1\n", "No column of a.csv is left"),
        ("x,y\n", "no rows in a.csv"),
        ("", "a.csv is empty"),
    ],
)
def test_invalid_csv_error_names_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        read_columns(write_file("a.csv", content))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("row", [1, 150, 300])
def test_non_numeric_value_is_found_in_any_chunk(row):
    lines = [f"{'oops' if number == row else number},1\n" for number in range(1, 301)]
    with pytest.raises(ValueError, match=f"a.csv, column 'x', row {row}: 'oops'"):
        read_columns(write_file("a.csv", "x,y\n" + "".join(lines)))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("name", "content"), [("b.csv", "x,y\noops,1\n"), ("b.pq", {"x": ["1", "oops"], "y": [0, 1]})]
)
def test_non_numeric_value_is_found_in_another_file(name, content, order):
    with pytest.raises(ValueError, match=rf"{name}, column 'x', row \d: 'oops'"):
        read_columns([write_file("a.csv", "x,y\n1,0\n2,1\n"), write_file(name, content)][::order])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": [datetime.date.min], "y": [0]}, "b.pq, column 'x': values of type date"),
        ({"x": ["1"], "y": [0]}, "b.pq, column 'x': numbers such as '1' are stored as text"),
        ({"z": [1], "y": [0]}, "b.pq has no column 'x'"),
        ({"x": [1], "z": [1], "y": [0]}, "b.pq has a column 'z', which a.pq lacks"),
        (b"PAR1 truncated", "b.pq cannot be read as parquet"),
    ],
)
def test_invalid_parquet_error_names_the_file(content, message):
    with pytest.raises(ValueError, match=message):
        read_columns([write_file("a.pq", {"x": [1], "y": [0]}), write_file("b.pq", content)])


def test_columns_are_matched_by_name_across_a_directory():
    write_file("d/1.pq", {"a": [1], "b": [2.5], "y": [0]})
    write_file("d/2/x.csv", "Y,B,a\n1,4,3.5\n")
    write_file("d/3.csv", "a,b,y\n")
    write_file("d/_temporary/4.csv", "a,b,y\n9,9,9\n")
    assert read_columns("d") == {"a": [1, 3.5], "b": [2.5, 4], "y": [0, 1]}
    assert list(read_columns("d", columns=["b", "a"])) == ["b", "a", "y"]


def test_pandas_metadata_in_parquet_is_used():
    frame = pd.DataFrame({"rank": pd.Categorical([1, 2]), "y": [0, 1]}, index=[7, 3])
    frame.to_parquet("a.pq")
    assert read_columns("a.pq") == {"rank": ["1", "2"], "y": [0, 1]}


def test_a_category_is_the_same_in_every_format():
    ranks = [1, 2, 10, None] * 5
    y = [0, 1, 1, 0, 1] * 4
    frame = pd.DataFrame({"rank": pd.array(ranks).astype("category"), "y": y})
    frame.astype({"rank": float}).to_csv("floats.csv", index=False)
    frame.astype({"rank": "Int64"}).to_csv("integers.csv", index=False)
    files = ["floats.csv", "integers.csv", write_file("a.pq", {"rank": ranks, "y": y})]
    expected = LogisticRegression().fit(frame[["rank"]], y)
    models = [LogisticRegression().fit(scan(name, categorical="rank"), "y") for name in files]
    for model in [expected, *models]:
        assert_array_equal(model.coef_names_, expected.coef_names_)
        for X in [frame[["rank"]], *map(scan, files)]:
            assert_allclose(model.predict_proba(X), expected.predict_proba(frame[["rank"]]))


@pytest.mark.parametrize(
    "levels",
    [
        [1e-7, 1e-5, 0.5, 2.0, 1e10, 123456789012.5, 1e16, 1e23],
        np.float32([1e-7, 1e-5, 0.1, 0.3, 0.5, 2.0, 1234.56, 1e10]),
    ],
    ids=["float64", "float32"],
)
def test_float_levels_match_by_value_in_every_format(levels):
    frame = pd.DataFrame(
        {"rate": np.resize(levels, 56), "y": np.arange(56) % 7 < np.arange(56) % 8}
    )
    frame.to_csv("pandas.csv", index=False)
    csv.write_csv(pa.table(frame), "arrow.csv")
    frame.to_parquet("a.pq")
    inputs = [scan(name, categorical="rate") for name in ("pandas.csv", "arrow.csv", "a.pq")]
    categories = frame[["rate"]].astype("category")
    expected = LogisticRegression().fit(categories, frame.y)
    for model in [expected, *(LogisticRegression().fit(X, "y") for X in inputs)]:
        for X in [categories, *inputs]:
            assert_allclose(model.predict_proba(X), expected.predict_proba(categories))


def test_large_identifiers_are_one_level_as_integers_and_as_floats():
    write_file("a.pq", {"id": [10**10, 5], "y": [0, 1]})
    write_file("b.pq", {"id": [1e10, 5.0], "y": [0, 1]})
    model = LogisticRegression().fit(scan("*.pq", categorical="id"), "y")
    assert sorted(model.coef_names_) == ["id[10000000000]", "id[5]"]


@pytest.mark.parametrize(("level", "other"), [("1.1", "1.10"), ("7", "007"), ("100000", "1E5")])
def test_codes_that_resemble_numbers_stay_distinct(level, other):
    model = LogisticRegression().fit(pd.DataFrame({"code": [level, "x"]}), [0, 1])
    with pytest.raises(ValueError, match="not seen in the fit"):
        model.predict(pd.DataFrame({"code": [other]}))


@pytest.mark.usefixtures("small_chunks")
def test_chunks_are_bounded_regardless_of_row_groups():
    write_file("a.pq", {"x": np.arange(100.0), "w": np.ones(100), "y": np.arange(100) % 2})
    chunk_list = list(scan("a.pq").read("y", "w", ["w", "w"]))
    assert [part.first_row for part in chunk_list] == list(range(1, 101, 10))
    assert {(part.X.shape, part.offset.shape) for part in chunk_list} == {((10, 1), (10, 2))}


@pytest.mark.usefixtures("small_chunks")
def test_text_is_parsed_once_and_resources_are_released(monkeypatch):
    os.mkdir("spill")
    monkeypatch.setattr(tempfile, "tempdir", "spill")
    write_file("a.csv", "x,y\n" + "1,0\n" * 500)
    with scan("a.csv").open("y") as stream:
        next(abandoned := iter(stream))
        first = [len(chunk.y) for chunk in stream]
        os.remove("a.csv")
        assert [len(chunk.y) for chunk in stream] == first
    assert sum(first) == 500
    assert next(abandoned, None) is None
    assert not os.listdir("spill")
    assert not any("reader" in thread.name for thread in threading.enumerate())


def test_a_file_that_changes_between_passes_is_rejected():
    with scan(write_file("a.pq", ROWS)).open("y") as stream:
        list(stream)
        os.replace(write_file("b.pq", ROWS | {"y": [1, 0, 0]}), "a.pq")
        with pytest.raises(ValueError, match=r"a\.pq changed"):
            list(stream)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ("unknown://a.csv", {}, "Protocol not known"),
        ("*.parquet", {}, "No such file"),
        (os.devnull, {}, "a pipe or a device"),
        ("a.xlsx", {}, "Set `format`"),
        ([], {}, "empty"),
        (["a.csv", "a.svm"], {}, "cannot be read together"),
        ("a.csv", {"delimiter": "::"}, "one ASCII character"),
        ("a.csv", {"encoding": "klingon"}, "no known encoding"),
        ("a.csv", {"columns": [0]}, "names of columns"),
    ],
)
def test_scan_validates_its_arguments_eagerly(files, options, message):
    for name in ("a.csv", "a.svm", "a.xlsx"):
        write_file(name, "")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        scan(files, **options)


def test_missing_dependency_error_names_the_extra(monkeypatch):
    def import_pyarrow(*_):
        raise ImportError(name="pyarrow")

    monkeypatch.setattr(scans, "ColumnReader", import_pyarrow)
    with pytest.raises(ImportError, match=r'need pyarrow.*pip install "\.\[files\]"'):
        read_columns(write_file("a.csv", CLEAN))
