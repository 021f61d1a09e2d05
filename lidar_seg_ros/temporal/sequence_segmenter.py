"""Segmentation of scans in time order."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.temporal.frame_history import FrameHistory, warm_up_kernels
from lidar_seg_ros.temporal.poses import parse_pose

MAX_FRAME_COUNT = 16  # beyond it, the state of the least recently used frame is dropped
_MAX_POINT_TIME_S = 2.0


@dataclass
class _FrameState:
    history: FrameHistory | None  # None unless `temporal`
    ground: GroundPlane | None = None
    pose: FloatArray | None = None


class SequenceSegmenter:
    """Labels the scans of moving or stationary sensors more accurately and steadily than `segmenter` alone.

    It keeps bounded state for each frame, and is not thread-safe. Without `temporal`, it only keeps the estimate of
    each sensor's mounting steady.
    """

    def __init__(self, segmenter: Segmenter, temporal: bool = True) -> None:
        self.segmenter = segmenter
        self.temporal = temporal
        self.reset_count = 0  # of automatic resets, in all frames
        self._last_reset_reason = "none"
        self._states: dict[str, _FrameState] = {}  # from the least to the most recently used

    def segment(
        self,
        points: ArrayLike,
        ring: ArrayLike | None = None,
        pose: ArrayLike | None = None,
        *,
        time_ns: int | None = None,
        frame: str = "",
        point_times: ArrayLike | None = None,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
    ) -> Segmentation:
        """Label the next scan of `frame`. Raises InputError for invalid input, which leaves the state unchanged.

        Args:
            points, ring, up, origin: as for `Segmenter.segment`.
            pose: (4, 4), from the cloud's frame to a fixed frame. By default LiDAR odometry estimates it.
            time_ns: the scan's time. By default scans are 0.1 s apart.
            frame: identifies the sensor.
            point_times: (N,) seconds since the instant of `pose`, for deskewing.
        """
        given_pose = None if pose is None else parse_pose(pose)
        if time_ns is not None and not isinstance(time_ns, int | np.integer):
            raise InputError(f"time_ns must be an integer number of nanoseconds, got {time_ns!r}")
        state = self._states.get(frame) or _FrameState(FrameHistory(self.segmenter) if self.temporal else None)
        result = self.segmenter.segment(points, ring, up, origin, state.ground)
        timer = StageTimer()
        times_s = None if point_times is None else _parse_point_times(point_times, len(result.labels), pose is None)

        self._states.pop(frame, None)
        self._states[frame] = state
        if len(self._states) > MAX_FRAME_COUNT:
            del self._states[next(iter(self._states))]
        state.ground = result.ground or state.ground
        state.pose = given_pose
        if state.history is None or result.prediction is None:
            return result

        time_ns = None if time_ns is None else int(time_ns)
        predictions, reset_reason = state.history.add_scan(result.prediction, given_pose, time_ns, times_s, timer)
        state.pose = state.history.tracker.pose
        if reset_reason:
            self.reset_count += 1
            self._last_reset_reason = reset_reason
        if predictions is not result.prediction.voxels:
            result = result.replace_predictions(predictions)
        timer.end_stage("fusion")
        durations_ms = result.stage_durations_ms
        added_ms = {name: durations_ms.get(name, 0.0) + duration for name, duration in timer.durations_ms.items()}
        return replace(result, stage_durations_ms=durations_ms | added_ms)

    def deskew_points(self, points: FloatArray, point_times: ArrayLike | None, frame: str = "") -> FloatArray:
        """Return the (N, 3) `points` of the last scan of `frame` as measured from `get_pose(frame)`, for mapping.

        Without `point_times` or a known velocity they are unchanged.
        """
        state = self._states.get(frame)
        if point_times is None or state is None or state.history is None or state.ground is None:
            return points
        tracker = state.history.tracker
        times_s = _parse_point_times(point_times, len(points), not tracker.has_given_pose)
        return points if tracker.velocity is None else tracker.velocity.deskew(points, times_s, state.ground.origin)

    def warm_up(self) -> None:
        """Compile or load every kernel now, so that no scan waits for one. The state is unchanged."""
        if self.temporal:  # first, because at the first start other processes compile the segmenter's kernels
            warm_up_kernels(self.segmenter)
        self.segmenter.warm_up()

    def reset(self) -> None:
        """Discard the state of every frame."""
        self._states.clear()

    def get_pose(self, frame: str = "") -> FloatArray | None:
        """Return the (4, 4) pose of the last scan of `frame`, given or estimated, or None if it has none.

        Estimated poses are relative to the first scan. After a reset they continue from the last pose.
        """
        state = self._states.get(frame)
        return None if state is None or state.pose is None else state.pose.copy()

    def get_diagnostic_values(self) -> dict[str, str]:
        """Describe the most recently used frame, and the resets. Another thread may call this."""
        states = list(self._states.values())
        history = states[-1].history if states else None
        pose_source = "none"
        if history is not None:
            pose_source = "given poses" if history.tracker.has_given_pose else "built-in odometry"
        return {
            "pose source": pose_source,
            "accumulated sweeps": str(1 if history is None else history.sweep_count),
            "temporal resets": str(self.reset_count),
            "last temporal reset": self._last_reset_reason,
        }


def _parse_point_times(point_times: ArrayLike, point_count: int, is_centered: bool) -> FloatArray:
    """Return (N,) float32 seconds. Odometry is stable only if its pose refers to the middle of the sweep."""
    times = np.asarray(point_times)
    if times.shape != (point_count,) or times.dtype.kind not in "fiu":
        raise InputError(f"point_times must be {point_count} numbers, got {times.shape} {times.dtype}")
    min_time, max_time = float(times.min(initial=0)), float(times.max(initial=0))
    if not np.isfinite(min_time + max_time):
        return _parse_point_times(np.where(np.isfinite(times), times, 0), point_count, is_centered)
    if max(-min_time, max_time) > _MAX_POINT_TIME_S:
        raise InputError(
            f"point_times must be seconds within {_MAX_POINT_TIME_S:g} s of the scan's time, "
            f"got {min_time:g} to {max_time:g}"
        )
    return times.astype(np.float32) - np.float32((min_time + max_time) / 2 if is_centered else 0)
