"""Cameras that frame leveled points, and the rasterization of points."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array

BACKGROUND_COLOUR = (16, 17, 22)
MIN_VIEW_RADIUS_M = 1.0
_WIDE_FOCAL_LENGTH = 0.75  # in image widths
_LONG_FOCAL_LENGTH = 2.5  # for a whole cloud, whose far half a wide lens would shrink
_FILL_FRACTION = 0.96  # of the image, for the framed points
_NEAR_PLANE_M = 0.1
_TOP_VIEW_AXES = np.array([[0.0, -1, 0], [-1, 0, 0], [0, 0, -1]])  # +x is up in the image
_OBLIQUE_POSITION = np.array([-0.95, -0.3, 0.55])  # behind and above the origin, in view radii
_EMPTY_KEY = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class Camera:
    size: tuple[int, int]  # width and height in pixels
    axes: FloatArray  # (3, 3); the rows are the directions right, down and forward
    position: FloatArray  # (3,) meters
    pixels_per_meter: float | None = None  # of an orthographic camera; None for a perspective one
    focal_length: float = _WIDE_FOCAL_LENGTH  # of a perspective camera, in image widths

    @classmethod
    def look_at_origin(cls, size: tuple[int, int], view_radius: float) -> "Camera":
        """Return a perspective camera about `view_radius` meters behind and above the origin."""
        forward = -_OBLIQUE_POSITION / np.linalg.norm(_OBLIQUE_POSITION)
        right = np.cross(forward, [0, 0, 1])
        right /= np.linalg.norm(right)
        return cls(size, np.stack([right, np.cross(forward, right), forward]), _OBLIQUE_POSITION * view_radius)

    @classmethod
    def fit_perspective(cls, size: tuple[int, int], points: FloatArray) -> "Camera":
        """Return the closest camera with the orientation of `look_at_origin` that sees all (N, 3) `points`, N >= 1."""
        axes = cls.look_at_origin(size, 1).axes
        *offsets, depth = axes.astype(np.float32) @ points.T
        centers = []
        distances = [MIN_VIEW_RADIUS_M - float(depth.min())]
        for offset, length_px in zip(offsets, size, strict=True):
            slope = _FILL_FRACTION * length_px / 2 / (_LONG_FOCAL_LENGTH * size[0])
            upper_bound = float((offset - slope * depth).max())
            lower_bound = float((offset + slope * depth).min())
            centers.append((upper_bound + lower_bound) / 2)
            distances.append((upper_bound - lower_bound) / (2 * slope))
        return cls(size, axes, np.array([*centers, -max(distances)]) @ axes, focal_length=_LONG_FOCAL_LENGTH)

    @classmethod
    def fit_top_view(cls, side_px: int, points: FloatArray) -> "Camera":
        """Return the square orthographic camera that looks down on all (N, 3) `points`, N >= 1."""
        bounds = np.array([(column.min(), column.max()) for column in points.T], np.float64)
        side_m = max(np.ptp(bounds[:2], axis=1).max(), 2 * MIN_VIEW_RADIUS_M)
        position = np.array([*bounds[:2].mean(axis=1), bounds[2, 1] + 1])
        return cls((side_px, side_px), _TOP_VIEW_AXES, position, _FILL_FRACTION * side_px / side_m)

    def render_points(self, points: FloatArray, colours: UInt8Array) -> Image.Image:
        """Draw (N, 3) `points` with (N, 3) RGB `colours` as 2 x 2 pixel splats, of which the nearest is visible."""
        width, height = self.size
        x, y, depth = self.axes.astype(np.float32) @ (points - self.position.astype(np.float32)).T.astype(np.float32)
        scale = self.pixels_per_meter or self.focal_length * width / np.maximum(depth, _NEAR_PLANE_M)
        x = x * scale + (width - 1) / 2
        y = y * scale + (height - 1) / 2
        indices = np.flatnonzero((x >= 0) & (x < width) & (y >= 0) & (y < height) & (depth > _NEAR_PLANE_M))

        # A positive float's bits sort as its value does, so the minimum key holds the index of the nearest point.
        keys = depth.take(indices).view(np.uint32).astype(np.uint64) << np.uint64(32) | indices.astype(np.uint64)
        z_buffer = np.full((height, width), _EMPTY_KEY, np.uint64)
        np.minimum.at(z_buffer.reshape(-1), y.take(indices).astype(int) * width + x.take(indices).astype(int), keys)
        z_buffer[1:] = np.minimum(z_buffer[1:], z_buffer[:-1])
        z_buffer[:, 1:] = np.minimum(z_buffer[:, 1:], z_buffer[:, :-1])
        pixel_indices = np.flatnonzero(z_buffer != _EMPTY_KEY)
        pixels = np.array(Image.new("RGB", self.size, BACKGROUND_COLOUR))
        pixels.reshape(-1, 3)[pixel_indices] = colours.take(z_buffer.take(pixel_indices).astype(np.uint32), axis=0)
        return Image.fromarray(pixels)
