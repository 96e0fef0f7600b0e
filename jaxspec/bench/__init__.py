"""Measures an engine against plain decoding on the same weights."""
