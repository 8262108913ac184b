"""The penalty and the bounds of the coefficients, and the validation of their parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastlr.data import NO_COLUMNS, Schema
from fastlr.errors import Alternative, Argument, InputError, Message, Parameter


class Penalty(NamedTuple):
    """In the user's units, and the kernels' order of columns."""

    C: float
    l1_ratio: float = 0.0
    factors: np.ndarray | None = None  # (column,): multiplies the penalty
    bounds: np.ndarray | None = None  # (2, column): lower and upper
    uses_alpha: bool = False  # whether messages name `alpha` instead of `C`
    scales: np.ndarray | None = None  # (column,): the penalty applies to coefficient times scale
    references: np.ndarray | None = None  # (column,): a mask of the levels that `bounds` fix at 0

    @classmethod
    def from_options(
        cls, schema: Schema, C: float, l1_ratio: float, factors: Any, bounds: Any
    ) -> Penalty:
        """Validate ``penalty_factor`` and ``bounds``, and broadcast them to the columns."""
        declared = schema.with_columns(None)
        used = slice(None) if schema.used_columns is None else schema.used_columns
        factors = None if factors is None else _read_factors(factors, declared)[used]
        bounds = None if bounds is None else _read_bounds(bounds, declared)[:, used]
        is_bounded = bounds is not None and not np.isinf(bounds).all()
        return cls(float(C), float(l1_ratio), factors, bounds if is_bounded else None)

    def describe_strength(self, C: float) -> Message:
        """Return the parameter setting that equals `C`, for a message."""
        text = f"alpha={1 / C:g}"
        if self.C == 1 != C:  # the default of both parameters, so the caller may have set either
            text = f"{Parameter('C', C)} (or {text})"
        return self.choose_wording(text, t"{Parameter('C', C)}")

    def describe_positive_strength(self) -> Message:
        """Return the noun phrase for any setting with a penalty."""
        return self.choose_wording("a positive alpha", t"a finite {Argument('C')}")

    def describe_strengthening(self) -> Message:
        """Return the imperative phrase for a stronger penalty."""
        return self.choose_wording("increase alpha", t"lower {Argument('C')}")

    def choose_wording(self, alpha_text: str, C_template: Any) -> Message:
        """Return the phrase in terms of alpha or of C, whichever the caller uses."""
        # The command line has only --C, since its --alpha is the significance level.
        message = Message(C_template)
        return Message(Alternative("alpha", alpha_text, message)) if self.uses_alpha else message

    @property
    def is_uniform(self) -> bool:
        """Whether all columns have the same strength, in the user's units."""
        return self.factors is None and self.scales is None

    def find_unpenalised_columns(self, n_columns: int) -> np.ndarray:
        """Return a mask of the columns without a penalty."""
        if self.factors is None or np.inf == self.C:
            return np.full(n_columns, np.inf == self.C)
        return self.factors == 0

    def find_free_columns(self, n_columns: int) -> np.ndarray:
        """Return a mask of the columns with neither a penalty nor a bound."""
        return self.find_unpenalised_columns(n_columns) & find_unbounded_columns(self.bounds)


def find_unbounded_columns(bounds: np.ndarray | None) -> np.ndarray | bool:
    """Return a mask of the columns whose `bounds`, of shape (2, column), are both infinite."""
    return bounds is None or np.isinf(bounds).all(axis=0)


def find_nonzero_columns(bounds: Any, schema: Schema) -> np.ndarray:
    """Return the indices of the columns for which the parameter `bounds` excludes 0."""
    if bounds is None:
        return NO_COLUMNS
    lower, upper = _read_bounds(bounds, schema)
    return np.flatnonzero((lower > 0) | (upper < 0))


