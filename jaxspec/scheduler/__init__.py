"""Decides which requests run next, and which KV cache pages they get. This package never imports JAX."""
