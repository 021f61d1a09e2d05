import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lidar_seg_ros.ros import dds
from lidar_seg_ros.ros.dds import LARGE_CLOUD_PROFILE, use_large_cloud_profile

FAST_DDS = "rmw_fastrtps_cpp"
# Each of three processes publishes 6 MB clouds, and exits once it has received one from the other two, best-effort.
PEER_SCRIPT = """
import sys, time
from pathlib import Path
from lidar_seg_ros.ros.dds import use_large_cloud_profile
use_large_cloud_profile()
import array, rclpy
from rclpy.qos import qos_profile_sensor_data as qos
from sensor_msgs.msg import PointCloud2
rclpy.init(args=[])
name, directory = sys.argv[1], Path(sys.argv[2])
node = rclpy.create_node(name)
(directory / f"{name}.started").touch()
message = PointCloud2(data=array.array("B", bytes(6_000_000)))
publisher = node.create_publisher(PointCloud2, name, qos)
for peer in set("abc") - {name}:
    node.create_subscription(PointCloud2, peer, lambda _, path=directory / f"{peer}{name}.received": path.touch(), qos)
node.create_timer(0.3, lambda: publisher.publish(message))
deadline = time.monotonic() + 120
while len(list(directory.glob("*.received"))) < 6 and time.monotonic() < deadline:
    rclpy.spin_once(node, timeout_sec=0.1)
"""
DOCKER_SCRIPT = """
ip link set lo up && mount -t tmpfs -o size=64m tmpfs /dev/shm || exit
for name in a b c; do
  "$0" -c "$1" $name "$2" &
  while [ ! -e "$2/$name.started" ] && kill -0 $!; do sleep 0.1; done
done
wait
"""


@pytest.fixture
def set_free_shared_memory(monkeypatch):
    def set_free_size(size_mib):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size_mib << 20))

    return set_free_size


@pytest.fixture
def empty_environment(monkeypatch, tmp_path, set_free_shared_memory):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dds, "SOCKET_LIMIT_DIRECTORY", tmp_path)
    set_free_shared_memory(1000)


def get_dds_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("FAST")}


@pytest.mark.parametrize(("distro", "prefix"), [("humble", "FASTRTPS"), ("jazzy", "FASTRTPS"), ("kilted", "FASTDDS")])
def test_large_cloud_profile_is_default(empty_environment, distro, prefix):
    os.environ["ROS_DISTRO"] = distro
    use_large_cloud_profile()
    assert get_dds_variables() == {f"{prefix}_DEFAULT_PROFILES_FILE": str(LARGE_CLOUD_PROFILE)}


@pytest.mark.parametrize(
    "name", ["FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS"]
)
def test_environment_variable_takes_precedence(empty_environment, name):
    os.environ[name] = "user_value"
    use_large_cloud_profile()
    assert get_dds_variables() == {name: "user_value"}


def test_profile_in_working_directory_takes_precedence(empty_environment, tmp_path):
    (tmp_path / "DEFAULT_FASTRTPS_PROFILES.xml").touch()
    use_large_cloud_profile()
    assert get_dds_variables() == {}


@pytest.mark.parametrize(
    ("free_mib", "expected_names"), [(64, ["large_clouds_16mb.xml"]), (30, ["large_clouds_8mb.xml"]), (10, [])]
)
def test_profile_fits_free_shared_memory(empty_environment, set_free_shared_memory, free_mib, expected_names):
    use_large_cloud_profile()  # as a parent process did, while there was more
    assert dds.find_shared_memory_warning(FAST_DDS) is None
    set_free_shared_memory(free_mib)
    use_large_cloud_profile()
    assert list(get_dds_variables().values()) == [str(LARGE_CLOUD_PROFILE.with_name(name)) for name in expected_names]
    warning = dds.find_shared_memory_warning(FAST_DDS)
    assert f"only {free_mib} MiB free" in warning
    assert "--shm-size" in warning
    assert dds.find_shared_memory_warning("rmw_cyclonedds_cpp") is None


def test_three_processes_exchange_large_clouds_in_dockers_shared_memory(rclpy, tmp_path):
    namespace_command = ["unshare", "--map-root-user", "--mount", "--net"]
    if not shutil.which("ip") or subprocess.run([*namespace_command, "true"], check=False).returncode:
        pytest.skip("needs `ip` and unprivileged namespaces")
    command = [*namespace_command, "sh", "-c", DOCKER_SCRIPT, sys.executable, PEER_SCRIPT, tmp_path]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "Failed to create segment" not in output
    assert len(list(tmp_path.glob("*.received"))) == 6, output


@pytest.mark.parametrize(
    ("rmw", "expected_text"),
    [(FAST_DDS, "export FASTDDS"), ("rmw_cyclonedds_cpp", "CYCLONEDDS_URI"), ("rmw_zenoh_cpp", "Zenoh router")],
)
def test_lost_cloud_advice_depends_on_middleware(empty_environment, tmp_path, rmw, expected_text):
    assert "sysctl" not in dds.format_lost_cloud_advice(rmw)
    (tmp_path / "rmem_max").write_text("212992\n")
    (tmp_path / "wmem_max").write_text("4194304\n")
    advice = dds.format_lost_cloud_advice(rmw)
    assert expected_text in advice
    assert ("FAST" in advice) == (rmw == FAST_DDS)
    assert ("`sudo sysctl -w net.core.rmem_max=4194304`" in advice) == ("zenoh" not in rmw)


def test_isolate_middleware_discards_remote_discovery(empty_environment):
    names = ["ROS2_EASY_MODE", "ROS_DISCOVERY_SERVER", "ROS_STATIC_PEERS", "FASTDDS_DEFAULT_PROFILES_FILE"]
    os.environ.update(dict.fromkeys(names, "user_value"), RMW_IMPLEMENTATION="rmw_zenoh_cpp")
    dds.isolate_middleware()
    assert {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")} == {
        "RMW_IMPLEMENTATION": FAST_DDS,
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "SKIP_DEFAULT_XML_FILE": "1",
    }
