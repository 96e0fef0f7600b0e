"""A drafter whose right and wrong drafts are fixed in advance, for tests and for timing at a known acceptance rate."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal


class Scripted(Drafter):
    """Drafts from the script (a prompt and its output) that best matches a request's tokens.

    In each step, the first `right_for` drafts come from the script and the rest are wrong. With 0 every draft is wrong,
    and with None every draft is right.
    """

    observes_packed_chunks = True

    def __init__(self, scripts: Sequence[Sequence[int]], right_for: int | None = None):
        width = max(map(len, scripts))
        self.scripts = jnp.array([np.pad(np.array(script, np.int32), (0, width - len(script))) for script in scripts])
        self.right_for = jnp.array(width if right_for is None else right_for, jnp.int32)

    def propose(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState]:
        rows, offsets = context.rows, jnp.arange(depth)
        width = self.scripts.shape[1]
        known = rows.read(jnp.zeros_like(rows.length), width)[:, None]  # [batch, 1, width]
        differences = ((known != self.scripts) & (jnp.arange(width) < rows.length[:, None, None])).sum(-1)
        script = self.scripts[differences.argmin(-1)]
        right = jnp.take_along_axis(script, rows.length[:, None] + offsets, axis=1, mode="clip")
        tokens = jnp.where(offsets < self.right_for, right, (right + 1) % context.target.vocab_size)
        return Proposal(tokens, jnp.full_like(rows.length, depth)), state
