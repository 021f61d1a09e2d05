import json
import signal

import numpy as np
import pytest
import torch
from helpers import simulate_scan

from lidar_seg_ros import Segmenter
from lidar_seg_ros.inference.derived_clouds import to_static_cloud
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.io.point_cloud import decode_cloud, get_positions, get_rings
from lidar_seg_ros.io.scan_source import open_scan_source
from lidar_seg_ros.model.network import ArchitectureConfig
from lidar_seg_ros.model.serialization import Model, save_model
from lidar_seg_ros.ros.dds import LARGE_CLOUD_PROFILE
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend


def write_tiny_model(path, base_config):
    """Write a one-stage network with random weights, which Triton's interpreter can run in seconds."""
    architecture = ArchitectureConfig(
        stem_width=16, down_widths=(16,), down_blocks=(1,), up_widths=(16,), up_blocks=(0,)
    )
    config = base_config.model_copy(update={"architecture": architecture})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = config.build_network()
    # Without this, the head's bias would give all points the same label.
    torch.nn.init.zeros_(network.head.bias)
    save_model(Model(config, network, {}), path)
    return path


def request_output_clouds(harness, cloud):
    """Publish `cloud` and return one message each from ~/labeled, ~/filtered, ~/autoware and ~/static."""
    from sensor_msgs.msg import PointCloud2

    topics = ("lidar_seg/labeled", "lidar_seg/filtered", "lidar_seg/autoware", "lidar_seg/static")
    messages_by_topic = [harness.collect_messages(PointCloud2, topic) for topic in topics]
    publisher = harness.create_publisher()
    harness.wait_until(lambda: all(messages_by_topic), lambda: publisher.publish(harness.make_message(cloud, 1)))
    return [messages[0] for messages in messages_by_topic]


def test_node_output_matches_library(harness, street_cloud, segmenter):
    harness.start_node("temporal:=false", "model:=default")
    harness.subscribe_to_output()
    output = harness.publish_until_output(harness.create_publisher(), street_cloud, 1)
    actual = decode_cloud(output)
    expected = segmenter.segment(get_positions(street_cloud), get_rings(street_cloud))
    assert (output.header.frame_id, actual.shape) == ("lidar", street_cloud.shape)
    assert actual.dtype.names == (*street_cloud.dtype.names, "label", "confidence", "rgb")
    np.testing.assert_array_equal(get_positions(actual), get_positions(street_cloud))
    assert np.mean(actual["label"].reshape(-1) == expected.labels) > 0.999
    (publisher_info,) = harness.client_node.get_publishers_info_by_topic(harness.output_topic)
    assert publisher_info.qos_profile.reliability == harness.make_qos(reliable=True).reliability
    # Nav2's lifecycle manager starts with this request, by id.
    assert not harness.trigger_transition(transition_id=1)
    assert "set parameter autostart to false" in harness.read_log()
    assert harness.publish_until_output(harness.create_publisher(), street_cloud, 2).height == 32
    assert harness.stop_process() == 0
    assert "Traceback" not in harness.read_log()


def test_node_labels_cloud_on_triton_backend(harness, segmenter, tmp_path):
    """Without a GPU, the node inherits TRITON_INTERPRET=1 from the root conftest."""
    pytest.importorskip("triton")
    model_path = write_tiny_model(tmp_path / "tiny.safetensors", segmenter.model.config)
    cloud = simulate_scan("VLP-16", 60)
    harness.start_node("backend:=triton", "temporal:=false", f"model:={model_path}")
    harness.subscribe_to_output()
    expected = Segmenter(model_path, NumbaBackend(exact=True)).segment(get_positions(cloud), get_rings(cloud))
    assert len(np.unique(expected.labels)) > 2

    actual = decode_cloud(harness.publish_until_output(harness.create_publisher(), cloud, 1)).reshape(-1)
    assert np.mean(actual["label"] == expected.labels) > 0.97  # a GPU computes in float16
    np.testing.assert_allclose(actual["confidence"], expected.confidence, rtol=0.02)
    status = harness.wait_for_status(lambda status: status["answered"] != "0")
    assert status["backend"].startswith("triton on cuda" if torch.cuda.is_available() else "triton on cpu")
    assert status["refused"] == "0"
    assert harness.stop_process() == 0
    assert "Traceback" not in harness.read_log()


