"""The exceptions and the warning that jaxspec raises. Every message names the cause and the fix."""

import reprlib
from typing import Any

MAX_MESSAGE = 900  # A message has at most about this many characters, however large the input that it quotes.
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 80, 80


def brief(value: Any) -> str:
    """Returns a short `repr` for a message. It reads only the start of a long string or list."""
    return _BRIEF.repr(value)


class JaxspecError(Exception):
    """Base class of every error caused by bad input."""

    def __init__(self, *args: Any):
        super().__init__(*(_shortened(one) if isinstance(one, str) else one for one in args))


class CheckpointError(JaxspecError):
    """A model or draft cannot be found, read or used."""


class OptionError(JaxspecError, ValueError):
    """An engine or sampling option is unknown or out of range."""


class PromptError(JaxspecError, ValueError):
    """A prompt or a data file is malformed, empty or too long."""


class KernelError(JaxspecError):
    """The requested kernels cannot run on this machine."""


class EngineClosedError(JaxspecError, RuntimeError):
    """An engine was used after `close`, or was closed while a call waited."""

    def __init__(self, message: str = "This engine is closed. Build a new one, or use sleep() to free only the cache."):
        super().__init__(message)


class OutputError(JaxspecError):
    """An output file or folder cannot be written, or writing it would overwrite something."""


class TrainingError(JaxspecError):
    """A training run cannot start, resume or continue with its data."""


class JaxspecWarning(UserWarning):
    """jaxspec continues, but more slowly than the user would expect, or with different behaviour."""


def _shortened(message: str) -> str:
    """Drops the middle of a long message, because its start names the cause and its end names the fix."""
    half = MAX_MESSAGE // 2
    return message if len(message) <= MAX_MESSAGE else f"{message[:half]} ... {message[-half:]}"
