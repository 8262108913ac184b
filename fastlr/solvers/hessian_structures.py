"""The structures of the Hessian approximation: full, per class, pooled, diagonal and columnwise."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg.lapack import dpotrf

from fastlr.interfaces import GramKind, Reduction
from fastlr.kernels import cholesky, csc
from fastlr.kernels.algebra import solve_centred
from fastlr.kernels.columnwise import ColumnwiseMatrices
from fastlr.kernels.nonsmooth import TINY
from fastlr.objective import Objective, Point
from fastlr.penalty import find_unbounded_columns
from fastlr.solvers.hessian import (
    MAX_VALUE_COUNT,
    HessianApproximation,
    compute_column_means,
    estimate_pass_cost,
)
from fastlr.solvers.pooled_solver import PooledSolver

_DIAGONAL_DAMPING = 0.03  # of the mean loss
_MAX_RADIUS = 0.7
_REPEATED_FRACTION = 0.08  # of a sweep's cost: the sparsest columns, which it visits twice
_COLUMN_OVERHEAD = 15  # the fixed cost of a coordinate update, in entries of X


class BlockHessian(HessianApproximation):
    """One block ``X.T diag(p (1 - p)) X`` per output."""

    kind = GramKind.PER_OUTPUT

    def build(self, grams: np.ndarray, objective: Objective) -> None:
        self.intercept_columns = grams[..., 0].copy()
        self.factors = grams
        self._factor(objective.ridge)


class SoftmaxHessian(HessianApproximation):
    """The softmax Hessian, ``sum_{k<l} (e_k - e_l)(e_k - e_l).T (x) X.T diag(p_k p_l) X``.

    In this form subsampling keeps it positive semidefinite, and a row costs only the pairs whose
    ``p_k p_l`` is large.
    """

    kind = GramKind.PER_PAIR

    def count_values(self) -> int:
        return (self.output_count * self.column_count) ** 2

    def estimate_factor_cost(self) -> float:
        return self.count_values() * (5 + self.output_count * self.column_count / 24)

    def build(self, grams: np.ndarray, objective: Objective) -> None:
        problem_count, class_count, column_count = objective.shape
        if (
            self.curvature_sums is not None
        ):  # sample each pair relative to its class of lower curvature
            first, second = np.triu_indices(class_count, 1)
            totals = np.zeros((problem_count, class_count, class_count))
            totals[:, first, second] = totals[:, second, first] = self.curvature_sums
            totals = totals.sum(axis=2)
            self.curvature_sums = np.maximum(
                np.minimum(totals[:, first], totals[:, second]) / 4, self.curvature_sums
            )
        self.factors = np.zeros(
            (problem_count, 1, class_count * column_count, class_count * column_count)
        )
        self.intercept_columns = np.empty(objective.shape)
        cholesky.assemble_softmax_hessians(self.factors[:, 0], grams, self.intercept_columns)
        # Under L1 or bounds, only the shifts of free columns are irrelevant.
        is_free = objective.is_unpenalised & find_unbounded_columns(objective.bounds)
        cholesky.remove_shift_invariance(
            self.factors[:, 0], objective.ridge, is_free | self.is_factored
        )
        self._factor(np.tile(objective.ridge, class_count))


class PooledHessian(HessianApproximation):
    """Blocks ``m_k S + ridge`` on columns centred by class, with one covariance S for all.

    Classes whose total curvatures m_k are within a factor of four share a Cholesky factor.
    """

    kind = GramKind.POOLED
    reduction = Reduction.INTERCEPT_COLUMN

    def count_values(self) -> int:
        return 4 * self.column_count**2

    def estimate_factor_cost(self) -> float:
        return super().estimate_factor_cost() / 2

    def estimate_cost(self, objective: Objective) -> float:
        # Sparse columns are nearly independent, and the diagonal serves them better.
        is_usable = self.is_factored and objective.backend.n_dense == self.column_count
        return super().estimate_cost(objective) if is_usable else np.inf

    def build(self, grams: np.ndarray, objective: Objective) -> None:
        self.factors = np.empty(len(grams), object)
        for problem, (gram,) in enumerate(grams):
            totals = self.intercept_columns[problem, :, 0]
            if not totals.any():  # no intercept, and so no measure of the classes' curvatures
                totals = np.full(self.output_count, 1 / self.output_count)
                gram[0, 0] = 1.0
            mean = gram[1:, 0] / gram[0, 0]
            covariance = gram[1:, 1:] / gram[0, 0] - np.outer(mean, mean)
            damping = 1e-10 * gram.diagonal()[1:] / gram[0, 0] + 1e-100
            totals = np.maximum(totals, 1e-6 * totals.max())
            levels = np.rint(np.log(totals / np.median(totals)) / np.log(4))
            groups = []
            for level in np.unique(levels):
                members = np.flatnonzero(levels == level)
                total = totals[members].mean()
                matrix = total * covariance
                matrix[np.diag_indices_from(matrix)] += total * damping + objective.ridge[1:]
                diagonal = matrix.diagonal() + total * mean**2
                factor, info = dpotrf(matrix.T, overwrite_a=True)
                pivot_ratio = 0.0 if info else (factor.diagonal() ** 2 / diagonal).min()
                self.min_pivot_ratio = min(pivot_ratio, self.min_pivot_ratio)
                solve = objective.backend.make_cholesky_solver(factor)
                groups.append((members, total / totals[members, None], solve))
            self.factors[problem] = PooledSolver(
                objective.backend.device, self.intercept_columns[problem], groups
            )

    def _solve(self, vectors: np.ndarray) -> None:
        for vector, solver in zip(vectors, self.factors, strict=True):
            solver.solve_in_place(vector)


class DiagonalHessian(HessianApproximation):
    """The diagonal of each block, on columns centred at their curvature-weighted means.

    Under L1 or bounds, a small constant is added to each row's curvature. Without it, a column
    whose rows have almost none dominates the scaling of L-BFGS, and all steps become tiny.
    """

    uniform_variances: np.ndarray | None = None
    problem_attributes = ("inverses", "intercept_columns", "uniform_variances")

    def estimate_cost(self, objective: Objective) -> float:
        return 2.5 * estimate_pass_cost(objective)

    def refresh(self, objective: Objective, point: Point) -> None:
        self.intercept_columns, variances = _sum_centred_squares(objective, point.coefficients)
        self.intercept_fraction = objective.backend.sample_fraction
        if not self.is_factored:
            if self.uniform_variances is None:
                _, self.uniform_variances = _sum_centred_squares(
                    objective, np.zeros(objective.shape)
                )
            mean_losses = point.value / objective.sum_weights()
            variances += _DIAGONAL_DAMPING * mean_losses[:, None, None] * self.uniform_variances
        variances += objective.ridge + 1e-200
        self.inverses = np.reciprocal(variances, out=variances)

    def _solve(self, vectors: np.ndarray) -> None:
        solve_centred(vectors, self.intercept_columns, self.inverses)

    def get_matrices(self) -> np.ndarray:
        return 1 / self.inverses.reshape(len(self.inverses), -1, 1)


class ColumnwiseHessian(HessianApproximation):
    """The exact binary Hessian ``X.T diag(h) X``, for coordinate descent where it is too large.

    The matrix is never formed: this keeps h, and X stored by column, as glmnet does.

    Attributes
    ----------
    radius : float
        Of the trust region, in which a coefficient changes its rows' margins by about this much.
        Without it, a sparse column whose rows have little curvature gets so large a step that the
        line search must shorten the steps of all columns.
    order : ndarray
        The columns that a cycle of coordinate descent visits.
    """

    kind = GramKind.PER_ROW
    radius = _MAX_RADIUS
    order = np.empty(0, np.int64)
    matrices: ColumnwiseMatrices

    @staticmethod
    def supports(objective: Objective) -> bool:
        """Tell whether each row has one curvature, and the copy of X would stay under the cap."""
        backend = objective.backend
        if objective.is_smooth or objective.loss.is_shift_invariant or not backend.is_in_memory:
            return False
        size = backend.resident_table.count_values() + backend.n_rows * (1 + objective.shape[0])
        return objective.row_count == backend.resident_table.n_rows and size <= MAX_VALUE_COUNT

    def estimate_cost(self, objective: Objective) -> float:
        return estimate_pass_cost(objective)

    def adapt_damping(self, shortest_length: float) -> None:
        self.radius = self.radius / 2 if shortest_length < 1 else min(2 * self.radius, _MAX_RADIUS)

    def build(self, grams: np.ndarray, objective: Objective) -> None:
        X = objective.backend.by_column
        if not len(self.order):
            self.order = _order_columns(np.diff(X.indptr))
        weights = grams[:, 0, 0].copy()
        supports, sums, squares = csc.compute_column_moments(X, weights, self.n_jobs)
        sums[:, 0] = weights.sum(axis=1)
        sums *= objective.backend.intercept
        self.intercept_columns = sums[:, None]
        means = compute_column_means(sums)
        ridge = np.repeat(objective.ridge[None], len(sums), axis=0)
        ridge[:, 0] = sums[:, 0]
        self.matrices = ColumnwiseMatrices(
            weights,
            means,
            ridge,
            diagonals=np.maximum(squares - sums * means, 1e-14 * squares) + ridge + TINY,
            unit_steps=np.sqrt((supports + TINY) / (squares + TINY)),
        )

    def select_problems(self, mask: np.ndarray) -> None:
        super().select_problems(mask)
        self.matrices = ColumnwiseMatrices(*(values[mask] for values in self.matrices))

    def get_matrices(self) -> np.ndarray:
        """Return only the diagonal, for a preconditioner."""
        return self.matrices.diagonals[..., None]


def _order_columns(lengths: np.ndarray) -> np.ndarray:
    """Return a palindrome of the columns, whose entry counts are `lengths`.

    It visits sparse columns more often: they converge the slowest, and cost the least.
    """
    columns = np.arange(len(lengths))
    order = np.argsort(lengths, kind="stable")
    costs = np.cumsum(lengths[order] + _COLUMN_OVERHEAD)
    is_repeated = (costs < _REPEATED_FRACTION * costs[-1]) & (lengths[order] < lengths.max())
    half = np.r_[columns, order[is_repeated]]
    return np.r_[half, half[::-1]]


def _sum_centred_squares(
    objective: Objective, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian's intercept columns, and its diagonal once those are eliminated."""
    sums = objective.reduce(Reduction.INTERCEPT_COLUMN, coefficients).vectors
    sums *= objective.backend.intercept  # only an intercept can absorb a centring
    squares = objective.reduce(Reduction.HESSIAN_DIAGONAL, coefficients).vectors
    variances = np.maximum(squares - sums**2 / (sums[..., :1] + 1e-200), 1e-12 * squares)
    variances[..., 0] = sums[..., 0]
    return sums, variances


def list_hessian_approximations(objective: Objective) -> Iterator[HessianApproximation]:
    """Yield the structures within `MAX_VALUE_COUNT`, from the most accurate to the cheapest."""
    structures = [BlockHessian, DiagonalHessian]
    if objective.loss.gram_kind == GramKind.PER_PAIR:
        structures = [SoftmaxHessian, BlockHessian, PooledHessian, DiagonalHessian]
    for structure in structures:
        if (hessian := structure(objective)).count_values() <= MAX_VALUE_COUNT:
            yield hessian
