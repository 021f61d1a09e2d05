"""From leveled points to voxel labels in one CUDA graph."""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.inference.gpu.cuda_graph import CudaGraphRunner
from lidar_seg_ros.inference.gpu.features import compute_voxel_features
from lidar_seg_ros.inference.pipeline import VoxelPredictions
from lidar_seg_ros.model.network import FusedNetwork
from lidar_seg_ros.sparse.triton_backend.launch import round_up_capacity

GRAPH_CAPACITIES = (1 << 15, 1 << 16, 1 << 17, 1 << 18)


class CudaGraphPipeline:
    """A scan uses the smallest of `capacities` that holds its points.

    A larger scan gets temporary buffers and the same kernels, launched one by one.
    """

    def __init__(self, network: FusedNetwork, voxel_size: float, capacities: tuple[int, ...] | None = None) -> None:
        self._network = network
        self._voxel_size = voxel_size
        self._device = network.backend.device
        is_cuda = self._device.type == "cuda"  # otherwise Triton's interpreter runs the kernels
        self._capacities = (GRAPH_CAPACITIES if is_cuda else ()) if capacities is None else capacities
        self._memory_pool = torch.cuda.graph_pool_handle() if is_cuda else None
        self._runners: dict[int, CudaGraphRunner] = {}
        self._lock = threading.Lock()  # all graphs use one memory pool

    def warm_up(self) -> None:
        # The largest first, so that the others fit into its memory.
        with self._lock:
            for capacity in reversed(self._capacities):
                self._get_runner(capacity)

    def classify_points(self, points: FloatArray, intensity: FloatArray | None, timer: StageTimer) -> VoxelPredictions:
        with self._lock:
            runner = self._get_runner(len(points))
            arrays, logits = runner.run([points, np.array([len(points)])], len(points))
            labels, confidence, point_to_voxel, (voxel_count, *_) = arrays
            logits = logits[:voxel_count].clone()  # the next scan overwrites the graph's outputs
        timer.end_stage("voxelization and network")
        return VoxelPredictions(
            labels[:voxel_count], confidence[:voxel_count], point_to_voxel.view(np.uint32), lambda: logits
        )

    def run_on_device(self, points: Tensor, point_count: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Return the tensors to download, and the logits."""
        tables, features, point_to_voxel = compute_voxel_features(
            points, point_count, self._voxel_size, self._network.levels
        )
        labels, confidence, compute_logits = self._network(tables, features)
        return (labels, confidence, point_to_voxel, tables.voxel_counts), compute_logits()

    def _get_runner(self, point_count: int) -> CudaGraphRunner:
        capacity = next((capacity for capacity in self._capacities if point_count <= capacity), None)
        if capacity is None:
            return self._create_runner(round_up_capacity(point_count), None)
        if capacity not in self._runners:
            self._runners[capacity] = self._create_runner(capacity, self._memory_pool)
        return self._runners[capacity]

    def _create_runner(self, capacity: int, memory_pool: Any) -> CudaGraphRunner:
        points = torch.empty((capacity, 3), device=self._device)
        point_count = torch.zeros(1, dtype=torch.int32, device=self._device)
        return CudaGraphRunner(self.run_on_device, (points, point_count), memory_pool)
