"""Validation of the constructors' parameters."""

__lazy_modules__ = ["sklearn.metrics"]  # slow to import

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer_names

from fastlr.errors import InputError, Parameter


class Rule(NamedTuple):
    """The values that a parameter accepts. ``first | second`` accepts those of both."""

    accepts: Callable[[Any], Any]
    description: str

    def __or__(self, other: Rule) -> Rule:
        return Rule(
            lambda value: self.accepts(value) or other.accepts(value),
            f"{self.description}, or {other.description}",
        )

    def check(self, owner: str, name: str, value: Any) -> None:
        """Raise unless the parameter `name` of the function or class `owner` may be `value`."""
        if not self.accepts(value):
            raise InputError(
                f"The {name!r} parameter of {owner} must be {self.description}. "
                f"Got {value!r} instead.",
                parameter=name,
            )


def _make_number_rule(condition: Callable[[Any], bool], description: str) -> Rule:
    # The built-in types come first, since they are far quicker to test.
    return Rule(
        lambda value: isinstance(value, (float, int, Real)) and condition(value), description
    )


def _make_integer_rule(condition: Callable[[Any], bool], description: str) -> Rule:
    return Rule(lambda value: isinstance(value, (int, Integral)) and condition(value), description)


def _make_choice_rule(*names: str) -> Rule:
    return Rule(
        lambda value: isinstance(value, str) and value in names, " or ".join(map(repr, names))
    )


def _make_sequence_rule(rule: Rule) -> Rule:
    def accepts(values: Any) -> bool:
        is_sequence = isinstance(values, (list, tuple, range)) or getattr(values, "ndim", 0) == 1
        return is_sequence and len(values) > 0 and all(map(rule.accepts, values))

    return Rule(accepts, f"a sequence with each entry {rule.description}")


_NONE = Rule(lambda value: value is None, "None")
_FLAG = Rule(lambda value: isinstance(value, (bool, np.bool_)), "True or False")
_COUNT = _make_integer_rule(lambda value: value >= 0, "an integer, 0 or more")
_POSITIVE_COUNT = _make_integer_rule(lambda value: value > 0, "a positive integer")
_SIZE = _make_number_rule(lambda value: 0 <= value < math.inf, "a finite number, 0 or more")
_C = _make_number_rule(lambda value: value > 0, "a positive number, or np.inf for no penalty")
_RATIO = _make_number_rule(lambda value: 0 <= value <= 1, "a number from 0 to 1")
_SPLITTER = Rule(
    lambda value: (hasattr(value, "split") or np.iterable(value)) and not isinstance(value, str),
    "a splitter or a list of splits",
)
_GENERATOR = Rule(
    lambda value: isinstance(value, (np.random.RandomState, np.random.Generator)),
    "a NumPy random generator",
)
_SCORER = Rule(
    lambda value: callable(value) or (isinstance(value, str) and value in get_scorer_names()),
    "a callable or one of sklearn.metrics.get_scorer_names()",
)

RULES = {
    "alpha": _SIZE,
    "alphas": _POSITIVE_COUNT | _make_sequence_rule(_SIZE),
    "C": _C,
    "Cs": _POSITIVE_COUNT | _make_sequence_rule(_C),
    "cv": _NONE
    | _make_choice_rule("loo")
    | _make_integer_rule(lambda value: value > 1, "an integer above 1")
    | _SPLITTER,
    "class_weight": _NONE
    | _make_choice_rule("balanced")
    | Rule(lambda value: isinstance(value, Mapping), "a dict of weights by class"),
    "batch_size": _NONE | _POSITIVE_COUNT,
    "firth": _FLAG,
    "fit_intercept": _FLAG,
    "handle_unknown": _make_choice_rule("error", "ignore"),
    "init": _make_choice_rule("zeros", "normal"),
    "l1_ratio": _RATIO,
    "l1_ratios": _NONE | _make_sequence_rule(_RATIO),
    "learning_rate": _make_choice_rule("auto")
    | _make_number_rule(lambda value: 0 < value < math.inf, "a positive number"),
    "max_iter": _COUNT,
    "missing": _make_choice_rule("error", "drop", "indicator"),
    "multi_class": _make_choice_rule("multinomial", "ovr", "ovo"),
    "n_jobs": _NONE | _make_integer_rule(bool, "a non-zero integer"),
    "noise": _SIZE,
    "random_state": _NONE | _COUNT | _GENERATOR,
    "refit": _FLAG,
    "scoring": _NONE | _SCORER,
    "selection": _make_choice_rule("best", "1se"),
    "shuffle": _FLAG,
    "solver": _make_choice_rule(
        *("auto", "lbfgs", "liblinear", "sag", "saga"),
        *("newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky"),
    ),
    "standardize": _FLAG,
    "target_type": _make_choice_rule("classes", "probabilities", "counts", "multilabel"),
    "tol": _SIZE,
    "use_legacy_attributes": Rule(lambda value: not value, "False: attributes have the new shapes"),
    "verbose": _COUNT | _FLAG,
    "voting": _make_choice_rule("hard", "soft"),
    "warm_start": _FLAG,
}

SGD_RULES = RULES | {"tol": _NONE | _SIZE}


def check_parameters(estimator: Any, rules: Mapping[str, Rule]) -> None:
    """Raise for the first parameter of `estimator` that breaks its rule."""
    for name, value in vars(estimator).items():
        if name in rules:
            rules[name].check(type(estimator).__name__, name, value)


def resolve_C(estimator: Any) -> float:
    """Return the inverse strength of the penalty, from whichever of `alpha` and `C` is not 1."""
    if estimator.alpha == 1:
        return estimator.C
    if estimator.C != 1:
        raise InputError(
            t"You must set either 'alpha' or 'C', but not both: alpha is 1 / C. Got "
            t"{Parameter('alpha', estimator.alpha)} and {Parameter('C', estimator.C)}."
        )
    return 1 / float(estimator.alpha) if estimator.alpha else math.inf


def uses_alpha(estimator: Any) -> bool:
    """Tell whether messages name `alpha`, which they do unless `C` or `Cs` is set."""
    if hasattr(estimator, "Cs"):
        return np.array_equal(estimator.Cs, type(estimator).Cs)
    return estimator.C == 1


def get_penalty_parameters(estimator: Any) -> tuple[float, float]:
    """Return C and the L1 ratio of a fitted `estimator`, whether given or chosen."""
    if hasattr(estimator, "C_"):
        return estimator.C_, estimator.l1_ratio_
    return resolve_C(estimator), estimator.l1_ratio


def require_supported_targets(estimator: Any) -> None:
    """Refuse multilabel targets together with a parameter that needs exclusive classes."""
    if estimator.target_type != "multilabel":
        return
    for name, value in (("multi_class", "ovo"), ("firth", True)):
        if getattr(estimator, name, None) == value:
            raise InputError(
                t"{Parameter(name, value)} does not apply to "
                t"{Parameter('target_type', 'multilabel')}, which fits a binary model per label."
            )


def draw_seed(random_state: Any) -> int | None:
    """Reduce a generator to one integer, and pass on an integer or None."""
    if _GENERATOR.accepts(random_state):
        return int.from_bytes(random_state.bytes(8), "little")
    return None if random_state is None else int(random_state)
