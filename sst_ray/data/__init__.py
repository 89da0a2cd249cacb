"""Listing, reading and decoding images. Nothing here imports torch, so that decoding tasks start quickly."""
