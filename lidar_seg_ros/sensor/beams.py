"""Beam detection: the beam that produced each point of a scan, and each beam's elevation."""

from dataclasses import dataclass

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.jit import get_chunk_bounds, get_thread_count, jit_serial, jit_tasks, take_rows
from lidar_seg_ros.sensor.angles import compute_azimuth_bins, compute_elevations
from lidar_seg_ros.sensor.layouts import MAX_BEAMS

# The maximum vertical distance of an inlier from its beam's cone. The lasers of an HDL-64E are up to 0.2 m from its
# origin; the offset of a vehicle frame or a second sensor is much larger.
_CONE_INLIER_THRESHOLD_M = 0.3
_MIN_CONE_INLIER_FRACTION = 0.95
# In a small room any point is within that distance of some cone, so the angle is limited too.
_MAX_MEDIAN_RESIDUAL_SPACINGS = 1.5  # in mean beam spacings; KITTI's scans reach 0.9
_RESIDUAL_SAMPLE_SIZE = 512

# The elevation histogram, in which a band (a run of occupied bins) is a beam.
_SAMPLE_STRIDE = 7  # coprime with the usual beam counts, so that the sample contains every beam
_MAX_UNSAMPLED_POINTS = 20_000
_MIN_SAMPLE_RANGE_M = 4.0  # at shorter range, the offset between a laser and the origin widens the bands
_BIN_WIDTH_DEG = 0.02  # the smallest beam spacing of any known sensor is 0.11 degrees
_BIN_COUNT = round(180 / _BIN_WIDTH_DEG) + 1
_MIN_BIN_FRACTION = 0.02  # of the largest bin's point count, for a bin to be occupied
_MIN_IN_BAND_FRACTION = 0.9  # of the sample
_MAX_BAND_WIDTH_BINS = 25
_MIN_MEAN_POINTS_PER_BAND = 10
_MIN_CONCURRENT_FRACTION = 0.75  # of the bands, which must all occur in one 1-degree azimuth bin

# Rings from point order.
_MIN_ORDERED_RINGS = 4  # fewer pass the tests by chance
_MAX_DRIFT_STEPS = 0.25  # a beam's change of elevation over one revolution, relative to the step to the next beam


@dataclass(frozen=True)
class Beams:
    elevations: FloatArray  # (B,) degrees, ascending
    point_to_beam: IntArray  # (N,) indices into `elevations`


def find_beams(points: FloatArray, ring: IntArray | None = None, min_beam_count: int = 2) -> Beams | None:
    """Detect the beams of (N, 3) float32 valid returns, N >= 1.

    Returns None unless the points lie on at least `min_beam_count` cones about the origin, which excludes merged,
    solid-state, tilted and vehicle-frame clouds. `ring`, (N,), only groups the points: its numbers may ascend,
    descend, have gaps or follow the firing order.
    """
    if ring is not None and 0 <= ring.min() < (max_ring := ring.max()) < MAX_BEAMS:
        if max_ring + 1 < min_beam_count:
            return None
        if beams := _fit_cones(points, ring.astype(np.int32, copy=False), min_beam_count):
            return beams
    # Point order comes last: it is exact only for KITTI, on which the elevation histogram always fails.
    for find_rings in (_find_rings_by_elevation, _find_rings_by_order):
        ring = find_rings(points, min_beam_count)
        if ring is not None and (beams := _fit_cones(points, ring, min_beam_count)):
            return beams
    return None


