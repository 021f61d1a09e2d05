"""A constant-velocity motion model, and deskewing with it."""

from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.jit import jit_serial
from lidar_seg_ros.temporal.poses import apply_pose, make_pose


class Velocity(NamedTuple):
    """The motion of a frame, in its own axes. It refers to the sensor's position, since the frame's may be far away."""

    angular: FloatArray  # (3,) rotation vector, in radians per second
    linear: FloatArray  # (3,) in meters per second

    @classmethod
    def from_motion(cls, motion: FloatArray, origin: FloatArray, duration_s: float) -> "Velocity":
        """Invert `integrate`."""
        return cls(compute_rotation_vector(motion) / duration_s, (apply_pose(motion, origin) - origin) / duration_s)

    def integrate(self, origin: FloatArray, duration_s: float) -> FloatArray:
        """Return the (4, 4) pose after `duration_s`, relative to the present one, for a sensor at (3,) `origin`."""
        cross_matrix = np.cross(np.eye(3), self.angular * duration_s)
        angle = np.linalg.norm(self.angular) * duration_s
        # Rodrigues' formula, with sinc for its removable singularities.
        first_order, second_order = np.sinc(angle / np.pi), np.sinc(angle / (2 * np.pi)) ** 2 / 2
        rotation = np.eye(3) + first_order * cross_matrix + second_order * cross_matrix @ cross_matrix
        return make_pose(rotation, origin - rotation @ origin + self.linear * duration_s)

    def rotate(self, rotation: FloatArray) -> "Velocity":
        """Express the velocity in other axes; the (3, 3) `rotation` transforms to them."""
        return Velocity(rotation @ self.angular, rotation @ self.linear)

    def deskew(self, points: FloatArray, times_s: FloatArray, origin: FloatArray) -> FloatArray:
        """Return (N, 3) `points`, measured at (N,) `times_s`, in the frame at time 0. The dtype is preserved."""
        return _deskew_points(np.ascontiguousarray(points), times_s, self.angular, self.linear, origin)


def compute_rotation_vector(pose: FloatArray) -> FloatArray:
    """Return the (3,) axis times the angle, in radians, of the rotation of `pose`."""
    axis = np.array([pose[2, 1] - pose[1, 2], pose[0, 2] - pose[2, 0], pose[1, 0] - pose[0, 1]]) / 2
    sine = np.linalg.norm(axis)
    rotation_vector: FloatArray = axis * np.arctan2(sine, (np.trace(pose[:3, :3]) - 1) / 2) / max(sine, 1e-15)
    return rotation_vector


@jit_serial
def _deskew_points(
    points: FloatArray, times_s: FloatArray, angular: FloatArray, linear: FloatArray, origin: FloatArray
) -> FloatArray:
    """The rotation is expanded to second order, which is exact to 0.1% of the range up to 10 degrees."""
    deskewed = points.copy()
    for i in range(len(points)):
        a, b, c = angular[0] * times_s[i], angular[1] * times_s[i], angular[2] * times_s[i]
        x, y, z = points[i, 0] - origin[0], points[i, 1] - origin[1], points[i, 2] - origin[2]
        u, v, w = b * z - c * y, c * x - a * z, a * y - b * x
        deskewed[i, 0] = points[i, 0] + u + (b * w - c * v) / 2 + linear[0] * times_s[i]
        deskewed[i, 1] = points[i, 1] + v + (c * u - a * w) / 2 + linear[1] * times_s[i]
        deskewed[i, 2] = points[i, 2] + w + (a * v - b * u) / 2 + linear[2] * times_s[i]
    return deskewed
