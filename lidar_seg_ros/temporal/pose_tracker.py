"""The pose of each scan, given or registered, and the decision whether the scan continues the previous ones."""

from collections.abc import Callable

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.temporal.leveled_scan import LeveledScan
from lidar_seg_ros.temporal.motion import Velocity
from lidar_seg_ros.temporal.odometry import DENSE_SAMPLING, SPARSE_SAMPLING, LocalMap, RegistrationCloud
from lidar_seg_ros.temporal.poses import invert_pose

_MAX_PERIOD_S = 1.5
_MAX_SPEED_M_PER_S = 70.0
_MAX_ACCELERATION_M_PER_S2 = 10.0
_POSE_NOISE_M = 0.3
_MIN_OVERLAP = 0.3  # the fraction of the structure that the history must explain
_MIN_RELATIVE_OVERLAP = 0.6  # of the previous scan's overlap
_REGISTRATION_NOISE_M = 0.03
_REGISTRATION_NOISE_RAD = np.radians(0.1)
_FIXED_FRAME_MOTION_FRACTION = 0.2  # of the sensor's displacement within the cloud's frame


class PoseTracker:
    """Tracks one frame. `compute_overlap(points, pose)` is the fraction of `points` that the history explains."""

    def __init__(self, compute_overlap: Callable[[FloatArray, FloatArray], float]) -> None:
        self.pose: FloatArray = np.eye(4)  # of the last scan, from the cloud's frame to the fixed frame
        self.velocity: Velocity | None = None
        self.has_given_pose = False
        self.needs_restart = True  # the last scan cannot be combined with those before it
        self._compute_overlap = compute_overlap
        self._local_map = LocalMap()
        self._origin: FloatArray | None = None
        self._overlap = 0.0

    def add_scan(self, scan: LeveledScan, pose: FloatArray | None, period_s: float, is_sparse: bool) -> str | None:
        """Update the pose with `pose` or by registration. Returns the reason if `scan` is a discontinuity."""

        def sample_cloud() -> RegistrationCloud:
            sampling = SPARSE_SAMPLING if is_sparse else DENSE_SAMPLING
            return RegistrationCloud(scan.deskew_voxels(self.velocity).centroids, scan.voxel_roles, sampling)

        cloud = sample_cloud()
        had_velocity = self.velocity is not None
        previous_pose = self.pose
        origin_shift_m = 0.0 if self._origin is None else float(np.linalg.norm(scan.origin - self._origin))
        reason = None
        if self._origin is None:
            pass
        elif not 0 < period_s <= _MAX_PERIOD_S:
            reason = self._lose_track("time jump")
        elif self.has_given_pose != (pose is not None):
            reason = self._lose_track("pose source changed")
        elif pose is None:
            reason = self._register_scan(scan, cloud, period_s, origin_shift_m)
        else:
            reason = self._check_pose(scan, cloud, pose, period_s)

        # The scan before the first velocity could not be deskewed, so it does not match the later ones.
        starts_deskewing = scan.times_s is not None and self.velocity is not None and not had_velocity
        self.needs_restart = self._origin is None or reason is not None or starts_deskewing
        if self.needs_restart:
            self._local_map = LocalMap()
            self._overlap = 0.0
            cloud = cloud if scan.times_s is None else sample_cloud()
        is_still = self.pose is previous_pose and origin_shift_m == 0
        if pose is not None:
            self.pose = pose
        elif cloud.has_structure and (self.needs_restart or not is_still):
            self._local_map.add_cloud(cloud, self.pose @ scan.leveled_to_cloud)
        self.has_given_pose = pose is not None
        self._origin = scan.origin
        return reason

    def _lose_track(self, reason: str) -> str:
        self.velocity = None
        return reason

    def _check_pose(self, scan: LeveledScan, cloud: RegistrationCloud, pose: FloatArray, period_s: float) -> str | None:
        velocity = Velocity.from_motion(invert_pose(self.pose) @ pose, scan.origin, period_s)
        if self.velocity is None:
            is_jump = np.linalg.norm(velocity.linear) > _MAX_SPEED_M_PER_S
        else:
            max_change = _POSE_NOISE_M / period_s + _MAX_ACCELERATION_M_PER_S2 * period_s
            is_jump = np.linalg.norm(velocity.linear - self.velocity.linear) > max_change
        if is_jump:
            return self._lose_track("pose jump")
        if cloud.has_structure and not self._accept_overlap(cloud, pose @ scan.leveled_to_cloud):
            return self._lose_track("scan does not match its pose")
        self.velocity = velocity
        return None

    def _register_scan(
        self, scan: LeveledScan, cloud: RegistrationCloud, period_s: float, origin_shift_m: float
    ) -> str | None:
        predicted_pose = self.pose
        if self.velocity is not None:
            predicted_pose = self.pose @ self.velocity.integrate(scan.origin, period_s)
        registration = None
        if cloud.has_structure and not self._local_map.is_empty:
            initial_pose = predicted_pose @ scan.leveled_to_cloud
            if self.velocity is not None:
                registration = self._local_map.register_cloud(cloud, initial_pose)
            if registration is None or not self._accept_overlap(cloud, registration.pose):
                coarse_pose = self._local_map.estimate_coarse_pose(cloud, initial_pose)
                registration = self._local_map.register_cloud(cloud, coarse_pose)
                if not self._accept_overlap(cloud, registration.pose):
                    return self._lose_track("registration failed")
        if registration is None or registration.is_degenerate:
            self.pose = predicted_pose
            return "degenerate geometry"

        pose = registration.pose @ invert_pose(scan.leveled_to_cloud)
        velocity = Velocity.from_motion(invert_pose(self.pose) @ pose, scan.origin, period_s)
        # A stationary sensor must not drift, nor a fixed frame, in which the sensor moves and the scene does not.
        noise_scale = max(1.0, _FIXED_FRAME_MOTION_FRACTION * min(origin_shift_m, 1.0) / _REGISTRATION_NOISE_M)
        if (
            np.linalg.norm(velocity.linear) * period_s < noise_scale * _REGISTRATION_NOISE_M
            and np.linalg.norm(velocity.angular) * period_s < noise_scale * _REGISTRATION_NOISE_RAD
        ):
            self.velocity = Velocity(np.zeros(3), np.zeros(3))
        else:
            self.pose = pose
            self.velocity = velocity
        return None

    def _accept_overlap(self, cloud: RegistrationCloud, leveled_pose: FloatArray) -> bool:
        """Return whether the history explains `cloud`. If so, the overlap is the reference for the next scan."""
        overlap = self._compute_overlap(cloud.structure_points, leveled_pose)
        if overlap < max(_MIN_OVERLAP, _MIN_RELATIVE_OVERLAP * self._overlap):
            return False
        self._overlap = overlap
        return True
