"""Writes the README's animation of a simulated drive. Usage: python -m bench.animation [OUTPUT.gif]"""

import argparse
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from lidar_seg_ros.cli.main import main as run_command
from lidar_seg_ros.offline.simulated_drive import VIEW_RADIUS_M, write_simulated_bag
from lidar_seg_ros.sensor.layouts import load_layout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs/drive.gif")
    parser.add_argument("--sensor", default="OS1-64 gen 1")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        write_simulated_bag(load_layout(arguments.sensor), Path(directory, "street"))
        path = f"{directory}/drive.gif"
        if status := run_command(["view", f"{directory}/street", "-o", path, "--radius", str(VIEW_RADIUS_M)]):
            sys.exit(status)
        shutil.copyfile(path, arguments.output)
    print(f"{arguments.output}: {arguments.output.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
