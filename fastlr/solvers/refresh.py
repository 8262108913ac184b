"""The Hessian refresh policy: which approximation, on which rows, and when to rebuild it.

A refresh rebuilds and factors the Hessian approximation M at the current point. Between refreshes,
L-BFGS updates correct the stale M, as in a lazy Newton method (Doikov, Chayti and Jaggi, 2023).
The first M is the most accurate structure that costs at most `_MAX_INITIAL_COST` passes. An exact M
that costs under `_MAX_FUSED_COST` is rebuilt in every pass.

Decisions follow the ski-rental rule (Karlin et al., 1988), with costs in passes over the rows:
refresh M, or upgrade to a more accurate structure, once the passes taken without doing so have
cost as much, unless fewer than that remain. The remaining passes are predicted as
``log(gap / target) / -log(rate)``, from the linear rate at which the Newton decrements fall.
"""

import math

import numpy as np

from fastlr.interfaces import NO_GRAMS, GramKind, GramRequest
from fastlr.objective import Objective, Point
from fastlr.solvers.hessian import HessianApproximation, estimate_pass_cost
from fastlr.solvers.hessian_structures import (
    ColumnwiseHessian,
    DiagonalHessian,
    list_hessian_approximations,
)
from fastlr.solvers.lbfgs import LbfgsHistory
from fastlr.solvers.state import SolverState

# Costs are in passes over the rows.
_MAX_INITIAL_COST = 7.5
_MAX_FUSED_COST = 4  # below this, the exact Hessian is summed along with every gradient
_CALL_CYCLES = 500_000  # the overhead of a pass in Python, however few the rows
_MAX_SHORT_PASS_CYCLES = 10 * _CALL_CYCLES
_LARGE_DECREASE = 0.05  # a decrease by this fraction of F means that the curvature has changed
_MAX_SAMPLED_RATE = 0.25  # above this ratio of successive decrements, M is rebuilt on all rows
_FAR_DECREMENT = 0.01  # of F
_DECREMENT_COUNT = 4
_SHORT_FIRST_LENGTH = 0.3
_PASSES_PER_EIGENVALUE = 5  # of L-BFGS, per unit of the largest one, for autocorrelated columns
_MAX_PREDICTED_PASSES = 50  # L-BFGS needs about this many if only a few eigenvalues are large


