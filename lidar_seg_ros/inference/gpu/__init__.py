"""Voxelization, features and the network as one CUDA graph: static shapes, and no branch on the data."""
