"""The Newton method: joins the refresh policy, direction, line search and certificate.

It starts with approximate steps, which cost about one pass each. If those are slow, or reach a
point that cannot be certified, it switches to exact steps.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fastlr.kernels.iteration import count_stalled_steps
from fastlr.objective import Objective, Point, RoundingErrors
from fastlr.solvers import certificate, direction
from fastlr.solvers.cached_line import search_cached_lines
from fastlr.solvers.compiled_steps import MAX_STEP_COUNT, StepLimits, take_newton_steps
from fastlr.solvers.conjugate_gradient import NewtonStep
from fastlr.solvers.escalation import EscalationPolicy
from fastlr.solvers.line_search import VALUE_NOISE, expand_steps, predict_decreases, search_line
from fastlr.solvers.proximal import compute_certificate_step
from fastlr.solvers.refresh import RefreshPolicy
from fastlr.solvers.state import Solution, SolverOptions, SolverState, WarmStart

_VANISHED_LOSS = 1e-20  # a mean loss that only complete separation reaches
_UNPENALISED_SAFETY = 30  # an approximate M may underestimate the decrement by about this factor
_ESTIMATE_SAFETY = 0.8  # of the target: an estimate from a stale M may be too low
_PRODUCT_COST = 1.5  # of a Hessian-vector product, in passes
_MAX_WARMUP_ITERATIONS = 40
_FLAT_DECREMENT = 1e-20  # of F
_FAR_DECREMENT = 1e-3  # of F: at least two more steps will follow
_MEASURABLE_DECREMENT = 10 * VALUE_NOISE  # of F: below it, Armijo's condition may fail by rounding
_MAX_VALUE_NOISE = 1e-4

# What an exact step without a measurable decrease adds to `stall_counts`. Leaving the exponential
# tail of an extreme value's loss takes many such steps.
_STALL_WEIGHTS = {"failed": 4, "tail": 1 / 16, "unfinished": 1 / 4, "finished": 1}


class NewtonMethod:
    """The `iteration.Method` for an `Objective`; see `RefreshPolicy` for the parameters.

    Attributes
    ----------
    is_exact : bool
        Whether steps are exact.
    is_precise : bool
        Whether a certificate has failed after an exact step, so that these need refinement.
    is_regular : bool
        Whether the next steps are likely to be full ones, which need no certificate.
    find_separated : callable, optional
        See `SolverOptions`. It is called at most once, before the first exact step.
    exact_step, rounding, dual_steps
        By-products of the present iteration, for the certificate and the solution.
    """

    def __init__(
        self,
        objective: Objective,
        sample: Objective | None = None,
        warm_start: WarmStart | None = None,
    ) -> None:
        self.warm_start = warm_start or WarmStart()
        self.policy = RefreshPolicy(objective, sample, self.warm_start.hessian)
        self.escalation = EscalationPolicy(self.warm_start.is_slow)
        self.is_exact = self.warm_start.is_slow
        self.is_precise = False
        self.is_regular: bool | np.bool = True
        self.find_separated: Callable[[Objective], np.ndarray] | None = None
        self.exact_step: NewtonStep | None = None
        self.rounding: RoundingErrors | None = None
        self.dual_steps: np.ndarray | None = None

    def take_regular_steps(
        self, state: SolverState, options: SolverOptions, max_count: int
    ) -> Iterable[np.ndarray]:
        """Run the compiled driver at the start, and after each full step far from the optimum."""
        if options.report or not max_count:
            return ()
        min_decrement = max(min(options.tol, options.polish), _MEASURABLE_DECREMENT)
        return self._run_driver(state, max_count, min_decrement, 0.0)

    def run_compiled_warmup(self, point: Point, min_progress: float) -> np.ndarray | None:
        """Return the coefficients after the steps of the compiled driver, if it can take any."""
        state = SolverState.from_point(point)
        history = self._run_driver(state, MAX_STEP_COUNT, _MEASURABLE_DECREMENT, min_progress)
        return state.point.coefficients if len(history) else None

    def _run_driver(
        self, state: SolverState, max_count: int, min_decrement: float, min_progress: float
    ) -> Sequence[np.ndarray] | np.ndarray:
        objective = self.policy.objective
        if not (self.is_regular and self.policy.is_fused_on_few_rows):
            return ()
        if self.is_exact or objective.bounds is not None:
            return ()
        limits = StepLimits(
            direction.choose_max_step_scale(objective),
            self.policy.hessian.critical_pivot_ratio,
            min_decrement,
            min_progress,
        )
        state.point, history = take_newton_steps(objective, state.point, limits, max_count)
        state.decreases = state.point.value
        self.escalation.cost += len(history)
        return history

    def compute_direction(self, state: SolverState) -> None:
        self.exact_step = self.rounding = self.dual_steps = None
        if self.is_exact:
            return self._compute_exact_direction(state)
        self.policy.refresh_if_required(state.point)
        self._compute_approximate_direction(state)
        if self.policy.should_refresh(state):
            self.policy.refresh(state.point)
            self._compute_approximate_direction(state)

    def _compute_approximate_direction(self, state: SolverState) -> None:
        state.step, state.decrements, state.slopes = direction.compute_approximate_step(
            self.policy, state.point, state.targets
        )
        if self.policy.objective.has_unpenalised_columns and self.policy.hessian.has_full_structure:
            state.estimates = np.full(len(state.step), np.inf)  # only a Newton step can certify it
        else:
            safety = _UNPENALISED_SAFETY if self.policy.objective.has_unpenalised_columns else 1
            state.estimates = safety * state.decrements + certificate.estimate_penalty_gaps(
                self.policy.objective, state.point, self.policy.hessian.intercept_columns
            )

    def _compute_exact_direction(self, state: SolverState) -> None:
        self.policy.begin_exact_steps()
        objective = self.policy.objective
        state.is_on_tail[:] = False
        self.rounding = objective.compensate_gradient(state.point)
        step = direction.compute_exact_step(self.policy, state, self.rounding, self.is_precise)
        if isinstance(step, NewtonStep):
            self.exact_step = step
            self.policy.age += _PRODUCT_COST * step.pass_count
            step = step.step
        state.decrements = state.estimates = np.abs(objective.compute_slope(state.point, step))
        state.step = _drop_noisy_entries(objective, state, step, self.rounding)
        state.slopes = -np.abs(objective.compute_slope(state.point, state.step))
        coefficients, values, _, _ = state.point
        errors = objective.estimate_margin_errors(
            coefficients, values, self.rounding.curvature_scales
        )
        state.value_noise = np.clip(
            errors * np.sqrt(values), VALUE_NOISE * values, _MAX_VALUE_NOISE * values
        )

    def is_diverging(self, state: SolverState) -> np.ndarray | bool:
        objective = self.policy.objective
        # One infinite bound suffices to diverge. The slice omits the intercept.
        if not objective.has_unpenalised_columns or (
            objective.bounds is not None
            and np.isfinite(objective.bounds[:, objective.is_unpenalised][:, 1:]).all()
        ):
            return False
        return state.is_separated | (state.point.value < _VANISHED_LOSS * objective.sum_weights())

    def certify(self, state: SolverState, is_final: np.ndarray) -> None:
        if not self.is_exact:
            return self._certify_approximate_step(state, is_final)
        is_ready = is_final | (state.is_polished & (state.decrements <= state.targets))
        if is_ready.any():
            self._attempt_certificate(state, self.exact_step or state.step)
            self.is_precise |= bool((is_ready & (state.bounds > state.targets)).any())

    def _certify_approximate_step(self, state: SolverState, is_final: np.ndarray) -> None:
        """Try the certificate with and without the Newton step, where each is likely to succeed."""
        hessian = self.policy.hessian
        bound_factor = 0.0 if self.policy.age else hessian.bound_factor
        is_step_ready = state.is_polished & (state.decrements <= bound_factor * state.targets)
        is_point_ready = state.is_polished & (state.estimates <= _ESTIMATE_SAFETY * state.targets)
        # A pass serves the whole batch, so wait until it can finish at least half.
        ready_count = np.count_nonzero(is_step_ready | is_point_ready)
        if 2 * ready_count < len(is_final) and not is_final.any():
            return
        is_point_ready |= is_final & (state.estimates < np.inf)
        is_step_ready = (is_step_ready | is_final) & (bound_factor > 0)
        needs_no_pass = (
            self.policy.is_current
            and hessian.intercept_fraction > 0
            and not hessian.loss.is_shift_invariant
        )
        if (is_point_ready if needs_no_pass else is_point_ready & ~is_step_ready).any():
            self._attempt_certificate(state, None)
        if not (is_step_ready & (state.bounds > state.targets)).any():
            return
        if hessian.is_well_conditioned:
            bounds = certificate.certify_with_factor(
                self.policy.hessian_objective, hessian, state.point
            )
            np.fmin(state.bounds, bounds, out=state.bounds)
        else:
            self._attempt_certificate(
                state, compute_certificate_step(self.policy, state.point, state.step)
            )

    def _attempt_certificate(
        self, state: SolverState, step: NewtonStep | np.ndarray | None
    ) -> None:
        objective = self.policy.objective
        if objective.has_unpenalised_columns and self.rounding is None:
            self.rounding = objective.compensate_gradient(state.point)
        bounds, correction = certificate.certify_with_step(
            objective,
            self.policy.hessian_objective,
            state.point,
            self.policy.hessian,
            self.policy.is_current,
            step,
            self.rounding,
        )
        is_costly = objective.has_unpenalised_columns or not (step is None or step is state.step)
        self.escalation.record_attempt(bounds, state.targets, is_costly)
        is_better = bounds < state.bounds
        state.bounds[is_better] = bounds[is_better]
        state.is_on_tail = correction.divergences == np.inf
        if not objective.is_smooth:
            previous = 0.0 if self.dual_steps is None else self.dual_steps
            self.dual_steps = np.where(is_better[:, None, None], correction.step, previous)

    def take_step(self, state: SolverState) -> None:
        noise = state.value_noise if self.is_exact else None
        decreases = None if self.is_exact else state.decreases
        end, lengths = search_line(
            self.policy.objective,
            state.point,
            state.step,
            state.slopes,
            noise,
            decreases,
            search_cached_lines,
        )
        weights = np.ones(len(lengths))
        if self.is_exact:
            expand_steps(self.policy.objective, state.point, state.step, state.slopes, end, lengths)
            weights = _choose_stall_weights(state, lengths)
            state.dampings = direction.adapt_dampings(state, lengths)
        stall_count = count_stalled_steps(
            state.point.value, end.value, VALUE_NOISE, weights, state.stall_counts
        )
        state.decreases = end.value
        is_full_step = min(lengths.tolist()) >= 1
        self.is_regular = is_full_step and (state.decrements > _FAR_DECREMENT * end.value).all()
        # With a partial structure, a short step shows only the error of M, which L-BFGS corrects.
        hessian = self.policy.hessian
        if not is_full_step and hessian.is_factored and hessian.has_full_structure:
            state.decreases = predict_decreases(state.point, end, state.slopes, lengths)
        self.policy.record_step(state.point, end, lengths, state.decrements)
        state.point = end
        if not self.is_exact and self.escalation.should_escalate(
            self.policy, state, lengths, stall_count
        ):
            self._escalate(state)

    def _escalate(self, state: SolverState) -> None:
        """Switch to exact steps, unless a problem is separated and so has no optimum."""
        if self.find_separated and self.policy.objective.has_unpenalised_columns:
            state.is_separated = self.find_separated(self.policy.objective)
            self.find_separated = None
        self.is_exact = not state.is_separated.any()

    def run_warmup(self, point: Point, should_stop: Callable[[SolverState], bool]) -> np.ndarray:
        """Take at most `_MAX_WARMUP_ITERATIONS` steps without a convergence test.

        Returns the coefficients after the first step whose direction satisfies `should_stop`.
        """
        state = SolverState.from_point(point)
        for _ in range(_MAX_WARMUP_ITERATIONS):
            state.targets = 1e-300 * state.point.value
            self.compute_direction(state)
            if is_last := should_stop(state):
                self.policy.stop_fusing()
            self.take_step(state)
            if is_last:
                break
        return state.point.coefficients

    def finalise_problems(
        self, state: SolverState, is_done: np.ndarray, solution: Solution
    ) -> None:
        indices = state.indices[is_done]
        objective = self.policy.objective
        hessian = self.policy.hessian
        name = "newton" if hessian.has_full_structure or self.is_exact else "lbfgs"
        solution.method = name if objective.is_smooth else f"proximal-{name}"
        is_whole_batch = len(indices) == len(solution.gaps)
        solution.warm_start = WarmStart(
            hessian if is_whole_batch and self.policy.age < np.inf else None,
            self.escalation.is_slow,
            (state.point, objective.ridge) if is_whole_batch and objective.is_smooth else None,
        )
        if self.dual_steps is not None:
            solution.dual_steps[indices] = self.dual_steps[is_done]
        if (
            objective.is_smooth
            and objective.has_unpenalised_columns
            and hessian.bound_factor
            and self.policy.is_current
        ):
            solution.flat_counts[indices] = hessian.count_flat_directions(objective)[is_done]
        if self.rounding is not None:
            resolutions = self.rounding.resolutions[is_done].max(axis=(0, 1))
            np.maximum(solution.resolutions, resolutions, out=solution.resolutions)
        if len(indices) < len(is_done):
            self.policy.select_problems(~is_done)


def _drop_noisy_entries(
    objective: Objective, state: SolverState, step: np.ndarray, rounding: RoundingErrors
) -> np.ndarray:
    """Where F cannot measurably decrease, zero the entries whose rounding dominates the slope."""
    coefficients, values, gradient, _ = state.point
    is_noise = np.abs(step) < VALUE_NOISE * np.abs(coefficients)
    is_noise |= np.abs(gradient + objective.lasso * np.sign(coefficients)) < rounding.tolerances
    return np.where(
        is_noise & (state.decrements < _FLAT_DECREMENT * values)[:, None, None], 0.0, step
    )


def _choose_stall_weights(state: SolverState, lengths: np.ndarray) -> np.ndarray:
    is_unfinished = (state.decrements > state.targets) | (state.dampings > 0)
    return np.select(
        [lengths == 0, state.is_on_tail & (lengths >= 0.5), is_unfinished, True],
        list(_STALL_WEIGHTS.values()),
    )
