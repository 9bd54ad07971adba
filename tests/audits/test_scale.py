"""Executors and resuming. Every cluster here lives on 127.0.0.1, in processes that the test starts."""

import multiprocessing
import os
import signal
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster
from zoo import inputs, small

import nullsight as ns
from nullsight.audits import execution
from nullsight.core.schema import Schema

MODEL, X = small(7, 3, 2), inputs(110, 7)


def audit(model=MODEL, x=X, **options):
    options = {
        "explainers": [ns.InputXGradient()],
        "threat": ns.Threat(0.2),
        "rows": "all",
        "sweep": False,
        "fixes": False,
    } | options
    return ns.audit(model, x, **options)


@pytest.fixture(scope="module", autouse=True)
def _five_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Schema, "chunk_size", 25)
        patch.setattr("nullsight.audits.planning._PROVED_IN_FULL", 1)
        yield


@pytest.fixture(scope="module")
def expected():
    findings = audit().findings
    assert 0 < findings[0].counts["forgeable"] < len(X)
    return findings


class Killing(Executor):
    """Kills a worker once the last chunk has been handed out."""

    def __init__(self, inner, victim):
        self.inner, self.victim, self.count = inner, victim, 0

    def submit(self, *args):
        future, self.count = self.inner.submit(*args), self.count + 1
        if self.count == 5:
            os.kill(self.victim(), signal.SIGKILL)
        return future


@pytest.mark.slow
def test_threads(expected):
    with ThreadPoolExecutor(3) as pool:
        assert audit(executor=pool).findings == expected


@pytest.mark.slow
def test_a_process_pool_that_loses_a_worker(expected):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        victim = pool.submit(os.getpid).result()
        assert audit(executor=Killing(pool, lambda: victim)).findings == expected


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker(expected, tmp_path):
    options = {"host": "127.0.0.1", "processes": True, "dashboard_address": None, "local_directory": str(tmp_path)}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        victim = next(iter(client.run(os.getpid).values()))
        assert audit(executor=Killing(client.get_executor(), lambda: victim)).findings == expected


def test_resuming_does_only_what_is_left_and_refuses_another_audit(expected, tmp_path, monkeypatch):
    real, calls = execution.audit_chunk, []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(execution, "audit_chunk", interrupted)
    with pytest.raises(KeyboardInterrupt):
        audit(checkpoint=tmp_path)
    for options in ({}, {"seed": 1}):
        with pytest.raises(ns.InputError, match=r"interrupted audit.*resume=True"):
            audit(checkpoint=tmp_path, **options)
    for changed, name in (
        ({"model": small(7, 3, 2, seed=1)}, "model"),
        ({"x": X + 1}, "data"),
        ({"seed": 1}, "options"),
    ):
        with pytest.raises(ns.InputError, match=f"Cannot resume.*{name}"):
            audit(checkpoint=tmp_path, resume=True, **changed)
    with monkeypatch.context() as patch:
        patch.setattr(type(MODEL[1]), "forward", lambda _, z: z.tanh())
        with pytest.raises(ns.InputError, match="model's outputs"):
            audit(checkpoint=tmp_path, resume=True)
    assert audit(checkpoint=tmp_path, resume=True).findings == expected
    assert len(calls) == 3 + 3


@pytest.mark.slow
def test_a_complete_checkpoint_survives_a_repeat_and_makes_way_for_another_audit(expected, tmp_path):
    audit(checkpoint=tmp_path)
    assert audit(checkpoint=tmp_path, time_budget=0).verdict == "inconclusive"
    assert audit(checkpoint=tmp_path, time_budget=0, resume=True).findings == expected
    other = audit(x=X[:30])
    assert audit(x=X[:30], checkpoint=tmp_path).findings == other.findings
    assert len(list(tmp_path.glob("chunk-*.done"))) == 2


def test_a_spent_time_budget_never_passes():
    report = audit(time_budget=0)
    assert report.verdict == "inconclusive"
    assert "time budget" in " ".join(report.notes)


def test_workers_give_the_same_report(expected):
    assert audit(workers=2).findings == expected
    with pytest.raises(ns.InputError, match="workers is 0"):
        audit(workers=0)
