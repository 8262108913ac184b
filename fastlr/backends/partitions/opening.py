"""From chunks to a backend: count, sample, and run the checks that need all chunks."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from fastlr.backends.encoding import RawRows, build_schema, drop_empty_columns, name_missing_counts
from fastlr.backends.interface import Backend, BackendOptions
from fastlr.backends.memory import SharedMetadata
from fastlr.backends.missing import ColumnMeans
from fastlr.backends.partitions.backend import PartitionedBackend
from fastlr.backends.partitions.executor import PartitionExecutor
from fastlr.backends.partitions.statistics import DatasetStatistics, PartitionSample
from fastlr.backends.rows import EncodedRows
from fastlr.data import Schema, require_positive_weight
from fastlr.data.groups import read_groups
from fastlr.errors import InputError, add_error_location
from fastlr.io import Chunk

RESIDENT_BYTES = 192 << 20
"""Files that hold no more than this stay in memory after the first scan."""

GATHERED_BYTES = 16 << 20
"""Dask's blocks are concatenated if they hold no more, as scheduling would take most of a pass."""

SAMPLE_BYTES = 64 << 20
"""The size of the sample of anything larger."""

_SPARSE_ALLOWANCE = 4  # times `RESIDENT_BYTES`: a fit of sparse rows takes ten times the scans
_SAMPLE_FRACTION = 1 / 10  # of chunks that are in memory already; the solvers ask for no more


