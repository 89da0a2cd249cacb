"""Sweeps: many runs on Ray Tune, which share their stages."""
