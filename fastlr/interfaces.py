"""The requests and results that pass between the solvers and a backend.

Coefficients have shape (problem, output, column), and column 0 is the intercept. Below, s is a
row's weight, p its probabilities, y its target, and ``h = s p (1 - p)`` its curvature.
"""

from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

COLUMN_DTYPES = tuple(map(np.dtype, ("float64", "float32", "int64", "int32", "uint8")))
"""The dtypes of separately stored columns that are read without a copy."""

CERTAIN_MARGIN = 1e29
"""A margin beyond this gives the losing class probability 0."""

MAX_COUPLED_MARGIN = 70.0
"""Pairwise coupling clips margins to it, so that squared probabilities and ratios stay in range."""

MIN_COUPLING_PIVOT_RATIO = 1e-16
"""The lower limit of a pivot in pairwise coupling, relative to its entry before elimination."""

MAX_SHRINKAGE = 0.75
"""The largest relative decrease of a linearised probability that counts as feasible. The rest up
to 1 covers rounding errors and intercept shifts."""

Reduction = IntEnum(
    "Reduction",
    [
        "LOSS",  # the loss alone; every other reduction includes it
        "GRADIENT",  # X.T @ (s (p - y))
        "INTERCEPT_COLUMN",  # X.T @ h: the Hessian's column for each output's intercept
        "HESSIAN_DIAGONAL",  # (X**2).T @ h
        "HESSIAN_PRODUCT",  # H @ step
        "DUAL_GRADIENT",  # the gradient plus H @ step
        "COMPENSATED_GRADIENT",  # five sums per output; see `Objective.compensate_gradient`
    ],
    start=0,
)

GramKind = IntEnum(
    "GramKind",
    [  # the row weights w of the matrices X.T @ diag(w) @ X
        "NONE",
        "PER_OUTPUT",  # h_k for each output k
        "PER_PAIR",  # s p_k p_l for each pair of outputs
        "POOLED",  # the sum of h_k over the outputs
        "PER_ROW",  # no product: h itself, of shape (1, row)
        "INTERCEPTS",  # no product: the sums of s p_k p_l, of shape (output, output)
    ],
    start=0,
)

Prediction = IntEnum("Prediction", "SCORES LABELS PROBABILITIES LOG_PROBABILITIES", start=0)


class Problems(NamedTuple):
    """A batch of independent problems on the same rows."""

    classes: np.ndarray  # (problem, output): the class that each row of coefficients scores
    negative_classes: (
        np.ndarray
    )  # (problem,): the other class of a pair, or -1 if all rows take part
    folds: np.ndarray  # (problem,): an index into the backend's folds, or -1

    @classmethod
    def from_classes(cls, classes: Any, negative_classes: Any = -1) -> Self:
        """Return problems that belong to no fold."""
        classes = np.array(classes, np.int64, order="C")
        return cls(classes, *(np.full(len(classes), k, np.int64) for k in (negative_classes, -1)))

    @property
    def is_pairwise(self) -> bool:
        """Whether each problem uses only the rows of two classes."""
        return bool(self.negative_classes[0] >= 0)

    def take(self, index: Any) -> Self:
        """Return the problems at `index`."""
        return type(self)(*(values[index] for values in self))


class GramRequest(NamedTuple):
    """The Gram matrices to sum along with a reduction.

    A row x of weight w enters a matrix with probability ``max(rate * w * |x|, min_probability)``,
    and is reweighted so that the sum is unbiased.
    """

    kind: GramKind
    rates: np.ndarray  # (problem, matrix)
    min_probability: float = 1.0
    allows_float32: bool = False  # for the products; the sums stay float64


NO_GRAMS = GramRequest(GramKind.NONE, np.empty((0, 0)))


class ReductionResult(NamedTuple):
    """The sums of one pass over the rows. Those that were not requested are empty."""

    losses: np.ndarray  # (problem,)
    vectors: np.ndarray  # (problem, output, column): the requested `Reduction`
    grams: np.ndarray  # (problem, matrix, column, column); only the lower triangles are complete
    # (problem, matrix): the sum of w |x| for subsampled Gram matrices. With a step, (problem, 2):
    # step @ H @ step, and the count of infeasible probabilities.
    scalars: np.ndarray


class EpochSchedule(NamedTuple):
    """The parameters of one SGD epoch. A group is the problems that share their rows."""

    rates: np.ndarray  # (group, column, output)
    ridge: np.ndarray  # (column,)
    lasso: np.ndarray  # (column,)
    noise: np.ndarray  # (column,): standard deviations
    strengths: np.ndarray  # (group,): multiplies the penalty
    weights: np.ndarray  # (group,): the total weight of the rows
    batch_size: int
    shuffled: bool
    key: int  # seeds the shuffle and the noise


class EpochResult(NamedTuple):
    """Means over an SGD epoch."""

    losses: np.ndarray  # (problem,), including the penalty
    accuracies: np.ndarray  # (group,)
    coefficients: np.ndarray  # (problem, output, column)
