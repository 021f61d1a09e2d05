"""Replays clouds at their recorded rate through a node in another process, and collects its output.

Importing rclpy loads the middleware, so it is deferred until `open_replay_client` has selected one.
"""

import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from rcl_interfaces.srv import GetParameters
from sensor_msgs.msg import PointCloud2

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.point_cloud import decode_cloud
from lidar_seg_ros.io.ros_types import CLOUD_TYPE, make_ros2_header, serialize_cloud
from lidar_seg_ros.io.scan_source import StampedCloud
from lidar_seg_ros.ros.dds import DISCOVERY_DELAY_S, isolate_middleware, restrict_to_localhost, use_large_cloud_profile
from lidar_seg_ros.ros.topics import DERIVED_CLOUD_TOPICS

if TYPE_CHECKING:
    from rclpy.node import Node

NODE_MODULE = "lidar_seg_ros.ros.node"
_STARTUP_TIMEOUT_S = 600.0  # the first start compiles the kernels, which is slow on an embedded CPU
_DISCOVERY_TIMEOUT_S = 10.0
_LAST_RESULT_TIMEOUT_S = 30.0
_SHUTDOWN_TIMEOUT_S = 10.0
_MAX_SPIN_TIMEOUT_S = 0.1


@dataclass(frozen=True)
class ReplayResult:
    name: str  # of the input scan
    time_ns: int
    cloud: PointCloud
    latency: float  # seconds from publishing the scan to receiving the labeled cloud


class _SerializedScan(NamedTuple):
    name: str
    stamp_ns: int
    replay_time_s: float  # the stamp divided by the replay speed
    data: bytes


class _PendingScan(NamedTuple):
    name: str
    publish_time: float  # time.perf_counter()


def _serialize_scans(scans: Iterable[StampedCloud], speed: float) -> Iterator[_SerializedScan]:
    stamp_ns = -1
    for scan in scans:
        stamp_ns = max(scan.time_ns, stamp_ns + 1)  # outputs are matched to inputs by stamp, so it must be unique
        data = serialize_cloud(make_ros2_header(stamp_ns, scan.frame), scan.cloud, False)
        yield _SerializedScan(scan.name, stamp_ns, stamp_ns / 1e9 / speed, data)


