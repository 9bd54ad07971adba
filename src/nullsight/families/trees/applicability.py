"""Which cases are about an ensemble's bins. Asking this does not load the compiled search."""

from torch import Tensor

from nullsight.core.case import Case
from nullsight.core.contract import built_in, is_exactly
from nullsight.core.edits import Box
from nullsight.families.tables.edits import TableEdits
from nullsight.families.trees.additive.adapter import StepwiseModel
from nullsight.families.trees.additive.explainer import Terms
from nullsight.families.trees.adopted import tree_twin
from nullsight.families.trees.edits import SameLeaves
from nullsight.families.trees.model import trees_of

TABLE_SPACES = (Box, TableEdits, SameLeaves)


def same_leaves(case: Case, examples: Tensor) -> SameLeaves | None:
    return None if (trees := trees_of(case.model)) is None else SameLeaves(case.space, trees)


def is_binned(case: Case) -> bool:
    """Whether the model is an ensemble that was read, the edits are a table's, and each column has an attribution."""
    if is_terms(case):
        return isinstance(case.space, TABLE_SPACES)
    if (trees := trees_of(case.model)) is None:
        return False
    from nullsight.families.trees.search.leaves import fits

    known = isinstance(case.space, TABLE_SPACES) and case.shape == case.x.shape[1:]
    return known and fits(trees)


def is_terms(case: Case) -> bool:
    """Whether the attributions are a stepwise model's own terms: those of TreeSHAP on its trees, but for constants."""
    return type(case.explainer) is Terms and isinstance(case.model, StepwiseModel)


def is_tree_shap(case: Case) -> bool:
    """Whether the attributions are TreeSHAP's on every row, not merely like them, and the bins hold every edit."""
    known = built_in(case.explainer) and is_exactly(case.space, TABLE_SPACES)
    if is_terms(case):
        return known
    if (trees := trees_of(case.model)) is None or not (known and is_binned(case)):
        return False
    space = getattr(case.space, "inner", case.space)
    switched = space.options if isinstance(space, TableEdits) and space.switches else ()
    return trees.unnamed_levels.isdisjoint(switched) and tree_twin(case.explainer, exact=True) is not None
