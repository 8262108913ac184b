"""Fitting one generated problem in its mode, and classifying the outcome."""

import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import dask.array
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.model_selection import StratifiedKFold

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV, logistic_path
from fastlr.backends.partitions import opening
from tests.sources import Data, join_arguments, limit_memory
from tests.stress import improve
from tests.stress.problems import make_problem
from tests.stress.soft_targets import soften_targets

TOLERANCE = 1e-6
ROUNDING_TOLERANCE = 1e-10  # maximum excess of the true relative gap over the reported one
MAX_CHECKED_OBJECTIVES = 3  # per one-vs-rest or one-vs-one model

CONVERGED = "converged"
SEPARATED = "separated"
REFUSED = "refused"
UNCONVERGED = "unconverged"
FALSE_CLAIM = "false claim"
EXCEPTION = "exception"
OUTCOMES = (CONVERGED, SEPARATED, REFUSED, UNCONVERGED, FALSE_CLAIM, EXCEPTION)


class ReportedSolution(NamedTuple):
    """Coefficients, and the gap reported for them on the rows of `row_mask`."""

    coef: np.ndarray
    intercept: np.ndarray
    C: float
    gap: float
    row_mask: np.ndarray | None = None


class Result(NamedTuple):
    seed: int
    kinds: dict
    outcome: str
    seconds: float
    detail: str


def get_solutions(model):
    history = model.history_["loss"]
    assert (np.diff(history) <= 1e-13 * history[1:]).all(), "a step raised the objective"
    assert model.converged_ == (model.gap_ <= model.tol)
    return [ReportedSolution(model.coef_, model.intercept_, model.C, model.gap_)]


def fit_cold(problem, X=None):
    model = LogisticRegression(**problem.parameters)
    X = problem.X if X is None else X
    return get_solutions(model.fit(X, problem.y, problem.weights, problem.offset))


def fit_warm(problem):
    """Start from a fit on half of the rows."""
    rows, _ = next(StratifiedKFold(2).split(problem.y, problem.y))
    data = problem.X, problem.y, problem.weights, problem.offset
    model = LogisticRegression(warm_start=True, **problem.parameters)
    with warnings.catch_warnings(action="ignore"):
        model.fit(*(None if values is None else values[rows] for values in data))
    return get_solutions(model.fit(*data))


def list_Cs(problem, count):
    C = problem.parameters["C"]
    return np.append(min(C, 1e4) / 10.0 ** np.arange(count - 1, 0, -1), C)


def fit_path(problem):
    options = {name: value for name, value in problem.parameters.items() if name != "C"}
    options |= {"sample_weight": problem.weights, "offset": problem.offset}
    path = logistic_path(problem.X, problem.y, Cs=list_Cs(problem, 4), **options)
    return list(
        map(ReportedSolution, path.coefs, path.intercepts, path.Cs, path.gaps, strict=False)
    )


def fit_cv(problem):
    """Return the solutions of the refit, and of each fold at the last C."""
    options = dict(problem.parameters, Cs=list_Cs(problem, 2))
    C = options.pop("C")
    options["l1_ratios"] = [options.pop("l1_ratio")]
    splits = list(StratifiedKFold(2).split(problem.y, problem.y))
    model = LogisticRegressionCV(cv=splits, **options)
    model.fit(problem.X, problem.y, problem.weights, problem.offset)
    solutions = [ReportedSolution(model.coef_, model.intercept_, model.C_, model.gap_)]
    for (rows, _), fitted in zip(splits, model.coefs_paths_[:, 0, -1], strict=True):
        coef, intercept = np.hsplit(fitted, [problem.X.shape[1]])
        row_mask = np.isin(np.arange(len(problem.y)), rows)
        solutions.append(ReportedSolution(coef, intercept.sum(axis=1), C, model.gap_, row_mask))
    return solutions


