"""The evidence that a direction is up, as a natural logarithm on the scale of `GroundFit.support`."""

import math

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.preprocessing.ground import (
    MIN_HEIGHT_M,
    TYPICAL_HEIGHT_M,
    Z_AXIS,
    GroundFit,
    GroundPlane,
    count_layer_points,
)
from lidar_seg_ros.preprocessing.origin import sample_points

SAME_DIRECTION_COSINE = math.cos(math.radians(12))
RIVAL_COSINE = math.cos(math.radians(40))

# The prior by tilt. An inverted sensor's is lowest, because a ceiling can be much larger than the visible floor.
_PRIOR_TILTS_DEG = (8, 25, 60, 120, 150)
_PRIOR_SCORES = (1.5, 1.0, 0.0, 0.0, -1.0)
_PREVIOUS_SCORE = 2.5  # replaces that prior for the previous scan's direction
_VIEW_AXIS_SCORE = 1.5
_MAX_SUPPORT_SCORE = math.log(400)  # of an open plain
_NO_GROUND_SCORE = -1.0
_NO_FLOOR_SCORE = 1.5  # in a room, where a sensor often sees only walls
_PATCH_SCORE = -1.0
_OVERHEAD_SCORE = -3.5  # for a plane above the origin
_EDGE_ON_SCORE = -2.0  # for a plane through the origin, which can be the cone of one beam
_EDGE_ON_HEIGHT_M = 0.35
_ON_GROUND_HEIGHT_M = 0.15  # of a vehicle frame's origin
_HALF_SCORE_HEIGHT_M = 5.0
_MAX_MAST_HEIGHT_M = 9.0
_ROOM_RADIUS_M = 12.0


def snap_to_axis(up: FloatArray) -> FloatArray:
    """Return the signed coordinate axis if the (3,) unit vector `up` is close to one, and otherwise `up`."""
    return np.round(up) if abs(up).max() > SAME_DIRECTION_COSINE else up


