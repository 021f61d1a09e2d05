"""The back end that applies the Numba kernels to torch tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lidar_seg_ros.common.allocator import retain_freed_memory
from lidar_seg_ros.common.arrays import FeatureArray, FloatArray, IntArray
from lidar_seg_ros.sparse.autograd import apply_batch_norm, apply_convolution
from lidar_seg_ros.sparse.backend import ConvInputs, ConvSpec, ConvType, FusedConvolution, FusedHead, HeadOutput
from lidar_seg_ros.sparse.numba_backend.batch_norm import FusedBatchNorm, is_fusable
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_BF16, HAS_INT8, IN_CHANNEL_MULTIPLE, LANES
from lidar_seg_ros.sparse.numba_backend.kernel_map import KernelMapCache
from lidar_seg_ros.sparse.numba_backend.kernels import QUANTIZED, Activation, conv_forward
from lidar_seg_ros.sparse.numba_backend.packing import PackedWeights, pack_weights, quantize_weights
from lidar_seg_ros.sparse.numba_backend.tensors import pad_to_multiple, view_as_array
from lidar_seg_ros.sparse.numba_backend.weight_gradient import conv_backward_weight


class NumbaBackend:
    """Infers in int8 and trains in bfloat16, where the CPU supports them. `exact` forces float32."""

    name = "numba"
    device = torch.device("cpu")
    training_dtype = torch.float32
    supports_backward = True
    is_thread_safe = True
    supports_static_shapes = False

    def __init__(self, exact: bool = False) -> None:
        self.is_quantized = HAS_INT8 and not exact
        self.dtype = torch.bfloat16 if HAS_BF16 and not exact else torch.float32  # of the outputs of `convolve`
        retain_freed_memory()

    def build_grid(self, keys: IntArray, levels: int) -> KernelMapCache:
        return KernelMapCache(keys, levels)

    def convolve(self, grid: KernelMapCache, spec: ConvSpec, inputs: ConvInputs, weight: Tensor) -> Tensor:
        return apply_convolution(self, grid, spec, tuple(features.to(self.dtype) for features in inputs), weight)

    def apply_batch_norm(self, norm: nn.BatchNorm1d, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        if not is_fusable(norm, x):
            return apply_batch_norm(norm, x, residual, relu)
        output: Tensor = FusedBatchNorm.apply(norm, relu, x, residual, norm.weight, norm.bias)
        return output

    def conv_forward(
        self, grid: KernelMapCache, spec: ConvSpec, inputs: ConvInputs, weights: tuple[Tensor, ...]
    ) -> Tensor:
        packed = pack_weights([_pad_weight(weight.to(self.dtype), IN_CHANNEL_MULTIPLE) for weight in weights])
        arrays = [self.prepare_features(features) for features in inputs]
        output = conv_forward(grid[spec], arrays, packed, np.zeros_like(packed.scales))
        return torch.from_numpy(output).view(self.dtype)[:, : weights[0].shape[2]].contiguous()

    def conv_backward_weight(self, grid: KernelMapCache, spec: ConvSpec, features: Tensor, gradient: Tensor) -> Tensor:
        x, dy = (view_as_array(pad_to_multiple(tensor, LANES).contiguous()) for tensor in (features, gradient))
        return torch.from_numpy(conv_backward_weight(grid[spec], x, dy)[:, : features.shape[1], : gradient.shape[1]])

    def prepare_features(self, features: Tensor) -> FeatureArray:
        return view_as_array(pad_to_multiple(features, IN_CHANNEL_MULTIPLE).contiguous())

    def fuse_convolution(self, spec: ConvSpec, weights: Sequence[Tensor], bias: Tensor, relu: bool) -> FusedConvolution:
        layer = _FusedLayer(spec, weights, pad_to_multiple(bias, LANES).numpy())
        activation = (
            Activation.NONE if not relu else Activation.QUANTIZED_RELU if self.is_quantized else Activation.RELU
        )
        return lambda grid, inputs, residual: layer.convolve(grid, inputs, residual, activation)

    def fuse_head(self, weights: Sequence[Tensor], bias: Tensor) -> FusedHead:
        padded_bias = pad_to_multiple(bias, LANES, fill_value=-1e30).numpy()
        layer = _FusedLayer(ConvSpec(ConvType.POINT, 0), weights, padded_bias)

        def classify_voxels(grid: KernelMapCache, inputs: ConvInputs) -> HeadOutput:
            class_indices, confidence = layer.convolve(grid, inputs, None, Activation.TOP_CLASS).T
            return HeadOutput(
                torch.from_numpy(class_indices.astype(np.uint8) + np.uint8(1)),
                torch.from_numpy(confidence.copy()),
                lambda: torch.from_numpy(layer.convolve(grid, inputs, None, Activation.NONE)[:, : len(bias)]),
            )

        return classify_voxels


class _FusedLayer:
    """Packs its weights on the first call, which shows whether its inputs are quantized or, as the stem's, float32."""

    def __init__(self, spec: ConvSpec, weights: Sequence[Tensor], padded_bias: FloatArray) -> None:
        self._spec = spec
        self._weights = [weight.detach().clone() for weight in weights]
        self._bias = padded_bias
        self._packed: PackedWeights | None = None

    def convolve(
        self, grid: KernelMapCache, inputs: ConvInputs, residual: FeatureArray | None, activation: Activation
    ) -> FeatureArray:
        if self._packed is None:
            if inputs[0].dtype == QUANTIZED:
                self._packed = quantize_weights([_pad_weight(weight, LANES) for weight in self._weights])
            else:
                self._packed = pack_weights([_pad_weight(weight, IN_CHANNEL_MULTIPLE) for weight in self._weights])
        return conv_forward(grid[self._spec], inputs, self._packed, self._bias, residual, activation)


def _pad_weight(weight: Tensor, in_channel_multiple: int) -> FeatureArray:
    return view_as_array(pad_to_multiple(pad_to_multiple(weight, in_channel_multiple, axis=1), LANES))