class ReplayClient:
    """Publishes on the input topic of the node `node_name` and subscribes to its labeled output.

    `process` is the node's process, or None if the node was already running.
    """

    def __init__(self, client_node: "Node", node_name: str, process: subprocess.Popen[bytes] | None) -> None:
        self._client_node = client_node
        self._node_name = "/" + node_name.strip("/")
        self._process = process
        timeout_s = _STARTUP_TIMEOUT_S if process else _DISCOVERY_TIMEOUT_S
        if not self._wait_until(lambda: all(self._list_cloud_topics()), timeout_s):
            raise InputError(
                f"found no active node {self._node_name} on this host and in this ROS domain within {timeout_s:g} s"
            )

    def get_model_parameter(self) -> str:
        return str(self._get_parameter("model").string_value)

    def is_temporal(self) -> bool:
        """Return whether the node uses earlier scans, so that its output is not comparable with single-scan scores."""
        return bool(self._get_parameter("temporal").bool_value)

    def replay_scans(
        self, scans: Iterable[StampedCloud], on_result: Callable[[ReplayResult], None], speed: float = 1
    ) -> int:
        """Publish `scans` at `speed` times their recorded rate, and call `on_result` for each labeled cloud.

        Returns the number of published scans. Raises InputError if the node exits or labels none of them.
        """
        pending_scans: dict[int, _PendingScan] = {}

        def on_labeled_cloud(message: PointCloud2) -> None:
            receive_time = time.perf_counter()
            stamp_ns = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
            if pending := pending_scans.pop(stamp_ns, None):  # other stamps come from other publishers
                on_result(
                    ReplayResult(pending.name, stamp_ns, decode_cloud(message), receive_time - pending.publish_time)
                )

        def has_result(stamp_ns: int) -> bool:
            return stamp_ns not in pending_scans

        input_topics, output_topics = self._list_cloud_topics()
        publisher = self._client_node.create_publisher(PointCloud2, input_topics[0], 5)
        self._client_node.create_subscription(PointCloud2, output_topics[0], on_labeled_cloud, 10)
        self._wait_until(lambda: publisher.get_subscription_count() > 0, _DISCOVERY_TIMEOUT_S)
        self._spin_for(DISCOVERY_DELAY_S)

        published_count = 0
        clock_offset_s = None
        for scan, next_scan in pairwise(chain(_serialize_scans(scans, speed), [None])):
            assert scan is not None
            if clock_offset_s is None:
                clock_offset_s = time.perf_counter() - scan.replay_time_s
            self._spin_for(clock_offset_s + scan.replay_time_s - time.perf_counter())
            pending_scans[scan.stamp_ns] = _PendingScan(scan.name, time.perf_counter())
            publisher.publish(scan.data)
            published_count += 1
            # Reading the next scan immediately would delay the callback and inflate the measured latency.
            timeout_s = (next_scan.replay_time_s - scan.replay_time_s) / 2 if next_scan else _LAST_RESULT_TIMEOUT_S
            self._wait_until(partial(has_result, scan.stamp_ns), timeout_s)
        if len(pending_scans) == published_count:
            raise InputError(f"node {self._node_name} labeled none of {published_count} scans")
        return published_count

    def _get_parameter(self, name: str) -> Any:
        """Return the node's ParameterValue of `name`. Raises InputError if the node does not respond."""
        client = self._client_node.create_client(GetParameters, f"{self._node_name}/get_parameters")
        if self._wait_until(client.service_is_ready, _DISCOVERY_TIMEOUT_S):
            future = client.call_async(GetParameters.Request(names=[name]))
            if self._wait_until(future.done, _DISCOVERY_TIMEOUT_S) and future.result().values:
                return future.result().values[0]
        raise InputError(f"cannot read parameter {name} of node {self._node_name} within {_DISCOVERY_TIMEOUT_S:g} s")

    def _list_cloud_topics(self) -> tuple[list[str], list[str]]:
        """Return the node's input topics and labeled output topics, after remapping."""
        namespace, _, name = self._node_name.rpartition("/")
        namespace = namespace or "/"
        if (name, namespace) not in self._client_node.get_node_names_and_namespaces():
            return [], []
        subscriptions = self._client_node.get_subscriber_names_and_types_by_node(name, namespace)
        publications = self._client_node.get_publisher_names_and_types_by_node(name, namespace)
        derived_suffixes = tuple(f"/{name}" for name in DERIVED_CLOUD_TOPICS)
        return (
            [topic for topic, types in subscriptions if CLOUD_TYPE in types],
            [topic for topic, types in publications if CLOUD_TYPE in types and not topic.endswith(derived_suffixes)],
        )

    def _spin_for(self, duration_s: float) -> None:
        self._wait_until(lambda: False, duration_s)

    def _wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Execute callbacks until `condition()` is true or `timeout_s` has elapsed. Return the condition.

        Spins once even if `timeout_s` is negative, so that a replay that is behind schedule still receives results.
        """
        import rclpy

        deadline = time.perf_counter() + timeout_s
        while not condition():
            if self._process and self._process.poll() is not None:
                raise InputError(f"the node exited unexpectedly with status {self._process.returncode}")
            remaining_s = max(deadline - time.perf_counter(), 0)
            rclpy.spin_once(self._client_node, timeout_sec=min(remaining_s, _MAX_SPIN_TIMEOUT_S))
            if time.perf_counter() >= deadline:
                break
        return bool(condition())


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_SHUTDOWN_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()


@contextmanager
def open_replay_client(
    running_node: str | None = None, program: Sequence[str] = (NODE_MODULE,)
) -> Iterator[ReplayClient]:
    """Connect to the node named `running_node`, or start one from `program`, a Python module and its arguments."""
    if running_node is None:
        isolate_middleware()
    else:
        restrict_to_localhost()
    use_large_cloud_profile()
    import rclpy

    from lidar_seg_ros.ros.process import initialize_rclpy

    namespace = f"/replay_{uuid.uuid4().hex[:8]}"
    process = None
    with ExitStack() as stack:
        if running_node is None:
            command = [sys.executable, "-m", *program, "--ros-args", "-r", f"__ns:={namespace}"]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(_stop_process, process)
        initialize_rclpy([])
        stack.callback(rclpy.try_shutdown)
        client_node = rclpy.create_node("replay", namespace=namespace)
        yield ReplayClient(client_node, running_node or f"{namespace}/lidar_seg", process)
