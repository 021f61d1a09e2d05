"""Middleware settings, which a process must apply before `rclpy.init`, and advice on lost clouds."""

import os
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

# Discovery is asymmetric, and a publisher gets no event when the subscription has matched it. It waits this long.
DISCOVERY_DELAY_S = 1.0
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
SOCKET_LIMIT_DIRECTORY = Path("/proc/sys/net/core")
_SOCKET_BUFFER_BYTES = 4 << 20
_FAST_DDS_RMWS = ("rmw_fastrtps_cpp", "rmw_fastrtps_dynamic_cpp")
_CYCLONE_RMW = "rmw_cyclonedds_cpp"
_PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
_FAST_DDS_2_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_CONFIGURATION_VARIABLES = (_PROFILE_VARIABLE, _FAST_DDS_2_PROFILE_VARIABLE, "FASTDDS_BUILTIN_TRANSPORTS")
_SKIP_DEFAULT_PROFILE_VARIABLE = "SKIP_DEFAULT_XML_FILE"
_DEFAULT_PROFILE_FILES = ("DEFAULT_FASTDDS_PROFILES.xml", "DEFAULT_FASTRTPS_PROFILES.xml")  # in the working directory
_REMOTE_DISCOVERY_VARIABLES = (
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",
    "ROS_SUPER_CLIENT",
    "ROS2_EASY_MODE",
    "FASTDDS_ENVIRONMENT_FILE",
)


class _Profile(NamedTuple):
    path: Path
    # Its segment, the built-in transport's segment of twice the socket buffer size, and 1 MiB for the ports.
    shared_memory_bytes: int


LARGE_CLOUD_PROFILE = Path(__file__).with_name("large_clouds.xml")
_PROFILES = (  # in descending order of size
    _Profile(LARGE_CLOUD_PROFILE, 41 << 20),
    _Profile(LARGE_CLOUD_PROFILE.with_name("large_clouds_16mb.xml"), 21 << 20),
    _Profile(LARGE_CLOUD_PROFILE.with_name("large_clouds_8mb.xml"), 11 << 20),
)
_PROFILE_PATHS = [str(profile.path) for profile in _PROFILES]
_SHARED_MEMORY_REMEDY = "enlarge it, such as with `docker run --shm-size=512m` or `--ipc=host`"


def use_large_cloud_profile() -> None:
    """Select the shipped profile that fits /dev/shm for this process, unless the user has configured Fast DDS."""
    for name in _CONFIGURATION_VARIABLES:
        if os.environ.get(name) in _PROFILE_PATHS:  # selected when more shared memory may have been free
            del os.environ[name]
    if not _has_user_configuration() and (profile_path := _find_fitting_profile()):
        os.environ[_get_profile_variable()] = str(profile_path)


def find_shared_memory_warning(rmw: str) -> str | None:
    """Return what to raise if `use_large_cloud_profile` could not select the largest profile."""
    selected_path = os.environ.get(_get_profile_variable())
    if rmw not in _FAST_DDS_RMWS or _has_user_configuration() or selected_path == str(LARGE_CLOUD_PROFILE):
        return None
    profile_name = Path(selected_path).name if selected_path else "its default 512 kB segment"
    return (
        f"{SHARED_MEMORY_DIRECTORY} has only {_get_free_shared_memory_bytes() >> 20} MiB free, so Fast DDS uses "
        f"{profile_name}. If large clouds are lost, {_SHARED_MEMORY_REMEDY}"
    )


def find_socket_buffer_advice(rmw: str) -> str | None:
    """Return the command that raises the kernel's limits on socket buffers, if `rmw` uses UDP and they are low."""
    limits = {
        name: int(path.read_text())
        for name in ("rmem_max", "wmem_max")
        if (path := SOCKET_LIMIT_DIRECTORY / name).exists()  # a container may hide them
    }
    low_limits = {name: limit for name, limit in limits.items() if limit < _SOCKET_BUFFER_BYTES}
    if "zenoh" in rmw or not low_limits:
        return None
    actual = " and ".join(f"net.core.{name} is {limit}" for name, limit in low_limits.items())
    assignments = " ".join(f"net.core.{name}={_SOCKET_BUFFER_BYTES}" for name in low_limits)
    return f"{actual}, so large clouds can be lost over UDP. On the host, run `sudo sysctl -w {assignments}`"


