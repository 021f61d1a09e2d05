"""Rewriting of bags, scan files and data sets."""
