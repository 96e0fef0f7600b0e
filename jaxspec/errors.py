"""The exceptions and the warning that jaxspec raises. Every message names the cause and the fix."""


class JaxspecError(Exception):
    """Base class of every error caused by bad input."""


class CheckpointError(JaxspecError):
    """A model or draft cannot be found, read or used."""


class OptionError(JaxspecError, ValueError):
    """An engine or sampling option is unknown or out of range."""


class PromptError(JaxspecError, ValueError):
    """A prompt or a data file is malformed, empty or too long."""


class KernelError(JaxspecError):
    """The requested kernels cannot run on this machine."""


class OutputError(JaxspecError):
    """An output folder cannot be written, or writing it would overwrite something."""


class TrainingError(JaxspecError):
    """A training run cannot start, resume or continue with its data."""


class JaxspecWarning(UserWarning):
    """jaxspec continues, but more slowly than the user would expect, or with different behaviour."""
