"""Compares `forward` and its gradient with PyTorch."""

import copy
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxspec
from jaxspec.ops import differentiable
from tests.oracles.targets import reference
from tests.support import tiny

TOKENS = np.array([tiny.prompt(70), tiny.prompt(70, seed=1)]) % 90 + 4  # They fill more than one block of the scans.


def loss(target, token_ids=TOKENS, **options):
    logits = jaxspec.forward(target, token_ids, **options)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], token_ids[:, 1:]).mean(), logits


@mock.patch.object(differentiable, "QUERY_BLOCK", 32)  # The tokens then fill several blocks.
def check_against_pytorch(folder, out, differentiated=loss, **options):
    """The gradient is saved as if it were the weights, so transformers names it as it names its own."""
    models = jaxspec.load(folder, None, kernels="xla", **options)
    gradient, logits = jax.jit(jax.grad(differentiated, has_aux=True))(models.target)
    jaxspec.save(models.replace(target=gradient), out)

    model = copy.deepcopy(reference(folder))
    expected = model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS), use_cache=False)
    expected.loss.backward()
    assert logits.dtype == jnp.float32
    np.testing.assert_allclose(logits, expected.logits.detach(), atol=2e-4)
    ours = dict(reference(out).named_parameters())
    for name, weight in model.named_parameters():
        scale = weight.grad.abs().max().item()
        assert scale > 0, name
        np.testing.assert_allclose(ours[name].detach(), weight.grad, atol=5e-4 * scale, err_msg=name)
