"""Input clouds for the benchmarks."""

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from lidar_seg_ros.io.scan_source import open_scan_source


def read_last_cloud(path):
    """Return the last cloud of a bag or of scan files, or the cloud of an A2D2 .npz file."""
    if path.suffix == ".npz":
        return make_cloud(np.load(path)["points"])
    source = open_scan_source(path)
    (scan,) = source.read([len(source) - 1])
    return scan.cloud


def make_cloud(points):
    """Convert (N, 3) `points` to a (1, N) cloud with the fields x, y and z."""
    return unstructured_to_structured(np.ascontiguousarray(points, np.float32), names=list("xyz"))[None]
