"""Labels for every pixel: masks and surface normals."""
