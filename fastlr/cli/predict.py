"""``fastlr predict``."""

import argparse
import contextlib
import re
import sys
from typing import Any, BinaryIO

import numpy as np

from fastlr.atomic import write_atomically
from fastlr.backends import map_partitions
from fastlr.cli import inputs
from fastlr.errors import Column, InputError, Parameter
from fastlr.estimators.loading import load
from fastlr.estimators.model import FittedModel, get_fitted_model
from fastlr.interfaces import Prediction

# Text that a spreadsheet would evaluate as a formula. A lone sign and a signed number are harmless.
_FORMULA = re.compile(r"\s*[-+=@](?!([\d.,]*|[\d.,]+[eE][-+]?\d+)\Z)|\s*[=@].|[\t\r]", re.DOTALL)
# In Arrow's syntax, text that `format_field` never changes. Only other values need Python.
_PLAIN_FIELD = r'^(-[0-9.]+|[\pL\pN][^",;\t\r\n]*|)$'
_FIELDS_PER_WRITE = 1 << 20


def add_command(commands: Any) -> None:
    """Add the subcommand to `commands`."""
    parser = commands.add_parser(
        "predict",
        help="write a model's predictions as CSV",
        description="Write CSV with a line for each row of the data, in order. The model's columns "
        "are found by name, and others are ignored.",
        epilog="example: fastlr predict late.fastlr today.csv --proba --output scores.csv",
        argument_default=argparse.SUPPRESS,
    )
    add_model_arguments(parser)
    add = parser.add_argument
    add("--proba", action="store_true", help="add a column p_<class> for each class")
    add("--keep", **inputs.COLUMN_LIST, help="input columns to copy in front of the predictions")
    add("-o", "--output", metavar="FILE", help="where to write (default: standard output)")
    inputs.add_data_arguments(parser)
    parser.set_defaults(run=run, proba=False, output="-", keep=[])


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model file, and the options of every command that predicts with it."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file from fastlr fit, or from a model's save()")
    add("--offset", **inputs.COLUMN_LIST, help="the offset's columns, if the fit had any")
    add(
        "--handle-unknown",
        choices=("error", "ignore"),
        help="reject an unknown category, or score it as 0 (default: as in the fit)",
    )
    add("-q", "--quiet", action="store_true", help="show no progress")
    parser.set_defaults(offset=None, quiet=False)


def load_model(arguments: argparse.Namespace) -> tuple[FittedModel, bool]:
    """Return the model with the options of `add_model_arguments`, and if it has probabilities."""
    estimator = load(arguments.model)
    model = get_fitted_model(estimator)
    model.require_offset(arguments.offset)
    handle_unknown = getattr(arguments, "handle_unknown", model.handle_unknown)
    return model._replace(handle_unknown=handle_unknown), hasattr(estimator, "predict_proba")


