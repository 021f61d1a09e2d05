import numpy as np

from lidar_seg_ros.temporal.flicker import FlickerMetric
from lidar_seg_ros.temporal.poses import make_pose

POINTS = np.array([[0, 0, 0], [1, 0, 0], [2, 0, 0], [3, 0, 0], [4, 0, 0], [np.nan, 0, 0]])


def test_flicker_counts_changed_labels_of_aligned_static_points():
    flicker = FlickerMetric()
    flicker.add_scan(POINTS, np.array([1, 1, 1, 1, 1, 1]), make_pose(np.eye(3), [5e6, 0, 0]))
    assert flicker.percent is None
    # The first point is unlabeled, the fourth moves, and the fifth has no counterpart.
    static_mask = np.arange(6) != 3
    flicker.add_scan(POINTS, np.array([0, 1, 2, 2, 2, 2]), make_pose(np.eye(3), [5e6 + 1.09, 0, 0]), static_mask)
    assert (flicker.pair_count, flicker.percent) == (2, 50)


def test_flicker_does_not_compare_across_sequences_or_missing_poses():
    flicker = FlickerMetric()
    labels = np.ones(6, np.uint8)
    for pose in (np.eye(4), None, np.eye(4)):
        flicker.add_scan(POINTS, labels, pose)
    flicker.start_sequence()
    flicker.add_scan(POINTS, labels, np.eye(4))
    assert flicker.pair_count == 0