def format_lost_cloud_advice(rmw: str) -> str:
    """Return the remedies for a best-effort publisher whose large clouds do not arrive under the middleware `rmw`."""
    remedy = "Set its reliability to reliable"
    if rmw in _FAST_DDS_RMWS:
        profile_path = _find_fitting_profile()
        export_command = f"export {_get_profile_variable()}={shlex.quote(str(profile_path or LARGE_CLOUD_PROFILE))}"
        precondition = "" if profile_path else f"as {SHARED_MEMORY_DIRECTORY} is full, {_SHARED_MEMORY_REMEDY}, and "
        remedy += f", or {precondition}start it after this command: {export_command}"
    elif rmw == _CYCLONE_RMW:
        remedy += ", or raise Internal/SocketReceiveBufferSize in this node's CYCLONEDDS_URI"
    elif "zenoh" in rmw:
        remedy += ", and check that both processes are connected to a Zenoh router"
    return ". ".join(filter(None, [find_socket_buffer_advice(rmw), remedy]))


def restrict_to_localhost() -> None:
    """Limit DDS discovery to this host, for this process and its subprocesses."""
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    for name in _REMOTE_DISCOVERY_VARIABLES:
        os.environ.pop(name, None)
    if os.environ.get("ROS_DISTRO") == "humble":  # Humble ignores ROS_AUTOMATIC_DISCOVERY_RANGE
        os.environ["ROS_LOCALHOST_ONLY"] = "1"


def isolate_middleware() -> None:
    """Restrict to localhost, and discard the user's middleware configuration, which may name other hosts.

    For processes that communicate only with each other. Must precede `import rclpy`, which loads the middleware.
    """
    restrict_to_localhost()
    for name in (*_CONFIGURATION_VARIABLES, "CYCLONEDDS_URI"):
        os.environ.pop(name, None)
    os.environ[_SKIP_DEFAULT_PROFILE_VARIABLE] = "1"
    # Zenoh ignores the discovery range, and discovers nothing without a router, which may forward to other hosts.
    if os.environ.get("RMW_IMPLEMENTATION", "") not in ("", *_FAST_DDS_RMWS, _CYCLONE_RMW):
        os.environ["RMW_IMPLEMENTATION"] = _FAST_DDS_RMWS[0]


def _has_user_configuration() -> bool:
    has_variable = any(os.environ.get(name, "") not in ("", *_PROFILE_PATHS) for name in _CONFIGURATION_VARIABLES)
    reads_default_file = os.environ.get(_SKIP_DEFAULT_PROFILE_VARIABLE) != "1"
    return has_variable or (reads_default_file and any(Path(name).exists() for name in _DEFAULT_PROFILE_FILES))


def _find_fitting_profile() -> Path | None:
    """Return the largest profile that leaves half of the free shared memory to other processes.

    The smallest one needs to leave only 4 MiB. Fast DDS falls back to UDP if it cannot allocate a segment.
    """
    free_bytes = _get_free_shared_memory_bytes()
    for profile in _PROFILES:
        reserved_bytes = 4 << 20 if profile is _PROFILES[-1] else free_bytes // 2
        if profile.shared_memory_bytes <= free_bytes - reserved_bytes:
            return profile.path
    return None


def _get_free_shared_memory_bytes() -> int:
    return shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free if SHARED_MEMORY_DIRECTORY.is_dir() else 0


def _get_profile_variable() -> str:
    # Fast DDS 3 renamed the variable, and logs errors if both names are set.
    uses_fast_dds_2 = os.environ.get("ROS_DISTRO") in ("humble", "iron", "jazzy")
    return _FAST_DDS_2_PROFILE_VARIABLE if uses_fast_dds_2 else _PROFILE_VARIABLE
