"""A back end that uses spconv's layers and kernel maps, on the CPU or on CUDA."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lidar_seg_ros.common.arrays import IntArray
from lidar_seg_ros.sparse.backend import ConvInputs, ConvSpec, ConvType, FusedConvolution, FusedHead, HeadOutput
from lidar_seg_ros.sparse.voxels import decode_morton_keys

# The latest SparseConvTensor of each level. spconv caches its kernel maps in them.
SpconvGrid = dict[int, Any]


class SpconvBackend:
    """Inference is in float16 on CUDA and float32 on the CPU. Training uses the dtype of the features."""

    name = "spconv"
    is_thread_safe = False
    supports_static_shapes = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._dtype = torch.float16 if device.type == "cuda" else torch.float32
        self.training_dtype = self._dtype
        self.supports_backward = device.type == "cuda"
        self._spconv = self._import_library()
        self._training_layers: dict[tuple[ConvSpec, torch.Size], Any] = {}

    def build_grid(self, keys: IntArray, levels: int) -> SpconvGrid:
        cells = decode_morton_keys(keys)
        indices = torch.nn.functional.pad(torch.from_numpy(cells), (1, 0)).to(self.device)
        # A strided layer drops the last cell of an odd extent, so the shape must be even at every level.
        stride = 1 << levels
        shape = [(int(cells[:, axis].max()) // stride + 1) * stride for axis in range(3)]
        empty_features = torch.empty((len(cells), 0), device=self.device)
        return {0: self._spconv.SparseConvTensor(empty_features, indices, shape, batch_size=1)}

    def convolve(self, grid: SpconvGrid, spec: ConvSpec, inputs: ConvInputs, weight: Tensor) -> Tensor:
        weight = weight.to(inputs[0].dtype)
        if spec.conv_type is ConvType.POINT:
            return _concatenate_channels(inputs) @ weight[0]
        key = spec, weight.shape
        if key not in self._training_layers:
            self._training_layers[key] = self._build_layer(spec, weight)
        layer = self._training_layers[key]
        layer.weight = _convert_weight(weight, layer.weight.shape)
        return self._apply_layer(layer, grid, spec, _concatenate_channels(inputs))

    def prepare_features(self, features: Tensor) -> Tensor:
        return features.to(self.device, self._dtype)

    def fuse_convolution(self, spec: ConvSpec, weights: Sequence[Tensor], bias: Tensor, relu: bool) -> FusedConvolution:
        weight = self.prepare_features(_concatenate_channels(weights))
        bias = self.prepare_features(bias)
        layer = None if spec.conv_type is ConvType.POINT else self._build_layer(spec, weight).eval()
        # spconv fuses the bias on CUDA, and rejects a bias on the CPU.
        if layer is not None and self.device.type == "cuda":
            layer.bias = torch.nn.Parameter(bias, requires_grad=False)

        def apply_fused_convolution(grid: SpconvGrid, inputs: ConvInputs, residual: Tensor | None) -> Tensor:
            if layer is None:
                output = torch.addmm(bias, _concatenate_channels(inputs), weight[0])
            else:
                output = self._apply_layer(layer, grid, spec, _concatenate_channels(inputs))
                if layer.bias is None:
                    output += bias
            if residual is not None:
                output += residual
            return output.relu_() if relu else output

        return apply_fused_convolution

    def fuse_head(self, weights: Sequence[Tensor], bias: Tensor) -> FusedHead:
        compute_logits = self.fuse_convolution(ConvSpec(ConvType.POINT, 0), weights, bias, relu=False)

        def classify_voxels(grid: SpconvGrid, inputs: ConvInputs) -> HeadOutput:
            logits = compute_logits(grid, inputs, None).float()
            confidence, class_indices = logits.softmax(dim=1).max(dim=1)
            return HeadOutput((class_indices + 1).to(torch.uint8), confidence, lambda: logits)

        return classify_voxels

    def _import_library(self) -> Any:
        return import_module("spconv.pytorch")

    def _apply_layer(self, layer: Any, grid: SpconvGrid, spec: ConvSpec, features: Tensor) -> Tensor:
        grid[spec.target_level] = self._call_layer(layer, grid[spec.source_level].replace_feature(features))
        output: Tensor = grid[spec.target_level].features
        return output

    def _call_layer(self, layer: Any, sparse_tensor: Any) -> Any:
        """Call `layer` on one thread: with more, spconv's CPU kernels return wrong rows."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return layer(sparse_tensor)
        finally:
            torch.set_num_threads(thread_count)

    def _build_layer(self, spec: ConvSpec, weight: Tensor) -> Any:
        channels = weight.shape[1:]
        # A CUDA build selects a GPU algorithm even when its input is on the CPU.
        options = {"bias": False, "algo": self._spconv.ConvAlgo.Native if self.device.type == "cpu" else None}
        if spec.conv_type is ConvType.SUBMANIFOLD:
            layer = self._spconv.SubMConv3d(*channels, 3, indice_key=f"submanifold{spec.level}", **options)
        elif spec.conv_type is ConvType.DOWN:
            layer = self._spconv.SparseConv3d(*channels, 2, 2, indice_key=f"down{spec.level}", **options)
        else:
            layer = self._spconv.SparseInverseConv3d(*channels, 2, f"down{spec.level}", **options)
        # Replacing the parameter with a plain tensor propagates gradients to `weight`.
        shape = layer.weight.shape
        del layer.weight
        layer.weight = _convert_weight(weight, shape)
        return layer


def _convert_weight(weight: Tensor, spconv_shape: torch.Size) -> Tensor:
    return weight.permute(2, 0, 1).contiguous().view(spconv_shape)


def _concatenate_channels(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim=1)
