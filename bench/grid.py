"""Benchmarks by feature and input type: ``python -m bench.grid``.

The configurations cover each pair of values in `PARAMETER_VALUES`, and each of the `FEATURES` at
both sizes. Each one times fit, predict, save with load, and, where supported, fit with summary,
against its peer in `bench.grid_peers`.
With ``--cold`` it also times the first fit on an empty kernel cache.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from scipy.special import softmax

import fastlr
from bench import grid_peers
from bench.grid_peers import EPOCHS, PENALTIES, Configuration
from bench.measurement import print_header, print_row, time_call, time_fastest_call

PARAMETER_VALUES = Configuration(
    input_type=("array", "sparse", "frame", "file", "dask", "command"),
    strategy=("binary", "multinomial", "ovr", "ovo"),
    penalty=tuple(PENALTIES),
    estimator=("exact", "sgd", "cv"),
    weights=("unweighted", "weighted"),
    size=("small", "large"),
    feature=("plain",),
)
FEATURES = {  # the strategy, penalty and estimator of each, and its options
    "counts": ("binary", "l2", "exact", {"target_type": "counts"}),
    "probabilities": ("multinomial", "l2", "exact", {"target_type": "probabilities"}),
    "multilabel": ("ovr", "l2", "exact", {"target_type": "multilabel"}),
    "standardize": ("binary", "l1", "exact", {"standardize": True}),
    "indicator": ("binary", "l2", "exact", {"missing": "indicator"}),
    "loo": ("binary", "l2", "cv", {"cv": "loo"}),
}
SHAPES = {"small": (700, 9), "large": (230_000, 43)}
TIMEOUT_SECONDS = 10
MIN_TIMING_SECONDS = 0.4


def select_configurations():
    """Return valid configurations that cover every pair of values, by greedy set cover."""
    configs = [Configuration(*values) for values in itertools.product(*PARAMETER_VALUES)]
    pairs = {
        config: set(itertools.combinations(config, 2))
        for config in configs
        if (config.estimator, config.penalty) != ("cv", "none")
    }
    uncovered = set().union(*pairs.values())
    selected = []
    while uncovered:
        selected.append(max(pairs, key=lambda config: len(pairs[config] & uncovered)))
        uncovered -= pairs[selected[-1]]
    with_summary = [
        Configuration(input_type, "binary", "none", "exact", "unweighted", size)
        for input_type, size in zip(
            PARAMETER_VALUES.input_type, itertools.cycle(PARAMETER_VALUES.size)
        )
    ]
    return sorted({*selected, *with_summary}, key=configs.index) + [
        Configuration("array", *values[:3], "unweighted", size, feature)
        for (feature, values), size in itertools.product(FEATURES.items(), SHAPES)
    ]


def make_data(config, directory):
    """Return the arguments of ``fit``. Columns have one scale, which the peers need."""
    rng = np.random.default_rng(7)
    n_rows, n_columns = SHAPES[config.size]
    X = rng.standard_t(10, (n_rows, n_columns)) + 0.7 * rng.normal(size=(n_rows, 1))
    if config.input_type == "sparse":
        X = scipy.sparse.random_array((n_rows, 5 * n_columns), density=0.1, format="csr", rng=rng)
    coef = rng.normal(size=(X.shape[1], 2 if config.strategy == "binary" else 5))
    scores = X @ (coef * (rng.random(coef.shape) < 0.5))
    y = (scores / scores.std() + rng.gumbel(size=scores.shape)).argmax(axis=1)
    probabilities = softmax(scores / scores.std(), axis=1)
    if config.feature == "counts":
        y = rng.multinomial(10, probabilities)
    elif config.feature == "probabilities":
        y = probabilities
    elif config.feature == "multilabel":
        y = rng.binomial(1, probabilities)
    elif config.feature == "indicator":
        X[rng.random(X.shape) < 0.05] = np.nan
    weights = rng.uniform(0.5, 2, n_rows) if config.weights == "weighted" else None
    if config.input_type in ("array", "sparse"):
        return X, y, weights
    if config.input_type == "dask":
        return da.from_array(X, chunks=(-(-n_rows // 4), -1)).persist(), y, weights
    frame = pd.DataFrame(X).add_prefix("x")
    if config.input_type == "frame":
        return frame.assign(c=pd.Categorical(rng.integers(n_columns // 3, size=n_rows))), y, weights
    frame.assign(y=y, **({} if weights is None else {"w": weights})).to_parquet(
        directory / "d.parquet"
    )
    return directory / "d.parquet", "y", None if weights is None else "w"


def make_model(config):
    C, l1_ratio = PENALTIES[config.penalty]
    options = {"multi_class": config.strategy.replace("binary", "multinomial")}
    if config.feature in FEATURES:
        options |= FEATURES[config.feature][3]
    if config.estimator == "cv":
        return fastlr.LogisticRegressionCV(Cs=grid_peers.CS, l1_ratios=[l1_ratio], **options)
    if config.estimator == "sgd":
        return fastlr.SGDLogisticRegression(
            C=C, l1_ratio=l1_ratio, max_iter=EPOCHS, tol=None, **options
        )
    return fastlr.LogisticRegression(C=C, l1_ratio=l1_ratio, **options)


def make_library_actions(config, directory, X, y, weights):
    model = make_model(config)
    path = directory / "model"
    X = fastlr.scan(X) if config.input_type == "file" else X
    return {
        "fit": lambda: model.fit(X, y, weights),
        "predict": lambda: np.asarray(model.predict(X)),
        "save, load": lambda: model.save(path) or fastlr.load(path),
        "summary": lambda: str(model.fit(X, y, weights).summary(X, y, weights)),
    }


def make_command_actions(config, directory, data, y, weights):
    def run_fastlr(*arguments):
        command = [sys.executable, "-m", "fastlr", *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True)

    C, l1_ratio = PENALTIES[config.penalty]
    fit = ["fit", data, "-t", y, "-o", directory / "model"]
    fit += ["--multi-class", make_model(config).multi_class]
    if weights:
        fit += ["--weights", weights]
    if config.estimator == "cv":
        fit += ["--cv", 5, "--l1-ratios", l1_ratio, "--Cs", ",".join(map(str, grid_peers.CS))]
    else:
        fit += ["--C", C, "--l1-ratio", l1_ratio] if l1_ratio else ["--C", C]
    if config.estimator == "sgd":
        fit += ["--sgd", "--max-iter", EPOCHS]
    return {
        "fit": lambda: run_fastlr(*fit),
        "predict": lambda: run_fastlr(
            "predict", directory / "model", data, "-o", directory / "out.csv"
        ),
        "summary": lambda: run_fastlr(*fit, "--summary"),
    }


def iter_timings(config, mode, directory):
    """Yield ``action, seconds``. `mode` is "fastlr", "peer" or "cold" (fastlr's first fit).

    Unless `mode` is "cold", the first item is ``"ready", 0``, which starts the peer's timeout.
    """
    warnings.simplefilter("ignore")
    if mode == "peer":
        make_actions = grid_peers.make_actions
    elif config.input_type == "command":
        make_actions = make_command_actions
    else:
        make_actions = make_library_actions
    actions = make_actions(config, directory, *make_data(config, directory))
    if mode == "cold":
        yield "fit", time_call(actions["fit"])[0]
        return
    yield "ready", 0
    for action, function in actions.items():
        if action != "summary" or config.has_summary:
            if mode == "fastlr":
                function()  # compiles
            yield action, time_fastest_call(function, MIN_TIMING_SECONDS)[0]


def send_timings(connection, *arguments):
    os.setpgrp()  # so that its subprocesses are killed with it
    for timing in iter_timings(*arguments):
        connection.send(timing)


def time_actions(config, mode):
    """Return the seconds of each action. A peer is killed if its fit takes `TIMEOUT_SECONDS`."""
    with tempfile.TemporaryDirectory() as directory:
        if mode == "fastlr":
            return dict(iter_timings(config, mode, Path(directory)))
        context = multiprocessing.get_context("spawn" if mode == "cold" else "forkserver")
        receiver, sender = context.Pipe()
        process = context.Process(target=send_timings, args=(sender, config, mode, Path(directory)))
        with mock.patch.dict(os.environ, {"NUMBA_CACHE_DIR": directory} if mode == "cold" else {}):
            process.start()
        sender.close()
        times = {}
        with contextlib.suppress(EOFError):
            while receiver.poll(TIMEOUT_SECONDS if list(times) == ["ready"] else None):
                times.update([receiver.recv()])
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
    if process.exitcode > 0:
        raise RuntimeError(f"The {mode} process failed on {config}.")
    return times


def format_cell(times, peer_times, action):
    """Return fastlr's seconds for `action`, with the speedup or a lower bound on it."""
    if action not in times:
        return ""
    if action not in peer_times and action != "fit":
        return f"{times[action]:.2g}"
    speedup = float(f"{peer_times.get(action, TIMEOUT_SECONDS) / times[action]:.2g}")
    return f"{times[action]:.2g} ({'' if action in peer_times else 'over '}{speedup:g}x)"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cold", action="store_true", help="also time the first call")
    parser.add_argument("--only", nargs="+", default=[], help="values that a configuration needs")
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(
        ["bench.grid_peers", "dask.array", "fastlr", "statsmodels.api"]
    )
    actions = ["fit", "predict", "save, load", "summary"]
    print("Seconds, and in brackets the peer's time over fastlr's.\n")
    print_header("configuration", *actions, *(["first fit"] if options.cold else []))
    for config in select_configurations():
        if set(options.only) <= set(config):
            times = time_actions(config, "fastlr")
            peer_times = time_actions(config, "peer")
            cells = [format_cell(times, peer_times, action) for action in actions]
            if options.cold:
                cells.append(f"{time_actions(config, 'cold')['fit']:.0f}")
            print_row(", ".join(config).removesuffix(", plain"), *cells)


if __name__ == "__main__":
    main()
