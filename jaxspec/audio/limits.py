"""The sampling rate that every clip is resampled to, and the limits on a clip's length."""

from jaxspec.errors import PromptError

RATE = 16000  # Hz
MIN_SAMPLES = 160  # This is the length of one log-mel frame.
MAX_SECONDS = 2 * 3600


def check_not_too_long(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise PromptError(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours. Cut it into shorter clips.")


def check_not_too_short(sample_count: int, name: str, min_samples: int = MIN_SAMPLES) -> None:
    if sample_count < min_samples:
        found, needed = 1000 * sample_count / RATE, 1000 * min_samples / RATE
        raise PromptError(f"{name} is too short: it lasts {found:g} ms. Give at least {needed:g} ms.")
