"""Self-supervised losses, and the objective that trains a backbone with one of them."""
