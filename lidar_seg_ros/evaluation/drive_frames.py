"""The scans of a drive in one leveled frame, for animations and recordings."""

from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.evaluation.rendering import LeveledPoints, level_points
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.temporal.poses import compute_leveled_to_cloud, invert_pose


class DriveFrame(NamedTuple):
    time_s: float  # since the first scan
    scan: LeveledPoints
    colour_indices: UInt8Array  # (V,)
    pose: FloatArray  # (4, 4), from the frame of `scan` to the world frame
    sensor_height: float  # meters


class WorldFrame:
    """The leveled frame of a drive's first scan: z is up, and coordinates stay small enough for float32."""

    def __init__(self) -> None:
        self.fixed_to_world: FloatArray = np.eye(4)  # from the frame that the scans' poses transform to
        self._start_time_ns: int | None = None

    def make_drive_frame(
        self, time_ns: int, points: FloatArray, colour_indices: UInt8Array, ground: GroundPlane, pose: FloatArray
    ) -> DriveFrame:
        """Convert the next scan: (N, 3) `points`, (N,) `colour_indices` and the (4, 4) `pose` of its frame."""
        leveled_to_fixed = pose @ compute_leveled_to_cloud(ground)
        if self._start_time_ns is None:
            self._start_time_ns = time_ns
            self.fixed_to_world = invert_pose(leveled_to_fixed)
        scan = level_points(points, ground)
        return DriveFrame(
            (time_ns - self._start_time_ns) / 1e9,
            scan,
            colour_indices.take(scan.valid_indices),
            self.fixed_to_world @ leveled_to_fixed,
            ground.height,
        )