def test_node_output_is_byte_identical_to_library_on_recordings(harness, recordings, segmenter, caplog):
    harness.start_node("device:=cpu", "temporal:=false")
    harness.subscribe_to_output()
    publisher = harness.create_publisher()
    for stamp_s, path in enumerate(path for path in recordings if path.name != "packets_bag"):
        source = open_scan_source(path)
        (scan,) = source.read([len(source) - 1])
        caplog.clear()
        expected = CloudLabeler(segmenter, kept_only=False)(scan.cloud)
        is_indoor = any(name in str(path) for name in ("os1-64", "pandar40p", "xt16"))  # these show little or no floor
        assert [message.split(":")[0] for message in caplog.messages] == [
            "no ground found near the sensor"
        ] * is_indoor, path
        actual = decode_cloud(harness.publish_until_output(publisher, scan.cloud, stamp_s, f"lidar_{stamp_s}"))
        assert actual.tobytes() == expected.tobytes(), path


def test_subscription_matches_reliability_of_late_publishers(harness):
    small_cloud = simulate_scan("VLP-16", 300)
    large_cloud = simulate_scan("OS1-128", 3000)
    assert large_cloud.nbytes > 6_000_000
    harness.start_node()
    # A cloud of this size arrives at a best-effort subscriber only if the node uses the large-cloud profile.
    harness.subscribe_to_output(reliable=False)
    harness.wait_for_log("subscribed to")

    best_effort_publisher = harness.create_publisher(reliable=False)
    assert harness.publish_until_output(best_effort_publisher, small_cloud, 1).width == 300
    reliable_publisher = harness.create_publisher()
    assert harness.publish_until_output(reliable_publisher, large_cloud, 2).width == 3000
    reliable_publisher.publish(harness.make_message(small_cloud, 3))
    harness.wait_until(lambda: harness.get_outputs(3))
    harness.publish_until_output(best_effort_publisher, small_cloud, 4)
    assert len(harness.get_outputs(3)) == 1
    harness.client_node.destroy_publisher(best_effort_publisher)
    assert harness.publish_until_output(reliable_publisher, large_cloud, 5).width == 3000


def test_node_drops_stale_scans(harness, street_cloud):
    harness.start_node()
    harness.subscribe_to_output()
    publisher = harness.create_publisher()
    harness.publish_until_output(publisher, street_cloud, 0)
    small_cloud = simulate_scan("VLP-16", 100)
    # Suspend the node, so that the scans queue up as if it were busy.
    harness.process.send_signal(signal.SIGSTOP)
    for stamp_s in range(1, 11):
        publisher.publish(harness.make_message(small_cloud, stamp_s))
    publisher.publish(harness.make_message(street_cloud, 11))
    harness.process.send_signal(signal.SIGCONT)
    harness.wait_until(lambda: harness.get_outputs(11))
    stamps = [output.header.stamp.sec for output in harness.outputs]
    assert stamps == sorted(stamps)
    assert len(set(stamps)) < 8


def test_node_continues_after_invalid_clouds(harness, street_cloud):
    from sensor_msgs.msg import PointCloud2

    harness.start_node()
    harness.subscribe_to_output()
    publisher = harness.create_publisher()
    nan_cloud = np.full((2, 5), np.nan, [(axis, "f4") for axis in "xyz"])
    assert not decode_cloud(harness.publish_until_output(publisher, nan_cloud, 1))["label"].any()
    assert harness.publish_until_output(publisher, nan_cloud[:, :0], 2).width == 0

    truncated_message = harness.make_message(street_cloud, 3)
    truncated_message.width += 1
    harness.wait_for_log("do not make", lambda: publisher.publish(truncated_message))
    message_without_z = harness.make_message(street_cloud, 3)
    message_without_z.fields = message_without_z.fields[:2]
    harness.wait_for_log("needs fields x, y and z", lambda: publisher.publish(message_without_z))
    harness.wait_until(lambda: harness.get_outputs(0), lambda: publisher.publish(PointCloud2()))
    assert "no valid returns" in harness.read_log()
    assert decode_cloud(harness.publish_until_output(publisher, street_cloud, 4))["label"].any()
    assert not harness.get_outputs(3)


def test_kept_only_restricts_only_labeled_topic(harness, street_cloud):
    harness.start_node("beam_layout:=[-12.0, -4.0, 40.0]", "kept_only:=true")
    labeled, filtered, autoware, _ = request_output_clouds(harness, street_cloud)
    assert np.unique(decode_cloud(labeled)["ring"]).tolist() == [14, 20]
    assert set(decode_cloud(filtered)["ring"].flat) - {14, 20}
    assert autoware.width == np.count_nonzero(street_cloud["truth"])
    assert "at 40 degrees" in harness.read_log()


