"""Plots of data and of fitted models.

Each function draws on `ax`, or on a new figure, and returns the axes. None calls ``show()``.
matplotlib is an optional dependency, so it is imported lazily.
"""

from fastlr.plot.curves import history
from fastlr.plot.odds_ratios import coefficients
from fastlr.plot.paths import path
from fastlr.plot.scatter import data, decision_boundary

__all__ = ["coefficients", "data", "decision_boundary", "history", "path"]
