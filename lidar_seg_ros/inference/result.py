"""The result of segmenting one scan."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, UInt8Array
from lidar_seg_ros.inference.class_roles import build_ground_class_mask
from lidar_seg_ros.inference.obstacles import ObstacleFilter
from lidar_seg_ros.inference.pipeline import VoxelPredictions
from lidar_seg_ros.inference.prediction import ScanPrediction
from lidar_seg_ros.preprocessing.ground import GroundPlane


@dataclass(frozen=True)
class Segmentation:
    """Each array has one entry per input point, in input order. The properties are computed when first read."""

    labels: UInt8Array  # indices into Segmenter.class_names; 0 for an invalid return
    confidence: FloatArray  # float32 probability of the label; 0 where the label is 0
    kept: BoolArray  # the points that beam matching kept for the network
    ground: GroundPlane | None  # None if the scan has no valid return
    obstacle_filter: ObstacleFilter = field(repr=False)
    prediction: ScanPrediction | None = field(default=None, repr=False)  # None if the scan has no valid return
    missing_beams: tuple[float, ...] = ()  # elevations of beam_layout that the scan cannot supply, in degrees
    warnings: tuple[str, ...] = ()  # why this result may be wrong
    stage_durations_ms: dict[str, float] = field(default_factory=dict)

    @cached_property
    def obstacles(self) -> BoolArray:
        """(N,): every return outside the ego box, unless both its label and the geometry show that it is ground."""
        return self.obstacle_filter.select_obstacles(self.labels, build_ground_class_mask(self.obstacle_filter.classes))

    @cached_property
    def probabilities(self) -> FloatArray:
        """(N, class count) float32, indexed by label. A row sums to 1, or is 0 where the label is 0."""
        if self.prediction is None:
            return np.zeros((len(self.labels), len(self.obstacle_filter.classes)), np.float32)
        return self.prediction.compute_probabilities()

    @cached_property
    def entropy(self) -> FloatArray:
        """(N,) float32 entropy of `probabilities`, from 0 (certain) to 1 (uniform); NaN where the label is 0."""
        if self.prediction is None:
            return np.full(len(self.labels), np.nan, np.float32)
        return self.prediction.compute_entropy()

    def replace_predictions(self, voxels: VoxelPredictions) -> "Segmentation":
        """Return the result for other `voxels` of the same network points. Every obstacle remains one."""
        if self.prediction is None:
            return self
        prediction = replace(self.prediction, voxels=voxels)
        labels, confidence = prediction.compute_point_labels()
        return replace(self, labels=labels, confidence=confidence, prediction=prediction)
