"""Native CPU kernels behind XLA's FFI."""
