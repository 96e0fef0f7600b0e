"""Maps the tensor names of Qwen3-Next, whose MTP head is stored as Qwen3.5's is."""

import functools

from jaxspec.convert.families import qwen3_5
from jaxspec.models import qwen3_next

names = functools.partial(qwen3_5.names, in_proj="in_proj_qkvz_ba")
plan_head = functools.partial(qwen3_5.plan_head, layer=qwen3_next.layer)
