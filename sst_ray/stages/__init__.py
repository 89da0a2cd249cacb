"""The units of work that a run is made of."""
