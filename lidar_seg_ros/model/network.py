"""The sparse-voxel U-Net, for every back end, in training and in inference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from lidar_seg_ros.common.config import StrictModel
from lidar_seg_ros.sparse.autograd import apply_batch_norm
from lidar_seg_ros.sparse.backend import Backend, ConvInputs, ConvSpec, ConvType, Features, HeadOutput, SparseGrid
from lidar_seg_ros.sparse.voxels import MAX_LEVELS

Width = Annotated[int, Field(ge=1, le=2048)]


class ArchitectureConfig(StrictModel, frozen=True):
    """A stem at the finest level, then stages that each halve, and later double, the resolution."""

    stem_width: Width
    down_widths: tuple[Width, ...] = Field(min_length=1, max_length=MAX_LEVELS - 1)
    down_blocks: tuple[Annotated[int, Field(ge=1, le=64)], ...]
    up_widths: tuple[Width, ...]
    up_blocks: tuple[Annotated[int, Field(ge=0, le=64)], ...]

    @model_validator(mode="after")
    def _check_stage_counts(self) -> "ArchitectureConfig":
        lengths = [len(values) for values in (self.down_widths, self.down_blocks, self.up_widths, self.up_blocks)]
        if len(set(lengths)) > 1:
            raise ValueError(f"down_widths, down_blocks, up_widths and up_blocks must be equally long, got {lengths}")
        return self


class _ConvBnRelu(nn.Module):
    """Convolution, BatchNorm, residual and ReLU, which inference fuses into one kernel."""

    def __init__(
        self, conv_type: ConvType, level: int, in_channels: tuple[int, ...], out_channels: int, relu: bool = True
    ) -> None:
        super().__init__()
        self.spec = ConvSpec(conv_type, level)
        self.in_channels = in_channels
        self.relu = relu
        self.weight = nn.Parameter(torch.empty(conv_type.offsets, sum(in_channels), out_channels))
        bound = (3 / (conv_type.offsets * sum(in_channels))) ** 0.5
        nn.init.uniform_(self.weight, -bound, bound)
        self.norm = nn.BatchNorm1d(out_channels, momentum=0.02)

    def fold_batch_norm(self) -> tuple[tuple[Tensor, ...], Tensor]:
        """Return the weight of each input, and the bias, of the equivalent convolution without BatchNorm."""
        norm = self.norm
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return (self.weight * scale).split_with_sizes(self.in_channels, 1), norm.bias - norm.running_mean * scale


# (layer, inputs, residual) -> output. It is the only difference between training and inference.
_LayerFunction: TypeAlias = Callable[[_ConvBnRelu, ConvInputs, Features | None], Features]


class _ResidualBlock(nn.Module):
    def __init__(self, level: int, in_channels: tuple[int, ...], out_channels: int) -> None:
        super().__init__()
        self.first = _ConvBnRelu(ConvType.SUBMANIFOLD, level, in_channels, out_channels)
        self.second = _ConvBnRelu(ConvType.SUBMANIFOLD, level, (out_channels,), out_channels)
        self.shortcut = None
        if in_channels != (out_channels,):
            self.shortcut = _ConvBnRelu(ConvType.POINT, level, in_channels, out_channels, relu=False)

    def apply_layers(self, apply_layer: _LayerFunction, inputs: ConvInputs) -> ConvInputs:
        residual = inputs[0] if self.shortcut is None else apply_layer(self.shortcut, inputs, None)
        return (apply_layer(self.second, (apply_layer(self.first, inputs, None),), residual),)


class _UNetStage(nn.Module):
    """A change of resolution, an optional skip connection, and residual blocks."""

    def __init__(
        self, resample: _ConvBnRelu, level: int, block_in_channels: tuple[int, ...], width: int, block_count: int
    ) -> None:
        super().__init__()
        self.resample = resample
        self.blocks: Any = nn.ModuleList(
            _ResidualBlock(level, (width,) if index else block_in_channels, width) for index in range(block_count)
        )
        self.out_channels = (width,) if block_count else block_in_channels

    def apply_layers(self, apply_layer: _LayerFunction, inputs: ConvInputs, skip: ConvInputs = ()) -> ConvInputs:
        inputs = (apply_layer(self.resample, inputs, None), *skip)
        for block in self.blocks:
            inputs = block.apply_layers(apply_layer, inputs)
        return inputs


class UNet(nn.Module):
    def __init__(self, architecture: ArchitectureConfig, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.levels = len(architecture.down_widths) + 1
        width = architecture.stem_width
        self.stem: Any = nn.ModuleList(_ConvBnRelu(ConvType.SUBMANIFOLD, 0, (n,), width) for n in (in_channels, width))
        self.down: Any = nn.ModuleList()
        self.up: Any = nn.ModuleList()
        skip_widths: list[int] = []
        for stage_width, block_count in zip(architecture.down_widths, architecture.down_blocks, strict=True):
            level = len(skip_widths)
            skip_widths.append(width)
            downsample = _ConvBnRelu(ConvType.DOWN, level, (width,), width)
            self.down.append(_UNetStage(downsample, level + 1, (width,), stage_width, block_count))
            width = stage_width
        self.head_in_channels: tuple[int, ...] = (width,)
        for stage_width, block_count in zip(architecture.up_widths, architecture.up_blocks, strict=True):
            block_in_channels = stage_width, skip_widths.pop()
            level = len(skip_widths)
            upsample = _ConvBnRelu(ConvType.UP, level, self.head_in_channels, stage_width)
            stage = _UNetStage(upsample, level, block_in_channels, stage_width, block_count)
            self.up.append(stage)
            self.head_in_channels = stage.out_channels
        self.head = nn.Linear(sum(self.head_in_channels), class_count)

    def apply_layers(self, apply_layer: _LayerFunction, features: Features) -> ConvInputs:
        """Run every layer before the head, and return the head's inputs."""
        inputs: ConvInputs = (features,)
        for layer in self.stem:
            inputs = (apply_layer(layer, inputs, None),)
        skips = []
        for stage in self.down:
            skips.append(inputs)
            inputs = stage.apply_layers(apply_layer, inputs)
        for stage in self.up:
            inputs = stage.apply_layers(apply_layer, inputs, skips.pop())
        return inputs

    def split_head_weight(self) -> tuple[Tensor, ...]:
        """Return the head's [1, in, classes] weight of each input."""
        return self.head.weight.T[None].split_with_sizes(self.head_in_channels, 1)

    @torch.no_grad()
    def scale_temperature(self, temperature: float) -> None:
        """Divide the logits by `temperature`, which changes the confidence and no label."""
        self.head.weight.div_(temperature)
        self.head.bias.div_(temperature)

    def forward(self, backend: Backend, grid: SparseGrid, features: Tensor) -> Tensor:
        """Return differentiable (voxels, classes) float32 logits."""
        normalize = getattr(backend, "apply_batch_norm", apply_batch_norm)

        def apply_layer(layer: _ConvBnRelu, inputs: ConvInputs, residual: Tensor | None) -> Tensor:
            return normalize(layer.norm, backend.convolve(grid, layer.spec, inputs, layer.weight), residual, layer.relu)

        head_inputs = self.apply_layers(apply_layer, features)
        logits = backend.convolve(grid, ConvSpec(ConvType.POINT, 0), head_inputs, self.head.weight.T[None])
        return logits.float() + self.head.bias


