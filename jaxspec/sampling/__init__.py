"""Chooses tokens from logits, on the device."""
