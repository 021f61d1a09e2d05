"""Rendering of one labeled scan: a perspective view, a top view and a legend."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lidar_seg_ros.common.arrays import FloatArray, IntArray, UInt8Array
from lidar_seg_ros.evaluation.camera import BACKGROUND_COLOUR, MIN_VIEW_RADIUS_M, Camera
from lidar_seg_ros.evaluation.colouring import Legend
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.preprocessing.preprocessor import PreprocessingConfig, Preprocessor

logger = logging.getLogger(__name__)

PERSPECTIVE_SIZE = (1040, 720)  # pixels
TOP_VIEW_SIDE_PX = 720
TEXT_COLOUR = (225, 225, 225)
_LEGEND_WIDTH_PX = 230
_MAX_LEGEND_ROW_COUNT = 24
_SEPARATOR_COLOUR = (48, 50, 58)
_OUTLIER_PERCENTILE = 99.9
_OUTLIER_FACTOR = 4.0  # times the distance at _OUTLIER_PERCENTILE
_MAX_FIT_RADIUS_M = 200.0
_SAMPLE_SIZE = 20_000  # points
# Only fits the ground. Without beam matching, only min_range has an effect.
_PREPROCESSOR = Preprocessor(PreprocessingConfig(min_range=0, voxel_size=1, most_beams=2, closest_beam_gap=1))


class LeveledPoints(NamedTuple):
    valid_indices: IntArray  # (V,) into the input, V >= 1
    points: FloatArray  # (V, 3) float32, with the ground at z = 0 and the sensor on the z axis

    @property
    def view_radius(self) -> float:
        """Half the side of the square around the sensor that contains 95% of the points, in meters."""
        return max(float(np.percentile(abs(_sample_points(self.points)[:, :2]).max(axis=1), 95)), MIN_VIEW_RADIUS_M)


def level_points(points: FloatArray, ground: GroundPlane) -> LeveledPoints:
    """Level the finite, nonzero ones of the (N, 3) `points` of a scan that has `ground`."""
    x, y, z = points.T
    with np.errstate(over="ignore", invalid="ignore"):
        squared_ranges = x * x + y * y + z * z
    valid_indices = np.flatnonzero((squared_ranges > 0) & (squared_ranges < np.finfo(np.float32).max))
    return LeveledPoints(valid_indices, ground.level_input_points(points.take(valid_indices, axis=0)))


def level_scan(
    points: FloatArray, up: FloatArray | None = None, origin: FloatArray | None = None, log_warnings: bool = False
) -> LeveledPoints | None:
    """Fit the ground of (N, 3) `points` without a model, and level them. Returns None if none is a valid return."""
    scan = _PREPROCESSOR.process_scan(_crop_large_map(points) if origin is None else points, up=up, origin=origin)
    if scan is None:
        return None
    for warning in scan.warnings if log_warnings else ():
        logger.warning(warning)
    return level_points(points, scan.ground)


def select_framed_points(points: FloatArray, radius: float | None = None) -> FloatArray:
    """Return the (N, 3) leveled `points` that a view must contain.

    They are those in a square of `radius` meters around the sensor, or by default all but a few very distant outliers.
    """
    if radius is not None:
        corners = np.array([[-radius, -radius, 0], [radius, radius, 0]], np.float32)
        return np.concatenate([corners, points[(abs(points[:, 0]) <= radius) & (abs(points[:, 1]) <= radius)]])
    x, y, z = (points - np.median(_sample_points(points), axis=0)).T
    distances = np.maximum(np.maximum(abs(x), abs(y)), abs(z))
    max_distance = _OUTLIER_FACTOR * max(float(np.percentile(distances, _OUTLIER_PERCENTILE)), MIN_VIEW_RADIUS_M)
    return points if distances.max() <= max_distance else points[distances <= max_distance]


def draw_scan(
    scan: LeveledPoints, colour_indices: UInt8Array, legend: Legend, path: Path, radius: float | None = None
) -> None:
    """Write a PNG. `colour_indices` is (N,), for the input points. See `select_framed_points` for `radius`."""
    colour_indices = colour_indices.take(scan.valid_indices)
    colours = legend.palette.take(colour_indices, axis=0)
    framed_points = select_framed_points(scan.points, radius)
    top_camera = Camera.fit_top_view(TOP_VIEW_SIDE_PX, framed_points)
    if radius is None:
        perspective_camera = Camera.fit_perspective(PERSPECTIVE_SIZE, framed_points)
    else:
        perspective_camera = Camera.look_at_origin(PERSPECTIVE_SIZE, radius)
    perspective_width, height = PERSPECTIVE_SIZE
    legend_x = perspective_width + TOP_VIEW_SIDE_PX

    image = Image.new("RGB", (legend_x + _LEGEND_WIDTH_PX, height), BACKGROUND_COLOUR)
    image.paste(perspective_camera.render_points(scan.points, colours), (0, 0))
    image.paste(top_camera.render_points(scan.points, colours), (perspective_width, 0))
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(16)
    for separator_x in (perspective_width, legend_x):
        canvas.rectangle((separator_x - 2, 0, separator_x + 2, height), _SEPARATOR_COLOUR)
    point_counts = np.bincount(colour_indices)
    frequent_indices = np.argsort(-point_counts, kind="stable")[:_MAX_LEGEND_ROW_COUNT]
    for row, index in enumerate(sorted(frequent_indices[point_counts[frequent_indices] > 0].tolist())):
        row_y = 16 + 28 * row
        canvas.rectangle((legend_x + 16, row_y, legend_x + 34, row_y + 18), legend.colours[index])
        canvas.text((legend_x + 44, row_y), legend.names[index], TEXT_COLOUR, font)
        canvas.text((image.width - 12, row_y), f"{point_counts[index]:,}", TEXT_COLOUR, font, anchor="ra")
    assert top_camera.pixels_per_meter is not None
    side_m = TOP_VIEW_SIDE_PX / top_camera.pixels_per_meter
    canvas.text((legend_x + 16, height - 28), f"top view: {side_m:.0f} m across", TEXT_COLOUR, font)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG")


def _crop_large_map(points: FloatArray) -> FloatArray:
    """Return the central part of (N, 3) `points` if most are too far apart for the ground fit, which expects a scan."""
    sample = _sample_points(points)
    sample = sample[np.isfinite(sample).all(axis=1) & sample.any(axis=1)].astype(np.float64)
    if len(sample) == 0:
        return points
    distances = abs(sample - np.median(sample, axis=0)).max(axis=1)
    if np.median(distances) <= _MAX_FIT_RADIUS_M:
        return points
    cropped: FloatArray = points[abs(points - sample[distances.argmin()]).max(axis=1) <= _MAX_FIT_RADIUS_M]
    return cropped


def _sample_points(points: FloatArray) -> FloatArray:
    if len(points) <= _SAMPLE_SIZE:
        return points
    return points.take(np.random.default_rng(0).integers(len(points), size=_SAMPLE_SIZE), axis=0)
