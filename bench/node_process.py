"""The node in a child process, observed through its diagnostics."""

import re
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray

from lidar_seg_ros.ros.dds import restrict_to_localhost, use_large_cloud_profile
from lidar_seg_ros.ros.replay import NODE_MODULE


class NodeProcess:
    def __init__(self, process, client_node):
        self.process = process
        self.client_node = client_node
        self.name = f"{client_node.get_namespace()}/lidar_seg"
        self.statuses = []  # the key-value pairs of each diagnostic status
        client_node.create_subscription(DiagnosticArray, "diagnostics", self._on_diagnostics, 100)

    def spin_for(self, duration_s):
        """Execute the client's callbacks for `duration_s`, and at least once."""
        deadline = time.monotonic() + duration_s
        while True:
            if self.process.poll() is not None:
                sys.exit(f"the node exited with status {self.process.returncode}")
            rclpy.spin_once(self.client_node, timeout_sec=max(deadline - time.monotonic(), 0))
            if time.monotonic() >= deadline:
                return

    def wait_for_status(self):
        status_count = len(self.statuses)
        while len(self.statuses) == status_count:
            self.spin_for(0.1)

    def get_values(self, key):
        """Return the numeric diagnostic `key` of every status that has it."""
        return np.array([float(status[key]) for status in self.statuses if key in status])

    def read_memory_mb(self, field):
        """Return "VmRSS" (current) or "VmHWM" (peak) of the node's process."""
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1000

    def _on_diagnostics(self, message):
        self.statuses.append({pair.key: pair.value for pair in message.status[0].values})


@contextmanager
def start_node(**parameters):
    """Start the node with `parameters` in a unique namespace on this host, and yield its NodeProcess."""
    restrict_to_localhost()
    use_large_cloud_profile()
    namespace = f"/bench_{uuid.uuid4().hex[:8]}"
    command = [sys.executable, "-m", NODE_MODULE, "--ros-args", "--log-level", "error"]
    command += ["-r", f"__ns:={namespace}", "-r", f"/diagnostics:={namespace}/diagnostics"]
    for name, value in parameters.items():
        command += ["-p", f"{name}:={value}"]
    rclpy.init(args=[])
    with subprocess.Popen(command) as process:
        try:
            yield NodeProcess(process, rclpy.create_node("client", namespace=namespace))
        finally:
            process.terminate()
            rclpy.try_shutdown()