class RefreshPolicy:
    """Holds the Hessian approximation M of a batch, and the L-BFGS history on top of it.

    Parameters
    ----------
    sample : Objective, optional
        The same problems on a sample of the rows, on which M is built until progress is slow.
    inherited : HessianApproximation, optional
        From the sample or a nearby problem, for the first step.

    Attributes
    ----------
    hessian_objective : Objective
        `sample` or `objective`: the rows on which M is built.
    upgrades : list of HessianApproximation
        The structures that are more accurate and more costly than `hessian`, the cheapest last.
    is_current : bool
        Whether M was built at the current point.
    age : float
        The passes since M was built; infinity if it must be rebuilt.
    decrements : ndarray of shape (4, problem)
        The latest Newton decrements, newest first.
    """

    def __init__(
        self, objective: Objective, sample: Objective | None, inherited: HessianApproximation | None
    ) -> None:
        problem_count, output_count, column_count = objective.shape
        self.objective = objective
        self.hessian_objective = sample or objective
        self.history = LbfgsHistory(
            problem_count, output_count * column_count, objective.backend.n_jobs
        )
        self.pass_cycles = estimate_pass_cost(objective) + _CALL_CYCLES / problem_count
        self.upgrades: list[HessianApproximation] = []
        for hessian in list_hessian_approximations(objective):
            if isinstance(hessian, DiagonalHessian) and ColumnwiseHessian.supports(objective):
                self.hessian_objective = objective  # it holds every row, so a sample is of no use
                hessian = ColumnwiseHessian(objective)
                self.upgrades.clear()  # it is exact
            self.upgrades.append(hessian)
            if self._estimate_cost(hessian) <= _MAX_INITIAL_COST:
                break
        self.hessian = self.upgrades.pop()
        self.age = math.inf
        self.iteration = 0
        self.is_current = False
        self.decrements = np.full((_DECREMENT_COUNT, problem_count), np.inf)
        self.refresh_values = self.previous_values = np.zeros(problem_count)
        if inherited is not None and inherited.can_replace(self.hessian):
            inherited.row_budget = self.hessian.row_budget
            self.hessian = inherited
            self.age = 1
        self._fuse_if_cheap()

    @property
    def is_sampled(self) -> bool:
        return self.hessian_objective is not self.objective

    @property
    def is_fused_on_few_rows(self) -> bool:
        """Whether each pass sums the exact Hessian, and is short enough for Python to matter."""
        return (
            self.objective.grams.kind not in (GramKind.NONE, GramKind.PER_ROW)
            and self.objective.backend.is_in_memory
            and self.pass_cycles * self.objective.shape[0] < _MAX_SHORT_PASS_CYCLES
        )

    def _estimate_cost(self, hessian: HessianApproximation) -> float:
        return hessian.estimate_cost(self.hessian_objective) / self.pass_cycles

    def _fuse_if_cheap(self) -> None:
        """Sum the exact Hessian along with every gradient, if that costs about a pass more."""
        if (
            self.hessian.has_full_structure
            and self.hessian.row_budget >= self.objective.row_count
            and not (self.is_sampled or self.objective.grams.kind)
            and self._estimate_cost(self.hessian) < _MAX_FUSED_COST
        ):
            self._fuse(self.hessian.make_request(self.objective))

    def _fuse(self, grams: GramRequest) -> None:
        self.objective = self.hessian_objective = self.objective.with_grams(grams)

    def stop_fusing(self) -> None:
        """Evaluate without the Hessian from now on."""
        if self.objective.grams.kind:
            self._fuse(NO_GRAMS)

    def refresh_if_required(self, point: Point) -> None:
        """Rebuild M if there is none, or if `point` includes its Gram matrices."""
        if not self.iteration:
            self.refresh_values = self.previous_values = point.value
        if self.age == math.inf or (point.grams.size and self.objective.grams.kind):
            self.refresh(point)

    def should_refresh(self, state: SolverState) -> bool:
        """Tell whether to refresh M, given the decrements and gap estimates from the stale M.

        In order, these cases apply; the first and the third also change how M will be built:

        1. M is from a sample and convergence is slow: refresh on all rows.
        2. A current M would certify the point: refresh if that is cheaper than iterating on.
        3. The passes so far, and those remaining, outweigh the next upgrade: take it.
        4. F fell by `_LARGE_DECREASE` since the refresh, and the decrement is now small: refresh.
        5. Otherwise refresh once `age` reaches the cost of doing so, if more passes than that
           remain. The intervals of a partial structure also grow geometrically.
        """
        if not self.age:
            return False
        if not self.iteration:  # only case 2 can apply, as there is no rate yet
            return bool((state.decrements <= self.hessian.bound_factor * state.targets).all())
        span = int(min(self.age, self.iteration, _DECREMENT_COUNT))
        rate = float(np.max(state.decrements / (self.decrements[span - 1] + 1e-300))) ** (1 / span)
        if self.is_sampled and rate > _MAX_SAMPLED_RATE and not self._is_starting_far(state):
            self._drop_sample(1)
            self._fuse_if_cheap()
            return True
        passes_to_gap = _predict_passes(state.estimates / state.targets, rate)
        passes_to_decrement = _predict_passes(
            state.decrements / state.targets / (self.hessian.bound_factor or 1e-3), rate
        )
        cost = self._estimate_cost(self.hessian)
        if self.hessian.bound_factor and not passes_to_decrement:
            return passes_to_gap > cost or self.is_sampled
        remaining = min(passes_to_gap, passes_to_decrement)
        spent = 1.5 * (self.iteration + 1)
        if self.upgrades and min(spent, remaining) > self._estimate_cost(self.upgrades[-1]):
            self.hessian = self.upgrades.pop()
            return True
        decrease = self.refresh_values - state.point.value
        has_small_decrement = (decrease > _LARGE_DECREASE * state.point.value) & (
            state.decrements < 0.06 * decrease
        )
        if self.age > 2 and has_small_decrement.any():
            return remaining > cost / 2
        # L-BFGS supplies what a partial structure lacks, so its interval grows geometrically.
        min_interval = 0 if self.hessian.has_full_structure else 2 * (self.iteration + 1 - self.age)
        return self.age >= max(cost, min_interval) and remaining > cost + 1

    def _is_starting_far(self, state: SolverState) -> bool:
        """Tell whether a distant start explains slow progress, whichever rows M is built on."""
        is_far = state.decrements > _FAR_DECREMENT * state.point.value
        return self.iteration <= 2 and bool(is_far.any())

    def refresh(self, point: Point) -> None:
        """Rebuild M at `point`."""
        is_subsampled = self.age < math.inf and self.hessian.row_budget < math.inf
        if is_subsampled and (self.refresh_values <= (1 + _LARGE_DECREASE) * point.value).all():
            self.hessian.row_budget *= 2  # the curvature has not changed, so the rows were too few
        self.hessian.refresh(self.hessian_objective, point)
        if (
            self.objective.grams.kind
            and self.objective.grams.allows_float32 != self.hessian.uses_float32
        ):
            self._fuse(self.hessian.make_request(self.objective))
        # On the same sample and near the same point, old steps still correct the sampling error.
        keeps_history = self.is_sampled and (self.previous_values < 1.01 * point.value).all()
        if self.hessian.has_full_structure and not keeps_history:
            self.history.clear()
        self.age = 0
        self.refresh_values = point.value
        self.is_current = True

    def refresh_for_exact_step(self, point: Point) -> None:
        """Prepare M as the preconditioner of an exact step, from all rows."""
        if self.upgrades and self._estimate_cost(self.upgrades[-1]) < self.age < math.inf:
            self.hessian = self.upgrades.pop()
            self.age = math.inf
        self.hessian.row_budget = math.inf
        if self.age + _MAX_INITIAL_COST > self._estimate_cost(self.hessian):
            self.refresh(point)

    def begin_exact_steps(self) -> None:
        """Drop what only approximate steps use."""
        if self.is_sampled:
            self._drop_sample(1)
        if not self.objective.is_smooth:
            self.stop_fusing()
        self.history.clear()

    def _drop_sample(self, budget_factor: float) -> None:
        """Build M on all rows from now on, with `budget_factor` times the row budget."""
        self.hessian_objective = self.objective
        self.age = math.inf
        self.hessian.row_budget *= budget_factor

    def record_step(
        self, before: Point, after: Point, lengths: np.ndarray, decrements: np.ndarray
    ) -> None:
        """Update the history and the policy after a line search."""
        self.age += 1
        self.iteration += 1
        self.is_current = False
        self.previous_values = before.value
        self.decrements[1:] = self.decrements[:-1]
        self.decrements[0] = decrements
        min_length = min(lengths.tolist())
        self.hessian.adapt_damping(min_length)
        if not after.grams.size:
            self.history.append(before, after)
        elif 0 < min_length < 0.5 and self._estimate_cost(self.hessian) > 2:
            self.stop_fusing()  # most evaluations are now trials of the line search
        if self.iteration == 1 and min_length < _SHORT_FIRST_LENGTH:
            self._upgrade_if_correlated(min_length)
        if min_length == 0:
            self.history.clear()
            self._drop_sample(math.inf if self.hessian.has_full_structure else 1)
        elif min_length < 0.1 and self.hessian.has_full_structure:
            self._drop_sample(2)

    def _upgrade_if_correlated(self, first_length: float) -> None:
        """Upgrade at once if the first step length predicts more passes than that costs.

        That length is about the inverse of the largest eigenvalue of the Hessian relative to M,
        which is large if M ignores strong correlations between the columns.
        """
        if self.upgrades:
            cost = self._estimate_cost(self.upgrades[-1])
            if cost < _MAX_PREDICTED_PASSES and cost * first_length < _PASSES_PER_EIGENVALUE:
                self.hessian = self.upgrades.pop()
                self.age = math.inf

    def select_problems(self, mask: np.ndarray) -> None:
        """Drop the problems outside `mask`."""
        sample = self.hessian_objective.take(mask) if self.is_sampled else None
        self.objective = self.objective.take(mask)
        self.hessian_objective = sample or self.objective
        if self.age < math.inf:
            self.hessian.select_problems(mask)
        self.history.select_problems(mask)
        self.decrements = self.decrements[:, mask]
        self.refresh_values = self.refresh_values[mask]
        self.previous_values = self.previous_values[mask]


def _predict_passes(excess: np.ndarray, rate: float) -> float:
    """Return the iterations that reduce each `excess` to 1, at a linear `rate`."""
    return math.log(max(excess.max(), 1.0)) / -math.log(min(max(rate, 1e-9), 0.99))
