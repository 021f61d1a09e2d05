"""Lookup of rigid transforms from TF and odometry messages, without ROS.

Messages are accessed only by attribute, so both rclpy's and rosbags' classes work.
"""

from bisect import bisect_left
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray

TF_TYPE = "tf2_msgs/msg/TFMessage"
LEGACY_TF_TYPE = "tf/msg/tfMessage"  # of ROS 1, with the same fields
ODOMETRY_TYPE = "nav_msgs/msg/Odometry"
_HISTORY_NS = 10 * 10**9  # as tf2's default
_MAX_SAMPLE_COUNT = 10_000  # of one frame
_MAX_FRAME_COUNT = 1000  # static frames and moving frames each
_MAX_EXTRAPOLATION_NS = 2 * 10**8  # live, a scan is often newer than the last transform
_MAX_HOLD_NS = 2 * 10**9  # for a transform that is republished without change
_MAX_MOUNTING_DISTANCE = 10.0  # meters; a frame farther from the base frame is not on the robot

_Sample = tuple[float, ...]  # the translation x, y, z and the quaternion x, y, z, w


class ScanTransforms(NamedTuple):
    """What the transforms determine about one scan. Each member is None if they do not determine it."""

    up: FloatArray | None = None  # (3,) unit vector in the cloud's frame
    origin: FloatArray | None = None  # (3,) in the cloud's frame
    pose: FloatArray | None = None  # (4, 4), from the cloud's frame to a fixed frame


class _TransformHistory:
    """The recent transforms from one frame to its parent frame."""

    def __init__(self, parent: str, is_static: bool) -> None:
        self.parent = parent
        self.is_static = is_static
        self._times_ns: list[int] = []
        self._samples: list[_Sample] = []

    def add_sample(self, time_ns: int, sample: _Sample) -> None:
        times_ns = self._times_ns
        if times_ns and (self.is_static or time_ns < times_ns[-1] - _HISTORY_NS):  # the clock was reset
            del times_ns[:], self._samples[:]
        start = bisect_left(times_ns, time_ns)
        stop = start + (times_ns[start : start + 1] == [time_ns])
        times_ns[start:stop] = [time_ns]
        self._samples[start:stop] = [sample]
        expired_count = max(bisect_left(times_ns, times_ns[-1] - _HISTORY_NS) - 1, len(times_ns) - _MAX_SAMPLE_COUNT, 0)
        del times_ns[:expired_count], self._samples[:expired_count]

    def find_matrix(self, time_ns: int) -> FloatArray | None:
        """Return the (4, 4) transform at `time_ns`, or None if that is too far outside the history."""
        times_ns = self._times_ns
        excess_ns = 0 if self.is_static else max(times_ns[0] - time_ns, time_ns - times_ns[-1])
        if len(times_ns) == 1:
            return _build_matrix(np.array(self._samples[0])) if excess_ns <= _MAX_EXTRAPOLATION_NS else None
        stop = min(max(bisect_left(times_ns, time_ns), 1), len(times_ns) - 1)
        start = stop - 1
        if excess_ns > (_MAX_HOLD_NS if self._samples[start] == self._samples[stop] else _MAX_EXTRAPOLATION_NS):
            return None
        # Extrapolate from an interval at least as long as the excess, which does not amplify the samples' noise.
        if time_ns > times_ns[-1]:
            start = max(bisect_left(times_ns, times_ns[-1] - excess_ns) - 1, 0)
        elif time_ns < times_ns[0]:
            stop = min(bisect_left(times_ns, times_ns[0] + excess_ns), len(times_ns) - 1)
        fraction = (time_ns - times_ns[start]) / (times_ns[stop] - times_ns[start])
        return _build_matrix(_interpolate_samples(self._samples[start], self._samples[stop], min(max(fraction, -1), 2)))


