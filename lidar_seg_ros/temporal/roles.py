"""How each class behaves over time."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from lidar_seg_ros.common.arrays import UInt8Array
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.inference.class_roles import (
    build_ground_class_mask,
    build_movable_class_mask,
    build_noise_class_mask,
    get_standard_id,
)
from lidar_seg_ros.model.classes import PointClass

_PERSON_IDS = (
    ClassId.PERSON,
    ClassId.BICYCLIST,
    ClassId.MOTORCYCLIST,
    ClassId.MOVING_PERSON,
    ClassId.MOVING_BICYCLIST,
    ClassId.MOVING_MOTORCYCLIST,
)


class Role(IntEnum):
    """The order matters: every role after STRUCTURE may be elsewhere in the next scan."""

    GROUND = 0
    STRUCTURE = 1
    NOISE = 2
    OBJECT = 3  # debris, street furniture and animals
    VEHICLE = 4
    PERSON = 5  # includes riders


def build_role_table(classes: Sequence[PointClass]) -> UInt8Array:
    """Return the (len(classes),) `Role` value of each label."""
    class_ids = np.array([get_standard_id(point_class) for point_class in classes])
    roles = np.full(len(classes), Role.STRUCTURE, np.uint8)
    roles[build_ground_class_mask(classes)] = Role.GROUND
    roles[build_noise_class_mask(classes)] = Role.NOISE
    roles[class_ids == ClassId.OTHER_OBJECT] = Role.OBJECT
    roles[build_movable_class_mask(classes)] = Role.VEHICLE
    roles[np.isin(class_ids, _PERSON_IDS)] = Role.PERSON
    return roles
