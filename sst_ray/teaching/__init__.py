"""Linear algebra that turns a few labels and many embeddings into good pseudo-labels."""
