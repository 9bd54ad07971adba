import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from zoo import inputs

import nullsight as ns
from nullsight.cli.main import main
from nullsight.reports.wording.remedies import remedies

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
COLUMNS = ["age", "<script>", "=1+1", "[red]debt\x1b[2J", "rent", "years"]
QUICK = ("model.skops", "data.csv", "--label", "paid", "--out", "out", "--no-sweep")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(100 * inputs(60, 6).double().numpy(), columns=COLUMNS)
    paid = (table["age"] + table["rent"] > 100).map({True: "yes", False: "no"})
    for name, seed in (("model.skops", 0), ("retrained.skops", 1)):
        skops.io.dump(
            make_pipeline(StandardScaler(), MLPClassifier((3,), max_iter=60, random_state=seed)).fit(table, paid), name
        )
    table.assign(paid=paid).to_csv("data.csv", sep=";", decimal=",", index=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nullsight", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_audit_gate_and_verify(run, tmp_path):
    options = ("--explainer", "ig", "--hide", "age", "--epsilon", "1std", "--frozen", "rent", "--target", "yes")
    status, out, errors = run("audit", *QUICK, *options, "--fail-above", "0.05", "--junit", "out/junit.xml")
    assert (status, "gate failed" in errors, "can be forged" in out) == (1, True, True)
    report = ns.load_report("out")
    assert (report.threat.frozen, "'age'" in report.goal) == (["rent"], True)
    assert (report.findings[0].witnesses.targets == 1).all()
    assert ElementTree.parse("out/junit.xml").getroot().get("failures") == "2"
    assert not (tmp_path / "out" / ".unfinished").exists()
    assert run("verify", "out", "model.skops")[0] == 0
    status, out, _ = run("verify", "out", "retrained.skops")
    assert (status, "not the audited model" in out) == (1, True)


@pytest.mark.slow
def test_the_commands_that_a_report_prints_run_and_ask_the_same_question(run, tmp_path):
    table, defaulted = ns.make_loans(2000)
    model = xgboost.XGBClassifier(n_estimators=40, max_depth=3, enable_categorical=True).fit(table, defaulted)
    model.save_model("model.json")
    table.to_csv("my loans.csv", index=False)
    verified = ["age", "debt_ratio", "card_use", "years_employed"]
    (tmp_path / "audit.toml").write_text(
        f'cutoff = 0.3\nepsilon = "0.1std"\nreason-codes = 4\nfrozen = {verified}\nrows = 60\nsweep = false'
    )
    _, out, _ = run("audit", "model.json", "my loans.csv", "--config", "audit.toml", "--seed", "2", "--out", "out")
    first = ns.load_report("out")
    commands = [line.strip() for line in out.splitlines() if line.strip().startswith("nullsight ")]
    assert len(commands) == 2
    for command in commands:
        assert run(*shlex.split(command)[1:])[0] == 0
        again = ns.load_report("out-again")
        assert (again.goal, "age" in again.threat.frozen) == (first.goal, True)
        assert list(again.findings[0].verdict_of) == list(first.findings[0].verdict_of)
    (repair,) = (each for each in remedies(again, again.worst_first[0]) if each.command.startswith("nullsight repair"))
    assert [run(*shlex.split(command)[1:])[0] for command in repair.command.splitlines()] == [0, 0]
    assert ns.load_report("out-again-again").goal == first.goal


def test_classes_get_the_names_given_and_verify_needs_none(run):
    names = ("--class-name", "kept", "--class-name", "lost")
    options = ("--explainer", "ig", "--reason-codes", "2", "--adverse", "lost", "--fixes", "none", "--rows", "8")
    status, out, _ = run("audit", *QUICK, *options, *names)
    assert (status, "“lost”" in out) == (0, True)
    assert ns.load_report("out").subject["class_names"] == ["kept", "lost"]
    status, out, _ = run("verify", "out", "model.skops", "--data", "data.csv", "--label", "paid")
    assert (status, "This is the audited model" in out) == (0, True)
    assert run("audit", *QUICK, *options, *names, "--class-name", "third")[0] == 2


@pytest.mark.parametrize("records", [True, False])
def test_the_rows_and_the_terminal_hold_records_only_with_witnesses(run, records):
    options = ("--explainer", "ig", "--hide", "age", "--epsilon", "1std", "--fixes", "none", "--rows", "8")
    _, out, errors = run("audit", *QUICK, *options, "--witnesses" if records else "--no-witnesses")
    rows = pd.read_csv("out/rows.csv")
    assert rows.verdict.tolist() == ns.load_report("out").frame().verdict.tolist()
    assert (rows.edited.notna().any(), "plainest case" in out) == (records, records)
    assert "100% searched" in errors


def test_a_settings_file_is_overridden_by_the_command_line(run, tmp_path):
    (tmp_path / "audit.toml").write_text(
        'explainer = ["gradient"]\nrows = 7\nepsilon = 0.001\nfrozen = "age"\nfail-above = 0.9\nwitnesses = false'
    )
    assert run("audit", *QUICK, "--config", "audit.toml", "--rows", "9")[0] == 0
    stored = json.loads((tmp_path / "out" / "report.json").read_text("utf-8"))
    assert (stored["subject"]["audited"], stored["threat"]["epsilon"], stored["threat"]["frozen"]) == (
        9,
        0.001,
        ["age"],
    )
    assert stored["findings"][0]["explainer"] == "gradient"


def test_a_factorys_regressor_on_columns_named_by_year(run, tmp_path):
    (tmp_path / "yearly.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear(4, 1)\n")
    pd.DataFrame(inputs(40, 4), columns=range(2019, 2023)).to_csv("years.csv", index=False)
    arguments = ("audit", "yearly:build", "years.csv", "--out", "out", "--no-sweep", "--explainer", "ig")
    out = " ".join(run(*arguments)[1].split())
    assert "--task regression" in out
    assert "No --weights" in out
    assert run(*arguments, "--task", "regression")[0] == 0
    subject = ns.load_report("out").subject
    assert (subject["regressor"], subject["total"], subject["feature_names"][0]) == (True, 40, "2019")


def test_the_users_own_explainer(run, tmp_path):
    source = "import captum.attr\n\ndef build(model):\n    return captum.attr.InputXGradient(model)\n"
    (tmp_path / "shipped_explainer.py").write_text(source)
    assert run("audit", *QUICK, "--explainer", "shipped_explainer:build", "--rows", "8", "--epsilon", "2std")[0] == 0
    assert ns.load_report("out").findings[0].counts["forgeable"] > 0
    assert run("verify", "out", "model.skops")[0] == 1
    assert run("verify", "out", "model.skops", "--explainer", "shipped_explainer:build")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("audit", *QUICK, "--epsilon", "lots"), "--epsilon"),
        (("audit", *QUICK, "--hide", "debt"), "\\x1b"),
        (("audit", *QUICK, "--hide", "age", "--top", "2"), "one goal"),
        (("audit", *QUICK, "--target", "maybe"), "'yes'"),
        (("audit", *QUICK, "--device", "abacus"), "--device"),
        (("audit", *QUICK, "--config", "data.csv"), "settings"),
        (("audit", "model.skops", "missing.csv"), "missing.csv"),
        (("verify", "nowhere", "model.skops"), "no report"),
        (("reproduce", "table9"), "table1"),
    ],
)
def test_bad_input_exits_with_2(run, arguments, message):
    status, out, errors = run(*arguments)
    assert (status, out) == (2, "")
    assert message in errors
    assert "\x1b" not in errors


