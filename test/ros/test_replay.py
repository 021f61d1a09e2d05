import json
import subprocess
import sys

import pytest
from helpers import simulate_scan, write_bag


@pytest.fixture
def bag(tmp_path):
    return write_bag(tmp_path / "drive.bag", [simulate_scan("HDL-32E", seed=seed) for seed in range(3)])


@pytest.fixture
def offline_report(run_cli, bag, tmp_path):
    run_cli("evaluate", bag, "--beam-layout", "VLP-16", "--json", tmp_path / "offline.json")
    return json.loads((tmp_path / "offline.json").read_text())


def run_replay(bag, *options):
    """Return the stdout and the JSON report of `lidar-seg evaluate`, run in a subprocess."""
    report_path = bag.with_name("replay.json")
    arguments = ["evaluate", bag, *options, "--speed", "0.2", "--json", report_path]
    stdout = subprocess.check_output([sys.executable, "-m", "lidar_seg_ros.cli.main", *arguments], text=True)
    return stdout, json.loads(report_path.read_text())


def test_replay_through_new_node_matches_offline_score(rclpy, bag, offline_report):
    stdout, report = run_replay(bag, "--replay", "--beam-layout", "VLP-16")
    assert "answered 3 of 3 scans and dropped 0" in stdout
    assert report["replay"]["latency_ms"]["median"] > 0
    assert report | {"replay": None} == offline_report


def test_replay_through_running_node_matches_offline_score(harness, bag, offline_report):
    harness.start_node("beam_layout:=VLP-16", "temporal:=false")
    harness.wait_for_log("subscribed to")
    _, report = run_replay(bag, "--node", f"{harness.namespace}/lidar_seg")
    assert report["replay"]["latency_ms"]["median"] > 0
    assert report | {"replay": None} == offline_report
