"""Imports the libraries that can conflict with a system package, and compiles one kernel."""

import laspy  # noqa: F401
import numba
import scipy.spatial.transform  # noqa: F401
import small_gicp  # noqa: F401

import lidar_seg_ros.io.scan_source  # noqa: F401

assert numba.njit(lambda value: value + 1)(1) == 2
