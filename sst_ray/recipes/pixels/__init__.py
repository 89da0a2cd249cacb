"""Streaming Self-Training of networks that label every pixel."""
