"""Describing rows to the CPU kernels."""

import functools
from typing import Any

import numpy as np

from fastlr.backends.cpu.rows import MatrixArrays, RowSelection, Targets
from fastlr.backends.cpu.storage import ColumnPointers, DesignMatrix
from fastlr.backends.rows import NO_WEIGHTS, EncodedRows
from fastlr.data import LabelIndicators, Scaling, Table, make_identity_scaling
from fastlr.kernels.runtime import allocate_aligned, make_readonly_view, round_up
from fastlr.kernels.sparse import CsrArrays

ALL_ROWS = np.empty(0, np.int64)
"""The `RowSelection.order` that selects every row."""

_NO_FOLDS = np.empty((0, 0), np.uint8)
_NO_MATRIX = MatrixArrays(
    make_readonly_view(np.empty(0)),
    make_readonly_view(np.empty((0, 0))),
    make_readonly_view(np.empty((0, 0), np.uint8)),
)


def make_transform(
    centre: np.ndarray, scale: np.ndarray, fills: Any, intercept: bool
) -> np.ndarray:
    """Build `DesignMatrix.transform`. Without an intercept, the column of ones holds zeros."""
    transform = allocate_aligned((3, round_up(len(centre) + 1)))
    transform.fill(0)
    columns = slice(1, len(centre) + 1)
    transform[0, columns] = scale
    transform[1, columns] = -centre * scale
    transform[2, columns] = np.nan if fills is None else (fills - centre) * scale
    transform[1:, 0] = intercept
    return transform


@functools.lru_cache(maxsize=16)
def _make_identity_transform(columns: int) -> np.ndarray:
    return make_transform(np.zeros(columns), np.ones(columns), None, intercept=True)


def make_design(
    table: Table, scaling: Scaling | None = None, intercept: bool = True
) -> DesignMatrix:
    """Describe `table`, which must outlive the result, under `scaling` if one is given."""
    if scaling is None and table.fills is None:
        sparse = table.sparse
        transform = _make_identity_transform(table.n_dense)
    else:
        scaling = scaling or make_identity_scaling(table.n_columns)
        sparse = scaling.shift_sparse(table)
        transform = make_transform(
            scaling.centre[: table.n_dense], scaling.scale[: table.n_dense], table.fills, intercept
        )
    return DesignMatrix(
        ColumnPointers.from_columns(table.dense)
        if isinstance(table.dense, list)
        else make_readonly_view(table.dense),
        None if sparse is None else CsrArrays.from_matrix(sparse),
        transform,
        table.n_dense + 1,
        table.n_columns - table.n_dense,
        table.n_rows,
    )


def _describe_matrix(rows: EncodedRows, class_weights: np.ndarray) -> MatrixArrays:
    if rows.matrix is None or not len(class_weights):
        return _NO_MATRIX
    arrays = _NO_MATRIX._replace(class_weights=make_readonly_view(class_weights.ravel()))
    if isinstance(rows.matrix, LabelIndicators):
        return arrays._replace(bits=make_readonly_view(rows.matrix.bits))
    return arrays._replace(fractions=make_readonly_view(rows.matrix.values))


def make_block(
    design: DesignMatrix,
    rows: EncodedRows,
    order: np.ndarray,
    label_weights: np.ndarray = NO_WEIGHTS,
    class_weights: np.ndarray = NO_WEIGHTS,
) -> RowSelection:
    """Describe the `rows` at the indices `order` to the kernels, in one compiled signature.

    `label_weights` are factors by `rows.labels`. `class_weights` apply only to `rows.matrix`.
    """
    folds = _NO_FOLDS if rows.folds is None else rows.folds
    arrays: Any = map(
        make_readonly_view, (rows.labels, label_weights, rows.weights, rows.offsets, folds)
    )
    targets = Targets._make([*arrays, _describe_matrix(rows, class_weights)])
    return RowSelection(design, targets, order, ALL_ROWS)
