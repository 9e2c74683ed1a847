"""Vision towers: from pictures to the embeddings of their tokens."""
