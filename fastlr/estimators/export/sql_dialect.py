"""The parts of an SQL expression that differ between dialects.

sqlglot writes only names, literals and single function calls. Syntax trees of whole queries would
be slow for thousands of terms, and its generator is recursive.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastlr.errors import InputError, Parameter
from fastlr.estimators.export.common import explain_missing_library

with explain_missing_library():
    from sqlglot import Dialect, ErrorLevel, exp

_MAX_OPERAND_COUNT = 32  # of one sum or call: engines limit the depth and the argument count
_NON_SQL_DIALECTS = ("dax", "prql", "solr", "tableau")
_DIALECTS_WITHOUT_LISTS = ("exasol", "fabric", "mysql", "oracle", "singlestore", "sqlite", "tsql")
_DIALECTS_WITHOUT_BOOLEANS = ("fabric", "oracle", "tsql")
# Without these clauses, the planner copies a stage's expressions into each later use.
_INLINING_BARRIERS = {"postgres": "OFFSET 0", "sqlite": "LIMIT -1 OFFSET 0"}


def format_number(value: float) -> str:
    """Return a literal that round-trips. With an exponent it is a double, not a decimal."""
    return np.format_float_scientific(value, trim="0", exp_digits=1).replace("+", "")


def _reduce_in_groups(operands: Sequence[str], combine: Callable[[Sequence[str]], str]) -> str:
    """Combine `operands` in a tree, whose depth is logarithmic in their count."""
    if len(operands) == 1:
        return operands[0]
    groups = itertools.batched(operands, _MAX_OPERAND_COUNT, strict=False)
    results = [group[0] if len(group) == 1 else combine(group) for group in groups]
    return _reduce_in_groups(results, combine)


def join_operands(operator: str, operands: Sequence[str]) -> str:
    """Apply an associative `operator`, such as " + ", to any number of `operands`."""
    return _reduce_in_groups(operands, lambda group: f"({operator.join(group)})")


class SqlDialect:
    """Writes SQL text in one of sqlglot's dialects. Operands are SQL text too."""

    def __init__(self, dialect: Any) -> None:
        try:
            self._dialect = Dialect.get_or_raise(dialect)
        except ValueError as error:
            raise InputError(t"Invalid {Parameter('dialect')}: {error}") from None
        self.name = type(self._dialect).__name__.lower()
        if self.name in _NON_SQL_DIALECTS:
            raise InputError(
                t"{Parameter('dialect', self.name)} cannot express a SELECT of a model."
            )
        self.has_lists = self.name not in _DIALECTS_WITHOUT_LISTS
        self.inlining_barrier = _INLINING_BARRIERS.get(self.name, "")
        self._generator = self._dialect.generator(unsupported_level=ErrorLevel.RAISE)

    def _write(self, expression: Any) -> str:
        sql = self._generator.generate(expression, copy=False)
        if "\0" in sql:
            raise InputError(f"Cannot export to SQL: {sql!r} contains a NUL character.")
        return sql

    def quote_name(self, name: str) -> str:
        return self._write(exp.to_identifier(name, quoted=True))

    def quote_text(self, text: str) -> str:
        return self._write(exp.Literal.string(text))

    def format_label(self, label: Any) -> str:
        """Return the literal of a class: a boolean, a number or text."""
        if isinstance(label, (bool, np.bool_)):
            return str(int(label) if self.name in _DIALECTS_WITHOUT_BOOLEANS else label).upper()
        is_number = isinstance(label, (int, float, np.number))
        return str(label) if is_number else self.quote_text(str(label))

    def require_distinct_names(self, names: Sequence[str]) -> None:
        """Refuse two columns that the dialect takes for one, as it may ignore their case."""
        seen: dict[str, str] = {}
        for name in names:
            key = self._dialect.normalize_identifier(exp.to_identifier(name, quoted=True)).name
            if key in seen:
                raise InputError(
                    f"Cannot export to SQL: {self.name} does not distinguish the columns "
                    f"{seen[key]!r} and {name!r}. Rename one."
                )
            seen[key] = name

    def cast_to_text(self, value: str) -> str:
        dtype = "varchar(4000)" if self.name == "oracle" else "text"  # a CLOB cannot be compared
        return self._write(exp.Cast(this=exp.var(value), to=exp.DataType.build(dtype)))

    def cast_to_double(self, value: str) -> str:
        if self.name == "sqlite":  # its CAST reads any text as 0, where this gives NULL
            return f"POWER({value}, 1)"
        return self._write(exp.Cast(this=exp.var(value), to=exp.DataType.build("double")))

    def test_presence(self, value: str) -> str:
        """Return a condition that holds unless the number `value` is NULL or NaN.

        It needs no function for NaN, and works whether NaN is unordered or the greatest number.
        """
        if self.name == "sqlite":  # which stores NaN as NULL
            return f"{value} IS NOT NULL"
        return f"-ABS({self.cast_to_double(value)}) <= 0"

    def get_list_element(self, value: str, index: int) -> str:
        """Return the element at the 0-based `index`."""
        return f"{value}[{index + self._dialect.INDEX_OFFSET}]"

    def get_list_length(self, value: str) -> str:
        return self._write(exp.ArraySize(this=exp.var(value)))

    def take_logarithm(self, value: str) -> str:
        return self._write(exp.Ln(this=exp.var(value)))

    def take_maximum(self, values: Sequence[str]) -> str:
        function = "MAX" if self.name == "sqlite" else "GREATEST"
        return _reduce_in_groups(values, lambda group: f"{function}({', '.join(group)})")
