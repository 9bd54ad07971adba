"""What a crosscheck measured of each column, and from which figures a column counts as understated."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from nullsight.reports.intervals import wilson
from nullsight.reports.pages import percent

# Honest explanations of correlated columns differ from the population's by up to about 1.6 times in size.
TIMES = 2.0
# Rough ones, such as LIME's, fall short of that size by up to 5 times, and of what real rows show by 2.5.
_TIMES_IF_ROUGH = (8.0, 3.0)
# They also leave a column out of up to half of the letters where it belongs, and out of more where it seldom does.
LEFT_OUT, _SELDOM, _FEWEST_LETTERS = 0.5, 0.1, 30
# A random background lies this many standard errors from the population in under one of 100,000 columns.
STANDARD_ERRORS = 4.5
# A column matters if it has this share of all columns' importance, or of the output's spread. A rough explanation
# names only the main columns, so there it takes three times as much.
_MATTERS, MATTERS_TO_OUTPUT = 0.03, 0.1
# A background's bias matters if it is this share of the column's importance.
_BIAS = 0.25


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


class Letters(NamedTuple):
    """Of the `rows` with this `decision` and `value` of a column, the letters where it `belongs`, and is `left_out`.

    The value is empty for all rows together.
    """

    decision: str
    value: str
    rows: int
    belongs: int
    left_out: int

    @property
    def share(self) -> Estimate:
        return Estimate(self.left_out / max(self.belongs, 1), *wilson(self.left_out, self.belongs))


@dataclass(frozen=True)
class ColumnCheck:
    """One column or group. Sizes are in the output's units, and a figure that could not be measured is None.

    Attributes:
        claimed: The mean size of its attribution in the explanation that is checked.
        spread: The standard deviation of that attribution.
        population: The mean size of its interventional SHAP value over the whole population.
        dependence: The root of the rise in error when the outputs of real rows are predicted without it.
        letters: How often it is left out of letters where it belongs.
        bias: How far the explainer's background moves its attribution towards leaving letters.
        standard_errors: The same in standard errors of a random background of that size.
    """

    name: str
    claimed: Estimate
    spread: Estimate
    population: Estimate | None = None
    dependence: Estimate | None = None
    letters: Sequence[Letters] = ()
    bias: float | None = None
    standard_errors: float | None = None

    @classmethod
    def restored(cls, data: Mapping[str, Any]) -> Self:
        estimates = {
            name: data[name] and Estimate(*data[name]) for name in ("claimed", "spread", "population", "dependence")
        }
        return cls(**{**data, **estimates, "letters": [Letters(*counts) for counts in data["letters"]]})

    @property
    def all_letters(self) -> Letters | None:
        """Those of every decision together."""
        whole = [letters for letters in self.letters if not letters.value]
        return Letters("", "", *map(sum, list(zip(*whole, strict=True))[2:])) if whole else None

    @property
    def worst_letters(self) -> Letters | None:
        """Of the rows in whose letters it often belongs, those that it is most surely left out of."""
        often = (own for own in self.letters if own.belongs >= max(_SELDOM * own.rows, _FEWEST_LETTERS))
        return max(often, key=lambda letters: (letters.share.low, letters.belongs), default=None)


@dataclass(frozen=True)
class Crosschecked:
    """One explanation on so many `rows`, whose outputs' standard deviation is `scale`; and what is `unchecked`."""

    columns: Sequence[ColumnCheck]
    rows: int
    scale: float
    unchecked: Sequence[str]
    # Whether the attributions do not add up to the outputs, and so can be compared only by their shares.
    rough: bool = False

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restored(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{**data, "columns": list(map(ColumnCheck.restored, data["columns"]))})

    @cached_property
    def evidence(self) -> dict[str, dict[str, str]]:
        """For each understated column, a sentence from each check that shows it."""
        total = sum(column.population.value for column in self.columns if column.population)
        return {column.name: own for column in self.columns if (own := dict(self._evidence(column, total)))}

    def _evidence(self, column: ColumnCheck, total: float) -> Iterator[tuple[str, str]]:
        population, dependence, letters = column.population, column.dependence, column.worst_letters
        in_size, times, main = (*_TIMES_IF_ROUGH, 3) if self.rough else (TIMES, TIMES, 1)
        matters = population is not None and population.value >= main * _MATTERS * total
        if population and matters and population.low > in_size * column.claimed.high:
            yield "size", f"It is given {_part(column.claimed, population)} of its importance over the population."
        if letters and letters.share.low > LEFT_OUT:
            among = f" for rows decided as {letters.decision}" * bool(letters.decision)
            among += f" in which it is {letters.value}" * bool(letters.value)
            yield (
                "letters",
                f"It is left out of {letters.left_out:,} of the {letters.belongs:,} letters where it belongs{among}.",
            )
        if (
            population
            and matters
            and (column.standard_errors or 0) > STANDARD_ERRORS
            and (column.bias or 0) > _BIAS * population.value
        ):
            errors = f"{column.standard_errors:.0f} standard errors"
            yield (
                "background",
                f"The explainer's background lies {errors} from the population in it, which lowers its part.",
            )
        if dependence and dependence.low > max(times * column.spread.high, main * MATTERS_TO_OUTPUT * self.scale):
            yield (
                "real rows",
                f"Its attribution accounts for {_part(column.spread, dependence)} of what real rows show it to do.",
            )


def _part(claimed: Estimate, measured: Estimate) -> str:
    return percent(claimed.value / measured.value)
