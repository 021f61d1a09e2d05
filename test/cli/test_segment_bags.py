import sqlite3
from contextlib import closing

import numpy as np
import pytest
import yaml
from helpers import read_clouds, simulate_scan, write_bag
from rosbags import rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from lidar_seg_ros import InputError, SequenceSegmenter
from lidar_seg_ros.io.bag_writer import BagWriter, create_bag
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.io.ros_types import CLOUD_TYPE, make_ros2_header
from lidar_seg_ros.io.scan_files import read_scan
from lidar_seg_ros.io.scan_source import open_scan_source
from lidar_seg_ros.model.classes import PointClass
from lidar_seg_ros.temporal.stream import segment_stamped_cloud

SMALL_CLOUD = simulate_scan("VLP-16", 200)
BAG_NAMES = ["directory", "bare.mcap", "bare.db3", "ros1.bag"]


def read_records(path):
    """Read all records with rosbags' high-level reader, which checks definitions against their hashes."""
    with AnyReader([path]) as reader:
        return [(c.topic, c.msgtype, time, bytes(data)) for c, time, data in reader.messages()]


@pytest.mark.parametrize("source", BAG_NAMES)
@pytest.mark.parametrize("output", BAG_NAMES)
def test_segment_converts_between_bag_formats(run_cli, tmp_path, street_cloud, segmenter, source, output):
    bag = write_bag(tmp_path / "in" / source, [street_cloud, street_cloud])
    run_cli("segment", bag, "-o", tmp_path / "out" / output, "--no-temporal")
    assert [path.name for path in (tmp_path / "out").iterdir()] == [output]
    expected = segmenter.segment(get_positions(street_cloud), get_rings(street_cloud))
    first, second = read_clouds(tmp_path / "out" / output, "/points/labeled")
    assert first.shape == second.shape == street_cloud.shape
    assert first.dtype.names == (*street_cloud.dtype.names, "label", "confidence", "rgb")
    np.testing.assert_array_equal(first["label"].reshape(-1), expected.labels)
    np.testing.assert_array_equal(first["confidence"].reshape(-1), expected.confidence)
    with AnyReader([tmp_path / "out" / output]) as reader:
        headers = [(c.topic, time, reader.deserialize(data, c.msgtype).header) for c, time, data in reader.messages()]
    assert sorted((topic, time, header.frame_id, header.stamp.nanosec) for topic, time, header in headers) == [
        (topic, 10**9 + offset, "lidar", offset) for topic in ("/points", "/points/labeled") for offset in (0, 10**8)
    ]


@pytest.fixture
def mixed_bag(tmp_path, street_cloud):
    """A valid cloud, a malformed cloud, a custom message type and a standard one."""
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    typestore.register(get_types_from_msg("int32 ticks", "robot_msgs/msg/Wheel"))
    with rosbag2.Writer(tmp_path / "mixed", version=8) as writer:
        BagWriter(writer).write_cloud("/points", 1, make_ros2_header(1, "lidar"), street_cloud)
        writer.write(writer.connections[0], 2, b"\0\1\0\0junk")
        writer.write(
            writer.add_connection("/wheel", "robot_msgs/msg/Wheel", typestore=typestore), 3, b"\0\1\0\0\7\0\0\0"
        )
        writer.write(writer.add_connection("/flag", "std_msgs/msg/Bool", typestore=typestore), 4, b"\0\1\0\0\1")
    return tmp_path / "mixed"


