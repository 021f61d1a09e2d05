"""lidar-seg with float32 kernels, for torchrun to start."""

import sys

from lidar_seg_ros.cli.main import main
from lidar_seg_ros.sparse.numba_backend import backend

backend.HAS_BF16 = False
sys.exit(main())
