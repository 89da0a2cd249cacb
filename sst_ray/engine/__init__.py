"""Stages with their keys, the training loop and checkpoints."""