@pytest.mark.parametrize("has_definitions", [True, False])
def test_segment_copies_all_input_messages(run_cli, tmp_path, mixed_bag, has_definitions):
    expected = read_records(mixed_bag)
    if not has_definitions:  # as Humble records
        with closing(sqlite3.connect(mixed_bag / "mixed.db3")) as database, database:
            database.executescript("UPDATE schema SET schema_version = 3; DROP TABLE message_definitions;")
        metadata = yaml.safe_load((mixed_bag / "metadata.yaml").read_text())
        for topic in metadata["rosbag2_bagfile_information"]["topics_with_message_count"]:
            del topic["topic_metadata"]["type_description_hash"]
        (mixed_bag / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    assert "no labels for /points" in run_cli("segment", mixed_bag, "-o", tmp_path / "out")
    actual = read_records(tmp_path / "out")
    assert [record for record in actual if record[0] != "/points/labeled"] == expected
    assert [record[:3] for record in actual if record[0] == "/points/labeled"] == [("/points/labeled", CLOUD_TYPE, 1)]
    assert (tmp_path / "out/out.db3").exists()


@pytest.mark.parametrize("has_custom_type", [False, True])
def test_segment_converts_bag_without_definitions_only_for_standard_types(
    run_cli, tmp_path, mixed_bag, has_custom_type
):
    (mixed_bag / "metadata.yaml").unlink()
    with closing(sqlite3.connect(mixed_bag / "mixed.db3")) as database:
        database.executescript("DROP TABLE message_definitions; DELETE FROM messages WHERE timestamp = 2;")
        if not has_custom_type:
            database.executescript(
                "DELETE FROM messages WHERE timestamp = 3; DELETE FROM topics WHERE name = '/wheel';"
            )
    output = run_cli("segment", mixed_bag, "-o", tmp_path / "out.bag", "--no-temporal", status=int(has_custom_type))
    if has_custom_type:
        assert "cannot convert /wheel (robot_msgs/msg/Wheel) to ROS 1" in output
    else:
        assert read_records(tmp_path / "out.bag")[-1] == ("/flag", "std_msgs/msg/Bool", 4, b"\1")


def test_segment_requires_valid_topic_among_several(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "in", [street_cloud], topics=["/front", "/rear"])
    assert "/front, /rear" in run_cli("segment", bag, "-o", tmp_path / "out", status=1)
    assert "/front, /rear" in run_cli("segment", bag, "-o", tmp_path / "out", "--topic", "/top", status=1)


def test_segment_labels_several_topics(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "in", [street_cloud], topics=["/front", "/rear"])
    assert "2 labeled scans" in run_cli("segment", bag, "-o", tmp_path / "out", "--topic", "front", "--topic", "/rear")


def test_segment_rejects_already_labeled_topic(run_cli, tmp_path, street_cloud):
    write_bag(tmp_path / "out", [street_cloud], topics=["/rear", "/rear/labeled"])
    assert "already has" in run_cli("segment", tmp_path / "out", "-o", tmp_path / "again", "--topic", "/rear", status=1)


def test_segment_kept_only_writes_matched_beams(run_cli, tmp_path, street_cloud):
    bag = write_bag(tmp_path / "in", [street_cloud, street_cloud])
    output = run_cli("segment", bag, "-o", tmp_path / "out", "--beam-layout", "VLP-16", "--kept-only")
    assert output.count("cannot supply 2 beams") == 1
    cloud, _ = read_clouds(tmp_path / "out", "/points/labeled")
    assert cloud.shape[0] == 1
    assert len(np.unique(cloud["ring"])) == 14
    assert cloud["label"].all()


def test_segment_rejects_bag_without_clouds(run_cli, tmp_path):
    assert "no PointCloud2" in run_cli("segment", write_bag(tmp_path / "empty", []), "-o", tmp_path / "out", status=1)


def test_segment_rejects_bag_of_only_invalid_clouds(run_cli, tmp_path):
    bag = write_bag(tmp_path / "bag", [np.ones((1, 3), [("x", "f4")])])
    assert "none of the 1 clouds" in run_cli("segment", bag, "-o", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", BAG_NAMES)
def test_segment_records_model_classes_and_custom_data(run_cli, tmp_path, segmenter, name):
    with create_bag(tmp_path / "in") as writer:
        writer.add_custom_data({"site": "Köln\n= 5"})
        writer.write_cloud("/points", 1, make_ros2_header(1, "lidar"), SMALL_CLOUD)
    run_cli("segment", tmp_path / "in", "-o", tmp_path / name, "--no-temporal")
    run_cli("subsample", tmp_path / name, "-o", tmp_path / "next", "--topic", "/points/labeled", "--sensor", "VLP-16")
    for bag in (tmp_path / name, tmp_path / "next"):
        source = open_scan_source(bag, labeled=True)
        assert [PointClass(**entry._asdict()) for entry in source.find_model_classes()] == list(segmenter.classes)
        assert source.reader.custom_data["site"] == "Köln\n= 5"
        assert open_scan_source(bag).find_model_classes() is None


@pytest.mark.parametrize("version", [1, 2])
def test_find_model_classes_reads_only_known_format_version(tmp_path, version):
    text = f'{{"format_version":{version},"classes":[{{"name":"car","colour":[1,2,3],"file_id":10}}]}}'
    with create_bag(tmp_path / "bag") as writer:
        writer.add_custom_data({"lidar_seg_classes:/points": text})
        writer.write_cloud("/points", 1, make_ros2_header(1, "lidar"), SMALL_CLOUD)
    source = open_scan_source(tmp_path / "bag")
    if version == 1:
        assert source.find_model_classes() == [("car", (1, 2, 3), 10)]
    else:
        with pytest.raises(InputError, match="a newer release wrote it: expected format version 1"):
            source.find_model_classes()


def test_segment_replace_keeps_malformed_clouds_and_other_topics(run_cli, tmp_path, mixed_bag):
    run_cli("segment", mixed_bag, "-o", tmp_path / "out", "--replace")
    expected_first, *expected_others = read_records(mixed_bag)
    first, *others = read_records(tmp_path / "out")
    assert (first[:3], others) == (expected_first[:3], expected_others)
    source = open_scan_source(tmp_path / "out", labeled=True)
    assert "label" in source.first_scan.cloud.dtype.names
    assert source.find_model_classes()


def test_segment_filtered_adds_obstacle_cloud(run_cli, tmp_path, segmenter):
    bag = write_bag(tmp_path / "in", [SMALL_CLOUD])
    run_cli("segment", bag, "-o", tmp_path / "out", "--filtered", "--no-temporal")
    (cloud,) = read_clouds(tmp_path / "out", "/points/filtered")
    points = get_positions(SMALL_CLOUD)
    np.testing.assert_array_equal(
        get_positions(cloud), points[segmenter.segment(points, get_rings(SMALL_CLOUD)).obstacles]
    )
    assert open_scan_source(tmp_path / "out").topic == "/points"


def test_segment_keeps_one_sequence_for_each_topic(run_cli, tmp_path, segmenter):
    clouds = [SMALL_CLOUD, np.roll(SMALL_CLOUD, 1, axis=1)[:, :190]]
    bag = write_bag(tmp_path / "in", clouds, topics=["/front", "/rear"])
    run_cli("segment", bag, "-o", tmp_path / "out", "--topic", "/front", "--topic", "/rear")
    sequence = SequenceSegmenter(segmenter)
    expected = [segment_stamped_cloud(sequence, scan) for scan in open_scan_source(bag, "/front").read([0, 1])]
    for topic in ("/front/labeled", "/rear/labeled"):
        for cloud, result in zip(read_clouds(tmp_path / "out", topic), expected, strict=True):
            np.testing.assert_allclose(cloud["confidence"].reshape(-1), result.confidence, atol=1e-3)


def test_segment_exports_bag_to_scan_files(run_cli, tmp_path):
    bag = write_bag(tmp_path / "in", [SMALL_CLOUD, np.ones((1, 3), [("x", "f4")]), SMALL_CLOUD])
    assert "scan 1: the cloud needs" in run_cli("segment", bag, "-o", tmp_path / "out", "--format", "ply")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["000000.ply", "000002.ply", "timestamps.txt"]
    assert (tmp_path / "out/timestamps.txt").read_text() == "000000 1.000000000\n000002 1.200000000\n"
    assert read_scan(tmp_path / "out/000002.ply")["label"].size == SMALL_CLOUD.size


def test_segment_exports_each_topic_to_subdirectory(run_cli, tmp_path):
    bag = write_bag(tmp_path / "in", [SMALL_CLOUD], topics=["/../up", "/rear/points"])
    run_cli("segment", bag, "-o", tmp_path / "out", "--format", "label", "--topic", "/../up", "--topic", "/rear/points")
    assert sorted(path.parent.name for path in tmp_path.rglob("*.label")) == ["___up", "rear_points"]


def test_segment_writes_only_scan_of_bag_to_file(run_cli, tmp_path):
    run_cli("segment", write_bag(tmp_path / "in", [SMALL_CLOUD]), "-o", tmp_path / "out.PCD")
    assert read_scan(tmp_path / "out.PCD").shape == SMALL_CLOUD.shape


@pytest.mark.parametrize(
    ("command", "name", "message"),
    [
        ("segment", "out.ply", "specify a directory and --format ply"),
        ("segment", "out.PCD", "specify a directory and --format pcd"),
        ("segment", "out.csv", "would be a directory"),
        ("subsample --sensor VLP-16", "out.las", "would be a directory"),
    ],
)
def test_command_makes_no_bag_directory_with_file_name(run_cli, tmp_path, command, name, message):
    bag = write_bag(tmp_path / "in", [SMALL_CLOUD] * 2)
    assert message in run_cli(*command.split(), bag, "-o", tmp_path / name, status=1)
    assert list(tmp_path.iterdir()) == [bag]
