"""What S3 and web servers need beyond their fsspec filesystems, and addresses without their secrets."""
