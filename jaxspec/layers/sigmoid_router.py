"""DeepSeek-V3's router, which GLM and Nemotron-H use too."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.layers.experts import Routing
from jaxspec.layers.linear import Linear


@dataclasses.dataclass(frozen=True)
class SigmoidRouter:
    """Chooses a token's experts among the groups whose best two experts score highest."""

    per_token: int
    groups: int
    kept_groups: int
    renormalise: bool
    scale: float

    def route(self, x: jax.Array, gate: Linear, bias: jax.Array) -> Routing:
        """Routes x [..., hidden] in float32. The bias [experts] affects which are chosen, but not their weights."""
        scores = jax.nn.sigmoid(gate(x.reshape(-1, x.shape[-1]).astype(jnp.float32)))
        biased_scores = (scores + bias).reshape(len(scores), self.groups, -1)
        if self.kept_groups < self.groups:
            _, best = lax.top_k(lax.top_k(biased_scores, 2)[0].sum(axis=2), self.kept_groups)
            is_kept = (best[:, None] == jnp.arange(self.groups)[:, None]).any(axis=2, keepdims=True)
            biased_scores = jnp.where(is_kept, biased_scores, -jnp.inf)
        _, experts = lax.top_k(biased_scores.reshape(scores.shape), self.per_token)
        shares = jnp.take_along_axis(scores, experts, axis=1)
        if self.renormalise:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return Routing(experts, shares * self.scale)
