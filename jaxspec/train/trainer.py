"""Holds the head's weights and optimiser state during training, and runs the compiled update and prediction."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxspec.drafters.mtp import MTP
from jaxspec.train.optimiser import optimiser
from jaxspec.train.unroll import unroll


class Batch(NamedTuple):
    """Rows of training text. A round of drafts starts at each position of a row, except at the last `depth`."""

    embeddings: jax.Array  # [batch, positions, hidden]
    states: jax.Array  # [batch, positions, hidden]: the target's final hidden states
    segment_ids: jax.Array  # [batch, positions]: positions from the same text have the same id


class HeadTrainer:
    """Trains with data parallelism: the head is replicated, and the batch is sharded over the devices.

    It uses the largest number of devices that divides the batch size.
    """

    def __init__(self, head: MTP, depth: int, batch_size: int, devices: Sequence[Any]):
        assert head.vocabulary.lm_head is not None
        count = max(n for n in range(1, len(devices) + 1) if batch_size % n == 0)
        mesh = jax.sharding.Mesh(np.array(devices[:count]), ("batch",))
        self._replicated, self._sharded = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("batch"))
        self.head, self._depth, self._soft_cap = head, depth, head.vocabulary.lm_head.soft_cap
        self._graph, variables = nnx.split(head.steps)
        params, constants = nnx.split_state(variables, nnx.Param, ...)
        self._constants, self._optimiser = jax.device_get(constants), optimiser()
        self._lm_head = jax.device_put(np.asarray(head.vocabulary.lm_head.weight[...], np.float32), self._replicated)
        self.state = jax.device_put((params, self._optimiser.init(params)), self._replicated)
        self._jitted_update = jax.jit(self._update, donate_argnums=0, out_shardings=self._replicated)
        self._jitted_predict = jax.jit(self._predict)

    def restore(self, arrays: list[np.ndarray]) -> None:
        self.state = jax.device_put(jax.tree.unflatten(jax.tree.structure(self.state), arrays), self._replicated)

    def update(self, batch: Batch, candidates: np.ndarray, rate_scale: float) -> float:
        """Takes one optimiser step, with the loss computed over the LM head rows in `candidates`.

        Returns the loss before the step, or NaN if the new weights are not finite.
        """
        batch = jax.device_put(batch, self._sharded)
        self.state, loss = self._jitted_update(self.state, self._lm_head, batch, candidates, np.float32(rate_scale))
        return float(loss)

    def predict(self, batch: Batch) -> np.ndarray:
        """Returns the LM head rows [depth, batch, rounds] that the head drafts under teacher forcing."""
        return np.asarray(self._jitted_predict(self.state[0], self._lm_head, jax.device_put(batch, self._sharded)))

    def trained_head(self) -> MTP:
        """Returns the head with its current weights."""
        nnx.update(self.head.steps, jax.device_get(self.state[0]))
        return self.head

    def _outputs(self, params: Any, batch: Batch, *, subsampled: bool) -> list[jax.Array]:
        """Returns the head's outputs at each depth.

        `subsampled` halves the number of rounds at each depth that reuses the head's last step. This saves compute
        where it matters least, because at inference few rounds are accepted that far.
        """
        steps, rounds = nnx.merge(self._graph, params, self._constants), batch.states.shape[1] - self._depth
        halvings = [max(depth + 1 - len(steps), 0) * subsampled for depth in range(self._depth)]
        widths = [math.ceil(rounds / 2**count) for count in halvings]
        return list(unroll(steps, batch.embeddings, batch.states[:, :rounds], widths))

    def _logits(self, states: jax.Array, lm_head: jax.Array) -> jax.Array:
        products = (states.reshape(-1, states.shape[-1]) @ lm_head.T).reshape(*states.shape[:-1], -1)
        return self._soft_cap * jnp.tanh(products / self._soft_cap) if self._soft_cap else products

    def _predict(self, params: Any, lm_head: jax.Array, batch: Batch) -> jax.Array:
        return jnp.stack([self._logits(x, lm_head).argmax(-1) for x in self._outputs(params, batch, subsampled=False)])

    def _loss(self, params: Any, lm_head: jax.Array, batch: Batch) -> jax.Array:
        """Returns the cross-entropy with the target's distribution. Both are normalised over the rows in `lm_head`."""
        target_probs, total, count = jax.nn.softmax(self._logits(batch.states, lm_head)), jnp.zeros(()), jnp.zeros(())
        for depth, outputs in enumerate(self._outputs(params, batch, subsampled=True)):
            end = batch.states.shape[1] - self._depth
            rounds, drafted = (
                slice(end - outputs.shape[1], end),
                slice(end - outputs.shape[1] + depth + 1, end + depth + 1),
            )
            same_segment = batch.segment_ids[:, rounds] == batch.segment_ids[:, drafted]
            losses = optax.softmax_cross_entropy(self._logits(outputs, lm_head), target_probs[:, drafted])
            total, count = total + (losses * same_segment).sum(), count + same_segment.sum()
        return total / jnp.maximum(count, 1)

    def _update(
        self, state: Any, lm_head: jax.Array, batch: Batch, candidates: jax.Array, rate_scale: jax.Array
    ) -> Any:
        params, optimiser_state = state
        loss, gradients = jax.value_and_grad(self._loss)(params, lm_head[candidates], batch)
        updates, optimiser_state = self._optimiser.update(gradients, optimiser_state, params)
        params = optax.apply_updates(params, jax.tree.map(functools.partial(jnp.multiply, rate_scale), updates))
        return (params, optimiser_state), jnp.where(jnp.isfinite(optax.tree.norm(params)), loss, jnp.nan)
