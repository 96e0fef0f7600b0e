"""Imports transformers on first use, since that takes seconds."""

import functools
import logging
from typing import Any


@functools.cache
def transformers() -> Any:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()  # Its tokenizers and configs do not need it.

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(is_relevant)
    return transformers
