"""A simulated drive with moving road users, for the demo."""

from pathlib import Path

from tqdm import trange

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.ros_types import make_ros2_header
from lidar_seg_ros.sensor.layouts import BeamLayout
from lidar_seg_ros.simulation.street import Street, make_car, make_person

TOPIC = "/points"
FRAME = "lidar"
VIEW_RADIUS_M = 26.0  # for pictures in which the road users are recognizable
_SCAN_COUNT = 30
_SCAN_PERIOD_NS = 100_000_000
_SPEED_M_PER_S = 8.0


def write_simulated_bag(layout: BeamLayout, path: Path) -> None:
    """Write the scans, with a `truth` field, of a sensor that moves along the street."""
    street = Street()
    with create_bag(path) as bag:
        for index in trange(_SCAN_COUNT, desc=f"simulating a {layout.name}", unit="scan"):
            time_s = index * _SCAN_PERIOD_NS / 1e9
            cloud = street.scan(layout, _SPEED_M_PER_S * time_s, road_users=_make_road_users(time_s))
            time_ns = 10**9 + index * _SCAN_PERIOD_NS
            bag.write_cloud(TOPIC, time_ns, make_ros2_header(time_ns, FRAME), cloud)


def _make_road_users(time_s: float) -> list[FloatArray]:
    """Return the primitives of two oncoming cars, a car ahead, and a person who crosses behind the first car."""
    return [
        *make_car(18 - 7 * time_s, 1.7),
        *make_car(50 - 9 * time_s, 1.7),
        *make_car(24 + 9 * time_s, -0.9),
        *make_person(17, -1.5 + 1.4 * time_s),
    ]
