"""The network, its input, its classes and its file."""
