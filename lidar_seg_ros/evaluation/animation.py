"""A drive as an animated GIF, from a camera that follows the sensor smoothly."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image, ImageDraw, ImageFont

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.evaluation.camera import BACKGROUND_COLOUR, Camera
from lidar_seg_ros.evaluation.colouring import Legend
from lidar_seg_ros.evaluation.drive_frames import DriveFrame
from lidar_seg_ros.evaluation.rendering import TEXT_COLOUR
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.temporal.poses import apply_pose, invert_pose

_VIEW_SIZE = (800, 450)  # pixels
_LEGEND_WIDTH_PX = 130
_LEGEND_ROW_HEIGHT_PX = 20
_TEXT_SHADE_COUNT = 8  # for antialiasing
_MIN_LEGEND_FRACTION = 0.001  # of a scan's points
_POSITION_TIME_CONSTANT_S = 0.25
_HEADING_TIME_CONSTANT_S = 1.0
_DEFAULT_FRAME_DURATION_S = 0.1
_MIN_FRAME_DURATION_S = 0.02  # browsers slow down shorter frames
_MAX_FRAME_DURATION_S = 2.0


class FollowingCamera:
    """Follows the sensor's position and heading with a low-pass filter. It never rolls, pitches or zooms."""

    def __init__(self, first_frame: DriveFrame, view_radius: float) -> None:
        self._view_radius = view_radius
        self._camera = Camera.look_at_origin(_VIEW_SIZE, view_radius)
        self._position, self._heading = _get_position_and_heading(first_frame.pose)

    def follow_pose(self, pose: FloatArray, period_s: float) -> Camera:
        """Move toward the (4, 4) `pose` for `period_s`, and return the camera in the frame that has this pose."""
        position, heading = _get_position_and_heading(pose)
        if np.linalg.norm(position - self._position) > self._view_radius:
            period_s = math.inf  # a cut
        self._position += -math.expm1(-period_s / _POSITION_TIME_CONSTANT_S) * (position - self._position)
        turn_rad = math.remainder(heading - self._heading, math.tau)
        self._heading += -math.expm1(-period_s / _HEADING_TIME_CONSTANT_S) * turn_rad
        cos, sin = math.cos(self._heading), math.sin(self._heading)
        rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        return replace(
            self._camera,
            axes=self._camera.axes @ rotation.T @ pose[:3, :3],
            position=apply_pose(invert_pose(pose), self._position + rotation @ self._camera.position),
        )


def write_animation(frames: Iterable[DriveFrame], legend: Legend, path: Path, radius: float | None = None) -> int:
    """Write a looping GIF at the recorded rate, and return its frame count.

    `radius` is the camera's distance in meters; by default it follows from the extent of the first scan.
    """
    palette = _make_palette_image(legend)
    listed_indices: list[int] = []  # in order of first appearance, so that no row of the legend moves
    frame_count = 0
    previous_time_s = -_DEFAULT_FRAME_DURATION_S
    # Frames are encoded one at a time: Image.save would keep all of them in memory.
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for frame in frames:
            if not frame_count:
                following_camera = FollowingCamera(frame, radius or frame.scan.view_radius)
            period_s = float(np.clip(frame.time_s - previous_time_s, _MIN_FRAME_DURATION_S, _MAX_FRAME_DURATION_S))
            previous_time_s = frame.time_s
            point_counts = np.bincount(frame.colour_indices)
            visible_indices = np.flatnonzero(point_counts > _MIN_LEGEND_FRACTION * point_counts.sum()).tolist()
            listed_indices += [index for index in visible_indices if index not in listed_indices]

            image = Image.new("RGB", (_VIEW_SIZE[0] + _LEGEND_WIDTH_PX, _VIEW_SIZE[1]), BACKGROUND_COLOUR)
            colours = legend.palette.take(frame.colour_indices, axis=0)
            image.paste(following_camera.follow_pose(frame.pose, period_s).render_points(frame.scan.points, colours))
            _draw_legend(image, legend, listed_indices)
            image = image.quantize(palette=palette, dither=Image.Dither.NONE)
            if not frame_count:
                file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
            file.writelines(GifImagePlugin.getdata(image, duration=10 * round(100 * period_s)))
            frame_count += 1
        file.write(b";")  # the trailer
    return frame_count


def _get_position_and_heading(pose: FloatArray) -> tuple[FloatArray, float]:
    return pose[:3, 3].copy(), math.atan2(pose[1, 0], pose[0, 0])


def _make_palette_image(legend: Legend) -> Image.Image:
    shades = np.linspace(BACKGROUND_COLOUR, TEXT_COLOUR, _TEXT_SHADE_COUNT).astype(np.uint8)
    colours: UInt8Array = np.concatenate([shades, legend.palette])[:256]
    image = Image.new("P", (1, 1))
    image.putpalette(colours.tobytes())
    return image


def _draw_legend(image: Image.Image, legend: Legend, indices: list[int]) -> None:
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(14)
    x = _VIEW_SIZE[0] + 10
    for row, index in enumerate(indices):
        y = 8 + _LEGEND_ROW_HEIGHT_PX * row
        canvas.rectangle((x, y + 2, x + 12, y + 14), legend.colours[index])
        canvas.text((x + 20, y), legend.names[index], TEXT_COLOUR, font)
