"""Beam matching: select the points of a scan that a sensor with another beam layout would have measured."""

from dataclasses import dataclass

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import get_chunk_bounds, get_thread_count, jit_inline, jit_serial, jit_tasks, take_rows
from lidar_seg_ros.sensor.angles import compute_azimuth_bins, compute_elevations
from lidar_seg_ros.sensor.beams import Beams
from lidar_seg_ros.sensor.layouts import BeamLayout

BEAM_HALF_WIDTH_DEG = 0.15  # the elevation tolerance for scans without detectable beams
_SENTINEL = np.iinfo(np.int64).max
_INDEX_MASK = 0xFFFFFFFF  # extracts the index from a sort key
_BLOCK_SIZE = 1024


@dataclass(frozen=True)
class BeamMatch:
    """The K of a scan's N points that lie on the rays of a target layout."""

    kept: IntArray  # (K,) ascending indices into the scan
    missing: FloatArray  # elevations of the target beams that the scan cannot supply, in degrees
    image: IntArray  # (supplied beams, columns) int32 range image of indices into `kept`; -1 for an empty pixel
    rows: IntArray  # (N,) each point's nearest image row
    columns: IntArray  # (N,) each point's nearest image column

    def find_nearest_kept(self, points: FloatArray, max_distance: float) -> IntArray:
        """Return (N,) uint32 indices into `kept`: for each point, the nearest kept point in the surrounding pixels.

        The index is len(kept) if there is none within `max_distance` meters.
        """
        kept_points = take_rows(points, np.append(self.kept, 0))
        kept_points[-1] = np.inf
        padded_image = np.full((len(self.image) + 2, self.image.shape[1] + 4), len(self.kept), np.uint32)
        np.minimum(self.image.view(np.uint32), len(self.kept), out=padded_image[1:-1, 2:-2])
        # The azimuth wraps around.
        padded_image[:, :2], padded_image[:, -2:] = padded_image[:, -4:-2], padded_image[:, 2:4]
        nearest_indices = np.empty(len(points), np.uint32)
        chunk_count = get_thread_count()
        pixels = self.rows, self.columns
        _search_range_image(
            chunk_count, chunk_count, points, kept_points, padded_image, *pixels, max_distance, nearest_indices
        )
        return nearest_indices


def match_beams(points: FloatArray, beams: Beams | None, target: BeamLayout) -> BeamMatch:
    """Select a source beam for each beam of `target` by elevation, and keep the nearest return on each ray.

    `points` is (N, 3) float32. If `beams` is None, the candidates are the points within BEAM_HALF_WIDTH_DEG of the
    target's cones about the origin.
    """
    elevations = compute_elevations(points) if beams is None else beams.elevations
    target_indices = _find_nearest_indices(target.elevations, elevations)
    errors_deg = abs(target.elevations.take(target_indices) - elevations)
    if beams is None:
        selected_mask = errors_deg <= BEAM_HALF_WIDTH_DEG
    else:
        # Matched beams are mutual nearest neighbors. The source covers half a beam spacing beyond its outer beams.
        margin_deg = np.median(np.diff(elevations)) / 2
        is_covered = (elevations[0] - margin_deg <= target.elevations) & (
            target.elevations <= elevations[-1] + margin_deg
        )
        is_mutual = _find_nearest_indices(elevations, target.elevations)[target_indices] == np.arange(len(elevations))
        max_errors_deg = np.gradient(target.elevations)[target_indices] / 2
        selected_mask = is_mutual & is_covered[target_indices] & (errors_deg <= max_errors_deg)
    supplied_mask = np.bincount(target_indices[selected_mask], minlength=len(target.elevations)) > 0
    rows = _find_nearest_indices(target.elevations[supplied_mask], elevations)
    if beams is not None:
        rows = take_rows(rows, beams.point_to_beam)
        selected_mask = take_rows(selected_mask, beams.point_to_beam)
    columns = compute_azimuth_bins(points, target.columns)
    image = np.empty((supplied_mask.sum(), target.columns), np.int32)
    kept = _fill_range_image(points, selected_mask, rows, columns, image)
    return BeamMatch(kept, target.elevations[~supplied_mask], image, rows, columns)


def check_beam_match(kept_count: int, target: BeamLayout) -> None:
    """Raise InputError if matching to `target` kept no point."""
    if kept_count == 0:
        raise InputError(f"no point of the scan lies on a beam of layout {target.name}")


