"""Weighted Gram matrices ``X.T @ diag(w) @ X``, summed over an importance sample of a tile's rows.

A row x enters with probability ``q = clip(rate * w * |x|, min_probability, 1)`` and weight
``w / q``, so the sum is unbiased. The norm approximates the row's leverage. The four rows of
`Tile.workspace` hold the sampling thresholds, the norms, w, and ``sqrt(w / q)`` for the sample.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlr.backends.cpu.links import split_workspace
from fastlr.backends.cpu.storage import DesignMatrix
from fastlr.backends.cpu.tiles import Tile
from fastlr.interfaces import GramKind
from fastlr.kernels.products import add_dot_products, add_product
from fastlr.kernels.runtime import (
    LANES,
    compare_less_mask,
    get_row,
    jit_internal,
    jit_unit,
    load,
    multiply,
    multiply_add,
    splat,
    store,
    sum_lanes,
    trailing_zeros,
)
from fastlr.kernels.sparse import CsrArrays, get_row_entries

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 have low discrepancy


class GramBuffers(NamedTuple):
    """The scaled rows, (worker, row, padded dense column). The products' dtype is not empty."""

    float64: np.ndarray
    float32: np.ndarray


@jit_unit
def copy_curvatures(curvatures: np.ndarray, tile: Tile, output: int) -> None:
    """Copy the tile's curvatures of `output` to `curvatures`, of shape (row of X,)."""
    for index in range(tile.row_count):
        curvatures[tile.rows[index]] = tile.link.curvatures[output, index]


@jit_unit
def add_intercept_block(
    gram: np.ndarray, tile: Tile, outputs: range, workspace: np.ndarray
) -> None:
    """Add ``s p_k p_l`` to ``gram[k, l]``, for the `outputs` of one softmax problem."""
    probabilities = tile.link.probabilities[outputs.start : outputs.stop, : tile.row_count]
    weighted = workspace[: len(outputs), : tile.row_count]
    for output in range(len(outputs)):
        for index in range(tile.row_count):
            get_row(weighted, output)[index] = (
                tile.weights[index] * get_row(probabilities, output)[index]
            )
    add_dot_products(gram[:, : len(outputs)], weighted, probabilities, 1.0)


@jit_unit
def compute_sampling_thresholds(tile: Tile, min_probability: float) -> None:
    """Set each row's norm, and the value of ``rate * w`` above which it is sampled."""
    thresholds, norms, weights, _ = split_workspace(tile.workspace)
    for index in range(tile.row_count, (tile.row_count + LANES - 1) & -LANES):
        thresholds[index] = norms[index] = weights[index] = 0.0  # so that loads need no mask
    for index in range(tile.row_count):
        squares = splat(1 / LANES)  # adds 1 to the squared norm
        for column in range(0, tile.values.shape[1], LANES):
            vector = load(tile.values, index, column)
            squares = multiply_add(vector, vector, squares)
        norms[index] = sum_lanes(squares)
    for index in range(tile.row_count):
        multiple = tile.rows[index] * _GOLDEN_RATIO
        uniform = multiple - np.floor(multiple)
        norms[index] = norm = np.sqrt(norms[index])
        thresholds[index] = 0.0 if uniform < min_probability else uniform / norm


@jit_unit
def _subsample_rows(tile: Tile, rate: float, min_probability: float, total: np.ndarray) -> int:
    """Set `tile.sample` and its ``sqrt(w / q)``, and return its size.

    Adds the ``sum(w |x|)`` of all rows to ``total[0]``.
    """
    _, norms, weights, sqrt_weights = split_workspace(tile.workspace)
    sample_size = 0
    importances = splat(0.0)
    inverse_rate = splat(1 / (rate + 1e-300))
    for start in range(0, tile.row_count, LANES):
        lane_weights = load(tile.workspace, 2, start)
        importances = multiply_add(lane_weights, load(tile.workspace, 1, start), importances)
        mask = compare_less_mask(
            multiply(load(tile.workspace, 0, start), inverse_rate), lane_weights
        )
        while mask:
            tile.sample[np.uint64(sample_size)] = start + trailing_zeros(mask)
            sample_size += 1
            mask &= mask - 1
    for index in range(sample_size):
        row = np.uint64(tile.sample[index])
        probability = min(max(rate * weights[row] * norms[row], min_probability), 1.0)
        sqrt_weights[index] = np.sqrt(weights[row] / probability)
    total[0] += sum_lanes(importances)
    return sample_size


@jit_internal
def _compute_row_weights(weights: np.ndarray, tile: Tile, kind: int, first: int, last: int) -> None:
    """Set w: ``s p_first p_last`` for a pair, else the sum of those outputs' curvatures."""
    if kind == GramKind.PER_PAIR:
        for index in range(len(weights)):
            weights[index] = (
                tile.weights[index]
                * tile.link.probabilities[first, index]
                * tile.link.probabilities[last, index]
            )
        return
    for index in range(len(weights)):
        weights[index] = 0.0
    for output in range(first, last + 1):
        for index in range(len(weights)):
            weights[index] += tile.link.curvatures[output, index]


