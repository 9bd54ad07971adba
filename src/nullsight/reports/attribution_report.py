"""The report of `ns.audit`."""

from typing import TYPE_CHECKING, Any

from nullsight.reports.attribution_page import notebook_cell, page
from nullsight.reports.attributions import AttributionResults
from nullsight.reports.rows import find_card, row_frame
from nullsight.reports.wording.findings import in_brief

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class AttributionReport(AttributionResults):
    """What `ns.audit` returns: its findings, with the ways to show them."""

    def __repr__(self) -> str:
        return in_brief(self)

    def _repr_html_(self) -> str:
        return notebook_cell(self)

    def frame(self) -> pd.DataFrame:
        """A line for each audited row and finding.

        The columns are `row` (the index label), `explainer`, `scope`, `verdict`, `kind`, `forged_at` and `safe_below`
        (in multiples of the threat's ε; NaN where there is none), a letter's highest `removable` reason, and a stored
        witness's `edits` and what was `edited`.
        """
        return row_frame(self)

    def plot(self, row: Any, *, explainer: str | None = None, scope: str | None = None) -> Figure:
        """A Matplotlib figure of one row's forgery. `row` is its label, as in `frame()`.

        It is from the worst finding that forged the row, among those of `explainer` and `scope` if they are given.
        """
        return find_card(self, row, explainer, scope).plot()

    def html(self) -> str:
        return page(self)
