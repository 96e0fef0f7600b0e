"""Tests that the Mosaic GPU interpreter, as our kernels use it, fails on a data race."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.ops import pallas_backends
from jaxspec.pallas_kernels.mosaic.backend import launch

pytestmark = pytest.mark.skipif("mosaic" not in pallas_backends.installed(), reason="this JAX has no interpreter")


def fill_rows(row_of_program):
    def kernel(x_ref, rows_ref):
        rows_ref[row_of_program(jax.lax.axis_index("program"))] = x_ref[...]

    results = [jax.ShapeDtypeStruct((2, 128), jnp.float32)]
    call = launch(kernel, name="fill", grid={"program": 2}, results=results, interpret=True)
    return np.asarray(jax.jit(call)(jnp.ones(128))[0])


def test_two_programs_that_write_the_same_row_raise_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        fill_rows(lambda program: 0)
    np.testing.assert_array_equal(fill_rows(lambda program: program), 1)
