"""What all approximations M of the Hessian share: building, factoring and the cost model.

All consist of weighted Gram matrices ``X.T diag(h) X`` of subsampled rows, with curvatures h.
Costs are roughly in cycles of one core; only their ratios matter.
"""

from collections.abc import Callable

import numpy as np

from fastlr.interfaces import GramKind, GramRequest, Reduction
from fastlr.kernels import cholesky, proximal
from fastlr.objective import Objective, Point

MAX_VALUE_COUNT = 1 << 24
"""The cap on a problem's curvature matrices: 128 MB, and as much again while they are summed."""

_ROWS_PER_COLUMN = 12
# Below these fractions of the diagonal, the rounding of a Gram matrix could hide a direction.
_MIN_FLOAT32_PIVOT = 1e-4
_MIN_RELIABLE_PIVOT = 1e-8
_FLAT_CURVATURE = 1e-4  # of one row's weight: a direction with less may be hiding separated rows


def estimate_pass_cost(objective: Objective) -> float:
    """Return the cost of one problem's loss and gradient."""
    _, output_count, column_count = objective.shape
    costs = objective.backend.row_costs
    row_cost = (costs.read * (1 + output_count / 6) + 20 * output_count) / costs.speedup
    return objective.row_count * row_cost + 20 * output_count * column_count


