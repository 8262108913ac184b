"""Ahead-of-time compilation: fill the kernel cache by running every kernel on synthetic data.

The workloads need to reach each kernel that Python calls, with each of its argument types. The
compilation units behind those kernels are then found from their call sites.
"""

import tempfile
import warnings
from collections.abc import Callable, Collection
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

from fastlr import LogisticRegression, SGDLogisticRegression, scan, sigmoid, softmax
from fastlr.backends import compile_large_data_kernels
from fastlr.errors import InputError
from fastlr.kernels.runtime import compile_reachable_units

Converter = Callable[[np.ndarray], Any]


def _convert_to_csr(X: np.ndarray, dtype: Any, index_dtype: Any) -> Any:
    matrix = scipy.sparse.csr_array(X.astype(dtype))
    matrix.indices, matrix.indptr = scipy.sparse.safely_cast_index_arrays(matrix, index_dtype)
    return matrix


KINDS: dict[str, Converter] = {
    "float64": np.asarray,
    "float32": partial(np.asarray, dtype=np.float32),
    "columns": np.asfortranarray,  # column-major, which also covers frames
    "csr": partial(_convert_to_csr, dtype=np.float64, index_dtype=np.int32),
    "csr-float32": partial(_convert_to_csr, dtype=np.float32, index_dtype=np.int32),
    "csr-int64": partial(_convert_to_csr, dtype=np.float64, index_dtype=np.int64),
    "csr-float32-int64": partial(_convert_to_csr, dtype=np.float32, index_dtype=np.int64),
}

# (row_count, column_count, class_count) that select every Hessian approximation.
_L2_SHAPES = ((2_000, 4, 3), (3_000, 60, 8), (1_600, 900, 2), (1_600, 30, 40), (20, 60_000, 3))
_L1_SHAPES = ((2_000, 4, 2), (400, 3_000, 2), (400, 3_000, 3))


def _draw_matrix(row_count: int, column_count: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(row_count, column_count))


def _fit_and_predict(model: Any, X: Any, class_count: int) -> None:
    model.fit(X, np.arange(X.shape[0]) % class_count).predict(X)
    model.predict(X[:1])


def _run_solvers() -> None:
    """Reach the kernels that work on coefficients, whose types do not depend on X."""
    for row_count, column_count, class_count in _L2_SHAPES:
        X = _draw_matrix(row_count, column_count)
        _fit_and_predict(LogisticRegression(C=0.01), X, class_count)
    for (row_count, column_count, class_count), C in product(_L1_SHAPES, (0.1, 10.0)):
        X = _draw_matrix(row_count, column_count)
        _fit_and_predict(LogisticRegression(C=C, l1_ratio=1, multi_class="ovr"), X, class_count)
    # Nearly collinear columns reach the kernels for ill-conditioned problems.
    X = _draw_matrix(200, 3)
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    for l1_ratio in (0.0, 1.0):
        _fit_and_predict(LogisticRegression(C=1e12, l1_ratio=l1_ratio), X, 3)


def _run_readers(convert: Converter) -> None:
    """Reach the kernels that read X."""
    X = _draw_matrix(60, 3)
    for estimator, strategy in product(
        (LogisticRegression, SGDLogisticRegression), ("multinomial", "ovo")
    ):
        _fit_and_predict(estimator(multi_class=strategy), convert(X), 3)
    X[0, 0] = np.nan
    if not scipy.sparse.issparse(convert(X)):
        for missing in ("drop", "indicator"):
            LogisticRegression(missing=missing).fit(convert(X), np.arange(len(X)) % 2)

    # Sparse rows of varying length select dual coordinate ascent, and L1 a working set.
    X = convert(np.tril(_draw_matrix(300, 300)))
    for class_count, l1_ratio in ((2, 0), (3, 0), (2, 1)):
        _fit_and_predict(LogisticRegression(C=0.01 + l1_ratio, l1_ratio=l1_ratio), X, class_count)

    # Most columns are empty, and the second batch has a new one.
    X = convert(np.eye(4, 2_000))
    _fit_and_predict(LogisticRegression(), X, 2)
    model = SGDLogisticRegression()
    for batch in (X[:2], X[2:]):
        model.partial_fit(batch, [0, 1], classes=[0, 1])


def _run_other_kernels() -> None:
    """Reach the public functions, the validation of counts and the LIBSVM parser."""
    LogisticRegression(target_type="counts").fit(np.eye(2), np.eye(2))
    for function, dtype in product((sigmoid, softmax), (np.float64, np.float32)):
        function(np.ones(2, dtype))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.libsvm")
        path.write_text("0 1:1\n1 2:1\n")
        SGDLogisticRegression().fit(scan(path))


def run(kinds: Collection[str]) -> None:
    """Compile the kernels for each input type in `kinds`, which are keys of `KINDS`."""
    if unknown := set(kinds) - set(KINDS):
        raise InputError(f"Unknown kind {min(unknown)!r}: expected one of {', '.join(KINDS)}.")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        print("Compiling the solvers", flush=True)
        _run_solvers()
        for kind in kinds:
            print(f"Compiling for {kind}", flush=True)
            _run_readers(KINDS[kind])
        _run_other_kernels()
        compile_large_data_kernels()
    print("Compiling the remaining units", flush=True)
    compile_reachable_units()
