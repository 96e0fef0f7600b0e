"""Text that is safe to print."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """Shows control characters as escapes, so that text cannot drive the terminal."""
    shown = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return shown.encode(errors="backslashreplace").decode()  # A path or a tensor's name need not be valid Unicode.
