"""Speeds, sizes and a budget in, a typed plan out. Nothing here measures, reads or writes."""
