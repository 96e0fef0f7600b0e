"""Defines the optimiser and its learning rate schedule."""

import optax

MATRIX_LEARNING_RATE, VECTOR_LEARNING_RATE = 3e-3, 1e-2
WARMUP_STEPS = 8


def optimiser() -> optax.GradientTransformation:
    """Returns Muon for matrices and Adam for vectors, at their peak learning rates.

    The caller multiplies the updates by `learning_rate_scale`.
    """
    muon = optax.contrib.muon(
        MATRIX_LEARNING_RATE,
        ns_steps=4,
        beta=0.9,
        consistent_rms=0.2,
        adam_learning_rate=VECTOR_LEARNING_RATE,
        adam_b2=0.99,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def learning_rate_scale(step: int, training_fraction: float) -> float:
    """Returns the fraction of the peak learning rate: a linear warm-up, and then a linear decay.

    The decay follows the fraction of training that is done and not the step, because a budget may be in minutes.
    """
    return min((step + 1) / WARMUP_STEPS, 1.0) * max(1 - training_fraction, 0.02)
