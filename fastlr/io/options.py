"""The options of a scan, and the roles of its columns."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastlr.errors import InputError, Parameter

MAX_FEATURES = 1 << 28
_THOUSANDS_SEPARATORS = (",", ".", " ", "'", "_")
_OPTION_FORMATS = {
    **dict.fromkeys(("delimiter", "decimal", "thousands", "skip_rows", "header"), "csv"),
    "encoding": "csv",
    **dict.fromkeys(("zero_based", "n_features"), "libsvm"),
}


class ColumnRoles(NamedTuple):
    """The names of the columns that are not features."""

    y: str | tuple[str, ...] | None  # a tuple is a two-dimensional y
    sample_weight: str | None
    offset: tuple[str, ...]

    @classmethod
    def from_arguments(cls, y: Any, sample_weight: Any, offset: Any) -> ColumnRoles:
        """Validate the arguments of ``fit``."""
        offsets = tuple(offset) if isinstance(offset, list | tuple) else (offset,)
        y = tuple(y) if _is_name_list(y) else y
        arguments = [("sample_weight", sample_weight), *(("offset", o) for o in offsets)]
        if not _is_name_list(y):
            arguments.insert(0, ("y", y))
        elif len(set(y)) < len(y):
            raise InputError(t"{Parameter('y')} names a column more than once: {list(y)}.")
        for parameter, name in arguments:
            if not isinstance(name, str | None):
                raise InputError(
                    t"With a scan, {Parameter(parameter)} must be the name of a column, not of "
                    t"type {type(name).__name__}."
                )
        return cls(y, sample_weight, tuple(name for name in offsets if name is not None))

    @property
    def names(self) -> list[str]:
        targets = self.y if isinstance(self.y, tuple) else (self.y,)
        return [name for name in (*targets, self.sample_weight, *self.offset) if name is not None]


def _is_name_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and {isinstance(name, str) for name in value} == {True}


@dataclass(frozen=True)
class ScanOptions:
    """The arguments of `scan`, and internal options.

    Attributes
    ----------
    fitted_levels : mapping, optional
        The levels of a fitted model's categorical features, by name. Its others are numeric.
    kept_columns : tuple of str
        If there are any, each chunk's `y` is a list of these columns, as unconverted Arrow arrays.
    on_progress : callable, optional
        Called on the reader thread with ``(row_count, is_complete)`` after each chunk and at the
        end of each pass over the files. `row_count` is cumulative within the pass.
    keeps_empty_rows : bool
        Whether a CSV record of empty fields is a row, as it is in predictions.
    validates_labels : bool
        Whether to reject ambiguous text in the column that is read as `y`.
    problems : dict, optional
        If given, an unusable feature is read as nulls, and its message is stored here by name.
    """

    columns: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    na_values: tuple[str, ...] | None = None
    skip_rows: int | None = None
    header: bool = True
    encoding: str = "utf-8"
    zero_based: bool | None = None
    n_features: int | None = None
    fitted_levels: Mapping[str, np.ndarray] | None = field(default=None, repr=False)
    kept_columns: tuple[str, ...] = field(default=(), repr=False)
    on_progress: Callable[[int, bool], None] | None = field(default=None, repr=False)
    keeps_empty_rows: bool = field(default=False, repr=False)
    validates_labels: bool = field(default=True, repr=False)
    problems: dict[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        constraints = {
            "delimiter": (_is_delimiter(self.delimiter), "one ASCII character"),
            "decimal": (self.decimal in (".", ","), '"." or ","'),
            "thousands": (
                self.thousands in _THOUSANDS_SEPARATORS and self.thousands != self.decimal,
                f"one of {_THOUSANDS_SEPARATORS}, other than the decimal mark",
            ),
            "na_values": (all(isinstance(text, str) for text in self.na_values or ()), "strings"),
            "skip_rows": (_is_in_range(self.skip_rows, 0, 2**31 - 1), "a number of lines"),
            "n_features": (_is_in_range(self.n_features, 1, MAX_FEATURES), f"1..{MAX_FEATURES:,}"),
        }
        for name, (is_valid, expected) in constraints.items():
            if not is_valid and (value := getattr(self, name)) is not None:
                raise InputError(t"Invalid {Parameter(name)}: expected {expected}, got {value!r}.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(
                t"{Parameter('encoding')} names no known encoding: {self.encoding!r}."
            ) from None

    def require_applicable(self, formats: set[str]) -> None:
        """Reject an option that files of `formats` would ignore."""
        if formats == {"libsvm"} and self.na_values is not None:
            raise InputError(t"{Parameter('na_values')} does not apply to LIBSVM files.")
        for name, format in _OPTION_FORMATS.items():
            if format not in formats and getattr(self, name) != getattr(ScanOptions, name):
                raise InputError(
                    t"{Parameter(name)} is for {format.upper()} files, and the scan has none."
                )


def to_na_values(values: Any) -> tuple[str, ...] | None:
    """Return the argument `na_values`, one text or several, as a tuple."""
    if values is None:
        return None
    return tuple(values) if np.iterable(values) and not isinstance(values, str) else (values,)


def _is_delimiter(value: Any) -> bool:
    return isinstance(value, str) and len(value.encode()) == 1 and value not in '"\r\n'


def _is_in_range(value: Any, low: int, high: int) -> bool:
    return isinstance(value, numbers.Integral) and low <= int(value) <= high
