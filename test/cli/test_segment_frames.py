"""The mounting and pose options of the commands, on bags with TF."""

import shlex

import numpy as np
import pytest
import yaml
from helpers import get_valid_returns, read_clouds, simulate_scan
from rosbags import rosbag2

from lidar_seg_ros import InputError
from lidar_seg_ros.cli.adapt import _align_cloud
from lidar_seg_ros.cli.main import build_parser
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.bag_writer import BagWriter, create_bag
from lidar_seg_ros.io.point_cloud import get_positions, pack_columns
from lidar_seg_ros.io.ros_types import get_cached_typestore, make_ros2_header
from lidar_seg_ros.io.scan_source import SourceOptions, StampedCloud, open_scan_source
from lidar_seg_ros.io.transforms import ODOMETRY_TYPE, TF_TYPE

POINTS = get_valid_returns(simulate_scan("VLP-16", 450))[0]
TYPESTORE = get_cached_typestore(False)
PERIOD_NS = 10**8


def make_cloud(points):
    return pack_columns(dict(zip("xyz", points.T, strict=True)))[None]


def make_geometry(name, *values):
    return TYPESTORE.types[f"geometry_msgs/msg/{name}"](*values)


def make_tf(time_ns, parent, child, translation, rotation=(0, 0, 0, 1)):
    transform = make_geometry(
        "Transform", make_geometry("Vector3", *translation), make_geometry("Quaternion", *rotation)
    )
    return TYPESTORE.types[TF_TYPE](
        [make_geometry("TransformStamped", make_ros2_header(time_ns, parent), child, transform)]
    )


def make_odometry(time_ns, x):
    pose = make_geometry("Pose", make_geometry("Point", x, 0, 0), make_geometry("Quaternion", 0, 0, 0, 1))
    twist = make_geometry("Twist", *[make_geometry("Vector3", 0, 0, 0)] * 2)
    return TYPESTORE.types[ODOMETRY_TYPE](
        make_ros2_header(time_ns, "odom"),
        "base_link",
        make_geometry("PoseWithCovariance", pose, np.zeros(36)),
        make_geometry("TwistWithCovariance", twist, np.zeros(36)),
    )


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    """Three clouds of an inverted LiDAR at x = 1, 2 and 3 m. Each pose is recorded after its cloud, /tf_static last."""
    path = tmp_path_factory.mktemp("frames") / "drive"
    with rosbag2.Writer(path, version=8) as writer:
        bag_writer = BagWriter(writer)
        connections = {
            topic: writer.add_connection(topic, ODOMETRY_TYPE if topic == "/odom" else TF_TYPE, typestore=TYPESTORE)
            for topic in ("/tf", "/tf_static", "/other_robot/tf", "/odom")
        }

        def write_message(topic, time_ns, message):
            writer.write(connections[topic], time_ns, TYPESTORE.serialize_cdr(message, connections[topic].msgtype))

        for x in (1, 2, 3):
            stamp_ns = x * PERIOD_NS
            time_ns = 10**12 + stamp_ns
            cloud = make_cloud((POINTS - [x - 1, 0, 0]).astype(np.float32) * np.float32([1, -1, -1]))
            bag_writer.write_cloud("/points", time_ns, make_ros2_header(stamp_ns, "lidar"), cloud)
            write_message("/tf", time_ns + 50, make_tf(stamp_ns, "odom", "base_link", (x, 0, 0)))
            write_message("/other_robot/tf", time_ns + 60, make_tf(stamp_ns, "odom", "base_link", (99, 0, 0)))
            write_message("/odom", time_ns + 70, make_odometry(stamp_ns, 10 + x))
        writer.write(connections["/tf"], time_ns + 80, b"\0\1\0\0junk")
        write_message("/tf_static", 2 * 10**12, make_tf(0, "base_link", "lidar", (0, 0, 2), (1, 0, 0, 0)))
    return path


