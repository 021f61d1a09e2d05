"""Sparse convolution on the GPU, compiled by Triton for the card that runs it."""
