import shlex

import numpy as np
import pytest
import yaml
from helpers import get_valid_returns, tilt_points, write_bag, write_kitti_scan


@pytest.fixture
def bag_report(run_cli, tmp_path, street_cloud):
    return run_cli("inspect", write_bag(tmp_path / "my drive", [street_cloud[:, :100], street_cloud, street_cloud]))


def test_inspect_describes_bag(bag_report):
    for expected_text in (
        "3 x sensor_msgs/msg/PointCloud2",
        "10.0 Hz",
        "32 x 900",
        "ring:uint16@12",
        "HDL-32E",
        "32, from -30.7",
    ):
        assert expected_text in bag_report


def test_inspect_prints_valid_parameter_file(bag_report):
    assert yaml.safe_load(bag_report.partition("params.yaml:\n")[2])["/**"]["ros__parameters"]["deadline_ms"] == 100


def test_inspect_prints_runnable_segment_command(run_cli, tmp_path, bag_report, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (line,) = (line for line in bag_report.splitlines() if "lidar-seg segment" in line)
    assert "3 labeled scans" in run_cli(*shlex.split(line)[1:])


def test_inspect_describes_tilted_scan(run_cli, tmp_path, street_cloud):
    output = run_cli(
        "inspect", write_kitti_scan(tmp_path / "a.bin", tilt_points(get_valid_returns(street_cloud)[0], 20))
    )
    assert "none found: solid-state" in output
    assert abs(float(output.partition("tilted by ")[2].split()[0]) - 20) < 0.5


def test_inspect_continues_after_invalid_topic(run_cli, tmp_path):
    bag = write_bag(tmp_path / "bag", [np.ones((1, 3), [("x", "f4")])], topics=["/a", "/b"])
    assert run_cli("inspect", bag).count("needs fields x, y and z") == 2


def test_inspect_escapes_control_characters(run_cli, tmp_path):
    bag = write_bag(tmp_path / "bag", [np.ones((1, 3), [("x", "f4")])], topics=["/a\x1b[2J", "/b"])
    output = run_cli("inspect", bag)
    assert "\x1b" not in output
    assert output.count(r"/a\x1b[2J") == 2


def test_inspect_reports_missing_ground_as_warning(run_cli, tmp_path):
    path = write_kitti_scan(tmp_path / "a.bin", np.random.default_rng(0).uniform(-20, 20, (2000, 3)))
    output = run_cli("inspect", path, "--bin-fields", "x,y,z,intensity")
    assert "warnings" in output
    assert "m below" not in output
