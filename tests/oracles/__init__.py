"""Tiny random checkpoints of several families, and transformers as their oracle. Nothing here calls jaxspec."""
