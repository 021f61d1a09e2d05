"""Sparse convolution on the CPU, compiled by Numba for the host's instruction set."""
