"""Scorecards, EBMs and linear models, against their libraries and against enumeration."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from enumerated import all_edits, changes_letter, whole_table
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
from lender import applicants, pipeline
from optbinning import BinningProcess, Scorecard
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, SplineTransformer, StandardScaler

import nullsight as ns

pytestmark = pytest.mark.filterwarnings(
    "ignore:Missing values detected", "ignore:Detected multiclass", "ignore::FutureWarning"
)
QUICK = {"sweep": False, "fixes": False, "progress": False}
WHOLE, LABELS = whole_table(3, width=5)
BOOSTING = {
    "outer_bags": 1,
    "max_rounds": 150,
    "n_jobs": 1,
    "smoothing_rounds": 0,
    "interaction_smoothing_rounds": 0,
    "learning_rate": 0.1,
}


@cache
def lending():
    """With blanks, categories, and a special code for an unknown age."""
    table, declined = applicants(1000)
    table = table.drop(columns="note")
    table.loc[table.index[::9], "age"] = -9
    return table, declined


def binning(table):
    categories = [name for name in ("job", "home") if name in table]
    return BinningProcess(list(table), categorical_variables=categories, special_codes=[-9, "cook"], max_n_prebins=8)


def test_an_ebm_s_terms_are_its_own_with_each_pair_as_a_reason():
    table, declined = lending()
    model = ExplainableBoostingClassifier(interactions=[(0, 2), (1, 3)], **BOOSTING).fit(table, declined)
    assert np.allclose(ns.Terms()(model, table), model.eval_terms(table), atol=1e-12)
    report = ns.audit(model, table, goal=ns.ReasonCodes(6), switches=1, rows=20, **QUICK)
    assert [finding.explainer for finding in report.findings] == ["terms"]
    assert report.findings[0].kinds["spill-over"] == 0 < report.findings[0].counts["forgeable"]
    assert ns.verify(report, model, inputs=table)
    assert ns.attack(model, table[:5], "terms", goal=ns.Hide(["income & debt"]), reference=table).clean.shape == (5, 8)


def test_an_ebm_of_several_classes_or_of_amounts_gives_its_own_terms():
    table, _ = lending()
    model = ExplainableBoostingClassifier(interactions=0, **BOOSTING).fit(table, table.age // 20 % 3)
    assert np.allclose(ns.Terms()(model, table, target=2), model.eval_terms(table)[..., 2])
    model = ExplainableBoostingRegressor(interactions=0, **BOOSTING).fit(
        table.drop(columns="years"), table.years + table.age
    )
    assert np.allclose(ns.Terms()(model, table), model.eval_terms(table.drop(columns="years")))


def test_a_scorecard_s_terms_are_its_points_below_the_best():
    table, declined = lending()
    scaling = {"scaling_method": "pdo_odds", "scaling_method_params": {"pdo": 20, "odds": 50, "scorecard_points": 600}}
    card = Scorecard(binning(table), LogisticRegression(), **scaling)
    card.fit(table, declined, metric_special="empirical", metric_missing="empirical")
    lost = card.table().groupby("Variable").Points.max()[table.columns] - card.transform(table)
    assert np.allclose(ns.Terms()(card, table, target=1) * 20 / np.log(2), lost)


def test_a_linear_model_s_terms_are_measured_from_the_mean_of_its_features():
    table, declined = lending()
    model = make_pipeline(binning(table), LogisticRegression()).fit(table, declined)
    terms = model[0].transform(table) * model[1].coef_[0]
    assert np.allclose(ns.Terms(table)(model, table), terms - terms.mean())
    model = pipeline(LogisticRegression()).fit(table, declined)
    logits = model.decision_function(table)
    assert np.allclose(ns.Terms(table)(model, table).sum(1), logits - logits.mean())


MODELS = {
    "scorecard": lambda: Scorecard(binning(WHOLE), LogisticRegression()),
    "ebm": lambda: ExplainableBoostingClassifier(interactions=0, **BOOSTING),
    "pairs": lambda: ExplainableBoostingClassifier(interactions=[(0, 1), (2, 3)], **BOOSTING),
    "bins": lambda: make_pipeline(KBinsDiscretizer(4, strategy="uniform"), LogisticRegression()),
    "linear": lambda: make_pipeline(FunctionTransformer(np.log1p), StandardScaler(), LogisticRegression()),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "rules", [{"keep": "label"}, {"keep": "label", "edits": 1}, {"tolerance": 0.02, "keep": "probabilities"}]
)
def test_verdicts_are_those_of_enumeration(name, rules):
    model = MODELS[name]().fit(WHOLE, LABELS)
    rows, explainer = WHOLE[model.predict(WHOLE) == 1][:30], ns.Terms(WHOLE, origin="mean")
    result = ns.attack(model, rows, explainer, ns.Threat(1, bounds=(0, 11), step=1, **rules), ns.ReasonCodes(2))
    edits = [all_edits(row, [(-1, 0, 1)] * 5) for row in rows.to_numpy()]
    every = pd.DataFrame(np.vstack(edits), columns=WHOLE.columns)
    ends = np.cumsum([len(own) for own in edits])[:-1]
    answers = zip(
        edits,
        np.split(explainer(model, every, 1).numpy(), ends),
        np.split(model.predict_proba(every)[:, 1], ends),
        strict=True,
    )
    forged, changed = [], []
    for row, clean, risk, (edited, terms, risks) in zip(
        rows.to_numpy(), result.clean.numpy(), model.predict_proba(rows)[:, 1], answers, strict=True
    ):
        allowed = (
            (risks > 0.5)
            & (abs(risks - risk) <= rules.get("tolerance", 1))
            & ((edited != row).sum(1) <= rules.get("edits", 5))
        )
        forged.append(changes_letter(clean, terms[allowed], 2, 0.05).any())
        changed.append(changes_letter(clean, terms[allowed], 2, 0).any())
    assert 0 < sum(forged) <= sum(changed) < 30
    assert not (result.certified.numpy() & changed).any()
    # A smooth term is bounded as if its column could hold fractions too.
    misses = 3 * (name == "linear")
    assert (result.forged.numpy() != forged).sum() <= misses
    assert (result.certified.numpy() == changed).sum() <= misses


@pytest.mark.parametrize("goal", [ns.TopK(1), ns.ReasonCodes(2, groups={"means": ["income", "debt"]})])
@pytest.mark.parametrize("binned", [False, True])
@pytest.mark.sampled
def test_every_row_is_decided_with_blanks_special_codes_and_a_switch(goal, binned):
    table, declined = lending()
    model = (Scorecard(binning(table), LogisticRegression()) if binned else pipeline(LogisticRegression())).fit(
        table, declined
    )
    report = ns.audit(model, table, goal=goal, switches=1, keep="label", rows=60, scopes=["any"], **QUICK)
    (finding,) = report.findings
    assert finding.counts["inconclusive"] == finding.kinds["spill-over"] == 0
    # Beside smooth terms, a switch is bounded as if a part of it could be taken.
    assert finding.counts["unbroken"] <= (not binned)
    assert finding.counts["forgeable"] > 0 < finding.counts["certified"]
    assert not report.cautions


def test_a_linear_model_is_not_blamed_for_following_the_facts():
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(table := WHOLE + 0.5, LABELS)
    page = ns.audit(model, table, rows=40, **QUICK).html()
    assert "The explanation follows the facts" in page
    assert "not rely" not in page


def test_a_scorecard_s_reason_that_falls_to_nothing_has_changed():
    table = WHOLE[["a", "b"]]
    card = Scorecard(binning(table), LogisticRegression()).fit(table, LABELS)
    rows = table[card.predict(table) == 1]
    result = ns.attack(
        card, rows[rows.b == 11][:5], "terms", ns.Threat({"a": 11}, keep="label"), ns.ReasonCodes(4, adverse=1)
    )
    lowest = card.predict(rows[rows.b == 11][:5].assign(a=0.0)) == 1
    assert (result.forged | result.restated).tolist() == lowest.tolist()


def test_terms_that_cannot_be_bounded_are_explained_and_never_certified():
    table = WHOLE + 0.5
    curved = make_pipeline(SplineTransformer(), LogisticRegression()).fit(table, LABELS)
    result = ns.attack(curved, table[:10], "terms", ns.Threat(0.01), reference=table)
    assert np.allclose(
        result.clean.sum(1), (curved.decision_function(table) - curved.decision_function(table).mean())[:10]
    )
    assert not result.certified.any()
    with pytest.raises(ns.InputError, match="treat each column"):
        ns.Terms(table)(make_pipeline(PCA(), LogisticRegression()).fit(table, LABELS), table)


def test_under_a_logarithmic_link_the_sum_of_the_terms_is_not_what_is_held():
    table = WHOLE + 0.5
    model = PoissonRegressor(alpha=0).fit(table, np.exp(table.a / 9 + table.b / 10 - 6))
    result = ns.attack(model, table[:30], "terms", ns.Threat({"a": 2}, tolerance=0.02), reference=table)
    wide = ns.attack(model, table[:30], "terms", ns.Threat({"a": 2}, tolerance=100), reference=table)
    assert result.forged.any()
    assert not (result.certified & wide.forged).any()


def test_a_scorecard_is_not_understated_and_its_letters_load_for_no_other(tmp_path):
    table, declined = lending()
    card, other = (
        Scorecard(binning(table), LogisticRegression()).fit(table, labels) for labels in (declined, 1 - declined)
    )
    assert ns.crosscheck(card, table).understated == []
    ns.proved_reasons("terms", card, table, ns.Threat({"age": 1})).save(path := tmp_path / "letters.safetensors")
    assert ns.load_hardened(path, model=card).marked_letter(table.iloc[0])
    with pytest.raises(ns.InputError, match="another model"):
        ns.load_hardened(path, model=other)
