"""Matching the rows of y, weights, offsets and groups to the blocks of a Dask X, by position."""

import bisect
import itertools
import math
import numbers
from typing import Any

import dask
import narwhals.stable.v2 as nw
import numpy as np
from dask.task_spec import DataNode, Task
from scipy.sparse import issparse, vstack

from fastlr.backends.partitions.dask_graphs import (
    Arguments,
    find_unordered_shuffles,
    has_same_partitions,
    is_frame,
)
from fastlr.backends.partitions.dask_tasks import TaskGraph, gather_results, list_blocks
from fastlr.backends.partitions.opening import list_spans
from fastlr.data import to_array
from fastlr.data.alignment import (
    IndexDigest,
    get_index,
    require_same_label_order,
    require_same_row_order,
)
from fastlr.errors import Argument, InputError, add_error_location
from fastlr.io import Chunk


class AlignedBlocks:
    """The blocks of each argument, split at the same rows as those of X.

    Attributes
    ----------
    graph : TaskGraph
    blocks : dict
        The tasks of `graph` that return the blocks, by argument name.
    row_counts : list of int or None
        The rows in each block of X, unless they are unknown and were not needed.
    """

    def __init__(self, arguments: Arguments, should_persist: bool = False) -> None:
        """Count the rows, unless all blocks are known to match. With `should_persist`, always."""
        X = arguments["X"]
        self._scalars = {k: v for k, v in arguments.items() if isinstance(v, numbers.Real)}
        arguments = {k: v for k, v in arguments.items() if k not in self._scalars}
        unmatched = [k for k, v in arguments.items() if k != "X" and not has_same_partitions(X, v)]
        shuffles = find_unordered_shuffles(X) if unmatched else None
        self._unverified = [
            name for name in unmatched if find_unordered_shuffles(arguments[name]) != shuffles
        ]
        collections = {k: v for k, v in arguments.items() if dask.is_dask_collection(v)}
        self.graph = TaskGraph(collections.values())
        self.blocks = {name: list_blocks(values) for name, values in collections.items()}
        if should_persist and None in map(_get_row_counts, collections.values()):
            self.graph.persist()  # or counting the rows would compute the blocks a second time
        self.row_counts = _get_row_counts(X)
        if unmatched or should_persist:
            self._align(arguments, unmatched)

    def _align(self, arguments: Arguments, unmatched: list[str]) -> None:
        """Count the rows, compare the indices, and split the `unmatched` arguments like X."""
        counts, digests = self._describe_arguments(arguments, unmatched)
        self.row_counts = counts["X"]
        spans = list_spans(counts["X"])
        for name in unmatched:
            if sum(counts[name]) != sum(counts["X"]):
                raise InputError(
                    t"X and {Argument(name)} have inconsistent numbers of samples: "
                    t"{sum(counts['X'])} and {sum(counts[name])}."
                )
            if name in self.blocks:
                self.blocks[name] = _repartition(self.blocks[name], counts[name], spans)
            else:
                values = _to_sliceable(arguments[name])
                slices = (_slice_rows(values, span.start, span.stop) for span in spans)
                self.blocks[name] = [DataNode(None, rows) for rows in slices]
        require_same_label_order(digests)

    def _describe_arguments(
        self, arguments: Arguments, unmatched: list[str]
    ) -> tuple[dict[str, list[int]], dict[str, IndexDigest]]:
        """Return the row counts by block, and the index digests, from one computation at most."""
        counts: dict[str, Any] = {}
        digests: dict[str, Any] = {}
        tasks = {}
        for name in ["X", *unmatched]:
            values = arguments[name]
            if name in self.blocks:
                counts[name] = _get_row_counts(values)
                has_digest = bool(unmatched) and is_frame(values)
                if counts[name] is None:
                    blocks = self.blocks[name]
                    tasks[name] = [Task(None, _describe_block, each, has_digest) for each in blocks]
                continue
            counts[name] = [values.shape[0] if issparse(values) else len(values)]
            if (index := get_index(values)) is not None:
                digests[name] = [IndexDigest.from_index(index)]
        results = iter(gather_results(self.graph.submit([*itertools.chain(*tasks.values())])))
        for name, each in tasks.items():
            counts[name], by_block = map(
                list, zip(*itertools.islice(results, len(each)), strict=True)
            )
            if by_block[0] is not None:
                digests[name] = by_block
        return counts, {
            name: IndexDigest.from_partitions(digests[name]) for name in counts if name in digests
        }

    def list_chunks(self) -> list[Task]:
        """Return a task that makes a `Chunk` for each block of X."""
        shared = list(self.blocks), self._scalars, self._unverified
        return [
            Task(None, _make_chunk, *shared, index, *blocks)
            for index, blocks in enumerate(zip(*self.blocks.values(), strict=True))
        ]


