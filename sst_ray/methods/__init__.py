"""The published methods, one to a file, and their augmentations."""
