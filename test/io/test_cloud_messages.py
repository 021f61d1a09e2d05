import gzip
import zlib

import numpy as np
import pytest
import zstandard
from helpers import get_valid_returns, read_clouds, simulate_scan
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from lidar_seg_ros import InputError
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.point_cloud import encode_cloud, get_point_times, get_positions
from lidar_seg_ros.io.ros_types import (
    COMPRESSED_CLOUD_TYPE,
    decode_cloud_message,
    get_cached_typestore,
    make_ros2_header,
)

CLOUD = simulate_scan("VLP-16", 200)
POINTS = get_valid_returns(CLOUD)[0]
LIVOX_TYPE = "livox_ros_driver2/msg/CustomMsg"


def serialize_livox(points, ros1=False, frame="livox", little_endian=True):
    """Return the typestore and a CustomMsg, serialized by rosbags from the driver's definition."""
    typestore = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    point_fields = "uint32 offset_time,float32 x,float32 y,float32 z,uint8 reflectivity,uint8 tag,uint8 line"
    fields = "std_msgs/Header header,uint64 timebase,uint32 point_num,uint8 lidar_id,uint8[3] rsvd,CustomPoint[] points"
    point_type = LIVOX_TYPE.replace("CustomMsg", "CustomPoint")
    typestore.register(get_types_from_msg(point_fields.replace(",", "\n"), point_type))
    typestore.register(get_types_from_msg(fields.replace(",", "\n"), LIVOX_TYPE))
    types = typestore.types
    header = types["std_msgs/msg/Header"](*[7] * ros1, types["builtin_interfaces/msg/Time"](5, 6), frame)
    entries = [types[point_type](1000 * index, *point, 200, 16, index % 4) for index, point in enumerate(points)]
    message = types[LIVOX_TYPE](header, 1, len(entries), 0, np.zeros(3, np.uint8), entries)
    if ros1:
        return typestore, bytes(typestore.serialize_ros1(message, LIVOX_TYPE))
    return typestore, bytes(typestore.serialize_cdr(message, LIVOX_TYPE, little_endian=little_endian))


def serialize_compressed(compression_format, compress):
    typestore = get_cached_typestore(False)
    attributes = encode_cloud(CLOUD, typestore.types["sensor_msgs/msg/PointField"])
    data = np.frombuffer(compress(attributes.pop("data").tobytes()), np.uint8)
    message = typestore.types[COMPRESSED_CLOUD_TYPE](
        make_ros2_header(1, "lidar"), **attributes, compressed_data=data, is_dense=False, format=compression_format
    )
    return bytes(typestore.serialize_cdr(message, COMPRESSED_CLOUD_TYPE))


@pytest.mark.parametrize(
    ("ros1", "frame", "little_endian"),
    [(True, "livox", True), (False, "", True), (False, "livox", False), (False, "livox_frame", True)],
)
def test_decode_cloud_message_reads_livox(ros1, frame, little_endian):
    _, data = serialize_livox(POINTS[:5], ros1, frame, little_endian)
    header, cloud, _ = decode_cloud_message(data, LIVOX_TYPE, ros1)
    assert (header.stamp.sec, header.stamp.nanosec, header.frame_id) == (5, 6, frame)
    np.testing.assert_array_equal(get_positions(cloud), POINTS[:5])
    np.testing.assert_allclose(get_point_times(cloud), np.arange(5) * 1e-6, rtol=1e-5)
    assert cloud[["intensity", "tag", "line"]][0, 3].item() == (200, 16, 3)


def test_decode_cloud_message_rejects_truncated_livox():
    _, data = serialize_livox(POINTS[:3])
    for size in range(len(data)):
        with pytest.raises(InputError, match="Livox CustomMsg"):
            decode_cloud_message(data[:size], LIVOX_TYPE)
    assert decode_cloud_message(serialize_livox([])[1], LIVOX_TYPE).cloud.size == 0


@pytest.mark.parametrize(
    ("name", "compress"), [("zstd", zstandard.compress), ("zlib", zlib.compress), ("zlib", gzip.compress)]
)
def test_decode_cloud_message_decompresses(name, compress):
    cloud = decode_cloud_message(serialize_compressed(name, compress), COMPRESSED_CLOUD_TYPE).cloud
    assert (cloud.shape, cloud.tobytes()) == (CLOUD.shape, CLOUD.tobytes())


@pytest.mark.parametrize(
    ("name", "compress", "message"),
    [
        ("draco", bytes, "must be zstd or zlib, got 'draco'"),
        ("zstd", bytes, "not valid zstd"),
        ("zlib", bytes, "not valid zlib"),
        ("zstd", lambda data: zstandard.compress(data * 50), f"got {CLOUD.nbytes + 1} bytes"),
        ("zlib", lambda data: zlib.compress(data)[:500], f"expected {CLOUD.nbytes} bytes"),
    ],
)
def test_decode_cloud_message_rejects_invalid_compressed_data(name, compress, message):
    with pytest.raises(InputError, match=message):
        decode_cloud_message(serialize_compressed(name, compress), COMPRESSED_CLOUD_TYPE)


@pytest.mark.parametrize(
    ("name", "options", "topic"),
    [("livox", [], "/in/labeled"), ("livox.bag", [], "/in/labeled"), ("compressed", ["--replace"], "/in")],
)
def test_segment_labels_vendor_message(run_cli, tmp_path, segmenter, name, options, topic):
    ros1 = name.endswith(".bag")
    message_type = COMPRESSED_CLOUD_TYPE if name == "compressed" else LIVOX_TYPE
    typestore, data = serialize_livox(POINTS, ros1)
    if name == "compressed":
        typestore, data = get_cached_typestore(False), serialize_compressed("zstd", zstandard.compress)
    with rosbag1.Writer(tmp_path / name) if ros1 else rosbag2.Writer(tmp_path / name, version=8) as writer:
        writer.write(writer.add_connection("/in", message_type, typestore=typestore), 1, data)
    run_cli("segment", tmp_path / name, "-o", tmp_path / "out", "--no-temporal", *options)
    (cloud,) = read_clouds(tmp_path / "out", topic)
    labels = cloud["label"][cloud["truth"] > 0] if name == "compressed" else cloud["label"][0]
    assert (labels == segmenter.segment(POINTS).labels).mean() > 0.99


def test_segment_compresses_mcap_of_compressed_clouds(run_cli, tmp_path):
    with rosbag2.Writer(tmp_path / "in", version=8, storage_plugin=rosbag2.StoragePlugin.MCAP) as writer:
        connection = writer.add_connection("/in", COMPRESSED_CLOUD_TYPE, typestore=get_cached_typestore(False))
        writer.write(connection, 1, serialize_compressed("zlib", zlib.compress))
    run_cli("segment", tmp_path / "in", "-o", tmp_path / "out", "--no-temporal")
    assert BagReader(tmp_path / "out").find_compression() == ("zstd", "chunk")
