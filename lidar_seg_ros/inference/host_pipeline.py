"""Voxelization and features on the CPU, and the network on any back end."""

import torch

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.inference.pipeline import VoxelPredictions
from lidar_seg_ros.model.network import FusedNetwork
from lidar_seg_ros.preprocessing.features import compute_raw_features, compute_shape_features


class HostPipeline:
    def __init__(self, network: FusedNetwork, voxel_size: float) -> None:
        self._network = network
        self._voxel_size = voxel_size

    def warm_up(self) -> None:
        """The first scan compiles every kernel, so there is nothing to prepare."""

    def classify_points(self, points: FloatArray, intensity: FloatArray | None, timer: StageTimer) -> VoxelPredictions:
        if intensity is None:
            voxels, features = compute_shape_features(points, self._voxel_size)
        else:
            voxels, features = compute_raw_features(points, intensity, self._voxel_size)
        timer.end_stage("voxelization")
        grid = self._network.backend.build_grid(voxels.keys, self._network.levels)
        labels, confidence, compute_logits = self._network(grid, torch.from_numpy(features))
        predictions = VoxelPredictions(
            labels.cpu().numpy(), confidence.cpu().numpy(), voxels.point_to_voxel, compute_logits
        )
        timer.end_stage("network")
        return predictions
