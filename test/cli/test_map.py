import numpy as np
import pytest
from helpers import write_bag, write_semantickitti

from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.ros_types import make_ros2_header
from lidar_seg_ros.io.scan_files import read_scan


@pytest.fixture
def drive(tmp_path):
    """Three scans, 1 m apart along x."""
    return write_semantickitti(tmp_path / "data", frames=3) / "sequences/08"


@pytest.mark.parametrize(("name", "options"), [("a.pcd", ()), ("a.PLY", ("--ignore-poses",)), ("a.las", ())])
def test_map_writes_voxels_and_trajectory(run_cli, tmp_path, drive, segmenter, name, options):
    assert ("estimated" if options else "given") in run_cli("map", drive, "-o", tmp_path / name, *options)
    voxels = read_scan(tmp_path / name)
    road_voxels = voxels[voxels["label"] == segmenter.class_names.index("road")]
    assert np.median(road_voxels["z"]) == pytest.approx(-1.8, abs=0.05)
    assert 0.5 < road_voxels["confidence"].mean() <= 1
    assert "rgb" in voxels.dtype.names
    expected = [[0.1 * x, x, 0, 0, 0, 0, 0, 1] for x in range(3)]
    np.testing.assert_allclose(np.loadtxt(tmp_path / f"{name}.trajectory.txt"), expected, atol=0.1 if options else 1e-6)


def test_map_leaves_out_excluded_classes(run_cli, tmp_path, drive, segmenter):
    run_cli("map", drive, "-o", tmp_path / "a.pcd", "--exclude", "road,car", "--voxel-size", 0.5)
    voxels = read_scan(tmp_path / "a.pcd")
    names = {segmenter.class_names[label] for label in np.unique(voxels["label"])}
    assert names & {"road", "car", "building"} == {"building"}
    assert voxels.dtype["x"] == np.float32
    assert "unknown class 'cars'" in run_cli("map", drive, "-o", tmp_path / "b.pcd", "--exclude", "cars", status=1)


def test_map_keeps_precision_of_georeferenced_poses(run_cli, tmp_path, drive):
    (drive / "calib.txt").unlink()
    (drive / "poses.txt").write_text("".join(f"1 0 0 {500_000 + x} 0 1 0 4000000 0 0 1 0\n" for x in range(3)))
    run_cli("map", drive, "-o", tmp_path / "a.pcd")
    y = read_scan(tmp_path / "a.pcd")["y"]
    assert abs(np.median(y) - 4e6) < 10
    assert (y != y.astype(np.float32)).mean() > 0.9


def test_map_ignores_camera_poses_without_calibration(run_cli, tmp_path, drive):
    (drive / "calib.txt").unlink()
    output = run_cli("map", drive, "-o", tmp_path / "a.pcd")
    assert "calib.txt is missing" in output
    assert "estimated poses" in output


def test_map_does_not_merge_frames_without_poses(run_cli, tmp_path, street_cloud):
    with create_bag(tmp_path / "bag") as bag:
        for time_ns, frame in enumerate(("front", "rear"), 1):
            bag.write_cloud("/points", time_ns, make_ros2_header(time_ns, frame), street_cloud)
    output = run_cli("map", tmp_path / "bag", "-o", tmp_path / "a.pcd")
    assert "cannot relate its frame 'rear'" in output
    assert "from 1 scans" in output


def test_map_preserves_existing_trajectory(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "bag", [street_cloud])
    (tmp_path / "a.pcd.trajectory.txt").write_text("existing")
    assert "already exists" in run_cli("map", bag, "-o", tmp_path / "a.pcd", status=1)
    assert not (tmp_path / "a.pcd").exists()
