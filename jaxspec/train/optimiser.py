"""The optimiser and its schedule."""

import optax

MATRIX_RATE, VECTOR_RATE = 3e-3, 1e-2
WARM_UP = 8  # Steps.


def optimiser() -> optax.GradientTransformation:
    """Muon for the matrices and Adam for the gains, at their peak rates. The caller scales the updates by `rate`."""
    muon = optax.contrib.muon(
        MATRIX_RATE, ns_steps=4, beta=0.9, consistent_rms=0.2, adam_learning_rate=VECTOR_RATE, adam_b2=0.99
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def rate(step: int, progress: float) -> float:
    """The share of the peak rate. It follows progress, not steps, since a budget may be in minutes."""
    return min((step + 1) / WARM_UP, 1.0) * max(1 - progress, 0.02)
