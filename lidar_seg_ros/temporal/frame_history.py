"""The temporal stages for the scans of one frame: pose, sweep accumulation and label fusion."""

import numpy as np
import torch

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.common.jit import take_rows
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.inference.pipeline import VoxelPredictions
from lidar_seg_ros.inference.prediction import ScanPrediction
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.preprocessing.preprocessor import make_warm_up_scan
from lidar_seg_ros.temporal.accumulation import Sweep, SweepBuffer, compute_sweep_count, has_repeating_rays
from lidar_seg_ros.temporal.fusion import LabelFusion, VoxelCloud
from lidar_seg_ros.temporal.leveled_scan import LeveledScan
from lidar_seg_ros.temporal.motion import Velocity
from lidar_seg_ros.temporal.pose_tracker import PoseTracker
from lidar_seg_ros.temporal.roles import Role, build_role_table
from lidar_seg_ros.temporal.visibility import RangeImage

_DEFAULT_PERIOD_S = 0.1  # for scans without a time, or with a constant one
_PROTECTED_CONFIDENCE = 0.9


class FrameHistory:
    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter = segmenter
        self._role_table = build_role_table(segmenter.classes)
        self._fusion = LabelFusion(self._role_table, segmenter.model.config.preprocessing.voxel_size)
        self._sweeps = SweepBuffer()
        self._max_sweep_count: int | None = None
        self._time_ns: int | None = None
        self._elapsed_s = 0.0
        self.tracker = PoseTracker(self._fusion.compute_overlap)
        self.sweep_count = 1  # in the last network input

    def add_scan(
        self,
        prediction: ScanPrediction,
        pose: FloatArray | None,
        time_ns: int | None,
        point_times_s: FloatArray | None,
        timer: StageTimer,
    ) -> tuple[VoxelPredictions, str | None]:
        """Return the predictions that take the history into account, and the reason if it was reset."""
        period_s = _DEFAULT_PERIOD_S
        if time_ns is not None and self._time_ns is not None and time_ns != self._time_ns:
            period_s = (time_ns - self._time_ns) / 1e9
        self._time_ns = time_ns
        self._elapsed_s += abs(period_s)
        if self._max_sweep_count != 1:  # a dense sensor stays dense while something covers a part of it
            self._max_sweep_count = self._compute_sweep_count(prediction)

        scan = LeveledScan.from_prediction(prediction, point_times_s, self._role_table)
        reset_reason = self.tracker.add_scan(scan, pose, period_s, is_sparse=self._max_sweep_count > 1)
        if self.tracker.needs_restart:
            self._fusion.clear()
            self._sweeps = SweepBuffer()
        leveled_pose = self.tracker.pose @ scan.leveled_to_cloud
        timer.end_stage("odometry")

        self.sweep_count = 1
        if self._max_sweep_count > 1:
            fused = self._predict_with_sweeps(prediction, scan, leveled_pose, self._max_sweep_count, timer)
        else:
            fused = self._fusion.fuse(scan.deskew_voxels(self.tracker.velocity), prediction.voxels, leveled_pose)
        if reset_reason:
            self._max_sweep_count = None  # the next scan may be from another sensor
        if self.tracker.needs_restart:
            return prediction.voxels, reset_reason
        return _protect_present(prediction.voxels, fused, self._role_table), None

    def _compute_sweep_count(self, prediction: ScanPrediction) -> int:
        if self._segmenter.uses_intensity:
            return 1  # raw features describe a point as its own sensor position saw it
        return compute_sweep_count(prediction.scan, self._segmenter.model.config.preprocessing.most_beams)

    def _predict_with_sweeps(
        self, prediction: ScanPrediction, scan: LeveledScan, pose: FloatArray, max_sweep_count: int, timer: StageTimer
    ) -> VoxelPredictions:
        """Return fused predictions for the points that beam matching kept, which are the leading network points."""
        kept_count = len(scan.points) - len(prediction.isolated_indices)
        points = scan.deskew_points(self.tracker.velocity)[:kept_count]
        roles = scan.voxel_roles.take(prediction.voxels.point_to_voxel[:kept_count])
        sweep = Sweep(points, roles, pose, self._elapsed_s, has_repeating_rays(prediction.scan))
        past_clouds = self._sweeps.collect_points(sweep, scan.sensor_height, max_sweep_count - 1)
        self.sweep_count += len(past_clouds)
        timer.end_stage("accumulation")
        if past_clouds:
            points = np.concatenate([points, *past_clouds])
            predictions = self._segmenter.pipeline.classify_points(points, None, timer)
            voxels = VoxelCloud.from_points(points, predictions)
        else:
            predictions = prediction.voxels
            voxels = scan.deskew_voxels(self.tracker.velocity)
        fused = self._fusion.fuse(voxels, predictions, pose)
        fused = fused._replace(point_to_voxel=fused.point_to_voxel[:kept_count])
        # A point that either pass finds movable must not be replayed as structure.
        fused_roles = self._role_table.take(fused.labels).take(fused.point_to_voxel)
        self._sweeps.add_sweep(sweep._replace(roles=np.maximum(roles, fused_roles)))
        return fused


