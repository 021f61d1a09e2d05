"""Weights in the order and precision of the microkernels.

Quantized features have one scale per row, which the kernel takes from the row's maximum. So nothing is calibrated,
and an outlier costs no other voxel any precision. Quantized weights have one scale per output channel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_INT16_SUMS, LANES, MAX_QUANTIZED_FEATURE
from lidar_seg_ros.sparse.numba_backend.microkernels import UNROLL_FACTOR

_CACHE_LINE_BYTES = 64
_MAX_INT8 = 127
_MAX_INT16 = 32767
# An int16 sum covers half the channels of this many words. More would leave the weights fewer levels.
_MAX_CHUNK_WORDS = 16
_MAX_MULTIPLIER = 1 << 14  # leaves room to raise a multiplier within an int16


class PackedWeights(NamedTuple):
    panels: tuple[FloatArray, ...]  # for each input: [offset, chunk of input channels, panel, row, LANES] words
    scales: FloatArray  # (out,): the factor of each column's sum
    is_quantized: bool


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Return an uninitialized array, aligned so that no vector spans two cache lines."""
    byte_count = np.dtype(dtype).itemsize
    for length in shape:
        byte_count *= length
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)


def pack_weights(weights: Sequence[NDArray[Any]]) -> PackedWeights:
    """Pack float32 or bfloat16 [offset, in, out] `weights`, with multiples of IN_CHANNEL_MULTIPLE and LANES."""
    panels = tuple(_build_panels(weight[:, None]) for weight in weights)
    return PackedWeights(panels, np.ones(weights[0].shape[2], np.float32), is_quantized=False)


def quantize_weights(weights: Sequence[FloatArray]) -> PackedWeights:
    """Quantize and pack float32 [offset, in, out] `weights`, whose channel counts are multiples of LANES."""
    if HAS_INT16_SUMS:
        return _quantize_for_int16_sums(weights)
    scales = _find_column_maxima([abs(weight) for weight in weights]) / np.float32(_MAX_INT8)
    quantized = (_round_without_bias((weight / scales).swapaxes(1, 2)).swapaxes(1, 2) for weight in weights)
    panels = tuple(_build_panels(weight.astype(np.int8)[:, None]) for weight in quantized)
    return PackedWeights(panels, scales, is_quantized=True)


def _quantize_for_int16_sums(weights: Sequence[FloatArray]) -> PackedWeights:
    """Give the weights of each int16 lane the smallest step at which no features can overflow that lane."""
    max_sum = _MAX_INT16 // MAX_QUANTIZED_FEATURE
    grouped_weights = [_group_by_lane(weight) for weight in weights]
    min_steps = [
        np.maximum(_sum_magnitudes_by_sign(groups) / max_sum, abs(groups).max(axis=(4, 5)) / _MAX_INT8)
        for groups in grouped_weights
    ]
    scales = _find_column_maxima(min_steps) / np.float32(_MAX_MULTIPLIER)
    panels = []
    for groups, steps in zip(grouped_weights, min_steps, strict=True):
        multipliers = np.floor(steps / scales) + 1
        quantized = np.empty_like(groups)
        is_pending = np.ones(steps.shape, bool)
        while is_pending.any():  # rounding can raise a sum above `max_sum`
            values = groups[is_pending] / (multipliers * scales)[is_pending][:, None, None]
            quantized[is_pending] = _round_without_bias(values.reshape(len(values), -1)).reshape(values.shape)
            is_pending[is_pending] = _sum_magnitudes_by_sign(quantized[is_pending]) > max_sum
            multipliers[is_pending] = np.ceil(multipliers[is_pending] * 1.02)
        offset_count, chunk_count, _, out_channels = steps.shape
        chunks = (
            quantized.astype(np.int8).transpose(0, 1, 4, 2, 5, 3).reshape(offset_count, chunk_count, -1, out_channels)
        )
        panels.append(np.concatenate([_build_panels(chunks), _build_panels(multipliers.astype(np.int16))], axis=3))
    return PackedWeights(tuple(map(_copy_aligned, panels)), scales, is_quantized=True)


def _round_without_bias(values: FloatArray) -> FloatArray:
    """Round to int8's range so that the errors along the last axis cancel. Features have a positive mean."""
    floors = np.floor(values)
    fractions = values - floors
    round_up_counts = np.rint(fractions.sum(axis=-1, keepdims=True))
    rounds_up = np.empty(values.shape, bool)
    np.put_along_axis(rounds_up, (-fractions).argsort(axis=-1), np.arange(values.shape[-1]) < round_up_counts, axis=-1)
    rounded: FloatArray = (floors + rounds_up).clip(-_MAX_INT8, _MAX_INT8)
    return rounded


def _group_by_lane(weight: FloatArray) -> FloatArray:
    """Reshape to [offset, chunk, half of a word, out, word, 2]. One int16 lane sums over the last two axes."""
    offset_count, in_channels, out_channels = weight.shape
    word_count = in_channels // 4
    chunk_words = max(
        size for size in range(UNROLL_FACTOR, _MAX_CHUNK_WORDS + 1, UNROLL_FACTOR) if word_count % size == 0
    )
    groups = weight.reshape(offset_count, -1, chunk_words, 2, 2, out_channels)
    return np.ascontiguousarray(groups.transpose(0, 1, 3, 5, 2, 4))


def _sum_magnitudes_by_sign(groups: FloatArray) -> FloatArray:
    """Return the larger of the positive and the negative weights' total magnitude, over the last two axes."""
    magnitudes: FloatArray = abs(groups).sum(axis=(-2, -1))
    magnitudes += abs(groups.sum(axis=(-2, -1)))
    return magnitudes / 2


def _find_column_maxima(arrays: Sequence[FloatArray]) -> FloatArray:
    """Return the positive maximum over all axes of `arrays` but the last."""
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])
    maxima: FloatArray = rows.max(axis=0, initial=1e-20)
    return maxima


def _build_panels(chunks: NDArray[Any]) -> FloatArray:
    """Reorder [offset, chunk, in, out] values as [offset, chunk, panel, word, LANES] words of adjacent inputs."""
    offset_count, chunk_count, in_channels, out_channels = chunks.shape
    word_size = 4 // chunks.itemsize
    panels = allocate_aligned((offset_count, chunk_count, out_channels // LANES, in_channels // word_size, LANES))
    values = panels.view(chunks.dtype)
    for index in range(word_size):
        source = chunks[:, :, index::word_size].reshape(offset_count, chunk_count, -1, out_channels // LANES, LANES)
        values[..., index::word_size] = source.swapaxes(2, 3)
    return panels


def _copy_aligned(array: FloatArray) -> FloatArray:
    copy = allocate_aligned(array.shape)
    copy[:] = array
    return copy
