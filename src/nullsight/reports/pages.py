"""Rendering pages and the pictures inside them. Users' text is escaped everywhere."""

import base64
import html
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#1f5fa8", "#c2410c", "#2f7d4f", "#7b4ba3", "#a07800", "#0e7c86", "#b0306a", "#555555")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "nullsight",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def percent(share: float) -> str:
    """Rounded, but never to 0% or 100% unless it is."""
    return f"{share:.0%}" if share in (0, 1) or 0.01 <= share <= 0.99 else f"{min(max(share, 0.001), 0.999):.1%}"


def number(value: float, digits: int = 4) -> str:
    """Rounded to `digits` significant ones, but never in its whole part, and never with an exponent."""
    if not math.isfinite(value):
        return str(value)
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return f"{Decimal(f'{value + 0.0:.{digits}g}'):,f}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader("nullsight", path) for path in ("reports/templates", "families")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "number": number}
    return environment


def render(template: str | Path, **context: Any) -> str:
    """A template of this package by its name, or another package's by its path."""
    if isinstance(template, Path):
        return _environment().from_string(template.read_text("utf-8")).render(context)
    return _environment().get_template(template).render(context)


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """A figure in the reports' style, in inches. It leaves pyplot and the user's settings alone."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained")


def embedded(figure: Figure, kind: str = "svg") -> str:
    """The figure as an address for `<img src>`: `svg`, `png` or `jpeg`. Call it inside `drawing`."""
    buffer = io.BytesIO()
    undated: Any = {"metadata": {"Date": None, "Creator": None}} if kind == "svg" else {}
    figure.savefig(buffer, format=kind, dpi=110, **undated)
    return f"data:image/{'svg+xml' if kind == 'svg' else kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def shown_in_notebooks(figure: Figure) -> Figure:
    """A notebook shows a figure by itself only once pyplot has been used."""
    vars(figure)["_repr_png_"] = partial(_as_png, figure)
    return figure


def _as_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def framed(page: str) -> str:
    """A page for a notebook, in a frame that keeps its styles to itself."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:720px;border:0"></iframe>'
