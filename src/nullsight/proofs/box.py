"""Proofs over every move in a box, for chains of affine layers and ReLUs."""

from torch import Tensor

from nullsight.edits.table import TableEdits
from nullsight.proofs.chains import read_chain
from nullsight.proofs.intervals import Interval, IntervalProver
from nullsight.proofs.propagation import attribution_ranges, propagates
from nullsight.verifier.case import Case


class Propagation(IntervalProver):
    method = "bounds on the gradient were propagated through every move in the budget"

    def applies(self, case: Case) -> bool:
        space = case.space
        # A limit on the columns only narrows the box, but a switch leaves it.
        in_box = space.box is not None and not (isinstance(space, TableEdits) and space.switches)
        plain = in_box and case.model.gradients and not space.invisible and not case.x.isnan().any()
        return plain and propagates(case.explainer, read_chain(case.model, case.x))

    def exact_ranges(self, case: Case, tight: Tensor | bool) -> Interval:
        chain, (lo, hi) = read_chain(case.model, case.x), case.box.moves(case.x)
        assert chain is not None
        slack = 3 * case.box.slack(case.x.flatten(1).abs() + (hi - lo).to(case.x)) * (hi > lo)
        return attribution_ranges(case, chain, lo - slack, hi + slack, tight=tight is not False)
