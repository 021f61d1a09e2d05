"""State across scans: odometry, sweep accumulation, label fusion and the semantic map."""
