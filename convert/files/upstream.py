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
    """Silences transformers' warnings and progress bars inside the block.

    It uses a hook, because transformers' switch for its bars also overwrites the user's choice for the hub's bars.
    """
    settings = transformers().logging
    verbosity = settings.get_verbosity()
    settings.set_verbosity_error()
    hook = settings.set_tqdm_hook(lambda tqdm, args, options: tqdm(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        settings.set_tqdm_hook(hook)


def read_config(fields: dict[str, Any], model_type: str | None = None) -> Any:
    """Returns the transformers config for `fields`. It applies each family's defaults and older field names."""
    fields = copy.deepcopy(fields) | {"model_type": model_type or fields["model_type"]}
    fields = {name: value for name, value in fields.items() if value is not None or not name.endswith("_pattern")}
    return transformers().AutoConfig.for_model(**fields)
