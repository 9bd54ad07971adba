import os
from pathlib import Path

import pytest

from nullsight.experiments import datasets, training

pytest_plugins = ["striped"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sampled`, every case but the first is `slow`, which `make test` leaves out."""
    seen = set()
    for item in items:
        if item.get_closest_marker("sampled") and (item.path, item.originalname) in seen:
            item.add_marker(pytest.mark.slow)
        seen.add((item.path, item.originalname))


@pytest.fixture(scope="session")
def shared_data():
    if not (folder := os.environ.get("NULLSIGHT_DATA")):
        pytest.skip("NULLSIGHT_DATA does not name the folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def cancer():
    return datasets.breast_cancer()


@pytest.fixture(scope="session")
def narrow(cancer):
    """The paper's model, which has a kernel."""
    return training.train(lambda: training.mlp(30, 16, 16, 2), cancer.train_x, cancer.train_y, steps=300)


@pytest.fixture(scope="session")
def wide(cancer):
    """A model without a kernel."""
    return training.train(lambda: training.mlp(30, 64, 32, 2), cancer.train_x, cancer.train_y, steps=300)


@pytest.fixture
def quick_proofs(monkeypatch):
    """For tests of other things: an audit of few rows makes only the proofs that one of many rows would."""
    monkeypatch.setattr("nullsight.audits.planning._PROVED_IN_FULL", 1)
