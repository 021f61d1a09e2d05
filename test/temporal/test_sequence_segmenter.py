import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from helpers import get_valid_returns

from lidar_seg_ros import InputError, Segmenter, SequenceSegmenter
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.inference.class_roles import build_movable_class_mask
from lidar_seg_ros.io.point_cloud import append_fields, get_positions
from lidar_seg_ros.io.scan_source import StampedCloud
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.street import Street, make_car, make_person
from lidar_seg_ros.temporal.flicker import FlickerMetric
from lidar_seg_ros.temporal.poses import apply_pose, invert_pose, make_pose
from lidar_seg_ros.temporal.sequence_segmenter import MAX_FRAME_COUNT
from lidar_seg_ros.temporal.stream import segment_stamped_cloud

SPARSE_LAYOUT = replace(load_layout("VLP-16"), columns=450)
DENSE_LAYOUT = replace(load_layout("HDL-64E"), columns=450)
PERIOD_NS = 10**8
UTM_OFFSET = np.array([456_789.0, 5_432_109.0, 300.0])


@cache
def simulate_drive(is_dense=False, seed=0):
    """Return the points and pose of five scans, 0.8 m and 0.02 rad apart."""
    street = Street(seed)
    layout = DENSE_LAYOUT if is_dense else SPARSE_LAYOUT
    return [
        (get_valid_returns(street.scan(layout, 0.8 * i, heading=0.02 * i))[0], street.get_pose(0.8 * i, 1.8, 0.02 * i))
        for i in range(5)
    ]


def assert_pose_close(actual, expected, max_distance_m=0.15):
    probe_points = np.array([[0, 0, 0], [10, 0, 0], [0, 10, 0]])
    np.testing.assert_allclose(apply_pose(actual, probe_points), apply_pose(expected, probe_points), 0, max_distance_m)


def assert_reset(sequence, result, points, reason):
    assert sequence.get_diagnostic_values()["last temporal reset"] == reason
    np.testing.assert_array_equal(result.labels, sequence.segmenter.segment(points).labels)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("has_poses", [False, True])
def test_segment_reduces_flicker_and_keeps_every_obstacle(segmenter, is_dense, has_poses):
    sequence = SequenceSegmenter(segmenter)
    single_flicker = FlickerMetric()
    fused_flicker = FlickerMetric()
    drive = simulate_drive(is_dense)
    for index, (points, pose) in enumerate(drive):
        result = sequence.segment(points, pose=pose if has_poses else None)
        if index >= 2:
            single = segmenter.segment(points)
            assert result.obstacles[single.obstacles].all()
            single_flicker.add_scan(points, single.labels, pose)
            fused_flicker.add_scan(points, result.labels, pose)

    assert fused_flicker.percent < 0.7 * single_flicker.percent
    assert_pose_close(sequence.get_pose(), pose if has_poses else invert_pose(drive[0][1]) @ pose)
    assert sequence.get_diagnostic_values() == {
        "pose source": "given poses" if has_poses else "built-in odometry",
        "accumulated sweeps": "1" if is_dense else "5",
        "temporal resets": "0",
        "last temporal reset": "none",
    }
    np.testing.assert_array_equal(result.probabilities.argmax(axis=1), result.labels)
    np.testing.assert_allclose(result.probabilities.max(axis=1), result.confidence, atol=1e-3)


@pytest.mark.parametrize("layout", [SPARSE_LAYOUT, DENSE_LAYOUT], ids=["sparse", "dense"])
def test_segment_shows_moving_objects_at_once_and_without_trail(segmenter, layout):
    street = Street(0)
    sequence = SequenceSegmenter(segmenter)
    person_label = segmenter.class_names.index("person")
    movable_mask = build_movable_class_mask(segmenter.classes)
    for i in range(6):
        road_users = make_car(12 - i, 1.5) + (make_person(8, -1.5 + 0.15 * i) if i in (3, 4) else [])
        points, _, truth = get_valid_returns(street.scan(layout, 0.4 * i, road_users=road_users))
        result = sequence.segment(points, pose=street.get_pose(0.4 * i))
        if i < 3:
            continue
        single = segmenter.segment(points)
        is_person = (truth == ClassId.MOVING_PERSON) & (single.labels == person_label)
        is_car = (truth == ClassId.MOVING_CAR) & movable_mask[single.labels]
        is_road = (truth == ClassId.ROAD) & ~movable_mask[single.labels]
        assert is_person.any() == (i < 5)
        assert (result.labels[is_person] == person_label).all()
        assert movable_mask[result.labels[is_car]].mean() > 0.98
        assert movable_mask[result.labels[is_road]].mean() < 0.005


