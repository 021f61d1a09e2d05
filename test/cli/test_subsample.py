import json

import numpy as np
import pytest
from helpers import read_clouds, simulate_scan, write_bag, write_nuscenes, write_semantickitti

from lidar_seg_ros import Segmenter
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.preprocessing.subsampler import Subsampler
from lidar_seg_ros.sensor.angles import compute_elevations
from lidar_seg_ros.sensor.layouts import load_layout


def test_subsample_keeps_same_points_as_segmenter(run_cli, tmp_path):
    cloud = simulate_scan("HDL-64E")
    bag = write_bag(tmp_path / "bag", [cloud] * 2, ("/points", "/other"))
    output = run_cli("subsample", bag, "-o", tmp_path / "out", "--sensor", "VLP-16", "--topic", "/points")
    assert "2 scans" in output
    assert "9 of the 16 beams" in output
    actual, _ = read_clouds(tmp_path / "out", "/points")
    kept_mask = Segmenter(beam_layout="VLP-16").segment(get_positions(cloud), get_rings(cloud)).kept
    np.testing.assert_array_equal(get_positions(actual), get_positions(cloud)[kept_mask])
    np.testing.assert_array_equal(actual["truth"][0], cloud["truth"].reshape(-1)[kept_mask])
    np.testing.assert_allclose(
        load_layout("VLP-16").elevations[get_rings(actual)], compute_elevations(get_positions(actual)), atol=0.3
    )


def test_subsample_copies_unselected_topic(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "bag", [street_cloud] * 2, ("/points", "/other"))
    run_cli("subsample", bag, "-o", tmp_path / "out", "--sensor", "VLP-16", "--topic", "/points")
    assert read_clouds(tmp_path / "out", "/other")[1].tobytes() == street_cloud.tobytes()


def test_subsample_skips_invalid_cloud(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "bag", [np.ones((1, 3), [("x", "f4")]), street_cloud])
    output = run_cli("subsample", bag, "-o", tmp_path / "out", "--sensor", "VLP-16")
    assert "lidar-seg: warning: skipped /points at 1.000 s" in output
    assert len(read_clouds(tmp_path / "out", "/points")) == 1


@pytest.mark.parametrize("write_dataset", [write_semantickitti, write_nuscenes])
def test_subsampled_dataset_scores_equal_emulated_sensor(run_cli, tmp_path, write_dataset):
    run_cli("subsample", write_dataset(tmp_path / "original"), "-o", tmp_path / "subsampled", "--sensor", "VLP-16")
    confusions = []
    for name, options in (("original", ()), ("subsampled", ()), ("original", ("--sensor", "VLP-16"))):
        run_cli("evaluate", tmp_path / name, *options, "--json", report := tmp_path / f"{len(confusions)}.json")
        confusions.append(json.loads(report.read_text())["confusion"])
    original, subsampled, emulated = confusions
    assert subsampled == emulated
    assert np.sum(subsampled) < np.sum(original) / 2


def test_subsample_preserves_poses(run_cli, tmp_path):
    run_cli(
        "subsample", write_semantickitti(tmp_path / "original", 3), "-o", tmp_path / "subsampled", "--sensor", "VLP-16"
    )
    for name in ("sequences/00/poses.txt", "sequences/08/calib.txt"):
        assert (tmp_path / "subsampled" / name).read_text() == (tmp_path / "original" / name).read_text()


def test_subsample_rejects_layout_without_matching_points(run_cli, tmp_path, street_cloud):
    (tmp_path / "sky.txt").write_text("70\n80\n")
    bag = write_bag(tmp_path / "bag", [street_cloud])
    assert "no point" in run_cli("subsample", bag, "-o", tmp_path / "out", "--sensor", tmp_path / "sky.txt", status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "vector"), [("up", (0, -1, 0)), ("origin", (0, -1, 0))])
def test_evaluate_subsamples_with_given_mounting(run_cli, tmp_path, name, vector):
    cloud = simulate_scan("HDL-64E").copy()
    cloud["y"], cloud["z"] = cloud["z"].copy(), -cloud["y"]  # the estimated up is +y
    subsampler = Subsampler(load_layout("HDL-32E"))  # asymmetric, so that the sign of up selects other beams
    expected_cloud, _ = subsampler(cloud, **{name: vector})
    assert expected_cloud.size != subsampler(cloud)[0].size
    confusions = []
    for index, (input_cloud, options) in enumerate(((cloud, ("--sensor", "HDL-32E")), (expected_cloud, ()))):
        bag = write_bag(tmp_path / f"bag{index}", [input_cloud])
        report = tmp_path / f"{index}.json"
        run_cli("evaluate", bag, *options, f"--{name}", ",".join(map(str, vector)), "--json", report)
        confusions.append(json.loads(report.read_text())["confusion"])
    assert confusions[0] == confusions[1]
