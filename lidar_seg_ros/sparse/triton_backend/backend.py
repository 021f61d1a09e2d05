"""The Triton kernels as a back end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lidar_seg_ros.common.arrays import IntArray
from lidar_seg_ros.sparse.autograd import apply_convolution
from lidar_seg_ros.sparse.backend import ConvInputs, ConvSpec, ConvType, FusedConvolution, FusedHead, HeadOutput
from lidar_seg_ros.sparse.triton_backend import kernels
from lidar_seg_ros.sparse.triton_backend.kernel_map import PADDING_KEY, NeighborTables, build_neighbor_tables
from lidar_seg_ros.sparse.triton_backend.launch import round_up_capacity


class TritonBackend:
    """Inference is in float16, and training in the dtype of the features. Sums are always float32."""

    name = "triton"
    training_dtype = torch.float16
    supports_backward = True
    is_thread_safe = True
    supports_static_shapes = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def build_grid(self, keys: IntArray, levels: int) -> NeighborTables:
        """Features on this grid have no padding rows, which BatchNorm would count."""
        padded_keys = torch.empty(
            round_up_capacity(len(keys)), dtype=torch.int64, pin_memory=self.device.type == "cuda"
        )
        padded_keys.numpy()[: len(keys)] = keys
        padded_keys.numpy()[len(keys) :] = PADDING_KEY
        tables = build_neighbor_tables(padded_keys.to(self.device, non_blocking=True), levels)
        # Counting on the host avoids a synchronization. Adjacent keys that differ above a level's bits start a voxel.
        differences = keys[1:] ^ keys[:-1]
        row_counts = [1 + int(np.count_nonzero(differences >= 1 << 3 * level)) for level in range(levels)]
        return replace(tables, row_counts=row_counts)

    def convolve(self, grid: NeighborTables, spec: ConvSpec, inputs: ConvInputs, weight: Tensor) -> Tensor:
        return apply_convolution(self, grid, spec, tuple(features.contiguous() for features in inputs), weight)

    def conv_forward(
        self, grid: NeighborTables, spec: ConvSpec, inputs: ConvInputs, weights: tuple[Tensor, ...]
    ) -> Tensor:
        dtype = inputs[0].dtype
        weights = tuple(weight.to(dtype, memory_format=torch.contiguous_format).contiguous() for weight in weights)
        return kernels.convolve(grid, spec, inputs, weights)

    def conv_backward_weight(self, grid: NeighborTables, spec: ConvSpec, features: Tensor, gradient: Tensor) -> Tensor:
        return kernels.compute_weight_gradient(grid, spec, features, gradient)

    def prepare_features(self, features: Tensor) -> Tensor:
        return features.to(self.device, torch.float16).contiguous()

    def fuse_convolution(self, spec: ConvSpec, weights: Sequence[Tensor], bias: Tensor, relu: bool) -> FusedConvolution:
        half_weights = tuple(map(self.prepare_features, weights))
        bias = bias.to(self.device)
        return lambda grid, inputs, residual: kernels.convolve(grid, spec, inputs, half_weights, bias, residual, relu)

    def fuse_head(self, weights: Sequence[Tensor], bias: Tensor) -> FusedHead:
        half_weights = tuple(map(self.prepare_features, weights))
        bias = bias.to(self.device)

        def classify_voxels(grid: NeighborTables, inputs: ConvInputs) -> HeadOutput:
            spec = ConvSpec(ConvType.POINT, 0)
            logits = kernels.convolve(grid, spec, inputs, half_weights, bias, dtype=torch.float32)
            return HeadOutput(*kernels.compute_top_class(logits, grid.voxel_counts), lambda: logits)

        return classify_voxels