def _read_factors(option: Any, schema: Schema) -> np.ndarray:
    factors = _broadcast_to_columns(
        Parameter("penalty_factor"), option, 1.0, schema, covers_indicators=True
    )
    if len(invalid := np.flatnonzero(~(np.isfinite(factors) & (factors >= 0)))):
        raise InputError(
            t"{Parameter('penalty_factor')} must be finite and not negative, but for "
            t"{schema.coef_names[invalid[0]]!r} it is {factors[invalid[0]]}."
        )
    return schema.to_internal(factors)


def _read_bounds(option: Any, schema: Schema) -> np.ndarray:
    if isinstance(option, Mapping):
        option = [
            {name: _check_pair(pair)[side] for name, pair in option.items()} for side in (0, 1)
        ]
    lower, upper = (
        _broadcast_to_columns(Parameter("bounds"), side, default, schema, covers_indicators=False)
        for side, default in zip(_check_pair(option), (-np.inf, np.inf), strict=True)
    )
    if len(invalid := np.flatnonzero(~((lower <= upper) & (lower < np.inf) & (upper > -np.inf)))):
        raise InputError(
            t"{Parameter('bounds')} leave no value for {schema.coef_names[invalid[0]]!r}: the "
            t"lower is {lower[invalid[0]]} and the upper {upper[invalid[0]]}."
        )
    return schema.to_internal(np.array([lower, upper]))


def _check_pair(pair: Any) -> Any:
    if isinstance(pair, (tuple, list, np.ndarray)) and len(pair) == 2:
        return pair
    raise InputError(
        t"{Parameter('bounds')} must be (lower, upper) or a dict of such pairs, not {pair!r}."
    )


def _broadcast_to_columns(
    parameter: Parameter, values: Any, default: float, schema: Schema, covers_indicators: bool
) -> np.ndarray:
    """Return a value per column of ``coef_``, given a scalar, a sequence or a mapping by name.

    If `covers_indicators`, the value of a feature also applies to its missing-value indicator.
    """
    result = np.full(schema.n_columns, default)
    if hasattr(values, "to_dict") and all(isinstance(name, str) for name in values.keys()):  # noqa: SIM118
        values = values.to_dict()  # a pandas Series would otherwise be read by position
    if isinstance(values, Mapping):
        columns = _map_names_to_columns(schema)
        if covers_indicators:
            names = map(schema.get_feature_name, schema.indicated_features)
            values = {
                f"{name}[<missing>]": values[name] for name in names if name in values
            } | dict(values)
        for name, value in values.items():
            if name not in columns:
                raise InputError(t"{parameter} names {name!r}, which is no column of X.")
            result[columns[name]] = _read_numbers(parameter, value, default, {1})
    else:
        numbers = _read_numbers(parameter, values, default, {schema.n_features, schema.n_columns})
        if numbers.shape == (schema.n_features,) and schema.n_features != len(result):
            indicators = np.where(covers_indicators, numbers[schema.indicated_features], default)
            numbers = np.concatenate([np.repeat(numbers, schema.widths), indicators])
        result[:] = numbers
    return result


def _map_names_to_columns(schema: Schema) -> dict[str, Any]:
    """Map the name of each column to its index, and of each categorical feature to its span."""
    columns: dict[str, Any] = {name: column for column, name in enumerate(schema.coef_names)}
    for feature, span in schema.level_spans.items():
        columns[schema.get_feature_name(feature)] = span
    return columns


def _read_numbers(
    parameter: Parameter, values: Any, default: float, lengths: set[int]
) -> np.ndarray:
    """Convert a scalar, or a sequence of one of the `lengths`. None becomes `default`."""
    try:
        entries = np.asarray(values)
        if entries.dtype.kind not in "biuf":
            entries = np.where(np.equal(entries, np.array(None)), default, entries)
        numbers = entries.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(t"{parameter} must hold numbers, not {values!r}.") from error
    if numbers.ndim and (numbers.ndim > 1 or len(numbers) not in lengths):
        expected = " or ".join(map(str, sorted(lengths)))
        raise InputError(
            t"{parameter} needs one number or {expected} of them; its shape is {numbers.shape}."
        )
    return numbers
