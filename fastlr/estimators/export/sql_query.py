"""A fitted model as an SQL query: a chain of common table expressions over the margins."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlr.errors import InputError, Parameter
from fastlr.estimators.export.common import (
    compute_diagonal_shifts,
    drop_unknown_levels,
    get_link,
    require_exportable,
    require_probabilities,
)
from fastlr.estimators.export.sql_dialect import SqlDialect, format_number, join_operands
from fastlr.estimators.export.sql_margins import TABLE_ALIAS, reference_column, write_margins
from fastlr.estimators.model import FittedModel
from fastlr.interfaces import MAX_COUPLED_MARGIN, MIN_COUPLING_PIVOT_RATIO

MAX_CLASS_COUNTS = {"softmax": 500, "ovr": 300, "ovo": 12, "multilabel": 300}
"""They keep each stage below the 1,664 columns of PostgreSQL and the 2,000 of SQLite."""

_MAX_FINITE_MARGIN = "1e300"
_MIN_EXPONENT = -690  # some engines raise an error for underflow


class _Query:
    """A chain of stages. Each has the columns of the previous one, and adds its own."""

    def __init__(self, table: str, dialect: SqlDialect) -> None:
        self.dialect = dialect
        self._source = f"{table} {TABLE_ALIAS}"
        self._stages: list[str] = []

    def add_stage(self, **groups: Sequence[str]) -> list[list[str]]:
        """Add a column for each expression, and return the columns' names by group."""
        names = [[f"{key}_{index}" for index in range(len(each))] for key, each in groups.items()]
        columns = [f"{self._source}.*"] if self._stages else []
        for group_names, expressions in zip(names, groups.values(), strict=True):
            columns += map("{} AS {}".format, expressions, group_names, strict=True)
        body = f"{self._write_select(columns)} {self.dialect.inlining_barrier}".rstrip()
        self._source = f"fastlr_stage_{len(self._stages)}"
        self._stages.append(f"{self._source} AS (\n{body}\n)")
        return names

    def _write_select(self, columns: Sequence[str]) -> str:
        return f"SELECT\n  {',\n  '.join(columns)}\nFROM {self._source}"

    def write(self, outputs: dict[str, str]) -> str:
        """Return the whole query, whose result has these expressions by column name."""
        columns = [f"{value} AS {self.dialect.quote_name(name)}" for name, value in outputs.items()]
        return f"WITH {',\n'.join(self._stages)}\n{self._write_select(columns)}"


def convert_to_sql(
    model: FittedModel, table: str | Sequence[str], dialect_name: Any, keep: Sequence[str]
) -> str:
    """Return a query for the columns `keep`, ``prediction`` and ``p_<class>`` of each row."""
    dialect = SqlDialect(dialect_name)
    require_exportable(model, "SQL")
    require_probabilities(model, "SQL")
    link = get_link(model)
    labels = model.classes.tolist()
    if len(labels) > MAX_CLASS_COUNTS[link]:
        raise InputError(
            f"Cannot export to SQL: the {link} model has {len(labels):,} classes, and the limit is "
            f"{MAX_CLASS_COUNTS[link]}. Export to ONNX."
        )
    keep = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
    predictions = [f"prediction_{k}" for k in labels] if model.is_multilabel else ["prediction"]
    names = [*keep, *predictions, *(f"p_{label}" for label in labels)]
    dialect.require_distinct_names(names)

    query = _Query(_quote_table(table, dialect), dialect)
    kept, margins = query.add_stage(
        kept=[reference_column(dialect, name) for name in keep],
        margin=write_margins(drop_unknown_levels(model), dialect),
    )
    conditions = [f"ABS({margin}) < {_MAX_FINITE_MARGIN}" for margin in margins]
    [[flag]] = query.add_stage(
        is_valid=[f"CASE WHEN {join_operands(' AND ', conditions)} THEN 1 END"]
    )
    if model.is_multilabel:
        results = [f"CASE WHEN {margin} > 0 THEN 1 ELSE 0 END" for margin in margins]
        results += map(_exponentiate, _add_log_sigmoids(query, margins))
    else:
        results = _add_class_results(query, model, margins)
    values = [*kept, *(f"CASE WHEN {flag} = 1 THEN {result} END" for result in results)]
    return query.write(dict(zip(names, values, strict=True)))


