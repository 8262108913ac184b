"""The validated arguments of ``summary``."""

from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from fastlr.errors import Argument, InputError, Parameter, format_list

_CHOICES = {
    "cov": (None, "nonrobust", "HC0", "HC1", "cluster"),
    "weight_type": (None, "frequency", "sampling"),
}


@dataclass(frozen=True)
class SummaryOptions:
    """The arguments of ``summary`` that are not training data, and the estimator's `firth`."""

    cov: str | None
    groups: Any
    alpha: float
    weight_type: str | None
    reference_class: Any
    firth: bool

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not (isinstance(value, str | None) and value in choices):
                raise InputError(
                    t"{Argument(name)} must be one of {choices}. Got {value!r} instead."
                )
        if self.cov is not None and (self.cov == "cluster") != (self.groups is not None):
            raise InputError(
                t"{Parameter('cov', 'cluster')} and {Argument('groups')} go together: it needs "
                t"them, and no other covariance takes them."
            )
        if not (isinstance(self.alpha, Real) and 0 < float(self.alpha) < 1):
            raise InputError(
                t"{Argument('alpha')} must be between 0 and 1. Got {self.alpha!r} instead."
            )
        if self.firth and (self.cov not in (None, "nonrobust") or self.groups is not None):
            raise InputError(
                t"Firth's intervals come from the penalised likelihood, which has no robust form. "
                t"Use {Parameter('cov', 'nonrobust')}, without {Argument('groups')}."
            )


def find_reference_class(classes: list[Any], reference_class: Any) -> int:
    """Return the index of `reference_class` among `classes`; None is the first."""
    if reference_class is None:
        return 0
    if isinstance(reference_class, Hashable) and reference_class in classes:
        return classes.index(reference_class)
    raise InputError(
        t"{Argument('reference_class')} must be one of the classes that have weight, "
        t"{format_list(classes, 10, repr)}. Got {reference_class!r} instead."
    )
