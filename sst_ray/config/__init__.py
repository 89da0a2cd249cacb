"""Settings: what they are, their presets, and how files and flags become them."""
