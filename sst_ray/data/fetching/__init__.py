"""Gets an image's bytes from where they are stored."""
