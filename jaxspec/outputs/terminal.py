"""Formats text for terminals."""

import os
import re
from collections.abc import Iterable
from typing import TextIO

from jaxspec.outputs.marks import NAMES, Mark, Span

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# These are ANSI codes for the font style and the colour.
STYLES: dict[Mark, tuple[int, int]] = {"draft": (4, 32), "correction": (1, 31), "bonus": (3, 34), "forced": (2, 36)}
LEGEND = tuple(Span(NAMES[mark], mark) for mark in STYLES if mark != "forced")
GRAMMAR_LEGEND = (*LEGEND, Span(NAMES["forced"], "forced"))


def escape_controls(text: str) -> str:
    """Returns the text with its control characters escaped, so that printing it cannot control the terminal."""
    shown = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return shown.encode(errors="backslashreplace").decode()  # A path or a tensor name may be invalid Unicode.


def shows_marks(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def marked(spans: Iterable[Span], stream: TextIO, separator: str = "") -> str:
    """Returns the spans' text, styled by their marks if `stream` is a terminal."""

    def styled(text: str, mark: Mark) -> str:
        if not (text and mark in STYLES and shows_marks(stream)):
            return text
        codes = STYLES[mark][:1] if os.environ.get("NO_COLOR") else STYLES[mark]
        return f"\x1b[{';'.join(map(str, codes))}m{text}\x1b[0m"

    return separator.join(styled(escape_controls(text), mark) for text, mark in spans)