@pytest.mark.parametrize("name", ["trees", "breast-cancer", "digits"])
@pytest.mark.usefixtures("quick_proofs")
@pytest.mark.sampled
def test_the_demos(run, name):
    status, out, _ = run("demo", name, "--out", "out")
    assert status == 0
    assert "can be forged" in out
    assert ns.load_report("out").verdict == "forgeable"


@pytest.mark.slow
def test_a_figure_of_the_paper(run, tmp_path):
    assert run("reproduce", "figure2", "--out", "out")[0] == 0
    table = pd.read_csv("out/breast-cancer.csv")
    assert (table["top 5 kept, optimised"] < table["top 5 kept, Algorithm 2"]).all()
    assert table["largest logit change"].max() < 1e-4
    assert (tmp_path / "out" / "breast-cancer.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments", [["--help"], ["audit", "--help"], ["audit"], ["demo", "cats"], ["audit", "a", "b", "--rows", "x"]]
)
def test_help_and_usage_errors_do_not_import_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nullsight", *arguments], capture_output=True, text=True
    )
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "typer" in done.stderr
    assert "torch" not in done.stderr


def test_one_settings_file_with_a_threat_by_name_serves_audit_and_compare(run, tmp_path):
    table, defaulted = ns.make_loans(1500)
    table = table.select_dtypes("number")
    for name, depth, columns in (("stumps", 1, list(table)[1:]), ("deep", 5, list(table))):
        xgboost.XGBClassifier(n_estimators=30, max_depth=depth, n_jobs=1).fit(table[columns], defaulted).save_model(
            f"{name}.json"
        )
    table.assign(defaulted=defaulted).to_csv("loans.csv", index=False)
    changes = dict(zip(table, ["30%", ["-20%", 0], "0.5std", 2], strict=False))
    settings = (
        'label = "defaulted"\nreason-codes = 2\ncutoff = 0.3\nrows = 60\n'
        'sweep = false\nfixes = "none"\nout = "audit"\n[epsilon]\n'
    )
    (tmp_path / "audit.toml").write_text(
        settings + "".join(f"{name} = {json.dumps(change)}\n" for name, change in changes.items())
    )
    gate = ("loans.csv", "--config", "audit.toml", "--fail-above", "0.1", "--kind", "spill-over")
    assert run("audit", "stumps.json", *gate)[0] == 0
    assert run("audit", "deep.json", *gate)[0] == 1
    assert list(ns.load_report("audit").threat.epsilon.values())[:2] == [ns.Percent(30), (ns.Percent(-20), 0)]
    status, out, errors = run(
        "compare", "old=stumps.json", "deep.json", "loans.csv", "--config", "audit.toml", "--no-worse"
    )
    assert (status, "deep is worse than old" in errors, "AUC" in out) == (1, True, True)
    assert list(ns.load_report("nullsight-comparison").frame().index) == ["old", "deep"]
    with (tmp_path / "audit.toml").open("a") as file:
        file.write("[monotone]\nincome = 3\n")
    assert "expected 1 or -1" in run("repair", "deep.json", "loans.csv", "--config", "audit.toml")[2]
