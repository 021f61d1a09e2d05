"""RANSAC kernels. Points are (3, C) float32 coordinates; a plane is a unit normal n and d, with n . p + d = 0."""

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.jit import jit_serial

INLIER_THRESHOLD_M = 0.2
_IRLS_ITERATIONS = 8
_SLOPE_REGULARIZATION = 1.0  # levels the plane along a direction that the points do not span
_WEIGHT_STEPS = 4096  # integer weights let the sums vectorize


@jit_serial
def sample_planes(coordinates: FloatArray, weights: FloatArray, samples: FloatArray) -> FloatArray:
    """Return (T, 4) float32 planes with nonnegative n_z, each through three points drawn in proportion to `weights`.

    `samples` is (T, 3), uniform in [0, 1), and C >= 1. Every fourth plane, and any through collinear points, is the
    horizontal one through the first point.
    """
    xs, ys, zs = coordinates[0], coordinates[1], coordinates[2]
    planes = np.empty((len(samples), 4), np.float32)
    cumulative_weights = np.cumsum(weights)
    for trial in range(len(samples)):
        p = np.searchsorted(cumulative_weights, samples[trial, 0] * cumulative_weights[-1])
        q = np.searchsorted(cumulative_weights, samples[trial, 1] * cumulative_weights[-1])
        r = np.searchsorted(cumulative_weights, samples[trial, 2] * cumulative_weights[-1])
        u = (xs[q] - xs[p], ys[q] - ys[p], zs[q] - zs[p])
        v = (xs[r] - xs[p], ys[r] - ys[p], zs[r] - zs[p])
        x, y, z = u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]
        norm = np.copysign(np.sqrt(x * x + y * y + z * z), z)
        x, y, z = (x / norm, y / norm, z / norm) if trial % 4 and abs(norm) > 1e-3 else (0.0, 0.0, 1.0)
        planes[trial, 0], planes[trial, 1], planes[trial, 2] = x, y, z
        planes[trial, 3] = -(x * xs[p] + y * ys[p] + z * zs[p])
    return planes


@jit_serial
def score_planes(
    coordinates: FloatArray, inlier_weights: FloatArray, outlier_weights: FloatArray, planes: FloatArray
) -> FloatArray:
    """Return (3, T): the weight of the points on, clearly below and clearly above each of (T, 4) float32 `planes`."""
    xs, ys, zs = coordinates[0], coordinates[1], coordinates[2]
    inlier_steps = np.empty(len(xs), np.int32)
    outlier_steps = np.empty(len(xs), np.int32)
    for i in range(len(xs)):
        inlier_steps[i], outlier_steps[i] = inlier_weights[i] * _WEIGHT_STEPS, outlier_weights[i] * _WEIGHT_STEPS
    threshold = np.float32(INLIER_THRESHOLD_M)
    sums = np.empty((3, len(planes)))
    for trial in range(len(planes)):
        x, y, z, offset = planes[trial, 0], planes[trial, 1], planes[trial, 2], planes[trial, 3]
        on = below = above = np.int32(0)
        for i in range(len(xs)):
            distance = x * xs[i] + y * ys[i] + z * zs[i] + offset
            on = np.int32(on + inlier_steps[i] * (abs(distance) < threshold))
            below = np.int32(below + outlier_steps[i] * (distance < -threshold - threshold))
            above = np.int32(above + outlier_steps[i] * (distance > threshold + threshold))
        sums[0, trial], sums[1, trial], sums[2, trial] = (
            on / _WEIGHT_STEPS,
            below / _WEIGHT_STEPS,
            above / _WEIGHT_STEPS,
        )
    return sums


@jit_serial
def refine_plane(coordinates: FloatArray, weights: FloatArray, plane: FloatArray, cutoff: float) -> FloatArray:
    """Refine a nonvertical `plane` by iteratively reweighted least squares; Tukey's weight is 0 at `cutoff` meters."""
    xs, ys, zs = coordinates[0], coordinates[1], coordinates[2]
    a, b, c = -plane[0] / plane[2], -plane[1] / plane[2], -plane[3] / plane[2]  # z = a x + b y + c
    for _ in range(_IRLS_ITERATIONS):
        inverse_squared_cutoff = 1 / (cutoff**2 * (1 + a * a + b * b))
        sum_xx = sum_yy = _SLOPE_REGULARIZATION
        sum_xr, sum_yr = -a * _SLOPE_REGULARIZATION, -b * _SLOPE_REGULARIZATION
        sum_weights = 1e-6
        sum_xy = sum_x = sum_y = sum_r = 0.0
        for i in range(len(xs)):
            x, y = xs[i], ys[i]
            residual = zs[i] - (a * x + b * y + c)
            weight = weights[i] * max(1 - residual * residual * inverse_squared_cutoff, 0) ** 2
            sum_xx += weight * x * x
            sum_yy += weight * y * y
            sum_xy += weight * x * y
            sum_x += weight * x
            sum_y += weight * y
            sum_weights += weight
            sum_xr += weight * x * residual
            sum_yr += weight * y * residual
            sum_r += weight * residual
        # Centering on the weighted mean reduces the normal equations to a 2 x 2 system for the slopes.
        mean_x, mean_y = sum_x / sum_weights, sum_y / sum_weights
        sum_xx -= mean_x * sum_x
        sum_yy -= mean_y * sum_y
        sum_xy -= mean_x * sum_y
        sum_xr -= mean_x * sum_r
        sum_yr -= mean_y * sum_r
        determinant = sum_xx * sum_yy - sum_xy * sum_xy
        delta_a = (sum_xr * sum_yy - sum_yr * sum_xy) / determinant
        delta_b = (sum_yr * sum_xx - sum_xr * sum_xy) / determinant
        a, b, c = a + delta_a, b + delta_b, c + sum_r / sum_weights - delta_a * mean_x - delta_b * mean_y
    scale = 1 / np.sqrt(1 + a * a + b * b)
    return np.array([-a * scale, -b * scale, scale, -c * scale])