def fit_files(problem):
    """Stream Parquet, or LIBSVM for sparse data, under a low memory limit."""
    model = LogisticRegression(**problem.parameters)
    with tempfile.TemporaryDirectory() as directory, limit_memory():
        if scipy.sparse.issparse(problem.X):
            write_libsvm(problem.X, problem.y, path := Path(directory, "rows.svm"))
            return get_solutions(model.fit(fastlr.scan(path)))
        X = pd.DataFrame(problem.X).add_prefix("x")
        frame, names = join_arguments(Data(X, problem.y, problem.weights, problem.offset))
        frame.to_parquet(path := Path(directory, "rows.parquet"))
        return get_solutions(model.fit(fastlr.scan(path), *names))


def write_libsvm(X, y, path):
    """Write values that read back exactly, and an explicit last column."""
    with path.open("w") as file:
        for label, columns, values in zip(
            y, *(np.split(array, X.indptr[1:-1]) for array in (X.indices, X.data)), strict=True
        ):
            entries = {X.shape[1]: 0.0} | dict(
                zip((columns + 1).tolist(), values.tolist(), strict=True)
            )
            print(
                label, *(f"{column}:{entries[column]!r}" for column in sorted(entries)), file=file
            )


def fit_dask(problem):
    X = scipy.sparse.csr_matrix(problem.X) if scipy.sparse.issparse(problem.X) else problem.X
    blocks = dask.array.from_array(X, (X.shape[0] // 2 + 1, -1), asarray=False)
    with limit_memory(opening.SAMPLE_BYTES):
        return fit_cold(problem, blocks)


FITS = {
    "cold": fit_cold,
    "warm": fit_warm,
    "path": fit_path,
    "cv": fit_cv,
    "files": fit_files,
    "dask": fit_dask,
}


def list_objectives(problem, solution):
    return list(
        improve.list_objectives(
            problem, solution.coef, solution.intercept, solution.C, solution.row_mask
        )
    )


def classify_solutions(problem, solutions, caught):
    """Return the outcome and its explanation."""
    for solution in (solution for solution in solutions if solution.gap < np.inf):
        objectives = list_objectives(problem, solution)
        for objective, fitted in objectives[:: -(-len(objectives) // MAX_CHECKED_OBJECTIVES)]:
            if (
                not (decrease := improve.find_relative_decrease(objective, fitted))
                <= solution.gap + ROUNDING_TOLERANCE
            ):
                return FALSE_CLAIM, f"gap_={solution.gap:.1e}, but f can fall by {decrease:.1e}"
    messages = " ".join(str(warning.message) for warning in caught)
    if max(solution.gap for solution in solutions) <= TOLERANCE:
        return (EXCEPTION, messages) if caught else (CONVERGED, "")
    if not caught:
        return FALSE_CLAIM, "no warning for an unconverged fit"
    if "separated" in messages:
        objectives = (
            objective for solution in solutions for objective in list_objectives(problem, solution)
        )
        if any(
            improve.has_separating_direction(objective, fitted.shape)
            for objective, fitted in objectives
        ):
            return SEPARATED, messages
    return UNCONVERGED, messages


def check_seed(seed, has_soft_targets=False):
    """Fit the problem of `seed`, and verify the reported gap with the independent solver."""
    problem = expanded = make_problem(seed)
    if has_soft_targets:
        problem, expanded = soften_targets(problem, seed)
    start_time = time.perf_counter()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.filterwarnings("ignore", "The best C")
            warnings.simplefilter("error", RuntimeWarning)
            solutions = FITS[problem.kinds["mode"]](problem)
    except Exception as error:
        is_rejected = isinstance(error, ValueError) and "too large to fit" in str(error)
        outcome = REFUSED if is_rejected and abs(problem.X).max() > 1e15 else EXCEPTION
        return Result(seed, problem.kinds, outcome, time.perf_counter() - start_time, repr(error))
    seconds = time.perf_counter() - start_time
    outcome, detail = classify_solutions(expanded, solutions, caught)
    return Result(seed, problem.kinds, outcome, seconds, detail)
