"""``cv="loo"``: one path on all rows, in which each row is scored as if it had been left out."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.backends import LeftOutRows, count_class_rows, find_weighted_rows
from fastlr.data import DeviceTable, Schema, make_device_error
from fastlr.errors import InputError, Message, Parameter
from fastlr.estimators.base import show_progress
from fastlr.estimators.model import FittedModel
from fastlr.estimators.path import PathSolver
from fastlr.estimators.scoring import FoldResult, FoldValidation
from fastlr.estimators.search_routing import RoutedMetadata
from fastlr.interfaces import Prediction
from fastlr.objective import Objective
from fastlr.solvers import (
    Solution,
    Status,
    compute_left_out_losses,
    find_free_coefficients,
    leave_rows_out,
)

MAX_FREE_COEFFICIENTS = 2_000
"""The size of the Hessian that is factored for each candidate."""

_MAX_COEFFICIENTS_PER_ROW = 0.5  # under L1; beyond it, the typical error of a score is 5% or more
_LOO = Parameter("cv", "loo")


def require_leave_one_out_support(search: Any, solver: PathSolver, l1_ratios: np.ndarray) -> None:
    """Raise InputError, before any fit, if the estimator `search` cannot use ``cv="loo"``."""
    if isinstance(solver.backend.resident_table, DeviceTable):
        raise make_device_error(_LOO, "use a number of folds")
    if solver.backend.groups is not None:
        raise InputError(
            t"{_LOO} leaves out single rows, so it cannot keep {Parameter('groups')} together. "
            t"Use a number of folds."
        )
    if (count := solver.objective.shape[0]) != 1:
        raise InputError(
            t"{_LOO} needs one binary or softmax model with weight in at least 2 classes, but y, "
            t"{Parameter('multi_class')} and {Parameter('target_type')} give {count} models. Use a "
            t"number of folds."
        )
    if search.selection == "1se" and search.scoring != "neg_log_loss":
        raise InputError(
            t"{Parameter('selection', '1se')} with {_LOO} takes its standard error from the rows' "
            t"losses, so it needs {Parameter('scoring', 'neg_log_loss')}."
        )
    if not l1_ratios.all() and solver.penalty.bounds is None:
        _require_moderate_size(math.prod(solver.objective.shape), "Use L1, or")


def _require_moderate_size(count: int, remedy: Any) -> None:
    if count > MAX_FREE_COEFFICIENTS:
        raise InputError(
            t"{_LOO} is limited to {MAX_FREE_COEFFICIENTS:,} non-zero coefficients, but the model "
            t"has {count:,}. {remedy} a number of folds."
        )


@dataclass
class LeaveOneOutValidation(FoldValidation):
    """A single fold, which trains on all rows and holds out each of those with weight."""

    solver: PathSolver
    points: list[tuple[Objective, Solution]]  # by candidate

    @classmethod
    def from_path(
        cls, solver: PathSolver, l1_ratios: np.ndarray, Cs: np.ndarray, verbose: int
    ) -> Self:
        """Solve the path of each L1 ratio."""
        points: list[Any] = [None] * (len(l1_ratios) * len(Cs))
        results = points.copy()
        with show_progress(verbose, "fit", "C", len(points)) as report:
            for row, ratio in enumerate(l1_ratios):
                for column, penalty, solution in solver.iter_solutions(solver.objective, Cs, ratio):
                    objective = solver.objective.with_penalty(penalty)
                    grid = penalty.choose_wording(
                        f"`alphas` above {1 / penalty.C:.3g}",
                        t"{Parameter('Cs')} below {penalty.C:.3g}",
                    )
                    _require_moderate_size(
                        int(find_free_coefficients(objective, solution.coefficients).sum()),
                        t"Pass {grid}, or use",
                    )
                    model = FittedModel.from_coefficients(
                        solver.backend, solver.strategy, solution.coefficients, penalty
                    )
                    points[row * len(Cs) + column] = objective, solution
                    results[row * len(Cs) + column] = FoldResult(
                        model, penalty, solution.iterations[0]
                    )
                    if report:
                        report(penalty.C)
        return cls(solver.backend, [results], [], solver, points)

    @cached_property
    def _losses(self) -> np.ndarray:
        return compute_left_out_losses(self.points, self.solver.options.seed)

    def _leave_rows_out(self, candidate: int) -> LeftOutRows:
        objective, solution = self.points[candidate]
        return leave_rows_out(objective, solution.coefficients)

    def predict(
        self, result: FoldResult, indices: np.ndarray, voting: str, kind: Prediction
    ) -> np.ndarray:
        """Apply the link function to the rows' margins, as a model with identity coefficients."""
        candidate = next(index for index, each in enumerate(self.results[0]) if each is result)
        rows = self._leave_rows_out(candidate)
        margins = rows.margins[np.searchsorted(rows.indices, indices)]
        count = margins.shape[1]
        strategy = self.solver.strategy
        coef, intercept = strategy.scatter(np.eye(count), np.zeros(count), None)
        link = FittedModel(
            Schema(count), self.backend.classes, coef, intercept, strategy.multi_class
        )
        return link.predict_encoded(kind, link.encode_rows(margins))

    def score_log_loss(self, folds: slice, candidates: np.ndarray) -> np.ndarray:
        return -self._losses[None, candidates]

    def estimate_standard_error(self, scores: np.ndarray, candidate: int) -> float:
        """Return the standard error of the weighted mean of the rows' losses."""
        _, weights, _, losses, _ = self._leave_rows_out(candidate)
        fractions = weights / weights.sum()
        deviations = fractions * (losses - fractions @ losses)
        return math.sqrt(deviations @ deviations * len(losses) / (len(losses) - 1))

    def warn_if_inaccurate(self, candidates: np.ndarray) -> None:
        """Warn if leaving out a row is likely to change which coefficients are zero.

        The Newton step ignores that. Its error grows with the L1 ratio, and with the number of
        non-zero coefficients per row outside the largest class.
        """
        results = [self.results[0][candidate] for candidate in candidates]
        count = max(np.count_nonzero(result.model.coef) for result in results)
        l1_ratio = results[0].penalty.l1_ratio
        if not l1_ratio:
            return
        class_rows = count_class_rows(self.backend)
        row_count = class_rows.sum() - class_rows.max()
        if l1_ratio * count > _MAX_COEFFICIENTS_PER_ROW * row_count:
            message = Message(
                t"{_LOO} is inaccurate under L1 with this many non-zero coefficients, so it may "
                t"have chosen a poor penalty: there are {count:,} at or next to the best score, "
                t"for {row_count:,} rows outside the largest class. Use a number of folds."
            )
            warnings.warn(UserWarning(message), stacklevel=5)

    def score(self, search: Any, X: Any, metadata: RoutedMetadata) -> np.ndarray:
        """Score all rows at once. A candidate without a penalty or an optimum scores NaN."""
        if search.scoring != "neg_log_loss":
            self.test_rows = [find_weighted_rows(self.backend)]
        scores = super().score(search, X, metadata)
        for candidate, (objective, solution) in enumerate(self.points):
            if math.isinf(objective.penalty.C) and solution.statuses[0] == Status.DIVERGING:
                scores[0, candidate] = np.nan
        return scores
