"""How classes become problems, and how the problems' coefficients become ``coef_``."""

import functools
from typing import Any

import numpy as np

from fastlr.interfaces import CERTAIN_MARGIN, Problems

ABSENT_INTERCEPT = -10 * CERTAIN_MARGIN
"""The intercept of a class without weight: probability zero, but finite in sums and differences."""


@functools.lru_cache(maxsize=32)
def list_problems(multi_class: str, class_count: int) -> Problems:
    """Return the problems in the order of the rows of ``coef_``."""
    if multi_class == "multilabel":
        return Problems.from_classes(np.arange(class_count)[:, None])
    if class_count == 2:
        return Problems.from_classes([[1]])
    if multi_class == "ovo":
        earlier, later = np.triu_indices(class_count, 1)
        return Problems.from_classes(later[:, None], earlier)
    classes = np.arange(class_count)
    return Problems.from_classes(classes[:, None] if multi_class == "ovr" else classes[None])


def name_outputs(multi_class: str, classes: np.ndarray, separator: str) -> list[str]:
    """Return the class that each row of ``coef_`` scores; for a pair, both, around `separator`."""
    labels = list(map(str, classes.tolist()))
    problems = list_problems(multi_class, len(labels))
    names = [labels[index] for index in problems.classes.ravel()]
    if not problems.is_pairwise:
        return names
    pairs = zip(names, problems.negative_classes, strict=True)
    return [f"{name}{separator}{labels[negative]}" for name, negative in pairs]


class Strategy:
    """The problems of a `multi_class` strategy.

    Attributes
    ----------
    multi_class : str
        As given, or "multilabel" if `class_totals` has the shape (label, 2) of such targets.
    all_problems : Problems
        One output per row of ``coef_``.
    problems : Problems
        Those to solve: without the classes whose entry of `class_totals` is 0.
    """

    def __init__(self, multi_class: str, class_totals: np.ndarray) -> None:
        self.multi_class = "multilabel" if class_totals.ndim == 2 else multi_class
        self.all_problems = self.problems = list_problems(self.multi_class, len(class_totals))
        self._is_solved: Any = slice(None)  # by row of coef_
        if (is_present := class_totals > 0).all():
            return
        has_negative, has_positive = self._find_outcomes(is_present)
        is_solved = has_positive & has_negative
        self._is_solved = is_solved.ravel()
        self._intercepts = ABSENT_INTERCEPT * (has_negative.astype(float) - has_positive).ravel()
        if self.multi_class == "multinomial" and is_solved.any():
            self.problems = Problems.from_classes(self.all_problems.classes[:, self._is_solved])
        else:
            self.problems = self.all_problems.take(is_solved.any(axis=1))

    def _find_outcomes(self, is_present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tell, by problem and output, whether negative and whether positive rows have weight."""
        if self.multi_class == "multilabel":
            return is_present[:, :1], is_present[:, 1:]
        classes, negative_classes, _ = self.all_problems
        has_positive = is_present[classes]
        has_negative = np.where(
            negative_classes[:, None] < 0,
            is_present.sum() > has_positive,
            is_present[negative_classes, None],
        )
        return has_negative, has_positive

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Arrange `rows` like those of ``coef_`` by problem and output."""
        return rows[self._is_solved].reshape(*self.problems.classes.shape, *rows.shape[1:])

    def scatter(
        self, coef: np.ndarray, intercept: np.ndarray, bounds: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``coef_`` and ``intercept_``, given them by problem and output.

        Rows that were not solved take the values within `bounds` that have the least penalty.
        """
        coef = coef.reshape(-1, coef.shape[-1])
        if self.problems is self.all_problems:
            return coef, intercept.ravel()
        all_coef = np.zeros((len(self._intercepts), coef.shape[1]))
        if bounds is not None:
            all_coef = all_coef.clip(*bounds)
        all_intercepts = self._intercepts.copy()
        all_coef[self._is_solved] = coef
        all_intercepts[self._is_solved] = intercept.ravel()
        return all_coef, all_intercepts
