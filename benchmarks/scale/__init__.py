"""Long streams and object storage: `python -m benchmarks.scale`."""
