"""The margins of a model as SQL expressions over the columns of a table."""

from typing import Any

import numpy as np

from fastlr.data import Schema
from fastlr.errors import InputError
from fastlr.estimators.export.common import (
    MarginTerms,
    format_levels,
    has_numeric_levels,
    parse_integer_level,
)
from fastlr.estimators.export.sql_dialect import SqlDialect, format_number, join_operands
from fastlr.estimators.model import FittedModel

TABLE_ALIAS = "input_rows"
MAX_TERM_COUNT = 50_000  # the time that SQLite takes to plan a query grows with its square


def reference_column(dialect: SqlDialect, name: str) -> str:
    """Return a qualified name. SQLite would read an unknown unqualified one as a string."""
    return f"{TABLE_ALIAS}.{dialect.quote_name(name)}"


def write_margins(model: FittedModel, dialect: SqlDialect) -> list[str]:
    """Return an expression per output. For a row that fastlr rejects, one is NULL or not finite."""
    schema = model.schema
    terms = MarginTerms.from_model(model)
    _require_term_limit(terms, model.handle_unknown)
    # A dialect without lists reads the columns v[0], v[1], ..., which `predict` accepts too.
    list_names = schema.list_lengths if dialect.has_lists else {}
    list_columns = {name: schema.find_list_features(name) for name in list_names}
    columns = _reference_features(schema, terms, list_columns, dialect)
    summands = [[format_number(intercept)] for intercept in terms.intercepts]
    for index, feature in enumerate(terms.numeric_features):
        missing_terms = None if terms.missing_terms is None else terms.missing_terms[index]
        written = _write_numeric_terms(
            columns[feature], terms.slopes[index], missing_terms, dialect
        )
        for output, term in written.items():
            summands[output].append(term)
    for feature, level_terms in terms.level_terms.items():
        lookup = _LevelLookup(schema, feature, columns[feature], dialect)
        for output, coefficients in enumerate(level_terms.T):
            # One NULL margin rejects a row, so only the last needs to list every level.
            is_ignored = model.handle_unknown == "ignore" or output < len(summands) - 1
            if coefficients.any() or not is_ignored:
                summands[output].append(lookup.write_term(coefficients, is_ignored))
    for name, features in list_columns.items():
        if not columns.keys().isdisjoint(features):
            column = reference_column(dialect, name)
            condition = f"{column} IS NULL OR {dialect.get_list_length(column)} = {len(features)}"
            summands[-1].append(f"CASE WHEN {condition} THEN 0 END")
    return [join_operands("\n    + ", operands) for operands in summands]


def _require_term_limit(terms: MarginTerms, handle_unknown: str) -> None:
    count: Any = sum(map(np.count_nonzero, [terms.slopes, *terms.level_terms.values()]))
    if handle_unknown == "error":
        count += sum(np.count_nonzero(each[:, -1] == 0) for each in terms.level_terms.values())
    if count > MAX_TERM_COUNT:
        raise InputError(
            f"Cannot export to SQL: the query would have {count:,} coefficients, and the limit is "
            f"{MAX_TERM_COUNT:,}. Export to ONNX."
        )


def _reference_features(
    schema: Schema, terms: MarginTerms, list_columns: dict[str, range], dialect: SqlDialect
) -> dict[int, str]:
    """Return the column or list element of each feature that has terms."""
    if schema.names is not None:  # also the unused ones, which could be read in place of another
        dialect.require_distinct_names(schema.names.tolist())
    elements = {
        feature: dialect.get_list_element(reference_column(dialect, name), index)
        for name, features in list_columns.items()
        for index, feature in enumerate(features)
    }
    return {
        j: elements.get(j) or reference_column(dialect, schema.get_feature_name(j))
        for j in [*terms.numeric_features.tolist(), *terms.level_terms]
    }


def _write_numeric_terms(
    column: str, slopes: np.ndarray, missing_terms: np.ndarray | None, dialect: SqlDialect
) -> dict[int, str]:
    """Return the terms of a numeric feature by output, without those that are always 0."""
    number = dialect.cast_to_double(column)
    if missing_terms is None:
        return {k: f"{format_number(slope)} * {number}" for k, slope in enumerate(slopes) if slope}
    is_present = dialect.test_presence(column)
    return {
        k: f"CASE WHEN {is_present} THEN {format_number(slope)} * {number} "
        f"ELSE {format_number(missing_term)} END"
        for k, (slope, missing_term) in enumerate(zip(slopes, missing_terms, strict=True))
        if slope or missing_term
    }


class _LevelLookup:
    """The comparisons that find the level of a categorical feature."""

    def __init__(self, schema: Schema, feature: int, column: str, dialect: SqlDialect) -> None:
        levels: list[Any] = schema.levels[feature].tolist()
        self._missing_index = levels.index(None) if None in levels else None
        # Several engines cannot cast a boolean to a double.
        if has_numeric_levels(schema.levels[feature]) and not isinstance(levels[0], bool):
            self._is_present = dialect.test_presence(column)
            self._key = dialect.cast_to_double(column)
            self._indices = {
                format_number(float(level)): index
                for index, level in enumerate(levels)
                if level is not None
            }
        else:
            self._is_present = f"{column} IS NOT NULL"
            self._key = dialect.cast_to_text(column)
            indices = _index_level_texts(format_levels(schema, feature))
            self._indices = {dialect.quote_text(text): index for text, index in indices.items()}

    def write_term(self, coefficients: np.ndarray, is_ignored: bool) -> str:
        """Return the term of one output. An unknown level gives 0 if it `is_ignored`, or NULL."""
        unknown_term = "0e0" if is_ignored else "NULL"
        branches = "".join(
            f"\n      WHEN {literal} THEN {format_number(coefficients[index])}"
            for literal, index in self._indices.items()
            if coefficients[index] or not is_ignored
        )
        term = f"CASE {self._key}{branches} ELSE {unknown_term} END" if branches else unknown_term
        if self._missing_index is None:
            return term
        missing_term = format_number(coefficients[self._missing_index])
        return f"CASE WHEN {self._is_present} THEN {term} ELSE {missing_term} END"


def _index_level_texts(texts: list[str | None]) -> dict[str, int]:
    """Map each text to its index, with what engines give for the same level in a typed column."""
    indices = {text: index for index, text in enumerate(texts) if text is not None}
    aliases: dict[str, int] = {}
    for text, index in indices.items():
        if (number := parse_integer_level(text)) is not None:
            aliases |= dict.fromkeys([text.lower(), f"{number:d}", f"{number:d}.0"], index)
    return indices | {alias: index for alias, index in aliases.items() if alias not in indices}