@jit_unit
def _add_dense_gram(
    gram: np.ndarray,
    values: np.ndarray,
    sample: np.ndarray,
    sqrt_weights: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Add the lower triangle of ``A.T @ A``, where ``A = diag(sqrt_weights) @ values[sample]``.

    `gram` is a range of the triangle's rows, with its columns up to the diagonal of the last.
    """
    first_row = gram.shape[1] - len(gram)
    for start in range(0, len(sample), len(buffer)):
        scaled = buffer[: min(len(buffer), len(sample) - start), :]
        rows = sample[start:]
        factors = sqrt_weights[start:]
        for column in range(0, values.shape[1], LANES):
            for index in range(len(scaled)):
                vector = multiply(splat(factors[index]), load(values, rows[index], column))
                store(scaled, index, column, vector)
        add_product(gram, scaled[:, first_row : gram.shape[1]].T, scaled, first_row)


@jit_unit
def _add_sparse_gram(
    gram: np.ndarray,
    X: CsrArrays | None,
    rows: np.ndarray,
    values: np.ndarray,
    sample: np.ndarray,
    sqrt_weights: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Add the triangle's rows for the sparse columns from `start` to `stop`.

    `gram` has shape (sparse column, column).
    """
    if X is None:
        return
    dense_count = gram.shape[1] - len(gram)
    sparse_block = gram[:, dense_count:]
    for index in range(len(sample)):
        weight = sqrt_weights[index] ** 2
        dense_row = get_row(values, sample[index])
        entries = get_row_entries(X, rows[sample[index]])
        max_column: Any = 0
        for entry in entries:
            column = np.int64(X.indices[entry])
            value = weight * X.data[entry]
            is_in_block = start <= column < stop
            if is_in_block:
                dense_part = get_row(gram, column)
                dense_part[0] += value * dense_row[0]  # often the only one, and cheaper than a loop
                for other in range(np.uint64(1), np.uint64(dense_count)):
                    dense_part[other] += value * dense_row[other]
            others = range(entries.start, entry + np.uint64(1))
            max_column = max(max_column, column)
            if column < max_column:  # the indices are not sorted
                for other in others:
                    other_column = np.int64(X.indices[other])
                    if start <= max(column, other_column) < stop:
                        gram_row = get_row(sparse_block, max(column, other_column))
                        gram_row[np.uint64(min(column, other_column))] += value * X.data[other]
            elif is_in_block:
                gram_row = get_row(sparse_block, column)
                for other in others:
                    gram_row[X.indices[other]] += value * X.data[other]


@jit_unit
def add_grams(
    tile: Tile,
    design: DesignMatrix,
    kind: int,
    outputs: range,
    rates: np.ndarray,
    min_probability: float,
    grams: np.ndarray,
    importances: np.ndarray,
    buffers: GramBuffers,
    worker: int,
    columns: range,
) -> None:
    """Add a tile to the `grams` (matrix, column, column) of the problem with these `outputs`.

    `rates` has shape (matrix,), and so has `importances`, which receives ``sum(w |x|)``. The pairs
    of `GramKind.PER_PAIR` are in the order (0, 1), (0, 2), ..., (1, 2), ... Only the rows
    of the matrices that belong to `columns` are changed.
    """
    dense_stop = min(columns.stop, design.n_dense)
    first = outputs.start
    last = outputs.stop - 1 if kind == GramKind.POOLED else first + (kind == GramKind.PER_PAIR)
    weights = tile.workspace[2][: tile.row_count]
    sqrt_weights = tile.workspace[3]
    for matrix in range(len(rates)):
        _compute_row_weights(weights, tile, kind, first, last)
        sample_size = tile.row_count
        if min_probability < 1:
            sample_size = _subsample_rows(
                tile, rates[matrix], min_probability, importances[matrix:]
            )
        else:
            for index in range(tile.row_count):
                tile.sample[index] = index
                sqrt_weights[index] = np.sqrt(weights[index])
        sample = tile.sample[:sample_size]
        gram = grams[matrix]
        dense_gram = gram[columns.start : dense_stop, :dense_stop]
        if len(dense_gram) and len(buffers.float32):
            _add_dense_gram(dense_gram, tile.values, sample, sqrt_weights, buffers.float32[worker])
        elif len(dense_gram):
            _add_dense_gram(dense_gram, tile.values, sample, sqrt_weights, buffers.float64[worker])
        if min(columns.stop, len(gram)) > design.n_dense:
            _add_sparse_gram(
                gram[design.n_dense :],
                design.sparse,
                tile.rows,
                tile.values,
                sample,
                sqrt_weights,
                columns.start - design.n_dense,
                columns.stop - design.n_dense,
            )
        last += 1
        if kind != GramKind.PER_PAIR:
            first += 1
        elif last == outputs.stop:
            first += 1
            last = first + 1
