import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

import nullsight as ns
from nullsight import limits

CLEAN = "age,income,city\n34,52000.5,São Paulo\n51,1234,NA\n29,-0.25,Lima\n"
EXPECTED = {"age": [34, 51, 29], "income": [52000.5, 1234, -0.25], "city": ["São Paulo", "NA", "Lima"]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return ns.read_table(tmp_path / "data.csv", **options)

    return read


FORMS = {
    "clean": (CLEAN, None),
    "bom and crlf": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), None),
    "unicode text": (CLEAN.replace(",", "\t").encode("utf-16"), None),
    "old mac": (CLEAN.replace("\n", "\r"), None),
    "padded": (CLEAN.replace(",", " , "), None),
    "decimal commas": (GERMAN, None),
    "german thousands": (GERMAN.replace("52000", "52.000").replace("1234", "1.234"), None),
    "quoted thousands": (CLEAN.replace("52000.5", '"$52,000.50"').replace("1234", '"$1,234"'), None),
    "accounting": (CLEAN.replace("-0.25", "(0.25)").replace("1234", "１２３４"), None),
    "empty last column": (CLEAN.replace("\n", ",\n"), None),
    "title": ("Loans, 2024\n\n" + CLEAN, "Row 1 was left out"),
    "padded title": ("sep=;\nLoans;;\n;;\n" + GERMAN, "Rows 1, 2 were left out"),
    "blank rows": (CLEAN.replace("\n51", "\n\n,,\n51"), "Rows 3, 4 were left out: blank"),
    "units": (CLEAN.replace("city\n", "city\nyears,EUR,\n"), "Row 2 was left out"),
    "comment": (CLEAN.replace("\n51", "\n# checked\n51"), "Row 3 was left out: comments"),
    "joined files": (CLEAN.replace("\n51", "\nage,income,city\n51"), "Row 3 was left out: the header again"),
    "footer": (CLEAN + "Total,53234.25,\nSource: the bank\n", "Rows 5, 6 were left out: a footer"),
    "pandas index": (pd.DataFrame(EXPECTED).to_csv(), "Column 1 was left out"),
}


@pytest.mark.parametrize(("content", "note"), FORMS.values(), ids=FORMS)
def test_forms_read_alike(read, content, note):
    frame = read(content)
    assert frame.to_dict("list") == EXPECTED
    assert note in " ".join(frame.attrs["notes"]) if note else not frame.attrs["notes"]


@pytest.mark.parametrize(
    "content", ["1.5,2\n3,4\n", "1,5;2\n3;4\n", "1.5e+00 2\n3   4\n", "0,1\n1.5,2\n3,4\n", ",0,1\n0,1.5,2\n1,3,4\n"]
)
def test_no_header(read, content):
    frame = read(content)
    assert isinstance(frame.columns, pd.RangeIndex)
    assert frame.to_numpy().tolist() == [[1.5, 2], [3, 4]]


def test_a_header_of_numbers_is_found_by_name(read):
    assert read("400,410\n1,2\n3,4\n", names=["410", "400"]).to_dict("list") == {"400": [1, 3], "410": [2, 4]}


def test_numbers_in_the_first_row(read):
    assert list(read("id,400,410\n1,5,2\n2,3,4\n").columns) == ["id", "400", "410"]
    assert read("34,#DIV/0!,2\n1,5,2\n2,3,4\n").iloc[0].tolist() == [34, "#DIV/0!", 2]


def test_a_late_fraction_settles_the_decimal_mark(read):
    frame = read("a;b\n" + "1;2\n" * 300 + "1.234;0,5\n")
    assert frame.loc[302].tolist() == [1234, 0.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1;2\n3;1.234\n", r"Row 3 .* 1\.234 in the column 'b'.*decimals or thousands"),
        ('a,b\n1,2\n3,"1,234"\n', r"Row 3 .* 1,234 in the column 'b'.*decimals or thousands"),
        ("a,b,c\n1,2,3\n4,5,6,7\n8,9,1\n", "Row 3 .* 4 values"),
        ("a,b,c\n" + "1,2,3\n" * 300 + "4,5,6,7,8,9\n", "Row 302 .* 6 values"),
        ("a,b,c\n1,2,3\n4,5\n8,9,1\n", "Row 3 .* 2 values"),
        (b"a,b\n\x81\x8d,1\n", "not text in UTF-8"),
        ("a,b\n", "no rows"),
        ("", "is empty"),
        (b"PK\x03\x04broken", "cannot be read"),
        ("1," * limits.COLUMNS + "1\n", "the limit is 10,000"),
    ],
    ids=range(10),
)
def test_unclear_files_are_named(read, content, message):
    with pytest.raises(ns.InputError, match=message):
        read(content)


def test_a_workbook(tmp_path):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as writer:
        pd.DataFrame({"About": ["Loans"]}).to_excel(writer, sheet_name="Notes", index=False)
        table = pd.DataFrame(EXPECTED).assign(income=[52000.5, "1234", -0.25])
        table.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1)
        writer.sheets["Data"]["A1"] = "Loans of 2024"
    frame = ns.read_table(tmp_path / "data.xlsx")
    assert frame.to_dict("list") == EXPECTED
    assert frame.index.tolist() == [4, 5, 6]
    assert "'Data' was read" in frame.attrs["notes"][0]


def test_a_vast_sheet_is_refused_unread(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["ZZ1000000"] = 1
    book.save(tmp_path / "data.xlsx")
    with pytest.raises(ns.InputError, match="the limit is"):
        ns.read_table(tmp_path / "data.xlsx")


def test_parquet(tmp_path):
    pd.DataFrame(EXPECTED).set_index("age").to_parquet(tmp_path / "data.parquet")
    assert ns.read_table(tmp_path / "data.parquet").to_dict("list") == EXPECTED


def test_a_long_file_keeps_every_row(read):
    values = np.random.default_rng(0).normal(size=(3000, 3))
    frame = read(pd.DataFrame(values, columns=list("abc")).to_csv(index=False, sep=";", decimal=","))
    np.testing.assert_allclose(frame, values, rtol=1e-11)


@pytest.mark.parametrize("header", ["review", "Review text"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "sentences", [["one long string of cliches", "lovely and poignant"], ["dull; long", "fine, if long; go", "bad; no"]]
)
def test_a_lone_column_of_sentences_is_not_split(header, quoting, sentences, tmp_path):
    pd.DataFrame({header: sentences}).to_csv(tmp_path / "reviews.csv", index=False, quoting=quoting)
    name = header.lower()
    assert ns.read_table(tmp_path / "reviews.csv", names=[name], texts=[name])[header].tolist() == sentences
