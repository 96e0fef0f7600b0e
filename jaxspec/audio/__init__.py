"""From a recording to the embeddings that take its place in a prompt."""
