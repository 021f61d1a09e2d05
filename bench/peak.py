"""Convolution throughput, compared with that on a dense grid whose operands stay in the cache."""

import time
from collections import Counter
from unittest import mock

import numpy as np

from bench.timing import print_table, run_jobs, time_jobs
from lidar_seg_ros import Segmenter
from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.sparse.numba_backend.kernel_map import KernelMapCache
from lidar_seg_ros.sparse.numba_backend.kernels import QUANTIZED, conv_forward
from lidar_seg_ros.sparse.numba_backend.packing import pack_weights, quantize_weights

_DENSE_VOXEL_COUNT = 16**3
_DENSE_CHANNEL_COUNT = 64


def count_operations(kernel_map, inputs, out_channels):
    """Count multiplications and additions, without the padding pairs."""
    in_channels = sum(4 * (x.shape[1] - 1) if x.dtype == QUANTIZED else x.shape[1] for x in inputs)
    return 2 * int(np.diff(kernel_map.bounds).sum()) * in_channels * out_channels


def measure_dense_rate(is_quantized, seconds):
    """Return the operations per second of a 3x3x3 convolution on a full cube."""
    kernel_map = KernelMapCache(np.arange(_DENSE_VOXEL_COUNT), 1)[ConvSpec(ConvType.SUBMANIFOLD, 0)]
    weight = np.ones((27, _DENSE_CHANNEL_COUNT, _DENSE_CHANNEL_COUNT), np.float32)
    x = np.ones((_DENSE_VOXEL_COUNT, _DENSE_CHANNEL_COUNT), np.float32)
    if is_quantized:
        x = x[:, : _DENSE_CHANNEL_COUNT // 4 + 1].copy().view(QUANTIZED)
    operands = kernel_map, [x], (quantize_weights if is_quantized else pack_weights)([weight]), weight[0, 0]
    durations_ms = time_jobs({"dense": lambda: conv_forward(*operands)}, seconds)["dense"]
    return 1000 * count_operations(kernel_map, [x], _DENSE_CHANNEL_COUNT) / min(durations_ms)


def report_convolutions(model, points, ring, seconds):
    segmenter = Segmenter(model, NumbaBackend())
    durations_s = Counter()  # by whether the weights are quantized
    operation_counts = Counter()

    def profile_convolution(kernel_map, inputs, weights, bias, *arguments):
        start = time.perf_counter()
        output = conv_forward(kernel_map, inputs, weights, bias, *arguments)
        durations_s[weights.is_quantized] += time.perf_counter() - start
        operation_counts[weights.is_quantized] += count_operations(kernel_map, inputs, len(bias))
        return output

    def profile_scan():
        durations_s.clear()
        operation_counts.clear()
        segmenter.segment(points, ring)
        return durations_s.copy()

    with mock.patch(f"{NumbaBackend.__module__}.conv_forward", profile_convolution):
        runs = run_jobs({"scan": profile_scan}, seconds, keep_results=True)["scan"]
    rows = []
    for is_quantized, operation_count in operation_counts.items():
        duration_s = np.median([run_durations_s[is_quantized] for _, run_durations_s in runs])
        rates = operation_count / duration_s / 1e9, measure_dense_rate(is_quantized, seconds) / 1e9
        rows.append(["int8" if is_quantized else "float32", 1000 * duration_s, *rates])
    print_table(rows, ["convolutions", "ms", "GOP/s", "dense grid, GOP/s"])
