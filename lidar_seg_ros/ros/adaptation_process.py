"""Runs a `lidar-seg` command in a temporary working directory, until its standard input is closed.

The node holds the other end of that pipe, so the kernel closes it however the node ends.
"""

import os
import shutil
import sys
import threading
from pathlib import Path

from lidar_seg_ros.cli.main import main


def _exit_with_parent(temporary_directory: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=[Path.cwd()], daemon=True).start()
    sys.exit(main())
