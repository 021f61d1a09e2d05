"""Metrics, reports and rendering."""
