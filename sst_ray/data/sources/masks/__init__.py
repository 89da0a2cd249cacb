"""Lists images with their masks or normals, and finds the masks' classes."""
