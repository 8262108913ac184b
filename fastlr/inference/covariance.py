"""The covariance of the estimates: the inverse information ``H^-1``, or a sandwich estimator.

The sandwich is ``c H^-1 M H^-1``. M is the sum of the weighted scores' outer products, over
observations (White, 1980) or over clusters (Liang and Zeger, 1986). With n observations, k
parameters and G clusters, the small-sample correction c is 1 for HC0, ``n / (n - k)`` for HC1,
``n / (n - 1)`` by default under sampling weights, and ``G / (G - 1) * (n - 1) / (n - k)`` for
clusters. Two-way clustering adds the sandwiches of both groupings, and subtracts that of their
intersections (Cameron, Gelbach and Miller, 2011).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from fastlr.backends import ScoreRequest, sum_score_products
from fastlr.errors import Argument, InputError, Parameter
from fastlr.inference.information import Information
from fastlr.inference.options import SummaryOptions
from fastlr.inference.terms import Terms
from fastlr.inference.weights import Weighting
from fastlr.objective import Objective

_ROUNDING = 1e-10  # a negative variance within this fraction of the largest possible one is zero
_FRACTION_NOTE = (
    "The targets are probabilities. These standard errors give them the variance of labels, which "
    "is the largest possible; the covariance HC1 estimates it."
)


class Covariance(NamedTuple):
    """The covariance ``factor @ meat @ factor.T`` of the contrasts.

    It stays factored and in internal units, since ``x @ V @ x`` would cancel in the user's units.

    Attributes
    ----------
    factor : ndarray of shape (flattened contrast, rank)
        ``factor @ factor.T`` is the inverse information.
    meat : ndarray of shape (rank, rank), or None for the identity
    degrees_of_freedom : float
        Of the t distribution of a standardised estimate. Infinity is the normal distribution.
    """

    factor: np.ndarray
    meat: np.ndarray | None = None
    degrees_of_freedom: float = np.inf
    notes: tuple[str, ...] = ()

    def apply_meat(self, whitened: np.ndarray) -> np.ndarray:
        """Return ``whitened @ meat``, for an array of shape (..., rank)."""
        return whitened if self.meat is None else whitened @ self.meat

    def compute_variances(self, whitened: np.ndarray) -> np.ndarray:
        """Return the variances of linear functions, whose gradients times `factor` are `whitened`.

        A negative one, which two-way clustering can give, is NaN.
        """
        variances = np.vecdot(self.apply_meat(whitened), whitened)
        scale = 0 if self.meat is None else np.abs(self.meat.diagonal()).max(initial=0)
        is_negative = variances < -_ROUNDING * scale * np.vecdot(whitened, whitened)
        return np.where(is_negative, np.nan, np.maximum(variances, 0))

    def compute_quantile(self, alpha: float) -> float:
        """Return the critical value of a two-sided test at level `alpha`."""
        df = self.degrees_of_freedom
        return -float(ndtri(alpha / 2) if df == np.inf else stdtrit(df, alpha / 2))

    def compute_p_values(self, statistics: np.ndarray) -> np.ndarray:
        """Return the two-sided p-values of standardised estimates."""
        df = self.degrees_of_freedom
        return 2 * (ndtr(-np.abs(statistics)) if df == np.inf else stdtr(df, -np.abs(statistics)))


def compute_covariance(
    objective: Objective,
    contrasts: np.ndarray,
    information: Information,
    terms: Terms,
    weighting: Weighting,
    clusterings: list[np.ndarray],
    options: SummaryOptions,
) -> Covariance:
    """Return the covariance that ``options.cov`` names, or the default.

    Parameters
    ----------
    contrasts : ndarray of shape (class - 1, column)
        The estimates, at which `information` was computed.
    clusterings : list of ndarray of shape (row,)
        Each row's cluster, numbered from 0, in up to two groupings.
    """
    factor = information.inverse_factor
    if options.cov in (None, "nonrobust") and not (weighting.has_sampling_weights or clusterings):
        is_fractional = objective.backend.target_type == "probabilities"
        return Covariance(factor, notes=(_FRACTION_NOTE,) if is_fractional else ())
    n = weighting.observation_count
    if options.cov != "HC0" and n <= information.rank:
        raise InputError(
            t"The sandwich covariance needs more observations than the {information.rank} "
            t"parameters, and with {Parameter('weight_type', weighting.weight_type)} there are "
            t"{n:g}."
        )
    sum_meat = partial(_sum_meat, objective, contrasts, information, weighting)
    if clusterings:
        meat, cluster_counts = _sum_cluster_meat(sum_meat, clusterings)
        covariance = _make_cluster_covariance(
            factor, meat * (n - 1) / (n - information.rank), cluster_counts
        )
        return _repair_negative_variances(covariance, terms)
    lost_count = {"HC0": 0, "HC1": information.rank, None: 1}[options.cov]
    note = f"Standard errors are robust ({options.cov or 'the sandwich times n / (n - 1)'})."
    return Covariance(factor, sum_meat(None)[0] * n / (n - lost_count), notes=(note,))


def _sum_meat(
    objective: Objective,
    contrasts: np.ndarray,
    information: Information,
    weighting: Weighting,
    clusters: np.ndarray | None,
) -> tuple[np.ndarray, int]:
    """Return M in the basis of the inverse factor, and the number of clusters that have weight."""
    factor = information.inverse_factor
    request = ScoreRequest(
        objective.loss,
        objective.problems,
        objective.loss.from_contrasts(contrasts),
        # With nearly collinear columns, each score is transformed before its product is rounded.
        basis=factor if information.is_ill_conditioned else None,
        has_frequencies=weighting.weight_type == "frequency",
    )
    meat, cluster_count = sum_score_products(objective.backend, request, clusters)
    return meat if information.is_ill_conditioned else factor.T @ meat @ factor, cluster_count


def _sum_cluster_meat(
    sum_meat: Callable[[np.ndarray], tuple[np.ndarray, int]], clusterings: list[np.ndarray]
) -> tuple[np.ndarray, list[int]]:
    """Return the signed sum of ``G / (G - 1) * M`` over the groupings, and the G of those given."""
    signed_clusterings = [(1, clusters) for clusters in clusterings]
    if len(clusterings) == 2:
        pairs = clusterings[0] * (clusterings[1].max() + 1) + clusterings[1]
        signed_clusterings.append((-1, np.unique(pairs, return_inverse=True)[1]))
    total: Any = 0
    counts = []
    for sign, clusters in signed_clusterings:
        meat, count = sum_meat(clusters)
        if count < 2:
            raise InputError(
                t"Each column of {Argument('groups')} must hold at least 2 clusters that have "
                t"weight."
            )
        total = total + sign * count / (count - 1) * meat
        counts.append(count)
    return total, counts[:2]


def _make_cluster_covariance(factor: np.ndarray, meat: np.ndarray, counts: list[int]) -> Covariance:
    df = min(counts) - 1
    sizes = " and ".join(f"{count:,}" for count in counts)
    note = (
        f"Standard errors are robust to correlation within {sizes} clusters. Tests and intervals "
        f"use t with {df:,} degrees of freedom."
    )
    return Covariance(factor, meat, df, (note,))


def _repair_negative_variances(covariance: Covariance, terms: Terms) -> Covariance:
    """Set the negative eigenvalues of the meat to zero, if a term's variance is negative."""
    if not np.isnan(covariance.compute_variances(terms.convert_contrasts(covariance.factor))).any():
        return covariance
    assert covariance.meat is not None
    eigenvalues, eigenvectors = np.linalg.eigh(covariance.meat)
    note = "The two-way covariance had negative variances; its negative eigenvalues are set to 0."
    return covariance._replace(
        meat=eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T,
        notes=(*covariance.notes, note),
    )