def _add_class_results(query: _Query, model: FittedModel, margins: list[str]) -> list[str]:
    """Return expressions for the predicted class, and for the probability of each class."""
    link = get_link(model)
    if link == "ovo":
        scores = weights = _add_coupling(query, margins, compute_diagonal_shifts(model))
    else:
        scores = margins
        logits = _add_log_sigmoids(query, margins) if link == "ovr" else margins
        weights = _add_exponentials(query, logits)
    [total], [max_score] = query.add_stage(
        total=[join_operands(" + ", weights)], max_score=[query.dialect.take_maximum(scores)]
    )
    branches = [
        f"WHEN {score} THEN {query.dialect.format_label(label)}"
        for score, label in zip(scores, model.classes, strict=True)
    ]
    return [f"CASE {max_score} {' '.join(branches)} END", *(f"{w} / {total}" for w in weights)]


def _quote_table(table: str | Sequence[str], dialect: SqlDialect) -> str:
    parts = table.split(".") if isinstance(table, str) else table
    if not (isinstance(parts, Sequence) and parts and all(p and isinstance(p, str) for p in parts)):
        raise InputError(
            t"{Parameter('table')} must be a name such as 'sales.orders', or a list of its parts. "
            t"Got {table!r}."
        )
    return ".".join(map(dialect.quote_name, parts))


def _exponentiate(value: str) -> str:
    """Return ``exp(value)`` for a `value` of at most 0."""
    return f"CASE WHEN {value} < {_MIN_EXPONENT} THEN 0e0 ELSE EXP({value}) END"


def _add_exponentials(query: _Query, logits: list[str]) -> list[str]:
    """Return the numerators of the softmax. The largest is 1, so none overflows."""
    [[shift]] = query.add_stage(max_logit=[query.dialect.take_maximum(logits)])
    return query.add_stage(weight=[_exponentiate(f"{logit} - {shift}") for logit in logits])[0]


def _add_log_sigmoids(query: _Query, margins: list[str]) -> list[str]:
    """Return ``min(z, 0) - log(1 + exp(-|z|))`` for each margin z."""
    logits = [
        f"CASE WHEN {z} < 0 THEN {z} ELSE 0e0 END - "
        + query.dialect.take_logarithm(f"1e0 + {_exponentiate(f'-ABS({z})')}")
        for z in margins
    ]
    return query.add_stage(logit=logits)[0]


def _add_coupling(query: _Query, margins: list[str], diagonal_shifts: np.ndarray) -> list[str]:
    """Return unnormalised probabilities: ``solve(Q, ones)``, with Q as in `backends.cpu.pairs`.

    Each step of Gauss-Jordan elimination is a stage.
    """
    classes = range(len(diagonal_shifts))
    limit = format_number(MAX_COUPLED_MARGIN)
    clipped = "CASE WHEN {0} < -{1} THEN -{1} WHEN {0} < {1} THEN {0} ELSE {1} END"
    [odds] = query.add_stage(odds=[f"EXP({clipped.format(z, limit)})" for z in margins])
    losses = {}  # by (k, l), the probability that class l wins against k
    for (first, second), name in zip(itertools.combinations(classes, 2), odds, strict=True):
        losses[first, second] = f"({name} / (1e0 + {name}))"
        losses[second, first] = f"(1e0 / (1e0 + {name}))"
    [diagonal] = query.add_stage(
        diagonal=[
            " + ".join(
                [format_number(shift), *(f"POWER({losses[k, j]}, 2)" for j in classes if j != k)]
            )
            for k, shift in enumerate(diagonal_shifts)
        ]
    )
    # The columns that are not yet eliminated. The last is the right-hand side.
    columns = [
        [diagonal[k] if j == k else f"(-{losses[k, j]} * {losses[j, k]})" for j in classes]
        for k in classes
    ]
    columns.append(["1e0" for _ in classes])
    for k in classes:
        factors, *columns = columns
        min_pivot = f"{format_number(MIN_COUPLING_PIVOT_RATIO)} * {diagonal[k]}"
        pivot = query.dialect.take_maximum([factors[k], min_pivot])
        updates = {
            f"step_{k}_{index}": [
                f"{entry} / {pivot}"
                if j == k
                else f"{entry} - {factors[j]} * ({column[k]} / {pivot})"
                for j, entry in enumerate(column)
            ]
            for index, column in enumerate(columns)
        }
        columns = query.add_stage(**updates)
    return columns[0]
