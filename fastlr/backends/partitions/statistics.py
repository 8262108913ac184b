"""What must be known of all chunks before any can be encoded, and the sample drawn meanwhile."""

import collections
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from fastlr.backends.encoding import RawRows
from fastlr.backends.interface import BackendOptions
from fastlr.backends.missing import ColumnMeans
from fastlr.backends.rows import take_rows
from fastlr.data import (
    ClassFractions,
    ColumnUsage,
    SchemaBuilder,
    Table,
    encode_labels,
    encode_target_matrix,
    select_present,
)
from fastlr.errors import add_error_location
from fastlr.io import Chunk

_MIN_SAMPLE_ROWS = 64  # however long a row is
_RARE_CLASS_FRACTION = 1 / 4  # of the sample's size, added for rare classes
_TARGET_BYTES = 24


def _estimate_bytes(X: Any) -> int:
    """Return the larger of the sizes of X as it is and as the kernels read it."""
    if scipy.sparse.issparse(X):
        return int(12 * X.nnz)
    return int(max(8 * math.prod(X.shape), X.nbytes if nw.dependencies.is_pyarrow_table(X) else 0))


def _index_by_feature(columns: ColumnMeans, table: Table) -> ColumnMeans:
    """Insert each categorical column as wholly missing, which it is if it turns out numeric."""
    values = np.outer([0.0, 0.0, table.n_rows], np.ones(table.n_features))
    values[:, np.delete(np.arange(table.n_features), list(table.categories))] = columns
    return ColumnMeans(*values)


