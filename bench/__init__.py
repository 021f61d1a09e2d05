"""Benchmarks. Run them on an idle machine; docs/performance.md has the results."""

import lidar_seg_ros  # noqa: F401  # imported before torch, as in the command and the node
