"""What jaxspec raises and warns of. Every message names the cause and the mend."""


class JaxspecError(Exception):
    """Base class of every error caused by bad input."""


class CheckpointError(JaxspecError):
    """A model or draft cannot be found, read or used."""


class OptionError(JaxspecError, ValueError):
    """An engine or sampling option is unknown or out of range."""


class PromptError(JaxspecError, ValueError):
    """A prompt or a data file is malformed, empty or too long."""


class KernelError(JaxspecError):
    """The kernels that were asked for cannot run here."""


class OutputError(JaxspecError):
    """A folder cannot be written, or would replace something."""


class TrainingError(JaxspecError):
    """A run cannot start, resume or go on with its data."""


class JaxspecWarning(UserWarning):
    """jaxspec goes on, but more slowly or differently than the user would assume."""
