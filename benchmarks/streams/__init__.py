"""Heads on stored embeddings, over a grid of labels and streams: `python -m benchmarks.streams`."""
