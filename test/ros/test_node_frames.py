"""The mounting, poses, several sensors and message types, all on one node."""

from itertools import count

import numpy as np
import pytest
from helpers import simulate_scan

from lidar_seg_ros.io.point_cloud import decode_cloud, get_positions, get_rings

DEFAULT_PARAMETERS = {
    "temporal": False,
    "up": "auto",
    "origin": "auto",
    "min_range": "auto",
    "ego_box": "none",
    "step_height": 0.09,
    "base_frame": "",
    "fixed_frame": "",
    "odometry_topic": "",
}
INVERTED_QUATERNION = (1.0, 0.0, 0.0, 0.0)
stamps = count(1)


@pytest.fixture(scope="module")
def running_node(module_harness):
    harness = module_harness
    remappings = [argument for topic in ("tf", "tf_static") for argument in ("-r", f"/{topic}:={topic}")]
    harness.start_node("device:=cpu", "deadline_ms:=60000", arguments=remappings)
    harness.subscribe_to_output()
    harness.wait_for_log("subscribed to")
    return harness


@pytest.fixture
def node(running_node):
    """The harness, with DEFAULT_PARAMETERS. The publishers that the test creates are destroyed after it."""
    assert running_node.set_parameters(**DEFAULT_PARAMETERS).successful
    previous_publishers = set(running_node.client_node.publishers)
    yield running_node
    for publisher in set(running_node.client_node.publishers) - previous_publishers:
        running_node.client_node.destroy_publisher(publisher)
    assert "Traceback" not in running_node.read_log()


@pytest.fixture
def cloud():
    return simulate_scan("VLP-16", 450)


def transform_cloud(cloud, scale=(1, 1, 1), translation=(0, 0, 0)):
    transformed = cloud.copy()
    for axis, factor, offset in zip("xyz", scale, translation, strict=True):
        transformed[axis] = cloud[axis] * factor + offset
    return transformed


def request_labels(node, publisher, cloud, frame="lidar"):
    return decode_cloud(node.publish_until_output(publisher, cloud, next(stamps), frame))["label"].reshape(-1)


def publish_transform(node, topic, parent, child, stamp_s=0, x=0.0, quaternion=(0.0, 0.0, 0.0, 1.0)):
    """Publish one transform on `topic`, which is tf or tf_static."""
    tf2_msgs = pytest.importorskip("tf2_msgs.msg")
    from geometry_msgs.msg import Quaternion, TransformStamped

    qos = node.make_qos(reliable=True)
    if topic == "tf_static":
        qos.durability = node.rclpy.qos.DurabilityPolicy.TRANSIENT_LOCAL
    publishers = (publisher for publisher in node.client_node.publishers if publisher.topic == topic)
    publisher = next(publishers, None) or node.client_node.create_publisher(tf2_msgs.TFMessage, topic, qos)
    stamped = TransformStamped(child_frame_id=child)
    stamped.header.frame_id = parent
    stamped.header.stamp.sec = stamp_s
    stamped.transform.translation.x = x
    stamped.transform.rotation = Quaternion(**dict(zip("xyzw", quaternion, strict=True)))
    publisher.publish(tf2_msgs.TFMessage(transforms=[stamped]))


def wait_for_scan_status(node, publisher, cloud, predicate, frame="lidar", publish_pose=lambda stamp_s: None):
    """Publish `cloud` repeatedly, and return the first status of a processed scan that satisfies `predicate`."""

    def publish_scan():
        stamp_s = next(stamps)
        publish_pose(stamp_s)
        publisher.publish(node.make_message(cloud, stamp_s, frame))

    return node.wait_for_status(lambda status: "latency_ms" in status and predicate(status), publish_scan)


def test_node_passes_up_and_origin_to_segmenter(node, cloud, segmenter):
    moved_cloud = transform_cloud(cloud, (1, -1, -1), (100, 0, 0))
    assert node.set_parameters(up=[0, 0, -1], origin=[100, 0, 0]).successful
    publisher = node.create_publisher()
    expected = segmenter.segment(get_positions(cloud), get_rings(cloud)).labels
    assert np.mean(request_labels(node, publisher, moved_cloud) == expected) > 0.95
    # A given direction is used even if it is wrong.
    assert node.set_parameters(up=[0, 0, 1]).successful
    assert np.mean(request_labels(node, publisher, moved_cloud) == expected) < 0.8


def test_node_leaves_points_in_ego_box_and_below_min_range_unlabeled(node, cloud):
    assert node.set_parameters(min_range=8, ego_box=[8, -2, -3, 20, 2, 3]).successful
    labels = request_labels(node, node.create_publisher(), cloud)
    points = get_positions(cloud)
    ranges = np.linalg.norm(points, axis=1)
    box_mask = (np.abs(points - [14, 0, 0]) <= [6, 2, 3]).all(axis=1)
    for mask in (box_mask, ranges < 7.9):
        assert mask.any()
        assert not labels[mask].any()
    assert labels[(ranges > 8.1) & (ranges < 30) & ~box_mask].all()


