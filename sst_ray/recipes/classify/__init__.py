"""Streaming Self-Training of classifiers."""
