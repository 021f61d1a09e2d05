from dataclasses import replace

import numpy as np
import pytest
from helpers import get_valid_returns, simulate_scan

from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.street import Street, make_car
from lidar_seg_ros.temporal.accumulation import Sweep, SweepBuffer, compute_sweep_count
from lidar_seg_ros.temporal.motion import Velocity
from lidar_seg_ros.temporal.poses import apply_pose, make_pose
from lidar_seg_ros.temporal.roles import Role


def simulate_sweep(x, road_users=(), time_s=0.0):
    cloud = Street(0).scan(replace(load_layout("VLP-16"), columns=900), x, road_users=road_users)
    points, _, truth = get_valid_returns(cloud)
    roles = np.full(len(points), Role.STRUCTURE, np.uint8)
    roles[np.isin(truth, [ClassId.ROAD, ClassId.SIDEWALK, ClassId.TERRAIN])] = Role.GROUND
    roles[np.isin(truth, [ClassId.CAR, ClassId.MOVING_CAR])] = Role.VEHICLE
    return Sweep(points + np.float32([0, 0, 1.8]), roles, Street.get_pose(x, height=0), time_s, True)


@pytest.mark.parametrize(("sensor", "expected"), [("VLP-16", 5), ("HDL-32E", 3), ("HDL-64E", 1), ("VLS-128", 1)])
def test_sweep_count_falls_with_beam_count(segmenter, sensor, expected):
    points, _, _ = get_valid_returns(simulate_scan(sensor))
    assert compute_sweep_count(segmenter.preprocessor.process_scan(points), 64) == expected


def test_sweeps_fill_in_parked_cars_and_leave_no_trail():
    buffer = SweepBuffer()
    buffer.add_sweep(simulate_sweep(0, make_car(8, -0.8)))
    present = simulate_sweep(0.5, make_car(10, -0.8))
    (points,) = buffer.collect_points(present, 1.8, 4)
    _, y, z = apply_pose(present.pose, points).T
    assert np.count_nonzero((abs(y) < 2.5) & (z > 0.1)) == 0
    assert np.count_nonzero((abs(y) > 3) & (abs(y) < 4.8) & (z > 0.3) & (z < 1.5)) > 300
    assert buffer.collect_points(present._replace(time_s=60.0), 1.8, 4) == []


def test_sweep_with_wrong_pitch_and_height_is_put_on_the_ground():
    sweep = simulate_sweep(0)
    error = Velocity(np.array([0, 0.01, 0]), np.array([0, 0, 0.08])).integrate(np.zeros(3), 1)
    buffer = SweepBuffer()
    buffer.add_sweep(sweep._replace(pose=sweep.pose @ error))
    (points,) = buffer.collect_points(simulate_sweep(0.5), 1.8, 4)
    road_points = points[(abs(points[:, 1]) < 1.5) & (abs(points[:, 0]) < 20)]
    assert abs(road_points[:, 2]).max() < 0.03


def test_velocity_round_trips_far_from_the_origin():
    origin = np.array([4e5, 5e6, 100])
    velocity = Velocity(np.array([0.1, -0.2, 0.9]), np.array([10.0, 1.0, 0.0]))
    motion = velocity.integrate(origin, 0.1)
    np.testing.assert_allclose(Velocity.from_motion(motion, origin, 0.1), velocity, atol=1e-6)
    points = apply_pose(make_pose(np.eye(3), origin), np.array([[20.0, 0, 0], [0, -30, 2]]))
    np.testing.assert_allclose(
        velocity.deskew(points, np.float32([0.1, 0.1]), origin), apply_pose(motion, points), 0, 0.01
    )
