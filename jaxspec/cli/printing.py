"""Prints answers, their statistics and errors. Text from a model or a file is escaped."""

import sys
from collections.abc import Iterator, Sequence

from jaxspec.outputs.completion import Completion, Piece, summary
from jaxspec.outputs.terminal import GRAMMAR_LEGEND, LEGEND, escape_controls, marked, shows_marks
from jaxspec.sampling_params import SamplingParams


def print_stream(pieces: Iterator[Piece]) -> Completion:
    for piece in pieces:
        print(marked(piece.spans, sys.stdout), end="", flush=True)
    print(flush=True)
    assert piece.completion is not None
    return piece.completion


def print_legend(completions: Sequence[Completion], params: SamplingParams) -> bool:
    """Explains the styles of the printed text, if it has any. Returns whether it had."""
    is_styled = shows_marks(sys.stdout) and any(
        any(one.stats.drafted) or any(span.mark == "forced" for span in one.spans) for one in completions
    )
    if is_styled:
        print(f"[{marked(GRAMMAR_LEGEND if params.structured_outputs else LEGEND, sys.stderr, ', ')}]", file=sys.stderr)
    return is_styled


def print_summary(completion: Completion) -> None:
    print(f"[{escape_controls(summary(completion))}]", file=sys.stderr)


def report(message: object) -> None:
    print(f"jaxspec: {escape_controls(str(message))}", file=sys.stderr)
