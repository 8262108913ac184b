"""One-vs-one class scores for the rows of a tile, by voting or by pairwise coupling.

`margins` has shape (pair, row), with the pairs of classes in the order (0, 1), (0, 2), ..., (1, 2),
and so on. A positive margin favours the second class. `scores` has shape (class, row).
"""

from typing import NamedTuple

import numpy as np

from fastlr.interfaces import CERTAIN_MARGIN, MAX_COUPLED_MARGIN, MIN_COUPLING_PIVOT_RATIO
from fastlr.kernels.products import fill_zeros
from fastlr.kernels.runtime import get_row, jit_internal, jit_unit
from fastlr.kernels.stable import logistic


class Voting(NamedTuple):
    """The method that combines the pairs, and its workspace."""

    is_soft: bool
    workspace: np.ndarray  # (worker, class * (class + 1) if is_soft else class, row)


@jit_unit
def _count_votes(scores: np.ndarray, margins: np.ndarray, confidences: np.ndarray) -> None:
    """Count each class's wins. Its summed margins, mapped into (-1/3, 1/3), break ties."""
    pair = 0
    for first in range(len(scores)):
        for second in range(first + 1, len(scores)):
            for label, sign in ((first, -1.0), (second, 1.0)):
                for index in range(scores.shape[1]):
                    margin = sign * get_row(margins, pair)[index]
                    get_row(scores, label)[index] += 0.5 * (margin > 0) + 0.5 * (margin >= 0)
                    get_row(confidences, label)[index] += margin
            pair += 1
    for label in range(len(scores)):
        for index in range(scores.shape[1]):
            confidence = get_row(confidences, label)[index]
            get_row(scores, label)[index] += confidence / (3 * (abs(confidence) + 1))


@jit_internal
def _subtract_product(target: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] -= first[index] * second[index]


@jit_unit
def _couple_probabilities(scores: np.ndarray, margins: np.ndarray, Q: np.ndarray) -> None:
    """Set `scores` to log(p) plus a constant, for the p that minimises ``p @ Q @ p``.

    This is the second method of Wu, Lin and Weng (2004). With pairwise probabilities r, the
    objective is ``sum((r_lk p_k - r_kl p_l)**2)``, and p is proportional to ``solve(Q, ones)``.
    Off its diagonal Q is negative, so elimination only adds, and small entries of p stay positive.
    Row ``k * class_count + l`` of the zeroed workspace `Q` holds entry (k, l) for k <= l. The last
    `class_count` rows hold the diagonal before elimination.
    """
    class_count, row_count = scores.shape
    diagonal = Q[class_count * class_count :]
    pair = 0
    for k in range(class_count):
        for other in range(k + 1, class_count):
            for index in range(row_count):
                margin = get_row(margins, pair)[index]
                clipped = min(max(margin, -MAX_COUPLED_MARGIN), MAX_COUPLED_MARGIN)
                r_other, r_k, _ = logistic(clipped)
                get_row(Q, k * class_count + other)[index] = -r_other * r_k
                get_row(diagonal, k)[index] += np.inf if margin > CERTAIN_MARGIN else r_other**2
                get_row(diagonal, other)[index] += np.inf if margin < -CERTAIN_MARGIN else r_k**2
            pair += 1
    for k in range(class_count):  # Gaussian elimination; `diagonal` receives the inverse pivots
        multipliers = get_row(Q, k * class_count + k)
        inverse_pivots = get_row(diagonal, k)
        for index in range(row_count):
            entry = inverse_pivots[index]  # `multipliers` still holds its change by elimination
            pivot = max(entry + multipliers[index], MIN_COUPLING_PIVOT_RATIO * entry)
            inverse_pivots[index] = 1 / pivot
            get_row(scores, k)[index] += 1.0
        for other in range(k + 1, class_count):
            for index in range(row_count):
                multipliers[index] = (
                    get_row(Q, k * class_count + other)[index] * inverse_pivots[index]
                )
            for column in range(other, class_count):
                target = get_row(Q, other * class_count + column)
                _subtract_product(target, multipliers, get_row(Q, k * class_count + column))
            _subtract_product(get_row(scores, other), multipliers, get_row(scores, k))
    for k in range(class_count - 1, -1, -1):  # back substitution
        solution = get_row(scores, k)
        for other in range(k + 1, class_count):
            _subtract_product(solution, get_row(Q, k * class_count + other), get_row(scores, other))
        for index in range(row_count):
            solution[index] *= diagonal[k, index]
    for k in range(class_count):
        for index in range(row_count):
            scores[k, index] = max(np.log(scores[k, index]), -10 * CERTAIN_MARGIN)


@jit_internal
def compute_pairwise_scores(
    scores: np.ndarray, margins: np.ndarray, voting: Voting, worker: int
) -> None:
    """Set `scores` to the votes or, under soft voting, to log-probabilities plus a constant."""
    workspace = voting.workspace[worker][:, : scores.shape[1]]
    fill_zeros(scores)
    fill_zeros(workspace)
    if voting.is_soft:
        _couple_probabilities(scores, margins, workspace)
    else:
        _count_votes(scores, margins, workspace)
