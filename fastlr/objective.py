"""The function to minimise, for a batch of problems on one source of rows.

In the user's units, each problem's objective is

    F(W, b) = sum_i s_i * logloss_i + (l1_ratio * |W|_1 + (1 - l1_ratio) * |W|^2 / 2) / C

with each column's penalty times its factor, for W within its bounds. Under ``standardize``,
the penalty takes each coefficient times its column's scale.

The solvers work on F itself; users see it divided by the total weight. Coefficients are in the
source's internal units, shaped (problem, output, column), and column 0 is the intercept.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from fastlr.backends import Backend, MemoryPlan, Plan
from fastlr.interfaces import NO_GRAMS, GramKind, GramRequest, Problems, Reduction, ReductionResult
from fastlr.kernels.algebra import add_penalty
from fastlr.kernels.iteration import compute_slopes
from fastlr.kernels.nonsmooth import NonsmoothTerms
from fastlr.losses import Loss, make_loss
from fastlr.penalty import Penalty

_UNIT_ROUNDOFF = 2.0**-53
_GRADIENT_ROUNDING = 16 * _UNIT_ROUNDOFF
_MIN_CLASS_FRACTION = 1e-6


def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the inner product for each problem."""
    return np.vecdot(first.reshape(len(first), -1), second.reshape(len(first), -1))


class Point(NamedTuple):
    """Coefficients, with the objective's value there and the gradient of its smooth part."""

    coefficients: np.ndarray  # (problem, output, column)
    value: np.ndarray  # (problem,)
    gradient: np.ndarray  # (problem, output, column)
    grams: np.ndarray  # see Objective.grams

    def take(self, indices: Any) -> Point:
        """Return the problems at `indices`, which may be a mask."""
        return Point(*(part[indices] for part in self))

    def put(self, indices: Any, other: Point) -> None:
        """Overwrite the problems at `indices` by those of `other`."""
        for part, values in zip(self, other, strict=True):
            part[indices] = values


class RoundingErrors(NamedTuple):
    """The scales of a gradient's terms, each of shape (problem, output, column).

    Attributes
    ----------
    tolerances
        ``8 eps * m * sum(|r|)``, where m is the mean of a column's non-zero ``|x|``, weighted by
        the absolute residuals. Changing each cell by ``8 eps * m`` could change the gradient by
        this much.
    curvature_scales
        ``sum(|r| x**2)``, which bounds the Hessian's diagonal.
    resolutions
        ``8 eps * m``.
    """

    tolerances: np.ndarray
    curvature_scales: np.ndarray
    resolutions: np.ndarray


