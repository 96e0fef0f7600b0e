"""The drafter for plain decoding, which drafts nothing."""

from jaxspec.drafters.base import Drafter


class NoDrafter(Drafter):
    """An engine with this drafter has depth 0, so it is never asked to propose."""

    max_depth = 0
    observes_packed_chunks = True
