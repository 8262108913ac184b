"""The grid of a path or a cross-validation, given as ``Cs`` or as their reciprocals ``alphas``."""

from typing import Any

import numpy as np

from fastlr.errors import InputError, Parameter


def resolve_grid(Cs: Any, alphas: Any, default_count: int) -> Any:
    """Return a count or values of C, from whichever parameter is not `default_count`."""
    if not np.ndim(alphas) and alphas == default_count:
        return Cs
    if np.ndim(Cs) or Cs != default_count:
        raise InputError(
            t"You must set either 'alphas' or 'Cs', but not both: {Parameter('alphas')} are the "
            t"reciprocals of {Parameter('Cs')}."
        )
    return invert_strengths(alphas) if np.ndim(alphas) else alphas


def invert_strengths(values: Any) -> np.ndarray:
    """Convert values of alpha to those of C, or the reverse. The reciprocal of 0 is infinity."""
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / np.abs(np.asarray(values, np.float64))  # -0.0 passes validation
