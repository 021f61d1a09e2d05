"""The shipped model on real data. These tests are skipped unless LIDAR_SEG_DATA is set."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import read_clouds, tilt_points

from lidar_seg_ros import Segmenter
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.datasets.a2d2 import Camera
from lidar_seg_ros.evaluation.evaluator import EvaluationData, evaluate_segmenter
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.point_cloud import get_positions
from lidar_seg_ros.model.class_set import ClassSet, get_raw_classes
from lidar_seg_ros.preprocessing.beam_matching import match_beams
from lidar_seg_ros.preprocessing.ground import fit_ground_plane
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_INT8


@pytest.mark.parametrize(("name", "min_miou"), [("semantickitti", 70), ("nuscenes", 79)])
def test_model_meets_min_miou(data_directory, segmenter, name, min_miou):
    assert (
        evaluate_segmenter(
            segmenter, EvaluationData.from_dataset(data_directory / name, "val"), ClassSet("common6")
        ).miou
        >= min_miou
    )


@pytest.mark.skipif(not HAS_INT8, reason="this CPU has no int8 kernels")
@pytest.mark.parametrize("name", ["semantickitti", "nuscenes"])
def test_int8_miou_is_close_to_float32(data_directory, segmenter, name):
    dataset = EvaluationData.from_dataset(data_directory / name, "val")
    int8_miou = evaluate_segmenter(segmenter, dataset, ClassSet("common6")).miou
    exact_miou = evaluate_segmenter(Segmenter(backend=NumbaBackend(exact=True)), dataset, ClassSet("common6")).miou
    assert 0 < abs(int8_miou - exact_miou) <= 0.2


def test_a2d2_projection_matches_stored_pixels(data_directory):
    calibration = json.loads((data_directory / "a2d2/cams_lidars.json").read_text())["cameras"]["front_center"]
    undistorted_calibration = calibration | {"CamMatrixOriginal": calibration["CamMatrix"], "Distortion": [[0] * 5]}
    for frame in open_dataset(data_directory / "a2d2", "all").frames:
        with np.load(frame.scan) as arrays:
            expected_pixels = np.column_stack([arrays["col"], arrays["row"]]).round().clip(0, [1919, 1207])
            np.testing.assert_array_equal(
                Camera(**undistorted_calibration).project_points(arrays["points"]), expected_pixels
            )


def test_model_meets_min_miou_on_a2d2(data_directory, segmenter):
    metrics = evaluate_segmenter(
        segmenter, EvaluationData.from_dataset(data_directory / "a2d2", "all"), ClassSet("common6")
    )
    assert metrics.scan_count == 11
    assert metrics.miou > 67


def test_raw_classes_match_dataset_metadata(data_directory):
    categories = json.loads((data_directory / "nuscenes/v1.0-mini/category.json").read_text())
    colours = json.loads((data_directory / "a2d2/camera_lidar_semantic/class_list.json").read_text())
    assert get_raw_classes("nuscenes") == {row["index"]: row["name"] for row in categories}
    assert get_raw_classes("a2d2") == dict(enumerate(colours.values()))


def test_match_beams_supplies_nine_vlp16_beams_from_kitti(data_directory):
    for scan in open_dataset(data_directory / "semantickitti", "val"):
        points = get_positions(scan.cloud)
        beams = find_beams(points)
        assert len(beams.elevations) == 64
        assert len(match_beams(points, beams, load_layout("VLP-16")).missing) == 7


def test_auto_layout_keeps_nuscenes_points_without_rings(data_directory, segmenter):
    for scan in open_dataset(data_directory / "nuscenes", "val"):
        result = segmenter.segment(get_positions(scan.cloud))
        np.testing.assert_array_equal(result.kept, result.labels > 0)


@pytest.mark.parametrize(
    "recording",
    [
        "os1-128_ouster-sdk/decoded_mcap",
        "vls128_nebula/decoded_mcap",
        "pandar64_opencalib/wrapped_mcap",
        "vlp16_rust-lidar-utils/decoded_db3",
        "vlp32c_libbeam/wrapped.bag",
    ],
)
def test_recording_labels_are_consistent_with_height(data_directory, run_cli, segmenter, tmp_path, recording):
    source = data_directory / "recordings" / recording
    run_cli("segment", source, "-o", tmp_path / "out")
    with BagReader(source) as reader:
        topic = reader.resolve_cloud_topic(None)
    for cloud in read_clouds(tmp_path / "out", f"{topic}/labeled"):
        labels = cloud["label"].reshape(-1)
        points = get_positions(cloud)[labels > 0]
        names = np.array(segmenter.class_names)[labels[labels > 0]]
        height = fit_ground_plane(points).level_points(points)[:, 2]
        assert (
            np.isin(names[abs(height) < 0.1], ["road", "parking", "sidewalk", "terrain", "other-ground"]).mean() > 0.8
        )
        assert np.isin(names[height > 4], ["building", "vegetation", "trunk", "pole", "traffic-sign"]).mean() > 0.8


def test_commands_accept_every_recording_except_raw_packets(recordings, run_cli, tmp_path):
    for index, path in enumerate(recordings):
        has_raw_packets = path.name == "packets_bag"
        output = run_cli("segment", path, "-o", tmp_path / f"{index}", status=int(has_raw_packets))
        assert ("Raw packets" if has_raw_packets else "labeled scan") in output
        assert ("VelodyneScan" if has_raw_packets else "ground") in run_cli(
            "inspect", path, status=int(has_raw_packets)
        )


def test_segment_is_robust_to_mounting_pose(data_directory, segmenter):
    agreements = []
    for scan in open_dataset(data_directory / "nuscenes", "val"):
        points = get_positions(scan.cloud)
        labels = segmenter.segment(points).labels
        variants = points[:, [1, 0, 2]] * [-1, 1, 1], points + np.array([0, 0, 2]), tilt_points(points, 8)
        agreements.append([np.mean((segmenter.segment(variant).labels == labels)[labels > 0]) for variant in variants])
    assert np.mean(agreements, axis=0).min() > 0.9


def test_segment_ignores_intensity(data_directory, segmenter):
    points = get_positions(next(iter(open_dataset(data_directory / "nuscenes", "val"))).cloud)
    labels = segmenter.segment(points).labels
    with_intensity = np.pad(points, ((0, 0), (0, 1)), constant_values=255)
    np.testing.assert_array_equal(segmenter.segment(with_intensity).labels, labels)


def test_obstacles_include_objects_and_exclude_road(data_directory):
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.obstacles", data_directory, "--scans", "10"],
        cwd=Path(__file__).parents[1],
        text=True,
    )
    low_box, high_box, person, bar, road = map(float, re.search(r"^result.obstacles(.*)$", output, re.M)[1].split())
    assert min(low_box, person) >= 95
    assert high_box >= 99
    assert bar == 100
    assert road < 0.4
