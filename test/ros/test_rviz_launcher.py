import shutil
import sys

import pytest


@pytest.fixture
def launcher_harness(harness):
    """Runs rviz_launcher with `echo` as the RViz executable, so that the log shows RViz's arguments."""
    arguments = [
        shutil.which("echo"),
        "-d",
        "seg.rviz",
        "--ros-args",
        "-r",
        f"lidar_seg/labeled:={harness.input_topic}",
    ]
    harness.start_process([sys.executable, "-m", "lidar_seg_ros.ros.rviz_launcher", *arguments])
    return harness


def test_rviz_launcher_passes_frame_of_first_nonempty_cloud(launcher_harness, street_cloud):
    harness = launcher_harness
    publisher = harness.create_publisher()
    empty_message = harness.make_message(street_cloud[:, :0], 1)
    empty_message.header.frame_id = "empty"

    def publish_clouds():
        publisher.publish(empty_message)
        publisher.publish(harness.make_message(street_cloud[:, :4], 2))

    # Publish the empty cloud only after discovery, so that it is the first to arrive.
    harness.wait_until(publisher.get_subscription_count)
    harness.wait_for_log("-d seg.rviz", publish_clouds)
    assert harness.wait_for_exit() == 0
    assert f"-f lidar -d seg.rviz --ros-args -r lidar_seg/labeled:={harness.input_topic}" in harness.read_log()


def test_rviz_launcher_exits_on_sigint_without_starting_rviz(launcher_harness):
    harness = launcher_harness
    harness.wait_until(harness.create_publisher().get_subscription_count)
    assert harness.stop_process() == 0
    assert "seg.rviz" not in harness.read_log()
