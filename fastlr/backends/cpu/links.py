"""The loss and its first two derivatives with respect to the margins, for the rows of one tile.

Below, z is a row's margins, s its weight, p its probabilities and y its one-hot label.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.runtime import get_row, jit_inline, jit_scalar, jit_unit
from fastlr.kernels.stable import exponentiate, log1p_positive, logistic


class LinkArrays(NamedTuple):
    """The input and outputs of a link function. Loops vectorise along the last axis."""

    margins: np.ndarray  # (output, row): z on entry, and the residuals s (p - y) on return
    curvatures: np.ndarray  # (output, row): s p (1 - p)
    probabilities: np.ndarray  # (output, row): p; not set by `apply_binary_link`
    workspace: np.ndarray  # (4, row)


@jit_inline
def split_workspace(workspace: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the four rows. Unpacking would type them as strided, which prevents vectorisation."""
    return workspace[0], workspace[1], workspace[2], workspace[3]


@jit_unit
def apply_binary_link(
    link: LinkArrays, output: int, labels: np.ndarray, weights: np.ndarray, positive_class: int
) -> float:
    """Set the derivatives of one output, and return the sum of ``-s log(sigmoid(+-z))``."""
    loss = 0.0
    for index in range(len(labels)):
        sign = 1.0 if labels[index] == positive_class else -1.0
        likelihood, complement, log_likelihood = logistic(sign * link.margins[output, index])
        loss -= weights[index] * log_likelihood
        link.margins[output, index] = -sign * (weights[index] * complement)
        link.curvatures[output, index] = likelihood * (weights[index] * complement)
    return loss


@jit_scalar
def sum_other_terms(tail: float, term: float) -> float:
    """Return ``1 + tail - term``, without cancellation for the largest term, which is 1."""
    return tail + (1.0 - term)


@jit_scalar
def _compute_softmax_loss(max_margin: float, label_margin: float, tail: float) -> float:
    return (max_margin - label_margin) + log1p_positive(tail)


@jit_unit
def apply_softmax_link(
    link: LinkArrays,
    first_output: int,
    labels: np.ndarray,
    weights: np.ndarray,
    classes: np.ndarray,
) -> float:
    """Set the derivatives of one output per class; return ``sum(s (logsumexp(z) - z[label]))``.

    A row's tail is the sum of ``exp(z - max(z))`` without its largest term.
    """
    margins = link.margins[first_output : first_output + len(classes), : len(labels)]
    label_margins, max_margins, tails, normalisers = split_workspace(link.workspace)
    for output in range(len(classes)):
        label = classes[output]
        for index in range(len(labels)):
            # Unconditional loads let the selections vectorise.
            margin = get_row(margins, output)[index]
            previous = label_margins[index]
            label_margins[index] = (previous if output > 0 else 0.0) + (
                margin if labels[index] == label else 0.0
            )
    exponentiate(margins, max_margins, tails, normalisers)
    loss = 0.0
    for index in range(len(labels)):
        loss += weights[index] * _compute_softmax_loss(
            max_margins[index], label_margins[index], tails[index]
        )
        normalisers[index] = 1.0 / (1.0 + tails[index])
    for output in range(len(classes)):
        values = get_row(margins, output)
        label = classes[output]
        for index in range(len(labels)):
            probability = values[index] * normalisers[index]
            complement = sum_other_terms(tails[index], values[index]) * normalisers[index]
            values[index] = weights[index] * (
                -complement if labels[index] == label else probability
            )
            link.curvatures[first_output + output, index] = (
                weights[index] * probability * complement
            )
            link.probabilities[first_output + output, index] = probability
    return loss
