"""Array code that the XLA operations and the kernels share."""
