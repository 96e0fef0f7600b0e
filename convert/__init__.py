"""Finds, reads and converts PyTorch checkpoints, and maps their tensor names to our models' weights."""