@dataclass
class Objective:
    """Data, loss and penalty."""

    backend: Backend
    problems: Problems
    penalty: Penalty
    ridge: np.ndarray  # (column,): the L2 strengths, in internal units
    lasso: np.ndarray  # (column,): the L1 strengths
    bounds: np.ndarray | None  # (2, column): lower and upper
    grams: GramRequest = NO_GRAMS  # summed along with every gradient
    loss_weights: np.ndarray | None = None  # (problem,): factors of the loss, in a path's batch
    _plans: dict[Any, Plan] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_penalty(cls, backend: Backend, problems: Problems, penalty: Penalty) -> Self:
        """Convert `penalty` to the internal units of `backend`."""
        scale = np.concatenate([[0.0], backend.scaling.scale])
        unit = scale if penalty.scales is None else scale * np.concatenate([[1.0], penalty.scales])
        strength = unit / penalty.C
        if penalty.factors is not None:
            strength[1:] *= penalty.factors
        bounds = None
        if penalty.bounds is not None:
            bounds = np.hstack([[[-np.inf], [np.inf]], penalty.bounds / scale[1:]])
        return cls(
            backend,
            problems,
            penalty,
            ridge=strength * unit * (1 - penalty.l1_ratio),
            lasso=strength * penalty.l1_ratio,
            bounds=bounds,
        )

    @cached_property
    def loss(self) -> Loss:
        """The loss of each problem."""
        return make_loss(self.problems.classes.shape[1])

    @cached_property
    def is_smooth(self) -> bool:
        """Whether there is neither an L1 penalty nor a bound."""
        return self.bounds is None and (self.penalty.l1_ratio == 0 or np.inf == self.penalty.C)

    @cached_property
    def nonsmooth_terms(self) -> NonsmoothTerms:
        """The L1 strengths and the bounds of one problem, each of shape (output * column,)."""
        terms = np.empty((3, *self.shape[1:]))
        terms[0] = self.lasso
        terms[1], terms[2] = (-np.inf, np.inf) if self.bounds is None else self.bounds
        return NonsmoothTerms(*terms.reshape(3, -1))

    @cached_property
    def is_unpenalised(self) -> np.ndarray:
        """A mask of the columns without a penalty, which include the intercept's."""
        return self.ridge + self.lasso == 0

    @cached_property
    def has_unpenalised_columns(self) -> bool:
        """Whether any column but the intercept's has no penalty."""
        return bool(self.is_unpenalised[1:].any())

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the coefficients: (problem, output, column)."""
        return len(self.problems.classes), self.loss.output_count, len(self.ridge)

    @cached_property
    def row_count(self) -> float:
        """The mean number of rows per problem."""
        has_own_rows = self.problems.is_pairwise and self.backend.target_type == "classes"
        fraction = 2 / len(self.backend.classes) if has_own_rows else 1
        return self.backend.n_rows * fraction

    def take(self, indices: Any) -> Objective:
        """Return the objective of the problems at `indices`, which may be a mask."""
        grams = (
            self.grams._replace(rates=self.grams.rates[indices]) if self.grams.kind else NO_GRAMS
        )
        weights = None if self.loss_weights is None else self.loss_weights[indices]
        return replace(
            self, problems=self.problems.take(indices), grams=grams, loss_weights=weights
        )

    def with_penalty(self, penalty: Penalty) -> Objective:
        """Return the same problems with another penalty."""
        other = Objective.from_penalty(self.backend, self.problems, penalty)
        other._plans = self._plans
        return other

    def with_grams(self, grams: GramRequest) -> Objective:
        """Sum `grams` along with every gradient."""
        other = replace(self, grams=grams)
        other._plans = self._plans
        return other

    def with_backend(self, backend: Backend) -> Objective:
        """Return the same problems on other rows."""
        return replace(self, backend=backend)

    def select_columns(self, mask: np.ndarray, cached: Objective | None = None) -> Objective | None:
        """Fix the columns outside `mask` at zero, or return None if the others cannot be loaded.

        `cached` is a previous result for the same columns and problems, whose data is reused.
        """
        columns = np.flatnonzero(mask)
        backend = cached.backend if cached else self.backend.select_columns(columns[1:] - 1)
        if backend is None:
            return None
        selected = replace(
            self,
            backend=backend,
            ridge=self.ridge[columns],
            lasso=self.lasso[columns],
            bounds=None if self.bounds is None else self.bounds[:, columns],
        )
        selected._plans = cached._plans if cached else {}
        return selected

    def reduce(
        self,
        reduction: Reduction,
        coefficients: np.ndarray,
        grams: GramRequest = NO_GRAMS,
        step: np.ndarray | None = None,
    ) -> ReductionResult:
        """Run a pass over the rows. The next pass of the same kind overwrites its Gram matrices."""
        result = self._get_plan(reduction, grams).run(coefficients, grams, step)
        if self.loss_weights is not None:
            for sums in result if step is not None else result[:3]:  # sampling ignores the weights
                if sums.size:
                    sums *= self.loss_weights.reshape(-1, *(1,) * (sums.ndim - 1))
        return result

    def _get_plan(self, reduction: Reduction, grams: GramRequest) -> Plan:
        key = reduction, grams.kind, grams.allows_float32
        if key not in self._plans:
            self._plans[key] = self.backend.plan(self.problems, reduction, grams)
        return self._plans[key]

    def bind_gradient_pass(self, coefficients: np.ndarray) -> Any:
        """Return the pass of `evaluate` for compiled code, which writes to `coefficients`."""
        plan = cast(MemoryPlan, self._get_plan(Reduction.GRADIENT, self.grams))
        return plan.bind(coefficients, self.grams)

    def evaluate(self, coefficients: np.ndarray) -> Point:
        """Return the value and the gradient, from one pass, at the nearest point in bounds."""
        coefficients = np.ascontiguousarray(self.clip(coefficients))  # one compiled signature
        value, gradient, grams, _ = self.reduce(Reduction.GRADIENT, coefficients, self.grams)
        add_penalty(value, gradient, coefficients, self.ridge, self.lasso)
        return Point(coefficients, value, gradient, grams.copy())

    def compensate_gradient(self, point: Point) -> RoundingErrors:
        """Recompute ``point.gradient`` in place, by compensated summation."""
        sums = self.reduce(Reduction.COMPENSATED_GRADIENT, point.coefficients).vectors
        sums = sums.reshape(*point.gradient.shape[:2], -1, self.shape[2])
        totals, errors, supports, absolute_sums, squares = sums.transpose(2, 0, 1, 3)
        point.gradient[:] = totals + errors + self.ridge * point.coefficients
        magnitudes = np.divide(
            absolute_sums, supports, out=np.zeros(self.shape), where=supports > 0
        )
        resolutions = _GRADIENT_ROUNDING * magnitudes
        # The residuals of a separated class vanish, so its tolerance follows the other classes'.
        residual_sums = supports[..., :1]
        floors = _MIN_CLASS_FRACTION * residual_sums.max(axis=1, keepdims=True)
        return RoundingErrors(resolutions * (residual_sums + floors), squares, resolutions)

    def estimate_margin_errors(
        self, coefficients: np.ndarray, values: np.ndarray, diagonal: np.ndarray | None
    ) -> np.ndarray:
        """Return ``sqrt(sum(curvature * e**2))`` for the margins' rounding errors e in user units.

        `diagonal` is the Hessian's. Without it, only the columns' centres count, with `values` as
        a bound on the total curvature.
        """
        centre, scale = self.backend.scaling
        magnitudes = np.abs(coefficients)
        terms = magnitudes[..., 1:] @ np.abs(centre * scale)
        errors = terms.max(axis=1) * np.sqrt(values)
        if diagonal is not None:
            errors += np.vecdot(magnitudes, np.sqrt(diagonal)).max(axis=1)
        return _UNIT_ROUNDOFF * errors

    def multiply_hessian(
        self, coefficients: np.ndarray, step: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return ``H @ step`` and ``step @ H @ step`` for the loss's Hessian H, from one pass.

        The third result tells whether no linearised probability falls by over `MAX_SHRINKAGE`.
        """
        _, product, _, scalars = self.reduce(Reduction.HESSIAN_PRODUCT, coefficients, step=step)
        return product, scalars[:, 0], scalars[:, 1] == 0

    def compute_dual_gradient(self, coefficients: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return the loss's gradient plus ``H @ step``, from one pass."""
        return self.reduce(Reduction.DUAL_GRADIENT, coefficients, step=step).vectors

    def sum_intercept_hessian(self, coefficients: np.ndarray) -> np.ndarray:
        """Return a softmax loss's Hessian in the intercepts, of shape (problem, output, output)."""
        request = GramRequest(GramKind.INTERCEPTS, np.zeros((len(coefficients), 1)), 1.0)
        matrices = -self.reduce(Reduction.LOSS, coefficients, request).grams[:, 0]
        diagonal = np.arange(self.shape[1])
        matrices[:, diagonal, diagonal] = 0
        matrices[:, diagonal, diagonal] = -matrices.sum(axis=2)  # p - p**2 would cancel
        return matrices

    def find_face(self, coefficients: np.ndarray) -> np.ndarray:
        """Return a mask of the coefficients at no breakpoint: no bound, and no zero under L1."""
        if self.is_smooth:
            return np.ones(self.shape, bool)
        flat = coefficients.reshape(len(coefficients), -1)
        return self.nonsmooth_terms.is_interior(flat).reshape(self.shape)

    def find_breakpoints(self, coefficients: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return the first breakpoint that each coefficient reaches along `step`, or infinity."""
        lower, upper = (-np.inf, np.inf) if self.bounds is None else self.bounds
        return NonsmoothTerms(self.lasso, lower, upper).find_breakpoints(coefficients, step)  # type: ignore[arg-type]

    def clip(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the nearest coefficients within the bounds."""
        return coefficients if self.bounds is None else np.clip(coefficients, *self.bounds)

    def compute_slope(self, point: Point, step: np.ndarray) -> np.ndarray:
        """Return ``gradient @ step + lasso @ (|w + step| - |w|)``, of shape (problem,)."""
        if self.is_smooth:
            return dot(point.gradient, step)
        slopes = np.empty(len(step))
        arrays = map(np.ascontiguousarray, (point.coefficients, point.gradient, step))
        compute_slopes(*arrays, self.lasso, slopes)
        return slopes

    def compute_max_abs_gradients(self, gradient: np.ndarray) -> np.ndarray:
        """Return each column's largest ``|gradient|`` whose bounds allow a descent from zero."""
        magnitudes = np.abs(gradient)
        if self.bounds is not None:
            magnitudes *= np.where(gradient > 0, self.bounds[0] < 0, self.bounds[1] > 0)
        return magnitudes.max(axis=(0, 1))

    def sum_weights(self, class_totals: np.ndarray | None = None) -> np.ndarray:
        """Return the total weight of each problem's rows. `class_totals` replaces the backend's."""
        totals = self.backend.class_totals if class_totals is None else class_totals
        sums = self.loss.sum_problem_weights(totals, self.problems)
        return sums if self.loss_weights is None else sums * self.loss_weights

    def centre_intercepts(self, coefficients: np.ndarray) -> np.ndarray:
        """Make softmax intercepts sum to zero in the user's units, in place."""
        if self.loss.is_shift_invariant:
            intercepts = self.backend.scaling.to_user(coefficients)[1]
            coefficients[..., 0] -= intercepts.mean(axis=1, keepdims=True)
        return coefficients

    def fit_null_model(self) -> np.ndarray:
        """Return zero coefficients with their optimal intercepts."""
        coefficients = np.zeros(self.shape)
        if self.backend.intercept:
            coefficients[..., 0] = self.loss.compute_null_intercepts(
                self.backend.class_totals, self.problems
            )
        return coefficients
