import numpy as np
from scipy.spatial.transform import Rotation

from lidar_seg_ros.evaluation.animation import FollowingCamera
from lidar_seg_ros.evaluation.drive_frames import DriveFrame
from lidar_seg_ros.temporal.poses import apply_pose, make_pose


def test_following_camera_damps_sensor_shake():
    following_camera = FollowingCamera(DriveFrame(0, None, None, np.eye(4), 1.8), view_radius=20)
    world_axes = []
    world_positions = []
    for index in range(20):
        rotation = Rotation.from_euler("zyx", np.array([10, 5, 5]) * (-1) ** index, degrees=True).as_matrix()
        pose = make_pose(rotation, [0, 0, 0])
        camera = following_camera.follow_pose(pose, 0.1)
        world_axes.append(camera.axes @ rotation.T)
        world_positions.append(apply_pose(pose, camera.position))
    assert np.degrees(np.ptp(world_axes, axis=0).max()) < 2
    np.testing.assert_allclose(np.array(world_axes)[:, 0, 2], 0, atol=1e-9)  # the horizon stays level
    assert np.ptp(world_positions, axis=0).max() < 1
