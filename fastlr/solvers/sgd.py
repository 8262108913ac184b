"""Minibatch stochastic gradient descent, in rounds of epochs with iterate averaging."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.errors import Argument, InputError, Parameter
from fastlr.interfaces import EpochResult, EpochSchedule
from fastlr.objective import Objective
from fastlr.solvers.observation import IterationObserver
from fastlr.solvers.rates import LearningRateController, Moments, compute_column_scales

_MIN_ROUND_EPOCHS = 3
_CONVERGENCE_WINDOW = 3  # rounds, over which the objective must change by less than `tol`
_DIVERGENCE_FACTOR = 100  # of the first epoch's loss


@dataclass(frozen=True)
class SgdOptions:
    """The parameters of `SGDLogisticRegression`. A `rate` of None is automatic.

    Automatic rates are those of batches of `effective_batch_size` rows. A smaller batch takes its
    fraction of such a step, so that it adds no more variance per row.
    """

    rate: float | None
    batch_size: int
    effective_batch_size: int
    noise: float
    shuffle: bool
    max_iter: int
    tol: float | None
    report: Callable[[float], None] | None = None
    observer: IterationObserver | None = None  # of each epoch


@dataclass
class SgdResult:
    """The coefficients, and each epoch's loss and accuracy as means over the problems."""

    coefficients: np.ndarray
    has_converged: bool = False
    is_stopped: bool = False  # by the observer
    losses: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)


