"""The device's voxels and features against the host's. Without a GPU, in Triton's interpreter."""

import numpy as np
import pytest
import torch
from helpers import get_valid_returns, simulate_scan

pytest.importorskip("triton")
from lidar_seg_ros.inference.gpu.features import compute_voxel_features
from lidar_seg_ros.preprocessing.features import compute_shape_features
from lidar_seg_ros.sparse.triton_backend.launch import round_up_capacity

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_voxel_features_match_host():
    points = get_valid_returns(simulate_scan("HDL-32E", 900)[:, :60])[0] * np.float32([-1, 1, 1]) + np.float32(
        [0, 0, 1.8]
    )
    points = np.ascontiguousarray(points)
    points[0] = 150, -400, 3
    voxels, expected = compute_shape_features(points, 0.2)
    # The unused rows hold stale points, as after a larger scan.
    buffer = torch.full((round_up_capacity(len(points) + 100), 3), 7.0, device=DEVICE)
    buffer[: len(points)] = torch.from_numpy(points)
    actual = compute_voxel_features(buffer, torch.tensor([len(points)], dtype=torch.int32, device=DEVICE), 0.2, 2)
    assert actual.tables.voxel_counts[0].item() == len(voxels.keys) < len(points) / 2
    point_features = actual.features[actual.point_to_voxel[: len(points)]].cpu()
    np.testing.assert_allclose(point_features, expected[voxels.point_to_voxel], atol=0.01)
