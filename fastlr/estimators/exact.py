"""Logistic regression, solved to the optimum."""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastlr.backends import Backend
from fastlr.estimators.base import LinearClassifier, open_training_data, show_progress
from fastlr.estimators.callbacks import FitTask, open_fit_task
from fastlr.estimators.diagnostics import Diagnosis, diagnose_fit
from fastlr.estimators.dispatch import move_certified_coefficients
from fastlr.estimators.model import FittedModel, set_fitted_model
from fastlr.estimators.parameters import RULES, check_parameters, draw_seed, resolve_C, uses_alpha
from fastlr.estimators.penalties import make_penalty
from fastlr.estimators.strategies import Strategy
from fastlr.estimators.summaries import summarise_estimator
from fastlr.estimators.warm_start import find_start, get_previous_model
from fastlr.inference import (
    Summary,
    SummaryOptions,
    detect_separation,
    detect_univariate_separation,
    solve_firth,
)
from fastlr.objective import Objective
from fastlr.penalty import Penalty, find_nonzero_columns
from fastlr.solvers import Solution, SolverOptions, solve, solve_with_observer


@dataclass(kw_only=True, repr=False, eq=False)
class LogisticRegression(LinearClassifier):
    """Logistic regression, solved to the optimum on columns of any scale.

    Minimises scikit-learn's objective, where ``s_i`` is sample weight times class weight::

        [sum_i s_i * logloss_i + alpha * (l1_ratio * |W|_1 + (1 - l1_ratio) * |W|^2 / 2)] / sum(s)

    Parameters
    ----------
    alpha : float, default=1.0
        Strength of the penalty; 0 for none. The intercept is never penalised.
    C : float, default=1.0
        ``1 / alpha``, with ``np.inf`` for no penalty. Set at most one of the two.
    l1_ratio : float, default=0.0
        0 is L2, 1 is L1, and values between are the elastic net.
    target_type : {"classes", "probabilities", "counts", "multilabel"}, default="classes"
        What `y` holds: a label per row; the probability of class 1, or a column per class; a count
        per class; or a column of 0 and 1 per label, each of which gets its own binary model.
    multi_class : {"multinomial", "ovr", "ovo"}, default="multinomial"
        Softmax, one against the rest, or every pair. All are the same for two classes.
    voting : {"hard", "soft"}, default="hard"
        Whether pairs vote, or have their probabilities coupled.
    fit_intercept : bool, default=True
    class_weight : dict, "balanced" or None, default=None
    standardize : bool, default=False
        Penalise the coefficients of numeric columns as if those were divided by their weighted
        population standard deviations. `coef_` and `bounds` stay in the units of X.
    penalty_factor : array, dict or None, default=None
        Multiplies each feature's penalty; 0 is none. A dict is by column name, with 1 for others.
    bounds : (lower, upper), dict or None, default=None
        Limits on the coefficients: scalars or arrays, or a dict of such pairs by column name.
        A level's bounds apply to its contrast with the first level, which is then fixed at 0.
    firth : bool, default=False
        Firth's bias-reduced fit, which is finite under separation. Needs two classes and
        ``alpha=0``.
    missing : {"error", "drop", "indicator"}, default="error"
        What a missing number means: an error; that fits and scores skip its row, as they then do
        for a missing label, weight or offset; or the column's training mean, with a coefficient
        ``column[<missing>]`` for each column that had any in training.
    handle_unknown : {"error", "ignore"}, default="error"
        Whether a category that the fit did not know is refused, or scored as 0.
    solver : str, default="auto"
        scikit-learn's names are accepted, and all give the same optimum by the same method.
    tol : float, default=1e-6
        The relative gap ``(f - f*) / f*`` to reach. Small problems go on to full precision.
    max_iter : int, default=1000
        The most iterations; each takes about one pass over X, or more on ill-conditioned data.
    warm_start : bool, default=False
        Start from `coef_` and `intercept_`, fitted or assigned, if the classes and features are the
        same. Levels are matched by value, and new ones start at 0.
    n_jobs : int or None, default=None
        Threads; None is every core that the process may use. The result does not depend on it.
    random_state : int, generator or None, default=None
        Seeds the sample of rows that starts large fits. None is a fixed seed.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    classes_, coef_, intercept_, n_features_in_, feature_names_in_
        As in scikit-learn. With ``"ovo"``, `coef_` has a row per pair.
    n_dropped_ : int
        The rows that ``missing="drop"`` skipped.
    converged_ : bool
        Whether `gap_` is within `tol`.
    gap_ : float
        A proven upper bound on the relative gap, from a duality gap; the largest, if there are
        several problems. Infinite under separation, or if no bound was obtained. With `firth`,
        whose objective is not convex, it is a local measure.
    n_iter_ : ndarray
        The iterations of each problem.
    history_ : dict
        ``"loss"``: the objective after each iteration, averaged over the problems.
    solver_ : str
        The method that ran.
    """

    alpha: float = 1.0
    C: float = 1.0
    l1_ratio: float = 0.0
    penalty_factor: Any = None
    bounds: Any = None
    firth: bool = False
    solver: str = "auto"
    tol: float = 1e-6
    max_iter: int = 1000
    warm_start: bool = False

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None, **metadata: Any
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        `metadata` is routed to the callbacks, if scikit-learn's metadata routing is enabled.
        """
        check_parameters(self, RULES)
        C = resolve_C(self)
        with (
            open_fit_task(self, X, y, sample_weight, metadata) as task,
            open_used_columns(self, X, y, sample_weight, offset) as backend,
        ):
            penalty = make_penalty(self, backend, C, self.l1_ratio)
            self._fit_backend(backend, penalty, self.warm_start, task)
            move_certified_coefficients(self, X, backend, penalty)
        return self

    def _fit_backend(
        self, backend: Backend, penalty: Penalty, warm_start: bool, task: FitTask | None = None
    ) -> None:
        penalty = penalty._replace(uses_alpha=uses_alpha(self))
        strategy = Strategy(self.multi_class, backend.class_totals)
        objective = Objective.from_penalty(backend, strategy.problems, penalty)
        with show_progress(self.verbose, "pass", "gap") as report:
            options = make_solver_options(self, report)
            start = None
            if warm_start:
                start = find_start(self, get_previous_model(self), backend, strategy)
            if task:
                task.bind_objective(objective, strategy)
            solution, diagnosis = self._solve(objective, start, options, task)
            model = FittedModel.from_coefficients(backend, strategy, solution.coefficients, penalty)
        set_fitted_model(self, model)
        history = np.array(solution.history).reshape(len(solution.history), len(solution.gaps))
        self.history_ = {"loss": history @ (1 / objective.sum_weights()) / len(solution.gaps)}
        self.n_dropped_ = backend.dropped_count
        self.n_iter_ = solution.iterations if len(solution.gaps) else np.zeros(1, int)
        self.solver_ = solution.method or "constant"  # one class has all the weight
        self.gap_ = diagnosis.gap
        self.converged_ = diagnosis.warning is None and not (task and diagnosis.gap > self.tol)
        if diagnosis.warning is not None:
            warnings.warn(diagnosis.warning, stacklevel=3)

    def _solve(
        self,
        objective: Objective,
        start: np.ndarray | None,
        options: SolverOptions,
        task: FitTask | None,
    ) -> tuple[Solution, Diagnosis]:
        if self.firth:
            solution = solve_firth(objective, options)
            return solution, diagnose_fit(objective, solution, None, options)
        if task is None:
            solution = solve(objective, start, options)
        else:
            solution = solve_with_observer(objective, start, options, task)
            if task.is_stopped:  # on request, so it needs no warning
                return solution, Diagnosis(float(solution.gaps.max()))
        separation = detect_separation(objective, solution)
        return solution, diagnose_fit(objective, solution, separation, options)

    def summary(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
        cov: str | None = None,
        groups: Any = None,
        alpha: float = 0.05,
        weight_type: str | None = None,
        reference_class: Any = None,
    ) -> Summary:
        """Return standard errors, tests, intervals and fit statistics, for a fit with alpha=0.

        Parameters
        ----------
        X, y, sample_weight, offset
            As they were passed to `fit`.
        cov : {"nonrobust", "HC0", "HC1", "cluster"}, optional
            The inverse Hessian, or a sandwich. The default is "cluster" with `groups`, the sandwich
            times ``n / (n - 1)`` under sampling weights, and otherwise "nonrobust".
        groups : array or column name, or two of them, optional
            Each row's cluster. Names refer to a scan or a Dask frame, as for `y`.
        alpha : float, default=0.05
            Intervals have confidence ``1 - alpha``.
        weight_type : {"frequency", "sampling"}, optional
            Whether a row of weight 3 is three observations, or one that represents three. Whole
            numbers above 1 need it; fractional weights default to "sampling". Class weights are
            always sampling weights.
        reference_class : label, optional
            The class that the others are reported against; by default the first.

        Returns
        -------
        fastlr.inference.summary.Summary
            From the exact Hessian, at a polished copy of the coefficients.
        """
        is_firth = getattr(self, "solver_", None) == "firth"
        options = SummaryOptions(cov, groups, alpha, weight_type, reference_class, is_firth)
        return summarise_estimator(self, X, y, sample_weight, offset, options)


def open_used_columns(
    estimator: LogisticRegression, *data: Any, **fields: Any
) -> AbstractContextManager[Backend]:
    """Call `open_training_data`, and leave out the empty columns whose bounds allow 0."""
    list_required_columns = functools.partial(find_nonzero_columns, estimator.bounds)
    return open_training_data(
        estimator, *data, list_required_columns=list_required_columns, **fields
    )


def make_solver_options(
    estimator: LogisticRegression, report: Callable[[float], None] | None = None
) -> SolverOptions:
    """Return the options of `estimator` for the exact solver."""
    return SolverOptions(
        estimator.tol,
        estimator.max_iter,
        draw_seed(estimator.random_state) or 0,
        report,
        detect_univariate_separation,
    )
