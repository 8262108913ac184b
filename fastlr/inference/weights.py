"""What the weights of a fit mean, and so what counts as one observation."""

from typing import NamedTuple, Self

import numpy as np

from fastlr.backends import Backend, count_sample_weights
from fastlr.errors import Argument, InputError, Parameter


class Weighting(NamedTuple):
    """How a summary treats the weights.

    Attributes
    ----------
    weight_type : {"frequency", "sampling"} or None
        None if all rows that have weight have weight 1.
    has_class_weights : bool
        Whether any differ from 1. They are sampling weights under either `weight_type`.
    observation_count : float
        The sum of the frequencies, or else the number of rows that have weight. Each of a
        row's counts is a row.
    """

    weight_type: str | None
    has_class_weights: bool
    observation_count: float

    @classmethod
    def from_backend(cls, backend: Backend, weight_type: str | None) -> Self:
        """Infer `weight_type` if it is None, or raise if the weights allow both."""
        counts = count_sample_weights(backend)
        has_class_weights = bool(np.any(backend.class_weights[backend.class_totals > 0] != 1))
        if weight_type is None and counts.above_one_count and not counts.fractional_count:
            raise InputError(
                t"Whole-number weights may be frequencies or sampling weights, whose standard "
                t"errors differ. Set {Parameter('weight_type', 'frequency')} if a row of weight 3 "
                t"is three observations, or {Parameter('weight_type', 'sampling')} if it is one "
                t"observation that represents three."
            )
        if weight_type is None and (has_class_weights or counts.fractional_count):
            weight_type = "sampling"
        count = counts.total if weight_type == "frequency" else counts.observation_count
        return cls(weight_type, has_class_weights, count)

    @property
    def has_sampling_weights(self) -> bool:
        """Whether the weighted loss is a pseudo-likelihood, whose Hessian is no information."""
        return self.weight_type == "sampling" or self.has_class_weights

    def require_likelihood(self, feature: Parameter) -> None:
        """Raise if there are sampling weights, which invalidate `feature`."""
        if not self.has_sampling_weights:
            return
        remedy = (
            t"Fit without {Argument('class_weight')}, which is always a sampling weight."
            if self.has_class_weights
            else t"If the weights are frequencies, set {Parameter('weight_type', 'frequency')}."
        )
        raise InputError(
            t"{feature} gives no valid standard errors under sampling weights, which need the "
            t"sandwich covariance. {remedy}"
        )

    def list_notes(self) -> list[str]:
        """Return the lines of the table that say how the weights were treated."""
        notes = []
        if self.weight_type == "frequency":
            notes.append("Weights are treated as frequencies: weight 3 is three observations.")
        if self.has_sampling_weights:
            subject = "Weights" if self.weight_type == "sampling" else "Class weights"
            notes.append(f"{subject} are treated as sampling weights, so there is no likelihood.")
        return notes