class SgdSolver:
    """Minimises one objective by stochastic gradient descent.

    Parameters
    ----------
    moments : Moments or None
        Of the columns, for automatic rates.
    weights : ndarray of shape (problem,)
        The total weights by which the penalty is divided.
    """

    def __init__(
        self,
        objective: Objective,
        options: SgdOptions,
        moments: Moments | None,
        weights: np.ndarray,
    ) -> None:
        self.objective = objective
        self.options = options
        self.has_weight = objective.sum_weights() > 0
        self.strengths = 1 / np.maximum(weights, 1e-300)
        squares = self.curvatures = np.ones(objective.shape[2])
        if moments is not None:
            squares, self.curvatures = compute_column_scales(
                moments, objective.backend, options.effective_batch_size
            )
            self.curvatures *= options.effective_batch_size / options.batch_size
        self.scales = np.sqrt(squares)
        self.is_trainable = squares > 0
        self.is_trainable[0] = objective.backend.intercept

    @cached_property
    def epochs(self) -> Any:
        """The backend's plan of the epochs."""
        return self.objective.backend.plan_epochs(self.objective.problems, self.options.batch_size)

    def draw_normal_start(self, rng: np.random.Generator) -> np.ndarray:
        """Draw standard normal coefficients, for standardised columns if the rate is automatic."""
        scales = np.where(self.is_trainable, self.scales, np.inf)
        return rng.standard_normal(self.objective.shape) / scales

    def _compute_rates(self, multipliers: np.ndarray) -> np.ndarray:
        """Return the learning rates, of shape (problem, column)."""
        if self.options.rate is not None:
            return np.outer(multipliers * self.options.rate, self.is_trainable)
        # Twice the ridge keeps the decay per step below a half, whatever the multiplier.
        curvatures = 2 * self.strengths[:, None] * self.objective.ridge
        curvatures += self.curvatures * (1 / multipliers[:, None])
        return self.is_trainable / (curvatures + 1e-300)

    def _make_schedule(self, multipliers: np.ndarray) -> EpochSchedule:
        rates = np.repeat(self._compute_rates(multipliers), self.objective.shape[1], axis=0)
        return EpochSchedule(
            np.ascontiguousarray(rates.reshape(self.epochs.group_count, -1, rates.shape[1]).mT),
            self.objective.ridge,
            self.objective.lasso,
            self.options.noise * self.scales,
            self.strengths[: self.epochs.group_count],
            np.maximum(self.objective.sum_weights()[: self.epochs.group_count], 1e-300),
            self.options.batch_size,
            self.options.shuffle,
            key=0,
        )

    def run(
        self, start: np.ndarray, rng: np.random.Generator, multiplier: float = 1.0
    ) -> SgdResult:
        """Run rounds of a growing number of epochs, until the objective stops decreasing.

        `multiplier` scales the initial automatic rates.
        """
        if not len(start):  # one class has all the weight
            return SgdResult(start, has_converged=True)
        options = self.options
        coefficients = start.copy()
        controller = LearningRateController(start, self.scales, multiplier)
        result = SgdResult(coefficients)
        minima = [np.full(len(start), np.inf)]  # the lowest objective values after each round
        # Evaluating a round takes a pass, which is wasted if the run can neither adapt nor stop.
        should_evaluate = options.max_iter >= _CONVERGENCE_WINDOW * _MIN_ROUND_EPOCHS
        should_evaluate &= options.rate is None or options.tol is not None
        while len(result.losses) < options.max_iter and not result.has_converged:
            schedule = self._make_schedule(controller.multipliers)
            average = self._run_round(coefficients, schedule, rng, result)
            if result.is_stopped:
                break
            candidate = self._choose_candidate(average, coefficients)
            if not should_evaluate:
                result.coefficients = candidate
                continue
            values = self._evaluate(candidate, schedule)
            has_improved = values < minima[-1]
            minima.append(np.minimum(minima[-1], values))
            if options.rate is None:
                controller.update(average, has_improved)
                result.coefficients = np.where(
                    has_improved[:, None, None], candidate, result.coefficients
                )
                coefficients[~has_improved] = result.coefficients[~has_improved]
            if options.tol is not None and len(minima) > _CONVERGENCE_WINDOW:
                # A latest value above the minimum is an oscillation, so it counts as a change.
                changes = np.maximum(minima[-1 - _CONVERGENCE_WINDOW], values) - minima[-1]
                result.has_converged = bool((changes <= options.tol * minima[-1]).all())
        checks_growth = options.tol is not None and options.rate is not None and result.losses
        if checks_growth and result.losses[-1] >= _DIVERGENCE_FACTOR * max(result.losses[0], 1):
            self._raise_divergence_error()
        return result

    def _run_round(
        self,
        coefficients: np.ndarray,
        schedule: EpochSchedule,
        rng: np.random.Generator,
        result: SgdResult,
    ) -> np.ndarray:
        """Run epochs in place; return the average of the later ones (Polyak and Juditsky, 1992)."""
        epoch_count = min(
            max(_MIN_ROUND_EPOCHS, len(result.losses) // 5),
            self.options.max_iter - len(result.losses),
        )
        burn_in_count = epoch_count // 3
        total = np.zeros_like(coefficients)
        observer = self.options.observer
        for epoch in range(epoch_count):
            if observer:
                observer.begin_iteration(coefficients)
            schedule = schedule._replace(key=int(rng.integers(2**63)))
            losses, accuracies, average = self._run_epoch(coefficients, schedule)
            if not (np.isfinite(losses).all() and np.isfinite(coefficients).all()):
                self._raise_divergence_error()
            if epoch >= burn_in_count:
                total += average
            result.losses.append(losses.mean())
            result.accuracies.append(accuracies.mean())
            if self.options.report:
                self.options.report(result.losses[-1])
            if observer:
                candidate = self._choose_candidate(average, coefficients)
                if observer.end_iteration(candidate):
                    result.coefficients = candidate
                    result.is_stopped = True
                    break
        return total / (epoch_count - burn_in_count)

    def _run_epoch(self, coefficients: np.ndarray, schedule: EpochSchedule) -> EpochResult:
        """Run one epoch in place. A pair without weight keeps its coefficients, and has no loss."""
        if self.has_weight.all():
            return self.epochs.run(coefficients, schedule)
        is_skipped = ~self.has_weight
        unchanged = coefficients[is_skipped]
        losses, accuracies, average = self.epochs.run(coefficients, schedule)
        coefficients[is_skipped] = average[is_skipped] = unchanged
        return EpochResult(losses[self.has_weight], accuracies[self.has_weight], average)

    def _evaluate(self, coefficients: np.ndarray, schedule: EpochSchedule) -> np.ndarray:
        """Return the objective values, from one batch of all rows at rate zero."""
        schedule = schedule._replace(
            rates=0 * schedule.rates, batch_size=self.objective.backend.n_rows
        )
        return self.epochs.run(coefficients.copy(), schedule).losses

    def _choose_candidate(self, average: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return `last` at a fixed rate, else `average` with the L1 zeros of `last`."""
        if self.options.rate is not None:
            return last
        if self.objective.lasso.any():
            return self.objective.centre_intercepts(np.where(last == 0, 0.0, average))
        return self.objective.loss.centre(average)

    def _raise_divergence_error(self) -> None:
        self.objective.backend.require_finite()  # NaN in X has the same symptom
        raise InputError(
            t"Gradient descent diverged at "
            t"{Parameter('learning_rate', self.options.rate or 'auto')}. "
            t"Lower the {Argument('learning_rate')} or the {Argument('noise')}, "
            t"or use {Parameter('learning_rate', 'auto')}."
        )
