"""Logistic regression with C chosen by cross-validation."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np

from fastlr.data import CompactArray
from fastlr.errors import InputError, Parameter
from fastlr.estimators.attributes import WideAttribute, set_wide_attribute
from fastlr.estimators.base import show_progress
from fastlr.estimators.callbacks import FitTask, open_fit_task
from fastlr.estimators.dispatch import move_certified_coefficients
from fastlr.estimators.exact import LogisticRegression, open_used_columns
from fastlr.estimators.folds import Folds, iter_fold_batches, make_folds
from fastlr.estimators.grids import invert_strengths, resolve_grid
from fastlr.estimators.leave_one_out import LeaveOneOutValidation, require_leave_one_out_support
from fastlr.estimators.model import FittedModel, set_fitted_model
from fastlr.estimators.parameters import RULES, check_parameters, uses_alpha
from fastlr.estimators.path import PathSolver
from fastlr.estimators.scoring import FoldResult, FoldValidation, score_estimator
from fastlr.estimators.search_routing import RoutedMetadata, make_router, route_metadata
from fastlr.estimators.selection import Selector
from fastlr.estimators.standardization import compute_column_deviations
from fastlr.objective import Objective

_DEFAULT_GRID_SIZE = 10


@dataclass(kw_only=True, repr=False, eq=False)
class LogisticRegressionCV(LogisticRegression):
    """`LogisticRegression` with `alpha` and `l1_ratio` chosen by cross-validation.

    The folds are solved together, in shared passes over X, along a path of increasing C.

    Parameters
    ----------
    alphas : int or sequence of floats, default=10
        The strengths of the penalty, or how many to choose from the data.
    Cs : int or sequence of floats, default=10
        The same as values of ``C = 1 / alpha``. Set at most one of the two.
    l1_ratios : sequence of floats, default=(0.0,)
    cv : int, "loo", splitter or list of splits, default=5
        A count means stratified folds, which keep `groups` together if there are any. "loo" is
        approximate leave-one-out from one path on all rows, which counts as a single fold. It needs
        a binary or softmax model with at most 2,000 non-zero coefficients.
    scoring : str, callable or None, default="neg_log_loss"
        A scikit-learn scorer; None is accuracy. It gets sample weight times class weight, and a
        model whose predictions include the offsets. Pairs give it coupled probabilities under
        either `voting`.
    selection : {"best", "1se"}, default="best"
        The best mean score, with ties going to the lower log loss; or the strongest penalty, at the
        best score's `l1_ratio`, whose mean score is within one standard error of the best.
    refit : bool, default=True
        Fit all rows at the chosen penalty. Otherwise, average the best model of each fold, or under
        ``selection="1se"`` the folds' models at the chosen penalty.
    multi_class, voting, fit_intercept, class_weight, standardize, penalty_factor, bounds, missing
        As in `LogisticRegression`. ``"balanced"`` weights and standard deviations come from all
        rows.
    target_type, handle_unknown, solver, tol, max_iter, n_jobs, random_state, verbose
        As in `LogisticRegression`.
    use_legacy_attributes : False
        Accepted because scikit-learn tells its users to pass it.

    Attributes
    ----------
    alpha_, C_, l1_ratio_ : float
        The chosen values. Without `refit`, each is a mean over the folds.
    alphas_, Cs_, l1_ratios_ : ndarray
        The grid.
    scores_, n_iter_ : ndarray of shape (folds, l1_ratios, Cs)
    coefs_paths_ : ndarray of shape (folds, l1_ratios, Cs, rows, columns)
        Each fold's ``coef_``, with the intercept as a last column if there is one.
    column_deviations_ : ndarray of shape (columns,)
        The weighted standard deviation of each column of ``coef_``, by which `plot.path` ranks.
    coef_, intercept_, classes_, converged_, gap_, history_, solver_
        As in `LogisticRegression`. `converged_` and `gap_` cover the folds too.
    """

    alphas: Any = _DEFAULT_GRID_SIZE
    Cs: Any = _DEFAULT_GRID_SIZE
    l1_ratios: Any = (0.0,)
    cv: Any = 5
    scoring: Any = "neg_log_loss"
    selection: str = "best"
    refit: bool = True
    use_legacy_attributes: bool = False

    coefs_paths_ = WideAttribute()
    column_deviations_ = WideAttribute()

    # These parameters of the base class are not parameters here.
    alpha: ClassVar[float]  # type: ignore[misc]
    C: ClassVar[float]  # type: ignore[misc]
    l1_ratio: ClassVar[float]  # type: ignore[misc]
    firth: ClassVar[bool]  # type: ignore[misc]
    warm_start: ClassVar[bool]  # type: ignore[misc]

    # A fit assigns both attributes. These defaults serve model files that lack them.
    @cached_property
    def alphas_(self) -> np.ndarray:
        return invert_strengths(self.Cs_)

    @cached_property
    def alpha_(self) -> float:
        return 1 / self.C_

    def get_metadata_routing(self) -> Any:
        """Return the router that passes metadata to the splitter and to the scorer."""
        return make_router(self)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
        groups: Any = None,
        **params: Any,
    ) -> Self:
        """Choose and fit the model. If that fails, the estimator stays as it was.

        `params` go to the splitter and the scorer, if scikit-learn's metadata routing is enabled.
        """
        check_parameters(self, RULES)
        grid = resolve_grid(self.Cs, self.alphas, _DEFAULT_GRID_SIZE)
        ratios = np.array([0.0] if self.l1_ratios is None else self.l1_ratios, np.float64)
        metadata = route_metadata(self, "fit", sample_weight, groups, params)
        groups = metadata.split_arguments["groups"]
        with (
            open_fit_task(self, X, y, sample_weight, params) as task,
            open_used_columns(self, X, y, sample_weight, offset, groups=groups) as backend,
        ):
            solver = PathSolver(self, backend, uses_alpha(self))
            validation, Cs = self._fit_candidates(solver, grid, ratios, X, metadata)
            scores = validation.score(self, X, metadata)
            deviations = backend.schema.make_compact_array(compute_column_deviations(backend))
            solver.warn_if_unconverged()
            selector = Selector(validation, scores, Cs, solver.penalty)
            candidates = self._select_model(solver, selector, task)
            self._store_search(validation.results, scores, ratios, Cs, candidates)
            set_wide_attribute(self, "column_deviations_", deviations)
            self.n_dropped_ = backend.dropped_count
            self.gap_ = max(self.gap_, solver.diagnosis.gap)
            self.converged_ = self.converged_ and solver.diagnosis.warning is None
            penalty = validation.results[0][candidates[0]].penalty
            move_certified_coefficients(self, X, backend, penalty)
        return self

    def _store_search(
        self,
        results: list[list[FoldResult]],
        scores: np.ndarray,
        ratios: np.ndarray,
        Cs: np.ndarray,
        candidates: list[int],
    ) -> None:
        """Set the attributes of the grid, of its results, and of the chosen `candidates`."""
        shape = len(results), len(ratios), len(Cs)
        ratio_indices, C_indices = np.divmod(candidates, len(Cs))
        self.alphas_ = (
            np.array(self.alphas, np.float64) if np.ndim(self.alphas) else invert_strengths(Cs)
        )
        self.alpha_ = float(self.alphas_[C_indices].mean())
        self.C_ = float(Cs[C_indices].mean())
        self.l1_ratio_ = float(ratios[ratio_indices].mean())
        self.Cs_ = Cs
        self.l1_ratios_ = ratios
        self.scores_ = scores.reshape(shape)
        self.n_iter_ = np.reshape(
            [each.iteration_count for fold in results for each in fold], shape
        )
        set_wide_attribute(self, "coefs_paths_", self._stack_coefficients(results, shape))

    def _fit_candidates(
        self, solver: PathSolver, grid: Any, ratios: np.ndarray, X: Any, metadata: RoutedMetadata
    ) -> tuple[FoldValidation, np.ndarray]:
        """Return the models of all folds and candidates, and the values of C in `grid`."""
        if isinstance(self.cv, str):
            require_leave_one_out_support(self, solver, ratios)
            Cs = solver.make_grid(grid, ratios, len(ratios))
            return LeaveOneOutValidation.from_path(solver, ratios, Cs, self.verbose), Cs
        folds = make_folds(self.cv, solver.backend, X, metadata.split_arguments)
        Cs = solver.make_grid(grid, ratios, len(folds.test_rows) * len(ratios))
        results = self._fit_folds(solver, folds, ratios, Cs)
        return FoldValidation(solver.backend, results, folds.test_rows), Cs

    def _fit_folds(
        self, solver: PathSolver, folds: Folds, ratios: np.ndarray, Cs: np.ndarray
    ) -> list[list[FoldResult]]:
        """Return each fold's results, by L1 ratio and then by C."""
        results: list[list[Any]] = [[None] * (len(ratios) * len(Cs)) for _ in folds.test_rows]
        batches = list(iter_fold_batches(folds, solver.backend, self.multi_class))
        with show_progress(self.verbose, "fit", "C", len(batches) * len(results[0])) as report:
            for batch, (row, ratio) in itertools.product(batches, enumerate(ratios)):
                objective = Objective.from_penalty(batch.backend, batch.problems, solver.penalty)
                for column, penalty, solution in solver.iter_solutions(objective, Cs, ratio):
                    for index, fold in enumerate(batch.folds):
                        is_member = batch.problems.folds == index
                        model = FittedModel.from_coefficients(
                            solver.backend,
                            batch.strategy,
                            solution.coefficients[is_member],
                            penalty,
                        )
                        count = solution.iterations[is_member].max(initial=0)
                        results[fold][row * len(Cs) + column] = FoldResult(model, penalty, count)
                    if report:
                        report(penalty.C)
        return results

    def _select_model(
        self, solver: PathSolver, selector: Selector, task: FitTask | None
    ) -> list[int]:
        """Become the chosen model, and return the candidates that it is made of."""
        results = selector.validation.results
        candidate = selector.choose_candidate(self.selection)
        if isinstance(selector.validation, LeaveOneOutValidation) and task is None:
            _, solution = selector.validation.points[candidate]  # already a fit of all rows
            losses = np.ravel(solution.history) / solver.objective.sum_weights()
            self._adopt_model(results[0][candidate].model, solution.method, losses)
            return [candidate]
        if self.refit:
            self._fit_backend(
                solver.backend, results[0][candidate].penalty, warm_start=False, task=task
            )
            return [candidate]
        chosen = dict.fromkeys(np.flatnonzero(~np.isnan(selector.scores).all(axis=1)), candidate)
        if self.selection == "best":
            chosen = {fold: selector.find_best_candidate(slice(fold, fold + 1)) for fold in chosen}
        return self._average_models(solver, results, chosen)

    def _average_models(
        self, solver: PathSolver, results: list[list[FoldResult]], chosen: dict[Any, int]
    ) -> list[int]:
        """Become the mean of the `chosen` candidate of each fold that has every class."""
        candidates = []
        solutions = []
        for fold, candidate in chosen.items():
            model = results[fold][candidate].model
            if (coefficients := model.to_coefficients(solver.backend, solver.strategy)) is not None:
                candidates.append(candidate)
                solutions.append(coefficients)
        if not candidates:
            raise InputError(
                t"Every fold lacks a class, so {Parameter('refit', False)} has no model to average."
            )
        mean = np.mean(solutions, axis=0)
        penalty = max((results[0][index].penalty for index in candidates), key=attrgetter("C"))
        model = FittedModel.from_coefficients(solver.backend, solver.strategy, mean, penalty)
        self._adopt_model(model, "average", np.empty(0))
        return candidates

    def _adopt_model(self, model: FittedModel, method: str, losses: np.ndarray) -> None:
        """Become `model` without a refit. `fit` adds the gaps and the outcome of the paths."""
        set_fitted_model(self, model)
        self.history_ = {"loss": losses}
        self.solver_ = method
        self.gap_ = 0.0
        self.converged_ = True

    def _stack_coefficients(
        self, results: list[list[FoldResult]], shape: tuple[int, ...]
    ) -> CompactArray:
        """Return each result's ``coef_``, with the intercept as a last column if there is one."""
        models = [result.model for fold in results for result in fold]
        row_count, column_count = models[0].coef.shape
        paths = np.empty((len(models), row_count, column_count + self.fit_intercept))
        for path, model in zip(paths, models, strict=True):
            path[:, :column_count] = model.coef
            path[:, column_count:] = model.intercept[:, None]
        _, columns, width = models[0].schema.make_compact_array(paths)
        if columns is not None and self.fit_intercept:
            columns = np.append(columns, width)
        paths = paths.reshape(*shape, *paths.shape[1:])
        return CompactArray(paths, columns, width + self.fit_intercept)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None, **params: Any
    ) -> float:
        """Return the score that `scoring` names, as scikit-learn's class does."""
        metadata = route_metadata(self, "score", sample_weight, None, params)
        return score_estimator(self, X, y, sample_weight, offset, metadata)
