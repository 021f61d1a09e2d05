import numpy as np
import torch
from helpers import get_valid_returns, simulate_scan

from lidar_seg_ros.model.network import ArchitectureConfig, FusedNetwork, UNet
from lidar_seg_ros.model.serialization import load_model
from lidar_seg_ros.preprocessing.features import FEATURE_COUNT, compute_shape_features
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend


def test_fused_network_matches_training_network(backend):
    torch.manual_seed(0)
    architecture = ArchitectureConfig(
        stem_width=8, down_widths=[20, 32], down_blocks=[2, 1], up_widths=[24, 8], up_blocks=[1, 0]
    )
    network = UNet(architecture, FEATURE_COUNT, 21)
    exact = NumbaBackend(exact=True)
    voxels, features = compute_shape_features(
        get_valid_returns(simulate_scan("HDL-32E", 12 if backend.name == "triton" else 900))[0], 0.3
    )
    features = torch.from_numpy(features)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm1d):
            norm.momentum = 1
            torch.nn.init.uniform_(norm.weight, 0.5, 2)
            torch.nn.init.uniform_(norm.bias, -0.5, 0.5)
    network(exact, exact.build_grid(voxels.keys, 3), features)  # gives BatchNorm its statistics
    expected = network.eval()(exact, exact.build_grid(voxels.keys, 3), features).detach().softmax(dim=1)

    labels, confidence, compute_logits = FusedNetwork(network, backend)(backend.build_grid(voxels.keys, 3), features)
    labels = labels.cpu()
    confidence = confidence.cpu()
    tolerance = 1e-4 if backend.name == "spconv" or not getattr(backend, "is_quantized", True) else 0.08
    torch.testing.assert_close(compute_logits().softmax(dim=1).cpu(), expected, rtol=0, atol=tolerance)
    assert len(np.unique(labels)) > 5
    assert labels.dtype == torch.uint8
    torch.testing.assert_close(confidence, expected.amax(dim=1), rtol=0, atol=tolerance)
    torch.testing.assert_close(confidence, expected.gather(1, labels[:, None].long() - 1)[:, 0], rtol=0, atol=tolerance)
    assert (labels == expected.argmax(dim=1) + 1).float().mean() > 0.97


def test_fused_network_keeps_accuracy_when_channels_differ_in_scale():
    model = load_model(None)
    network = model.network
    points = get_valid_returns(simulate_scan("HDL-32E", 900))[0] + np.float32([0, 0, 1.7])
    voxels, features = compute_shape_features(points, model.config.preprocessing.voxel_size)

    def classify_voxels(backend):
        return FusedNetwork(network, backend)(
            backend.build_grid(voxels.keys, network.levels), torch.from_numpy(features)
        )

    expected = classify_voxels(NumbaBackend(exact=True))
    torch.manual_seed(0)
    with torch.no_grad():  # the same function, with channels up to 10,000 times as large as others
        for block in (block for stage in (*network.down, *network.up) for block in stage.blocks):
            factors = 100 ** torch.empty_like(block.first.norm.weight).uniform_(-1, 1)
            block.first.norm.weight *= factors
            block.first.norm.bias *= factors
            block.second.weight /= factors[:, None]
    actual = classify_voxels(NumbaBackend())
    assert (actual.labels == expected.labels).float().mean() > 0.99
    assert (actual.confidence - expected.confidence).abs().mean() < 0.01
