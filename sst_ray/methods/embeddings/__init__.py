"""Methods that work on the embeddings of a frozen backbone."""
