"""The interface of the stages that differ by device: voxelization, features and the network."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from lidar_seg_ros.common.arrays import FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.timing import StageTimer


class VoxelPredictions(NamedTuple):
    """The network's output for K points in V voxels."""

    labels: UInt8Array  # (V,), counted from 1
    confidence: FloatArray  # (V,) float32
    point_to_voxel: IntArray  # (K,) uint32
    compute_logits: Callable[[], Tensor]  # (V, classes) float32, on the back end's device

    def compute_probabilities(self) -> FloatArray:
        """Return (V, classes) float32. Column c is label c + 1, since the network has no output for "unlabeled"."""
        # Not torch's softmax, which would start a second thread pool in each worker thread.
        logits = self.compute_logits().cpu().numpy()
        probabilities: FloatArray = np.ascontiguousarray(logits) - logits.max(axis=1, keepdims=True)
        np.exp(probabilities, out=probabilities)
        probabilities *= 1 / np.einsum("ij->i", probabilities)[:, None]
        return probabilities


class Pipeline(Protocol):
    def warm_up(self) -> None: ...

    def classify_points(self, points: FloatArray, intensity: FloatArray | None, timer: StageTimer) -> VoxelPredictions:
        """Classify (K, 3) float32 `points`, K >= 1. `intensity` is (K,) for raw features, and otherwise None."""
