"""Slices of a stream, and batches."""
