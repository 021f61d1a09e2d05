"""A class for every LiDAR point, from any sensor."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from lidar_seg_ros.common.errors import InputError

if TYPE_CHECKING:
    from lidar_seg_ros.inference.result import Segmentation
    from lidar_seg_ros.inference.segmenter import Segmenter
    from lidar_seg_ros.temporal.sequence_segmenter import SequenceSegmenter

__all__ = ["InputError", "Segmentation", "Segmenter", "SequenceSegmenter"]
_MODULE_BY_NAME = {
    "Segmentation": "inference.result",
    "Segmenter": "inference.segmenter",
    "SequenceSegmenter": "temporal.sequence_segmenter",
}

# By default an OpenMP thread spins for milliseconds while it waits for another. When a busy robot
# puts both on one core, that makes a scan take many times as long. OpenMP reads this as torch loads it.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1500")


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `lidar-seg --help` and the launch file must not pay.
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
