"""sst-ray's speed beside stock Ray, plain PyTorch and the model alone. Run it as `python -m benchmarks.speed`."""