@pytest.mark.parametrize(
    ("options", "expected_x"), [({"fixed_frame": "odom"}, [1, 3]), ({"odometry_topic": "odom"}, [11, 13])]
)
@pytest.mark.parametrize("ros1", [False, True])
def test_open_scan_source_looks_up_transforms(bag, tmp_path, options, expected_x, ros1):
    if ros1:
        with BagReader(bag) as reader, create_bag(bag := tmp_path / "a.bag") as writer:
            for record in reader.iter_records():
                if not record.data.endswith(b"junk"):
                    writer.copy_record(record)
    scans = list(open_scan_source(bag, options=SourceOptions(base_frame="base_link", **options)).read([0, 2]))
    np.testing.assert_allclose([scan.pose[:3, 3] for scan in scans], [[x, 0, 2] for x in expected_x])
    np.testing.assert_allclose([scan.up for scan in scans], [[0, 0, -1]] * 2)
    assert [scan.stamp_ns for scan in scans] == [PERIOD_NS, 3 * PERIOD_NS]


def test_open_scan_source_prefers_given_mounting_to_tf(bag):
    scan = open_scan_source(
        bag, options=SourceOptions(base_frame="base_link", up=(0, 1, 0), origin=(1, 2, 3))
    ).first_scan
    np.testing.assert_array_equal([scan.up, scan.origin], [[0, 1, 0], [1, 2, 3]])


def test_source_options_reject_zero_up():
    with pytest.raises(InputError, match="--up must be a direction, got 0,0,0"):
        SourceOptions(up=(0, 0, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--base-frame base", "('base_link', 'lidar', 'odom'), got 'base'"),
        ("--fixed-frame map", "--fixed-frame must be a frame"),
        ("--odometry-topic /tf", "(/odom), got /tf"),
        ("--fixed-frame odom --no-temporal", "--fixed-frame is only for temporal labeling"),
        ("--bin-fields x,y,z", "--bin-fields is only for .bin files"),
    ],
)
def test_segment_rejects_invalid_source_option(run_cli, bag, tmp_path, options, message):
    assert message in run_cli("segment", bag, "-o", tmp_path / "out", *options.split(), status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", ["--base-frame base_link", "--up 0 0 -1"])
def test_segment_uses_given_up(run_cli, bag, tmp_path, segmenter, options):
    run_cli("segment", bag, "-o", tmp_path / "out", "--no-temporal", *options.split())
    cloud = read_clouds(tmp_path / "out", "/points/labeled")[0]
    np.testing.assert_array_equal(cloud["label"][0], segmenter.segment(get_positions(cloud), up=[0, 0, -1]).labels)


def test_inspect_prints_frames_and_runnable_options(run_cli, bag, tmp_path, monkeypatch):
    report = run_cli("inspect", bag)
    assert "base_link -> lidar  static" in report
    assert "odom -> base_link   moving" in report
    text = report.partition("params.yaml:\n")[2].partition("lidar-seg: warning")[0]
    parameters = yaml.safe_load(text)["/**"]["ros__parameters"]
    assert (parameters["base_frame"], parameters["fixed_frame"]) == ("base_link", "odom")
    monkeypatch.chdir(tmp_path)
    (line,) = (line for line in report.splitlines() if "lidar-seg segment" in line)
    assert "--fixed-frame=odom" in line
    assert "3 labeled scans" in run_cli(*shlex.split(line)[1:])


def test_adapt_aligns_cloud_to_given_mounting(segmenter):
    origin = np.array([400_000.0, 5e6, 30])
    cloud = make_cloud(POINTS * [1, -1, -1] + origin)
    scan = StampedCloud("scan", 0, "map", cloud, up=np.array([0, 0, -1.0]), origin=origin)
    points = get_positions(_align_cloud(segmenter, scan))
    np.testing.assert_allclose(points[:, 2], POINTS[:, 2], atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(points, axis=1), np.linalg.norm(POINTS, axis=1), atol=1e-4)


@pytest.mark.parametrize("text", ["-1,-.5,2e-1", "-1 -.5 2e-1", "[-1, -0.5, 0.2]"])
def test_build_parser_accepts_negative_vector(text):
    arguments = build_parser().parse_args(["segment", "--origin", *text.split(), "5", "-o", "out"])
    assert (arguments.origin, arguments.input.name) == ((-1, -0.5, 0.2), "5")


@pytest.mark.parametrize("text", ["1,2", "1,2,nan", "z"])
def test_build_parser_rejects_invalid_vector(capsys, text):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["segment", "in", "-o", "out", "--up", text])
    assert f"expected 3 finite numbers separated by commas, got '{text}'" in capsys.readouterr().err
