"""What tables add. They come last, and take any model that can be called and any inputs that are numbers."""

from nullsight.core.family import Family
from nullsight.families.tables.adapter import Queries
from nullsight.families.tables.card import TableCard
from nullsight.families.tables.edits import TableEdits
from nullsight.families.tables.fitted import estimator_statistics, fingerprint
from nullsight.families.tables.resolve import resolve_numbers
from nullsight.families.tables.schema import TableSchema
from nullsight.families.tables.search import QuerySearch

FAMILY = Family(
    stored_classes=[TableEdits],
    adapters=[Queries()],
    schemas=[TableSchema],
    resolve=resolve_numbers,
    steps=[QuerySearch()],
    card=TableCard,
    fingerprint=fingerprint,
    training_statistics=estimator_statistics,
)
