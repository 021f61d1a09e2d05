"""Rigid 4 x 4 transforms, in float64."""

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.geometry import make_leveling_rotation
from lidar_seg_ros.preprocessing.ground import GroundPlane

_ORTHONORMALITY_TOLERANCE = 0.01  # admits matrices that were printed with three decimals


def parse_pose(pose: ArrayLike) -> FloatArray:
    """Return `pose` as a (4, 4) float64 matrix with an orthonormal rotation. Raises InputError unless it is rigid."""
    try:
        matrix = np.asarray(pose)
    except ValueError:
        raise InputError("pose must be a (4, 4) array of numbers, got rows of unequal length") from None
    if matrix.shape != (4, 4) or matrix.dtype.kind not in "fiu":
        raise InputError(f"pose must be a (4, 4) array of numbers, got {matrix.shape} {matrix.dtype}")
    matrix = matrix.astype(np.float64)
    rotation = matrix[:3, :3]
    if not (
        np.isfinite(matrix).all()
        and abs(rotation @ rotation.T - np.eye(3)).max() < _ORTHONORMALITY_TOLERANCE
        and abs(matrix[3] - [0, 0, 0, 1]).max() < _ORTHONORMALITY_TOLERANCE
        and np.linalg.det(rotation) > 0
    ):
        raise InputError(f"pose must be a finite rigid transform with last row [0, 0, 0, 1], got {matrix.tolist()}")
    return orthonormalize_pose(matrix)


def orthonormalize_pose(pose: FloatArray) -> FloatArray:
    """Return a copy of `pose` with the nearest rotation matrix."""
    left, _, right = np.linalg.svd(pose[:3, :3])
    return make_pose(left @ right, pose[:3, 3])


def make_pose(rotation: ArrayLike, translation: ArrayLike) -> FloatArray:
    pose = np.eye(4)
    pose[:3, :3] = rotation
    pose[:3, 3] = translation
    return pose


def invert_pose(pose: FloatArray) -> FloatArray:
    return make_pose(pose[:3, :3].T, -pose[:3, :3].T @ pose[:3, 3])


def apply_pose(pose: FloatArray, points: FloatArray) -> FloatArray:
    """Transform (N, 3) or (3,) `points`. Returns float64, which resolves UTM coordinates."""
    transformed: FloatArray = points @ pose[:3, :3].T + pose[:3, 3]
    return transformed


def compute_leveled_to_cloud(ground: GroundPlane) -> FloatArray:
    """Return the (4, 4) inverse of `ground.level_input_points`."""
    return make_pose(make_leveling_rotation(ground.normal).T, ground.origin - ground.height * ground.normal)
