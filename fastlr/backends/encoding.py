"""From X, y, weights and offsets in memory to `EncodedRows`, for a data set or one partition."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from fastlr.backends.array_api.missing import DeviceMissingValues
from fastlr.backends.interface import BackendOptions
from fastlr.backends.missing import (
    ColumnMeans,
    DenseMissingValues,
    SparseMissingValues,
)
from fastlr.backends.rows import NO_LABELS, NO_WEIGHTS, EncodedRows
from fastlr.data import (
    ClassFractions,
    ColumnUsage,
    DeviceTable,
    EncodedMatrix,
    Schema,
    SchemaBuilder,
    Table,
    check_offsets,
    check_weights,
    count_labels,
    encode_categories,
    encode_labels,
    encode_target_matrix,
    find_missing_rows,
    read_columns,
)

_TARGET_NAMES = ("y", "sample_weight", "offset")


type MissingValues = DenseMissingValues | SparseMissingValues | DeviceMissingValues


def find_missing_values(table: Table, weights: np.ndarray, n_jobs: int | None) -> MissingValues:
    """Locate the NaNs of a `table` whose categories are not yet encoded."""
    if isinstance(table, DeviceTable):
        return DeviceMissingValues(table, weights)
    if table.sparse is None:
        return DenseMissingValues(table, weights, n_jobs)
    return SparseMissingValues(table, weights)


class RawRows:
    """Rows whose numbers and weights are validated, and whose missing values are located.

    Parameters
    ----------
    data : sequence
        X, y, the sample weights and the offset. All but X may be None.
    schema : Schema or None
        If given, it decides which columns are categorical, and whether numbers are imputed.
    missing : {"error", "drop", "indicator"}
    target_type : {"classes", "probabilities", "counts", "multilabel"}
    classes : ndarray or None
        If given, those of the columns of a target matrix.

    Attributes
    ----------
    table : Table
        With its categories not yet encoded.
    weights : ndarray of shape (row,), or empty
        0 for dropped rows. Counts multiply them by each row's total.
    matrix : TargetMatrix or None
        None if the target type is "classes", or y is None.
    is_dropped : ndarray of bool, of shape (row,), or None
        None unless `missing` is "drop" and a row is incomplete.
    missing_values : MissingValues or None
        None if `missing` is "error".
    target_counts : dict
        The missing entries of y, the weights and the offset, if those drop their rows.
    """

    def __init__(
        self,
        data: Sequence[Any],
        schema: Schema | None,
        missing: str,
        n_jobs: int | None,
        target_type: str = "classes",
        classes: np.ndarray | None = None,
    ) -> None:
        self._is_multilabel = target_type == "multilabel"
        X, self._y, sample_weight, self._offset = data
        self.table = read_columns(X, schema)
        if schema is not None and missing != "drop":
            missing = "error" if schema.imputation is None else "indicator"
        self.is_dropped: np.ndarray | None = None
        self.missing_values: MissingValues | None = None
        self.target_counts: dict[str, int] = {}
        if missing == "drop":
            self.missing_values = find_missing_values(self.table, NO_WEIGHTS, n_jobs)
            is_dropped = self.missing_values.find_incomplete_rows()
            for name, values in zip(_TARGET_NAMES, data[1:], strict=True):
                is_missing = find_missing_rows(name, values, self.table.n_rows)
                self.target_counts[name] = int(np.count_nonzero(is_missing))
                is_dropped |= is_missing
            self.is_dropped = is_dropped if is_dropped.any() else None
        self.weights = check_weights(sample_weight, self.table.n_rows, self.is_dropped)
        self._encoded: EncodedMatrix | None = None
        if target_type != "classes" and self._y is not None:
            self._encoded = encode_target_matrix(
                self._y, target_type, self.table.n_rows, classes, self.is_dropped
            )
        self.matrix = None if self._encoded is None else self._encoded.targets
        if isinstance(self.matrix, ClassFractions) and len(trials := self.matrix.trials):
            self.weights = self.weights * trials if len(self.weights) else trials
        if missing == "indicator":
            self.missing_values = find_missing_values(self.table, self.weights, n_jobs)

    @classmethod
    def from_options(cls, data: Sequence[Any], options: BackendOptions) -> Self:
        """Validate `data` under the `options` of a backend."""
        return cls(
            data,
            options.schema,
            options.missing,
            options.n_jobs,
            options.target_type,
            options.classes,
        )

    @property
    def columns(self) -> ColumnMeans | None:
        """The statistics of the numeric columns, unless missing values are errors."""
        return None if self.missing_values is None else self.missing_values.columns

    @property
    def dropped_count(self) -> int:
        """The number of dropped rows."""
        return 0 if self.is_dropped is None else int(np.count_nonzero(self.is_dropped))

    def encode_table(self, schema: Schema, handle_unknown: str) -> Table:
        """Return the table with the levels, the imputation and the columns of `schema`."""
        table = encode_categories(self.table, schema, handle_unknown, self.is_dropped)
        return self._impute_table(table, schema).drop_empty_columns(schema.used_columns)

    def _impute_table(self, table: Table, schema: Schema) -> Table:
        if self.missing_values is None:
            return table
        if schema.imputation is not None:
            schema.require_feature_count(table.n_features)
            return self.missing_values.impute(table, schema.imputation)
        if self.is_dropped is None:
            return table
        # Rows without weight only need finite values.
        return self.missing_values.impute(table, self.missing_values.columns.make_imputation(False))

    def encode_without_labels(
        self, schema: Schema, handle_unknown: str, class_count: int
    ) -> EncodedRows:
        """Return the rows without their labels."""
        table = self.encode_table(schema, handle_unknown)
        offsets = self.encode_offsets(class_count)
        return EncodedRows(
            table, NO_LABELS, self.weights, offsets, is_dropped=self.is_dropped, matrix=self.matrix
        )

    def encode_labels(
        self, classes: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the result of `encode_labels` for the rows that are kept; others get label 0."""
        if self._encoded is None:
            return encode_labels(self._y, self.table.n_rows, classes, self.is_dropped)
        classes, labels, _ = self._encoded
        kept = labels if self.is_dropped is None else labels[~self.is_dropped]
        return classes, labels, count_labels(kept, len(classes))

    def encode_offsets(self, class_count: int) -> np.ndarray:
        """Return the result of `check_offsets`."""
        return check_offsets(
            self._offset, self.table.n_rows, class_count, self.is_dropped, self._is_multilabel
        )


