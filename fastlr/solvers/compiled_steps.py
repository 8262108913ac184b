"""The compiled driver: consecutive Newton steps, smooth or proximal, that do not return to Python.

On small data, the Python calls of an iteration take longer than its pass. While the exact Hessian
comes with every gradient and each full step is accepted, an iteration makes no decision, so this
driver calls the same kernels directly. It returns at the first iteration that needs one: a poor
pivot, a shorter step or the certificate. `iteration.minimise` then takes that iteration.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlr.backends import run_bound_pass
from fastlr.interfaces import GramKind
from fastlr.kernels import cholesky, proximal
from fastlr.kernels.algebra import add_penalty
from fastlr.kernels.iteration import (
    compute_initial_trial,
    compute_slopes,
    satisfies_armijo,
    scale_descent_steps,
)
from fastlr.kernels.products import fill_zeros
from fastlr.kernels.runtime import (
    Function,
    get_row,
    jit_internal,
    jit_kernel,
    jit_unit,
    jit_unit_overload,
    view_as_row,
)
from fastlr.objective import Objective, Point
from fastlr.solvers.proximal import FINE_ACCURACY, MIN_DECREASE

MAX_STEP_COUNT = 12
"""The steps of one call, after which Python tests for divergence and handles Ctrl-C."""

_factor_matrices = cholesky.factor_matrices.call_bound
_solve_systems = cholesky.solve_systems.call_bound
_minimise_models = proximal.minimise_models.call_bound
_NO_WEIGHTS = np.empty(0)


class StepLimits(NamedTuple):
    """The constants of a step, and the conditions under which the driver returns."""

    max_scale: float  # see `scale_descent_steps`
    min_pivot_ratio: float
    min_decrement: float  # as a fraction of F
    min_progress: float = 0.0  # the sum of the decrements, as a fraction of the first step's


class _Model(NamedTuple):
    """The quadratic model of each problem, and the step to its minimum."""

    ridge: np.ndarray  # (column,)
    lasso: np.ndarray  # (column,)
    is_shifted: np.ndarray  # (column,) for softmax, else empty; see `remove_shift_invariance`
    matrices: np.ndarray  # (problem, coefficient, coefficient)
    steps: np.ndarray  # (problem, output, column)
    decrements: np.ndarray  # (problem,)
    slopes: np.ndarray  # (problem,)


class _NewtonSolver(NamedTuple):
    """The bound kernels that minimise a smooth model."""

    factor_arguments: tuple[Any, ...]
    solve_arguments: tuple[Any, ...]
    pivot_ratios: np.ndarray  # (problem, coefficient)


class _ProximalSolver(NamedTuple):
    """The bound kernel that minimises a model with an L1 penalty."""

    arguments: tuple[Any, ...]
    ridge: np.ndarray  # (coefficient,)
    min_decreases: np.ndarray  # (problem,)


def take_newton_steps(
    objective: Objective, start: Point, limits: StepLimits, max_count: int
) -> tuple[Point, np.ndarray]:
    """Return the last point, and the values after each step, of shape (step, problem).

    `objective` must be in memory and without bounds, with the exact Hessian in its `grams`.
    """
    point = Point(*(part.copy() for part in start))
    trial = Point(*map(np.empty_like, point))
    history = np.empty((min(max_count, MAX_STEP_COUNT), len(point.value)))
    model = _allocate_model(objective)
    count = _iterate(
        objective.bind_gradient_pass(trial.coefficients),
        _NO_WEIGHTS if objective.loss_weights is None else objective.loss_weights,
        model,
        _bind_solver(objective, model, point),
        limits,
        point,
        trial,
        np.empty(len(point.value)),
        history,
    )
    return point, history[:count]


def _allocate_model(objective: Objective) -> _Model:
    problem_count, output_count, column_count = objective.shape
    is_shifted = np.empty(0, bool)
    if objective.grams.kind == GramKind.PER_PAIR:
        is_shifted = objective.is_unpenalised | objective.is_smooth
    size = output_count * column_count
    return _Model(
        objective.ridge,
        objective.lasso,
        is_shifted,
        np.empty((problem_count, size, size)),
        np.empty(objective.shape),
        np.empty(problem_count),
        np.empty(problem_count),
    )


def _bind_solver(objective: Objective, model: _Model, point: Point) -> Any:
    """Return the solver for `model`, which reads the gradient of `point` whenever it runs."""
    problem_count, size, _ = model.matrices.shape
    steps = model.steps.reshape(problem_count, size)
    ridge = np.empty(size)
    ridge.reshape(objective.shape[1:])[:] = objective.ridge
    if objective.is_smooth:
        inverses, ratios = np.empty((2, problem_count, size))
        return _NewtonSolver(
            cholesky.factor_matrices.bind(1, model.matrices, ridge, inverses, ratios),
            cholesky.solve_systems.bind(1, model.matrices, inverses, steps),
            ratios,
        )
    no_pairs = np.empty((0, problem_count, size))
    models = proximal.QuadraticModels(
        model.matrices,
        np.ones(problem_count),
        no_pairs,
        no_pairs,
        point.gradient.reshape(problem_count, size),
        np.empty(problem_count),
        FINE_ACCURACY,
    )
    arguments = proximal.list_subproblem_arguments(
        models, objective.nonsmooth_terms, steps, objective.backend.n_jobs
    )
    return _ProximalSolver(proximal.minimise_models.bind(*arguments), ridge, models.min_decreases)


@jit_kernel
def _iterate(
    bound_pass: Any,
    loss_weights: np.ndarray,
    model: _Model,
    solver: Any,
    limits: StepLimits,
    point: Point,
    trial: Point,
    lengths: np.ndarray,
    history: np.ndarray,
) -> int:
    """Update `point` and fill `history`, and return the number of steps."""
    min_total = 0.0
    for count in range(len(history)):
        if len(model.is_shifted):
            _assemble_softmax(
                model.matrices, point.grams, model.ridge, model.is_shifted, model.steps
            )
        else:
            _copy_row(view_as_row(model.matrices), view_as_row(point.grams))
        is_regular = _compute_steps(solver, model, limits, point)
        compute_initial_trial(
            point.coefficients, model.steps, point.value, model.slopes, lengths, trial.coefficients
        )
        total = 0.0
        for problem in range(len(lengths)):
            total += model.decrements[problem]
            is_regular &= lengths[problem] == 1
            is_regular &= model.decrements[problem] > limits.min_decrement * point.value[problem]
        if not is_regular:
            return count
        run_bound_pass(bound_pass, trial.value, trial.gradient, trial.grams)
        if len(loss_weights):
            _weigh_problems(trial, loss_weights)
        add_penalty(trial.value, trial.gradient, trial.coefficients, model.ridge, model.lasso)
        if not satisfies_armijo(point.value, trial.value, lengths, model.slopes):
            return count
        _copy_row(view_as_row(point.coefficients), view_as_row(trial.coefficients))
        _copy_row(view_as_row(point.value), view_as_row(trial.value))
        _copy_row(view_as_row(point.gradient), view_as_row(trial.gradient))
        _copy_row(view_as_row(point.grams), view_as_row(trial.grams))
        _copy_row(view_as_row(history[count]), view_as_row(trial.value))
        if count == 0:
            min_total = limits.min_progress * total
        if total < min_total:
            return count + 1
    return len(history)


@jit_unit_overload(bool)
def _compute_steps(solver: Any, model: Any, limits: Any, point: Any) -> Function:
    """Set the steps, decrements and slopes of `model`; return whether they are reliable."""
    is_smooth = solver.instance_class is _NewtonSolver
    return _compute_newton_steps if is_smooth else _compute_proximal_steps


def _compute_newton_steps(
    solver: _NewtonSolver, model: _Model, limits: StepLimits, point: Point
) -> bool:
    _factor_matrices(solver.factor_arguments)
    _copy_row(view_as_row(model.steps), view_as_row(point.gradient))
    _solve_systems(solver.solve_arguments)
    if len(model.is_shifted):
        _centre_outputs(model.steps)
    scale_descent_steps(
        model.steps, point.gradient, point.value, limits.max_scale, model.decrements, model.slopes
    )
    is_reliable = True
    for ratio in get_row(view_as_row(solver.pivot_ratios), 0):
        is_reliable &= ratio > limits.min_pivot_ratio
    return is_reliable


def _compute_proximal_steps(
    solver: _ProximalSolver, model: _Model, limits: StepLimits, point: Point
) -> bool:
    proximal.symmetrise_and_add_ridge(model.matrices, solver.ridge)
    _copy_row(view_as_row(model.steps), view_as_row(point.coefficients))
    for problem in range(len(point.value)):
        solver.min_decreases[problem] = MIN_DECREASE * point.value[problem]
    _minimise_models(solver.arguments)
    steps = get_row(view_as_row(model.steps), 0)
    for index in range(len(steps)):
        steps[index] -= get_row(view_as_row(point.coefficients), 0)[index]
    compute_slopes(point.coefficients, point.gradient, model.steps, model.lasso, model.slopes)
    for problem in range(len(point.value)):
        model.decrements[problem] = abs(model.slopes[problem])
        model.slopes[problem] = -model.decrements[problem]
    return True


@jit_internal
def _copy_row(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(source.shape[1]):
        get_row(target, 0)[index] = get_row(source, 0)[index]


@jit_unit
def _weigh_problems(point: Point, weights: np.ndarray) -> None:
    """Multiply the sums of a pass by `Objective.loss_weights`."""
    for problem in range(len(weights)):
        point.value[problem] *= weights[problem]
        for sums in (view_as_row(point.gradient[problem]), view_as_row(point.grams[problem])):
            for index in range(sums.shape[1]):
                get_row(sums, 0)[index] *= weights[problem]


# Units, so that a binary fit does not compile them.
@jit_unit
def _assemble_softmax(
    matrices: np.ndarray,
    grams: np.ndarray,
    ridge: np.ndarray,
    is_shifted: np.ndarray,
    workspace: np.ndarray,
) -> None:
    fill_zeros(view_as_row(matrices))
    cholesky.assemble_softmax_hessians(matrices, grams, workspace)
    cholesky.remove_shift_invariance(matrices, ridge, is_shifted)


@jit_unit
def _centre_outputs(steps: np.ndarray) -> None:
    problem_count, output_count, column_count = steps.shape
    for problem in range(problem_count):
        for column in range(column_count):
            total = 0.0
            for output in range(output_count):
                total += steps[problem, output, column]
            for output in range(output_count):
                steps[problem, output, column] -= total / output_count
