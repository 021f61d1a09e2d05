"""A segmented scan in the form that the temporal stages share."""

from dataclasses import dataclass

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.common.jit import take_rows
from lidar_seg_ros.inference.prediction import ScanPrediction
from lidar_seg_ros.temporal.fusion import VoxelCloud
from lidar_seg_ros.temporal.motion import Velocity
from lidar_seg_ros.temporal.poses import compute_leveled_to_cloud


@dataclass(frozen=True)
class LeveledScan:
    """The K network points and V voxels of a scan, in its leveled frame: the ground is z = 0, below the sensor."""

    points: FloatArray  # (K, 3) float32
    times_s: FloatArray | None  # (K,) float32, relative to the instant that the scan's pose refers to
    voxels: VoxelCloud
    voxel_roles: UInt8Array  # (V,)
    origin: FloatArray  # (3,) the sensor's position in the cloud's frame
    sensor_height: float  # meters
    leveled_to_cloud: FloatArray  # (4, 4)

    @classmethod
    def from_prediction(
        cls, prediction: ScanPrediction, times_s: FloatArray | None, role_table: UInt8Array
    ) -> "LeveledScan":
        """`times_s` has one value for each input point."""
        scan = prediction.scan
        ground = scan.ground
        points = scan.network_points if scan.intensity is None else ground.level_points(scan.network_points)
        if times_s is not None:
            times_s = times_s.take(scan.valid_indices)
            if scan.match is not None:
                times_s = times_s.take(np.concatenate([scan.match.kept, prediction.isolated_indices]))
        voxels = VoxelCloud.from_points(points, prediction.voxels)
        voxel_roles = take_rows(role_table, prediction.voxels.labels)
        return cls(points, times_s, voxels, voxel_roles, ground.origin, ground.height, compute_leveled_to_cloud(ground))

    def deskew_points(self, velocity: Velocity | None) -> FloatArray:
        """Return the (K, 3) points without the distortion by `velocity`, which is in the cloud's axes."""
        return self._deskew(self.points, self.times_s, velocity)

    def deskew_voxels(self, velocity: Velocity | None) -> VoxelCloud:
        times_s = None if self.times_s is None else self.times_s.take(self.voxels.point_indices)
        return self.voxels._replace(centroids=self._deskew(self.voxels.centroids, times_s, velocity))

    def _deskew(self, points: FloatArray, times_s: FloatArray | None, velocity: Velocity | None) -> FloatArray:
        if times_s is None or velocity is None:
            return points
        sensor_position = np.array([0.0, 0.0, self.sensor_height])
        return velocity.rotate(self.leveled_to_cloud[:3, :3].T).deskew(points, times_s, sensor_position)
