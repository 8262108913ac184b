"""Dual coordinate ascent, for a ridge on wide sparse data such as text.

It maximises the dual of Yu, Huang and Lin (2011), one row at a time and in random order
(Shalev-Shwartz and Zhang, 2013). Its epochs only estimate their gap. The certificate proves the
result, and if it cannot, the Newton method continues from there. See docs/mathematics.md.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from fastlr.backends import DualPlan
from fastlr.kernels.runtime import count_workers
from fastlr.kernels.sparse import estimate_squared_norm
from fastlr.objective import Objective, Point, dot
from fastlr.solvers.endpoints import certify_point, evaluate_start, solve_from
from fastlr.solvers.hessian import estimate_pass_cost
from fastlr.solvers.iteration import ignore_overflow
from fastlr.solvers.newton import NewtonMethod
from fastlr.solvers.state import Solution, SolverOptions

_ENTRIES_PER_ASPECT_RATIO = 15  # the entries that a row needs, for each row per column
_MAX_ASPECT_RATIO = 8  # rows per column; past it, the rows' state outgrows that of L-BFGS
_MIN_LENGTH_VARIATION = 0.25  # the standard deviation of the rows' entry counts, over their mean
_MIN_STIFFNESS = 0.03  # the mean s C |x|**2; below it, L-BFGS needs only a few iterations
_MIN_BATCH_PASS_COST = 200_000  # cycles; each problem's epochs have their own overhead in Python
_MIN_START_EXCESS = 100  # of a start's gap over `tol`; from a better start, L-BFGS is faster

_MIN_GAP = 1e-9  # the epochs hold the coefficients in float32
_MAX_ATTEMPTS = 3
_MAX_EPOCHS = 200
_RATE_SPAN = 16  # epochs; at a large C, the gap does not fall during the first few
_MAX_RATE = 0.9  # of the gap per epoch; past it, L-BFGS takes over
_PREDICTION_SAFETY = 8  # the estimate lags by an epoch, and a failed certificate costs several


def is_dual_ascent_preferred(objective: Objective) -> bool:
    """Tell whether X, which has a uniform ridge, is sparse and resembles text.

    L-BFGS is faster on tall data with short rows, where an epoch costs several passes, and on
    one-hot fields, whose Hessian is nearly diagonal. The rows of those have equal entry counts.
    """
    backend = objective.backend
    problem_count, output_count, column_count = objective.shape
    if backend.n_dense > 1 or backend.n_rows > _MAX_ASPECT_RATIO * column_count:
        return False
    if problem_count > 1 and estimate_pass_cost(objective) < _MIN_BATCH_PASS_COST:
        return False
    X = backend.resident_table.sparse
    lengths = np.diff(X.indptr)
    max_aspect_ratio = lengths.mean() * np.sqrt(output_count) / _ENTRIES_PER_ASPECT_RATIO
    mean_weight = backend.total_weight / backend.n_rows
    return bool(
        objective.row_count <= max_aspect_ratio * column_count
        and lengths.std() > _MIN_LENGTH_VARIATION * lengths.mean()
        and mean_weight * objective.penalty.C * estimate_squared_norm(X) > _MIN_STIFFNESS
    )


class _Ascent:
    """The epochs of one problem.

    Attributes
    ----------
    estimates : list of float
        The relative gap during each epoch.
    prediction : float
        The relative gap that the certificate is expected to prove now.
    """

    def __init__(self, plan: DualPlan) -> None:
        self.plan = plan
        self.estimates = [np.inf]
        self.prediction = np.inf

    @ignore_overflow
    def run_until(self, target: float, coefficients: np.ndarray) -> bool:
        """Run epochs while they are fast, and tell whether `prediction` has reached `target`."""
        while self.prediction > target and len(self.estimates) < _MAX_EPOCHS:
            estimate = self.plan.run_epoch()
            rate = estimate / self.estimates[-1] if self.estimates[-1] < np.inf else 1.0
            self.prediction = _PREDICTION_SAFETY * estimate * min(rate, 1.0)
            self.estimates.append(estimate)
            # The estimates are noisy, so compare the best ones.
            previous_best = min(self.estimates[:-_RATE_SPAN], default=np.inf)
            if min(self.estimates) > _MAX_RATE**_RATE_SPAN * previous_best:
                break
        self.plan.write_coefficients(coefficients)
        return self.prediction <= target


def solve_by_dual_ascent(
    objective: Objective, start: np.ndarray | None, options: SolverOptions
) -> Solution:
    """Minimise each problem of the batch. All epochs together count as one iteration.

    The epochs begin at zero coefficients, so a `start` only serves the Newton method.
    """
    initial = None if start is None else evaluate_start(objective, start)
    if initial is not None:
        slopes = initial.gradient[..., 1:]
        bounds = objective.penalty.C / 2 * dot(slopes, slopes)
        if (bounds < _MIN_START_EXCESS * options.tol * initial.value).all():
            return solve_from(NewtonMethod(objective), start, options)
    point, gaps = _run_ascents(objective, options)
    if (gaps <= options.tol).all():
        solution = Solution.from_certified(point, gaps, "dual-ascent")
    else:
        if initial is not None:
            is_worse = point.value > initial.value
            point.put(is_worse, initial.take(is_worse))
        options = replace(options, max_iter=options.max_iter - 1)
        solution = solve_from(NewtonMethod(objective), point.coefficients, options)
    return solution.prepend_history([point.value])


def _run_ascents(objective: Objective, options: SolverOptions) -> tuple[Point, np.ndarray]:
    """Return the last point and its proven relative gaps, which may exceed `options.tol`.

    Each problem runs on one thread, so the result does not depend on the thread count.
    """
    backend = objective.backend
    count = objective.shape[0]
    problems = (objective.problems.take([index]) for index in range(count))
    ascents = [
        _Ascent(backend.plan_dual_ascent(problem, objective.penalty.C, options.seed))
        for problem in problems
    ]
    coefficients = np.empty(objective.shape)
    targets = np.full(count, max(options.tol, _MIN_GAP))
    worker_count = count_workers(backend.n_jobs, count, count * estimate_pass_cost(objective))
    for _ in range(_MAX_ATTEMPTS):
        with ThreadPoolExecutor(worker_count) as pool:
            map_problems = pool.map if worker_count > 1 else map
            are_fast = list(map_problems(_Ascent.run_until, ascents, targets, coefficients))
        point = evaluate_start(objective, coefficients)
        if not all(are_fast) or options.tol < _MIN_GAP:
            return point, np.full(count, np.inf)
        gaps = certify_point(objective, point)
        if options.report:
            options.report(gaps.max())
        if (gaps <= options.tol).all():
            break
        predictions = np.array([ascent.prediction for ascent in ascents])
        targets = np.where(gaps > options.tol, predictions * options.tol / gaps / 2, targets)
    return point, gaps
