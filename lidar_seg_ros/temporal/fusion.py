"""Label fusion: each voxel's logits are averaged with those of the adjacent voxels of the previous scan."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from lidar_seg_ros.common.arrays import FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.geometry import transform_points
from lidar_seg_ros.common.jit import jit_serial, take_rows
from lidar_seg_ros.inference.pipeline import VoxelPredictions
from lidar_seg_ros.sparse.numba_backend.cpu_features import LANES
from lidar_seg_ros.temporal.fusion_kernels import (
    PresentVoxels,
    VoxelIndex,
    VoxelScores,
    build_hash_table,
    find_neighbors,
    fuse_voxels,
)
from lidar_seg_ros.temporal.poses import invert_pose
from lidar_seg_ros.temporal.roles import Role

_MIN_CELL_SIZE_M = 0.2
_DECAY = 0.9  # of the history's weight, per scan
# The logit margin by which a class must exceed the previous label to replace it.
_STATIC_HYSTERESIS = 1.4
_MOVABLE_HYSTERESIS = 0.3


class VoxelCloud(NamedTuple):
    """The V voxels of one network pass."""

    centroids: FloatArray  # (V, 3) float32, leveled
    weights: FloatArray  # (V,) float32 point counts; 0 for a voxel without points
    point_indices: IntArray  # (V,) one point of each voxel

    @classmethod
    def from_points(cls, points: FloatArray, predictions: VoxelPredictions) -> "VoxelCloud":
        return cls(*_compute_centroids(points, predictions.point_to_voxel, len(predictions.labels)))


class LabelFusion:
    """Holds the fused voxels of the last scan. `role_table` has the `Role` of each label."""

    def __init__(self, role_table: UInt8Array, voxel_size: float) -> None:
        self._role_table = role_table
        self._class_count = len(role_table) - 1
        self._inverse_cell_size = np.float32(1 / max(voxel_size, _MIN_CELL_SIZE_M))
        self._hysteresis = np.where(role_table < Role.NOISE, _STATIC_HYSTERESIS, _MOVABLE_HYSTERESIS).astype(np.float32)
        self.clear()

    def clear(self) -> None:
        self._store_history(np.empty((0, 3), np.float32), self._allocate_scores(np.empty(0, np.float32)), np.eye(4))

    def compute_overlap(self, points: FloatArray, pose: FloatArray) -> float:
        """Return the fraction of (N, 3) structure `points`, N >= 1, that have a neighbor in the history."""
        roles = np.full(len(points), Role.STRUCTURE, np.uint8)
        rows, neighbors = np.empty((2, 8 * len(points)), np.uint32)
        kernels = np.empty(len(rows), np.float32)
        pair_count = find_neighbors(self._align_points(points, pose), roles, self._index, rows, neighbors, kernels)
        is_above_ground = self._index.roles.take(neighbors[:pair_count]) != Role.GROUND.value
        return np.count_nonzero(np.bincount(rows[:pair_count][is_above_ground])) / len(points)

    def fuse(self, voxels: VoxelCloud, predictions: VoxelPredictions, pose: FloatArray) -> VoxelPredictions:
        """Return the fused `predictions`, which become the history. `pose` moves `voxels` to the fixed frame."""
        scores = self._allocate_scores(voxels.weights.copy())
        present = PresentVoxels(
            self._align_points(voxels.centroids, pose),
            take_rows(self._role_table, predictions.labels),
            *_flatten_rows(predictions.compute_logits().cpu().numpy()),
            self._class_count,
        )
        fuse_voxels(present, scores, self._index, self._scores, self._hysteresis)
        self._store_history(voxels.centroids, scores, pose)
        compute_logits = partial(_break_ties, scores.logits[:, : self._class_count], scores.labels)
        return VoxelPredictions(scores.labels, scores.confidence, predictions.point_to_voxel, compute_logits)

    def _allocate_scores(self, weights: FloatArray) -> VoxelScores:
        logits = np.empty((len(weights), -(-self._class_count // LANES) * LANES), np.float32)
        return VoxelScores(logits, np.empty(len(weights), np.uint8), np.empty_like(weights), weights)

    def _store_history(self, centroids: FloatArray, scores: VoxelScores, pose: FloatArray) -> None:
        records, buckets = build_hash_table(centroids, scores.weights * np.float32(_DECAY), self._inverse_cell_size)
        self._index = VoxelIndex(records, take_rows(self._role_table, scores.labels), buckets, self._inverse_cell_size)
        self._scores = scores
        self._pose = pose

    def _align_points(self, points: FloatArray, pose: FloatArray) -> FloatArray:
        return transform_points(points, (invert_pose(self._pose) @ pose)[:3].astype(np.float32))


def _flatten_rows(logits: FloatArray) -> tuple[FloatArray, int]:
    """Return a flat float32 view of `logits`, whose rows a back end may have padded, and its row stride."""
    if logits.dtype != np.float32 or logits.strides[1] != logits.itemsize:
        logits = np.ascontiguousarray(logits, np.float32)
    row_stride = logits.strides[0] // logits.itemsize
    size = (len(logits) - 1) * row_stride + logits.shape[1]
    return np.lib.stride_tricks.as_strided(logits, (size,), (logits.itemsize,)), row_stride


def _break_ties(logits: FloatArray, labels: UInt8Array) -> torch.Tensor:
    """Return `logits` in which each label that the hysteresis retained is the maximum, by a negligible margin."""
    indices = np.flatnonzero(logits.argmax(axis=1) != labels - 1)
    adjusted = logits.copy()
    adjusted[indices, labels[indices] - 1] = logits[indices].max(axis=1) + 1e-4
    return torch.from_numpy(adjusted)


@jit_serial
def _compute_centroids(
    points: FloatArray, point_to_voxel: IntArray, voxel_count: int
) -> tuple[FloatArray, FloatArray, IntArray]:
    centroids = np.zeros((voxel_count, 3), np.float32)
    point_counts = np.zeros(voxel_count, np.float32)
    point_indices = np.zeros(voxel_count, np.int32)
    for i in range(len(points)):
        voxel = point_to_voxel[i]
        for axis in range(3):
            centroids[voxel, axis] += points[i, axis]
        point_counts[voxel] += np.float32(1)
        point_indices[voxel] = i
    for voxel in range(voxel_count):
        scale = np.float32(1) / max(point_counts[voxel], np.float32(1))
        for axis in range(3):
            centroids[voxel, axis] *= scale
    return centroids, point_counts, point_indices
