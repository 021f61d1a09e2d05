"""Every command that takes --backend, on triton and in a fresh process, where no earlier test has set up any state."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import get_valid_returns, read_clouds, simulate_scan, write_bag, write_kitti_scan, write_recipe
from PIL import Image

from lidar_seg_ros import Segmenter
from lidar_seg_ros.inference.labeling import segment_cloud
from lidar_seg_ros.model.serialization import load_model
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend

pytest.importorskip("triton")


def run_on_triton(*arguments):
    command = [sys.executable, "-m", "lidar_seg_ros.cli.main", *map(str, arguments), "--backend", "triton"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def cloud():
    return simulate_scan("VLP-16", 900)[:, 100:116]


@pytest.fixture
def expected(small_model, cloud):
    return segment_cloud(Segmenter(small_model, NumbaBackend(exact=True)), cloud)


@pytest.fixture
def dense_scan_directory(tmp_path):
    """A data set of one scan, with enough points to train on in few voxels."""
    sequence_directory = tmp_path / "semantickitti/sequences/00"
    for name in ("velodyne", "labels"):
        (sequence_directory / name).mkdir(parents=True)
    points = np.random.default_rng(0).uniform([4, 0, -1.8], [5.5, 1.5, -1.75], (1500, 3)).astype(np.float32)
    write_kitti_scan(sequence_directory / "velodyne/000000.bin", points)
    np.full(len(points), 40, "<u4").tofile(sequence_directory / "labels/000000.label")
    return sequence_directory / "velodyne"


def test_segment_labels_bag(tmp_path, small_model, cloud, expected):
    run_on_triton("segment", write_bag(tmp_path / "bag", [cloud] * 2), "-o", tmp_path / "out", "--model", small_model)
    _, actual = read_clouds(tmp_path / "out", "/points/labeled")
    assert np.mean(actual["label"].ravel() == expected.labels) > 0.95
    np.testing.assert_allclose(actual["confidence"].ravel(), expected.confidence, atol=0.01)


def test_segment_labels_directory(tmp_path, small_model, cloud):
    points = get_valid_returns(cloud)[0]
    (tmp_path / "scans").mkdir()
    write_kitti_scan(tmp_path / "scans/0.bin", points)
    run_on_triton("segment", tmp_path / "scans", "-o", tmp_path / "out", "--format", "label", "--model", small_model)
    segmenter = Segmenter(small_model, NumbaBackend(exact=True))
    expected_ids = [segmenter.classes[label].file_id for label in segmenter.segment(points).labels]
    assert np.mean(np.fromfile(tmp_path / "out/0.label", "<u4") == expected_ids) > 0.95


def test_evaluate_scores_bag(tmp_path, small_model, cloud, run_cli):
    arguments = "evaluate", write_bag(tmp_path / "bag", [cloud]), "--model", small_model, "--json"
    run_on_triton(*arguments, tmp_path / "triton.json")
    run_cli(*arguments, tmp_path / "numba.json", "--backend", "numba")
    actual, expected = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("triton", "numba"))
    assert actual["scans"] == 1
    assert actual["miou"] == pytest.approx(expected["miou"], abs=2)


def test_view_renders_scan(tmp_path, small_model, cloud, expected):
    run_on_triton("view", write_bag(tmp_path / "bag", [cloud]), "-o", tmp_path / "scan.png", "--model", small_model)
    colour = load_model(small_model).config.classes[np.bincount(expected.labels)[1:].argmax() + 1].colour
    assert (np.asarray(Image.open(tmp_path / "scan.png").convert("RGB")) == colour).all(axis=2).any()


@pytest.fixture
def raw_model(tmp_path, small_model, dense_scan_directory):
    """Trained on triton. With raw features, `adapt` simulates no towns, which are too large to interpret."""
    architecture = load_model(small_model).config.architecture.model_dump(mode="json")
    changes = architecture | {"voxel_size": 0.3, "steps": 2, "scans_per_step": 1, "sectors": False}
    recipe = write_recipe(tmp_path / "recipe.yaml", "study-plain", **changes)
    run_on_triton("train", recipe, "--data", tmp_path, "-o", tmp_path / "raw.safetensors")
    return tmp_path / "raw.safetensors"


def test_adapt_updates_model_from_train(tmp_path, raw_model, dense_scan_directory):
    output = tmp_path / "adapted.safetensors"
    run_on_triton("adapt", dense_scan_directory, "-o", output, "--model", raw_model, "--steps", 1)
    trained, adapted = (load_model(path).network.stem[0].norm for path in (raw_model, output))
    assert trained.num_batches_tracked == 2
    assert not torch.equal(trained.running_mean, adapted.running_mean)
