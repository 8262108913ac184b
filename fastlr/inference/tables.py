"""Tables of estimates, as text, as HTML and as data frames."""

import html
import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastlr.errors import escape_unprintable

_MAX_PRINTED_ROWS = 200  # to_frame() has all rows
_MIN_PRINTED_P_VALUE = 1e-300
_FORMATS = {"z": ".2f", "p_value": "#.3g"}


@dataclass(frozen=True, repr=False, eq=False)
class EstimateTable(ABC):
    """Named estimates with their tests and confidence intervals."""

    title: str
    names: np.ndarray
    p_value: np.ndarray
    conf_int: np.ndarray
    alpha: float
    degrees_of_freedom: float
    notes: tuple[str, ...]

    @abstractmethod
    def _get_columns(self) -> dict[str, np.ndarray]:
        """Return the columns of the data frame."""

    def _get_test_columns(self, z: np.ndarray) -> dict[str, np.ndarray]:
        lower, upper = self.conf_int.T
        return {"z": z, "p_value": self.p_value, "lower": lower, "upper": upper}

    def _list_printed_columns(self) -> list[tuple[str, np.ndarray]]:
        return list(self._get_columns().items())

    def _list_footer_lines(self) -> list[str]:
        return list(self.notes)

    def _make_frame(self, columns: dict[str, Any], backend: Any) -> Any:
        frame = nw.from_dict({"name": self.names.tolist()} | columns, backend=backend)
        return nw.maybe_set_index(frame, "name").to_native()

    def _format_cells(self) -> list[list[str]]:
        headings = {
            "z": "z" if self.degrees_of_freedom == np.inf else "t",
            "p_value": "p",
            "lower": f"{50 * self.alpha:.10g}%",
            "upper": f"{100 - 50 * self.alpha:.10g}%",
        }
        columns = self._list_printed_columns()
        rows = [["", *(headings.get(key, key.replace("_", " ")) for key, _ in columns)]]
        for index, name in enumerate(self.names[:_MAX_PRINTED_ROWS]):
            cells = (_format_number(values[index], key) for key, values in columns)
            rows.append([escape_unprintable(name), *cells])
        return rows

    def _format_footer(self) -> list[str]:
        lines = list(map(escape_unprintable, self._list_footer_lines()))
        if (omitted_count := len(self.names) - _MAX_PRINTED_ROWS) > 0:
            lines.insert(0, f"... and {omitted_count:,} more rows; to_frame() has all.")
        return lines

    def __repr__(self) -> str:
        cells = self._format_cells()
        name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        head, *body = (
            "  ".join(
                [name.ljust(name_width), *map(str.rjust, values, widths, strict=False)]
            ).rstrip()
            for name, *values in cells
        )
        rule = "-" * len(head)
        footer = [textwrap.fill(line, max(len(head), 80)) for line in self._format_footer()]
        return "\n".join([escape_unprintable(self.title), rule, head, *body, rule, *footer])

    def _repr_html_(self) -> str:
        head, *body = ([html.escape(cell) for cell in row] for row in self._format_cells())
        rows = "".join(
            f'<tr><th style="text-align: left">{name}</th><td>{"</td><td>".join(values)}</td></tr>'
            for name, *values in body
        )
        # The classes keep MathJax from typesetting what lies between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{html.escape(self.title)}</b></p>"
            f"<table><thead><tr><th>{'</th><th>'.join(head)}</th></tr></thead>"
            f"<tbody>{rows}</tbody></table>"
            f"<p>{'<br>'.join(map(html.escape, self._format_footer()))}</p></div>"
        )


def _format_number(value: float, key: str) -> str:
    if key == "p_value" and value < _MIN_PRINTED_P_VALUE:
        return f"<{_MIN_PRINTED_P_VALUE}"
    return "-" if np.isnan(value) else format(value, _FORMATS.get(key, "#.5g")).removesuffix(".")
