"""Imports the optional libraries of the `audio` extra when they are first needed."""

import importlib
from typing import Any

from jaxspec.errors import PromptError


def import_optional(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PromptError(
            f"{purpose} needs {name} ({error}). Run pip install 'jaxspec[audio]', or pass an array of 16 kHz samples."
        ) from error
