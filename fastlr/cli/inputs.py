"""What ``fit`` and ``predict`` share: the data options, reading progress and output checks."""

__lazy_modules__ = ["tqdm"]

import argparse
import contextlib
import csv
import dataclasses
import errno
import inspect
import io
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastlr.errors import InputError, Parameter
from fastlr.io import FORMATS, scan


def parse_list(text: str) -> list[str]:
    """Split a list of values, which is written like a line of CSV."""
    return next(csv.reader([text], skipinitialspace=True), [])


def parse_target(text: str | None, target_type: str) -> str | list[str] | None:
    """Return the value of ``--target`` as ``y``: one name for classes, and otherwise a list."""
    return text if text is None or target_type == "classes" else parse_list(text)


def format_list_argument(values: list[str]) -> str:
    """Return the shell word that `parse_list` reads as `values`."""
    line = io.StringIO()
    csv.writer(line).writerow(values)
    return shlex.quote(line.getvalue().removesuffix("\r\n"))


COLUMN_LIST: dict[str, Any] = {"type": parse_list, "action": "extend", "metavar": "A,B,..."}


def add_weights_argument(add: Callable[..., object]) -> None:
    """Declare ``--weights`` through `add`, the ``add_argument`` of a parser or a group."""
    add(
        "--weights",
        "--sample-weight",
        dest="sample_weight",
        metavar="COLUMN",
        help="the weight of each row",
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the data paths, and the options of `scan` that describe the file format."""
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATA",
        help="Parquet, CSV or LIBSVM files, directories or patterns; - is standard input",
    )
    add = parser.add_argument_group("file format").add_argument
    add("--format", choices=FORMATS, help="default: by the extension; csv for a pipe")
    add(
        "--delimiter",
        type=lambda text: "\t" if text in ("tab", r"\t") else text,
        metavar="CHARACTER",
        help='between CSV fields, or "tab" (default: detected)',
    )
    add("--decimal", metavar="MARK", help='"." or "," (default: detected)')
    add("--thousands", metavar="MARK", help="the thousands separator (default: none)")
    add(
        "--na-values",
        **COLUMN_LIST,
        help="the texts that mean missing (default: NA, NULL, ? and the like, among numbers)",
    )
    add("--skip-rows", type=int, metavar="N", help="lines above the header (default: detected)")
    add("--no-header", dest="header", action="store_false", help="name the columns x0, x1, ...")
    add("--encoding", metavar="NAME", help="of CSV files, such as cp1252 (default: utf-8)")
    add("--zero-based", action="store_true", help="LIBSVM indices start at 0")


def select_arguments(function: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the given options that are parameters of `function`. Others keep its defaults."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in vars(arguments).items() if name in parameters}


@dataclasses.dataclass
class ReadProgress:
    """Counts the rows of the files, and shows the first pass on `bar` unless that is None."""

    bar: Any
    row_count: int = 0

    def update(self, row_count: int, is_complete: bool) -> None:
        """Record the rows read so far. This is the scan's `on_progress` callback."""
        self.row_count = max(self.row_count, row_count)
        if self.bar is not None:
            self.bar.update(self.row_count - self.bar.n)  # ignored once the bar is closed
            if is_complete:
                self.bar.close()


@contextlib.contextmanager
def open_data(arguments: argparse.Namespace, show_progress: bool) -> Iterator[tuple[Any, Any]]:
    """Yield the scan and its `ReadProgress`. Pipes are copied to files, which can be reread."""
    paths = list(arguments.data)
    pipe_names = {}
    with contextlib.ExitStack() as stack:
        for index, name in enumerate(paths):
            if name == "-" or Path(name).is_fifo() or Path(name).is_char_device():
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="fastlr-"))
                paths[index] = os.path.join(directory, "pipe.csv" + "".join(Path(name).suffixes))
                pipe_names[paths[index]] = "standard input" if name == "-" else name
                pipe = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
                with open(paths[index], "wb") as copy:
                    shutil.copyfileobj(pipe, copy)
        data = scan(paths, **select_arguments(scan, arguments))
        files = (file._replace(name=pipe_names.get(file.name, file.name)) for file in data.files)
        data = dataclasses.replace(data, files=tuple(files))
        progress = ReadProgress(
            stack.enter_context(tqdm(desc="reading", unit=" rows", leave=False))
            if show_progress
            else None
        )
        yield data.with_options(on_progress=progress.update), progress


def check_output(output: str, inputs: Iterable[str | Path]) -> None:
    """Reject, before any work, an `output` that is not writable or is one of the `inputs`."""
    target = Path(os.path.realpath(output))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a directory; --output needs a file name", output)
    if not os.path.exists(output) and not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "Its directory does not exist", output)
    if not os.access(output if os.path.exists(output) else target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "Permission denied", output)
    if target.is_file() and any(map(target.samefile, filter(os.path.exists, inputs))):
        raise InputError(
            t"{output} is an input of this command. Choose another {Parameter('output')}.", output
        )
