"""A sample that keeps each row with a probability proportional to its influence on a fit."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastlr.backends.cpu.influence import compute_influences
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend, SharedMetadata
from fastlr.backends.rows import EncodedRows
from fastlr.data import Table
from fastlr.interfaces import Problems

_STREAM_KEY = 0x10F1  # simulated labels or weights may come from the plain stream of the same seed


class InfluenceRequest(NamedTuple):
    """A row's probability is ``min(influence + min_probability, 1)``; see `compute_influences`."""

    problem: Problems
    coefficients: np.ndarray  # (output, column)
    sketch: np.ndarray  # (probe, output, column)
    min_probability: float
    max_row_count: int
    seed: int


class InfluenceSample(NamedTuple):
    """Rows in memory, whose weights are divided by their `probabilities`."""

    backend: Backend
    probabilities: np.ndarray  # (row,)


def sample_by_influence(backend: Backend, request: InfluenceRequest) -> InfluenceSample | None:
    """Draw the sample in one pass. Return None if it would exceed ``request.max_row_count``."""
    parts = []
    probabilities = np.empty(0)
    for result in backend.map(partial(_sample_partition, request)):
        if result is None or len(probabilities) + len(result[1]) > request.max_row_count:
            return None
        parts.append(result[0])
        probabilities = np.concatenate([probabilities, result[1]])
    rows = EncodedRows.stack(parts)
    rows.weights = (rows.weights if len(rows.weights) else 1.0) / probabilities
    metadata = SharedMetadata(*(getattr(backend, name) for name in SharedMetadata._fields))
    return InfluenceSample(metadata.make_backend(rows, schema=backend.schema), probabilities)


def _sample_partition(
    request: InfluenceRequest, partition: MemoryBackend
) -> tuple[EncodedRows, np.ndarray] | None:
    rows = partition.rows
    probabilities = compute_influences(
        partition.block, partition.n_jobs, request.problem, request.coefficients, request.sketch
    )
    probabilities += request.min_probability
    seed = np.random.SeedSequence(request.seed, spawn_key=(_STREAM_KEY, rows.first_row))
    uniforms = np.random.default_rng(seed).random(len(probabilities))
    indices = np.flatnonzero(uniforms < probabilities)
    if len(indices) > request.max_row_count:
        return None
    return _copy_rows(rows, indices), np.minimum(probabilities[indices], 1.0)


def _copy_rows(rows: EncodedRows, indices: np.ndarray) -> EncodedRows:
    """Copy the rows at `indices`, from an X of any layout."""
    table = rows.table
    dense = np.ascontiguousarray(table.read_dense_rows(indices))
    sparse = None if table.sparse is None else table.sparse[indices]
    copy = EncodedRows(
        Table(dense, sparse, len(indices), table.n_dense), *rows.take_targets(indices)
    )
    return replace(copy, matrix=rows.matrix and rows.matrix.take(indices))
