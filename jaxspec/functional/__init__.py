"""Pure functions for use inside the caller's own JAX programs."""
