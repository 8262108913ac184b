"""The fitted models along a grid of C."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.backends import Backend
from fastlr.data import Schema
from fastlr.errors import InputError, Parameter
from fastlr.estimators.base import show_progress
from fastlr.estimators.diagnostics import Diagnosis, diagnose_fit
from fastlr.estimators.exact import LogisticRegression, make_solver_options, open_used_columns
from fastlr.estimators.grids import invert_strengths, resolve_grid
from fastlr.estimators.model import FittedModel
from fastlr.estimators.parameters import RULES, check_parameters
from fastlr.estimators.penalties import make_penalty
from fastlr.estimators.standardization import compute_column_deviations
from fastlr.estimators.strategies import Strategy
from fastlr.inference import Separation, detect_separation, find_separated_folds
from fastlr.objective import Objective
from fastlr.penalty import Penalty
from fastlr.solvers import Solution, Status, choose_Cs, solve_path

MAX_PATH_VALUES = 1 << 30
"""The cap on the coefficients that a path or a cross-validation returns: 8 GB."""

_DEFAULT_GRID_SIZE = 100


@dataclass(frozen=True, repr=False)
class Path:
    """The optimum at each value of C.

    Attributes
    ----------
    Cs, alphas : ndarray of shape (Cs,)
        `Cs` ascend, and `alphas` are their reciprocals.
    coefs : ndarray of shape (Cs, rows, columns)
        Each entry is shaped like ``coef_``. It is expanded from `used_coefs` when it is first read.
    used_columns : ndarray of shape (used columns,)
        The indices of the columns that were fitted. A wide sparse X has its empty ones left out.
    used_coefs : ndarray of shape (Cs, rows, used columns)
    used_deviations, used_coef_names : ndarray of shape (used columns,)
        The weighted standard deviation and the name of each of those columns.
    intercepts : ndarray of shape (Cs, rows)
    gaps : ndarray of shape (Cs,)
        As ``gap_``.
    classes, coef_names : ndarray
    multi_class : str
        The strategy, which decides the rows; "multilabel" for such targets.
    """

    Cs: np.ndarray
    used_coefs: np.ndarray
    intercepts: np.ndarray
    gaps: np.ndarray
    classes: np.ndarray
    used_deviations: np.ndarray
    multi_class: str
    _schema: Schema

    @property
    def alphas(self) -> np.ndarray:
        return invert_strengths(self.Cs)

    @cached_property
    def coefs(self) -> np.ndarray:
        return self._schema.make_compact_array(self.used_coefs).select_columns(None)

    @cached_property
    def coef_names(self) -> np.ndarray:
        return self._schema.with_columns(None).coef_names

    @property
    def used_columns(self) -> np.ndarray:
        columns = self._schema.used_columns
        return np.arange(self._schema.n_columns) if columns is None else columns

    @property
    def used_coef_names(self) -> np.ndarray:
        return self._schema.coef_names

    def __repr__(self) -> str:
        shape = *self.intercepts.shape, self._schema.n_declared_columns
        return f"Path(C from {self.Cs[0]:.3g} to {self.Cs[-1]:.3g}, coefs of shape {shape})"


class PathSolver:
    """Solves on one backend for many values of C, with the other options of an `estimator`."""

    def __init__(self, estimator: LogisticRegression, backend: Backend, uses_alpha: bool) -> None:
        self.backend = backend
        self.strategy = Strategy(estimator.multi_class, backend.class_totals)
        self.penalty = make_penalty(estimator, backend, 1.0, 0.0)._replace(uses_alpha=uses_alpha)
        self.objective = Objective.from_penalty(backend, self.strategy.problems, self.penalty)
        self.options = make_solver_options(estimator)
        self.diagnosis = Diagnosis()  # the worst so far

    def make_grid(self, Cs: Any, l1_ratios: np.ndarray, path_count: int = 1) -> np.ndarray:
        """Return the given values of C, or choose that many, for `path_count` stored paths."""
        count = len(Cs) if np.ndim(Cs) else int(Cs)
        model_size = self.strategy.all_problems.classes.size * self.objective.shape[2]
        if count * path_count * model_size > MAX_PATH_VALUES:
            name = self.penalty.choose_wording("`alphas`", t"{Parameter('Cs')}")
            raise InputError(
                t"With {count} values in {name}, the paths would hold over "
                t"{MAX_PATH_VALUES:,} coefficients. Use fewer."
            )
        if np.ndim(Cs):
            return np.array(Cs, np.float64)
        return choose_Cs(self.objective, l1_ratios, count, self.options)

    def iter_solutions(
        self, objective: Objective, Cs: np.ndarray, l1_ratio: float
    ) -> Iterator[tuple[int, Penalty, Solution]]:
        """Yield the index of each C, from the smallest up, with its penalty and solution."""
        penalty = self.penalty._replace(l1_ratio=float(l1_ratio))
        order = np.argsort(Cs)
        solutions = solve_path(objective.with_penalty(penalty), Cs[order], self.options)
        # All finite C leave the same columns free, so each check runs at most twice.
        checks: dict[bool, tuple[Separation | None, np.ndarray | slice]] = {}
        for index, solution in zip(order, solutions, strict=True):
            penalty = penalty._replace(C=float(Cs[index]))
            if (is_infinite := math.isinf(penalty.C)) not in checks:
                checks[is_infinite] = _check_separation(objective.with_penalty(penalty), solution)
            separation, separated = checks[is_infinite]
            solution.gaps[separated] = np.inf
            solution.statuses[separated] = Status.DIVERGING
            diagnosis = diagnose_fit(objective, solution, separation, self.options)
            self.diagnosis = self.diagnosis.merge(diagnosis)
            yield index, penalty, solution

    def warn_if_unconverged(self) -> None:
        """Issue the warning of the worst fit so far, if it has one."""
        if self.diagnosis.warning is not None:
            warnings.warn(self.diagnosis.warning, stacklevel=3)


def _check_separation(
    objective: Objective, solution: Solution
) -> tuple[Separation | None, np.ndarray | slice]:
    """Return the separation of all rows, if any, and an index of the separated problems."""
    if not solution.gaps.size:
        return None, slice(None)
    if separation := detect_separation(objective, solution):
        return separation, slice(None)
    return None, find_separated_folds(objective, solution)


def logistic_path(
    X: Any,
    y: Any = None,
    *,
    alphas: Any = _DEFAULT_GRID_SIZE,
    Cs: Any = _DEFAULT_GRID_SIZE,
    l1_ratio: float = 1.0,
    sample_weight: Any = None,
    offset: Any = None,
    **options: Any,
) -> Path:
    """Fit `LogisticRegression` at many values of C, each started from those before it.

    Parameters
    ----------
    X, y, sample_weight, offset
        As in `LogisticRegression.fit`.
    alphas : int or sequence of floats, default=100
        The strengths of the penalty, or how many to choose from the data. With L1, the first of
        those is where the first coefficient is about to leave zero.
    Cs : int or sequence of floats, default=100
        The same as values of ``C = 1 / alpha``. Set at most one of the two.
    l1_ratio : float, default=1.0
    **options
        Parameters of `LogisticRegression`, except `alpha`, `C`, `firth` and `warm_start`.

    Returns
    -------
    Path
    """
    if unsupported := {"alpha", "C", "firth", "warm_start"} & options.keys():
        raise TypeError(f"logistic_path() takes no {min(unsupported)!r}.")
    estimator = LogisticRegression(l1_ratio=l1_ratio, **options)
    check_parameters(estimator, RULES)
    RULES["Cs"].check("logistic_path", "Cs", Cs)
    RULES["alphas"].check("logistic_path", "alphas", alphas)
    grid = resolve_grid(Cs, alphas, _DEFAULT_GRID_SIZE)
    with open_used_columns(estimator, X, y, sample_weight, offset) as backend:
        solver = PathSolver(estimator, backend, uses_alpha=np.array_equal(Cs, _DEFAULT_GRID_SIZE))
        Cs = np.sort(solver.make_grid(grid, np.array([l1_ratio])))
        shape = len(Cs), solver.strategy.all_problems.classes.size, backend.schema.n_columns
        path = Path(
            Cs,
            np.empty(shape),
            np.empty(shape[:2]),
            np.empty(len(Cs)),
            backend.classes,
            compute_column_deviations(backend),
            solver.strategy.multi_class,
            backend.schema,
        )
        with show_progress(estimator.verbose, "fit", "C", len(Cs)) as report:
            for index, penalty, solution in solver.iter_solutions(solver.objective, Cs, l1_ratio):
                model = FittedModel.from_coefficients(
                    backend, solver.strategy, solution.coefficients, penalty
                )
                path.used_coefs[index] = model.coef
                path.intercepts[index] = model.intercept
                path.gaps[index] = solution.gaps.max(initial=0)
                if report:
                    report(penalty.C)
    solver.warn_if_unconverged()
    return path
