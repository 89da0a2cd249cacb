"""Labels and parts from lists of files: CSV, TSV, JSON, Parquet and text."""