@pytest.mark.parametrize(
    ("parameter", "expected_message"),
    [
        ("model:=/absent", "/absent does not exist"),
        ("model", "Couldn't parse parameter"),
        ("backend:=3", "parameter: backend"),
        ("deadline_ms:=0", "parameter deadline_ms"),
        ("filter_class:=[road]", "unknown parameter filter_class: did you mean filter_classes?"),
        ("up:=[0,1]", "parameter: up: expected 3"),
    ],
)
def test_invalid_startup_parameter_exits_without_traceback(harness, parameter, expected_message):
    harness.start_node(parameter)
    assert harness.wait_for_exit() == 1
    assert expected_message in harness.read_log()
    assert "Traceback" not in harness.read_log()


def test_node_follows_external_lifecycle_transitions(harness, street_cloud):
    harness.start_node("autostart:=false", "model:=/absent")
    harness.subscribe_to_output()
    assert not harness.trigger_transition("activate")
    for invalid_id in (3, 0, 255):
        assert not harness.trigger_transition(transition_id=invalid_id)
    assert not harness.trigger_transition("configure")
    assert harness.set_parameters(model="").successful
    publisher = harness.create_publisher()
    for stamp_s in (1, 2):
        assert harness.trigger_transition("configure")
        assert "unconfigured" in harness.set_parameters(device="cpu").reason
        assert harness.trigger_transition("activate")
        assert decode_cloud(harness.publish_until_output(publisher, street_cloud, stamp_s))["label"].any()
        assert harness.trigger_transition("deactivate")
        harness.wait_until(lambda: publisher.get_subscription_count() == 0)
        assert harness.trigger_transition("cleanup")
        harness.wait_until(lambda: harness.client_node.count_publishers(harness.output_topic) == 0)
    assert harness.trigger_transition("shutdown")
    assert harness.stop_process() == 0
    assert "Traceback" not in harness.read_log()


def test_sigint_stops_unconfigured_node(harness):
    harness.start_node("autostart:=false", "robot_name:=rover")
    assert harness.set_parameters(deadline_ms=50).successful
    assert "ignored unknown parameters: robot_name" in harness.read_log()
    assert harness.stop_process() == 0


def test_node_starts_without_writable_log_directory(harness):
    harness.start_node("autostart:=false", ROS_LOG_DIR="/dev/null/log")
    assert harness.set_parameters(deadline_ms=50).successful


def test_sigint_stops_node_during_configuration(harness):
    harness.start_node()
    harness.wait_for_log("loading the model")
    assert harness.stop_process() == 0


def test_node_applies_only_valid_parameter_changes(harness, street_cloud):
    harness.start_node()
    harness.subscribe_to_output()
    publisher = harness.create_publisher()
    assert harness.publish_until_output(publisher, street_cloud, 1).height == 32
    invalid_values = {
        "beam_layout": "VLP-17",
        "kept_only": "perhaps",
        "deadline_ms": 0,
        "filter_classes": ["lava"],
        "up": [0, 0, 0],
        "origin": [0.0, float("nan"), 0.0],
        "min_range": -1.0,
        "ego_box": [1, 1, 1, -1, -1, -1],
        "step_height": 0.0,
        "odometry_topic": "not a topic",
    }
    for name, value in invalid_values.items():
        result = harness.set_parameters(**{name: value})
        assert not result.successful, name
        assert name in result.reason
    assert harness.set_parameters(beam_layout=[-12.0, -4.0], kept_only=True).successful
    output = harness.publish_until_output(publisher, street_cloud, 2)
    assert np.unique(decode_cloud(output)["ring"]).tolist() == [14, 20]


def test_parameter_descriptor_states_constraints(harness):
    from rcl_interfaces.srv import DescribeParameters

    harness.start_node("autostart:=false")
    (descriptor,) = harness.call_service(DescribeParameters, "describe_parameters", names=["deadline_ms"]).descriptors
    assert "deadline miss" in descriptor.description
    (integer_range,) = descriptor.integer_range
    assert (integer_range.from_value, integer_range.to_value) == (1, 60_000)


