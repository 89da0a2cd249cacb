"""One reader for each layout and container."""