def build_schema(builder: SchemaBuilder, columns: ColumnMeans | None, missing: str) -> Schema:
    """Return the schema of all rows, given the statistics of their numeric `columns`."""
    schema = builder.build_schema()
    if columns is not None and missing == "indicator":
        schema.imputation = columns.make_imputation(True)
    return schema


def drop_empty_columns(schema: Schema, usage: ColumnUsage, options: BackendOptions) -> Schema:
    """Return `schema` with only the columns to fit, given the `usage` of all rows."""
    if (
        options.list_required_columns
        and usage.columns is not None
        and usage.width == schema.n_features
    ):
        schema = schema.with_columns(None)
        required = options.list_required_columns(schema)
        return schema.with_columns(usage.choose_columns(required, schema.n_columns))
    return schema.with_columns(None)


def name_missing_counts(
    schema: Schema, columns: ColumnMeans, targets: Mapping[str, int]
) -> dict[str, int]:
    """Return the counts of missing values that are not 0, by numeric column and argument."""
    indices = np.flatnonzero(columns.missing_counts)
    names = map(schema.get_feature_name, schema.numeric_features[indices])
    counts = zip(names, columns.missing_counts[indices].astype(int).tolist(), strict=True)
    return dict(counts) | {f"<{name}>": count for name, count in targets.items() if count}
