"""Regularizers against forgetting. Each works with every self-supervised loss."""
