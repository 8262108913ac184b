"""Building the schema of X, from all rows at once or chunk by chunk."""

import contextlib
import operator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastlr.data.columns import CategoricalColumn, CategoryKind, to_levels
from fastlr.data.schema import Schema, mark_column
from fastlr.data.table import Table
from fastlr.data.type_inference import find_text_problem, make_columns_error
from fastlr.errors import Column, InputError

MAX_TEXT_LEVELS = 1_000_000
"""The limit on distinct values in a column that is not declared categorical."""


class LevelSet:
    """The distinct values of one categorical column."""

    def __init__(self, column: CategoricalColumn) -> None:
        self.kind = column.kind
        self.values = dict.fromkeys(to_levels(column.values))  # an ordered set
        self.non_null_count = int(np.count_nonzero(column.codes >= 0))
        self.has_missing = self.non_null_count < len(column.codes) or None in self.values
        self.values.pop(None, None)

    def merge(self, other: LevelSet) -> None:
        """Add the values of another chunk."""
        if not self.values:
            self.kind = other.kind
        elif other.values:
            self.kind = min(self.kind, other.kind)
            if self.kind == CategoryKind.ORDERED and list(self.values) != list(other.values):
                self.kind = CategoryKind.UNORDERED  # the chunks declare different orders
        self.values |= other.values
        self.non_null_count += other.non_null_count
        self.has_missing |= other.has_missing

    @property
    def is_too_large(self) -> bool:
        return self.kind == CategoryKind.TEXT and len(self.values) > MAX_TEXT_LEVELS

    def find_problem(self, column: Column) -> Any:
        """Return a message if the values are undeclared text that cannot be categories."""
        if self.is_too_large:
            return (
                t"Column {column} has more than {MAX_TEXT_LEVELS:,} distinct values, like an "
                t"identifier or free text. Drop it."
            )
        if self.kind != CategoryKind.TEXT:
            return None
        return find_text_problem(column, sorted(self.values, key=str), self.non_null_count)

    def has_unknown_levels(self, schema: Schema, feature: int) -> bool:
        """Tell, without sorting, whether `schema` lacks any of these values for `feature`."""
        values = [*self.values, None] if self.has_missing else list(self.values)
        return bool((schema.find_levels(feature, values) < 0).any())

    def build_levels(self) -> np.ndarray:
        """Return the levels in order, with the missing category last."""
        levels = list(self.values)
        if self.kind != CategoryKind.ORDERED:
            _sort_levels(levels)
        return np.array([*levels, None] if self.has_missing else levels, object)


def _sort_levels(levels: list[Any]) -> None:
    """Sort numbers before text. If all text parses as numbers, as in files, sort numerically."""
    has_mixed_types = len(set(map(type, levels))) > 1
    levels.sort(key=(lambda level: (isinstance(level, str), level)) if has_mixed_types else None)
    with contextlib.suppress(TypeError, ValueError):
        levels[:] = sorted(levels, key=float)


def _drop_rows(column: CategoricalColumn, is_dropped: np.ndarray) -> CategoricalColumn:
    """Remove rows, and the values that only they have, unless the dtype declares those."""
    codes = column.codes[~is_dropped]
    if column.kind == CategoryKind.ORDERED:
        return column._replace(codes=codes)
    is_used = np.bincount(codes[codes >= 0], minlength=len(column.values)) > 0
    new_codes = np.append(np.cumsum(is_used) - 1, -1)
    return column._replace(codes=new_codes[codes], values=column.values[is_used])


@dataclass
class SchemaBuilder:
    """The features and levels seen so far. The builders of chunks merge into that of all rows."""

    n_features: int
    names: np.ndarray | None
    levels: dict[int, LevelSet]  # by feature index
    list_lengths: dict[str, int]
    has_late_numbers: bool = False  # whether a numeric column held only nulls in some chunk

    @classmethod
    def from_table(cls, table: Table, is_dropped: np.ndarray | None = None) -> SchemaBuilder:
        """Collect the levels of `table.categories`, in the rows that are not dropped."""
        levels = {
            feature: LevelSet(column if is_dropped is None else _drop_rows(column, is_dropped))
            for feature, column in table.categories.items()
        }
        return cls(table.n_features, table.names, levels, table.list_lengths)

    def merge(self, other: SchemaBuilder) -> Self:
        """Add the features and levels of further rows. Sparse chunks may differ in width."""
        if not np.array_equal(self.names, other.names):  # type: ignore[arg-type]
            raise InputError(
                f"Partitions of X have different columns: {self.names} and {other.names}."
            )
        for feature in sorted(self.levels.keys() ^ other.levels.keys()):
            if (self.levels | other.levels)[feature].values:
                raise InputError(
                    t"Column {mark_column(self.names, feature)} holds numbers in some partitions "
                    t"of X, and text in others. Give it one type."
                )
            self.levels.pop(feature, None)
            self.has_late_numbers = True
        self.n_features = max(self.n_features, other.n_features)
        for feature, levels in self.levels.items():
            levels.merge(other.levels[feature])
        if any(levels.is_too_large for levels in self.levels.values()):
            self._validate_levels(is_complete=False)
        return self

    def build_schema(self) -> Schema:
        """Validate the levels of all rows seen, and return the schema."""
        self._validate_levels(is_complete=True)
        levels = {feature: level_set.build_levels() for feature, level_set in self.levels.items()}
        return Schema(self.n_features, self.names, levels, list_lengths=self.list_lengths)

    def extend_schema(self, schema: Schema) -> Schema:
        """Append the levels that `schema` lacks. The missing category stays last.

        The first level, which may be the reference, does not change. One batch cannot show whether
        text is an identifier, so only `schema` was validated.
        """
        extended = {}
        for feature in self.levels.keys() & schema.levels.keys():
            if self.levels[feature].has_unknown_levels(schema, feature):
                levels = self.levels[feature].build_levels()
                added = levels[schema.find_levels(feature, levels.tolist()) < 0]
                levels = np.concatenate([schema.levels[feature], added])
                extended[feature] = np.array(sorted(levels, key=operator.is_none), object)
        return replace(schema, levels=schema.levels | extended) if extended else schema

    def _validate_levels(self, is_complete: bool) -> None:
        problems = {}
        for feature, levels in self.levels.items():
            column = mark_column(self.names, feature)
            if problem := levels.find_problem(column):
                problems[column.key] = problem
        if problems:
            raise make_columns_error(problems, is_complete=is_complete)
