"""BatchNorm, residual and ReLU for training, in two passes over the features in each direction.

Rows are summed in chunks of a fixed size, so results do not depend on the thread count.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lidar_seg_ros.common.arrays import FeatureArray, FloatArray
from lidar_seg_ros.common.jit import jit_inline, jit_tasks
from lidar_seg_ros.sparse.numba_backend import simd
from lidar_seg_ros.sparse.numba_backend.cpu_features import LANES
from lidar_seg_ros.sparse.numba_backend.tensors import view_as_array

_CHUNK_ROWS = 128


def is_fusable(norm: nn.BatchNorm1d, x: Tensor) -> bool:
    """Subclasses, such as the one that synchronizes ranks, keep their own `forward`."""
    return type(norm) is nn.BatchNorm1d and norm.momentum is not None and x.shape[1] % LANES == 0 and len(x) > 1


class FusedBatchNorm(torch.autograd.Function):
    """relu(norm(x) + residual), for contiguous (rows, channels) float32 or bfloat16 tensors."""

    @staticmethod
    def forward(
        ctx: Any, norm: Any, relu: bool, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor
    ) -> Tensor:
        x_array = view_as_array(x)
        mean, variance = norm.running_mean.numpy(), norm.running_var.numpy()
        if norm.training:
            running_mean, running_variance = mean, variance
            # Moments about a point near the mean do not cancel in float32.
            center = x[0].detach().float().numpy()
            offset, square_offset = _compute_means(x_array, x_array, x_array[:0], center, center)
            mean = center + offset
            variance = np.maximum(square_offset - offset * offset, 0)
            running_mean += norm.momentum * (mean - running_mean)
            running_variance += norm.momentum * (variance * (len(x) / (len(x) - 1)) - running_variance)
            norm.num_batches_tracked.numpy()[...] += 1
        ctx.mean = mean.astype(np.float32)
        ctx.inverse_deviation = ((variance + norm.eps) ** -0.5).astype(np.float32)
        ctx.scale = view_as_array(weight) * ctx.inverse_deviation
        ctx.relu = relu
        ctx.uses_batch_statistics = norm.training
        y = torch.empty_like(x)
        residual_array = x_array[:0] if residual is None else view_as_array(residual)
        coefficients = ctx.mean, ctx.scale, view_as_array(bias)
        _normalize_chunk(_count_chunks(x_array), x_array, residual_array, coefficients, relu, view_as_array(y))
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y = map(view_as_array, ctx.saved_tensors)
        dy = view_as_array(gradient.contiguous())
        mask = y if ctx.relu else y[:0]
        mean_gradient, covariance = _compute_means(dy, x, mask, np.zeros_like(ctx.mean), ctx.mean)
        # dx = scale * (dy - mean(dy) - (x - mean) * covariance / variance)
        batch_scale = -ctx.scale * ctx.uses_batch_statistics
        x_factor = (batch_scale * covariance * ctx.inverse_deviation**2).astype(np.float32)
        coefficients = ctx.mean, x_factor, (batch_scale * mean_gradient).astype(np.float32), ctx.scale
        has_residual = ctx.needs_input_grad[3]
        dx = gradient.new_empty(gradient.shape)
        masked_dy = gradient.new_empty(gradient.shape if has_residual else (0, x.shape[1]))
        _backpropagate_chunk(_count_chunks(x), x, dy, mask, coefficients, view_as_array(dx), view_as_array(masked_dy))
        weight_gradient, bias_gradient = (
            torch.from_numpy((len(x) * mean).astype(np.float32))
            for mean in (covariance * ctx.inverse_deviation, mean_gradient)
        )
        return None, None, dx, masked_dy if has_residual else None, weight_gradient, bias_gradient


def _count_chunks(x: FeatureArray) -> int:
    return -(-len(x) // _CHUNK_ROWS)


def _compute_means(
    a: FeatureArray, b: FeatureArray, mask: FeatureArray, a_center: FloatArray, b_center: FloatArray
) -> FloatArray:
    """Return the float64 column means of a - a_center, and of (a - a_center) * (b - b_center)."""
    sums = np.empty((_count_chunks(a), 2, a.shape[1]), np.float32)
    _sum_chunk(len(sums), a, b, mask, a_center, b_center, sums)
    means: FloatArray = sums.sum(axis=0, dtype=np.float64) / len(a)
    return means


@jit_inline
def _get_chunk_indices(x: FeatureArray, chunk: int, column: int) -> range:
    """Return the flat indices of the vectors at `column` in the rows of `chunk`."""
    chunk_size = _CHUNK_ROWS * x.shape[1]
    return range(chunk * chunk_size + column, min((chunk + 1) * chunk_size, x.size), x.shape[1])


@jit_inline
def _load_masked(values: FeatureArray, mask: FeatureArray, index: int) -> Any:
    """Load a vector that is zero where `mask` is not positive. An empty `mask` keeps every lane."""
    vector = simd.load(values, index)
    return simd.keep_where_positive(vector, simd.load(mask, index)) if len(mask) else vector


@jit_tasks
def _sum_chunk(
    chunk: int,
    a: FeatureArray,
    b: FeatureArray,
    mask: FeatureArray,
    a_center: FloatArray,
    b_center: FloatArray,
    sums: FloatArray,
) -> None:
    for column in range(0, a.shape[1], LANES):
        a_offset, b_offset = simd.load(a_center, column), simd.load(b_center, column)
        total = product_total = simd.splat(0)
        for index in _get_chunk_indices(a, chunk, column):
            values = _load_masked(a, mask, index) - a_offset
            total = total + values
            product_total = product_total + values * (simd.load(b, index) - b_offset)
        simd.store(sums[chunk, 0], column, total)
        simd.store(sums[chunk, 1], column, product_total)


@jit_tasks
def _normalize_chunk(
    chunk: int, x: FeatureArray, residual: FeatureArray, coefficients: Any, relu: bool, y: FeatureArray
) -> None:
    lower_bound = simd.splat(0 if relu else -np.inf)
    means, scales, biases = coefficients
    for column in range(0, x.shape[1], LANES):
        mean, scale, bias = simd.load(means, column), simd.load(scales, column), simd.load(biases, column)
        for index in _get_chunk_indices(x, chunk, column):
            values = (simd.load(x, index) - mean) * scale + bias
            if len(residual):
                values = values + simd.load(residual, index)
            simd.store(y, index, simd.maximum(lower_bound, values))


@jit_tasks
def _backpropagate_chunk(
    chunk: int,
    x: FeatureArray,
    dy: FeatureArray,
    mask: FeatureArray,
    coefficients: Any,
    dx: FeatureArray,
    masked_dy: FeatureArray,
) -> None:
    means, x_factors, offsets, scales = coefficients
    for column in range(0, x.shape[1], LANES):
        mean, x_factor = simd.load(means, column), simd.load(x_factors, column)
        offset, scale = simd.load(offsets, column), simd.load(scales, column)
        for index in _get_chunk_indices(x, chunk, column):
            gradient = _load_masked(dy, mask, index)
            simd.store(dx, index, gradient * scale + (simd.load(x, index) - mean) * x_factor + offset)
            if len(masked_dy):
                simd.store(masked_dy, index, gradient)
