"""Structured output: a grammar decides which tokens may come next."""
