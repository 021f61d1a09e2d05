"""Elevation and azimuth of points, from a polynomial arctangent that the compiler can vectorize."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.jit import jit_serial

# atan(t) / t as a polynomial in t squared, for t <= 1, highest power first. The error is about 1e-6.
_ATAN_FIT = Chebyshev.interpolate(lambda square: np.arctan(np.sqrt(square)) / np.sqrt(square), 6, [0, 1])
_ATAN_COEFFICIENTS = tuple(_ATAN_FIT.convert(kind=Polynomial).coef[::-1].astype(np.float32))


@jit_serial
def compute_elevations(points: FloatArray) -> FloatArray:
    """Return the (N,) float32 elevations of contiguous (N, 3) points, in degrees."""
    coordinates = points.reshape(-1)
    elevations = np.empty(len(points), np.float32)
    for i in range(len(points)):
        x, y, z = coordinates[3 * i], coordinates[3 * i + 1], coordinates[3 * i + 2]
        elevations[i] = _approximate_atan2(z, np.sqrt(x * x + y * y)) * np.float32(180 / math.pi)
    return elevations


@jit_serial
def compute_azimuth_bins(points: FloatArray, bin_count: int) -> IntArray:
    """Return for contiguous (N, 3) points the (N,) int32 index of the nearest of `bin_count` evenly spaced azimuths."""
    coordinates = points.reshape(-1)
    bins = np.empty(len(points), np.int32)
    for i in range(len(points)):
        azimuth = _approximate_atan2(coordinates[3 * i + 1], coordinates[3 * i])
        signed_bin = np.int32(np.floor(azimuth * np.float32(bin_count / math.tau) + np.float32(0.5)))
        bins[i] = signed_bin + bin_count if signed_bin < 0 else signed_bin
    return bins


@jit_serial
def _approximate_atan2(y: np.float32, x: np.float32) -> np.float32:
    """Approximate atan2(y, x), in radians."""
    ratio = min(abs(x), abs(y)) / (max(abs(x), abs(y)) + np.float32(1e-30))
    angle = np.float32(0)
    for i in range(len(_ATAN_COEFFICIENTS)):
        angle = angle * (ratio * ratio) + _ATAN_COEFFICIENTS[i]
    angle *= ratio
    angle = np.float32(math.pi / 2) - angle if abs(y) > abs(x) else angle
    angle = np.float32(math.pi) - angle if x < 0 else angle
    return -angle if y < 0 else angle