def decimate_layout(beams: Beams | None, max_beam_count: int, min_spacing_deg: float) -> BeamLayout | None:
    """Return a subset of `beams` that is at least `min_spacing_deg` apart.

    Returns None if there are at most `max_beam_count` beams, or if the subset would be all beams or only one.
    """
    if beams is None or len(beams.elevations) <= max_beam_count:
        return None
    selected = [beams.elevations[0]]
    for elevation in beams.elevations[1:]:
        if elevation - selected[-1] >= min_spacing_deg:
            selected.append(elevation)
    return BeamLayout("auto", np.array(selected)) if 1 < len(selected) < len(beams.elevations) else None


@jit_serial
def _find_nearest_indices(sorted_values: FloatArray, queries: FloatArray) -> IntArray:
    """Return for each query the int32 index of the nearest of the ascending `sorted_values`."""
    # Counting the midpoints below each query vectorizes, and is faster than a binary search at these beam counts.
    indices = np.zeros(len(queries), np.int32)
    for start in range(0, len(queries), _BLOCK_SIZE):
        block_queries = queries[start : start + _BLOCK_SIZE]
        block_indices = indices[start : start + _BLOCK_SIZE]
        for i in range(len(sorted_values) - 1):
            midpoint = (sorted_values[i] + sorted_values[i + 1]) / 2
            for j in range(len(block_queries)):
                block_indices[j] += np.int32(block_queries[j] > midpoint)
    return indices


@jit_inline
def _pack_sort_key(x: np.float32, y: np.float32, z: np.float32, index: int) -> int:
    """Pack (squared length << 32) | index, so that a branchless min() also yields the argmin."""
    return int(np.int64(np.float32(x * x + y * y + z * z).view(np.int32)) << 32 | np.int64(index))


@jit_serial
def _fill_range_image(
    points: FloatArray, selected_mask: BoolArray, rows: IntArray, columns: IntArray, image: IntArray
) -> IntArray:
    """Z-buffer the selected points. Returns the indices of the nearest ones; `image` receives indices into those."""
    width = image.shape[1]
    min_keys = np.empty(image.size, np.int64)
    pixels = image.reshape(-1)
    candidates = np.empty(len(points), np.uint32)
    candidate_count = np.uint64(0)
    for i in range(len(points)):
        candidates[candidate_count] = i
        candidate_count += np.uint64(selected_mask[i])
    min_keys[:] = _SENTINEL
    for i in candidates[:candidate_count]:
        pixel = np.uint64(rows[i] * width + columns[i])
        min_keys[pixel] = min(min_keys[pixel], _pack_sort_key(points[i, 0], points[i, 1], points[i, 2], i))
    kept = np.empty(candidate_count, np.int64)
    kept_count = np.uint64(0)
    pixels[:] = -1
    for i in candidates[:candidate_count]:
        pixel = np.uint64(rows[i] * width + columns[i])
        if min_keys[pixel] & _INDEX_MASK == i:
            kept[kept_count] = i
            pixels[pixel] = kept_count
            kept_count += np.uint64(1)
    return kept[:kept_count]


@jit_tasks
def _search_range_image(
    chunk: int,
    chunk_count: int,
    points: FloatArray,
    kept_points: FloatArray,
    padded_image: IntArray,
    rows: IntArray,
    columns: IntArray,
    max_distance: float,
    nearest_indices: IntArray,
) -> None:
    """Write the index of the nearest kept point in the 3 x 5 pixels around each point.

    `padded_image` has one extra row and two extra columns on each side. Its empty pixels index the last row of
    `kept_points`, which is at infinity. That row is also the result if no point is within `max_distance`.
    """
    max_key = _pack_sort_key(np.float32(max_distance), np.float32(0), np.float32(0), len(kept_points) - 1)
    start, stop = get_chunk_bounds(len(points), chunk, chunk_count)
    for i in range(np.uint64(start), np.uint64(stop)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        min_key = max_key
        row, column = np.uint32(rows[i]), np.uint32(columns[i])
        j = padded_image[row + 1, column + 2]
        if (kept_points[j, 0] == x) & (kept_points[j, 1] == y) & (kept_points[j, 2] == z):
            min_key = j
        else:
            # The padding replaces bounds checks.
            for row_offset in range(3):
                for column_offset in range(5):
                    j = padded_image[np.uint32(row + row_offset), np.uint32(column + column_offset)]
                    key = _pack_sort_key(kept_points[j, 0] - x, kept_points[j, 1] - y, kept_points[j, 2] - z, j)
                    min_key = min(min_key, key)
        nearest_indices[i] = min_key & _INDEX_MASK