def list_spans(row_counts: Iterable[int]) -> list[range]:
    """Return the row indices of consecutive partitions."""
    ends = itertools.accumulate(row_counts, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def sample_stream(
    chunks: Iterable[Chunk], options: BackendOptions
) -> tuple[DatasetStatistics, list[PartitionSample]]:
    """Count and sample in one scan, by subsampling again whenever the data has doubled."""
    statistics = None
    samples = []
    row_count = threshold = 0
    for chunk in chunks:
        latest, is_dropped = DatasetStatistics.from_chunk(chunk, options)
        with add_error_location(chunk.file_name, chunk.first_row):
            statistics = latest if statistics is None else statistics.merge(latest)
        samples.append(
            PartitionSample.from_chunk(
                chunk, range(row_count, row_count + chunk.X.shape[0]), is_dropped, options
            )
        )
        row_count += chunk.X.shape[0]
        max_bytes = RESIDENT_BYTES * (_SPARSE_ALLOWANCE if scipy.sparse.issparse(chunk.X) else 1)
        if statistics.byte_count > max(max_bytes, threshold):
            threshold = 2 * statistics.byte_count
            _subsample(samples, 0, statistics, len(samples))
        elif statistics.byte_count > max_bytes:
            _subsample(samples, len(samples) - 1, statistics, len(samples))
    if statistics is None:
        raise InputError("X has no rows.")
    if statistics.byte_count > max_bytes:
        _subsample(samples, 0, statistics, 0)
    return statistics, samples


def _subsample(
    samples: list[PartitionSample], start: int, statistics: DatasetStatistics, seed: int
) -> None:
    probabilities = statistics.choose_sampling_probabilities(SAMPLE_BYTES)
    for index in range(start, len(samples)):  # in place, so that each frees its memory at once
        samples[index] = samples[index].subsample(probabilities, seed)


def sample_resident(
    chunks: PartitionExecutor, options: BackendOptions
) -> tuple[DatasetStatistics, list[PartitionSample]]:
    """Count, and then sample: for chunks in memory, a second round is cheaper than more rows."""
    counted = chunks.convert(lambda chunk: (chunk, *DatasetStatistics.from_chunk(chunk, options)))
    by_chunk = counted.convert(operator.itemgetter(1)).gather()
    statistics = functools.reduce(DatasetStatistics.merge, by_chunk)
    byte_count = min(SAMPLE_BYTES, _SAMPLE_FRACTION * statistics.byte_count)
    probabilities = statistics.choose_sampling_probabilities(byte_count)
    is_gathered = statistics.byte_count <= GATHERED_BYTES

    def sample_chunk(counted_chunk: tuple[Any, ...], span: range) -> PartitionSample:
        sample = PartitionSample.from_chunk(counted_chunk[0], span, counted_chunk[2], options)
        return sample if is_gathered else sample.subsample(probabilities, 0)

    samples = counted.convert(sample_chunk, list_spans(statistics.row_counts))
    return statistics, list(samples.gather())


def open_partitions(
    chunks: PartitionExecutor,
    sample_chunks: Callable[..., tuple[DatasetStatistics, list[PartitionSample]]],
    options: BackendOptions,
    resources: contextlib.ExitStack,
) -> Backend:
    """Return the `chunks` as a backend, which takes over the `resources` if it needs them.

    `sample_chunks` is `sample_stream` or `sample_resident`.
    """
    options = options._replace(groups=read_groups(options.groups))
    scan_options = options._replace(groups=None, list_required_columns=None)  # sent to partitions
    statistics, samples = sample_chunks(chunks, scan_options)
    builder = statistics.schema_builder
    if builder.has_late_numbers and options.missing == "drop":  # those nulls drop their rows too
        types = Schema(
            builder.n_features, builder.names, dict.fromkeys(builder.levels, np.empty(0))
        )
        statistics, samples = sample_chunks(chunks, scan_options._replace(schema=types))
        builder = statistics.schema_builder
    require_positive_weight(statistics.class_sums[1], statistics.dropped_count, options.target_type)
    columns = statistics.columns and ColumnMeans(
        *np.delete(statistics.columns, list(builder.levels), axis=1)
    )
    schema = options.schema or build_schema(builder, columns, options.missing)
    schema.require_feature_count(builder.n_features)
    if options.adds_levels:
        schema = builder.extend_schema(schema)
    schema = drop_empty_columns(schema, statistics.usage, options)
    classes, counts, totals = statistics.sum_by_class(options.classes)
    missing = "drop" if statistics.dropped_count else "error"
    encode = functools.partial(
        _encode_chunk, scan_options._replace(schema=schema, classes=classes, missing=missing)
    )
    spans = list_spans(statistics.row_counts)
    encode_partitions = functools.partial(chunks.convert, encode, spans)
    sample_indices = np.concatenate([sample.indices for sample in samples])
    probabilities = next(sample.probabilities for sample in samples if len(sample.indices))
    rows = _encode_samples(samples, encode, encode_partitions)
    metadata = SharedMetadata.from_rows(rows, classes, totals, options)
    fields: dict[str, Any] = {
        "schema": schema,
        "groups": options.groups,
        "class_counts": counts.astype(np.int64),
        "class_totals": totals * metadata.class_weights,
        "dropped_count": statistics.dropped_count,
        "missing_counts": columns
        and name_missing_counts(schema, columns, statistics.target_counts),
    }
    if not probabilities:  # the sample is everything
        return metadata.make_backend(rows, **fields)
    fractions = np.array([probabilities.get(label, 1.0) for label in classes.tolist()])
    sample = metadata.make_backend(
        rows,
        label_factors=1 / fractions,
        sample_fraction=float(fractions.min()),
        schema=schema,
        class_totals=fields["class_totals"],
    )
    return PartitionedBackend(
        partitions=encode_partitions(),
        spans=spans,
        sample=sample,
        sample_indices=sample_indices,
        resources=resources.pop_all(),
        has_offset=sample.has_offset,
        **fields | metadata._asdict(),
    )


def _encode_chunk(options: BackendOptions, chunk: Chunk, span: range) -> EncodedRows:
    """Encode a `chunk`, whose rows the first scan found to be `span` of the whole."""
    schema = options.schema
    classes: Any = options.classes
    assert schema is not None
    X = chunk.X
    if scipy.sparse.issparse(X) and X.format == "csr" and X.shape[1] < schema.n_features:
        # It was read before the widest row of its files.
        X = scipy.sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], schema.n_features))
    with add_error_location(chunk.file_name, chunk.first_row):
        raw = RawRows.from_options((X, *chunk[1:4]), options)
        schema.require_feature_count(raw.table.n_features)
        if raw.table.n_rows != len(span):
            raise InputError("The number of rows has changed since they were first read.")
        rows = raw.encode_without_labels(schema, options.handle_unknown, len(classes))
        rows.labels = raw.encode_labels(classes)[1]
    if options.missing == "drop" and rows.is_dropped is None:  # all partitions need the same arrays
        rows.is_dropped = np.zeros(len(span), bool)
        rows.weights = rows.weights if len(rows.weights) else np.ones(len(span))
    return replace(rows, location=(chunk.file_name, chunk.first_row), first_row=span.start)


def _encode_samples(
    samples: list[PartitionSample],
    encode: Callable[..., EncodedRows],
    encode_partitions: Callable[[], PartitionExecutor],
) -> EncodedRows:
    """Encode and concatenate the `samples`, emptying that list to free their memory."""
    try:
        encoded = [
            encode(chunk, range(len(indices))) for chunk, indices, *_ in samples if len(indices)
        ]
        samples.clear()
        rows = EncodedRows.stack(encoded)
        if not all(map(_has_finite_sum, rows.list_arrays())):
            rows.table.require_finite()
    except ValueError:
        # A sample numbers its rows differently, so let the partition raise the error.
        list(encode_partitions().map(_require_finite))
        raise
    return rows


def _has_finite_sum(values: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.dtype.kind != "f" or bool(np.isfinite(values.sum()))


def _require_finite(rows: EncodedRows, threads: int | None) -> None:
    with add_error_location(*rows.location):
        rows.table.require_finite()