class FusedNetwork:
    """A network for inference on one back end, with BatchNorm, residuals and ReLU fused into the convolutions.

    Each channel is divided by a factor, and the weights that read it are multiplied by that factor. The result is the
    same, but quantization then costs the same accuracy however training happened to scale the channels.
    """

    @torch.no_grad()
    def __init__(self, network: UNet, backend: Backend) -> None:
        self.backend = backend
        self.levels = network.levels
        self._network = network
        connections, head_inputs = _equalize_channels(network)
        self._convolutions = {}
        for layer, (inputs, output) in connections.items():
            weights, bias = layer.fold_batch_norm()
            weights = _scale_inputs([weight / output.factors for weight in weights], inputs)
            self._convolutions[layer] = backend.fuse_convolution(layer.spec, weights, bias / output.factors, layer.relu)
        head_weights = _scale_inputs(network.split_head_weight(), head_inputs)
        self._head = backend.fuse_head(head_weights, network.head.bias.detach())

    def __call__(self, grid: SparseGrid, features: Tensor) -> HeadOutput:
        head_inputs = self._network.apply_layers(
            lambda layer, inputs, residual: self._convolutions[layer](grid, inputs, residual),
            self.backend.prepare_features(features),
        )
        return self._head(grid, head_inputs)


@dataclass
class _Channels:
    """Per-channel statistics of a layer's output. Layers whose outputs a residual adds up share one instance."""

    square_ranges: Tensor  # the expected magnitude, squared
    square_gains: Tensor  # the squared weights that read each channel, relative to the ranges that they produce

    @property
    def factors(self) -> Tensor:
        """The divisors that balance the rounding errors of features and of weights."""
        ranges, gains = (values + 1e-6 * values.mean() + 1e-12 for values in (self.square_ranges, self.square_gains))
        factors: Tensor = (ranges / gains) ** 0.25
        return factors / factors.log().mean().exp()


def _equalize_channels(
    network: UNet,
) -> tuple[dict[_ConvBnRelu, tuple[Sequence[_Channels], _Channels]], Sequence[_Channels]]:
    """Return the inputs and the output of each layer, and the inputs of the head. It needs no data."""
    connections: dict[_ConvBnRelu, tuple[Sequence[_Channels], _Channels]] = {}

    def apply_layer(layer: _ConvBnRelu, inputs: ConvInputs, residual: _Channels | None) -> _Channels:
        square_ranges = layer.norm.weight.square() + (layer.norm.bias.relu() / 2).square()
        output = residual or _Channels(torch.zeros_like(square_ranges), torch.zeros_like(square_ranges))
        output.square_ranges += square_ranges
        connections[layer] = inputs, output
        return output

    def add_gains(weights: Sequence[Tensor], inputs: Sequence[_Channels]) -> None:
        gains = [weight.square().sum(dim=(0, 2)) for weight in weights]
        for gain, channels in zip(gains, inputs, strict=True):
            channels.square_gains += gain

    one = network.head.bias.new_ones(1)
    head_inputs = network.apply_layers(apply_layer, _Channels(one, one))
    add_gains(network.split_head_weight(), head_inputs)
    for layer, (inputs, output) in list(connections.items())[1:]:  # the input features stay as they are
        inverse_ranges = (output.square_ranges + 1e-6 * output.square_ranges.mean() + 1e-12).rsqrt()
        add_gains([weight * inverse_ranges for weight in layer.fold_batch_norm()[0]], inputs)
    return connections, head_inputs


def _scale_inputs(weights: Sequence[Tensor], inputs: Sequence[_Channels]) -> tuple[Tensor, ...]:
    return tuple(weight * channels.factors[:, None] for weight, channels in zip(weights, inputs, strict=True))
