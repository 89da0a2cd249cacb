"""Self-supervised losses and regularizers, as pure functions of embeddings."""
