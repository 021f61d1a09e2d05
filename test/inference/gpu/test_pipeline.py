import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_valid_returns, simulate_scan

from lidar_seg_ros import Segmenter
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.model.network import FusedNetwork
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend

pytest.importorskip("triton")
from lidar_seg_ros.inference.gpu.pipeline import CudaGraphPipeline


@pytest.mark.parametrize(("sensor", "layout"), [("OS1-128", "auto"), ("HDL-64E", "VLP-16"), ("VLP-16", "none")])
def test_triton_labels_match_numba(sensor, layout):
    points, ring, _ = get_valid_returns(simulate_scan(sensor, 900)[:, 100:112])
    points[::9] = np.nan
    actual = Segmenter(backend="triton", beam_layout=layout).segment(points, ring)
    expected = Segmenter(backend=NumbaBackend(exact=True), beam_layout=layout).segment(points, ring)
    assert np.mean(actual.labels == expected.labels) > 0.98
    assert abs(actual.confidence - expected.confidence).mean() < 0.01
    np.testing.assert_array_equal(actual.kept, expected.kept)


def test_pipeline_reuses_buffers_across_scan_sizes(small_model):
    points = get_valid_returns(simulate_scan("VLP-16", 900)[:, 100:140])[0]
    reusing, allocating = (Segmenter(small_model, backend="triton", beam_layout="none") for _ in range(2))
    for segmenter, capacities in ((reusing, (256,)), (allocating, ())):
        segmenter.pipeline = CudaGraphPipeline(
            FusedNetwork(segmenter.model.network, segmenter.backend), 0.2, capacities
        )
    # Comparing at the end detects a result that aliases a buffer.
    results = {point_count: reusing.segment(points[:point_count]) for point_count in (256, 300, 40)}
    for point_count, actual in results.items():
        np.testing.assert_array_equal(actual.confidence, allocating.segment(points[:point_count]).confidence)


def test_probabilities_outlive_next_scan(small_model):
    segmenter = Segmenter(small_model, backend="triton")
    pipeline = CudaGraphPipeline(FusedNetwork(segmenter.model.network, segmenter.backend), 0.2, (256,))
    points = np.random.default_rng(0).uniform(0, 2, (100, 3)).astype(np.float32)
    predictions, _ = (pipeline.classify_points(scale * points, None, StageTimer()) for scale in (1, 2))
    probabilities = predictions.compute_probabilities()
    np.testing.assert_allclose(probabilities.max(axis=1), predictions.confidence, rtol=1e-5)
    assert len(probabilities) == predictions.point_to_voxel.max() + 1


@pytest.mark.parametrize("architecture", [75, 87, 90])
def test_kernels_compile_without_host_synchronization(architecture, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, Path(__file__).with_name("compile_check.py"), str(architecture)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.startswith("compiled every kernel"), result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, run the command itself")
def test_gpu_benchmark_passes_in_interpreter(small_model):
    command = [sys.executable, "-m", "bench.gpu", "--interpret", "--model", small_model]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "FAILED" not in result.stdout
    assert "points to labels" in result.stdout
