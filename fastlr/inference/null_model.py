"""The null model of a summary: the offset, and a constant if the columns can express one."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from fastlr.inference.information import Information, compute_information
from fastlr.inference.likelihood import fit_null_model
from fastlr.inference.terms import Terms
from fastlr.objective import Objective


class NullModel(NamedTuple):
    """The model against which the null deviance is measured.

    Attributes
    ----------
    has_constant : bool
        Whether there is an intercept, a constant column, or columns that sum to a constant.
    is_intercept : ndarray of bool, of shape (column,)
        The intercept or, without one, the constant columns, in the user's order.
    """

    loss: float
    has_constant: bool
    is_intercept: np.ndarray

    @classmethod
    def from_fit(cls, objective: Objective, terms: Terms, information: Information) -> Self:
        """Fit the null model. `information` is that of the full model."""
        is_intercept = np.arange(len(terms.is_free)) == 0
        if objective.backend.intercept:
            return cls(_compute_null_loss(objective), True, is_intercept)
        # `with_centre` describes the rows to the kernels anew, now with a column of ones.
        backend = replace(objective.backend, intercept=True).with_centre(terms.scaling.centre)
        extended = replace(objective, backend=backend)
        design = compute_information(
            extended, np.zeros_like(information.gradient), terms.is_free | is_intercept
        )
        has_constant = design.rank <= information.rank
        is_constant = (design.column_norms == 0) & (information.column_norms > 0)
        is_intercept[1:] = terms.schema.to_user(is_constant[1 : len(is_intercept)])
        loss = _compute_null_loss(extended if has_constant else objective)
        return cls(loss, has_constant, is_intercept)


def _compute_null_loss(objective: Objective) -> float:
    """Return the loss of the null model. For the intercept alone it is ``-sum n_k log(n_k/n)``."""
    if objective.backend.intercept and not objective.backend.has_offset:
        totals = objective.backend.class_totals[objective.backend.class_totals > 0]
        return float(-totals @ np.log(totals / totals.sum()))
    coefficients = objective.loss.from_contrasts(fit_null_model(objective))
    return float(objective.evaluate(coefficients[None]).value[0])
