"""The public functions. The commands are thin shells over these."""
