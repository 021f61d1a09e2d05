"""LiDAR odometry: voxelized GICP against a local map, with small_gicp."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, UInt8Array
from lidar_seg_ros.common.jit import take_rows
from lidar_seg_ros.temporal.poses import invert_pose, orthonormalize_pose
from lidar_seg_ros.temporal.roles import Role

MIN_STRUCTURE_POINT_COUNT = 50

_MAX_RANGE_M = 80.0
_MAP_VOXEL_SIZE_M = 0.7
_MAP_HORIZON = 20  # a map voxel is dropped after this many scans without a point
_MAX_ITERATIONS = 8
_TRANSLATION_TOLERANCE_M = 0.005
_COARSE_DISTANCES_M = (5.0, 1.5)
_COARSE_NEIGHBOR_COUNT = 10
_MIN_EIGENVALUE_RATIO = 0.004
_MAX_STRIDE = 5  # beyond it, the sample no longer shows the surfaces, so distant voxels are left out instead


class Sampling(NamedTuple):
    structure_count: int
    ground_count: int
    neighbor_count: int  # for the covariances


# A dense scan has little time left. A sparse one needs neighborhoods that span several beams.
DENSE_SAMPLING = Sampling(structure_count=1200, ground_count=250, neighbor_count=6)
SPARSE_SAMPLING = Sampling(structure_count=2000, ground_count=900, neighbor_count=16)


class RegistrationCloud:
    """A sample of the (V, 3) voxel `centroids`, without movable objects and noise."""

    def __init__(self, centroids: FloatArray, roles: UInt8Array, sampling: Sampling) -> None:
        self._neighbor_count = sampling.neighbor_count
        self.structure_points = _sample_points(centroids, roles == Role.STRUCTURE.value, sampling.structure_count)
        self.ground_points = _sample_points(centroids, roles == Role.GROUND.value, sampling.ground_count, 1000)

    @property
    def has_structure(self) -> bool:
        """Whether enough points constrain the motion along the ground."""
        return len(self.structure_points) >= MIN_STRUCTURE_POINT_COUNT

    @cached_property
    def gaussians(self) -> Any:
        """The points with their covariances, as a `small_gicp.PointCloud`."""
        import small_gicp

        cloud = small_gicp.PointCloud(np.concatenate([self.structure_points, self.ground_points], dtype=np.float64))
        small_gicp.estimate_covariances(cloud, small_gicp.KdTree(cloud), self._neighbor_count)
        return cloud


class Registration(NamedTuple):
    pose: FloatArray  # (4, 4), from the cloud to the map
    is_degenerate: bool  # the scene does not constrain some direction, as in a tunnel


class LocalMap:
    """The recent scans in the fixed frame. One thread does all the work, so that poses are deterministic."""

    def __init__(self) -> None:
        self._voxel_map: Any = None
        self._last_scan: tuple[FloatArray, FloatArray] | None = None

    @property
    def is_empty(self) -> bool:
        return self._voxel_map is None

    def add_cloud(self, cloud: RegistrationCloud, pose: FloatArray) -> None:
        import small_gicp

        if self._voxel_map is None:
            self._voxel_map = small_gicp.GaussianVoxelMap(_MAP_VOXEL_SIZE_M)
            self._voxel_map.set_lru(_MAP_HORIZON, _MAP_HORIZON // 4)
        self._voxel_map.insert(cloud.gaussians, pose)
        self._last_scan = cloud.structure_points, pose

    def register_cloud(self, cloud: RegistrationCloud, initial_pose: FloatArray) -> Registration:
        """Refine `initial_pose`, which must be accurate to about half a meter."""
        import small_gicp

        result = small_gicp.align(
            self._voxel_map,
            cloud.gaussians,
            initial_pose,
            max_correspondence_distance=_MAP_VOXEL_SIZE_M,
            max_iterations=_MAX_ITERATIONS,
            translation_epsilon=_TRANSLATION_TOLERANCE_M,
        )
        if not (np.isfinite(result.T_target_source).all() and np.isfinite(result.H).all()):
            return Registration(initial_pose, is_degenerate=True)
        eigenvalues = np.linalg.eigvalsh(result.H[3:, 3:])
        is_degenerate = eigenvalues[0] <= _MIN_EIGENVALUE_RATIO * eigenvalues[2]
        return Registration(orthonormalize_pose(result.T_target_source), bool(is_degenerate))

    def estimate_coarse_pose(self, cloud: RegistrationCloud, initial_pose: FloatArray) -> FloatArray:
        """Align `cloud` with the last one from several meters away.

        The ground is left out: its rings move with the sensor, and so match best without any motion.
        """
        import small_gicp

        assert self._last_scan is not None
        target_points, target_pose = self._last_scan
        target, source = (small_gicp.PointCloud(x.astype(np.float64)) for x in (target_points, cloud.structure_points))
        tree = small_gicp.KdTree(target)
        small_gicp.estimate_covariances(target, tree, _COARSE_NEIGHBOR_COUNT)
        small_gicp.estimate_covariances(source, small_gicp.KdTree(source), _COARSE_NEIGHBOR_COUNT)
        motion = invert_pose(target_pose) @ initial_pose
        for distance in _COARSE_DISTANCES_M:
            motion = small_gicp.align(
                target,
                source,
                tree,
                motion,
                max_correspondence_distance=distance,
                max_iterations=_MAX_ITERATIONS,
                translation_epsilon=distance / 100,
            ).T_target_source
        return target_pose @ motion if np.isfinite(motion).all() else initial_pose


def _sample_points(
    centroids: FloatArray, selected_mask: BoolArray, max_count: int, max_stride: int = _MAX_STRIDE
) -> FloatArray:
    """Return up to `max_count` selected centroids. They are in Morton order, so a stride covers the scene evenly."""
    indices = np.flatnonzero(selected_mask)
    points = take_rows(centroids, indices[:: max(min(len(indices) // max_count, max_stride), 1)])
    squared_ranges = np.einsum("ij,ij->i", points, points)
    nearest_indices = np.argsort(squared_ranges)[: min(max_count, np.count_nonzero(squared_ranges < _MAX_RANGE_M**2))]
    return points.take(np.sort(nearest_indices), axis=0)
