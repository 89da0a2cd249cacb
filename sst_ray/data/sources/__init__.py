"""Lists a source, whatever its layout."""
