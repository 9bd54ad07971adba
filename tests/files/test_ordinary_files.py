"""Files as people have them, read as the command reads them."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import nullsight as ns
from nullsight.cli.main import main
from nullsight.files.inputs import read_inputs


def taking(*names, **categories):
    return SimpleNamespace(feature_names=names, categories=categories, input_shape=None, prepare=None)


@pytest.fixture
def read(tmp_path):
    def read(content, model, encoding="utf-8", **options):
        (tmp_path / "data.csv").write_bytes(content.replace(" / ", "\r\n").encode(encoding))
        return read_inputs(tmp_path / "data.csv", model, **options)

    return read


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("word", ["café", "€", "ÉÈ", "£5 ½", "Müller’s “Große”", "São Paulo"])
def test_one_accent_survives_any_encoding(read, word, encoding):
    found = read(f"a,b / 1,x / 2,{word}", taking("a", "b"), encoding).inputs
    assert found.to_dict("list") == {"a": [1, 2], "b": ["x", word]}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("before", [2**20 - 1, 2**20 + 7])
def test_an_accent_far_into_a_file(read, encoding, before):
    start = "a,b\n" + f"1,{'x' * 997}\n" * 1048 + "2,"
    word = "x" * (before - len(start)) + "€"
    assert read(start + word, taking("a", "b"), encoding).inputs["b"].iloc[-1] == word


def test_the_manuals_example(read):
    loaded = read(
        "Loans, 2024 / ID;Age;Income;Job / 1;34;52.000,50 €;Café owner / 2;51;;? / 3;29;1.234,00 €;Pilot / "
        "4;45;30.000,00 €;Clerk / ;159;83.234,50 €;",
        taking("age", "income", "job", job=["Café owner", "Clerk"]),
        "cp1252",
    )
    expected = pd.DataFrame(
        {
            "age": [34, 51, 29, 45],
            "income": [52000.5, None, 1234, 30000],
            "job": ["Café owner", np.nan, "Pilot", "Clerk"],
        },
        index=[3, 4, 5, 6],
    )
    pd.testing.assert_frame_equal(loaded.inputs, expected)
    assert all(part in " ".join(loaded.notes) for part in ("Row 1 ", "Row 7 ", "'ID'", "'Pilot'"))


@pytest.mark.parametrize("categories", [{}, {"b": ["x", "None"]}])
def test_blanks_among_numbers_and_text(read, categories):
    found = read("a,b / 1,x / ,None / NA, / ?,NA / 5,?", taking("a", "b", **categories)).inputs
    assert found["a"].fillna(0).tolist() == [1, 0, 0, 0, 5]
    assert found["b"].fillna("blank").tolist() == ["x", "None", "blank", "blank", "blank"]


@pytest.mark.parametrize("levels", [["1", "?"], [" 1", " ?"]])
def test_a_mark_that_the_model_knows_is_a_category(read, levels):
    found = read("a, b / 1, 1 / 2, ? / 3, / 4, 02", taking("a", "b", b=levels)).inputs
    assert found["b"].fillna("blank").tolist() == [*levels, "blank", "02"]


def test_text_reaches_a_model_without_categories_as_it_was_fitted(read):
    found = read("a, job, children / 1, Clerk, 0 / 2, Cook, 3+ / 3, Cook, 3+", taking("a", " job", "children")).inputs
    assert found.to_dict("list") == {
        "a": [1, 2, 3],
        " job": [" Clerk", " Cook", " Cook"],
        "children": ["0", "3+", "3+"],
    }


def test_whole_numbers_stay_integers_past_blank_rows(read):
    found = read('a,b,c / 1,2.5,"1,200" /  / 3,4,7 / Total,6.5,"1,207"', taking("a", "b", "c")).inputs
    assert found.dtypes.tolist() == [np.int64, np.float64, np.int64]


@pytest.mark.parametrize(("error", "rows"), [(0, 30), (0.02, 31)])
def test_only_a_true_sum_row_is_left_out(read, error, rows):
    table = pd.DataFrame(np.random.default_rng(0).normal(5, 2, (30, 3)), columns=list("abc"))
    table.loc[30] = (table.sum() * [1, 1, 1 + error]).round(2)
    loaded = read(table.to_csv(index=False), taking(*"abc"))
    assert len(loaded.inputs) == rows
    assert ("Row 32 was left out" in " ".join(loaded.notes)) == (rows == 30)


@pytest.mark.parametrize("content", ["a,b / 1,0 / 2,0 / 3,0", "a,b" + " / 0,0" * 9 + " / 1,1 / 1,1"])
def test_rows_that_add_up_by_chance_are_kept(read, content):
    assert not read(content, taking("a", "b")).notes


def test_a_line_that_was_cut_off_is_no_row_of_blanks(read):
    loaded = read("a,b,c,d / 1,2,3,4 / 5,6,, / 7,8", taking(*"abcd"))
    assert loaded.inputs.index.tolist() == [2, 3]
    assert loaded.notes == ("Row 4 was left out: too few values.",)


def test_a_sample_of_a_long_file(read):
    content = "row,b\n" + "".join(f'{row},"two\nlines"\n' for row in range(2, 1002))
    loaded = read(content, taking("row", "b"), most=200)
    assert loaded.inputs["row"].tolist() == loaded.inputs.index.tolist()
    assert len(loaded.inputs) == 200
    assert 450 < loaded.inputs["row"].mean() < 550
    assert loaded.notes == ("A random 200 of the file's 1,000 rows were read.",)


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("shape", [(28, 28), (6, 5, 3)])
def test_a_flat_model_is_given_images(tmp_path, shape, stated):
    pixels = np.random.default_rng(0).integers(0, 256, (2, *shape), dtype=np.uint8)
    model = nn.Linear(pixels[0].size, 2)
    model.input_shape = (pixels[0].size,) if stated else None
    np.save(tmp_path / "x.npy", pixels)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    expected = torch.tensor(pixels / 255).float().reshape(2, *shape[:2], -1).permute(0, 3, 1, 2)
    for path in (tmp_path, tmp_path / "x.npy"):
        torch.testing.assert_close(torch.as_tensor(read_inputs(path, model).inputs[:]), expected)
        with pytest.raises(ns.InputError, match="the model takes"):
            read_inputs(path, SimpleNamespace(input_shape=(100,)))


def test_a_function_of_a_table_gets_every_column_but_the_label(read):
    model = ns.adapt(lambda table: table["a"].to_numpy())
    found = read("id,a,job,y / 1,5,Cook,0 / 2,,?,1 / 3,7,Clerk,1", model, label="y").inputs
    assert found.fillna({"a": 0, "job": ""}).to_numpy().tolist() == [[1, 5, "Cook"], [2, 0, ""], [3, 7, "Clerk"]]


def test_the_command_audits_and_verifies_a_sample_of_a_long_windows_file(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "€"]).assign(job=["café", "bar"] * 100)
    table.loc[::3, "a"] = np.nan
    columns = make_column_transformer((OneHotEncoder(), ["job"]), (SimpleImputer(), ["a", "b", "€"]))
    skops.io.dump(make_pipeline(columns, LogisticRegression()).fit(table, table["b"] > 0), tmp_path / "model.skops")
    table.to_csv(tmp_path / "data.csv", sep=";", decimal=",", na_rep="?", encoding="cp1252", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nullsight.files.inputs.MOST_ROWS", 50)
    for command in (
        "audit model.skops data.csv --explainer ig --rows 3 --no-sweep --fixes none --out report",
        "verify report model.skops --data data.csv",
    ):
        monkeypatch.setattr(sys, "argv", ["nullsight", *command.split()])
        with pytest.raises(SystemExit, match="0"):
            main()
    report = ns.load_report("report")
    assert report.subject["total"] == 50
    assert "A random 50 of the file's 200 rows were read." in report.notes
