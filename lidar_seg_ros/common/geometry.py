"""Affine transforms of point arrays."""

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.jit import get_chunk_bounds, get_chunk_count, jit_tasks

_MIN_UPRIGHT_COSINE = np.cos(np.radians(55))
# For each axis that can be up, the rotation that makes it the z axis and keeps the conventional forward axis as x.
_AXIS_ROTATIONS = np.array(
    [
        [[1, 0, 0], [0, -1, 0], [0, 0, -1]],  # -z: inverted
        [[1, 0, 0], [0, 0, -1], [0, 1, 0]],  # y: rolled
        [[0, 0, 1], [-1, 0, 0], [0, -1, 0]],  # -y: an optical frame
        [[0, 0, -1], [0, 1, 0], [1, 0, 0]],  # x: pitched up
        [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],  # -x: pitched down
    ],
    np.float64,
)


def transform_points(points: FloatArray, matrix: FloatArray) -> FloatArray:
    """Apply a (3, 4) affine `matrix` to (N, 3) points. Returns (N, 3) float32."""
    coordinates = np.require(points, np.float32, ["C", "A", "W"]).reshape(-1)
    transformed = np.empty((len(points), 3), np.float32)
    chunk_count = get_chunk_count(transformed.size)
    _apply_affine(chunk_count, chunk_count, coordinates, matrix.reshape(-1), transformed.reshape(-1))
    return transformed


@jit_tasks
def _apply_affine(
    chunk: int, chunk_count: int, coordinates: FloatArray, matrix: FloatArray, transformed: FloatArray
) -> None:
    start, stop = get_chunk_bounds(len(coordinates) // 3, chunk, chunk_count)
    source, target = coordinates[3 * start :], transformed[3 * start :]
    xx, xy, xz, tx = matrix[0], matrix[1], matrix[2], matrix[3]
    yx, yy, yz, ty = matrix[4], matrix[5], matrix[6], matrix[7]
    zx, zy, zz, tz = matrix[8], matrix[9], matrix[10], matrix[11]
    for i in range(stop - start):
        x, y, z = source[3 * i], source[3 * i + 1], source[3 * i + 2]
        target[3 * i] = xx * x + xy * y + xz * z + tx
        target[3 * i + 1] = yx * x + yy * y + yz * z + ty
        target[3 * i + 2] = zx * x + zy * y + zz * z + tz


def make_z_rotation(angle: float) -> FloatArray:
    """Return the (3, 4) float32 affine matrix of a rotation about the z axis by `angle` radians."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0, 0], [sin, cos, 0, 0], [0, 0, 1, 0]], np.float32)


def is_upright(up: FloatArray) -> bool:
    """Whether the (3,) unit vector `up` is within 55 degrees of the z axis."""
    return bool(up[2] >= _MIN_UPRIGHT_COSINE)


def make_leveling_rotation(up: FloatArray) -> FloatArray:
    """Return the (3, 3) float64 matrix of a rotation that maps the (3,) unit vector `up` to the z axis.

    It is the smallest one if `up` is upright. Otherwise, a permutation of the axes first makes it upright, so that a
    permuted cloud is leveled like the original.
    """
    if not is_upright(up):
        permutation: FloatArray = _AXIS_ROTATIONS[(_AXIS_ROTATIONS[:, 2] @ up).argmax()]
        return make_leveling_rotation(permutation @ up) @ permutation
    x, y, z = up.tolist()
    k = 1 / (1 + z)
    return np.array([[1 - k * x * x, -k * x * y, -x], [-k * x * y, 1 - k * y * y, -y], [x, y, z]])


def rotate_points(points: FloatArray, rotation: FloatArray) -> FloatArray:
    """Apply a (3, 3) `rotation` to (N, 3) points. Returns (N, 3) float32."""
    matrix = np.zeros((3, 4), np.float32)
    matrix[:, :3] = rotation
    return transform_points(points, matrix)


def subtract_origin(points: FloatArray, origin: FloatArray) -> FloatArray:
    """Return the (N, 3) float32 offsets of (N, 3) or (N, 4) points from the (3,) `origin`, computed in float64."""
    offsets = np.empty((len(points), 3), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for axis in range(3):  # NumPy is several times slower along an axis of length 3
            np.subtract(points[:, axis], origin[axis], out=offsets[:, axis], dtype=np.float64, casting="same_kind")
    return offsets