@pytest.mark.parametrize(
    ("reason", "time_index", "pose_offset_m"),
    [("time jump", 0, 0), ("time jump", 50, 0), ("pose jump", 2, 1.0), ("pose source changed", 2, None)],
)
def test_segment_resets_on_jump_and_recovers(segmenter, reason, time_index, pose_offset_m):
    sequence = SequenceSegmenter(segmenter)
    drive = simulate_drive()
    for index, (points, pose) in enumerate(drive[:2]):
        sequence.segment(points, pose=pose, time_ns=index * PERIOD_NS)
    for index, (points, pose) in enumerate(drive[2:4]):
        moved_pose = None if pose_offset_m is None else make_pose(np.eye(3), [pose_offset_m, 0, 0]) @ pose
        result = sequence.segment(points, pose=moved_pose, time_ns=(time_index + index) * PERIOD_NS)
        if index == 0:
            assert_reset(sequence, result, points, reason)
    assert sequence.reset_count == 1
    assert sequence.get_diagnostic_values()["accumulated sweeps"] == "2"


@pytest.mark.parametrize(
    ("pose", "reason"), [(None, "registration failed"), (np.eye(4), "scan does not match its pose")]
)
def test_segment_resets_on_unrelated_scan(segmenter, pose, reason):
    sequence = SequenceSegmenter(segmenter)
    sequence.segment(simulate_drive()[0][0], pose=pose)
    points, _, _ = get_valid_returns(Street(5).scan(SPARSE_LAYOUT, heading=1.0))
    assert_reset(sequence, sequence.segment(points, pose=pose), points, reason)


@pytest.mark.parametrize("half_width_m", [4.0, np.inf], ids=["corridor", "plain"])
def test_odometry_resets_in_degenerate_geometry(segmenter, half_width_m):
    rng = np.random.default_rng(0)
    elevations, azimuths = np.meshgrid(np.radians(np.linspace(-22.3, 10, 32)), np.arange(450) * 2 * np.pi / 450 + 0.001)
    rays = np.stack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)], axis=-1).reshape(-1, 3)
    ranges = np.minimum(np.where(rays[:, 2] < 0, -1.8 / rays[:, 2], np.inf), half_width_m / abs(rays[:, 1]))
    sequence = SequenceSegmenter(segmenter)
    for _ in range(2):
        points = (rays * (ranges + rng.normal(0, 0.01, len(rays)))[:, None])[ranges < 60]
        result = sequence.segment(points)
    assert_reset(sequence, result, points, "degenerate geometry")


def test_odometry_of_stationary_sensor_does_not_drift_or_accumulate(segmenter):
    street = Street(0)
    sequence = SequenceSegmenter(segmenter)
    for i in range(4):
        sequence.segment(get_positions(street.scan(SPARSE_LAYOUT, road_users=make_car(8 - i, 1.5))))
    np.testing.assert_array_equal(sequence.get_pose(), np.eye(4))
    assert sequence.get_diagnostic_values()["accumulated sweeps"] == "1"
    assert sequence.reset_count == 0


def test_segment_is_deterministic_and_keeps_frames_apart(segmenter):
    alone = SequenceSegmenter(segmenter)
    interleaved = SequenceSegmenter(segmenter)
    for (points, _), (other_points, _) in zip(simulate_drive()[:3], simulate_drive(seed=3), strict=False):
        expected = alone.segment(points)
        interleaved.segment(other_points, frame="rear")
        interleaved.segment(np.zeros((5, 3)), frame="front")  # has no valid return
        actual = interleaved.segment(points, frame="front")
    np.testing.assert_array_equal(actual.confidence, expected.confidence)
    np.testing.assert_array_equal(interleaved.get_pose("front"), alone.get_pose())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(actual)).labels, expected.labels)


@pytest.mark.parametrize("frame", ["inverted", "utm", "utm pose"])
def test_segment_is_independent_of_frame(segmenter, frame):
    upright = SequenceSegmenter(segmenter)
    sequence = SequenceSegmenter(segmenter)
    to_utm = make_pose(np.eye(3), UTM_OFFSET)
    for points, pose in simulate_drive()[:3]:
        expected = upright.segment(points, pose=pose)
        if frame == "inverted":
            actual = sequence.segment(points * [1, -1, -1])
        elif frame == "utm":
            actual = sequence.segment(apply_pose(to_utm @ pose, points), origin=(to_utm @ pose)[:3, 3])
        else:
            actual = sequence.segment(points, pose=to_utm @ pose)
    assert sequence.get_diagnostic_values()["accumulated sweeps"] == "3"
    assert np.mean(actual.labels == expected.labels) > 0.9
    if frame == "utm":
        np.testing.assert_array_equal(sequence.get_pose(), np.eye(4))


