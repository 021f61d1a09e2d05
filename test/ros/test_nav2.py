"""Runs the node with config/nav2.yaml, and applies that file to its output by the rules of Nav2's obstacle layer."""

from pathlib import Path

import numpy as np
import yaml
from helpers import simulate_scan

from lidar_seg_ros.io.point_cloud import decode_cloud, get_positions

CONFIG = yaml.safe_load((Path(__file__).parents[2] / "config/nav2.yaml").read_text())
LAYER_CONFIG = CONFIG["local_costmap"]["local_costmap"]["ros__parameters"]["obstacle_layer"]
# The defaults of obstacle_layer.cpp in Humble, Jazzy and Kilted.
LAYER_DEFAULTS = {"min_obstacle_height": 0.0, "max_obstacle_height": 2.0}
SOURCE_DEFAULTS = {
    "topic": "",
    "data_type": "LaserScan",
    "marking": True,
    "clearing": False,
    "min_obstacle_height": 0.0,
    "max_obstacle_height": 0.0,
    "obstacle_max_range": 2.5,
    "raytrace_max_range": 3.0,
    "expected_update_rate": 0.0,
}
SOURCES = [SOURCE_DEFAULTS | LAYER_CONFIG[name] for name in LAYER_CONFIG["observation_sources"].split()]
RESOLUTION = 0.25  # meters
SENSOR_HEIGHT = 1.8  # meters
MANAGER_TRANSITION_IDS = (1, 3)  # configure and activate


def get_cells(points):
    return set(map(tuple, np.floor(points[:, :2] / RESOLUTION).astype(int).tolist()))


def select_by_height(points, limits):
    return points[(points[:, 2] >= limits["min_obstacle_height"]) & (points[:, 2] <= limits["max_obstacle_height"])]


def update_costmap(occupied_cells, points_by_topic, sensor_z):
    """Clear along each ray of the clearing sources, then mark. The sensor is at (0, 0, `sensor_z`)."""
    origin = np.array([0, 0, sensor_z])
    cleared_cells = set()
    marked_cells = set()
    for source in SOURCES:
        assert source.keys() == SOURCE_DEFAULTS.keys()
        assert source["data_type"] == "PointCloud2"
        points = select_by_height(points_by_topic[source["topic"]] + origin, source)
        if source["clearing"]:
            ranges = np.linalg.norm(points[:, :2], axis=1, keepdims=True)
            for distance in np.arange(0, source["raytrace_max_range"], RESOLUTION / 2):
                cleared_cells |= get_cells((points / ranges * distance)[ranges[:, 0] > distance])
        if source["marking"]:
            points = select_by_height(points, LAYER_DEFAULTS | LAYER_CONFIG)
            marked_cells |= get_cells(points[np.linalg.norm(points - origin, axis=1) < source["obstacle_max_range"]])
    return (occupied_cells - cleared_cells) | marked_cells


def add_pallet(cloud):
    """Return `cloud` with a box of 1.2 x 0.8 x 0.15 m on the road 7 m ahead, and the positions of its returns."""
    points = get_positions(cloud)
    road_z = np.median(points[np.linalg.norm(points[:, :2] - [7.5, 0], axis=1) < 1, 2])
    with np.errstate(divide="ignore", invalid="ignore"):
        fractions = np.array([[7, -0.4, road_z], [8.2, 0.4, road_z + 0.15]])[:, None] / points
    entry_fractions = fractions.min(axis=0).max(axis=1)
    hit_mask = (entry_fractions > 0) & (entry_fractions < np.minimum(fractions.max(axis=0).min(axis=1), 1))
    pallet_points = points[hit_mask] * entry_fractions[hit_mask, None]
    pallet_cloud = cloud.copy()
    for axis, values in zip("xyz", pallet_points.T, strict=True):
        pallet_cloud[axis][hit_mask.reshape(cloud.shape)] = values
    return pallet_cloud, pallet_points


def test_nav2_example_marks_pallet_and_clears_it_after_removal(harness, tmp_path):
    from sensor_msgs.msg import PointCloud2

    manager_parameters = CONFIG["lifecycle_manager_lidar_seg"]["ros__parameters"]
    assert manager_parameters["bond_timeout"] == 0  # otherwise the manager fails after the activation
    (node_name,) = manager_parameters["node_names"]
    params_file = tmp_path / "params.yaml"
    params_file.write_text(yaml.safe_dump({f"{harness.namespace}/{node_name}": CONFIG[node_name]}))
    harness.start_node(arguments=["--params-file", params_file])
    for transition_id in MANAGER_TRANSITION_IDS:
        assert harness.trigger_transition(transition_id=transition_id)
    publisher = harness.create_publisher()
    messages_by_topic = {
        source["topic"]: harness.collect_messages(PointCloud2, source["topic"].lstrip("/")) for source in SOURCES
    }

    def request_points(cloud, stamp_s):
        def has_outputs():
            return all(messages and messages[-1].header.stamp.sec == stamp_s for messages in messages_by_topic.values())

        harness.wait_until(has_outputs, lambda: publisher.publish(harness.make_message(cloud, stamp_s)))
        return {topic: get_positions(decode_cloud(messages[-1])) for topic, messages in messages_by_topic.items()}

    empty_road = simulate_scan("HDL-32E")
    pallet_cloud, pallet_points = add_pallet(empty_road)
    pallet_cells = get_cells(pallet_points)
    pallet_outputs = request_points(pallet_cloud, 1)
    empty_outputs = request_points(empty_road, 2)
    for sensor_z in (SENSOR_HEIGHT, SENSOR_HEIGHT - 1):  # on level ground, and downhill from the costmap's origin
        occupied_cells = update_costmap(set(), pallet_outputs, sensor_z)
        assert len(occupied_cells & pallet_cells) > len(pallet_cells) / 2
        assert not update_costmap(occupied_cells, empty_outputs, sensor_z) & pallet_cells
