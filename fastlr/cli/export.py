"""``fastlr export``."""

import argparse
import re
import sys
from functools import partial
from typing import Any

from fastlr.atomic import write_atomically
from fastlr.cli import inputs
from fastlr.cli.predict import format_field
from fastlr.errors import InputError
from fastlr.estimators.export.table import tabulate_coefficients
from fastlr.estimators.loading import load
from fastlr.estimators.model import get_fitted_model

_FORMAT_OPTIONS = {
    "csv": set(),
    "onnx": {"handle_unknown"},
    "sql": {"dialect", "handle_unknown", "keep", "table"},
}
# Names that a spreadsheet would convert to a number, a date, a time or a boolean.
_TYPED_TEXT = re.compile(r"[-+$(\s.]*\d[-\d.,/:%)\s]*(e[-+]?\d+)?|true|false", re.IGNORECASE)


def add_command(commands: Any) -> None:
    """Add the subcommand to `commands`."""
    parser = commands.add_parser(
        "export",
        help="write a model as CSV, ONNX or SQL",
        description="Write a model's coefficients as CSV, or its predictions as an ONNX graph or "
        "an SQL query.",
        epilog="example: fastlr export late.fastlr --format sql --table flights --keep id",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file from fastlr fit, or from a model's save()")
    add("--format", choices=tuple(_FORMAT_OPTIONS), required=True)
    add("-o", "--output", metavar="FILE", help="where to write (default: standard output)")
    add("--table", metavar="NAME", help="the table or view that the query reads (default: data)")
    add("--dialect", metavar="NAME", help="one of sqlglot's dialects of SQL (default: duckdb)")
    add("--keep", **inputs.COLUMN_LIST, help="columns to select in front of the predictions")
    add(
        "--handle-unknown",
        choices=("error", "ignore"),
        help="reject a row with an unknown category, or score it as 0 (default: as in the fit)",
    )
    parser.set_defaults(run=partial(run, parser), output="-")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Convert the model, and only then write it."""
    options = {
        name: value for name, value in vars(arguments).items() if name in _FORMAT_OPTIONS["sql"]
    }
    if unused := options.keys() - _FORMAT_OPTIONS[arguments.format]:
        parser.error(
            f"--{min(unused).replace('_', '-')} has no effect on --format {arguments.format}"
        )
    if arguments.output != "-":
        inputs.check_output(arguments.output, [arguments.model])
    elif arguments.format == "onnx" and sys.stdout.isatty():
        raise InputError("ONNX is binary. Name a file with --output, or redirect standard output.")
    estimator = load(arguments.model)
    estimator.handle_unknown = options.pop("handle_unknown", estimator.handle_unknown)
    match arguments.format:
        case "csv":
            content = _format_csv(*tabulate_coefficients(get_fitted_model(estimator))).encode()
        case "onnx":
            content = estimator.to_onnx(**options).SerializeToString()
        case _:
            content = f"{estimator.to_sql(**{'table': 'data'} | options)}\n".encode()
    if arguments.output == "-":
        sys.stdout.buffer.write(content)
    else:
        with write_atomically(arguments.output) as stream:
            stream.write(content)


def _format_csv(names: list[str], output_names: list[str], values: Any) -> str:
    lines = [",".join(map(format_field, ["name", *output_names]))]
    for name, row in zip(names, values.tolist(), strict=True):
        field = format_field(f"'{name}" if _TYPED_TEXT.fullmatch(name) else name)
        lines.append(",".join([field, *map(repr, row)]))
    return "\n".join(lines) + "\n"
