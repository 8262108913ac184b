"""Tasks on the blocks of Dask collections.

They form one layer of the graph. With `dask.delayed`, each call would copy the list of all layers.
"""

import uuid
from collections.abc import Iterable
from typing import Any

import dask
import dask.array
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef


def get_client() -> Any:
    """Return the ``distributed`` client that runs Dask's computations, or None."""
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    return client if hasattr(client, "who_has") else None


def list_blocks(collection: Any) -> list[Any]:
    """Return a reference to each block, for the tasks of a `TaskGraph` that has `collection`."""
    return list(map(TaskRef, flatten(collection.__dask_keys__())))


def gather_results(results: list[Any]) -> list[Any]:
    """Return the values of results of `TaskGraph.submit`."""
    return client.gather(results) if (client := get_client()) else results


class TaskGraph:
    """The graphs of `collections`, which are merged before they are optimised.

    The methods take tasks without keys. Those may nest, and refer to `list_blocks`.
    """

    def __init__(self, collections: Iterable[Any]) -> None:
        self._collections = list(collections)
        self._constants: dict[Any, Any] = {}

    def add_constant(self, value: Any) -> TaskRef:
        """Return a reference to `value`, which is then serialised once for all tasks."""
        key = _make_name()
        self._constants[key] = DataNode(key, value)
        return TaskRef(key)

    def persist(self) -> None:
        """Compute the blocks, so that later tasks do not compute them again."""
        keys = list(flatten([each.__dask_keys__() for each in self._collections]))
        results = self._run(_make_name(), {}, keys)
        self._collections = []
        self._constants |= {
            key: result if isinstance(result, TaskRef) else DataNode(key, result)  # or a future
            for key, result in zip(keys, results, strict=True)
        }

    def submit(self, tasks: list[Any]) -> list[Any]:
        """Return the results of `tasks`; on a cluster, as futures."""
        name = _make_name()
        layer = _make_layer(name, tasks, ndim=1)
        return self._run(name, layer, list(layer)) if tasks else []

    def to_array(self, tasks: list[Any], row_counts: list[Any], example: np.ndarray) -> Any:
        """Return a lazy array of the rows of `tasks`, with the dtype and columns of `example`."""
        name = _make_name()
        graph = self._merge_layer(name, _make_layer(name, tasks, example.ndim))
        chunks = tuple(row_counts), *((size,) for size in example.shape[1:])
        return dask.array.Array(graph, name, chunks, meta=example)

    def _merge_layer(self, name: str, layer: dict[Any, Any]) -> HighLevelGraph:
        return HighLevelGraph.from_collections(name, self._constants | layer, self._collections)

    def _run(self, name: str, layer: dict[Any, Any], keys: list[Any]) -> list[Any]:
        graph = dask.array.optimize(self._merge_layer(name, layer), keys)
        if client := get_client():
            return list(client.get(graph, keys, sync=False))
        return list(dask.base.get_scheduler(cls=dask.array.Array)(graph, keys))


def _make_name() -> str:
    return f"fastlr-{uuid.uuid4().hex}"


def _make_layer(name: str, tasks: list[Any], ndim: int) -> dict[Any, Task]:
    """Give `tasks` the keys of an array's blocks of rows."""
    keys = [(name, index, *[0] * (ndim - 1)) for index in range(len(tasks))]
    return {key: Task(key, _identity, task) for key, task in zip(keys, tasks, strict=True)}


def _identity(value: Any) -> Any:
    return value
