"""Decodes images, and recognises copies."""
