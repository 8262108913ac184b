"""Choosing a candidate of a cross-validation from its scores.

A candidate is an index into the flattened grid of shape (l1_ratio, C).
"""

import warnings
from typing import NamedTuple

import numpy as np

from fastlr.errors import InputError, Parameter
from fastlr.estimators.scoring import FoldValidation
from fastlr.penalty import Penalty

_MIN_EDGE_GAIN = 1e-5  # scores this close, relatively, give no reason to look beyond the grid
_TIE_TOLERANCE = 1e-12  # relative; means of equal scores differ by their order of summation


def average_folds(scores: np.ndarray) -> np.ndarray:
    """Return the mean of `scores`, of shape (fold, ...), over the folds that are not NaN.

    Means over different folds are not comparable, so the result is NaN for each candidate that has
    more NaN scores than another.
    """
    counts = np.count_nonzero(~np.isnan(scores), axis=0)
    is_comparable = counts == max(counts.max(), 1)
    return np.nansum(scores, axis=0) / np.where(is_comparable, counts, np.nan)


class Selector(NamedTuple):
    """The scores of a grid, and the held-out rows that break their ties."""

    validation: FoldValidation
    scores: np.ndarray  # (fold, candidate)
    Cs: np.ndarray
    penalty: Penalty  # chooses between alpha and C in messages

    def choose_candidate(self, selection: str) -> int:
        """Return the candidate that the parameter `selection` asks for."""
        if np.isnan(self.scores).all():
            raise InputError(t"{Parameter('scoring')} gave NaN in every fold.")
        best = self.find_best_candidate(slice(None))
        ratio_index, C_index = divmod(best, len(self.Cs))
        means = average_folds(self.scores).reshape(-1, len(self.Cs))[ratio_index]
        _warn_at_grid_boundary(means, self.Cs, C_index, self.penalty)
        order = np.argsort(self.Cs)
        candidates = order[self.Cs[order] >= self.Cs[C_index]][:2]  # the best, and the next weaker
        self.validation.warn_if_inaccurate(ratio_index * len(self.Cs) + candidates)
        if selection == "best":
            return best
        # Values of C are not comparable between L1 ratios, so the best candidate's ratio is kept.
        threshold = means[C_index] - self.validation.estimate_standard_error(self.scores, best)
        indices = np.union1d(np.flatnonzero(means >= threshold), [C_index])
        return ratio_index * len(self.Cs) + int(indices[self.Cs[indices].argmin()])

    def find_best_candidate(self, folds: slice) -> int:
        """Return the candidate with the best mean score in `folds`, then the lowest log loss."""
        means = average_folds(self.scores[folds])
        tied = np.flatnonzero(np.isclose(means, np.nanmax(means), rtol=_TIE_TOLERANCE, atol=0))
        if len(tied) == 1:
            return int(tied[0])
        log_likelihoods = average_folds(self.validation.score_log_loss(folds, tied))
        return int(tied[np.nan_to_num(log_likelihoods, nan=-np.inf).argmax()])


def _warn_at_grid_boundary(scores: np.ndarray, Cs: np.ndarray, best: int, penalty: Penalty) -> None:
    order = np.argsort(Cs).tolist()
    if len(Cs) < 2 or best not in (order[0], order[-1]) or Cs[best] == np.inf:
        return
    is_strongest = best == order[0]
    neighbour = order[1] if is_strongest else order[-2]
    if scores[best] - scores[neighbour] > _MIN_EDGE_GAIN * abs(scores[best]):
        C_side, alpha_side = ("smallest", "largest") if is_strongest else ("largest", "smallest")
        advice = "of the grid, so a better one may lie beyond its edge. Pass"
        message = penalty.choose_wording(
            f"The best alpha, {1 / Cs[best]:.3g}, is the {alpha_side} {advice} `alphas` that reach "
            "further.",
            t"The best C, {Cs[best]:.3g}, is the {C_side} {advice} {Parameter('Cs')} that reach "
            t"further.",
        )
        warnings.warn(UserWarning(message), stacklevel=5)
