"""PyTorch checkpoints in: finding and reading their files, and a name table for each family."""
