from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidar_seg_ros.io.transforms import TransformBuffer

SECOND = 10**9
UPSIDE_DOWN = (1, 0, 0, 0)


def make_header(frame, seconds):
    sec, nanosec = divmod(round(seconds * SECOND), SECOND)
    return SimpleNamespace(frame_id=frame, stamp=SimpleNamespace(sec=sec, nanosec=nanosec))


def make_vector(values):
    return SimpleNamespace(**dict(zip("xyzw", values, strict=False)))


def add_transform(buffer, parent, child, translation=(0, 0, 0), rotation=(0, 0, 0, 1), seconds=None):
    """Add a transform, which is static unless it has a time."""
    transform = SimpleNamespace(translation=make_vector(translation), rotation=make_vector(rotation))
    stamped = SimpleNamespace(header=make_header(parent, seconds or 0), child_frame_id=child, transform=transform)
    buffer.add_transforms(SimpleNamespace(transforms=[stamped]), is_static=seconds is None)


def add_odometry(buffer, seconds, x, child="base_link"):
    pose = SimpleNamespace(position=make_vector((x, 0, 0)), orientation=make_vector((0, 0, 0, 1)))
    header = make_header("odom", seconds)
    buffer.add_odometry(SimpleNamespace(header=header, child_frame_id=child, pose=SimpleNamespace(pose=pose)))


@pytest.fixture
def buffer():
    """A robot with an inverted LiDAR, which drives at 10 m/s and turns at 90 degrees/s from 100 s to 101 s."""
    buffer = TransformBuffer()
    add_transform(buffer, "/base_link", "/lidar", (1, 0, 2), UPSIDE_DOWN)
    add_transform(buffer, "odom", "base_link", (10, 0, 0), -Rotation.from_euler("z", 90, True).as_quat(), 101)
    add_transform(buffer, "odom", "base_link", seconds=100)
    return buffer


@pytest.mark.parametrize("elapsed_s", [-0.1, 0, 0.25, 1, 1.1])
def test_find_transform_interpolates_and_extrapolates_chain(buffer, elapsed_s):
    time_ns = round((100 + elapsed_s) * SECOND)
    matrix = buffer.find_transform("odom", "/lidar", time_ns)
    expected = Rotation.from_euler("z", 90 * elapsed_s, True).apply([2, -1, 1]) + np.array([10 * elapsed_s, 0, 0])
    np.testing.assert_allclose((matrix @ [1, 1, 1, 1])[:3], expected, atol=1e-9)
    np.testing.assert_allclose(buffer.find_transform("lidar", "odom", time_ns) @ matrix, np.eye(4), atol=1e-9)


@pytest.mark.parametrize(("frame", "seconds"), [("odom", 99), ("odom", 102), ("camera", 100)])
def test_find_transform_returns_none_without_current_transform(buffer, frame, seconds):
    assert buffer.find_transform(frame, "lidar", seconds * SECOND) is None
    assert buffer.find_transform("base_link", "lidar", seconds * SECOND) is not None


def test_find_scan_transforms_gives_no_origin_for_sensor_frame(buffer):
    up, origin, pose = buffer.find_scan_transforms("lidar", 100 * SECOND, "base_link", "odom")
    np.testing.assert_allclose(up, [0, 0, -1])
    np.testing.assert_allclose(pose[:3, 3], [1, 0, 2])
    assert origin is None
    assert buffer.find_scan_transforms("lidar", 101 * SECOND, "odom").origin is None


def test_find_scan_transforms_gives_origin_for_odometry_frame(buffer):
    up, origin, pose = buffer.find_scan_transforms("odom", round(100.5 * SECOND), "base_link", "odom")
    np.testing.assert_allclose([up, origin], [[0, 0, 1], [5, 0, 0]], atol=1e-9)
    np.testing.assert_array_equal(pose, np.eye(4))


def test_find_scan_transforms_prefers_odometry_to_tf(buffer):
    add_odometry(buffer, 100, 50)
    add_odometry(buffer, 101, 52)
    for fixed_frame in (None, "odom"):
        pose = buffer.find_scan_transforms("lidar", round(100.5 * SECOND), fixed_frame=fixed_frame).pose
        np.testing.assert_allclose(pose[:3, 3], [52, 0, 2])


@pytest.mark.parametrize(("child", "has_pose"), [("lidar", True), ("", True), ("base_link", False)])
def test_find_scan_transforms_requires_link_from_odometry_to_cloud(child, has_pose):
    buffer = TransformBuffer()
    add_odometry(buffer, 100, 50, child)
    assert (buffer.find_scan_transforms("lidar", 100 * SECOND).pose is not None) == has_pose


def test_add_transforms_ignores_invalid_transforms(buffer):
    add_transform(buffer, "base_link", "lidar", (np.nan, 0, 0))
    add_transform(buffer, "base_link", "lidar", rotation=(0, 0, 0, 0))
    add_transform(buffer, "a", "b")
    add_transform(buffer, "b", "a")
    assert buffer.find_transform("a", "lidar", 0) is None
    np.testing.assert_allclose(buffer.find_transform("base_link", "lidar", 100 * SECOND)[:3, 3], [1, 0, 2], atol=1e-9)


def test_add_transforms_restarts_after_clock_reset(buffer):
    add_transform(buffer, "odom", "base_link", (7, 0, 0), seconds=1)
    assert buffer.find_transform("odom", "base_link", SECOND)[0, 3] == 7


def test_add_transforms_bounds_history_and_frame_count(buffer):
    for index in range(1100):
        add_transform(buffer, "odom", f"object_{index}", seconds=102 + index)
        add_transform(buffer, "odom", "base_link", (index, 0, 0), seconds=102 + index)
    assert len(buffer.list_edges()) == 1001
    assert buffer.find_transform("odom", "lidar", 1195 * SECOND)[0, 3] == 1094
    assert buffer.find_transform("odom", "lidar", 1100 * SECOND) is None
