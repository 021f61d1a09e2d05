import sys

import pytest
from helpers import simulate_scan, write_bag

from lidar_seg_ros.io.point_cloud import decode_cloud


@pytest.mark.parametrize("file_name", ["drive.bag", "drive.mcap"])
def test_bag_player_delivers_6_mb_clouds_to_best_effort_subscriber(harness, tmp_path, file_name):
    large_cloud = simulate_scan("OS1-128", 3000)
    bag = write_bag(tmp_path / file_name, [large_cloud] * 2)
    harness.start_process([sys.executable, "-m", "lidar_seg_ros.ros.bag_player", bag, harness.output_topic, "--loop"])
    harness.subscribe_to_output(reliable=False)
    harness.wait_until(lambda: len(harness.outputs) > 2)
    assert decode_cloud(harness.outputs[0]).tobytes() == large_cloud.tobytes()
    assert harness.stop_process() == 0
