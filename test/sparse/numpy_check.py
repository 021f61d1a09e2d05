"""Check the Numba kernels against numpy, and print the int8 instruction and whether bfloat16 was checked.

This is a script without torch, so that it can compile the kernels for another CPU, or run in an emulator.
"""

from itertools import product

import numba
import numpy as np

from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_BF16, HAS_INT8, INT8_INTRINSIC, MAX_QUANTIZED_FEATURE
from lidar_seg_ros.sparse.numba_backend.kernel_map import KernelMapCache
from lidar_seg_ros.sparse.numba_backend.kernels import QUANTIZED, Activation, conv_forward
from lidar_seg_ros.sparse.numba_backend.packing import pack_weights, quantize_weights
from lidar_seg_ros.sparse.numba_backend.weight_gradient import conv_backward_weight

CHANNEL_COUNTS = (16, 16), (16, 64), (48, 80), (128, 32), (80, 112)


def decode_features(features):
    """Convert float32, bfloat16 or quantized features to float32."""
    if features.dtype == QUANTIZED:
        return features.view(np.uint8)[:, :-4] * features[:, -1:].view(np.float32)
    return (features.astype(np.uint32) << 16).view(np.float32) if features.dtype == np.uint16 else features


def quantize_features(values):
    scales = values.max(axis=1, keepdims=True) / np.float32(MAX_QUANTIZED_FEATURE)
    return np.hstack([np.rint(values / scales).astype(np.uint8).view(QUANTIZED), scales.view(QUANTIZED)])


def truncate_to_bfloat16(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def assert_near(actual, expected, tolerance):
    """`tolerance` is relative to the largest expected magnitude."""
    np.testing.assert_allclose(decode_features(actual), expected, rtol=0, atol=tolerance * abs(expected).max())


def build_scene(rng):
    """Return a kernel map, and a function that gathers [offset, voxel, channel] neighbors."""
    keys = np.unique(rng.integers(0, 16**3, 700))
    cells = sum((keys[:, None] >> 3 * bit + np.array([2, 1, 0]) & 1) << bit for bit in range(4))
    cell_to_row = {tuple(cell): row for row, cell in enumerate(cells.tolist())}
    offsets = product((-1, 0, 1), repeat=3)
    neighbors = [[cell_to_row.get(tuple(cell), -1) for cell in (cells + offset).tolist()] for offset in offsets]
    kernel_map = KernelMapCache(keys, 1)[ConvSpec(ConvType.SUBMANIFOLD, 0)]
    return kernel_map, lambda x: np.pad(decode_features(x), ((0, 1), (0, 0)))[neighbors]


def check_float32(kernel_map, gather, x, weight, dy):
    bias = dy[0]
    operands = kernel_map, [x], pack_weights([weight]), bias
    expected = (gather(x) @ weight).sum(axis=0) + bias
    assert_near(conv_forward(*operands, dy, Activation.RELU), np.maximum(expected + dy, 0), 1e-5)
    assert_near(conv_backward_weight(kernel_map, x, dy), gather(x).swapaxes(1, 2) @ dy, 1e-5)
    argmax, confidence = conv_forward(*operands, None, Activation.TOP_CLASS).T
    np.testing.assert_array_equal(argmax, expected.argmax(axis=1))
    assert_near(confidence, 1 / np.exp(expected - expected.max(axis=1, keepdims=True)).sum(axis=1), 1e-4)


def check_bfloat16(kernel_map, gather, *arrays):
    x, weight, dy = map(truncate_to_bfloat16, arrays)
    actual = conv_forward(kernel_map, [x], pack_weights([weight]), np.zeros(dy.shape[1], np.float32))
    assert_near(actual, (gather(x) @ decode_features(weight)).sum(axis=0), 2**-8)
    assert_near(conv_backward_weight(kernel_map, x, dy), gather(x).swapaxes(1, 2) @ decode_features(dy), 1e-5)


def check_int8(kernel_map, gather, x, weight, dy):
    bias = dy[0]
    residual = quantize_features(abs(dy))
    inputs = [quantize_features(np.maximum(x, 0.01)), quantize_features(abs(x[:, :16]))]
    weights = [weight, 2 * weight[::-1, :16]]
    operands = kernel_map, inputs, quantize_weights(weights), bias, residual
    products = sum((gather(x) @ weight).sum(axis=0) for x, weight in zip(inputs, weights, strict=True))
    output = conv_forward(*operands)
    assert_near(output, products + bias + decode_features(residual), 0.02)
    rounding_errors = decode_features(conv_forward(*operands, Activation.QUANTIZED_RELU)) - np.maximum(output, 0)
    assert (abs(rounding_errors) <= 0.501 / MAX_QUANTIZED_FEATURE * output.max(axis=1, keepdims=True)).all()

    # The largest sums: every feature is at its maximum, and the weights of a column have one sign.
    ones = quantize_features(np.ones_like(x))
    aligned_weight = abs(weight) * np.sign(bias)
    actual = conv_forward(kernel_map, [ones], quantize_weights([aligned_weight]), bias)
    assert_near(actual, (gather(ones) @ aligned_weight).sum(axis=0) + bias, 0.02)


def check_work_stealing(kernel_map, x, weight, dy):
    """One thread computes the tiles of every partition."""
    operands = kernel_map, [x], pack_weights([weight]), dy[0]
    expected = conv_forward(*operands)
    numba.set_num_threads(1)
    np.testing.assert_array_equal(conv_forward(*operands), expected)


def main():
    rng = np.random.default_rng(0)
    kernel_map, gather = build_scene(rng)
    row_count = kernel_map.target_rows
    for in_channels, out_channels in CHANNEL_COUNTS:
        shapes = (row_count, in_channels), (27, in_channels, out_channels), (row_count, out_channels)
        x, weight, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
        for check, is_supported in ((check_float32, True), (check_bfloat16, HAS_BF16), (check_int8, HAS_INT8)):
            if is_supported:
                check(kernel_map, gather, x, weight, dy)
    check_work_stealing(kernel_map, x, weight, dy)
    print(f"passed: int8 {INT8_INTRINSIC or 'none'}, bfloat16 {HAS_BF16}")


if __name__ == "__main__":
    main()
