"""What tree ensembles and additive models add."""

from typing import Any

from nullsight.core.explainer import Explainer
from nullsight.core.family import Family
from nullsight.families.trees.adapter import Trees
from nullsight.families.trees.additive.adapter import Stepwise, terms_fingerprint
from nullsight.families.trees.additive.explainer import Terms
from nullsight.families.trees.additive.steps import TermBounds, TermSearch
from nullsight.families.trees.adopted import shap_tree_adopter
from nullsight.families.trees.applicability import same_leaves
from nullsight.families.trees.bin_search import BinSearch, plainest_in_bins
from nullsight.families.trees.explainer import TreeSHAP, default_explainers, interventional, library_attributions, suit
from nullsight.families.trees.loading import load_ensemble
from nullsight.families.trees.model import (
    fingerprint,
    monotone_columns,
    restored_trees,
    stored_trees,
    threshold_statistics,
    trees_of,
)
from nullsight.families.trees.prover import BranchAndBound
from nullsight.families.trees.repair import Refit


def _terms(data: Any) -> Explainer:
    return Terms().prepare(data.model, data.rows, data.rows[:0], data.rows)


FAMILY = Family(
    adapters=[Trees(), Stepwise()],
    load=load_ensemble,
    steps=[TermBounds(), TermSearch(), BinSearch(), BranchAndBound()],
    symmetry=same_leaves,
    plainest=plainest_in_bins,
    library_attributions=library_attributions,
    explainers={"tree-shap": lambda data: TreeSHAP(), "terms": _terms},
    default_explainers=default_explainers,
    suit=suit,
    adopter=shap_tree_adopter,
    lookalikes=lambda model, x: None if trees_of(model) is None else [TreeSHAP()],
    interventional=interventional,
    monotone_columns=monotone_columns,
    stored_model=stored_trees,
    restored_model=restored_trees,
    repair=Refit(),
    stored_classes=[TreeSHAP, Terms],
    fingerprint=lambda *given: fingerprint(*given) or terms_fingerprint(*given),
    training_statistics=threshold_statistics,
)
