"""Turns audio clips into the embeddings that replace the audio placeholders in a prompt."""
