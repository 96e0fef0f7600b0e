"""Drafting methods, one per file."""