class TransformBuffer:
    """A TF tree and one odometry stream, each with 10 s of history. Thread-safe, and bounded in memory.

    A leading slash in a frame name is ignored. So is a transform that is not finite or has a zero quaternion.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        self._histories: dict[str, _TransformHistory] = {}  # by child frame, least recently updated first
        self._odometry: _TransformHistory | None = None
        self._odometry_child = ""

    def add_transforms(self, tf_message: Any, is_static: bool) -> None:
        """Add the transforms of a tf2_msgs/TFMessage."""
        with self._lock:
            for stamped in tf_message.transforms:
                parent = stamped.header.frame_id.lstrip("/")
                child = stamped.child_frame_id.lstrip("/")
                sample = _parse_sample(stamped.transform.translation, stamped.transform.rotation)
                if sample is None or not parent or not child or parent == child:
                    continue
                history = self._histories.pop(child, None)
                if history is None or (history.parent, history.is_static) != (parent, is_static):
                    history = _TransformHistory(parent, is_static)
                    peers = [name for name, other in self._histories.items() if other.is_static == is_static]
                    if len(peers) >= _MAX_FRAME_COUNT:
                        del self._histories[peers[0]]
                history.add_sample(get_stamp_ns(stamped.header), sample)
                self._histories[child] = history

    def add_odometry(self, odometry_message: Any) -> None:
        """Add the pose of a nav_msgs/Odometry. An empty `child_frame_id` stands for the cloud's frame."""
        pose = odometry_message.pose.pose
        parent = odometry_message.header.frame_id.lstrip("/")
        child = odometry_message.child_frame_id.lstrip("/")
        if (sample := _parse_sample(pose.position, pose.orientation)) is None:
            return
        with self._lock:
            if self._odometry is None or (self._odometry.parent, self._odometry_child) != (parent, child):
                self._odometry = _TransformHistory(parent, is_static=False)
                self._odometry_child = child
            self._odometry.add_sample(get_stamp_ns(odometry_message.header), sample)

    def list_frames(self) -> list[str]:
        """Return the frames of the TF tree and of the odometry, sorted."""
        with self._lock:
            frames = {*self._histories, *(history.parent for history in self._histories.values())}
            if self._odometry is not None:
                frames |= {self._odometry.parent, self._odometry_child}
            return sorted(frames - {""})

    def list_connected_frames(self, frame: str) -> list[str]:
        """Return the frames in the same TF tree as `frame`, including it."""
        with self._lock:
            ancestors = set(self._list_ancestors(frame.lstrip("/")))
            return sorted(ancestors | {name for name in self._histories if ancestors & {*self._list_ancestors(name)}})

    def list_edges(self) -> list[tuple[str, str, bool]]:
        """Return (parent frame, child frame, whether the transform is static) for each edge of the TF tree."""
        with self._lock:
            return sorted((history.parent, child, history.is_static) for child, history in self._histories.items())

    def find_transform(self, target_frame: str, source_frame: str, time_ns: int) -> FloatArray | None:
        """Return the (4, 4) float64 transform of points from `source_frame` to `target_frame`, or None.

        The odometry connects frames that TF does not.
        """
        with self._lock:
            if (matrix := self._find_tree_transform(target_frame, source_frame, time_ns)) is not None:
                return matrix
            if (matrix := self._find_odometry_transform(target_frame, source_frame, time_ns)) is not None:
                return matrix
            inverse = self._find_odometry_transform(source_frame, target_frame, time_ns)
            return None if inverse is None else np.linalg.inv(inverse)

    def find_scan_transforms(
        self, frame: str, time_ns: int, base_frame: str | None = None, fixed_frame: str | None = None
    ) -> ScanTransforms:
        """Look up a cloud with the header `frame` and stamp `time_ns`.

        `up` is the z axis of `base_frame`. `origin` is the position of `base_frame`, but only for a cloud in a frame
        that the robot moves in. `pose` is from the odometry, if any was added, and else from TF to `fixed_frame`.
        """
        up = origin = pose = None
        with self._lock:
            if base_frame and (base_pose := self.find_transform(frame, base_frame, time_ns)) is not None:
                up = base_pose[:3, 2]
                if self._is_world_frame(frame.lstrip("/"), base_frame.lstrip("/"), base_pose[:3, 3]):
                    origin = base_pose[:3, 3]
            if self._odometry is not None:
                pose = self._find_odometry_transform(fixed_frame or self._odometry.parent, frame, time_ns)
            if pose is None and fixed_frame:
                pose = self._find_tree_transform(fixed_frame, frame, time_ns)
        return ScanTransforms(up, origin, pose)

    def _is_world_frame(self, frame: str, base_frame: str, base_position: FloatArray) -> bool:
        """Return whether `base_frame` moves in `frame`, rather than `frame` being on the robot."""
        base_path = self._list_ancestors(base_frame)
        odometry_parent = None if self._odometry is None else self._odometry.parent
        if frame == base_frame or base_frame in (odometry_parent, *self._list_ancestors(frame)):
            return False
        if frame in base_path and not all(
            self._histories[child].is_static for child in base_path[: base_path.index(frame)]
        ):
            return True
        return frame == odometry_parent or bool(np.linalg.norm(base_position) > _MAX_MOUNTING_DISTANCE)

    def _list_ancestors(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, up to the root or to the last frame before a cycle."""
        path = [frame]
        while (history := self._histories.get(path[-1])) is not None and history.parent not in path:
            path.append(history.parent)
        return path

    def _find_tree_transform(self, target_frame: str, source_frame: str, time_ns: int) -> FloatArray | None:
        target_path = self._list_ancestors(target_frame.lstrip("/"))
        source_path = self._list_ancestors(source_frame.lstrip("/"))
        if (ancestor := next((frame for frame in source_path if frame in target_path), None)) is None:
            return None
        poses = []  # in the frame `ancestor`
        for path in (target_path, source_path):
            pose = np.eye(4)
            for child in path[: path.index(ancestor)]:
                if (matrix := self._histories[child].find_matrix(time_ns)) is None:
                    return None
                pose = matrix @ pose
            poses.append(pose)
        return np.linalg.solve(poses[0], poses[1])

    def _find_odometry_transform(self, target_frame: str, source_frame: str, time_ns: int) -> FloatArray | None:
        if self._odometry is None:
            return None
        to_target = self._find_tree_transform(target_frame, self._odometry.parent, time_ns)
        if to_target is None or source_frame.lstrip("/") == self._odometry.parent:
            return to_target
        to_parent = self._odometry.find_matrix(time_ns)
        to_child = self._find_tree_transform(self._odometry_child or source_frame, source_frame, time_ns)
        return None if to_parent is None or to_child is None else to_target @ to_parent @ to_child


def get_stamp_ns(header: Any) -> int:
    return int(header.stamp.sec) * 10**9 + int(header.stamp.nanosec)


def _parse_sample(translation: Any, rotation: Any) -> _Sample | None:
    sample = (translation.x, translation.y, translation.z, rotation.x, rotation.y, rotation.z, rotation.w)
    return sample if all(abs(value) < 1e12 for value in sample) and max(map(abs, sample[3:])) > 1e-6 else None


def _interpolate_samples(first: _Sample, second: _Sample, fraction: float) -> FloatArray:
    """Interpolate the translation linearly and the rotation spherically. `fraction` may be outside 0 to 1."""
    samples = np.array([first, second], np.float64)
    start, stop = samples[:, 3:] / np.linalg.norm(samples[:, 3:], axis=1, keepdims=True)
    cosine = float(start @ stop)
    angle = max(np.arccos(min(abs(cosine), 1)), 1e-9)
    quaternion = np.sin((1 - fraction) * angle) * start + np.sin(fraction * angle) * np.copysign(1, cosine) * stop
    return np.concatenate([samples[0, :3] + fraction * (samples[1, :3] - samples[0, :3]), quaternion])


def _build_matrix(sample: FloatArray) -> FloatArray:
    from scipy.spatial.transform import Rotation  # slow to import, and most runs have no transforms

    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(sample[3:]).as_matrix()
    matrix[:3, 3] = sample[:3]
    return matrix
