"""Online adaptation with a real training subprocess, shortened to two scans and two steps."""

import os
import signal
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from lidar_seg_ros.io.point_cloud import decode_cloud

EXIT_TIMEOUT_S = 300
NODE_SCRIPT = """
import sys
from lidar_seg_ros.ros import adaptation, node
adaptation.SCAN_COUNT = 2
adaptation.SCAN_INTERVAL_S = 0
adaptation.ADAPT_ARGUMENTS += " --steps {step_count}"
sys.exit(node.main())
"""


def start_node(harness, temporary_directory, *ros_arguments, step_count=2):
    temporary_directory.mkdir()
    script = NODE_SCRIPT.format(step_count=step_count)
    command = [sys.executable, "-c", script, "--ros-args", "-r", f"__ns:={harness.namespace}", *ros_arguments]
    harness.start_process(command, TMPDIR=str(temporary_directory))


def list_processes(working_directory):
    """Return the ids of the live processes whose working directory is below `working_directory`."""
    process_ids = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "cwd").readlink().is_relative_to(working_directory):
                process_ids.append(int(path.name))
    return process_ids


def test_node_uses_adapted_model_until_reset(harness, street_cloud, tmp_path):
    from std_srvs.srv import Trigger

    start_node(harness, tmp_path / "tmp", "-p", "temporal:=false")
    harness.subscribe_to_output()
    publisher = harness.create_publisher()
    stamps = count(1)

    def request_confidence():
        return decode_cloud(harness.publish_until_output(publisher, street_cloud, next(stamps)))["confidence"]

    source_confidence = request_confidence()
    assert harness.set_parameters(adapt=True).successful
    status = harness.wait_for_status(
        lambda status: status["adaptation"].startswith(("done", "failed")), request_confidence
    )
    assert (status["adaptation"], status["refused"]) == ("done", "0")
    adapted_confidence = request_confidence()
    assert not np.array_equal(adapted_confidence, source_confidence)
    np.testing.assert_array_equal(request_confidence(), adapted_confidence)

    assert "collecting, 0 of 2" in harness.call_service(Trigger, "reset_adaptation").message
    np.testing.assert_array_equal(request_confidence(), source_confidence)


@pytest.mark.parametrize(("stop_signal", "expected_status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_training_process_and_files_end_with_node(harness, street_cloud, tmp_path, stop_signal, expected_status):
    temporary_directory = tmp_path / "tmp"
    start_node(harness, temporary_directory, "-p", "adapt:=true", step_count=10**6)
    publisher = harness.create_publisher()
    message = harness.make_message(street_cloud, 1)
    harness.wait_for_status(lambda status: status["adaptation"] == "training", lambda: publisher.publish(message))
    assert list(temporary_directory.glob("lidar-seg*"))
    (training_pid,) = list_processes(temporary_directory)
    harness.process.send_signal(stop_signal)
    assert harness.wait_for_exit() == expected_status
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    while list_processes(temporary_directory):
        if time.monotonic() > deadline:
            os.kill(training_pid, signal.SIGKILL)
            pytest.fail("the training process outlived the node")
        time.sleep(0.1)
    assert not list(temporary_directory.glob("lidar-seg*"))
