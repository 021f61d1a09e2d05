import shutil

import numpy as np
import pytest
from helpers import get_valid_returns, write_kitti_scan, write_nuscenes, write_semantickitti

from lidar_seg_ros import Segmenter
from lidar_seg_ros.io.point_cloud import get_positions
from lidar_seg_ros.io.scan_files import read_scan, read_scan_file, write_scan
from lidar_seg_ros.io.scan_header import ScanHeader


def get_raw_class_ids(segmenter, labels):
    return np.array([point_class.file_id for point_class in segmenter.classes])[labels]


@pytest.fixture
def scan_path(tmp_path, street_cloud):
    return write_kitti_scan(tmp_path / "velodyne/000000.bin", get_valid_returns(street_cloud)[0])


def test_segment_writes_pcd_or_label_file(run_cli, tmp_path, scan_path, segmenter):
    points = get_positions(read_scan(scan_path))
    labels = segmenter.segment(points).labels
    run_cli("segment", scan_path, "-o", tmp_path / "a.pcd")
    run_cli("segment", tmp_path / "a.pcd", "-o", tmp_path / "a.label")
    cloud = read_scan(tmp_path / "a.pcd")
    np.testing.assert_array_equal(get_positions(cloud), points)
    np.testing.assert_array_equal(cloud["label"][0], labels)
    np.testing.assert_array_equal(np.fromfile(tmp_path / "a.label", "<u4"), get_raw_class_ids(segmenter, labels))