def run(arguments: argparse.Namespace) -> None:
    """Predict chunk by chunk."""
    model, has_probabilities = load_model(arguments)
    classes = model.classes.tolist()
    if arguments.proba and not has_probabilities:
        raise InputError(
            t"{Parameter('proba')} is unavailable for a one-vs-one model with hard voting. Fit "
            t"with {Parameter('voting', 'soft')}."
        )
    header = [f"prediction_{label}" for label in classes] if model.is_multilabel else ["prediction"]
    header += [f"p_{label}" for label in classes if arguments.proba]
    kept_names = tuple(dict.fromkeys(arguments.keep))
    if duplicates := [name for name in kept_names if name in header]:
        raise InputError(
            t"{Parameter('keep')} names {Column(duplicates[0])}, which is also an output column."
        )
    header = [*kept_names, *header]
    pending_header = (",".join(map(format_field, header)) + "\n").encode()
    # The last is for incomplete rows. Alone on its line it needs quotes, or readers would skip it.
    outcomes = [0, 1] if model.is_multilabel else classes
    labels = [*map(format_field, outcomes), "" if len(header) > 1 else '""']

    def predict(X: Any, kept: Any, _: Any, offset: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        fields = [_format_column(name, kept[index]) for index, name in enumerate(kept_names)]
        rows = model.encode_rows(X, offset=offset, may_drop=True)
        indices = model.predict_encoded(Prediction.LABELS, rows).reshape(rows.table.n_rows, -1)
        probabilities = np.empty((len(indices), 0))
        if arguments.proba:
            probabilities = model.predict_encoded(Prediction.PROBABILITIES, rows)
        if rows.is_dropped is not None:
            indices[rows.is_dropped] = len(outcomes)
            probabilities[rows.is_dropped] = np.nan
        return fields, indices, probabilities

    writes_to_terminal = arguments.output == "-" and sys.stdout.isatty()
    show_progress = sys.stderr.isatty() and not (arguments.quiet or writes_to_terminal)
    with (
        inputs.open_data(arguments, show_progress) as (data, _),
        _open_output(arguments, data) as output,
    ):
        if kept_names and data.has_labels:
            raise InputError(t"{Parameter('keep')} needs named columns, which LIBSVM files lack.")
        source = data.with_options(kept_columns=kept_names)
        chunks = map_partitions(predict, model.schema, source, None, None, arguments.offset)
        step = max(_FIELDS_PER_WRITE // len(header), 1)
        with contextlib.closing(chunks):
            for fields, indices, probabilities in chunks:
                output.write(pending_header)  # deferred, so that an early error writes nothing
                pending_header = b""
                for start in range(0, len(indices), step):
                    rows = slice(start, start + step)
                    kept = [column[rows] for column in fields]
                    output.write(_format_lines(kept, labels, indices[rows], probabilities[rows]))


def _open_output(
    arguments: argparse.Namespace, data: Any
) -> contextlib.AbstractContextManager[BinaryIO]:
    if arguments.output == "-":
        return contextlib.nullcontext(sys.stdout.buffer)
    inputs.check_output(arguments.output, [arguments.model, *(file.path for file in data.files)])
    return write_atomically(arguments.output)


def format_field(value: Any) -> str:
    """Quote `value` for CSV, and escape text that a spreadsheet would evaluate."""
    text = str(value)
    if isinstance(value, str) and _FORMULA.match(text):
        text = "'" + text
    needs_quotes = not text or re.search(r'[",;\t\r\n]', text)
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def _format_column(name: str, values: Any) -> Any:
    """Return an Arrow column as CSV fields. A null is an empty field."""
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        fields = values.cast(pa.string()).combine_chunks().fill_null("")
    except pa.ArrowException:
        raise InputError(
            t"{Parameter('keep')} cannot write {Column(name)}, of type {values.type}, as text."
        ) from None
    is_special = pc.invert(pc.match_substring_regex(fields, _PLAIN_FIELD))
    escaped = pa.array(map(format_field, fields.filter(is_special).to_pylist()), pa.string())
    return pc.replace_with_mask(fields, is_special, escaped)


def _format_lines(
    kept: list[Any], labels: list[str], indices: np.ndarray, probabilities: np.ndarray
) -> Any:
    """Return lines of CSV, given `indices` into `labels` of shape (row, prediction).

    Each number has the shortest representation that round-trips.
    """
    try:
        import pyarrow as pa
        import pyarrow.compute as pc
    except ImportError:  # LIBSVM files need no extra; Python writes numbers five times slower
        rows = zip(indices.tolist(), probabilities.tolist(), strict=True)
        fields = ([*map(labels.__getitem__, codes), *map(repr, row)] for codes, row in rows)
        return "".join(",".join(line) + "\n" for line in fields).encode()
    numbers = [
        pa.array(column, from_pandas=True).cast(pa.string()).fill_null("")
        for column in probabilities.T
    ]
    predictions = map(pa.array(labels).take, indices.T)
    lines = pc.binary_join_element_wise(*kept, *predictions, *numbers, ",")
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
    return joined[0].as_buffer().to_pybytes() + b"\n"
