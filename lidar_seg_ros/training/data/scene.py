"""The labeled point set on which augmentations operate."""

import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.model.class_set import LABEL_SPACES, ClassSet, LabelSpace
from lidar_seg_ros.training.data.selection import compute_sector_mask, take_labeled_points

MIN_POINT_COUNT = 1000  # an augmentation that leaves fewer points is discarded
GLOBAL_CLASS_ID_COUNT = len(LABEL_SPACES) << 16
GROUND_ROLES = "pavement", "terrain"
VEHICLE_ROLES = "cars", "trucks", "other vehicles"


class Scene(NamedTuple):
    points: FloatArray  # (N, 3) float32, meters
    global_class_ids: IntArray  # (N,) int32, from `encode_class_ids`
    intensity: FloatArray | None = None  # (N,) in 0..1; None unless the features are raw

    def take_points(self, indices: IntArray) -> "Scene":
        """Return the points at the nonnegative `indices`."""
        intensity = None if self.intensity is None else self.intensity.take(indices)
        return Scene(*take_labeled_points(np.ascontiguousarray(self.points), self.global_class_ids, indices), intensity)

    def select_points(self, mask: BoolArray) -> "Scene":
        return self.take_points(np.flatnonzero(mask))

    def replace_points(self, points: FloatArray) -> "Scene":
        return self._replace(points=points)

    def has_role(self, *roles: str) -> BoolArray:
        """Return the (N,) mask of the points whose class has one of `roles`, which are keys of roles.yaml."""
        return _build_role_table(roles).take(self.global_class_ids)


class Sector(NamedTuple):
    """A closed azimuth interval."""

    center_deg: int
    half_width_deg: int

    def contains_points(self, points: FloatArray) -> BoolArray:
        """Return the (N,) mask of the (N, 3) `points` inside the sector, at a resolution of one degree."""
        center_rad = math.radians(self.center_deg)
        min_cosine = math.cos(math.radians(self.half_width_deg + 0.5)) if self.half_width_deg < 180 else -2.0
        return compute_sector_mask(np.ascontiguousarray(points), math.cos(center_rad), math.sin(center_rad), min_cosine)


def encode_class_ids(raw_class_ids: IntArray, label_space: LabelSpace) -> IntArray:
    """Return int32 global class ids, which are unique across label spaces: (label space index << 16) | raw id."""
    return raw_class_ids.astype(np.int32) | LABEL_SPACES.index(label_space) << 16


def concatenate_scenes(scenes: Iterable[Scene]) -> Scene:
    points, global_class_ids, intensities = zip(*scenes, strict=True)
    intensity = None if intensities[0] is None else np.concatenate(intensities)
    return Scene(np.concatenate(points), np.concatenate(global_class_ids), intensity)


@cache
def _build_role_table(roles: tuple[str, ...]) -> BoolArray:
    """Return a lookup table from global class id to membership in `roles`."""
    role_set = _load_roles()
    role_indices = [list(role_set.classes).index(role) for role in roles]
    lookup_tables = [role_set.get_lookup_table(label_space) for label_space in LABEL_SPACES]
    return np.isin(np.concatenate(lookup_tables), role_indices)


@cache
def _load_roles() -> ClassSet:
    return ClassSet(Path(__file__).with_name("roles.yaml"))
