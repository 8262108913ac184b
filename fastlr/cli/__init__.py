"""The ``fastlr`` command. Each subcommand's parser sets ``run`` to the function that runs it."""

__lazy_modules__ = ["fastlr.demo"]  # the other commands do not need its slow imports

import argparse
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import fastlr.demo as demo
from fastlr import __version__, precompile
from fastlr.cli import evaluate, export, fit, predict
from fastlr.cli.fit_options import format_option
from fastlr.errors import Message, escape_unprintable

# Errors that a user can correct. Any other is a bug, and keeps its traceback.
_USER_ERRORS = (ImportError, MemoryError, OSError, ValueError)
_BROKEN_PIPE_STATUS = 141  # what a shell reports for SIGPIPE, which Windows lacks


class _Parser(argparse.ArgumentParser):
    """A parser that reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastlr", description="Logistic regression for large data.")
    parser.add_argument("--version", action="version", version=f"fastlr {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    fit.add_command(commands)
    predict.add_command(commands)
    evaluate.add_command(commands)
    export.add_command(commands)

    summary = "run the tutorials, and time a million-row fit beside scikit-learn"
    command = commands.add_parser("demo", help=summary, description=summary)
    command.add_argument(
        "--out",
        type=Path,
        default="fastlr-demo",
        metavar="DIRECTORY",
        help="where to save the figures (default: %(default)s)",
    )
    command.set_defaults(run=lambda arguments: demo.run(arguments.out))

    summary = "compile the kernels ahead of time, for example into a container image"
    command = commands.add_parser("compile", help=summary, description=summary)
    command.add_argument(
        "kinds",
        nargs="*",
        metavar="KIND",
        help=f"of X: {', '.join(precompile.KINDS)} (default: all)",
    )
    command.set_defaults(run=lambda arguments: precompile.run(arguments.kinds or precompile.KINDS))
    return parser


def _format_error(error: Exception) -> str:
    """Return an error or a warning as one line, with its marked parameters as options."""
    match error:
        case OSError() if error.filename:
            text = f"{error.filename}: {error.strerror}"
        case Exception(args=[Message() as message]):
            text = message.render(format_option)
        case _:
            text = str(error)
    return escape_unprintable(" ".join(text.split())) or type(error).__name__


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"fastlr: warning: {_format_error(message)}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program's name; by default those of the process.

    Returns
    -------
    int
        The exit status: 0 for success, 1 for an error, 2 for a usage error, 130 if interrupted,
        141 if the output pipe was closed.
    """
    if argv is None:  # running as a program, so process-wide settings may change
        gc.freeze()  # repeated collection of the imported modules takes a fifth of a small run
        # Exiting through an exception removes the temporary files.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        if hasattr(sys.stdout, "reconfigure"):  # an unencodable name must not fail a fit
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _build_parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
        sys.stdout.flush()
    except SystemExit as exit_request:  # argparse raises it after --help or a usage error
        return int(exit_request.code or 0)
    except KeyboardInterrupt:
        print("fastlr: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # expected after "| head", so nothing is printed
        with open(os.devnull, "wb") as devnull:  # otherwise the flush at exit fails too
            os.dup2(devnull.fileno(), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except _USER_ERRORS as error:
        print(f"fastlr: error: {_format_error(error)}", file=sys.stderr)
        return 1
    return 0
