"""The command line. Each command has a file, and its flags mirror the keywords of a Python function."""

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from jaxspec.cli import bench, check, convert, generate, train
from jaxspec.errors import JaxspecError
from jaxspec.outputs.terminal import escape_controls

# Each module has add_arguments(parser) and run(args), and its docstring is the command's help.
COMMANDS = {"generate": generate, "convert": convert, "train": train, "bench": bench, "check": check}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxspec", description="Speculative decoding in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        )
    try:
        with warnings.catch_warnings(), _standard_output():
            warnings.showwarning = lambda message, *details: _report(message)
            args = vars(parser.parse_args(argv))
            return COMMANDS[args.pop("command")].run(args)
    except JaxspecError as error:
        _report(error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        return 141
    except OSError as error:  # Standard output may be a file on a full disk.
        _report(error)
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


def _report(message: object) -> None:
    print(f"jaxspec: {escape_controls(str(message))}", file=sys.stderr)
