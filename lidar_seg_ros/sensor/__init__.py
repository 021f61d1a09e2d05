"""Beam layouts of LiDAR sensors, and beam detection in a scan."""
