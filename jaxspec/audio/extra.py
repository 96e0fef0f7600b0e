"""The libraries of the `audio` extra, imported on first use."""

import importlib
from typing import Any

from jaxspec.errors import PromptError


def library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:  # soundfile raises OSError where it finds no libsndfile.
        raise PromptError(
            f"{purpose} needs {name} ({error}). Run pip install 'jaxspec[audio]', or pass an array of 16 kHz samples."
        ) from error
