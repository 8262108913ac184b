"""The features of X, their levels, and the indices of their coefficients."""

import itertools
import os
import re
import warnings
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.used_columns import CompactArray
from fastlr.errors import Column, InputError

_MAX_LISTED_NAMES = 5  # as in scikit-learn
# Numbers as programs write them. "007" and "1.10" are codes, which only match as text.
_INTEGER = re.compile("0|-?[1-9][0-9]{0,99}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?([eE][-+][0-9]+)?")


def mark_column(names: np.ndarray | None, feature: int) -> Column:
    """Return the mark that identifies a feature in an error: its name, or else its index."""
    return Column(int(feature) if names is None else names[feature])


class Imputation(NamedTuple):
    """How missing numbers are replaced. Both fields refer to the numeric features only."""

    means: np.ndarray  # (numeric feature,)
    indicated: np.ndarray  # ascending indices of those that have an indicator column


@dataclass(eq=False)
class Schema:
    """Features are the columns of X. A categorical one becomes a column per level.

    ``coef_`` lists the columns in the order of the features, followed by the indicators of
    missing numbers. The kernels take the dense columns first.
    Levels are strings, numbers, or None for the missing category.

    A schema without levels may have `used_columns`. It then describes only those columns of
    ``coef_``, and all others are 0.

    `is_unknown` is a mask over the columns of ``coef_``. The levels in it keep their columns, but
    no value matches them.

    `list_lengths` has the length of each column that the fit read as lists, by name. The list
    column ``v`` became the features ``v[0]``, ``v[1]``, ...
    """

    n_features: int
    names: np.ndarray | None = None
    levels: dict[int, np.ndarray] = field(default_factory=dict)  # by feature index
    imputation: Imputation | None = None
    is_zero_based: bool = False  # whether the fit read LIBSVM files whose indices start at 0
    used_columns: np.ndarray | None = None
    is_unknown: np.ndarray | None = None
    list_lengths: dict[str, int] = field(default_factory=dict)

    def with_columns(self, used_columns: np.ndarray | None) -> Schema:
        """Return the same features with other `used_columns`; None is all."""
        if used_columns is self.used_columns:
            return self
        return replace(self, used_columns=used_columns)

    def make_compact_array(self, values: np.ndarray) -> CompactArray:
        """Return `values`, of shape (..., n_columns), as an array over all columns of ``coef_``."""
        return CompactArray(values, self.used_columns, self.n_declared_columns)

    @property
    def numeric_features(self) -> np.ndarray:
        """The indices of the features that are not categorical."""
        return np.delete(np.arange(self.n_features), list(self.levels))

    @property
    def indicated_features(self) -> np.ndarray:
        """The indices of the features that have an indicator column."""
        if self.imputation is None:
            return np.empty(0, np.int64)
        return self.numeric_features[self.imputation.indicated]

    def get_feature_name(self, feature: int) -> str:
        """Return the name of a feature, or ``x0``, ``x1``, ... if X had none."""
        return f"x{feature}" if self.names is None else self.names[feature]

    def find_list_features(self, name: str) -> range:
        """Return the features of the list column `name`."""
        start = self.names.tolist().index(f"{name}[0]")  # type: ignore[union-attr]
        return range(start, start + self.list_lengths[name])

    @property
    def widths(self) -> np.ndarray:
        """The number of columns of each feature, without its indicator."""
        widths = np.ones(self.n_features, np.int64)
        widths[list(self.levels)] = [len(levels) for levels in self.levels.values()]
        return widths

    @property
    def column_features(self) -> np.ndarray:
        """The index of the feature that each column of ``coef_`` belongs to."""
        features = np.repeat(np.arange(self.n_features), self.widths)
        return np.concatenate([features, self.indicated_features])

    @property
    def n_columns(self) -> int:
        return self.n_declared_columns if self.used_columns is None else len(self.used_columns)

    @property
    def n_declared_columns(self) -> int:
        """The width of ``coef_``."""
        count = self.n_features
        if self.levels:
            count += sum(map(len, self.levels.values())) - len(self.levels)
        return count if self.imputation is None else count + len(self.imputation.indicated)

    @property
    def coef_names(self) -> np.ndarray:
        """The name of each column, in the order of ``coef_``."""
        indicators = [f"{self.get_feature_name(j)}[<missing>]" for j in self.indicated_features]
        if self.used_columns is not None:
            count = self.n_features
            columns = self.used_columns.tolist()
            names = [
                self.get_feature_name(j) if j < count else indicators[j - count] for j in columns
            ]
            return np.array(names, dtype=object)
        features = [f"x{j}" for j in range(self.n_features)] if self.names is None else self.names
        if not self.levels:
            return np.array([*features, *indicators], dtype=object)
        names = []
        for feature, name in enumerate(features):
            if (levels := self.levels.get(feature)) is None:
                names.append(name)
            else:
                names += [f"{name}[{'<missing>' if level is None else level}]" for level in levels]
        return np.array(names + indicators, dtype=object)

    @cached_property
    def first_columns(self) -> np.ndarray:
        """The first column of ``coef_`` of each feature."""
        return np.cumsum(self.widths) - self.widths

    @cached_property
    def level_spans(self) -> dict[int, slice]:
        """The columns of ``coef_`` that each categorical feature takes, in ascending order."""
        stops = np.cumsum(self.widths)
        return {j: slice(stops[j] - len(self.levels[j]), stops[j]) for j in sorted(self.levels)}

    @cached_property
    def _dense_first_order(self) -> np.ndarray:
        is_categorical = np.zeros(self.n_features, bool)
        is_categorical[list(self.levels)] = True
        order = np.argsort(np.repeat(is_categorical, self.widths), kind="stable")
        return np.concatenate([order, np.arange(len(order), self.n_columns)])

    def to_internal(self, values: np.ndarray) -> np.ndarray:
        """Reorder the last axis from that of ``coef_`` to that of the kernels."""
        return values[..., self._dense_first_order] if self.levels else values

    def to_user(self, values: np.ndarray) -> np.ndarray:
        """Reorder the last axis from that of the kernels to that of ``coef_``."""
        return values[..., np.argsort(self._dense_first_order)] if self.levels else values

    def has_same_features(self, other: Schema) -> bool:
        """Return whether `other` has the same features and names, and the same are categorical."""
        return (
            self.n_features == other.n_features
            and np.array_equal(self.names, other.names)  # type: ignore[arg-type]
            and self.levels.keys() == other.levels.keys()
        )

    def has_same_columns(self, other: Schema) -> bool:
        """Return whether `other` has the same features, levels and indicators."""
        return (
            self.has_same_features(other)
            and np.array_equal(self.indicated_features, other.indicated_features)
            and all(np.array_equal(self.levels[j], other.levels[j]) for j in self.levels)
        )

    def find_columns(self, other: Schema) -> np.ndarray:
        """Return the index in ``coef_`` of each column that `other` uses, or -1.

        Both must have the same features. Levels are matched by value, and indicators by feature.
        """
        columns = np.repeat(self.first_columns, other.widths)
        for feature, span in other.level_spans.items():
            indices = self.find_levels(feature, other.levels[feature].tolist())
            columns[span] = np.where(indices < 0, -1, columns[span] + indices)
        indicators = np.full(self.n_features, -1)
        indicators[self.indicated_features] = np.arange(self.widths.sum(), self.n_declared_columns)
        columns = np.concatenate([columns, indicators[other.indicated_features]])
        return columns if other.used_columns is None else columns[other.used_columns]

    def find_levels(self, feature: int, values: list[Any]) -> np.ndarray:
        """Return the index of each value among the levels of `feature`, or -1."""
        indices = self._level_indices[feature]
        found = np.fromiter(map(indices.get, values, itertools.repeat(-1)), np.int64)
        for index in np.flatnonzero(found < 0):
            found[index] = self.find_level(feature, values[index])
        return found

    def find_level(self, feature: int, value: Any) -> int:
        """Return the index of `value` among the levels of `feature`, or -1."""
        indices = self._level_indices[feature]
        if value in indices or value is None:
            return indices.get(value, -1)
        return self._canonical_level_indices[feature].get(_to_canonical_level(value), -1)

    @cached_property
    def _canonical_level_indices(self) -> dict[int, dict[Any, int]]:
        return {
            feature: dict(zip(map(_to_canonical_level, indices), indices.values(), strict=True))
            for feature, indices in self._level_indices.items()
        }

    @cached_property
    def _level_indices(self) -> dict[int, dict[Any, int]]:
        indices = {j: dict(zip(levels, itertools.count())) for j, levels in self.levels.items()}
        if self.is_unknown is not None:
            for feature, span in self.level_spans.items():
                for level in self.levels[feature][self.is_unknown[span]]:
                    del indices[feature][level]
        return indices

    def __reduce__(self) -> Any:
        # Omits the cached properties.
        return Schema, tuple(getattr(self, each.name) for each in fields(self))

    def require_names(self, names: np.ndarray | None) -> None:
        """Raise InputError, with scikit-learn's message, if `names` differ from the schema's."""
        if self.names is not None and names is not None and names.tolist() != self.names.tolist():
            raise InputError(
                "The feature names should match those that were passed during fit.\n"
                + _describe_name_mismatch(self.names.tolist(), names.tolist())
            )

    def require_feature_count(self, count: int, model: str = "the model") -> None:
        """Raise InputError, with scikit-learn's message, if `count` is not `n_features`."""
        if count != self.n_features:
            raise InputError(
                f"X has {count} features, but {model} is expecting {self.n_features} features as "
                "input."
            )

    def require_features(self, names: np.ndarray | None, count: int, model: str) -> None:
        """Reject different features, and warn if they can only be matched by index."""
        self.require_names(names)
        if (names is None) != (self.names is None):
            has = "does not have valid" if names is None else "has"
            was = "with" if names is None else "without"
            warnings.warn(
                f"X {has} feature names, but {model} was fitted {was} feature names",
                skip_file_prefixes=(os.path.dirname(os.path.dirname(__file__)),),
            )
        self.require_feature_count(count, model)


def _to_canonical_level(value: Any) -> Any:
    """Return the number that a text spells: files and frames may store a level in either type."""
    if isinstance(value, str):
        if value in ("False", "True"):
            return value == "True"
        if _INTEGER.fullmatch(value):
            return int(value)
        value = float(value) if _FLOAT.fullmatch(value) else value
    if isinstance(value, float) and not value.is_integer() and float(np.float32(value)) == value:
        return float(str(np.float32(value)))  # a frame widens float32's 0.1 to 0.10000000149
    return value


def _describe_name_mismatch(expected: list[str], actual: list[str]) -> str:
    unseen = _format_section("Feature names unseen at fit time:", sorted({*actual} - {*expected}))
    missing = _format_section(
        "Feature names seen at fit time, yet now missing:", sorted({*expected} - {*actual})
    )
    return unseen + missing or _format_section(
        "Feature names must be in the same order as they were in fit.\nMisplaced:",
        [name for name, other in zip(actual, expected, strict=False) if name != other],
    )


def _format_section(title: str, names: list[str]) -> str:
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[:_MAX_LISTED_NAMES], "..."]
    return "\n- ".join([title, *names]) + "\n" if names else ""
