"""Chunks of rows, prefetched on a thread, and spilled to disk so that a source is read once."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from fastlr.io.spill import SpillFile

CHUNK_BYTES = 1 << 25
"""The approximate size of a chunk: large enough to amortise the Python overhead."""


class Chunk(NamedTuple):
    """Consecutive rows of one file. The arrays may be read-only."""

    X: Any  # a pyarrow Table, or a CSR matrix
    y: Any  # labels, a target matrix in any container, or None
    sample_weight: np.ndarray | None
    offset: np.ndarray | None
    file_name: str  # the file's name, for errors
    first_row: int = 0  # for errors; 1-based in a file


def count_chunk_rows(values_per_row: int) -> int:
    """Return the number of rows whose values take `CHUNK_BYTES` as float64."""
    return max(CHUNK_BYTES // (8 * values_per_row), 1)


def prefetch[Item](items: Generator[Item]) -> Generator[Item]:
    """Produce the next item on another thread while the caller processes the current one."""
    with contextlib.closing(items), ThreadPoolExecutor(1, "fastlr-reader") as executor:
        results = executor.map(lambda _: next(items, None), itertools.count(), buffersize=1)
        yield from itertools.takewhile(lambda item: item is not None, results)


class ChunkStream(contextlib.ExitStack):
    """Chunks that can be iterated repeatedly. Closing stops the readers and removes the spill file.

    With `should_spill`, the first complete pass is written to a `SpillFile`, which later ones read.
    """

    def __init__(self, read_chunks: Callable[[], Generator[Chunk]], should_spill: bool) -> None:
        super().__init__()
        self._read_chunks = read_chunks
        self._should_spill = should_spill
        self._spill: SpillFile | None = None  # set once it holds every chunk

    def __iter__(self) -> Iterator[Chunk]:
        if self._spill is not None:
            return _read_spilled_chunks(self._spill)
        chunks = self._read_and_spill() if self._should_spill else self._read_chunks()
        return self.enter_context(contextlib.closing(prefetch(chunks)))

    def _read_and_spill(self) -> Generator[Chunk]:
        spill = self.enter_context(contextlib.closing(SpillFile()))
        with contextlib.closing(self._read_chunks()) as chunks:
            for chunk in chunks:
                spill.append(chunk)
                yield chunk
        self._spill = spill


def _read_spilled_chunks(spill: SpillFile) -> Iterator[Chunk]:
    n_columns = spill[-1].X.shape[1]
    for chunk in spill:  # type: ignore[attr-defined]
        if chunk.X.shape[1] < n_columns:  # LIBSVM rows that precede the largest index
            chunk.X.resize(chunk.X.shape[0], n_columns)
        yield chunk
