"""The XLA reference implementation of each hot operation, and the choice of faster kernels to replace them."""