def _fit_cones(points: FloatArray, ring: IntArray, min_beam_count: int) -> Beams | None:
    """Fit one cone to each ring. Returns None if there are too few rings or inliers."""
    slopes, inlier_count = _fit_cone_slopes(points, ring)
    nonempty_rings = np.flatnonzero(np.isfinite(slopes))
    if len(nonempty_rings) < min_beam_count or inlier_count < _MIN_CONE_INLIER_FRACTION * len(points):
        return None
    sorted_rings = nonempty_rings[np.argsort(slopes[nonempty_rings])]
    ring_to_beam = np.zeros(len(slopes), np.int32)
    ring_to_beam[sorted_rings] = np.arange(len(sorted_rings))
    elevations = np.degrees(np.arctan(slopes[sorted_rings]))
    sample = slice(None, None, len(points) // _RESIDUAL_SAMPLE_SIZE | 1)  # an odd stride visits every beam
    residuals = abs(compute_elevations(points[sample].copy()) - elevations[ring_to_beam[ring[sample]]])
    inlier_mask = residuals * (len(elevations) - 1) <= _MAX_MEDIAN_RESIDUAL_SPACINGS * np.ptp(elevations)
    if 2 * np.count_nonzero(inlier_mask) < len(residuals):
        return None
    return Beams(elevations, take_rows(ring_to_beam, ring))


def _fit_cone_slopes(points: FloatArray, ring: IntArray) -> tuple[FloatArray, int]:
    """Return the (MAX_BEAMS,) least-squares slopes of z over radius, NaN for an empty ring, and the inlier count."""
    sums = np.zeros((get_thread_count(), 2, MAX_BEAMS))
    radii = np.empty(len(points), np.float32)
    _sum_cone_products(len(sums), points, ring, radii, sums)
    with np.errstate(invalid="ignore", divide="ignore"):
        slopes = np.divide(*sums.sum(axis=0))
    inlier_counts = np.empty(len(sums), np.int64)
    _count_cone_inliers(len(sums), points, ring, radii, slopes, inlier_counts)
    return slopes, int(inlier_counts.sum())


@jit_tasks
def _sum_cone_products(chunk: int, points: FloatArray, ring: IntArray, radii: FloatArray, sums: FloatArray) -> None:
    """Write the horizontal `radii`, and add radius * z and radius ** 2 to `sums[chunk, :, ring]`."""
    start, stop = get_chunk_bounds(len(points), chunk, len(sums))
    for i in range(np.uint64(start), np.uint64(stop)):
        radii[i] = np.sqrt(points[i, 0] * points[i, 0] + points[i, 1] * points[i, 1])
        sums[chunk, 0, np.uint32(ring[i])] += radii[i] * points[i, 2]
        sums[chunk, 1, np.uint32(ring[i])] += radii[i] * radii[i]


@jit_tasks
def _count_cone_inliers(
    chunk: int, points: FloatArray, ring: IntArray, radii: FloatArray, slopes: FloatArray, inlier_counts: IntArray
) -> None:
    start, stop = get_chunk_bounds(len(points), chunk, len(inlier_counts))
    inlier_count = 0
    for i in range(np.uint64(start), np.uint64(stop)):
        inlier_count += abs(points[i, 2] - slopes[np.uint32(ring[i])] * radii[i]) < _CONE_INLIER_THRESHOLD_M
    inlier_counts[chunk] = inlier_count


def _find_rings_by_elevation(points: FloatArray, min_beam_count: int) -> IntArray | None:
    """Return (N,) rings if the elevation histogram consists of narrow bands with almost empty gaps."""
    sample = _sample_far_points(points)
    histogram = np.bincount(_compute_elevation_bins(sample), minlength=_BIN_COUNT)
    occupied_bins = np.flatnonzero(histogram >= max(2, _MIN_BIN_FRACTION * histogram.max()))
    if len(occupied_bins) == 0 or histogram[occupied_bins].sum() < _MIN_IN_BAND_FRACTION * len(sample):
        return None
    gap_indices = np.flatnonzero(np.diff(occupied_bins) > 2)
    band_count = len(gap_indices) + 1
    if not min_beam_count <= band_count <= min(MAX_BEAMS, len(sample) / _MIN_MEAN_POINTS_PER_BAND):
        return None
    first_bins = occupied_bins[np.r_[0, gap_indices + 1]]
    last_bins = occupied_bins[np.r_[gap_indices, -1]]
    if (last_bins - first_bins).max() > _MAX_BAND_WIDTH_BINS:
        return None
    boundaries = (last_bins[:-1] + first_bins[1:]) / 2
    ring = np.searchsorted(boundaries, np.arange(_BIN_COUNT)).astype(np.int32).take(_compute_elevation_bins(points))
    # Beams fire concurrently. Bands at disjoint azimuths are one beam that motion compensation has split.
    occupancy = np.zeros(360 * band_count, np.bool_)
    occupancy[compute_azimuth_bins(points, 360) * band_count + ring] = True
    return ring if occupancy.reshape(360, -1).sum(axis=1).max() >= _MIN_CONCURRENT_FRACTION * band_count else None


@jit_serial
def _sample_far_points(points: FloatArray) -> FloatArray:
    """Return a strided sample of the points beyond _MIN_SAMPLE_RANGE_M, or beyond the mean range if that is less."""
    stride = _SAMPLE_STRIDE if len(points) > _MAX_UNSAMPLED_POINTS else 1
    sample = np.empty((-(-len(points) // stride), 3), np.float32)
    ranges = np.empty(len(sample), np.float32)
    range_sum = 0.0
    for i in range(len(sample)):
        x, y, z = points[i * stride, 0], points[i * stride, 1], points[i * stride, 2]
        sample[i, 0], sample[i, 1], sample[i, 2] = x, y, z
        ranges[i] = np.sqrt(x * x + y * y + z * z)
        range_sum += ranges[i]
    min_range = min(_MIN_SAMPLE_RANGE_M, range_sum / len(sample))
    far_count = np.uint64(0)
    for i in range(len(sample)):
        sample[far_count, 0], sample[far_count, 1], sample[far_count, 2] = sample[i, 0], sample[i, 1], sample[i, 2]
        far_count += np.uint64(ranges[i] >= min_range)
    return sample[:far_count]


def _compute_elevation_bins(points: FloatArray) -> IntArray:
    return ((compute_elevations(points) + 90) / _BIN_WIDTH_DEG + 0.5).astype(np.intp)


def _find_rings_by_order(points: FloatArray, min_beam_count: int) -> IntArray | None:
    """Return (N,) rings for KITTI's point order: laser by laser, each counterclockwise from the x axis."""
    is_right = points[:, 1] < 0
    crossings = np.flatnonzero(is_right[:-1] & ~is_right[1:])
    ring_ends = crossings[
        points[crossings, 0] * points[crossings + 1, 1] > points[crossings, 1] * points[crossings + 1, 0]
    ]
    ring_count = len(ring_ends) + 1
    if not max(min_beam_count, _MIN_ORDERED_RINGS) <= ring_count <= MAX_BEAMS:
        return None
    # A beam ends its revolution at the elevation where it began. A spiral ends it where the next one begins.
    first_elevations = compute_elevations(points[np.r_[0, ring_ends + 1]])
    last_elevations = compute_elevations(points[np.r_[ring_ends, -1]])
    drifts = abs(last_elevations - first_elevations)[:-1]
    steps = abs(last_elevations[:-1] - first_elevations[1:])
    point_counts = np.diff(ring_ends, prepend=-1, append=len(points) - 1)
    if np.average(drifts < _MAX_DRIFT_STEPS * steps, weights=point_counts[:-1]) < 0.5:
        return None
    return np.repeat(np.arange(ring_count, dtype=np.int32), point_counts)
