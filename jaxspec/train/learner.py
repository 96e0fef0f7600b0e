"""The head's weights while they train: one compiled update, and the held-out measure."""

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
    """Rows of text. Each has `depth` more positions than it has rounds."""

    embeddings: jax.Array  # [batch, positions, hidden]
    states: jax.Array  # [batch, positions, hidden]: the target's
    texts: jax.Array  # [batch, positions]: equal along one text


class Learner:
    """The batch is split between as many devices as divide it, and each holds the whole head."""

    def __init__(self, head: MTP, depth: int, batch_size: int, devices: Sequence[Any]):
        assert head.vocabulary.lm_head is not None
        count = max(n for n in range(1, len(devices) + 1) if batch_size % n == 0)
        mesh = jax.sharding.Mesh(np.array(devices[:count]), ("batch",))
        self._whole, self._split = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("batch"))
        self.head, self._depth, self._soft_cap = head, depth, head.vocabulary.lm_head.soft_cap
        self._graph, variables = nnx.split(head.steps)
        params, constants = nnx.split_state(variables, nnx.Param, ...)
        self._constants, self._optimiser = jax.device_get(constants), optimiser()
        self._table = jax.device_put(np.asarray(head.vocabulary.lm_head.weight[...], np.float32), self._whole)
        self.state = jax.device_put((params, self._optimiser.init(params)), self._whole)
        self._update = jax.jit(self._updated, donate_argnums=0, out_shardings=self._whole)
        self._guess = jax.jit(self._guesses)

    def restore(self, arrays: list[np.ndarray]) -> None:
        self.state = jax.device_put(jax.tree.unflatten(jax.tree.structure(self.state), arrays), self._whole)

    def update(self, batch: Batch, candidates: np.ndarray, rate: float) -> float:
        """The loss before the update, or NaN if the update is unsound. `candidates` are rows of the LM head."""
        batch = jax.device_put(batch, self._split)
        self.state, loss = self._update(self.state, self._table, batch, candidates, np.float32(rate))
        return float(loss)

    def guesses(self, batch: Batch) -> np.ndarray:
        """[depth, batch, rounds]: the rows of the LM head that it would draft, if its earlier drafts were the text."""
        return np.asarray(self._guess(self.state[0], self._table, jax.device_put(batch, self._split)))

    def trained(self) -> MTP:
        nnx.update(self.head.steps, jax.device_get(self.state[0]))
        return self.head

    def _outputs(self, params: Any, batch: Batch, *, thinned: bool) -> list[jax.Array]:
        """`thinned` halves the rounds at each depth that reuses a step: few rounds get that far."""
        steps, rounds = nnx.merge(self._graph, params, self._constants), batch.states.shape[1] - self._depth
        halvings = [max(depth + 1 - len(steps), 0) * thinned for depth in range(self._depth)]
        widths = [math.ceil(rounds / 2**count) for count in halvings]
        return list(unroll(steps, batch.embeddings, batch.states[:, :rounds], widths))

    def _logits(self, states: jax.Array, table: jax.Array) -> jax.Array:
        products = (states.reshape(-1, states.shape[-1]) @ table.T).reshape(*states.shape[:-1], -1)
        return self._soft_cap * jnp.tanh(products / self._soft_cap) if self._soft_cap else products

    def _guesses(self, params: Any, table: jax.Array, batch: Batch) -> jax.Array:
        return jnp.stack([self._logits(x, table).argmax(-1) for x in self._outputs(params, batch, thinned=False)])

    def _loss(self, params: Any, table: jax.Array, batch: Batch) -> jax.Array:
        """The cross-entropy with the target's distribution. Both are normalised over the same candidates."""
        wanted, total, count = jax.nn.softmax(self._logits(batch.states, table)), jnp.zeros(()), jnp.zeros(())
        for depth, outputs in enumerate(self._outputs(params, batch, thinned=True)):
            end = batch.states.shape[1] - self._depth
            rounds, drafted = (
                slice(end - outputs.shape[1], end),
                slice(end - outputs.shape[1] + depth + 1, end + depth + 1),
            )
            in_one_text = batch.texts[:, rounds] == batch.texts[:, drafted]
            losses = optax.softmax_cross_entropy(self._logits(outputs, table), wanted[:, drafted])
            total, count = total + (losses * in_one_text).sum(), count + in_one_text.sum()
        return total / jnp.maximum(count, 1)

    def _updated(self, state: Any, table: jax.Array, batch: Batch, candidates: jax.Array, rate: jax.Array) -> Any:
        params, moments = state
        loss, gradients = jax.value_and_grad(self._loss)(params, table[candidates], batch)
        updates, moments = self._optimiser.update(gradients, moments, params)
        params = optax.apply_updates(params, jax.tree.map(functools.partial(jnp.multiply, rate), updates))
        return (params, moments), jnp.where(jnp.isfinite(optax.tree.norm(params)), loss, jnp.nan)
