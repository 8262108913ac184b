"""Time to the optimum on a local cluster, against dask-ml: ``python -m bench.cluster``.

Each library gets its own cluster of two single-threaded workers, which already hold the blocks.
Each dask-ml solver gets the fewest iterations that reach the target gap. This module also runs in
dask-ml's environment, which need not have fastlr. Its lbfgs needs ``scipy<1.17``.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import warnings
from unittest import mock

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

from bench.measurement import TARGET_GAP, print_header, print_row, time_call
from bench.problems import compute_model_objective, make_correlated_data

COLUMN_COUNT = 28
BLOCK_COUNT = 16
TIMEOUT_FACTOR = 1.5  # A solver is abandoned at this multiple of the best time so far.
_ITERATION_COUNTS = {"newton": range(1, 12), "lbfgs": range(4, 60, 2), "admm": range(1, 100, 2)}


def scatter_blocks(client, values):
    """Return `values` as a Dask array whose blocks alternate between the workers."""
    workers = list(client.nthreads())
    blocks = []
    for index, block in enumerate(np.array_split(values, BLOCK_COUNT)):
        future = client.scatter(block, workers=workers[index % len(workers)], hash=False)
        blocks.append(da.from_delayed(future, block.shape, block.dtype))
    return da.concatenate(blocks).persist()


@contextlib.contextmanager
def distribute_data(X, y):
    """Start a cluster, and yield X and y as Dask arrays whose blocks are on its workers."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        arrays = [scatter_blocks(client, values) for values in (X, y)]
        wait(arrays)
        yield arrays


def run_fastlr(X, y):
    """Return ``name, seconds, gap`` for fastlr, and the optimal objective."""
    from fastlr import LogisticRegression
    from fastlr.backends.partitions.cluster import ClusterExecutor

    optimum = compute_model_objective(LogisticRegression(tol=1e-12).fit(X, y), X, y)
    model = LogisticRegression()
    with distribute_data(X, y) as arrays:
        seconds = min(time_call(model.fit, *arrays)[0] for _ in range(4))  # the first loads kernels
        with mock.patch.object(
            ClusterExecutor, "_run_pass", autospec=True, side_effect=ClusterExecutor._run_pass
        ) as spy:
            model.fit(*arrays)
    name = f"fastlr, {spy.call_count} rounds over all rows after counting and sampling"
    return (name, seconds, compute_model_objective(model, X, y) / optimum - 1), optimum


def run_dask_ml(X, y, optimum):
    """Return ``name, seconds, gap`` for each of dask-ml's solvers."""
    from dask_ml.linear_model import LogisticRegression

    rows = []
    best_seconds = np.inf
    with distribute_data(X, y) as arrays:
        for solver, iteration_counts in _ITERATION_COUNTS.items():
            for max_iter in iteration_counts:
                model = LogisticRegression(solver=solver, max_iter=max_iter, tol=1e-12)
                seconds = time_call(model.fit, *arrays)[0]
                gap = compute_model_objective(model, X, y) / optimum - 1
                if gap <= TARGET_GAP:
                    seconds = min(seconds, time_call(model.fit, *arrays)[0])
                    best_seconds = min(best_seconds, seconds)
                if gap <= TARGET_GAP or seconds > TIMEOUT_FACTOR * best_seconds:
                    break
            rows.append((f"dask-ml, {solver}, max_iter={max_iter}", seconds, gap))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--python", default=sys.executable, help="an interpreter with dask-ml")
    parser.add_argument("--optimum", type=float, help=argparse.SUPPRESS)  # set in the subprocess
    options = parser.parse_args()
    X, y = make_correlated_data(options.rows, COLUMN_COUNT, 0.5)
    if options.optimum:
        warnings.simplefilter("ignore")
        print(json.dumps(run_dask_ml(X, y, options.optimum)))
        return
    fastlr_row, optimum = run_fastlr(X, y)
    command = [options.python, "-m", "bench.cluster", f"--rows={len(y)}", f"--optimum={optimum!r}"]
    output = subprocess.check_output(command, text=True)
    print_header("Solver", "Seconds", "Gap", "Time over fastlr's")
    for name, seconds, gap in [fastlr_row, *json.loads(output.splitlines()[-1])]:
        note = "" if gap <= TARGET_GAP else " (gap not reached)"
        print_row(name, f"{seconds:.2f}", f"{gap:.1e}", f"{seconds / fastlr_row[1]:.1f}{note}")


if __name__ == "__main__":
    main()
