"""What tree ensembles add."""

from nullsight.core.family import Family
from nullsight.families.trees.adapter import Trees
from nullsight.families.trees.adopted import shap_tree_adopter
from nullsight.families.trees.applicability import same_leaves
from nullsight.families.trees.bin_search import BinSearch, plainest_in_bins
from nullsight.families.trees.explainer import TreeSHAP, default_explainers, library_attributions, suit
from nullsight.families.trees.loading import load_ensemble
from nullsight.families.trees.model import fingerprint, monotone_columns, threshold_statistics, trees_of
from nullsight.families.trees.prover import BranchAndBound
from nullsight.families.trees.repair import Refit

FAMILY = Family(
    adapters=[Trees()],
    load=load_ensemble,
    steps=[BinSearch(), BranchAndBound()],
    symmetry=same_leaves,
    plainest=plainest_in_bins,
    library_attributions=library_attributions,
    explainers={"tree-shap": lambda data: TreeSHAP()},
    default_explainers=default_explainers,
    suit=suit,
    adopter=shap_tree_adopter,
    lookalikes=lambda model, x: None if trees_of(model) is None else [TreeSHAP()],
    monotone_columns=monotone_columns,
    repair=Refit(),
    stored_classes=[TreeSHAP],
    fingerprint=fingerprint,
    training_statistics=threshold_statistics,
)