def warm_up_kernels(segmenter: Segmenter) -> None:
    """Call each kernel directly: which ones a sequence reaches depends on its labels. It runs no network."""
    _, points, _ = make_warm_up_scan()
    zeros = np.zeros(len(points), np.float32)
    pose = np.eye(4)
    role_table = build_role_table(segmenter.classes)
    logits = torch.zeros(len(points), len(role_table) - 1)
    predictions = VoxelPredictions(
        np.ones(len(points), np.uint8), zeros, np.arange(len(points), dtype=np.uint32), lambda: logits
    )
    voxels = VoxelCloud.from_points(points, predictions)
    fusion = LabelFusion(role_table, 1.0)
    for _ in range(2):
        _protect_present(predictions, fusion.fuse(voxels, predictions, pose), role_table)
    fusion.compute_overlap(points, pose)
    RangeImage(points, zeros > 0, 1.0).classify_space(points, pose, 1.0)
    Velocity(np.zeros(3), np.zeros(3)).deskew(points, zeros, np.zeros(3))


def _protect_present(present: VoxelPredictions, fused: VoxelPredictions, role_table: UInt8Array) -> VoxelPredictions:
    """Return `fused`, but with the `present` prediction of each confident movable object.

    After a pass with sweeps, that includes every person. The trailing points that `fused` lacks also keep `present`.
    """
    roles = take_rows(role_table, present.labels)
    is_person = roles == Role.PERSON.value
    is_protected = (roles >= Role.OBJECT.value) & (present.confidence >= _PROTECTED_CONFIDENCE)
    if fused.point_to_voxel is present.point_to_voxel:
        is_protected &= fused.labels != present.labels  # leaves few points to test
    else:
        is_protected |= is_person  # a newly visible person is sparser than the accumulated surroundings
    fused_count = len(fused.point_to_voxel)
    indices = np.flatnonzero(take_rows(is_protected, present.point_to_voxel[:fused_count]))
    present_voxels = present.point_to_voxel.take(indices)
    fused_labels = fused.labels.take(fused.point_to_voxel.take(indices))
    is_hidden = np.where(
        is_person.take(present_voxels),
        fused_labels != present.labels.take(present_voxels),
        role_table.take(fused_labels) < Role.OBJECT.value,
    )
    indices = np.concatenate([indices[is_hidden], np.arange(fused_count, len(present.point_to_voxel))])
    if len(indices) == 0:
        return fused
    voxel_indices, inverse = np.unique(present.point_to_voxel.take(indices), return_inverse=True)
    point_to_voxel = np.concatenate([fused.point_to_voxel, present.point_to_voxel[fused_count:]])
    point_to_voxel[indices] = len(fused.labels) + inverse
    return VoxelPredictions(
        np.concatenate([fused.labels, present.labels.take(voxel_indices)]),
        np.concatenate([fused.confidence, present.confidence.take(voxel_indices)]),
        point_to_voxel,
        lambda: torch.from_numpy(
            np.concatenate([fused.compute_logits().numpy(), present.compute_logits().cpu().numpy()[voxel_indices]])
        ),
    )
