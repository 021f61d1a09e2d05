"""Estimation of the up direction: the ground is fitted along candidate directions, and the fits are compared."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.preprocessing.ground import RANSAC_SAMPLES, Z_AXIS, GroundPlane, assume_ground, find_ground
from lidar_seg_ros.preprocessing.planes import sample_planes, score_planes
from lidar_seg_ros.preprocessing.up_scoring import RIVAL_COSINE, SAME_DIRECTION_COSINE, UpScorer, snap_to_axis

_AMBIGUOUS_MARGIN = 0.5  # between two scores
_MIN_FLOOR_SCORE = 1.0
_OVERRULED_MARGIN = 1.0  # by which the scene may favor another direction before the convention alone is too weak
_NO_CEILING_SCORE = 1.0  # for an opposite plane that is not parallel to the floor
_PARALLEL_COSINE = math.cos(math.radians(3))
_PLANE_CANDIDATE_COUNT = 4
_THINNING_CELL_SIZE_M = 0.7
_MAX_SUBSET_SIZE = 30_000
_SUBSET_STRIDES = (1, 3, 7, 11, 23, 101, 571)  # coprime with the usual beam counts

_CEILING_LAYER_M = 0.2
_MIN_CEILING_FRACTION = 0.08  # of the points, in one layer above the sensor
_OBJECT_HEIGHTS_M = (0.3, 0.8, 1.8)  # an object that stands on the ground has points between the first two
_HANGING_RATIO = 3.5  # outdoors, occlusion and tree crowns give up to 2.5


class Orientation(NamedTuple):
    ground: GroundPlane
    is_ambiguous: bool  # another direction explains the scan about as well


class _Hypothesis(NamedTuple):
    score: float
    up: FloatArray
    ground: GroundPlane | None


def estimate_orientation(points: FloatArray, previous: GroundPlane | None, is_origin_approximate: bool) -> Orientation:
    """Find the ground of (N, 3) float32 valid returns, N >= 1, which are relative to the sensor but in any axes.

    The search is skipped if the ground along the expected direction scores more than any other could. That direction
    (the normal of `previous`, or else +z) is also kept if the evidence is ambiguous.
    """
    scorer = UpScorer(points, previous, is_origin_approximate)
    expected = _test_direction(points, scorer.expected_up, scorer, previous)
    best, is_ambiguous = expected, False
    if expected.score <= scorer.compute_max_rival_score(expected.up):
        best, is_ambiguous = _search_directions(_take_subset(points), expected, scorer, previous)
    ground = best.ground or assume_ground(points, scorer.expected_up, previous)
    if best is not expected and best.ground is not None:
        fit = find_ground(points, snap_to_axis(best.up), previous, is_up_expected=False)
        # On all points, the plane is more precise. A different plane has not been scored.
        ground = fit.plane if fit is not None and fit.plane.normal @ best.up > SAME_DIRECTION_COSINE else ground
    is_ambiguous = is_ambiguous or _resembles_ceiling(points, scorer.sample, ground)
    if is_ambiguous and ground.normal @ scorer.expected_up < RIVAL_COSINE:
        expected_ground = expected.ground if expected.score > scorer.score_missing_ground() else None
        ground = expected_ground or assume_ground(points, scorer.expected_up, previous)
    return Orientation(ground, is_ambiguous)


def _test_direction(points: FloatArray, up: FloatArray, scorer: UpScorer, previous: GroundPlane | None) -> _Hypothesis:
    """Fit the ground along `up`. The score is minus infinity if there is none."""
    is_up_expected = up is scorer.expected_up
    fit = find_ground(points, up, previous, is_up_expected)
    if fit is None:
        return _Hypothesis(-math.inf, up, None)
    is_inverted = fit.plane.normal @ scorer.expected_up < -RIVAL_COSINE
    score = (
        -math.inf if is_inverted and _has_hanging_objects(points, fit.plane) else scorer.score_fit(fit, is_up_expected)
    )
    return _Hypothesis(score, fit.plane.normal, fit.plane)


def _search_directions(
    points: FloatArray, expected: _Hypothesis, scorer: UpScorer, previous: GroundPlane | None
) -> tuple[_Hypothesis, bool]:
    """Return the best hypothesis, and whether it is ambiguous."""
    floor = expected.ground
    if floor is not None and not (floor.is_measured and expected.score > _MIN_FLOOR_SCORE):
        floor = None
    hypotheses = [expected]
    if floor is None:
        hypotheses.append(_Hypothesis(scorer.score_missing_ground(), scorer.expected_up, None))
    tested_ups = [scorer.expected_up]
    for up in _iter_candidates(scorer.sample, scorer.view_axis):
        is_tested = (np.array(tested_ups) @ up).max() > SAME_DIRECTION_COSINE
        if not is_tested and scorer.compute_max_score(up) > max(h.score for h in hypotheses) - _AMBIGUOUS_MARGIN:
            tested_ups.append(up)
            score, normal, ground = _test_direction(points, up, scorer, previous)
            if floor is not None and -_PARALLEL_COSINE < normal @ floor.normal < -RIVAL_COSINE:
                score += _NO_CEILING_SCORE
            hypotheses.append(_Hypothesis(score, normal, ground))
    best = max(hypotheses, key=lambda hypothesis: hypothesis.score)
    cosine = best.up @ expected.up
    if best.ground is not None and expected.ground is not None and cosine > SAME_DIRECTION_COSINE:
        best = expected
    elif floor is not None and abs(cosine) < RIVAL_COSINE and scorer.is_mounting_ordinary(floor):
        return expected, True  # a wall can be larger and closer than the ground
    rivals = [h for h in hypotheses if h.up @ best.up < RIVAL_COSINE and h.score > -math.inf]
    is_close = any(h.score > best.score - _AMBIGUOUS_MARGIN for h in rivals)
    min_scene_score = best.score - scorer.score_convention(best.up) + _OVERRULED_MARGIN
    walls = [h for h in rivals if h.ground is not None and h.up @ best.up > -RIVAL_COSINE]
    return best, is_close or any(h.score - scorer.score_convention(h.up) > min_scene_score for h in walls)


def _take_subset(points: FloatArray) -> FloatArray:
    stride = next((step for step in _SUBSET_STRIDES if len(points) <= step * _MAX_SUBSET_SIZE), _SUBSET_STRIDES[-1])
    return np.ascontiguousarray(points[::stride])


def _resembles_ceiling(points: FloatArray, sample: FloatArray, ground: GroundPlane) -> bool:
    """Whether the scan has a plane opposite to `ground`, and its objects stand on that one."""
    heights = sample @ ground.normal.astype(np.float32)
    layer_counts = np.bincount((heights[heights > _CEILING_LAYER_M] / _CEILING_LAYER_M).astype(np.intp), minlength=1)
    if not ground.is_measured or layer_counts.max() < _MIN_CEILING_FRACTION * len(sample):
        return False
    subset = _take_subset(points)
    if not _has_hanging_objects(subset, ground):
        return False
    opposite = find_ground(subset, -ground.normal, None, is_up_expected=False)
    return opposite is not None and not _has_hanging_objects(subset, opposite.plane)


def _has_hanging_objects(points: FloatArray, ground: GroundPlane) -> bool:
    """Whether most objects are detached from `ground`, as the cars in a garage are from its ceiling."""
    bottom, middle, top = _OBJECT_HEIGHTS_M
    leveled = ground.level_points(points)
    x, y, z = leveled[(leveled[:, 2] > bottom) & (leveled[:, 2] < top)].T
    _, first_indices, point_to_cell = np.unique(
        np.floor(x) * 2048 + np.floor(y), return_index=True, return_inverse=True
    )
    is_standing = np.bincount(point_to_cell, z < middle) > 0
    weights = 1 / (1 + (x[first_indices] ** 2 + y[first_indices] ** 2) / 100)
    return bool(weights @ ~is_standing > _HANGING_RATIO * (weights @ is_standing + 1))


def _iter_candidates(sample: FloatArray, view_axis: FloatArray) -> Iterator[FloatArray]:
    """Yield (3,) directions: the z axis, the normals of the largest planes, and `view_axis`."""
    yield from (Z_AXIS, -Z_AXIS)
    cell_keys = np.floor(sample / _THINNING_CELL_SIZE_M) @ np.array([1, 2.0**12, 2.0**24])
    thinned = sample[np.unique(cell_keys, return_index=True)[1]]
    coordinates = np.ascontiguousarray(thinned.T)
    weights = np.ones(len(thinned), np.float32)
    for _ in range(_PLANE_CANDIDATE_COUNT):
        planes = sample_planes(coordinates, weights, RANSAC_SAMPLES)
        on, below, above = score_planes(coordinates, weights, np.ones_like(weights), planes)
        best = (on - 0.5 * np.minimum(below, above)).argmax()
        normal = planes[best, :3].astype(np.float64)
        yield normal / np.linalg.norm(normal) * (1 if above[best] >= below[best] else -1)
        weights[abs(planes[best, :3] @ coordinates + planes[best, 3]) < 0.4] = 0
        if not weights.any():
            break
    yield from (view_axis, -view_axis)
