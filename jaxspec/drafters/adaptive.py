"""What `depth="auto"` may do to a drafter, beside varying its depth."""

from jaxspec.drafters.base import Drafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.mixed import Mixed

LEAST_CONFIDENCE = 0.5


def adapt(drafter: Drafter, *, padding_is_free: bool) -> Drafter:
    if drafter.may_be_overruled:
        return Mixed(drafter)
    if type(drafter) is DraftModel and padding_is_free:
        return DraftModel(drafter.model, LEAST_CONFIDENCE)
    return drafter
