import lightgbm
import numpy as np
import pandas as pd
import pytest
from torch import nn

import nullsight as ns
from nullsight.core.models.adapted import Adapted
from nullsight.families.tables.opening import encode
from nullsight.files.inputs import read_inputs

NAMED = Adapted(nn.Linear(2, 1), feature_names=["age", "net income"])
NAMELESS = nn.Linear(2, 1)
ROWS = [[34, 5.5], [51, 1.5], [29, 7]]


@pytest.fixture
def read(tmp_path):
    def read(content, model, **options):
        (tmp_path / "data.csv").write_text(content.replace(" / ", "\n"))
        return read_inputs(tmp_path / "data.csv", model, **options)

    return read


@pytest.mark.parametrize(
    ("content", "model", "options", "note"),
    [
        ("Net_Income,y,AGE / 5.5,a,34 / 1.5,,51 / 7,b,29", NAMED, {}, "'y' left out: not used"),
        ("34,5.5 / 51,1.5 / 29,7", NAMED, {}, "file has no column names"),
        ("34,5.5,0 / 51,1.5,1 / 29,7,0", NAMED, {"label": "-1"}, "2 left out: the label"),
        ("customerID,a,b,sick / 7,34,5.5,0 / 3,51,1.5,1 / 9,29,7,0", NAMELESS, {"label": "sick"}, "'customerID' left"),
        ("n,a,b,class / 1,34,5.5,0 / 2,51,1.5,1 / 3,29,7,0", NAMELESS, {}, "'class' left out: taken for the label"),
        ("a,c,b / 34,1,5.5 / 51,5,1.5 / 29,0,7", NAMELESS, {"drop": ["c"]}, "'c' left out: as asked"),
        ("b,c,a / 5.5,0,34 / 1.5,0,51 / 7,0,29", NAMELESS, {"names": ["a", "b"], "label": "y"}, "'c' left out"),
    ],
)
def test_columns_reach_their_places(read, content, model, options, note):
    loaded = read(content, model, **options)
    assert encode(model, loaded.inputs).tolist() == ROWS
    assert note in " ".join(loaded.notes)


@pytest.mark.parametrize(
    ("content", "model", "options", "message"),
    [
        ("age,net incme / 1,2 / 3,4", NAMED, {}, "no column 'net income'.*Did you mean 'net incme'"),
        ("age,age,net income / 1,2,3", NAMED, {}, "2 columns called 'age'"),
        ("age,net income / 1,2 / 3,4", NAMED, {"label": "age"}, "cannot be the label"),
        ("age,net income,y / 1,2,0", NAMED, {"label": "z"}, "no column 'z'"),
        ("1,34,5.5 / 2,51,1.5 / 3,29,7", NAMED, {}, "no header and 3 columns"),
        ("age;net income / 1;2,5 / 3;high / 4;1,5", NAMED, {}, "Row 3 .* 'high' in the column 'net income'"),
        ("age,net income / 1,2 / 3,inf", NAMED, {}, "Row 3 .* infinite"),
        ("a,b,sick / 5,2,0 / 3,4,1", NAMELESS, {}, "3 columns .* takes 2.*--label"),
        ("id,a / 5,2 / 3,4", NAMELESS, {}, "besides 'id'"),
        ("a,city,sick / 5,Oslo,0 / 3,Lima,1", NAMELESS, {}, "--label"),
    ],
)
def test_doubts_stop_the_reading(read, content, model, options, message):
    with pytest.raises(ns.InputError, match=message):
        read(content, model, **options)


def test_an_estimator_gets_a_files_infinities(read):
    model = lightgbm.LGBMRegressor(n_estimators=1, verbose=-1).fit(pd.DataFrame({"a": [1, 2], "ratio": [3, 4]}), [0, 1])
    assert read("a,ratio / 1,2.5 / 3,inf / 4,-inf", ns.adapt(model)).inputs.ratio.tolist() == [2.5, np.inf, -np.inf]


def test_categories_take_the_models_spelling(read):
    levels = {"zip": ["007", "120"], "job": [" Clerk", "None"], "owner": [False, True]}
    model = Adapted(nn.Linear(7, 1), feature_names=list(levels), categories=levels)
    loaded = read("zip,job,owner / 120,None,TRUE / 007,Clerk,false /  / 7,,1", model)
    assert loaded.inputs.fillna("").to_numpy().tolist() == [
        ["120", "None", True],
        ["007", " Clerk", False],
        ["007", "", True],
    ]


def test_arrays(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    loaded = read_inputs(tmp_path / "x.npy", NAMELESS)
    assert isinstance(loaded.inputs, np.memmap)
    assert loaded.inputs.tolist() == ROWS
    np.savez(tmp_path / "x.npz", X=np.fliplr(ROWS), y=[0, 1, 0], feature_names=["net income", "age"])
    assert read_inputs(tmp_path / "x.npz", NAMED).inputs.to_numpy().tolist() == ROWS
    np.save(tmp_path / "records.npy", pd.DataFrame(ROWS, columns=NAMED.feature_names).to_records())
    assert read_inputs(tmp_path / "records.npy", NAMED).inputs.to_numpy().tolist() == ROWS
    np.savez(tmp_path / "split.npz", train=np.zeros((4, 2)), test=ROWS)
    with pytest.raises(ns.InputError, match=r"split\.npz:NAME"):
        read_inputs(tmp_path / "split.npz", NAMELESS)
    assert read_inputs(f"{tmp_path}/split.npz:test", NAMELESS).inputs.tolist() == ROWS


def test_arrays_of_8_bit_images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 6, 5, 3), dtype=np.uint8)
    np.save(tmp_path / "x.npy", pixels)
    loaded = read_inputs(tmp_path / "x.npy", nn.Conv2d(3, 1, 1))
    np.testing.assert_allclose(loaded.inputs * 255, pixels.transpose(0, 3, 1, 2), rtol=1e-6)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.array([[{}, 1]]), "pickled"), (np.array([[[1, 2]], [[3, np.nan]]]), r"index \[1, 0, 1\]")],
)
@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_bad_arrays(array, message, save, name, tmp_path):
    save(tmp_path / name, array)
    with pytest.raises(ns.InputError, match=message):
        read_inputs(tmp_path / name, NAMELESS)


def test_a_measurement_called_index_is_a_feature(tmp_path):
    (tmp_path / "a.csv").write_text("index,b,c,y\n0.5,1.5,2,0\n0.7,2.5,3,1\n0.2,0.5,4,1\n")
    assert list(read_inputs(tmp_path / "a.csv", nn.Linear(3, 2), label="y").inputs.columns) == ["index", "b", "c"]
    assert list(read_inputs(tmp_path / "a.csv", nn.Linear(3, 2)).inputs.columns) == ["index", "b", "c"]
