"""Clouds derived from a segmentation: the obstacle cloud, the static cloud and Autoware's PointXYZCPE."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.inference.class_roles import (
    DEFAULT_FILTER_CLASSES,
    build_filter_mask,
    build_movable_class_mask,
    build_noise_class_mask,
    get_standard_id,
)
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.io.point_cloud import get_positions, select_points
from lidar_seg_ros.model.classes import PointClass

POINT_XYZCPE = np.dtype(
    [*((axis, "<f4") for axis in "xyz"), ("class_id", "u1"), ("probability", "<f4"), ("entropy", "<f4")], align=True
)


class _AutowareClass(IntEnum):
    CAR = 0
    TRUCK = 1
    BUS = 2
    MOTORCYCLE = 3
    BICYCLE = 4
    PEDESTRIAN = 5
    HAZARD = 7
    FLAT_SURFACE = 8
    STRUCTURE = 9
    VEGETATION = 10
    NOISE = 11
    INVALID = 255


# Keyed by `get_standard_id`, so one mapping serves all class sets.
_SOURCE_CLASS_IDS = {
    _AutowareClass.CAR: (ClassId.CAR, ClassId.MOVING_CAR),
    _AutowareClass.TRUCK: (ClassId.TRUCK, ClassId.MOVING_TRUCK),
    _AutowareClass.BUS: (
        ClassId.BUS,
        ClassId.ON_RAILS,
        ClassId.OTHER_VEHICLE,
        ClassId.MOVING_ON_RAILS,
        ClassId.MOVING_BUS,
        ClassId.MOVING_OTHER_VEHICLE,
    ),
    _AutowareClass.MOTORCYCLE: (ClassId.MOTORCYCLE, ClassId.MOTORCYCLIST, ClassId.MOVING_MOTORCYCLIST),
    _AutowareClass.BICYCLE: (ClassId.BICYCLE, ClassId.BICYCLIST, ClassId.MOVING_BICYCLIST),
    _AutowareClass.PEDESTRIAN: (ClassId.PERSON, ClassId.MOVING_PERSON),
    _AutowareClass.HAZARD: (ClassId.OTHER_OBJECT,),
    _AutowareClass.FLAT_SURFACE: (
        ClassId.ROAD,
        ClassId.PARKING,
        ClassId.SIDEWALK,
        ClassId.OTHER_GROUND,
        ClassId.LANE_MARKING,
        ClassId.TERRAIN,
    ),
    _AutowareClass.STRUCTURE: (
        ClassId.BUILDING,
        ClassId.FENCE,
        ClassId.OTHER_STRUCTURE,
        ClassId.POLE,
        ClassId.TRAFFIC_SIGN,
    ),
    _AutowareClass.VEGETATION: (ClassId.VEGETATION, ClassId.TRUNK),
    _AutowareClass.NOISE: (ClassId.OUTLIER,),
}
_CLASS_ID_TO_AUTOWARE: dict[int, int] = {
    class_id: autoware_class for autoware_class, class_ids in _SOURCE_CLASS_IDS.items() for class_id in class_ids
}


def to_filtered_cloud(
    cloud: PointCloud, result: Segmentation, filter_classes: Sequence[str] = DEFAULT_FILTER_CLASSES
) -> PointCloud:
    """Return the (1, M) returns of `cloud` without `filter_classes`; by default, those of `result.obstacles`.

    A point of a ground class is removed only if the geometry agrees. Raises InputError for an unknown class name.
    """
    filter_mask = build_filter_mask(filter_classes, result.obstacle_filter.classes)
    return select_points(cloud, result.obstacle_filter.select_obstacles(result.labels, filter_mask))


def to_static_cloud(cloud: PointCloud, result: Segmentation) -> PointCloud:
    """Return the (1, M) labeled points of `cloud` without the movable classes and noise.

    Unlabeled returns are removed too, because they may be the robot's body or a person beside it.
    """
    classes = result.obstacle_filter.classes
    static_class_mask = ~(build_movable_class_mask(classes) | build_noise_class_mask(classes))
    static_class_mask[0] = False
    return select_points(cloud, static_class_mask.take(result.labels))


def to_autoware_cloud(cloud: PointCloud, result: Segmentation, classes: Sequence[PointClass]) -> PointCloud:
    """Return the (1, M) returns of `cloud` as POINT_XYZCPE. An INVALID point has probability 0 and entropy NaN."""
    return_indices = np.flatnonzero(result.obstacle_filter.return_mask)
    label_to_autoware = np.array(
        [_CLASS_ID_TO_AUTOWARE.get(get_standard_id(point_class), _AutowareClass.INVALID) for point_class in classes],
        np.uint8,
    )
    output = np.zeros(len(return_indices), POINT_XYZCPE)
    output["x"], output["y"], output["z"] = get_positions(cloud).take(return_indices, axis=0).T
    output["class_id"] = label_to_autoware.take(result.labels.take(return_indices))
    # `.value`: numpy would convert the ids to int64 to compare them with an IntEnum.
    mapped_mask = output["class_id"] != _AutowareClass.INVALID.value
    output["probability"] = result.confidence.take(return_indices) * mapped_mask
    output["entropy"] = np.where(mapped_mask, result.entropy.take(return_indices), np.nan)
    return output[None]