def test_stamped_cloud_is_deskewed_by_its_point_times(segmenter):
    """The sensor moves 1.5 m and turns 0.06 rad in each scan, which is simulated in 15 sectors."""
    street = Street(0)
    sequence = SequenceSegmenter(segmenter)
    fractions = np.repeat((np.arange(15) + 0.5) / 15, 30)
    poses = []
    for index in range(5):
        cloud = street.scan(SPARSE_LAYOUT)
        for fraction in np.unique(fractions):
            sector = street.scan(SPARSE_LAYOUT, 1.5 * (index + fraction), heading=0.06 * (index + fraction))
            cloud[:, fractions == fraction] = sector[:, fractions == fraction]
        cloud = append_fields(cloud, {"t": np.tile(fractions * PERIOD_NS, 16).astype(np.uint32)})
        segment_stamped_cloud(sequence, StampedCloud("scan", index * PERIOD_NS, "lidar", cloud))
        poses.append(sequence.get_pose("lidar"))
    expected = invert_pose(street.get_pose(1.5 * 1.5, 1.8, 0.06 * 1.5)) @ street.get_pose(1.5 * 4.5, 1.8, 0.06 * 4.5)
    assert_pose_close(invert_pose(poses[1]) @ poses[4], expected)
    assert sequence.reset_count == 0

    static_points = sequence.deskew_points(get_positions(cloud), np.tile(fractions / 10, 16), "lidar")
    is_wall = cloud["truth"].ravel() == ClassId.BUILDING
    wall_y = apply_pose(street.get_pose(1.5 * 4.5, 1.8, 0.06 * 4.5), static_points[is_wall])[:, 1]
    true_poses = [street.get_pose(1.5 * (4 + f), 1.8, 0.06 * (4 + f)) for f in np.tile(fractions, 16)[is_wall]]
    true_y = [apply_pose(pose, point)[1] for pose, point in zip(true_poses, get_positions(cloud)[is_wall], strict=True)]
    assert np.percentile(abs(wall_y - true_y), 90) < 0.1


def test_segment_with_beam_layout_labels_dropped_points(segmenter):
    sequence = SequenceSegmenter(Segmenter(segmenter.model, segmenter.backend, beam_layout="VLP-16"))
    for points, pose in simulate_drive(is_dense=True)[:3]:  # the history starts with the first deskewed scan
        result = sequence.segment(points, pose=pose, point_times=np.zeros(len(points)))
    assert sequence.get_diagnostic_values()["accumulated sweeps"] == "2"
    assert result.labels.all()
    np.testing.assert_array_equal(result.probabilities.argmax(axis=1), result.labels)


def test_state_is_bounded_and_optional(segmenter):
    points, pose = simulate_drive()[0]
    sequence = SequenceSegmenter(segmenter, temporal=False)
    for index in range(MAX_FRAME_COUNT + 1):
        sequence.segment(points[::50], pose=pose, frame=str(index))
    assert sequence.get_pose("0") is None
    np.testing.assert_allclose(sequence.get_pose("1"), pose)
    for points, _ in simulate_drive()[:2]:
        result = sequence.segment(points)
    np.testing.assert_array_equal(result.labels, segmenter.segment(points).labels)
    sequence.reset()
    assert sequence.get_pose("16") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pose": np.eye(3)}, r"pose must be a \(4, 4\)"),
        ({"pose": np.diag([2, 1, 1, 1])}, "pose must be a finite rigid"),
        ({"pose": np.full((4, 4), np.nan)}, "pose must be a finite rigid"),
        ({"pose": [[1, 0], [1]]}, r"pose must be a \(4, 4\)"),
        ({"time_ns": 1.5}, "time_ns must be an integer"),
        ({"point_times": [0.0]}, "point_times must be 4 numbers"),
        ({"point_times": [1.7e9] * 4}, "point_times must be seconds"),
    ],
)
def test_segment_rejects_invalid_argument(segmenter, arguments, message):
    sequence = SequenceSegmenter(segmenter)
    with pytest.raises(InputError, match=message):
        sequence.segment(np.full((4, 3), 5.0), **arguments)
    assert sequence.get_pose() is None