def test_segment_labels_scan_directory(run_cli, tmp_path, scan_path):
    scan_path.with_name("000001.bin").write_bytes(b"")
    scan_path.with_name("._000000.bin").write_bytes(b"macOS metadata")
    run_cli("segment", scan_path.parent, "-o", tmp_path / "out", "--format", "label")
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "out").iterdir()}
    assert sizes == {"000000.label": scan_path.stat().st_size // 4, "000001.label": 0}


def test_segment_removes_output_directory_on_corrupt_scan(run_cli, tmp_path, scan_path):
    scan_path.with_name("000001.bin").write_bytes(b"123")
    assert "000001.bin" in run_cli("segment", scan_path.parent, "-o", tmp_path / "out", status=1)
    assert list(tmp_path.iterdir()) == [scan_path.parent]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("velodyne/000000.bin -o velodyne/000000.bin", "already exists"),
        ("absent.bin -o a.pcd", "does not exist"),
        (". -o a.pcd", "neither a bag"),
        ("velodyne -o a.pcd", "must be a directory for the input velodyne, got a.pcd"),
        ("velodyne -o a.mcap", "must be a directory for the input velodyne, got a.mcap"),
        ("velodyne/000000.bin -o a.bin", "would be a directory"),
        ("velodyne/000000.bin -o a.db3", "must be a directory or a .pcd, .ply, .las, .laz, .label file"),
        ("velodyne -o a --topic /points", "--topic is only for a bag"),
        ("velodyne -o a --base-frame base_link", "--base-frame is only for a bag"),
        ("velodyne -o a --replace", "--replace is only for a bag output"),
        ("velodyne -o a --bin-fields x,y", "--bin-fields"),
        ("velodyne/000000.bin -o a.pcd --format label", "contradicts"),
        ("velodyne/000000.bin -o a.label --kept-only", "every point"),
        ("velodyne -o a --model absent", "absent does not exist"),
        ("velodyne -o a --beam-layout VLP-17", "VLP-16"),
    ],
)
def test_segment_rejects_invalid_arguments_without_output(
    run_cli, tmp_path, scan_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    original_bytes = scan_path.read_bytes()
    assert message in run_cli("segment", *arguments.split(), status=1)
    assert list(tmp_path.iterdir()) == [scan_path.parent]
    assert scan_path.read_bytes() == original_bytes


@pytest.mark.parametrize("suffix", [".ply", ".las", ".PCD"])
def test_segment_writes_labeled_and_filtered_file(run_cli, tmp_path, scan_path, suffix):
    options = ["--step-height", "0.2", "--min-range", "4", "--ego-box", "-6,-3,-3,0,3,1"]
    run_cli("segment", scan_path, "-o", tmp_path / f"a{suffix}", "--filtered", *options)
    segmenter = Segmenter(device="cpu", step_height=0.2, min_range=4, ego_box=(-6, -3, -3, 0, 3, 1))
    result = segmenter.segment(get_positions(read_scan(scan_path)))
    np.testing.assert_array_equal(read_scan(tmp_path / f"a{suffix}")["label"][0], result.labels)
    assert read_scan(tmp_path / f"a.filtered{suffix}").size == result.obstacles.sum()


def test_segment_reads_bin_fields(run_cli, tmp_path, scan_path, segmenter):
    points = get_positions(read_scan(scan_path))
    np.column_stack([points[:, 0] * 0, points]).tofile(tmp_path / "a.bin")
    run_cli("segment", tmp_path / "a.bin", "-o", tmp_path / "a.pcd", "--bin-fields", "tag,x,y,z")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.pcd")["label"][0], segmenter.segment(points).labels)


def test_segment_uses_and_keeps_viewpoint(run_cli, tmp_path, scan_path, segmenter):
    cloud = read_scan(scan_path).copy()
    cloud["x"] += 300
    write_scan(cloud, tmp_path / "a.pcd", ScanHeader(viewpoint=(300, 0, 0, 1, 0, 0, 0)))
    run_cli("segment", tmp_path / "a.pcd", "-o", tmp_path / "b.pcd")
    labeled_cloud, header = read_scan_file(tmp_path / "b.pcd")
    expected = segmenter.segment(get_positions(cloud), origin=(300, 0, 0))
    np.testing.assert_array_equal(labeled_cloud["label"][0], expected.labels)
    assert header.viewpoint == (300, 0, 0, 1, 0, 0, 0)


@pytest.mark.parametrize("options", [[], ["--temporal"]])
def test_segment_writes_submission_layout_for_unlabeled_sequence(run_cli, tmp_path, segmenter, options):
    root = write_semantickitti(tmp_path / "kitti", frames=2, sensor="VLP-16")
    shutil.rmtree((root / "sequences/00").rename(root / "sequences/11") / "labels")
    assert "4 labeled scans" in run_cli("segment", root, "-o", tmp_path / "out", *options)
    paths = sorted((tmp_path / "out").rglob("*.*"))
    assert paths == [tmp_path / f"out/sequences/{s}/predictions/00000{i}.label" for s in ("08", "11") for i in (0, 1)]
    if not options:
        labels = segmenter.segment(get_positions(read_scan(root / "sequences/11/velodyne/000001.bin"))).labels
        np.testing.assert_array_equal(np.fromfile(paths[-1], "<u4"), get_raw_class_ids(segmenter, labels))


def test_segment_labels_selected_nuscenes_sequence(run_cli, tmp_path):
    root = write_nuscenes(tmp_path / "nuscenes")
    assert "scene-0061, scene-0103" in run_cli("segment", root, "-o", tmp_path / "out", "--sequence", "8", status=1)
    run_cli("segment", root, "-o", tmp_path / "out", "--sequence", "scene-0103")
    assert list(tmp_path.rglob("*.label")) == [tmp_path / "out/sequences/scene-0103/predictions/scene-0103.label"]


def test_segment_summarizes_result_warnings(run_cli, tmp_path, scan_path):
    groundless_points = np.random.default_rng(0).uniform(-20, 20, (2000, 3))
    for index in range(1, 6):
        write_kitti_scan(scan_path.with_name(f"00000{index}.bin"), groundless_points)
    output = run_cli("segment", scan_path.parent, "-o", tmp_path / "out", "--bin-fields", "x,y,z,intensity")
    assert "the labels of 5 of 6 scans may be wrong" in output
    assert 2 <= output.count("warning:") <= 8
