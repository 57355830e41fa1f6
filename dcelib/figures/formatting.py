"""Numbers and tables as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import Template
from markupsafe import Markup

__all__ = ["Table", "format_number", "format_with_range"]

NEGLIGIBLE = 5e-6  # in any of the library's units
_TABLE = Template(
    "<table><thead><tr>{% for header in headers %}<th>{{ header }}</th>{% endfor %}</tr></thead><tbody>"
    "{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}"
    "</tbody></table>",
    autoescape=True,
)


@dataclass(frozen=True)
class Table:
    """Rows that show as HTML. A cell stays text unless it is `Markup`."""

    headers: Sequence[Any]
    rows: Sequence[Sequence[Any]]

    def __html__(self) -> str:
        return Markup(_TABLE.render(headers=self.headers, rows=self.rows))

    _repr_html_ = __html__


def format_number(value: float | None, digit_count: int = 3) -> str:
    """Format `value` to `digit_count` significant digits, with no exponent.

    Parameters
    ----------
    value : float or None
        None and NaN give a dash.
    digit_count : int

    Examples
    --------
    >>> format_number(0.0413548)
    '0.0414'
    """
    if value is None or not np.isfinite(value):
        return "–" if value is None or np.isnan(value) else "∞"
    if abs(value) < NEGLIGIBLE:
        return "0"
    return np.format_float_positional(float(value), digit_count, fractional=False, trim="-")


def format_with_range(value: float, ends: Sequence[float]) -> Markup:
    """Format a value, and its interval in smaller type where it has one.

    Parameters
    ----------
    value : float
    ends : (low, high)
        NaN where there is no interval.

    Examples
    --------
    >>> print(format_with_range(0.25, [0.2, 0.31]))
    0.25 <small>(0.2 to 0.31)</small>
    """
    template = "{} <small>({} to {})</small>" if not np.isnan(ends).all() else "{}"
    digit_count = 3 + (format_number(value) in map(format_number, ends))  # a narrow interval needs one more
    return Markup(template).format(*(format_number(each, digit_count) for each in [value, *ends]))
