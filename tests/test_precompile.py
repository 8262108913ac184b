"""Nothing compiles after ``fastlr compile``.

The check compares the signatures that a new process has loaded, and not the files in an empty
cache. So it shares the kernel cache with the other tests, and costs little beyond them.
"""

import contextlib
import importlib
import io
import itertools
import pkgutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression, precompile
from fastlr.backends.cpu import reduction_plan
from fastlr.backends.partitions import opening
from fastlr.kernels.runtime import jit, threads
from tests.sources import join_arguments, make_table
from tests.support import make_data, run_python
from tests.target_data import make_targets


def list_loaded_signatures():
    return {
        f"{dispatcher.py_func.__qualname__}{signature}"
        for dispatcher in jit.cached_dispatchers
        for signature in dispatcher.signatures
    }


def list_unused_kernels():
    """List the kernels and units of the package that have no compiled signature."""
    for package in (fastlr.kernels, fastlr.backends):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            with contextlib.suppress(ImportError):  # of an optional dependency
                importlib.import_module(module.name)
    return [
        dispatcher.py_func.__qualname__
        for dispatcher in jit.cached_dispatchers
        if not dispatcher.signatures
    ]


def use_model(model, X, *arguments, **options):
    model.fit(X, *arguments, **options)
    for method in (model.predict, model.predict_log_proba, model.decision_function):
        method(X)


def use_arrays():
    shapes = ((20_000, 70, 2), (500, 9, 4), (60, 700, 2), (60, 700, 3))
    for convert, shape in itertools.product(precompile.KINDS.values(), shapes):
        X, y = make_data(*shape, density=0.2)
        X = convert(X)
        for options in ({}, {"l1_ratio": 0.5}, {"multi_class": "ovo", "voting": "soft"}):
            use_model(LogisticRegression(**options), X, y, np.arange(len(y)) % 3)
        use_model(SGDLogisticRegression(max_iter=2, l1_ratio=0.5), X, y)


def use_wide_arrays():
    """Reach the blocks of columns, which need more threads than the accumulators' memory allows."""
    X, y = make_data(20_000, 100, density=0.2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduction_plan, "_MAX_ACCUMULATOR_VALUES", 200)
        for convert in precompile.KINDS.values():
            LogisticRegression().fit(convert(X), y)
            fastlr.loss_and_gradient(convert(X), y, np.zeros((1, 100)), np.zeros(1))


def use_frames():
    for class_count, missing in itertools.product((2, 3), ("drop", "indicator")):
        X, y, weights, offsets = make_table(600, class_count, categories=True, extras=True)
        X = X.astype({"a": "float32", "b": "int64"})
        X.loc[::7, "c"] = np.nan
        model = LogisticRegression(missing=missing).fit(X, y, weights, offsets)
        model.predict_proba(X.dropna()[:1], offsets[:1])
        use_model(SGDLogisticRegression(missing=missing, max_iter=2), X.dropna(), y[X.c.notna()])
        LogisticRegressionCV(Cs=2, cv=2, missing=missing).fit(X, y)
        fastlr.logistic_path(X.dropna(), y[X.c.notna()], l1_ratio=1)


def use_target_matrices():
    target_types = ("counts", "probabilities", "multilabel")
    for target_type, class_count in itertools.product(target_types, (2, 3)):
        X, y = make_targets(target_type, classes=class_count)
        use_model(LogisticRegression(target_type=target_type), X, np.asfortranarray(y))
        use_model(SGDLogisticRegression(target_type=target_type, max_iter=2), X, y)


def use_inference():
    X, y = make_data(500, 4)
    LogisticRegression(C=np.inf).fit(X, y).summary(X, y)
    fastlr.loss_and_gradient(X, y, np.zeros((1, 4)), np.zeros(1))
    for function in (fastlr.log_sigmoid, fastlr.logsumexp):
        function(X.astype(np.float32))


def use_streamed_files():
    frame, _ = join_arguments(make_table(600, categories=True))
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "RESIDENT_BYTES", 0)
        frame.to_parquet(path := Path(directory, "rows.parquet"))
        LogisticRegression().fit(fastlr.scan(path), "label")
        for batch_size in (32, len(frame)):
            SGDLogisticRegression(batch_size=batch_size, max_iter=2).fit(fastlr.scan(path), "label")


def report_missed_kernels():
    """Print the kernels that ``fastlr compile`` skips, and the signatures that it lacks."""
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        precompile.run(precompile.KINDS)
    print(*list_unused_kernels(), sep="\n")
    signatures = list_loaded_signatures()
    threads.count_threads = lambda n_jobs: 8
    for workload in (
        use_arrays,
        use_wide_arrays,
        use_frames,
        use_target_matrices,
        use_inference,
        use_streamed_files,
    ):
        workload()
    print(*sorted(list_loaded_signatures() - signatures), sep="\n")


def test_nothing_compiles_after_fastlr_compile():
    script = f"from {__name__} import report_missed_kernels; report_missed_kernels()"
    assert run_python("-c", script) == "", "extend the workloads in fastlr/precompile.py"
