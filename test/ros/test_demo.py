import os
import re
import subprocess
import sys

from helpers import read_clouds
from PIL import Image

from lidar_seg_ros.io.scan_files import read_scan


def test_demo_writes_all_outputs(rclpy, tmp_path):
    command = [sys.executable, "-m", "lidar_seg_ros.cli.main", "demo", "-o", tmp_path / "demo", "--sensor", "VLP-16"]
    # The demo must override both: Zenoh needs a router, and easy mode starts a discovery server.
    environment = os.environ | {"RMW_IMPLEMENTATION": "rmw_zenoh_cpp", "ROS2_EASY_MODE": "127.0.0.1"}
    stdout = subprocess.check_output(command, text=True, env=environment)
    labeled_count = int(re.search(r"answered (\d+) of 30", stdout)[1])
    assert len(read_clouds(tmp_path / "demo/labeled", "/points/labeled")) == labeled_count > 0
    assert re.search(r"median \d+ ms", stdout)
    assert float(re.search(r"mIoU +([\d.]+)", stdout)[1]) > 50
    assert (tmp_path / "demo/street.png").read_bytes().startswith(b"\x89PNG")
    assert Image.open(tmp_path / "demo/street.gif").n_frames == 30
    assert read_scan(tmp_path / "demo/map.pcd").size > 10_000
