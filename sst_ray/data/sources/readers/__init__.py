"""Finds the images in archives, Parquet files and torchvision's data sets."""
