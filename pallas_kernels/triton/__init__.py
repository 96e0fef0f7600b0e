"""The kernels for Pallas's Triton backend. They serve NVIDIA cards from Ampere on, while JAX has that backend."""
