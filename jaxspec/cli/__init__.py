"""The command line. Each command has a file, and its flags mirror the keywords of a Python function."""

import argparse
import contextlib
import importlib.metadata
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxspec.cli import bench, chat, check, convert, generate, train
from jaxspec.cli.printing import report
from jaxspec.errors import JaxspecError

# Each module has add_arguments(parser) and run(args), and its docstring is the command's help.
COMMANDS = {"generate": generate, "chat": chat, "convert": convert, "train": train, "bench": bench, "check": check}


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: Any = None) -> None:
        """argparse ignores an error in writing, which is where a help text longer than the buffer meets one."""
        print(self.format_help(), end="", file=file)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="jaxspec", description="Speculative decoding in JAX.")
    parser.add_argument("--version", action="version", version=f"jaxspec {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        )
    try:
        with warnings.catch_warnings(), _standard_output():
            warnings.showwarning = lambda message, *details: report(message)
            args = vars(parser.parse_args(argv))
            return COMMANDS[args.pop("command")].run(args)
    except JaxspecError as error:
        report(error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        return 141
    except OSError as error:  # Standard output may be a file on a full disk.
        report(error)
        return 1


@contextlib.contextmanager
def _standard_output() -> Iterator[None]:
    """Escapes the characters that standard output cannot encode, and raises now if it cannot be written."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        try:
            print(end="", flush=True)
        except OSError:  # Redirect it, so that the flush on exit does not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _version() -> str:
    try:
        return importlib.metadata.version("jaxspec")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
