"""Networks, and how they are built, stored and run."""
