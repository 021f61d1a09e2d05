"""Fixtures that run the node in a subprocess and communicate with it through real rclpy and DDS.

ROS modules are imported inside functions, so that the tests are skipped where rclpy is not installed.
"""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import closing

import pytest

from lidar_seg_ros.io.ros_types import make_ros2_header, serialize_cloud
from lidar_seg_ros.ros.dds import isolate_middleware

TIMEOUT_S = 600  # covers kernel compilation on a loaded machine; only a failing test waits this long
RETRY_INTERVAL_S = 1

isolate_middleware()  # before a test module imports rclpy


@pytest.fixture(scope="session")
def rclpy():
    """rclpy with Fast DDS's default settings, like a driver that does not use the large-cloud profile."""
    module = pytest.importorskip("rclpy")
    os.environ["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 100)
    module.init(args=[], signal_handler_options=module.signals.SignalHandlerOptions.NO)
    yield module
    module.try_shutdown()


class NodeHarness:
    """The process under test, its log, and a client node that publishes its input and collects its output."""

    def __init__(self, rclpy, log_path):
        self.rclpy = rclpy
        self.namespace = f"/test_{uuid.uuid4().hex[:8]}"
        self.client_node = rclpy.create_node("client", namespace=self.namespace)
        self.input_topic = f"{self.namespace}/lidar_seg/input"
        self.output_topic = f"{self.namespace}/lidar_seg/labeled"
        self.process = None
        self.outputs = []
        self._log_path = log_path
        self._diagnostic_arrays = None
        self._service_clients = {}

    def start_process(self, command, **environment):
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=os.environ | environment)

    def start_node(self, *parameters, arguments=(), **environment):
        options = [*arguments, *(argument for parameter in parameters for argument in ("-p", parameter))]
        command = [sys.executable, "-m", "lidar_seg_ros.ros.node", "--ros-args", "-r", f"__ns:={self.namespace}"]
        self.start_process([*command, *options], **environment)

    def wait_for_exit(self):
        """Return the exit status."""
        try:
            return self.process.wait(TIMEOUT_S)
        finally:
            self.process.kill()

    def stop_process(self):
        """Send SIGINT and return the exit status."""
        self.process.send_signal(signal.SIGINT)
        return self.wait_for_exit()

    def close(self):
        self.client_node.destroy_node()
        if self.process and self.process.poll() is None:
            self.stop_process()

    def read_log(self):
        return self._log_path.read_text()

    def make_qos(self, reliable):
        policy = self.rclpy.qos.ReliabilityPolicy
        return self.rclpy.qos.QoSProfile(depth=50, reliability=policy.RELIABLE if reliable else policy.BEST_EFFORT)

    def make_message(self, cloud, stamp_s, frame="lidar"):
        from rclpy.serialization import deserialize_message
        from sensor_msgs.msg import PointCloud2

        header = make_ros2_header(stamp_s * 10**9, frame)
        return deserialize_message(serialize_cloud(header, cloud, False), PointCloud2)

    def create_publisher(self, reliable=True):
        from sensor_msgs.msg import PointCloud2

        return self.client_node.create_publisher(PointCloud2, self.input_topic, self.make_qos(reliable))

    def subscribe_to_output(self, reliable=True):
        from sensor_msgs.msg import PointCloud2

        qos = self.make_qos(reliable)
        self.client_node.create_subscription(PointCloud2, self.output_topic, self.outputs.append, qos)

    def collect_messages(self, message_type, topic, latched=False):
        """Return a list to which each message on `topic` is appended while the harness waits."""
        messages = []
        qos = self.make_qos(reliable=True)
        if latched:
            qos.durability = self.rclpy.qos.DurabilityPolicy.TRANSIENT_LOCAL
        self.client_node.create_subscription(message_type, topic, messages.append, qos)
        return messages

    def get_outputs(self, stamp_s):
        return [output for output in self.outputs if output.header.stamp.sec == stamp_s]

    def call_service(self, service_type, name, **request_fields):
        if name not in self._service_clients:
            self._service_clients[name] = self.client_node.create_client(service_type, f"lidar_seg/{name}")
        client = self._service_clients[name]
        self.wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**request_fields))
        self.wait_until(future.done)
        return future.result()

    def set_parameters(self, **values):
        from rcl_interfaces.srv import SetParametersAtomically

        parameters = [self.rclpy.Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]
        return self.call_service(SetParametersAtomically, "set_parameters_atomically", parameters=parameters).result

    def trigger_transition(self, label="", transition_id=0):
        """Request a lifecycle transition by label or by id, and return whether it succeeded."""
        from lifecycle_msgs.msg import Transition
        from lifecycle_msgs.srv import ChangeState

        transition = Transition(id=transition_id, label=label)
        return self.call_service(ChangeState, "change_state", transition=transition).success

    def wait_until(self, condition, on_retry=lambda: None):
        """Spin until `condition()` is true and return its value. Calls `on_retry` every RETRY_INTERVAL_S."""
        deadline = time.monotonic() + TIMEOUT_S
        next_retry_time = 0
        while not (value := condition()):
            assert self.process.poll() is None, self.read_log()
            assert time.monotonic() < deadline, self.read_log()
            if time.monotonic() > next_retry_time:
                on_retry()
                next_retry_time = time.monotonic() + RETRY_INTERVAL_S
            self.rclpy.spin_once(self.client_node, timeout_sec=0.05)
        return value

    def wait_for_log(self, text, on_retry=lambda: None):
        self.wait_until(lambda: text in self.read_log(), on_retry)

    def wait_for_status(self, predicate, on_retry=lambda: None):
        """Return the next diagnostic status that satisfies `predicate`, as a dict of its values, message and level."""
        from diagnostic_msgs.msg import DiagnosticArray

        if self._diagnostic_arrays is None:
            self._diagnostic_arrays = self.collect_messages(DiagnosticArray, "/diagnostics")
        self._diagnostic_arrays.clear()

        def find_status():
            statuses = (
                {pair.key: pair.value for pair in status.values} | {"message": status.message, "level": status.level}
                for array in self._diagnostic_arrays
                for status in array.status
                if status.name.startswith(self.namespace[1:])
            )
            return next(filter(predicate, statuses), None)

        return self.wait_until(find_status, on_retry)

    def publish_until_output(self, publisher, cloud, stamp_s, frame="lidar"):
        """Return the output for `cloud`. Publishes repeatedly, because messages sent before discovery are lost."""
        message = self.make_message(cloud, stamp_s, frame)
        return self.wait_until(lambda: self.get_outputs(stamp_s), lambda: publisher.publish(message))[0]


@pytest.fixture
def harness(rclpy, tmp_path):
    with closing(NodeHarness(rclpy, tmp_path / "log")) as harness:
        yield harness


@pytest.fixture(scope="module")
def module_harness(rclpy, tmp_path_factory):
    """For tests that share one node, because starting it takes longer than they do."""
    with closing(NodeHarness(rclpy, tmp_path_factory.mktemp("node") / "log")) as harness:
        yield harness
