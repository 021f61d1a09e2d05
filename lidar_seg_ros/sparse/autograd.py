"""Differentiable layers: a convolution from a back end's forward and weight gradient kernels, and BatchNorm."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lidar_seg_ros.sparse.backend import ConvInputs, ConvSpec, ConvType, SparseGrid

_TRANSPOSED_TYPES = {ConvType.DOWN: ConvType.UP, ConvType.UP: ConvType.DOWN}


class ConvKernels(Protocol):
    def conv_forward(
        self, grid: SparseGrid, spec: ConvSpec, inputs: ConvInputs, weights: tuple[Tensor, ...], /
    ) -> Tensor:
        """The convolution of detached tensors."""

    def conv_backward_weight(self, grid: SparseGrid, spec: ConvSpec, features: Tensor, gradient: Tensor, /) -> Tensor:
        """The gradient with respect to the [offset, in, out] weight of the input `features`."""


def apply_convolution(
    kernels: ConvKernels, grid: SparseGrid, spec: ConvSpec, inputs: ConvInputs, weight: Tensor
) -> Tensor:
    output: Tensor = _Convolution.apply(kernels, grid, spec, weight, *inputs)
    return output


def apply_batch_norm(norm: nn.BatchNorm1d, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Return norm(x) + residual, with an optional ReLU, by torch's operators."""
    output: Tensor = norm(x)
    if residual is not None:
        output += residual
    return output.relu_() if relu else output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ConvKernels, grid: SparseGrid, spec: ConvSpec, weight: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.save_for_backward(weight, *inputs)
        ctx.kernels = kernels
        ctx.grid = grid
        ctx.spec = spec
        detached_inputs = tuple(features.detach() for features in inputs)
        return kernels.conv_forward(grid, spec, detached_inputs, _split_weight(weight.detach(), inputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = (saved.detach() for saved in ctx.saved_tensors)
        spec = ctx.spec
        gradient = gradient.contiguous()
        weight_gradients = [ctx.kernels.conv_backward_weight(ctx.grid, spec, features, gradient) for features in inputs]
        # If b is the neighbor of a at some offset, a is the neighbor of b at the opposite offset.
        mirrored_weight = weight.flip(0) if spec.conv_type is ConvType.SUBMANIFOLD else weight
        transposed_spec = ConvSpec(_TRANSPOSED_TYPES.get(spec.conv_type, spec.conv_type), spec.level)
        input_gradients = [
            ctx.kernels.conv_forward(ctx.grid, transposed_spec, (gradient,), (input_weight.mT,)) if is_needed else None
            for input_weight, is_needed in zip(
                _split_weight(mirrored_weight, inputs), ctx.needs_input_grad[4:], strict=True
            )
        ]
        weight_gradient = torch.cat(weight_gradients, 1) if len(inputs) > 1 else weight_gradients[0]
        return None, None, None, weight_gradient, *input_gradients


def _split_weight(weight: Tensor, inputs: Any) -> tuple[Tensor, ...]:
    return weight.split_with_sizes([features.shape[1] for features in inputs], 1)
