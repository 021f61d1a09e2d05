"""Voxel grids, kernel maps and sparse convolution back ends."""
