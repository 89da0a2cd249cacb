"""Objectives for tasks that label every pixel."""
