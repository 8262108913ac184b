"""Learning rates that need no tuning: one per column from its moments, times one that adapts."""

from typing import NamedTuple

import numpy as np

from fastlr.backends import Backend, sum_moments

_CENTRING_THRESHOLD = 1.047  # mean^2 / variance; just above 1, the value of a balanced 0/1 column
_MIN_RELATIVE_VARIANCE = 1e-13  # of the mean square; less is a rounding error
_GROWTH_FACTOR = 3.0  # of the multiplier, if two consecutive displacements are parallel
_BACKTRACKING_FACTOR = 0.3  # of the multiplier, if the objective did not decrease


class Moments(NamedTuple):
    """Weighted moments of the columns, in the user's units. Arrays have shape (column,)."""

    weight: float
    density: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_backend(cls, backend: Backend) -> Moments:
        """Compute the moments in one pass."""
        weight = backend.total_weight
        centre, scale = backend.scaling
        density, mean, square = sum_moments(backend)[:, 1:] / weight
        if not np.isfinite(square).all():
            backend.raise_non_finite_error()
        variance = square - mean**2
        variance *= variance > _MIN_RELATIVE_VARIANCE * square
        return cls(weight, density, centre + mean / scale, variance / scale**2)

    def merge(self, other: Moments) -> Moments:
        """Pool with the moments of other rows (Chan, Golub and LeVeque, 1979)."""
        fraction = other.weight / (self.weight + other.weight)
        shift = other.mean - self.mean
        density = self.density + fraction * (other.density - self.density)
        mean = self.mean + fraction * shift
        variance = (1 - fraction) * (self.variance + fraction * shift**2)
        variance += fraction * other.variance
        return Moments(self.weight + other.weight, density, mean, variance)

    def choose_centres(self) -> np.ndarray:
        """Centre only columns far from zero. They are mostly non-zero, so steps stay sparse."""
        return np.where(self.mean**2 > _CENTRING_THRESHOLD * self.variance, self.mean, 0.0)


def compute_column_scales(
    moments: Moments, backend: Backend, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each internal column's mean square, and a bound on its curvature in a batch.

    A row with m non-zeros adds at most m times its squares to the curvature (Cauchy and Schwarz).
    In a batch, a rare column is either absent or as large as its non-zeros are.
    """
    centre, scale = backend.scaling
    is_centred = centre != 0
    squares, density = np.ones((2, len(centre) + 1))
    squares[1:] = (moments.variance + (moments.mean * ~is_centred) ** 2) * scale**2
    np.copyto(density[1:], moments.density, where=~is_centred)
    density *= squares > 0
    inflation = 1 / batch_size / np.maximum(density, 1e-300) + (1 - 1 / batch_size)
    return squares, 0.25 * density.sum() * squares * inflation


class LearningRateController:
    """Kesten's rule (1958) for a multiplier per problem, applied to the averages of rounds.

    The multiplier is scaled by ``_GROWTH_FACTOR ** cosine``, where the cosine is between the last
    two displacements, in standardised coordinates. So it falls when the iterates oscillate.
    """

    def __init__(self, start: np.ndarray, scales: np.ndarray, multiplier: float) -> None:
        self.multipliers = np.full(len(start), multiplier)
        self.scales = scales
        self.average = start
        self.direction = np.zeros((len(start), start[0].size))

    def update(self, average: np.ndarray, has_improved: np.ndarray) -> None:
        """Adapt to a round's `average`, and to whether it had the lowest objective so far."""
        direction = ((average - self.average) * self.scales).reshape(self.direction.shape)
        direction /= np.linalg.norm(direction, axis=1, keepdims=True) + 1e-300
        self.multipliers *= np.where(
            has_improved,
            _GROWTH_FACTOR ** np.vecdot(direction, self.direction),
            _BACKTRACKING_FACTOR,
        )
        self.average = average
        self.direction = direction
