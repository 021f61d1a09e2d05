"""Which of a model's classes are ground, movable or noise, and which ones `filter_classes` selects."""

from collections.abc import Sequence

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.model.classes import STANDARD_CLASSES, PointClass

DEFAULT_FILTER_CLASSES = ("road", "parking", "sidewalk", "other-ground", "terrain")
_STANDARD_ID_BY_NAME = {point_class.name: point_class.file_id for point_class in STANDARD_CLASSES}
_GROUND_NAME_BY_ID = {_STANDARD_ID_BY_NAME[name]: name for name in DEFAULT_FILTER_CLASSES} | {
    ClassId.LANE_MARKING.value: "road"
}
_MOVABLE_IDS = {class_id for class_id in ClassId if ClassId.CAR <= class_id <= ClassId.MOTORCYCLIST} | {
    class_id for class_id in ClassId if class_id.name.startswith("MOVING_")
}


def get_standard_id(point_class: PointClass) -> int:
    """Return the ClassId value that gives `point_class` its role: that of its name if standard, else its `file_id`."""
    if point_class.name in _STANDARD_ID_BY_NAME:
        return _STANDARD_ID_BY_NAME[point_class.name]
    # A data set with its own ids nearly always uses 1, and rarely for noise.
    is_renumbered = point_class.file_id == ClassId.OUTLIER and point_class.name != "outlier"
    return ClassId.UNLABELED.value if is_renumbered else point_class.file_id


def build_ground_class_mask(classes: Sequence[PointClass]) -> BoolArray:
    """Return the (len(classes),) mask of the ground classes."""
    return np.array([get_standard_id(point_class) in _GROUND_NAME_BY_ID for point_class in classes])


def build_movable_class_mask(classes: Sequence[PointClass]) -> BoolArray:
    """Return the (len(classes),) mask of vehicles, riders and people, whether they move or not."""
    return np.array([get_standard_id(point_class) in _MOVABLE_IDS for point_class in classes])


def build_noise_class_mask(classes: Sequence[PointClass]) -> BoolArray:
    """Return the (len(classes),) mask of the classes for snow, spray and dust."""
    return np.array([get_standard_id(point_class) == ClassId.OUTLIER for point_class in classes])


def build_custom_class_mask(classes: Sequence[PointClass]) -> BoolArray:
    """Return the (len(classes),) mask of the classes without a standard name."""
    return np.array([point_class.name not in _STANDARD_ID_BY_NAME for point_class in classes])


def build_filter_mask(filter_classes: Sequence[str], classes: Sequence[PointClass]) -> BoolArray:
    """Return the (len(classes),) mask of the classes that the names in `filter_classes` select.

    A standard ground name also selects a class with the same id, such as "drivable" for "road". Other standard names
    that the model lacks are ignored. Raises InputError for any other unknown name.
    """
    class_names = [point_class.name for point_class in classes]
    if unknown_names := set(filter_classes) - {*class_names, *_STANDARD_ID_BY_NAME}:
        raise InputError(f"unknown class {min(unknown_names)!r}, expected one of {', '.join(class_names)}")
    ground_names = [_GROUND_NAME_BY_ID.get(get_standard_id(point_class)) for point_class in classes]
    return np.array(
        [not set(names).isdisjoint(filter_classes) for names in zip(class_names, ground_names, strict=True)]
    )
