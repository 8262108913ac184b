"""Validated rows, which unlike a backend hold no addresses and so can be pickled."""

from dataclasses import dataclass, replace
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from fastlr.data import Table, TargetMatrix, get_device, is_on_device, to_host, to_kernel_column

NO_LABELS = np.empty(0, np.int32)
NO_WEIGHTS = np.empty(0)
NO_OFFSETS = np.empty((0, 0))


def take_rows(X: Any, indices: np.ndarray) -> Any:
    """Copy the rows at `indices` of a frame, a sparse matrix or an array-like."""
    if nw.dependencies.is_into_dataframe(X):
        return nw.from_native(X, eager_only=True)[indices].to_native()
    if is_on_device(X):
        return get_device(X).take(X, indices)
    if isinstance(X, (list, tuple)):  # conversion would lose the masks of its rows
        return [X[index] for index in indices]
    return (X.tocsr() if scipy.sparse.issparse(X) else np.asanyarray(to_host(X)))[indices]


@dataclass
class EncodedRows:
    """X with its targets. An empty array stands for no weights or no offsets.

    With a `matrix`, the `labels` only stratify samples and folds. A row's label is then its least
    frequent class, which keeps the rows of a rare outcome together, or 0 for many labels.
    """

    table: Table
    labels: np.ndarray  # (row,): int32 indices into the classes
    weights: np.ndarray  # (row,): sample weights, times the rows' total counts if they have any
    offsets: np.ndarray  # (row, class), or (row, 1) for two classes
    folds: np.ndarray | None = None  # (fold, row): uint8 counts
    is_dropped: np.ndarray | None = None  # (row,): those with missing values, and so weight 0
    location: tuple[str, int] = ("X", 0)  # the arguments of `add_error_location`
    first_row: int = 0  # among the rows of all partitions
    matrix: TargetMatrix | None = None  # unless the target type is "classes"

    @classmethod
    def stack(cls, partitions: list[Self]) -> Self:
        """Concatenate rows of one schema."""
        if len(partitions) == 1:
            return partitions[0]
        folds = [rows.folds for rows in partitions if rows.folds is not None]
        dropped = [rows.is_dropped for rows in partitions if rows.is_dropped is not None]
        matrices: Any = [rows.matrix for rows in partitions]
        return cls(
            _stack_tables([rows.table for rows in partitions]),
            np.concatenate([rows.labels for rows in partitions]),
            np.concatenate([rows.weights for rows in partitions]),
            np.concatenate([rows.offsets for rows in partitions]),
            np.hstack(folds) if folds else None,
            np.concatenate(dropped) if dropped else None,
            matrix=matrices[0] and matrices[0].stack(matrices),
        )

    def take(self, indices: np.ndarray) -> Self:
        """Copy the rows at `indices`, without the names and levels. X must be row-major."""
        table = self.table
        sparse = None if table.sparse is None else take_rows(table.sparse, indices)
        dense = np.ascontiguousarray(take_rows(table.dense, indices))
        return type(self)(
            Table(dense, sparse, len(indices), table.n_dense, fills=table.fills),
            *self.take_targets(indices),
            matrix=self.matrix and self.matrix.take(indices),
        )

    def take_targets(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the labels, weights and offsets at `indices`."""
        weights, offsets = (v[indices] if len(v) else v for v in (self.weights, self.offsets))
        return self.labels[indices], weights, offsets

    def expand_targets(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the expanded rows: positions in `indices`, class indices and sample weights."""
        weights = self.weights[indices] if len(self.weights) else np.ones(len(indices))
        if self.matrix is None:
            return np.arange(len(indices)), self.labels[indices], weights
        positions, labels, fractions = self.matrix.take(indices).list_entries()
        return positions, labels, weights[positions] * fractions

    def to_local_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return those of the ascending global `indices` in this partition, minus `first_row`."""
        start, stop = np.searchsorted(indices, [self.first_row, self.first_row + len(self.labels)])
        return indices[start:stop] - self.first_row

    def sum_by_class(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `counts` of the classes, with the total sample weight of each."""
        if self.matrix is not None:
            return counts, self.matrix.sum_by_class(self.weights)
        if not len(self.weights):
            return counts, counts
        return counts, np.bincount(self.labels, self.weights, len(counts))

    def with_folds(self, folds: np.ndarray) -> Self:
        """Attach each row's count in each fold."""
        return replace(self, folds=np.ascontiguousarray(folds))

    def select_fold(self, fold: int) -> Self:
        """Multiply the weights by the rows' counts in `fold`."""
        assert self.folds is not None
        return replace(
            self, weights=self.folds[fold] * (self.weights if len(self.weights) else 1.0)
        )

    def list_arrays(self) -> list[np.ndarray]:
        """Return every array that has entries by row."""
        arrays = [*self.table.dense] if isinstance(self.table.dense, list) else [self.table.dense]
        if (sparse := self.table.sparse) is not None:
            arrays += [sparse.data, sparse.indices, sparse.indptr]
        if self.matrix is not None:
            arrays += self.matrix.list_arrays()
        return [*arrays, self.labels, self.weights, self.offsets]

    def __sizeof__(self) -> int:  # tells Dask's scheduler the cost of moving these rows
        return sum(array.nbytes for array in self.list_arrays())


def _stack_tables(tables: list[Table]) -> Table:
    dense: Any = [table.dense for table in tables]
    if any(isinstance(values, list) for values in dense):
        by_table = [values if isinstance(values, list) else values.T for values in dense]
        dense = [
            to_kernel_column(np.concatenate(columns)) for columns in zip(*by_table, strict=True)
        ]
    else:
        dense = np.concatenate(dense)
    sparse = tables[0].sparse
    if sparse is not None:
        sparse = scipy.sparse.vstack([table.sparse for table in tables], format="csr")
    fills = next((table.fills for table in tables if table.fills is not None), None)
    return replace(
        tables[0], fills=fills, dense=dense, sparse=sparse, n_rows=sum(t.n_rows for t in tables)
    )
