"""The algorithms, as short functions that lay out stages."""
