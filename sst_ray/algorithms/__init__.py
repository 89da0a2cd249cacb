"""The two papers' algorithms. The presets in `recipes` supply their parts."""
