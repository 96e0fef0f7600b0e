"""An LM head that scores only the tokens of a few clusters."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.distributed.sharding import UNSHARDED
from jaxspec.errors import CheckpointError
from jaxspec.layers import candidates
from jaxspec.layers.linear import Linear
from jaxspec.layers.weights import Compute, Matrix, TokenIds, abstract_weight


class CentroidHead(nnx.Module):
    """A `Head` that stores a matrix for each cluster, like a stack of experts, and reads only the top clusters."""

    shards, trimmed_size = UNSHARDED, 0

    def __init__(self, size: int, hidden: int, clusters: int, chosen: int, compute: Compute, soft_cap: float | None):
        if not 1 <= chosen <= clusters or size % clusters:
            raise CheckpointError(
                f"num_centroids ({clusters}) must divide the vocabulary ({size}), "
                f"and centroid_intermediate_top_k ({chosen}) must be between 1 and num_centroids."
            )
        self.cluster_size, self.chosen = size // clusters, chosen
        self.kernels, self.soft_cap = compute.kernels, soft_cap
        self.centroids = Linear(hidden, clusters, compute)
        self.weight = Matrix(abstract_weight(clusters, self.cluster_size, hidden))
        self.token_ids = TokenIds.abstract_weight(size, size)  # This holds the token id of each row of the weight.

    def local_logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        return candidates.dense_logits(*self._candidates(hidden), vocab_size)

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return candidates.noisy_argmax(*self._candidates(hidden), vocab_size, temperatures, keys)

    def _candidates(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the token ids in each row's top clusters and their logits, each [..., chosen * cluster_size]."""
        rows = hidden.reshape(-1, hidden.shape[-1])
        clusters = lax.top_k(self.centroids(rows), self.chosen)[1].ravel()
        repeated = jnp.repeat(rows, self.chosen, axis=0)
        logits = self.kernels.expert_matmul(repeated, self.weight.get_value(), clusters, self.cluster_size)
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        ids = self.token_ids[...].reshape(-1, self.cluster_size)[clusters]
        return ids.reshape(*hidden.shape[:-1], -1), logits.reshape(*hidden.shape[:-1], -1)
