"""Refuses implausibly large sizes in a config, before any time or memory is spent on them."""

import re
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

LIMITS = {  # The first pattern that matches a field's name gives its limit.
    r"(.*_)?layers": 2**10,
    r".*(heads|experts|centroids|groups?|_kernel(_dim|_size)?|head_dim)": 2**16,
    r".*(_size|_dim|d_model|n_fft)": 2**24,
    r".*max_position_embeddings": 2**31 - 1,
}


def check_sizes(fields: Any, name: str, path: str = "") -> None:
    for field, value in fields.items() if isinstance(fields, dict) else ():
        limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, field)), None)
        if limit and is_integer(value) and value > limit:
            raise CheckpointError(f"{path}{field} in config.json of {name} is {value}. No model has over {limit}.")
        check_sizes(value, name, f"{path}{field}.")
