"""Messages, and errors whose file, row, column and parameter are fields that need no parsing.

Messages are template strings, in which `Row`, `Column` and `Parameter` mark those values::

    raise InputError(t"Column {Column(name)} has NaN at row {Row(index)}.")
"""

import contextlib
from collections.abc import Callable, Iterator
from string.templatelib import Interpolation, Template, convert
from typing import Any, NamedTuple, Self

import numpy as np


class Row(int):
    """A row number in a message."""


class Column(NamedTuple):
    """A column in a message: its name, or its index if X has no names."""

    key: str | int

    def __str__(self) -> str:
        return repr(self.key)


class Parameter(NamedTuple):
    """A parameter in a message, with a `value` unless that is ``...``."""

    name: str
    value: Any = ...

    def __str__(self) -> str:
        if self.value is ...:
            return f"`{self.name}`"
        value = self.value.item() if isinstance(self.value, np.generic) else self.value
        return f"{self.name}={'np.inf' if value == np.inf else repr(value)}"


class Argument(Parameter):
    """A parameter that is printed without backticks, as scikit-learn prints ``y``."""

    def __str__(self) -> str:
        return self.name


class Alternative(NamedTuple):
    """A phrase that names the parameter `name`, and a `fallback` for notations that lack it."""

    name: str
    text: str
    fallback: Message

    def __str__(self) -> str:
        return self.text


class Message(str):
    """Text that keeps its marked values in `parts`. It also serves as the text of a warning."""

    parts: list[Any]

    def __new__(cls, *sources: Any) -> Self:
        parts = [part for source in sources for part in _list_parts(source)]
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def render(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the text with each parameter in another notation, such as a command's option."""
        resolved = Message(*(getattr(part, "fallback", part) for part in self.parts))
        return "".join(
            format_parameter(part) if isinstance(part, Parameter) else str(part)
            for part in resolved.parts
        )


def _list_parts(source: Any) -> list[Any]:
    """Flatten nested templates and messages into text and marked values."""
    match source:
        case Template():
            return [part for item in source for part in _list_parts(item)]
        case Interpolation(Template() | Message() | Row() | Column() | Parameter() as value):
            return _list_parts(value)
        case Interpolation(value, _, conversion, format_spec):
            return [format(convert(value, conversion), format_spec)]
    return getattr(source, "parts", [source])


class InputError(ValueError):
    """Invalid data or an invalid parameter.

    Attributes
    ----------
    file : str or None
        The file or Dask block that contains the invalid value.
    row : int or None
        Counted from 1 below a file's header, and from 0 in memory or in a Dask block.
    column : str, int or None
        The column's name, or its index if X has no names.
    parameter : str or None
        The first parameter that the message names: the invalid one, or the remedy.
    """

    def __init__(
        self, message: Template | str, file: str | None = None, parameter: str | None = None
    ) -> None:
        super().__init__(Message(message))
        parts = self.args[0].parts
        self.file = file
        self.row = next((int(part) for part in parts if isinstance(part, Row)), None)
        self.column = next((part.key for part in parts if isinstance(part, Column)), None)
        self.parameter = next(
            (part.name for part in parts if isinstance(part, (Parameter, Alternative))), parameter
        )


@contextlib.contextmanager
def add_error_location(file: str, first_row: int = 0) -> Iterator[None]:
    """Name `file` in a ValueError about one partition of it, whose rows start at `first_row`."""
    try:
        yield
    except ValueError as error:
        parts = error.args[0].parts if isinstance(error, InputError) else [str(error)]
        shifted = (Row(part + first_row) if isinstance(part, Row) else part for part in parts)
        raise InputError(Message(f"In {file}: ", *shifted), file) from error


def escape_unprintable(text: str) -> str:
    """Replace line breaks and terminal control characters by their escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_list(
    items: Any,
    max_count: int = 10,
    format_item: Callable[[Any], str] = lambda item: repr(str(item)),
) -> str:
    """Join the first `max_count` items and count the rest, as in ``'a', 'b' and 3 more``."""
    text = ", ".join(map(format_item, items[:max_count]))
    return f"{text} and {len(items) - max_count:,} more" if len(items) > max_count else text
