"""Every back end against torch's dense convolutions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from helpers import assert_close
from sparse.numpy_check import decode_features

from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.voxels import decode_morton_keys, voxelize

GRID_SIZE = 24
CHANNELS = [(3, 5), (16, 16), (24, 48), (40, 64), (16, 136)]
KERNEL_SIZES = {ConvType.POINT: 1, ConvType.SUBMANIFOLD: 3, ConvType.DOWN: 2, ConvType.UP: 2}
POINT = ConvSpec(ConvType.POINT, 0)
SUBMANIFOLD = ConvSpec(ConvType.SUBMANIFOLD, 0)
# The row order of coarse levels depends on the back end, so every chain starts and ends at level 0.
CHAINS = {
    "point": [POINT],
    "submanifold": [SUBMANIFOLD],
    "down-up": [ConvSpec(ConvType.DOWN, 0), ConvSpec(ConvType.UP, 0)],
    "deep": [
        ConvSpec(ConvType.DOWN, 0),
        ConvSpec(ConvType.DOWN, 1),
        ConvSpec(ConvType.SUBMANIFOLD, 2),
        ConvSpec(ConvType.UP, 1),
        ConvSpec(ConvType.SUBMANIFOLD, 1),
        ConvSpec(ConvType.UP, 0),
    ],
}


def sample_keys(point_count, backend):
    """Sample Morton keys; fewer and denser ones for Triton, whose interpreter is slow."""
    point_count, grid_size = (min(point_count, 150), 7) if backend.name == "triton" else (point_count, GRID_SIZE)
    points = np.random.default_rng(point_count).integers(0, grid_size, (point_count, 3))
    return voxelize(points.astype(np.float32), 1).keys


def apply_dense_convolution(conv_type, volume, weight):
    size = KERNEL_SIZES[conv_type]
    kernel = weight.reshape(size, size, size, *weight.shape[1:])
    if conv_type is ConvType.UP:
        return F.conv_transpose3d(volume, kernel.permute(3, 4, 0, 1, 2), stride=2)
    stride, padding = (2, 0) if conv_type is ConvType.DOWN else (1, size // 2)
    return F.conv3d(volume, kernel.permute(4, 3, 0, 1, 2), stride=stride, padding=padding)


def apply_dense_chain(keys, specs, features, weights):
    x, y, z = torch.from_numpy(decode_morton_keys(keys)).long().T
    volume = torch.zeros(1, features.shape[1], GRID_SIZE, GRID_SIZE, GRID_SIZE, dtype=features.dtype)
    volume[0, :, x, y, z] = features.T
    occupancy = torch.zeros(1, 1, GRID_SIZE, GRID_SIZE, GRID_SIZE, dtype=features.dtype)
    occupancy[0, 0, x, y, z] = 1
    for (conv_type, level), weight in zip(specs, weights, strict=True):
        target_occupancy = F.max_pool3d(occupancy, 2 ** (level + (conv_type is ConvType.DOWN)))
        volume = apply_dense_convolution(conv_type, volume, weight) * target_occupancy
    return volume[0, :, x, y, z].T


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(
    ("point_count", "channels"), [*((3000, channels) for channels in CHANNELS), (1, CHANNELS[1]), (40, CHANNELS[0])]
)
def test_convolve_matches_dense_autograd(backend, chain, point_count, channels):
    if backend.name == "triton" and chain == "deep" and channels[1] > 16:
        channels = channels[0], 20  # wide layers are slow in the interpreter, and the other chains cover them
    torch.manual_seed(0)
    keys = sample_keys(point_count, backend)
    specs = CHAINS[chain]
    features = torch.randn(len(keys), channels[0], requires_grad=True)
    shapes = [(KERNEL_SIZES[spec.conv_type] ** 3, channels[i > 0], channels[1]) for i, spec in enumerate(specs)]
    weights = [(torch.randn(shape) / (shape[0] * shape[1]) ** 0.5).requires_grad_() for shape in shapes]

    grid = backend.build_grid(keys, 3)
    inputs = features.to(backend.device).split(24, dim=1)
    for spec, weight in zip(specs, weights, strict=True):
        inputs = (backend.convolve(grid, spec, inputs, weight.to(backend.device)),)
    (actual,) = inputs
    expected = apply_dense_chain(keys, specs, features, weights)
    assert_close(actual, expected, actual.dtype, rtol=1e-4, atol=1e-5)

    dy = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, [features, *weights], dy.to(output)) for output in (actual, expected)]
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(actual_gradient.to(backend.device), expected_gradient, actual.dtype, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("channels", [(16, 16, 5), (24, 8, 48), (64, 72, 80)])
@pytest.mark.parametrize("relu", [False, True])
def test_fused_convolution_applies_relu_after_residual(backend, channels, relu):
    """Inputs come from a fused layer, as in the network."""
    torch.manual_seed(0)
    keys = sample_keys(3000, backend)
    grid = backend.build_grid(keys, 1)

    def apply_identity(x):
        identity = backend.fuse_convolution(POINT, [torch.eye(x.shape[1])[None]], torch.zeros(x.shape[1]), True)
        return identity(grid, (backend.prepare_features(x),), None)

    values = [torch.randn(len(keys), channel_count).relu() for channel_count in channels]
    *inputs, residual = map(apply_identity, values)
    out_channels = channels[2]
    weights = [torch.randn(27, in_channels, out_channels) / 30 for in_channels in channels[:2]]
    bias = torch.randn(out_channels)
    convolution = backend.fuse_convolution(SUBMANIFOLD, weights, bias, relu)
    actual = convolution(grid, tuple(inputs), residual)
    actual = torch.as_tensor(decode_features(actual) if backend.name == "numba" else actual)[:, :out_channels]
    precision = torch.bfloat16 if getattr(backend, "is_quantized", False) else actual.dtype  # the same tolerance
    expected = apply_dense_chain(keys, [SUBMANIFOLD], torch.cat(values[:2], 1), [torch.cat(weights, 1)])
    expected = expected + bias + values[2]
    assert_close(actual, expected.relu() if relu else expected, precision, rtol=1e-4, atol=1e-4)


def test_convolve_rejects_wrong_row_count(backend):
    if backend.name == "spconv":
        pytest.skip("spconv validates its inputs")
    grid = backend.build_grid(sample_keys(40, backend), 1)
    with pytest.raises(ValueError, match="do not fit"):
        backend.convolve(grid, POINT, (torch.ones(3, 8),), torch.ones(1, 8, 16))