def test_node_publishes_derived_topics(harness, street_cloud, segmenter):
    from std_msgs.msg import String
    from visualization_msgs.msg import MarkerArray

    harness.start_node("filter_classes:=[road,vegetation]", "temporal:=false", "device:=cpu")
    labeled, filtered, autoware, static = request_output_clouds(harness, street_cloud)
    expected = segmenter.segment(get_positions(street_cloud), get_rings(street_cloud))
    labels = decode_cloud(labeled)["label"]
    road_mask, vegetation_mask = (labels == segmenter.class_names.index(name) for name in ("road", "vegetation"))
    expected_mask = (labels > 0) & ~vegetation_mask & (~road_mask | expected.obstacles.reshape(labels.shape))
    assert decode_cloud(filtered).tobytes() == street_cloud[expected_mask].tobytes()
    fields = [(field.name, field.offset, field.datatype) for field in autoware.fields]
    assert fields[3:] == [("class_id", 12, 2), ("probability", 16, 7), ("entropy", 20, 7)]
    assert (autoware.point_step, autoware.width) == (24, (labels > 0).sum())
    entropy = decode_cloud(autoware)["entropy"].reshape(-1)
    mapped_mask = decode_cloud(autoware)["class_id"].reshape(-1) != 255
    np.testing.assert_allclose(entropy[mapped_mask], expected.entropy[expected.labels > 0][mapped_mask], atol=1e-5)
    assert decode_cloud(static).tobytes() == to_static_cloud(street_cloud, expected).tobytes()
    assert 0 < static.width <= np.count_nonzero((labels > 0) & (labels != segmenter.class_names.index("car")))

    classes = harness.collect_messages(String, "lidar_seg/classes", latched=True)
    legend = harness.collect_messages(MarkerArray, "lidar_seg/legend", latched=True)
    harness.wait_until(lambda: classes and legend)
    assert [entry["name"] for entry in json.loads(classes[0].data)] == segmenter.class_names
    assert [(marker.text, marker.header.frame_id) for marker in legend[0].markers] == [
        (name, "lidar") for name in segmenter.class_names[1:]
    ]


def test_diagnostics_count_every_scan_while_sim_time_is_paused(harness, street_cloud):
    harness.start_node("use_sim_time:=true", "deadline_ms:=1", "device:=cpu")
    harness.subscribe_to_output()
    publisher = harness.create_publisher()
    harness.publish_until_output(publisher, street_cloud, 100)
    initial_status = harness.wait_for_status(
        lambda status: (
            status["input_hz"] == status["output_hz"] == "0.0"
            and int(status["received"]) == int(status["answered"]) + int(status["dropped"]) > 0
        )
    )
    assert initial_status["sensor"] == "HDL-32E"
    assert float(initial_status["ground"].split()[0]) == pytest.approx(1.8, abs=0.15)
    assert initial_status["backend"] == "numba on cpu"

    # The stamps jump back, as in a looping bag.
    for stamp_s in (5, 6, 7, 5, 6, 7):
        publisher.publish(harness.make_message(street_cloud, stamp_s))
    harness.wait_until(lambda: harness.get_outputs(7))
    publisher.publish(harness.make_message(street_cloud[["x", "y"]], 8))

    final_status = harness.wait_for_status(lambda status: status["refused"] != initial_status["refused"])
    increase = {
        key: int(final_status[key]) - int(initial_status[key])
        for key in ("received", "answered", "dropped", "deadline_misses")
    }
    assert increase["received"] == increase["answered"] + increase["dropped"] + 1 == 7
    assert increase["deadline_misses"] == increase["answered"] > 0
    assert "needs fields x, y and z" in final_status["message"]


def test_diagnostics_report_input_timeout_cause(harness):
    from sensor_msgs.msg import PointCloud2
    from std_msgs.msg import String

    harness.start_node()
    other_topic = harness.client_node.create_publisher(PointCloud2, "other_points", 1).topic_name
    status = harness.wait_for_status(lambda status: other_topic in status["message"])
    assert "no publisher" in status["message"]
    assert "labeled" not in status["message"]
    string_publisher = harness.client_node.create_publisher(String, harness.input_topic, 1)
    harness.wait_for_status(lambda status: "carries std_msgs/msg/String" in status["message"])
    harness.client_node.destroy_publisher(string_publisher)
    harness.create_publisher(reliable=False)
    status = harness.wait_for_status(lambda status: "best-effort" in status["message"])
    assert f"_DEFAULT_PROFILES_FILE={LARGE_CLOUD_PROFILE.with_suffix('')}" in status["message"]
