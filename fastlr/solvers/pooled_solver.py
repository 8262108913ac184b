"""Solving with the pooled Hessian of one problem.

This is the only product of a quasi-Newton step that costs more than reading the coefficients, so it
runs on the device of the backend.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastlr.data import Device, to_host

type ClassGroup = tuple[np.ndarray, np.ndarray, Callable[[Any], Any]]
"""The classes that share a factor, their scales of shape (class, 1), and the factor's solver."""


class PooledSolver:
    """Eliminates each class's intercept, by `intercept_columns` of shape (class, column)."""

    def __init__(
        self, device: Device, intercept_columns: np.ndarray, groups: list[ClassGroup]
    ) -> None:
        self._device = device
        columns = device.upload(intercept_columns)
        self._totals = columns[:, :1] + 1e-200
        self._means = columns[:, 1:] / self._totals
        self._groups = [
            (device.upload(members), device.upload(scales), solve)
            for members, scales, solve in groups
        ]
        self._ranks = device.upload(np.concatenate([group[0] for group in groups]).argsort())

    def solve_in_place(self, vector: np.ndarray) -> None:
        """Multiply a `vector` of shape (class, column) by the inverse."""
        device = self._device
        values = device.upload(vector)
        centred = values[:, 1:] - values[:, :1] * self._means
        parts = [
            scales * solve(device.take(centred, members)) for members, scales, solve in self._groups
        ]
        slopes = device.take(device.xp.concat(parts), self._ranks)
        intercepts = values[:, :1] / self._totals - device.xp.vecdot(self._means, slopes)[:, None]
        vector[:] = to_host(device.xp.concat([intercepts, slopes], axis=1))
