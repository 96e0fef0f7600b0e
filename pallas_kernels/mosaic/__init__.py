"""The kernels for Pallas's Mosaic GPU backend. They serve Hopper cards."""
