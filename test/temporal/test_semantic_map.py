from dataclasses import replace

import numpy as np
import pytest
from helpers import get_valid_returns

from lidar_seg_ros import InputError
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.street import Street, make_car, make_person
from lidar_seg_ros.temporal.poses import make_pose
from lidar_seg_ros.temporal.semantic_map import SemanticMap

UTM_OFFSET = np.array([456_780.0, 5_432_100.0, 300.0])
TRUTH_NAMES = {ClassId.MOVING_CAR: "car", ClassId.MOVING_PERSON: "person"}


@pytest.fixture(scope="module")
def drive(segmenter):
    """(points, result, pose) of 16 scans with an oncoming car, a leading car and a person who crosses the road.

    The labels are the ground truth, except that the oncoming car is a fence in two scans.
    """
    street = Street(1)
    layout = replace(load_layout("HDL-32E"), columns=900)
    scans = []
    for i in range(16):
        road_users = [*make_car(18 - 1.2 * i, 1.6), *make_car(12 + 0.8 * i, -0.9), *make_person(-6, -2 + 0.15 * i)]
        points, _, truth = get_valid_returns(street.scan(layout, 0.8 * i, road_users=road_users))
        labels = np.zeros(len(points), np.uint8)
        for class_id in map(ClassId, np.unique(truth)):
            labels[truth == class_id] = segmenter.class_names.index(TRUTH_NAMES.get(class_id, class_id.name.lower()))
        if i in (7, 8):
            labels[(truth == ClassId.MOVING_CAR) & (points[:, 1] > 1.3) & (points[:, 2] > -1.3)] = (
                segmenter.class_names.index("fence")
            )
        result = segmenter.segment(points) if i == 0 else scans[0][1]  # every scan has the same ground plane
        result = replace(result, labels=labels, confidence=np.full(len(points), 0.9, np.float32))
        scans.append((points, result, street.get_pose(0.8 * i)))
    return scans


def build_map(segmenter, scans, offset=(0, 0, 0)):
    semantic_map = SemanticMap(segmenter.classes)
    for points, result, pose in scans:
        semantic_map.add_scan(points, result, make_pose(np.eye(3), offset) @ pose)
    return semantic_map


def test_map_keeps_parked_cars_and_no_trails(segmenter, drive):
    semantic_map = build_map(segmenter, drive)
    (cloud,) = semantic_map.to_cloud()
    names = np.array(segmenter.class_names)[cloud["label"]]
    is_in_lane = abs(cloud["y"]) < 2.7
    assert np.count_nonzero(is_in_lane & (names != "road")) < 0.005 * np.count_nonzero(is_in_lane)
    assert np.count_nonzero(~is_in_lane & (names == "car")) > 1000
    assert {"person", "pole", "building", "vegetation"} < set(names[~is_in_lane])
    assert np.median(cloud["confidence"]) == pytest.approx(0.9, abs=1e-3)
    assert len(semantic_map.to_cloud(["car", "pole"])[0]) == np.count_nonzero(~np.isin(names, ["car", "pole"]))


def test_map_resolves_utm_coordinates(segmenter, drive):
    (expected,) = build_map(segmenter, drive[:2]).to_cloud()
    (actual,) = build_map(segmenter, drive[:2], UTM_OFFSET).to_cloud()
    assert len(actual) == pytest.approx(len(expected), rel=0.01)
    assert abs(actual["y"][0] - UTM_OFFSET[1] - expected["y"][0]) < 1e-6


def test_map_does_not_grow_with_repeated_scans(segmenter, drive):
    (expected,) = build_map(segmenter, drive[:1]).to_cloud()
    (actual,) = build_map(segmenter, drive[:1] * 6).to_cloud()
    assert len(np.unique(np.floor(np.column_stack([actual[axis] for axis in "xyz"]) / 0.2), axis=0)) == len(actual)
    assert len(actual) == pytest.approx(len(expected), rel=0.002)


def test_map_rejects_invalid_input(segmenter, drive):
    points, result, pose = drive[0]
    semantic_map = SemanticMap(segmenter.classes)
    with pytest.raises(InputError, match="voxel_size must be"):
        SemanticMap(segmenter.classes, float("nan"))
    with pytest.raises(InputError, match="points must have shape"):
        semantic_map.add_scan(points[1:], result, pose)
    with pytest.raises(InputError, match="map coordinates must be within"):
        semantic_map.add_scan(points, result, make_pose(np.eye(3), [1e12, 0, 0]))
    with pytest.raises(InputError, match="unknown class 'cars'"):
        semantic_map.to_cloud(["cars"])
    assert semantic_map.to_cloud().shape == (1, 0)