class UpScorer:
    """Scores directions for (N, 3) float32 valid returns that are relative to the sensor.

    Attributes:
        sample: up to 2,048 of the points.
        expected_up: the previous scan's direction, or else the z axis.
        view_axis: the direction, of either sign, along which the field of view is narrowest.
    """

    def __init__(self, points: FloatArray, previous: GroundPlane | None, is_origin_approximate: bool) -> None:
        self.sample = sample_points(points)
        self.expected_up = Z_AXIS if previous is None else snap_to_axis(previous.normal)
        self._previous = previous
        self._is_origin_approximate = is_origin_approximate
        offsets = self.sample - np.median(self.sample, axis=0) if is_origin_approximate else self.sample
        ranges = np.sqrt(np.einsum("ij,ij->i", offsets, offsets)) + np.float32(1e-6)
        self._is_room = np.count_nonzero(ranges > _ROOM_RADIUS_M) < 0.03 * len(ranges)
        self._rays = offsets.T / ranges
        variances, axes = np.linalg.eigh((self._rays @ self._rays.T).astype(np.float64))
        self.view_axis = axes[:, 0]
        flatness = 1 - max(variances[0], 0) / (abs(variances[1]) + 1e-6)
        self._max_axis_score = _VIEW_AXIS_SCORE * min(max(1.5 * flatness, 0), 1)

    def score_fit(self, fit: GroundFit, is_up_expected: bool) -> float:
        normal, height = fit.plane.normal, fit.plane.height
        cosine = normal @ self.expected_up
        score = math.log(fit.support) + self.score_convention(normal)
        if not is_up_expected:
            if fit.is_distant_patch and SAME_DIRECTION_COSINE > cosine > RIVAL_COSINE:
                return -math.inf  # a bank, which the fit along the expected direction covers
            score += _PATCH_SCORE * fit.is_distant_patch
        heights = self.sample @ normal.astype(np.float32) + np.float32(height)
        if fit.plane.is_measured:
            score += _score_contrast(heights)
        if self._is_origin_approximate or height < _ON_GROUND_HEIGHT_M:
            score += _score_fuller_side(heights)
        if self._is_origin_approximate:
            offsets = self.sample + (height - TYPICAL_HEIGHT_M) * normal
            return score + _score_elevations(offsets @ normal / (np.linalg.norm(offsets, axis=1) + 1e-6))
        if height < MIN_HEIGHT_M:
            score += _OVERHEAD_SCORE
        elif height < _EDGE_ON_HEIGHT_M and cosine < SAME_DIRECTION_COSINE:
            score += _EDGE_ON_SCORE
        score -= math.log1p((height / _HALF_SCORE_HEIGHT_M) ** 2) + min(max(height - _MAX_MAST_HEIGHT_M, 0), 1.5)
        return score + self._score_view(normal)

    def score_missing_ground(self) -> float:
        """Score the hypothesis that the expected direction is correct, and that the scan shows no ground."""
        up = self.expected_up
        score = _NO_FLOOR_SCORE if self._is_room else _NO_GROUND_SCORE
        return score + self._score_prior(up) + self._score_view(up) + self._score_view_axis(up) / 2

    def score_convention(self, up: FloatArray) -> float:
        """Return the part of a score that comes from how sensors are usually mounted, and not from the scene."""
        return self._score_prior(up) + self._score_view_axis(up)

    def compute_max_score(self, up: FloatArray) -> float:
        return _MAX_SUPPORT_SCORE + self.score_convention(up) + self._score_view(up)

    def compute_max_rival_score(self, up: FloatArray) -> float:
        """Return the score that a direction far from `up`, with no prior in its favor, is unlikely to exceed."""
        return _MAX_SUPPORT_SCORE + self._max_axis_score - self._score_view_axis(up)

    def is_mounting_ordinary(self, ground: GroundPlane) -> bool:
        """Whether the sensor is no higher above `ground` than on a mast, and its field of view lies along it."""
        is_axis_normal = self._max_axis_score - self._score_view_axis(ground.normal) < _VIEW_AXIS_SCORE / 3
        is_view_level = not self._is_origin_approximate and is_axis_normal and self._score_view(ground.normal) > -1
        return is_view_level and ground.height < _MAX_MAST_HEIGHT_M

    def _score_prior(self, up: FloatArray) -> float:
        if self._previous is not None and self._previous.normal @ up > SAME_DIRECTION_COSINE:
            return _PREVIOUS_SCORE
        tilt_deg = math.degrees(math.acos(min(max(up[2], -1), 1)))
        if self._is_room and tilt_deg > _PRIOR_TILTS_DEG[-1]:
            return -math.inf  # a ceiling without a visible floor is indistinguishable from a floor
        return float(np.interp(tilt_deg, _PRIOR_TILTS_DEG, _PRIOR_SCORES))

    def _score_view_axis(self, up: FloatArray) -> float:
        """Favor `view_axis`: sensors are built to have it vertical."""
        return self._max_axis_score * min(1, 1.3 * float(self.view_axis @ up) ** 2)

    def _score_view(self, up: FloatArray) -> float:
        return 0 if self._is_origin_approximate else _score_elevations(up.astype(np.float32) @ self._rays)


def _score_contrast(heights: FloatArray) -> float:
    """Penalize a plane that has few more points than the layer above it: it cuts through walls or vegetation."""
    on_count, above_count = count_layer_points(heights)
    return 1.5 * math.log(min(1, (on_count + 1) / (2 * above_count + 1)))


def _score_fuller_side(heights: FloatArray) -> float:
    """Penalize a plane with more points below than above: objects stand on the ground."""
    return 3 * math.log(min(1, (np.mean(heights > 0.5) + 0.005) / (np.mean(heights < -0.5) + 0.005)))


def _score_elevations(sines: FloatArray) -> float:
    """Penalize returns near the zenith, and a view that is mostly of the nadir: both suggest a wall as the ground."""
    steepness = sines * sines * sines
    zenith = np.maximum(steepness, 0)
    nadir = steepness - zenith
    return -16 * float(zenith @ zenith) / len(sines) - 12 * (float(nadir @ nadir) / len(sines)) ** 2
