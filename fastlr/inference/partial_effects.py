"""Marginal effects that are summed over some of the rows."""

from typing import Any, NamedTuple

import numpy as np

from fastlr.backends import EffectSums


class PartialEffects(NamedTuple):
    """The weighted sums of a partition's effects, and its total weight."""

    names: list[str]
    sums: EffectSums
    weight: float
    booleans: set[Any]  # the features that were treated as booleans

    def add(self, other: PartialEffects) -> PartialEffects:
        """Return the sums over the rows of both."""
        return self._replace(sums=self.sums.add(other.sums), weight=self.weight + other.weight)


def subtract_reference(sums: EffectSums) -> EffectSums:
    """Return the sums under each later setting, minus those under the first."""
    return EffectSums(*(array[:, 1:] - array[:, :1] for array in sums))


def stack_effects(sums: list[EffectSums]) -> EffectSums:
    """Concatenate along the axis of the effects."""
    return EffectSums(*(np.concatenate(arrays, axis=1) for arrays in zip(*sums, strict=True)))
