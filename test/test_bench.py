"""The benchmarks run on small inputs. Their timings are not asserted."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import (
    get_valid_returns,
    simulate_scan,
    write_a2d2,
    write_kitti_scan,
    write_nuscenes,
    write_recipe,
    write_semantickitti,
)

ROOT = Path(__file__).parents[1]


def run_benchmark(name, *arguments):
    return subprocess.check_output([sys.executable, "-m", f"bench.{name}", *arguments], cwd=ROOT, text=True)


def test_speed_benchmark_reports_every_stage(tmp_path, segmenter):
    points = get_valid_returns(simulate_scan("HDL-32E"))[0]
    output = run_benchmark("speed", write_kitti_scan(tmp_path / "scan.bin", points), "--length", "0", "--seconds", "0")
    for stage in ("points to labels", *segmenter.segment(points).stage_durations_ms):
        assert re.search(rf"^{stage} +[\d.]+ / [\d.]+", output, re.MULTILINE), output
    assert re.search(r"^(float32|int8)( +[\d.]+){3}$", output, re.MULTILINE), output


def test_feature_benchmark_reports_both_sizes(tmp_path):
    for index in range(10):
        write_kitti_scan(tmp_path / f"{index}.bin", get_valid_returns(simulate_scan("VLP-16", 200))[0])
    output = run_benchmark("features", tmp_path, "--seconds", "0")
    for feature in ("segment, inverted", "obstacles", "read .laz"):
        assert re.search(rf"^{feature} +[\d.]+ +[\d.]+$", output, re.MULTILINE), output


def test_accuracy_benchmark_reports_every_dataset(tmp_path):
    write_semantickitti(tmp_path / "semantickitti")
    write_nuscenes(tmp_path / "nuscenes")
    write_a2d2(tmp_path / "a2d2")
    shutil.copytree(tmp_path / "semantickitti/sequences/08", tmp_path / "semantickitti_extra/sequences/05")
    output = run_benchmark("accuracy", tmp_path, "--sensitivity")
    agreements = re.findall(r"^raised by 2 m +([\d.]+)$", output, re.MULTILINE)
    assert len(agreements) == 3
    assert min(map(float, agreements)) > 90


def test_training_benchmark_loss_matches_plain_torch(tmp_path):
    write_semantickitti(tmp_path / "semantickitti")
    write_nuscenes(tmp_path / "nuscenes")
    output = run_benchmark("training", write_recipe(tmp_path / "recipe.yaml"), "--data", tmp_path, "--steps", "1")
    actual, expected = map(float, re.findall(r"^(?:numba|plain torch) .* ([\d.]+)$", output, re.MULTILINE))
    assert abs(actual - expected) < 0.03
