"""The interface between the network and a sparse convolution library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from lidar_seg_ros.common.arrays import IntArray

if TYPE_CHECKING:  # the processes that only compile kernels must not spend seconds on importing torch
    import torch
    from torch import Tensor


class ConvType(Enum):
    """Which voxels contribute to an output voxel. Weights are [offset, in, out], with offsets in x, y, z order."""

    POINT = "1x1x1"
    SUBMANIFOLD = "3x3x3 on the same voxels"
    DOWN = "2x2x2 with stride 2"
    UP = "the transpose of DOWN"

    # Enum's __hash__ is a Python call, and every layer looks up its kernel map by ConvSpec.
    __hash__ = object.__hash__

    @property
    def offsets(self) -> int:
        """The number of kernel offsets."""
        return {ConvType.POINT: 1, ConvType.SUBMANIFOLD: 27}.get(self, 8)


class ConvSpec(NamedTuple):
    """A convolution type at a resolution level. DOWN and UP connect `level` and the coarser `level + 1`."""

    conv_type: ConvType
    level: int

    @property
    def source_level(self) -> int:
        return self.level + (self.conv_type is ConvType.UP)

    @property
    def target_level(self) -> int:
        return self.level + (self.conv_type is ConvType.DOWN)


# A back end's representation of the voxels and kernel maps of one scan or batch. Features at level 0 are in the
# order of the keys that it was built from. At other levels the back end chooses the order.
SparseGrid: TypeAlias = Any
# One row per voxel: a tensor in training, and a back-end-specific array in inference.
Features: TypeAlias = Any
# The one or two inputs of a convolution, which represent their concatenation along the channels.
ConvInputs: TypeAlias = tuple[Features, ...]
# (grid, inputs, residual) -> convolution + bias + residual, optionally followed by ReLU.
FusedConvolution: TypeAlias = Callable[[SparseGrid, ConvInputs, Features | None], Features]


class HeadOutput(NamedTuple):
    labels: Tensor  # (voxels,) uint8: the top class, counted from 1
    confidence: Tensor  # (voxels,) float32: its probability
    compute_logits: Callable[[], Tensor]  # (voxels, classes) float32; costs nothing unless it is called


FusedHead: TypeAlias = Callable[[SparseGrid, ConvInputs], HeadOutput]


class Backend(Protocol):
    """A back end may also define a faster `apply_batch_norm`, which replaces that of `autograd.py`."""

    name: str
    device: torch.device
    training_dtype: torch.dtype  # of the features that training passes to `convolve`; float16 needs loss scaling
    supports_backward: bool
    is_thread_safe: bool  # whether several threads may run inference at once
    supports_static_shapes: bool  # whether voxel counts stay on the device, as a CUDA graph requires

    def build_grid(self, keys: IntArray, levels: int) -> SparseGrid:
        """Build the grid of `Voxels.keys` and `levels - 1` coarser levels."""

    def convolve(self, grid: SparseGrid, spec: ConvSpec, inputs: ConvInputs, weight: Tensor, /) -> Tensor:
        """A differentiable convolution."""

    def prepare_features(self, features: Tensor) -> Features:
        """Convert features to the input format of fused convolutions."""

    def fuse_convolution(
        self, spec: ConvSpec, weights: Sequence[Tensor], bias: Tensor, relu: bool, /
    ) -> FusedConvolution:
        """Pack the weight of each input once, for inference. Inputs must be prepared features or ReLU outputs."""

    def fuse_head(self, weights: Sequence[Tensor], bias: Tensor) -> FusedHead:
        """Like `fuse_convolution`, for the 1x1x1 convolution that computes the logits."""
