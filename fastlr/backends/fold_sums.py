"""Passes in which the folds of a cross-validation share their sums.

If the folds hold out disjoint rows and have the same coefficients, a row's terms are the same in
all folds that train on it. So each held-out part is summed once, and a fold adds up the other
parts. Subtracting its own part from the total would lose the digits that an outlier there exceeds.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastlr.backends.interface import Backend, MemoryPlan
from fastlr.interfaces import GramKind, GramRequest, Problems, Reduction, ReductionResult

_MIN_FOLD_COUNT = 3
_MIN_MARGIN_COUNT = 50_000  # with fewer, a pass for each part costs more in Python than it saves


def split_held_out_rows(counts: np.ndarray, order: np.ndarray) -> dict[int, np.ndarray]:
    """Return the rows that each fold holds out, with those of no fold under the key -1.

    `counts` has shape (fold, row), and `order` selects rows unless it is empty. The result is empty
    if a row is repeated in a fold, or held out by several.
    """
    counts = counts[:, order] if len(order) else counts
    totals = counts.sum(axis=0, dtype=np.int32)
    if counts.max() > 1 or totals.min() < len(counts) - 1:
        return {}
    masks = dict(enumerate(counts == 0)) | {-1: totals == len(counts)}
    parts = {fold: np.flatnonzero(mask) for fold, mask in masks.items() if mask.any()}
    return {fold: order[rows] for fold, rows in parts.items()} if len(order) else parts


def can_share_sums(
    row_count: int, problems: Problems, reduction: Reduction, grams: GramRequest
) -> bool:
    """Tell whether the sums are additive, and the batch repeats the same problems in each fold."""
    if problems.folds[0] < 0 or row_count * problems.classes.size < _MIN_MARGIN_COUNT:
        return False
    if reduction not in (Reduction.LOSS, Reduction.GRADIENT) or grams.kind == GramKind.PER_ROW:
        return False
    size = np.count_nonzero(problems.folds == problems.folds[0])
    if len(problems.folds) % size or len(problems.folds) < _MIN_FOLD_COUNT * size:
        return False
    classes, negative_classes, folds = (
        values.reshape(-1, size, *values.shape[1:]) for values in problems
    )
    return bool(
        (classes == classes[0]).all()
        and (negative_classes == negative_classes[0]).all()
        and (folds == folds[:, :1]).all()
    )


class SharedFoldPlan:
    """A `plan` for a batch that `can_share_sums`, which does so whenever the coefficients allow.

    `get_parts` returns the rows of `split_held_out_rows` as backends.
    """

    def __init__(
        self,
        plan: MemoryPlan,
        problems: Problems,
        reduction: Reduction,
        get_parts: Callable[[], Mapping[int, Backend]],
    ) -> None:
        self.plan = plan
        self.size = np.count_nonzero(problems.folds == problems.folds[0])
        self.folds = problems.folds[:: self.size]
        self.problems = problems.take(slice(self.size))._replace(folds=np.full(self.size, -1))
        self.reduction = reduction
        self.get_parts = get_parts

    def bind(self, coefficients: np.ndarray, grams: GramRequest) -> Any:
        return self.plan.bind(coefficients, grams)

    def run(
        self, coefficients: np.ndarray, grams: GramRequest, step: np.ndarray | None
    ) -> ReductionResult:
        first = coefficients[: self.size]
        if not ((coefficients.reshape(-1, *first.shape) == first).all() and self.get_parts()):
            return self.plan.run(coefficients, grams, step)
        grams = grams._replace(rates=grams.rates[: self.size])
        totals: list[np.ndarray] = []
        for holding_fold, part in self.get_parts().items():
            result = part.plan(self.problems, self.reduction, grams).run(first, grams, None)
            totals = totals or [np.zeros((len(self.folds), *sums.shape)) for sums in result]
            for index in np.flatnonzero(self.folds != holding_fold):
                for total, sums in zip(totals, result, strict=True):
                    total[index] += sums
        return ReductionResult(*(np.concatenate(total) for total in totals))
