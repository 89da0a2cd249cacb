"""Metrics, calibration, intervals and the comparison of models."""
