"""Wraps transformers, and imports it only on first use, because the import takes seconds."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterator
from typing import Any


@functools.cache
def transformers() -> Any:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()  # Tokenizers and configs work without PyTorch.

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(is_relevant)
    return transformers


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' warnings and progress bars inside the block."""
    settings = transformers().logging
    verbosity, had_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if had_bars:
            settings.enable_progress_bar()


def read_config(fields: dict[str, Any], model_type: str | None = None) -> Any:
    """Returns the transformers config for `fields`. It applies each family's defaults and older field names."""
    fields = copy.deepcopy(fields) | {"model_type": model_type or fields["model_type"]}
    fields = {name: value for name, value in fields.items() if value is not None or not name.endswith("_pattern")}
    return transformers().AutoConfig.for_model(**fields)
