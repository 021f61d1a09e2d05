"""The network's output for one scan, and its mapping to the input points."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from lidar_seg_ros.common.arrays import FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.geometry import make_leveling_rotation, rotate_points
from lidar_seg_ros.common.jit import Array, jit_serial, take_rows
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.inference.pipeline import Pipeline, VoxelPredictions
from lidar_seg_ros.io.point_cloud import normalize_intensity
from lidar_seg_ros.preprocessing.preprocessor import PreprocessedScan

MAX_LABEL_DISTANCE_M = 0.5  # from a dropped point to the kept point whose label it takes
_MIN_LOGIT = -80.0  # relative to the top class; below it, float32 exponentials are subnormal and slow


@dataclass(frozen=True)
class ScanPrediction:
    """The predictions for a scan of N points with V valid returns, of which the network received K."""

    scan: PreprocessedScan  # its `network_points` and `intensity` end with the isolated points
    voxels: VoxelPredictions  # of the K points
    valid_to_network: IntArray | None  # (V,) indices into the K points; None if K = V
    isolated_indices: IntArray  # into the V points: dropped by beam matching, and far from every kept point

    def compute_point_labels(self) -> tuple[UInt8Array, FloatArray]:
        """Return the (N,) labels and confidence, both 0 for a point that is not a valid return."""
        voxel_indices = self._get_voxel_indices()
        return (
            self._gather_rows(self.voxels.labels, voxel_indices, 0),
            self._gather_rows(self.voxels.confidence, voxel_indices, 0),
        )

    def compute_probabilities(self) -> FloatArray:
        """Return (N, class count) float32, in label order. The row of an unlabeled point is 0."""
        probabilities = np.pad(self.voxels.compute_probabilities(), ((0, 0), (1, 0)))
        return self._gather_rows(probabilities, self._get_voxel_indices(), 0)

    def compute_entropy(self) -> FloatArray:
        """Return the (N,) float32 entropy over the logarithm of the class count; NaN for an unlabeled point."""
        logits = self.voxels.compute_logits().cpu().numpy().T.copy()  # NumPy is slow along a short last axis
        logits -= logits.max(axis=0)
        np.maximum(logits, _MIN_LOGIT, out=logits)
        weights = np.exp(logits)
        totals = weights.sum(axis=0)
        entropy = (np.log(totals) - np.einsum("ij,ij->j", weights, logits) / totals) / np.log(max(len(logits), 2))
        voxel_entropy: FloatArray = entropy.clip(0, 1).astype(np.float32)
        return self._gather_rows(voxel_entropy, self._get_voxel_indices(), np.nan)

    def __getstate__(self) -> dict[str, Any]:
        # Worker processes return results by pickling them, which the back end's closure does not support.
        voxels = self.voxels
        compute_logits = partial(torch.as_tensor, voxels.compute_logits().cpu().numpy())
        return vars(self) | {
            "voxels": VoxelPredictions(voxels.labels, voxels.confidence, voxels.point_to_voxel, compute_logits)
        }

    def _get_voxel_indices(self) -> IntArray:
        """Return (N,) uint32 voxel indices. That of a point that is not a valid return is the voxel count."""
        voxel_indices = self.voxels.point_to_voxel
        if self.valid_to_network is not None:
            voxel_indices = take_rows(voxel_indices, self.valid_to_network)
        if len(voxel_indices) == self.scan.point_count:
            return voxel_indices
        return _scatter_indices(voxel_indices, self.scan.valid_indices, self.scan.point_count, len(self.voxels.labels))

    @staticmethod
    def _gather_rows(voxel_values: Array, voxel_indices: IntArray, fill_value: float) -> Array:
        fill_row = np.full_like(voxel_values[:1], fill_value)
        return take_rows(cast("Array", np.concatenate([voxel_values, fill_row])), voxel_indices)


def predict_scan(
    pipeline: Pipeline, cloud: FloatArray, scan: PreprocessedScan, has_fixed_layout: bool, timer: StageTimer
) -> ScanPrediction:
    """Classify `scan`, which was preprocessed from the (N, 3) or (N, 4) `cloud`.

    A dropped point takes the prediction of a kept point within MAX_LABEL_DISTANCE_M, and is otherwise isolated: it
    joins the network input. With `has_fixed_layout`, it does so in a second pass, so that the kept points have the
    labels that a sensor with that layout would get.
    """
    classify_points = partial(pipeline.classify_points, timer=timer)
    if scan.match is None:
        return ScanPrediction(scan, classify_points(scan.network_points, scan.intensity), None, np.empty(0, np.int64))
    kept_count = len(scan.match.kept)
    valid_to_network = scan.match.find_nearest_kept(scan.points, MAX_LABEL_DISTANCE_M)
    isolated_indices = np.flatnonzero(valid_to_network == kept_count)
    valid_to_network[isolated_indices] = kept_count + np.arange(len(isolated_indices))
    extended_scan = _extend_network_input(cloud, scan, scan.match.kept, isolated_indices)
    timer.end_stage("beam matching")
    voxels = classify_points(extended_scan.network_points, extended_scan.intensity)
    if has_fixed_layout and len(isolated_indices):
        voxels = _merge_predictions(classify_points(scan.network_points, scan.intensity), voxels)
    return ScanPrediction(extended_scan, voxels, valid_to_network, isolated_indices)


def _extend_network_input(
    cloud: FloatArray, scan: PreprocessedScan, kept_indices: IntArray, indices: IntArray
) -> PreprocessedScan:
    """Return `scan` with its valid returns at `indices` appended to those at `kept_indices`, the network input."""
    points = take_rows(scan.points, indices)
    if scan.intensity is None:
        return replace(scan, network_points=np.concatenate([scan.network_points, scan.ground.level_points(points)]))
    if not np.array_equal(scan.network_points, take_rows(scan.points, kept_indices)):  # the scan was turned upright
        points = rotate_points(points, make_leveling_rotation(scan.ground.normal))
    intensity = normalize_intensity(cloud[:, 3]).take(scan.valid_indices.take(indices))
    return replace(
        scan,
        network_points=np.concatenate([scan.network_points, points]),
        intensity=np.concatenate([scan.intensity, intensity]),
    )


def _merge_predictions(first: VoxelPredictions, second: VoxelPredictions) -> VoxelPredictions:
    """Return the predictions for the points of `second`, with those of `first` for its leading points."""
    remaining_voxels = second.point_to_voxel[len(first.point_to_voxel) :] + np.uint32(len(first.labels))
    return VoxelPredictions(
        np.concatenate([first.labels, second.labels]),
        np.concatenate([first.confidence, second.confidence]),
        np.concatenate([first.point_to_voxel, remaining_voxels]),
        lambda: torch.cat([first.compute_logits(), second.compute_logits()]),
    )


@jit_serial
def _scatter_indices(values: IntArray, rows: IntArray, row_count: int, fill_value: int) -> IntArray:
    """Return (`row_count`,) uint32 with `values` at `rows`, and `fill_value` elsewhere."""
    scattered = np.empty(row_count, np.uint32)
    scattered[:] = fill_value
    for i in range(len(rows)):
        scattered[np.uint64(rows[i])] = values[i]
    return scattered
