"""Reading Parquet and CSV files: choosing the columns, and matching them by name across files."""

import collections
import contextlib
import csv
import difflib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastlr.data.columns import to_levels
from fastlr.data.list_columns import find_source_columns
from fastlr.data.number_parsing import DEFAULT_MARKERS, mask_values
from fastlr.data.type_inference import (
    FileLocation,
    TypeInference,
    combine_chunks,
    is_text_type,
    join_problems,
    make_columns_error,
    strip_fields,
)
from fastlr.errors import Column, InputError, Parameter, format_list
from fastlr.io.chunks import Chunk
from fastlr.io.labels import LabelReader
from fastlr.io.list_columns import make_list_converters
from fastlr.io.options import ColumnRoles, ScanOptions
from fastlr.io.paths import File
from fastlr.io.readers import open_reader


class ColumnReader:
    """One pass over Parquet and CSV files. The first file determines the features."""

    def __init__(self, options: ScanOptions, roles: ColumnRoles) -> None:
        self._options = options
        self._roles = roles
        self._converters: dict[str, Any] = {}  # by column name
        self._labels = LabelReader(roles.y if isinstance(roles.y, str) else "", options)

    def read_chunks(self, file: File) -> Iterator[Chunk]:
        """Yield the chunks of the next file. Arrow's errors become InputErrors that name it."""
        try:
            yield from self._convert_tables(open_reader(file, self._options))
        except (pa.ArrowException, csv.Error, OSError, UnicodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            if file.format == "csv" and isinstance(error, UnicodeError):
                raise file.make_error(
                    t" is not text in the expected encoding. Set {Parameter('encoding')}: Windows "
                    t"programs mostly write cp1252 or utf-16."
                ) from None
            raise file.make_error(t" cannot be read as {file.format}: {error}") from None

    def _convert_tables(self, reader: Any) -> Iterator[Chunk]:
        reader.names = self._match_letter_case(reader.names)
        if not self._converters:
            self._create_converters(reader)
        self._check_names(reader)
        indices = {name: index for index, name in enumerate(reader.names)}
        first_row = 1
        kept_names = self._options.kept_columns
        names = list(dict.fromkeys([*self._converters, *kept_names]))
        tables = reader.read_tables([indices[name] for name in names])
        with contextlib.closing(tables):
            for table in filter(len, tables):
                location = FileLocation(reader.file.name, first_row, reader.decimal)
                chunk = self._build_chunk(table.select(range(len(self._converters))), location)
                kept: Any = [table.column(names.index(name)) for name in kept_names]
                yield chunk._replace(y=kept) if kept else chunk
                first_row += len(table)

    def _match_letter_case(self, names: list[str]) -> list[str]:
        """Rename each column that is the only case-insensitive match of a requested name."""
        options = self._options
        requested = {*self._roles.names, *options.exclude, *options.categorical}
        requested.update(options.columns or (), options.kept_columns, self._converters)
        counts = collections.Counter(map(str.casefold, names))
        renames = {
            name.casefold(): name for name in sorted(requested) if counts[name.casefold()] == 1
        }
        return [name if name in requested else renames.get(name.casefold(), name) for name in names]

    def _list_features(self, reader: Any) -> list[str]:
        excluded = {*self._roles.names, *self._options.exclude}
        if self._options.columns is None:
            excluded.update(reader.ignored_names)
        names = self._options.columns or reader.names
        if self._options.fitted_levels is not None:
            names = find_source_columns(names, reader.names)
        return [name for name in names if name not in excluded]

    def _create_converters(self, reader: Any) -> None:
        options = self._options
        _require_columns(reader, [*self._roles.names, *options.exclude])
        self._first_file = reader.file
        self._features = self._list_features(reader)
        if options.fitted_levels is None:
            _require_columns(reader, options.categorical)
            levels = dict.fromkeys([*options.categorical, *reader.categorical_names])
        else:
            levels = dict(options.fitted_levels)
        if not self._features or options.columns == ():
            raise InputError(
                t"No column of {reader.file.name} is left to be a feature.{reader.header_advice}",
                reader.file.name,
            )
        create_inference = functools.partial(
            TypeInference,
            thousands=options.thousands,
            markers=DEFAULT_MARKERS if options.na_values is None else (),
        )
        list_converters = make_list_converters(reader, options)
        for name in self._features:
            self._converters[name] = list_converters.get(name) or (
                CategoryEncoder(levels[name])
                if name in levels
                else create_inference(Column(name), is_numeric=options.fitted_levels is not None)
            )
        for name in self._roles.names:
            is_label = name == self._roles.y
            self._converters[name] = (
                CategoryEncoder(None)
                if is_label and name in options.categorical
                else create_inference(Column(name), is_numeric=not is_label, is_label=is_label)
            )

    def _check_names(self, reader: Any) -> None:
        _require_columns(reader, [*self._converters, *self._options.kept_columns])
        for name, count in collections.Counter(reader.names).items():
            if count > 1 and name in self._converters:
                raise reader.file.make_error(
                    t" has {count} columns named {Column(name)}. Rename them."
                )
        for name in self._list_features(reader):
            if name not in self._converters:
                raise reader.file.make_error(
                    t" has a column {Column(name)}, which {self._first_file.name} lacks. Choose "
                    t"the features with {Parameter('columns')} or {Parameter('exclude')}."
                )

    def _convert_column(self, name: str, values: Any, location: FileLocation) -> pa.Array:
        if values.type != pa.string():  # the partition columns of a CSV file are typed too
            location = location._replace(decimal=None)
        if self._options.na_values and is_text_type(values.type):
            text = strip_fields(combine_chunks(values), location)
            values = mask_values(text, self._options.na_values)
        return self._converters[name].convert(values, location)

    def _build_chunk(self, table: pa.Table, location: FileLocation) -> Chunk:
        arrays = {}
        problems = {} if self._options.problems is None else self._options.problems
        for name, values in zip(self._converters, table.columns, strict=True):
            try:
                if name not in problems:
                    arrays[name] = self._convert_column(name, values, location)
            except InputError as error:
                if name in self._roles.names:
                    raise
                problems[name] = error.args[0]
        if problems and self._options.problems is None:
            if self._options.fitted_levels is not None:  # neither remedy applies to a fitted model
                raise InputError(join_problems(problems), location.file)
            raise make_columns_error(problems, location.file)
        arrays |= dict.fromkeys(problems, pa.nulls(len(table)))
        _, weight, offsets = self._roles
        return Chunk(
            X=pa.table({name: arrays[name] for name in self._features}),
            y=self._convert_targets(arrays, location),
            sample_weight=None if weight is None else _to_floats([arrays[weight]]),
            offset=_to_floats([arrays[name] for name in offsets]) if offsets else None,
            file_name=location.file,
            first_row=location.first_row,
        )

    def _convert_targets(self, arrays: dict[str, pa.Array], location: FileLocation) -> Any:
        if isinstance(y := self._roles.y, tuple):
            return pa.table({name: arrays[name] for name in y})
        return None if y is None else self._labels.convert(arrays[y], location)


def _require_columns(reader: Any, names: Iterable[str]) -> None:
    present = set(reader.names)
    if missing := [name for name in names if name not in present]:
        if similar := difflib.get_close_matches(missing[0], reader.names, n=1, cutoff=0.8):
            advice = t"the closest is {similar[0]!r}."
        else:
            listed = format_list(reader.names, 8, lambda name: f"{name!r:.60}")
            advice = t"it has {listed}.{reader.header_advice}"
        raise reader.file.make_error(t" has no column {Column(missing[0])}; {advice}")


def _to_floats(arrays: list[pa.Array]) -> np.ndarray:
    """Return float64 of shape (n_rows,) for one array, else (n_rows, len(arrays))."""
    columns = [np.asarray(array.to_numpy(zero_copy_only=False), np.float64) for array in arrays]
    return np.column_stack(columns) if len(columns) > 1 else columns[0]


class CategoryEncoder:
    """Encodes a declared categorical column, with one name per level in every file and type."""

    def __init__(self, fitted_levels: np.ndarray | None) -> None:
        levels = () if fitted_levels is None else fitted_levels
        self._levels = pa.array([str(level) for level in levels if level is not None], pa.string())
        self._normalised_levels = _normalise_levels(pc.utf8_trim_whitespace(self._levels), None)

    def convert(self, values: Any, location: FileLocation) -> pa.DictionaryArray:
        """Return the next chunk as a dictionary of strings. NaN is the missing category."""
        values = combine_chunks(values)
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        encoded = pc.dictionary_encode(strip_fields(values, location))
        raw_names = _format_levels(encoded.dictionary)
        names = _normalise_levels(raw_names, location.decimal)
        fitted_indices = pc.coalesce(
            pc.index_in(raw_names, self._levels), pc.index_in(names, self._normalised_levels)
        )
        merged = pc.dictionary_encode(pc.coalesce(self._levels.take(fitted_indices), names))
        return pa.DictionaryArray.from_arrays(
            merged.indices.take(encoded.indices), merged.dictionary, ordered=encoded.type.ordered
        )


def _format_levels(levels: pa.Array) -> pa.Array:
    """Return text. Arrow would write the float 1e10 as "1e+10", unlike the same integer."""
    if levels.type != pa.float64():
        return levels.cast(pa.string())
    values = to_levels(levels.to_numpy(zero_copy_only=False))
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _normalise_levels(names: pa.Array, decimal: str | None) -> pa.Array:
    """Rewrite "1.0" as "1", and booleans as "True" and "False"."""
    if decimal == ",":
        names = pc.replace_substring_regex(names, r"^(-?\d+),(\d+)$", r"\1.\2")
    names = pc.replace_substring_regex(names, r"^(-?\d+)\.0+$", r"\1")
    names = pc.replace_substring_regex(names, "^(?i:true)$", "True")
    return pc.replace_substring_regex(names, "^(?i:false)$", "False")
