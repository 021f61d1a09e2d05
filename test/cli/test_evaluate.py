import json
import re
from base64 import b64decode

import numpy as np
import pytest
from helpers import write_bag, write_semantickitti

from lidar_seg_ros.inference.labeling import segment_cloud


def test_evaluate_output_formats_agree(run_cli, tmp_path):
    root = write_semantickitti(tmp_path / "data", frames=3)
    output = run_cli("evaluate", root, "--json", tmp_path / "a.json", "--html", tmp_path / "a.html")
    report = json.loads((tmp_path / "a.json").read_text())
    html = (tmp_path / "a.html").read_text()
    point_count = sum(path.stat().st_size // 4 for path in root.glob("sequences/08/labels/*"))
    assert output.splitlines()[-1].split() == ["mIoU", f"{report['miou']:.1f}", f"{point_count:,}"]
    assert [sum(row["points"] for row in report[section]) for section in ("classes", "by_range")] == [
        point_count,
        point_count,
    ]
    assert np.sum(report["confusion"]) == point_count
    assert f"{report['miou']:.1f} mIoU" in html
    images = re.findall(r'src="data:image/png;base64,([^"]+)"', html)
    assert len(images) == len(re.findall(r"src=|href=|url\(", html)) == 9
    assert b64decode(images[0]).startswith(b"\x89PNG")


def test_html_report_escapes_user_names(run_cli, tmp_path, street_cloud):
    (tmp_path / "custom.yaml").write_text("'<script>{{ 6 * 7 }}': {truth: {semantickitti: [40]}, predicted: [road]}")
    bag = write_bag(tmp_path / "<i>.mcap", [street_cloud])
    run_cli("evaluate", bag, "--classes", tmp_path / "custom.yaml", "--html", tmp_path / "a.html")
    html = (tmp_path / "a.html").read_text()
    assert "&lt;script&gt;{{ 6 * 7 }}" in html
    assert not re.search("<script|<i>", html)


def test_evaluate_names_file_with_unknown_class_id(run_cli, tmp_path):
    label_path = write_semantickitti(tmp_path) / "sequences/08/labels/000000.label"
    label_path.write_bytes(np.uint32(77).tobytes() + label_path.read_bytes()[4:])
    assert f"{label_path} has the unknown class id 77" in run_cli("evaluate", tmp_path, status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--classes", "common7"), "common6, complete10"),
        (("--split", "val"), "only for a data set"),
        (("--speed", "2"), "only for a replay"),
        (("--fixed-frame", "odom"), "only for --temporal"),
        (("--node", "/lidar_seg", "--temporal"), "set the running node"),
        (("--truth-field", "class"), "no field 'class': expected one of x, y, z, ring, truth"),
        (("--json", "."), "already exists"),
    ],
)
def test_evaluate_rejects_invalid_option(run_cli, tmp_path, street_cloud, options, message):
    assert message in run_cli("evaluate", write_bag(tmp_path / "bag", [street_cloud]), *options, status=1)


def test_evaluate_rejects_data_without_scored_points(run_cli, tmp_path, street_cloud):
    unlabeled_cloud = street_cloud.copy()
    unlabeled_cloud["truth"] = 0
    assert "no point has ground truth" in run_cli("evaluate", write_bag(tmp_path / "bag", [unlabeled_cloud]), status=1)


@pytest.mark.parametrize("options", [(), ("--ignore-poses",)])
def test_evaluate_temporal_reports_flicker(run_cli, tmp_path, options):
    root = write_semantickitti(tmp_path / "data", frames=3)
    run_cli("evaluate", root, "--json", tmp_path / "single.json")
    assert "Flicker" in run_cli("evaluate", root, "--temporal", *options, "--json", tmp_path / "temporal.json")
    single, temporal = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("single", "temporal"))
    assert (single["format_version"], single["temporal"], single["flicker"]) == (1, False, None)
    assert temporal["temporal"]
    assert 0 < temporal["flicker"] < 20
    assert temporal["confusion"] != single["confusion"]


def test_evaluate_temporal_does_not_compare_across_frame_gap(run_cli, tmp_path):
    root = write_semantickitti(tmp_path, frames=2)
    (root / "sequences/08/times.txt").write_text("0\n60\n")
    assert "Flicker" not in run_cli("evaluate", root, "--temporal")


def test_evaluate_counts_ranges_from_given_origin(run_cli, tmp_path, street_cloud):
    shifted_cloud = street_cloud.copy()
    shifted_cloud["x"] += 128
    point_counts = []
    for name, cloud, options in (("a", street_cloud, ()), ("b", shifted_cloud, ("--origin", "128,0,0"))):
        run_cli("evaluate", write_bag(tmp_path / name, [cloud]), *options, "--json", tmp_path / f"{name}.json")
        point_counts.append(
            [band["points"] for band in json.loads((tmp_path / f"{name}.json").read_text())["by_range"]]
        )
    np.testing.assert_allclose(*point_counts, atol=2)


def test_commands_report_result_warnings(run_cli, tmp_path, street_cloud, segmenter):
    cloud = street_cloud.copy()
    for axis in "xyz":
        cloud[axis] *= 12
    warning, *_ = segment_cloud(segmenter, cloud).warnings
    bag = write_bag(tmp_path / "bag", [cloud])
    assert warning in run_cli("evaluate", bag, "--json", tmp_path / "a.json")
    assert f"1 of 1 scans: {warning}" in json.loads((tmp_path / "a.json").read_text())["warnings"]
    assert warning in run_cli("view", bag, "-o", tmp_path / "a.png")
    assert warning in run_cli("map", bag, "-o", tmp_path / "a.pcd")