@dataclass
class DatasetStatistics:
    """The columns and classes of some consecutive chunks."""

    schema_builder: SchemaBuilder
    row_counts: list[int]  # of each chunk
    byte_count: int
    classes: np.ndarray
    # (4, class), by `EncodedRows.labels`: rows, their weight, rows with weight, and their bytes.
    class_sums: np.ndarray
    columns: ColumnMeans | None  # by feature; None if missing values are errors
    dropped_count: int
    target_counts: collections.Counter[str]  # see `RawRows`
    usage: ColumnUsage
    matrix_totals: np.ndarray | None  # see `TargetMatrix.sum_by_class`; None without a matrix

    @classmethod
    def from_chunk(cls, chunk: Chunk, options: BackendOptions) -> tuple[Self, np.ndarray | None]:
        """Validate a `chunk` and count. Also return the mask of its dropped rows, if any."""
        with add_error_location(chunk.file_name, chunk.first_row):
            raw = RawRows.from_options(chunk[:4], options)
            classes, labels, counts = raw.encode_labels(None)
            builder = SchemaBuilder.from_table(raw.table, raw.is_dropped)
        totals = weighted = counts
        if len(raw.weights):
            totals, weighted = (
                np.bincount(labels, v, len(classes))[: len(classes)]
                for v in (raw.weights, raw.weights > 0)
            )
        byte_count = _estimate_bytes(chunk.X) + _TARGET_BYTES * len(labels)
        matrix_totals = None
        if raw.matrix is not None:
            matrix_totals = raw.matrix.sum_by_class(raw.weights)
            byte_count += _estimate_bytes(chunk.y)
        sums = np.array([counts, totals, weighted, weighted * (byte_count / len(labels))])
        columns = raw.columns and _index_by_feature(raw.columns, raw.table)
        missing = columns, raw.dropped_count, collections.Counter(raw.target_counts)
        usage = ColumnUsage.from_matrix(raw.table.sparse)
        statistics = cls(
            builder, [len(labels)], byte_count, classes, sums, *missing, usage, matrix_totals
        )
        return statistics, raw.is_dropped

    def merge(self, other: Self) -> Self:
        """Add the chunks that follow, in place."""
        self.schema_builder.merge(other.schema_builder)
        if self.columns is not None:
            width = self.schema_builder.n_features
            self.columns = self._pad_columns(width).merge(other._pad_columns(width))
        self.usage = self.usage.merge(other.usage)
        self.row_counts += other.row_counts
        self.byte_count += other.byte_count
        self.dropped_count += other.dropped_count
        self.target_counts += other.target_counts
        if self.matrix_totals is not None:  # all chunks have the same columns
            self.matrix_totals += other.matrix_totals
            self.class_sums += other.class_sums
        elif both := [each.classes for each in (self, other) if len(each.classes)]:
            if len({classes.dtype.kind in "biuf" for classes in both}) > 1:
                both = [classes.astype(object) for classes in both]  # or numbers would become text
            self.classes, indices, _ = encode_labels(np.concatenate(both), sum(map(len, both)))
            sums = np.hstack([self.class_sums, other.class_sums])
            self.class_sums = np.array([np.bincount(indices, row) for row in sums])
        return self

    def sum_by_class(self, known: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the classes, which are those `known` if given, with their rows and weights."""
        if self.matrix_totals is not None:
            return self.classes, self.class_sums[0], self.matrix_totals
        classes, indices, _ = encode_labels(self.classes, len(self.classes), known)
        counts, totals = (np.bincount(indices, row, len(classes)) for row in self.class_sums[:2])
        return classes, counts, totals

    def _pad_columns(self, width: int) -> ColumnMeans:
        """Append the columns of zeros that sparse chunks lack before their widest row is read."""
        assert self.columns is not None
        padding = np.outer(
            [0, self.class_sums[1].sum(), 0], np.ones(width - len(self.columns.means))
        )
        return ColumnMeans(*np.hstack([self.columns, padding]))

    def choose_sampling_probabilities(self, byte_count: float) -> dict[Any, float]:
        """Return a probability by class for a sample of about `byte_count` bytes.

        None of them rises as more chunks are merged, so a sample can be subsampled in turn.
        """
        if not len(self.classes):  # all rows so far were dropped
            return {}
        _, _, rows, sizes = np.maximum(self.class_sums, 1)
        reserved = np.maximum(_RARE_CLASS_FRACTION * byte_count / sizes, _MIN_SAMPLE_ROWS / rows)
        label_count = max(np.count_nonzero(self.class_sums[0]), 1)
        probabilities = np.maximum(reserved / label_count, byte_count / sizes.sum())
        return dict(zip(self.classes.tolist(), probabilities.clip(max=1).tolist(), strict=True))


class PartitionSample(NamedTuple):
    """The rows of one chunk that are in the sample."""

    chunk: Chunk
    indices: np.ndarray  # among the rows of all chunks
    probabilities: dict[Any, float]  # with which each class was kept; empty while all rows are
    options: BackendOptions
    is_dropped: np.ndarray | None = None

    @classmethod
    def from_chunk(
        cls, chunk: Chunk, span: range, is_dropped: np.ndarray | None, options: BackendOptions
    ) -> Self:
        """Keep all rows of a `chunk`, which are `span` of the whole."""
        return cls(chunk, np.arange(span.start, span.stop), {}, options, is_dropped)

    def subsample(self, probabilities: dict[Any, float], seed: int) -> Self:
        """Drop rows at random down to lower `probabilities`, and all rows without weight."""
        if self.is_dropped is not None:
            return self._take(np.flatnonzero(~self.is_dropped), {}).subsample(probabilities, seed)
        if not len(self.indices):
            return self
        classes, labels, has_weight = self._read_labels()
        ratios = np.array(
            [probabilities[k] / self.probabilities.get(k, 1) for k in classes.tolist()]
        )
        is_kept = (
            np.random.default_rng([seed, self.indices[0]]).random(len(labels)) < ratios[labels]
        )
        return self._take(np.flatnonzero(is_kept & has_weight), probabilities)

    def _read_labels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the classes, each row's index into them, and a mask of the rows with weight."""
        _, y, weights, *_ = self.chunk
        row_count = len(self.indices)
        has_weight = np.ones(row_count, bool) if weights is None else np.asarray(weights, float) > 0
        if (target_type := self.options.target_type) == "classes":
            return *encode_labels(y, row_count)[:2], has_weight
        encoded = encode_target_matrix(y, target_type, row_count, self.options.classes)
        if isinstance(encoded.targets, ClassFractions) and len(encoded.targets.trials):
            has_weight &= encoded.targets.trials > 0
        return encoded.classes, encoded.labels, has_weight

    def _take(self, kept: np.ndarray, probabilities: dict[Any, float]) -> Self:
        is_dropped = np.ones(len(self.indices), bool)
        is_dropped[kept] = False
        y, weights, offset = (
            select_present(values, is_dropped) if isinstance(values, np.ndarray) else values
            for values in self.chunk[1:4]
        )
        if not isinstance(self.chunk.y, np.ndarray):
            y = take_rows(y, kept)
        X = take_rows(self.chunk.X, kept)
        chunk = self.chunk._replace(X=X, y=y, sample_weight=weights, offset=offset)
        return type(self)(chunk, self.indices[kept], probabilities, self.options)