def _get_row_counts(collection: Any) -> list[int] | None:
    if is_frame(collection) or math.isnan(collection.shape[0]):
        return None
    return list(collection.chunks[0])


def _describe_block(block: Any, has_digest: bool) -> tuple[int, IndexDigest | None]:
    return int(block.shape[0]), IndexDigest.from_index(block.index) if has_digest else None


def _to_sliceable(values: Any) -> Any:
    return _to_rows(values) if get_index(values) is None else values


def _to_rows(values: Any) -> Any:
    """Return an array, unless that would lose the column names or the sparsity of a matrix."""
    if issparse(values):
        return values.tocsr()
    return values if nw.dependencies.is_into_dataframe(values) else to_array(values)


def _slice_rows(values: Any, start: int, stop: int) -> Any:
    return (values if get_index(values) is None else values.iloc)[start:stop]


def concatenate_blocks(blocks: list[Any]) -> Any:
    """Concatenate rows, and keep their index or their mask."""
    if issparse(blocks[0]):
        return vstack(blocks, "csr")
    blocks = [block for block in blocks if len(block)] or blocks  # an empty one may lack the dtype
    if get_index(blocks[0]) is not None:
        return nw.dependencies.get_pandas().concat(blocks)
    return (np.ma if any(map(np.ma.isMaskedArray, blocks)) else np).concatenate(blocks)


def _repartition(blocks: list[Any], row_counts: list[int], spans: list[range]) -> list[Any]:
    """Return a task for each of the `spans`, from `blocks` with `row_counts` rows."""
    sources = list_spans(row_counts)
    starts = [source.start for source in sources]
    result = []
    for span in spans:
        first = bisect.bisect_right(starts, span.start) - 1
        last = max(bisect.bisect_left(starts, span.stop), first + 1)
        result.append(Task(None, _take_span, span, sources[first:last], *blocks[first:last]))
    return result


def _take_span(span: range, sources: list[range], *blocks: Any) -> Any:
    """Return the rows in `span`, given `blocks` that hold the rows in `sources`."""
    slices = []
    for source, block in zip(sources, blocks, strict=True):
        if block.shape[0] != len(source):
            raise InputError(
                "The size of a Dask block changed between two computations. Call persist() on the "
                "collection first."
            )
        slices.append(
            _slice_rows(block, max(span.start - source.start, 0), span.stop - source.start)
        )
    return concatenate_blocks(slices)


def _make_chunk(
    names: list[str], scalars: Arguments, unverified: list[str], index: int, *values: Any
) -> Chunk:
    """Verify and convert block `index`, which has one of `values` for each of the `names`."""
    blocks = dict(zip(names, values, strict=True))
    X = blocks["X"]
    location = f"block {index} of X"
    with add_error_location(location):
        require_same_row_order(**blocks)
        for name in unverified:
            _require_matching_keys(X, name, blocks[name])
    blocks |= {name: np.full(X.shape[0], scalar) for name, scalar in scalars.items()}
    y = _to_rows(blocks["y"]) if "y" in blocks else None
    weights, offset = (
        to_array(blocks[name]) if name in blocks else None for name in ("sample_weight", "offset")
    )
    return Chunk(X, y, weights, offset, location)


def _require_matching_keys(X: Any, name: str, values: Any) -> None:
    """Reject blocks from different shuffles, unless their indices prove that the rows match.

    An unnamed index proves nothing, since it may number the rows after the shuffle.
    """
    index = get_index(X)
    is_key = index is not None and None not in index.names and index.is_unique
    if X.shape[0] and not (is_key and index.equals(get_index(values))):
        raise InputError(
            t"X and {Argument(name)} do not come from the same Dask shuffle, whose row order "
            t"differs in each run, and have no named, unique index in common. Select both from one "
            t"Dask frame, and call persist() on that frame before any to_dask_array() or compute()."
        )
