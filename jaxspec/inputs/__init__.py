"""Reads prompts and data files."""
