"""Tiny random checkpoints of several families, and reference implementations that do not use jaxspec's models."""