class HessianApproximation:
    """An approximation of the Hessian, for each problem of a batch.

    Attributes
    ----------
    is_factored : bool
        Whether M is held as a factor, for `solve`, as it is for a smooth objective. Otherwise see
        `get_matrices`.
    has_full_structure : bool
        Whether M has the Hessian's full structure, so that it is exact if no rows are left out.
    bound_factor : float
        The Hessian at the last refresh is at least ``bound_factor * M``; 0 if that is unknown.
    intercept_fraction : float
        For a binary loss, the `bound_factor` of a certificate from `intercept_columns`, or 0.
    row_budget : float
        The rows to use for each Gram matrix.
    curvature_sums : ndarray of shape (problem, gram), optional
        The sum of the rows' curvatures in each Gram matrix, which normalises the next subsampling.
    pivot_ratios : ndarray of shape (problem, ...)
        Each pivot of the last factorisation, as a fraction of its diagonal entry.
    intercept_columns : ndarray of shape (problem, output, column)
        The intercept's column of each output's block.
    """

    kind = GramKind.NONE
    reduction = Reduction.LOSS
    problem_attributes: tuple[str, ...] = (
        "factors",
        "inverses",
        "intercept_columns",
        "pivot_ratios",
        "curvature_sums",
    )
    factors: np.ndarray
    inverses: np.ndarray
    intercept_columns: np.ndarray
    pivot_ratios: np.ndarray

    def __init__(self, objective: Objective) -> None:
        self.n_jobs = objective.backend.n_jobs
        self.is_factored = objective.is_smooth
        _, self.output_count, self.column_count = objective.shape
        self.loss = objective.loss
        self.has_full_structure = self.kind in (self.loss.gram_kind, GramKind.PER_ROW)
        self.gram_count = {
            GramKind.NONE: 0,
            GramKind.PER_OUTPUT: self.output_count,
            GramKind.PER_PAIR: self.output_count * (self.output_count - 1) // 2,
        }.get(self.kind, 1)
        self.bound_factor = 0.0
        self.intercept_fraction = 0.0
        self.min_pivot_ratio = 1.0
        self.was_singular = False
        # Only a factorisation would notice that float32 is too coarse.
        costs = objective.backend.row_costs
        self.uses_float32 = self.is_factored and costs.has_fast_float32
        self.curvature_sums: np.ndarray | None = None
        # At first, spend about as much on the Gram matrices as on a few passes.
        affordable_rows = (3 * estimate_pass_cost(objective) + 3e5) / (
            self.gram_count * costs.gram + 1
        )
        # The exact Hessian is worth twice that cost.
        uses_all_rows = affordable_rows > objective.row_count / 2 or self.kind == GramKind.PER_ROW
        uses_all_rows |= not costs.can_subsample
        self.row_budget = (
            np.inf if uses_all_rows else max(affordable_rows, _ROWS_PER_COLUMN * self.column_count)
        )

    @property
    def is_explicit(self) -> bool:
        """Whether M is one unfactored matrix on all coefficients."""
        return self.has_full_structure and not self.is_factored and self.kind != GramKind.PER_ROW

    @property
    def critical_pivot_ratio(self) -> float:
        """The pivot ratio at which `refresh` has to change the precision or `was_singular`."""
        if self.uses_float32:
            return _MIN_FLOAT32_PIVOT
        return -np.inf if self.was_singular else _MIN_RELIABLE_PIVOT

    @property
    def is_well_conditioned(self) -> bool:
        """Whether `solve` is accurate in every direction."""
        return (
            self.is_factored
            and self.has_full_structure
            and self.min_pivot_ratio > _MIN_RELIABLE_PIVOT
        )

    def can_replace(self, other: HessianApproximation) -> bool:
        """Tell whether this M, from a nearby problem, can replace a first refresh of `other`."""
        return (
            type(self) is type(other)
            and self.is_factored == other.is_factored
            and self.has_full_structure
        )

    def adapt_damping(self, shortest_length: float) -> None:
        """React to the shortest step length of a line search, if M limits its steps."""

    def count_values(self) -> int:
        """Return the number of values held for one problem."""
        return self.gram_count * self.column_count**2

    def estimate_factor_cost(self) -> float:
        """Return the cost of factoring M, including page faults if it is large."""
        allocation_cost = 20 if self.count_values() > 1 << 20 else 0
        cost = self.count_values() * (10 + allocation_cost + self.column_count / 40)
        # A partial structure saves few passes over the next cheaper one, so it must cost less.
        return cost if self.has_full_structure else 3.5 * cost

    def estimate_cost(self, objective: Objective) -> float:
        """Return the cost of a refresh on the rows of `objective`."""
        costs = objective.backend.row_costs
        grams = min(self.row_budget, objective.row_count) * costs.gram
        return (
            estimate_pass_cost(objective)
            + self.gram_count * (grams + 3 * objective.row_count) / costs.speedup
            + self.estimate_factor_cost()
        )

    def make_request(self, objective: Objective) -> GramRequest:
        """Return the request that samples about `row_budget` rows per Gram matrix."""
        fraction = min(self.row_budget / objective.row_count, 1.0)
        rates = np.zeros((objective.shape[0], self.gram_count))
        if fraction < 1 and self.curvature_sums is not None:  # importance sampling, by curvature
            uniform_fraction = 0.2 if self.has_full_structure else 0.05
            fraction *= uniform_fraction
            rates = (1 - uniform_fraction) * self.row_budget / (self.curvature_sums + 1e-200)
        return GramRequest(self.kind, rates, fraction, self.uses_float32)

    def refresh(self, objective: Objective, point: Point) -> None:
        """Rebuild M at `point`. This takes a pass, unless ``point.grams`` can be used."""
        request = objective.grams
        grams = point.grams
        if not (grams.size and request.kind and request.allows_float32 == self.uses_float32):
            request = self.make_request(objective)
            _, columns, grams, self.curvature_sums = objective.reduce(
                self.reduction, point.coefficients, request
            )
            self.intercept_columns = columns * objective.backend.intercept
        if request.min_probability >= 1:  # only a subsampling pass measures them
            self.curvature_sums = None
        self.bound_factor = (
            request.min_probability * objective.backend.sample_fraction * self.has_full_structure
        )
        self.min_pivot_ratio = 1.0
        self.build(grams, objective)
        if self.uses_float32 and not self.min_pivot_ratio > _MIN_FLOAT32_PIVOT:
            self.uses_float32 = False
            return self.refresh(objective, point)
        self.was_singular |= not self.min_pivot_ratio > _MIN_RELIABLE_PIVOT
        # A working set repeats the certificate on other columns, but cannot repeat a subsampling.
        self.intercept_fraction = (
            self.bound_factor if self.is_factored or self.bound_factor == 1 else 0.0
        )

    def build(self, grams: np.ndarray, objective: Objective) -> None:
        """Make M, overwriting `grams`."""
        raise NotImplementedError

    def _factor(self, ridge: np.ndarray) -> None:
        if self.is_factored:
            self.inverses, self.pivot_ratios = cholesky.factor_in_place(
                self.factors, ridge, self.n_jobs
            )
            self.min_pivot_ratio = np.minimum.reduce(self.pivot_ratios, axis=None)
        else:
            proximal.symmetrise_and_add_ridge(
                self.factors.reshape(-1, len(ridge), len(ridge)), ridge
            )

    def get_matrices(self) -> np.ndarray:
        """Return the rows of the block-diagonal M, of shape (problem, coefficient, block size)."""
        return self.factors.reshape(len(self.factors), -1, self.factors.shape[-1])

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """Overwrite `vectors` by ``inverse(M) @ vectors``, and return them."""
        self._solve(vectors)
        return self.loss.centre(vectors)

    def _solve(self, vectors: np.ndarray) -> None:
        cholesky.solve_in_place(self.factors, self.inverses, vectors, self.n_jobs)

    def make_solver(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return `solve`, or for an unfactored M the same with its diagonal."""
        if self.is_factored:
            return self.solve
        blocks = self.get_matrices()
        indices = np.arange(blocks.shape[1])
        diagonal = blocks[:, indices, indices % blocks.shape[2]]
        diagonal = diagonal.reshape(self.intercept_columns.shape) + 1e-200
        return lambda vectors: np.divide(vectors, diagonal, out=vectors)

    def count_flat_directions(self, objective: Objective) -> np.ndarray:
        """Count each problem's pivots that are tiny beside their diagonal or one row's weight."""
        row_weight = objective.sum_weights().max() / objective.row_count
        is_flat = self.inverses > (_FLAT_CURVATURE * row_weight) ** -0.5
        is_flat |= self.pivot_ratios < _MIN_RELIABLE_PIVOT
        is_flat = is_flat.reshape(objective.shape)[..., not objective.backend.intercept :]
        return is_flat.sum(axis=(1, 2))

    def select_problems(self, mask: np.ndarray) -> None:
        """Drop the other problems."""
        for name in self.problem_attributes:
            if (values := getattr(self, name, None)) is not None:
                setattr(self, name, values[mask])


def compute_column_means(intercept_columns: np.ndarray) -> np.ndarray:
    """Return the curvature-weighted mean of each column but the intercept's, by problem."""
    means = intercept_columns / (intercept_columns[..., :1] + 1e-200)
    means[..., 0] = 0
    return means.reshape(len(means), -1)