def test_node_warns_until_tf_gives_up_direction(node, cloud, segmenter):
    pytest.importorskip("tf2_msgs")
    assert node.set_parameters(base_frame="base_link").successful
    publisher = node.create_publisher()
    inverted_cloud = transform_cloud(cloud, (1, -1, -1))
    status = wait_for_scan_status(node, publisher, inverted_cloud, lambda status: "no transform" in status["message"])
    assert status["level"] == b"\x01"
    assert "from [lidar] to base_frame [base_link]" in status["message"]

    publish_transform(node, "tf_static", "base_link", "lidar", quaternion=INVERTED_QUATERNION)
    wait_for_scan_status(node, publisher, inverted_cloud, lambda status: status["message"] == "labeling")
    expected = segmenter.segment(get_positions(cloud), get_rings(cloud)).labels
    assert np.mean(request_labels(node, publisher, inverted_cloud) == expected) > 0.95
    # TF takes precedence over the estimate, which would find this cloud upright.
    assert np.mean(request_labels(node, publisher, cloud) == expected) < 0.8


@pytest.mark.parametrize("source", ["fixed_frame", "odometry_topic"])
def test_diagnostics_report_pose_source(node, cloud, source):
    odometry_class = pytest.importorskip("nav_msgs.msg").Odometry
    if source == "fixed_frame":
        pytest.importorskip("tf2_msgs")
    odometry_publisher = node.client_node.create_publisher(odometry_class, "odom", 10)

    def publish_pose(stamp_s):
        if source == "fixed_frame":
            publish_transform(node, "tf", "odom", "lidar", stamp_s)
            return
        odometry = odometry_class(child_frame_id="lidar")
        odometry.header.frame_id = "odom"
        odometry.header.stamp.sec = stamp_s
        odometry_publisher.publish(odometry)

    assert node.set_parameters(temporal=True, **{source: "odom"}).successful
    publisher = node.create_publisher()
    status = wait_for_scan_status(node, publisher, cloud, lambda status: "no pose of [lidar]" in status["message"])
    assert source in status["message"]
    assert "odometry" in status["pose source"]
    status = wait_for_scan_status(
        node, publisher, cloud, lambda status: status["message"] == "labeling", publish_pose=publish_pose
    )
    assert "given" in status["pose source"]
    assert int(status["temporal resets"]) > 0


def test_diagnostics_report_result_warnings(node, cloud, segmenter):
    decimeter_cloud = transform_cloud(cloud, (10, 10, 10))
    expected_warning = segmenter.segment(get_positions(decimeter_cloud), get_rings(cloud)).warnings[0]
    publisher = node.create_publisher()
    status = wait_for_scan_status(node, publisher, decimeter_cloud, lambda status: "[dm]" in status["message"], "dm")
    assert status["level"] == b"\x01"
    assert expected_warning in status["message"]
    assert wait_for_scan_status(node, publisher, cloud, lambda status: status["level"] == b"\x00")


def test_node_labels_each_of_three_sensors_on_one_topic(node, cloud):
    publisher = node.create_publisher()
    request_labels(node, publisher, cloud)
    stamp_s = next(stamps)
    frames = ["front", "left", "right"]
    for message in [node.make_message(cloud, stamp_s, frame) for frame in frames]:
        publisher.publish(message)
    node.wait_until(lambda: any(output.header.frame_id == "right" for output in node.get_outputs(stamp_s)))
    assert [output.header.frame_id for output in node.get_outputs(stamp_s)] == frames


def test_node_labels_livox_messages_and_then_standard_clouds(node, cloud, segmenter):
    livox = pytest.importorskip("livox_ros_driver2.msg")
    # A process can have only one type per topic, and the other tests' publishers must be gone.
    node.wait_until(lambda: not node.client_node.count_publishers(node.input_topic))
    points = get_positions(cloud)[cloud["truth"].reshape(-1) > 0]
    message = livox.CustomMsg(
        point_num=len(points), points=[livox.CustomPoint(x=x, y=y, z=z) for x, y, z in points.tolist()]
    )
    message.header.frame_id = "livox_frame"
    message.header.stamp.sec = stamp_s = next(stamps)
    publisher = node.client_node.create_publisher(livox.CustomMsg, node.input_topic, 5)
    output = node.wait_until(lambda: node.get_outputs(stamp_s), lambda: publisher.publish(message))[0]
    assert output.header.frame_id == "livox_frame"
    np.testing.assert_array_equal(get_positions(decode_cloud(output)), points)
    assert np.mean(decode_cloud(output)["label"].reshape(-1) == segmenter.segment(points).labels) > 0.95

    node.client_node.destroy_publisher(publisher)
    assert request_labels(node, node.create_publisher(), cloud).any()
